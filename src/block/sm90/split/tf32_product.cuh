// A tile of float32 sums as three TF32 products on wgmma, from operands of any layout and alignment.
//
// Two warpgroups load a stage of 32 of K into registers, and store its high and low parts
// (block/sm80/split/parts.cuh) in one of two slots, K-major in the 128-byte swizzle. They do that while the
// stage before is multiplied, so a stage needs one barrier. Each warpgroup has half of the tile.
#pragma once

#include "block/sm80/split/passes.cuh"
#include "block/sm90/pipeline.cuh"
#include "block/vector.cuh"

namespace fusewright::sm90 {

inline constexpr int kTf32StageDepth = 32;
inline constexpr int kFeeders = 2 * kWarpgroupSize;

// One thread's share of an operand's stages: four of K, in evenly spaced runs of rows.
//
// Runs of four are vectors in either major order. With them, rows of A are paired as sums.cuh has them.
template <Side kSide, int kRows, int kRun>
class Feeder {
 public:
  __device__ __forceinline__ explicit Feeder(const Lines& lines)
      : operand_(lines.operand),
        is_along_k_(lines.vectors == Vectors::kAlongK),
        is_across_(lines.vectors == Vectors::kAcrossLines),
        rows_(lines.count),
        place_(fresh_thread_index() & (kFeeders - 1)) {
    if (major_of(operand_) == Major::kRow) place_ = across(place_);
    const auto [row, chunk] = first_place();
    source_ = &lines.at(row, 4 * chunk);
  }

  // Loads the next stage, with which `depth` of K begins.
  __device__ __forceinline__ void load(int depth) {
    const auto [row, chunk] = first_place();
    const int rows_left = rows_ - row, depth_left = depth - 4 * chunk;
    const auto exists = [&](int i, int j) { return j < depth_left && row_of(i) < rows_left; };
    if (is_along_k_) {
      for_each_row(
          [&](int i, const float* source) { held_[i] = exists(i, 0) ? Quad::load(source) : Quad{}; });
    } else if (kRun > 1 && is_across_) {
      const float* source = source_;
#pragma unroll
      for (int j = 0; j < 4; ++j, source += operand_.k_stride) {
#pragma unroll
        for (int i = 0; i < kHeld; i += kRun) {
          if constexpr (kRun > 1) held_[i + j] = exists(i, j) ? Quad::load(source + row_of(i)) : Quad{};
        }
      }
    } else {
      for_each_row([&](int i, const float* source) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          held_[i].elements[j] = exists(i, j) ? source[j * operand_.k_stride] : 0.0f;
      });
    }
    source_ += kTf32StageDepth * operand_.k_stride;
  }

  template <class Split>
  __device__ __forceinline__ void store(char* target, Split& split) const {
    if constexpr (kRun > 1) {
      if (is_across_) return store_as<true>(target, split);
    }
    store_as<false>(target, split);
  }

 private:
  using Quad = Vector<float, 4>;
  static constexpr int kLineBytes = kTf32StageDepth * sizeof(float), kApart = kFeeders / 8,
                       kHeld = kRows / kApart;
  static constexpr bool kPairsRows = kRun > 1 && kSide == Side::kA;

  // Gives neighbouring threads neighbouring rows: with runs, as many as can store without bank conflicts.
  __device__ __forceinline__ static unsigned across(unsigned thread) {
    constexpr int kNeighbours = kRun == 1 ? kApart : kPairsRows ? 4 : 2;
    return (thread / (8 * kNeighbours) * kNeighbours + thread % kNeighbours) * 8 + thread / kNeighbours % 8;
  }

  // The first row, and the chunk of K. They share a register, since few are free.
  __device__ __forceinline__ uint2 first_place() const {
    const unsigned place = fresh(place_);
    return {kRun * (place / 8), place % 8};
  }

