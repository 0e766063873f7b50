// A tile of float32 sums as three TF32 products on wgmma, from operands of any layout and alignment.
//
// One or two warpgroups load a stage of 32 of K into registers, and store its high and low parts
// (block/sm80/split/parts.cuh) in one of two slots, K-major in the 128-byte swizzle. They do that while the
// stage before is multiplied, so a stage needs one barrier. Two warpgroups each have half of the tile.
#pragma once

#include "block/sm80/split/passes.cuh"
#include "block/sm90/pipeline.cuh"
#include "block/vector.cuh"

namespace fusewright::sm90 {

inline constexpr int kTf32StageDepth = 32;

// One thread's share of an operand's stages: four of K, in evenly spaced rows.
template <Side kSide, int kRows, int kFeeders>
class Feeder {
 public:
  static constexpr int kLineBytes = kTf32StageDepth * sizeof(float);

  // With `pairs_rows`, a lane's two rows of sums are neighbours in the operand, as in sums.cuh.
  __device__ __forceinline__ Feeder(const Lines& lines, bool pairs_rows)
      : operand_(lines.operand), in_vectors_(lines.in_vectors) {
    const bool is_k_major = major_of(operand_) == Major::kK;
    const unsigned thread = fresh_thread_index() & (kFeeders - 1);
    const int line = is_k_major ? thread / 8 : thread % kApart,
              chunk = is_k_major ? thread % 8 : thread / kApart;
    const int row = pairs_rows ? line / 16 * 16 + line % 8 * 2 + line / 8 % 2 : line;
    k_ = 4 * chunk, rows_left_ = lines.count - row;
    source_ = &lines.at(row, k_);
    offset_ = line * kLineBytes + (chunk ^ line % 8) * 16;
  }

  // Loads the next stage of a piece that is `depth` long.
  __device__ __forceinline__ void load(int depth) {
    const float* source = source_;
    if (in_vectors_) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i, source += kApart * operand_.row_stride)
        held_[i] = k_ < depth && kApart * i < rows_left_ ? Quad::load(source) : Quad{};
    } else {
#pragma unroll
      for (int i = 0; i < kHeld; ++i, source += kApart * operand_.row_stride) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          held_[i].elements[j] =
              k_ + j < depth && kApart * i < rows_left_ ? source[j * operand_.k_stride] : 0.0f;
        }
      }
    }
    source_ += kTf32StageDepth * operand_.k_stride, k_ += kTf32StageDepth;
  }

  // The low parts follow the high ones.
  template <class Split>
  __device__ __forceinline__ void store(char* target, Split& split) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      Chunk high, low;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const sm80::Parts parts = split.template of<kSide>(held_[i].elements[j]);
        high.elements[j] = parts.high, low.elements[j] = parts.low;
      }
      high.store(reinterpret_cast<uint32_t*>(target + offset_ + kApart * i * kLineBytes));
      if (Split::kHasLow)
        low.store(reinterpret_cast<uint32_t*>(target + offset_ + (kApart * i + kRows) * kLineBytes));
    }
  }

 private:
  using Quad = Vector<float, 4>;
  static constexpr int kApart = kFeeders / 8, kHeld = kRows / kApart;

  const Operand& operand_;
  bool in_vectors_;
  const float* source_;
  int k_;
  int rows_left_;
  int offset_;
  Quad held_[kHeld];
};

// Serves one pass over K.
template <int kRows, int kColumns, int kWarpgroups>
class Tf32Product {
  static constexpr int kFeeders = kWarpgroups * kWarpgroupSize, kLineBytes = kTf32StageDepth * sizeof(float);
  static constexpr int kBytesOfA = 2 * kRows * kLineBytes;
  static constexpr int kOwnColumns = kRows == 64 ? kColumns / kWarpgroups : kColumns;

 public:
  static constexpr int kSlotBytes = 2 * (kRows + kColumns) * kLineBytes;
  using Sums = float[kOwnColumns / 2];

  // Where the calling warpgroup's part of the tile starts.
  __device__ __forceinline__ static int own_row() { return kRows == 64 ? 0 : 64 * warpgroup_index(); }
  __device__ __forceinline__ static int own_column() {
    return kOwnColumns == kColumns ? 0 : kOwnColumns * warpgroup_index();
  }

  __device__ __forceinline__ Tf32Product(char* slots, const Lines& a, const Lines& b, int depth,
                                         bool pairs_rows = false)
      : slots_(slots),
        a_(a, pairs_rows),
        b_(b, false),
        first_a_(slots + own_row() * kLineBytes),
        first_b_(slots + kBytesOfA + own_column() * kLineBytes),
        depth_(depth) {}

  // Comes before `add_to`.
  __device__ __forceinline__ void start_loading() { a_.load(depth_), b_.load(depth_); }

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
  template <class Split>
  __device__ __forceinline__ void fill(int stage, Split& split) {
    if (stage * kTf32StageDepth >= depth_) return;
    char* slot = slots_ + stage % 2 * kSlotBytes;
    a_.store(slot, split), b_.store(slot + kBytesOfA, split);
    ptx::fence_proxy_async(ptx::space_shared);
    if ((stage + 1) * kTf32StageDepth < depth_) start_loading();
  }

  char* slots_;
  Feeder<Side::kA, kRows, kFeeders> a_;
  Feeder<Side::kB, kColumns, kFeeders> b_;
  const OperandBase first_a_;
  const OperandBase first_b_;
  int depth_;
};

}  // namespace fusewright::sm90