  __device__ __forceinline__ static constexpr int row_of(int i) {
    return i / kRun * kRun * kApart + i % kRun;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_row(Visit visit) const {
    const float* source = source_;
#pragma unroll
    for (int i = 0; i < kHeld; source += (row_of(i + 1) - row_of(i)) * operand_.row_stride, ++i)
      visit(i, source);
  }

  // The low parts follow the high ones.
  template <bool kIsTurned, class Split>
  __device__ __forceinline__ void store_as(char* target, Split& split) const {
    const auto [row, own_chunk] = first_place();
    const unsigned first_line = kPairsRows ? row / 16 * 16 + row % 16 / 2 : row,
                   offset = first_line * kLineBytes + (own_chunk ^ first_line % 8) * 16;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      Chunk high, low;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float value = kIsTurned ? held_[i / 4 * 4 + j].elements[i % 4] : held_[i].elements[j];
        if constexpr (requires { split.see(value); }) split.see(value);
        const sm80::Parts parts = split.template of<kSide>(value);
        high.elements[j] = parts.high, low.elements[j] = parts.low;
      }
      // A run starts on a line that is a multiple of its step, so its place in the swizzle is an XOR away.
      const int step = kPairsRows ? i % kRun / 2 : i % kRun,
                line = row_of(i) - i % kRun + step + kPairsRows * (i % 2) * 8;
      char* chunk = target + (offset ^ step * 16) + line * kLineBytes;
      high.store(reinterpret_cast<uint32_t*>(chunk));
      if (Split::kHasLow) low.store(reinterpret_cast<uint32_t*>(chunk + kRows * kLineBytes));
    }
  }

  const Operand& operand_;
  bool is_along_k_;
  bool is_across_;
  int rows_;
  unsigned place_;
  const float* source_;
  Quad held_[kHeld];
};

// Serves one pass over K.
template <int kRows, int kColumns, int kRun = 1>
class Tf32Product {
  static constexpr int kLineBytes = kTf32StageDepth * sizeof(float);
  static constexpr int kBytesOfA = 2 * kRows * kLineBytes;
  static constexpr int kOwnColumns = kRows == 64 ? kColumns / 2 : kColumns;

 public:
  static constexpr int kSlotBytes = 2 * (kRows + kColumns) * kLineBytes;
  using Sums = float[kOwnColumns / 2];

  // Where the calling warpgroup's part of the tile starts.
  __device__ __forceinline__ static int own_row() { return kRows == 64 ? 0 : 64 * warpgroup_index(); }
  __device__ __forceinline__ static int own_column() {
    return kOwnColumns == kColumns ? 0 : kOwnColumns * warpgroup_index();
  }

  __device__ __forceinline__ Tf32Product(char* slots, const Lines& a, const Lines& b, int depth)
      : slots_(slots),
        a_(a),
        b_(b),
        first_a_(slots + own_row() * kLineBytes),
        first_b_(slots + kBytesOfA + own_column() * kLineBytes),
        depth_(depth) {}

  // Comes before `add_to`.
  __device__ __forceinline__ void start_loading() { load(0); }

  // `sync()` is a barrier of the warpgroups. Another must come before the slots are used again.
  template <class Split, class Sync>
  __device__ __forceinline__ void add_to(Sums& sums, Split& split, Sync sync) {
    // Small tiles have no registers to hold products in flight beside a later pass's work.
    constexpr bool kOverlaps = std::is_same_v<Split, sm80::LiftedSplit> || kOwnColumns > 32;
    fill(0, split);
    Sums part = {};
#pragma unroll 1
    for (int stage = 0; stage * kTf32StageDepth < depth_; ++stage) {
      const OperandBase of_a = first_a_.plus(stage % 2 * kSlotBytes),
                        of_b = first_b_.plus(stage % 2 * kSlotBytes);
      const auto add = [&](bool is_low_a, bool is_low_b, bool continues) {
#pragma unroll
        for (int step = 0; step < 4; ++step)
          wgmma<float>(part, of_a.descriptor<true>(is_low_a * kRows * kLineBytes, step),
                       of_b.descriptor<true>(is_low_b * kColumns * kLineBytes, step), continues || step > 0);
      };
      sync();
      pin(part);
      wgmma_fence();
      if (Split::kHasLow) add(true, false, false), add(false, true, true);
      add(false, false, Split::kHasLow);
      wgmma_commit();
      if (kOverlaps) fill(stage + 1, split);
      wgmma_wait<0>();
      pin(part);
      split.add(sums, part);
      if (!kOverlaps) {
        fill(stage + 1, split);
        for (float& value : part) value = 0.0f;
      }
    }
  }

 private:
  __device__ __forceinline__ void load(int stage) {
    a_.load(depth_ - stage * kTf32StageDepth), b_.load(depth_ - stage * kTf32StageDepth);
  }

  template <class Split>
  __device__ __forceinline__ void fill(int stage, Split& split) {
    if (stage * kTf32StageDepth >= depth_) return;
    char* slot = slots_ + stage % 2 * kSlotBytes;
    a_.store(slot, split), b_.store(slot + kBytesOfA, split);
    ptx::fence_proxy_async(ptx::space_shared);
    if ((stage + 1) * kTf32StageDepth < depth_) load(stage + 1);
  }

  char* slots_;
  Feeder<Side::kA, kRows, kRun> a_;
  Feeder<Side::kB, kColumns, kRun> b_;
  const OperandBase first_a_;
  const OperandBase first_b_;
  int depth_;
};

}  // namespace fusewright::sm90
