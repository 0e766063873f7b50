// A tile of float32 sums as three TF32 products on wgmma, from operands of any layout and alignment.
//
// Two warpgroups feed a stage's parts (block/sm80/split/parts.cuh) to one of two slots while the stage before
// is multiplied, so a stage needs one barrier. Each warpgroup has half of the tile.
#pragma once

#include "block/sm80/split/parts.cuh"
#include "block/sm90/split/feeder.cuh"

namespace fusewright::sm90 {

// Serves one pass over K.
template <int kRows, int kColumns, int kRun = 1>
class Tf32Product {
  static constexpr int kBytesOfA = 2 * kRows * kFedLineBytes;
  static constexpr int kOwnColumns = kRows == 64 ? kColumns / 2 : kColumns;

 public:
  static constexpr int kSlotBytes = 2 * (kRows + kColumns) * kFedLineBytes;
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
        first_a_(slots + own_row() * kFedLineBytes),
        first_b_(slots + kBytesOfA + own_column() * kFedLineBytes),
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
    for (int stage = 0; stage * kFedDepth < depth_; ++stage) {
      const OperandBase of_a = first_a_.plus(stage % 2 * kSlotBytes),
                        of_b = first_b_.plus(stage % 2 * kSlotBytes);
      const auto add = [&](bool is_low_a, bool is_low_b, bool continues) {
#pragma unroll
        for (int step = 0; step < 4; ++step)
          wgmma<float>(part, of_a.descriptor<true>(is_low_a * kRows * kFedLineBytes, step),
                       of_b.descriptor<true>(is_low_b * kColumns * kFedLineBytes, step),
                       continues || step > 0);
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
    a_.load(depth_ - stage * kFedDepth), b_.load(depth_ - stage * kFedDepth);
  }

  // The low parts follow the high ones.
  template <Side kSide, int kLines, class Split>
  __device__ __forceinline__ static void store_parts(const Feeder<kSide, kLines, kRun>& feeder, char* target,
                                                     Split& split) {
    feeder.template store<1 + Split::kHasLow>(target, [&](const float (&values)[4], Chunk(&chunks)[2]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (requires { split.see(values[i]); }) split.see(values[i]);
        const sm80::Parts parts = split.template of<kSide>(values[i]);
        chunks[0].elements[i] = parts.high, chunks[1].elements[i] = parts.low;
      }
    });
  }

  template <class Split>
  __device__ __forceinline__ void fill(int stage, Split& split) {
    if (stage * kFedDepth >= depth_) return;
    char* slot = slots_ + stage % 2 * kSlotBytes;
    store_parts(a_, slot, split), store_parts(b_, slot + kBytesOfA, split);
    ptx::fence_proxy_async(ptx::space_shared);
    if ((stage + 1) * kFedDepth < depth_) load(stage + 1);
  }

  char* slots_;
  Feeder<Side::kA, kRows, kRun> a_;
  Feeder<Side::kB, kColumns, kRun> b_;
  const OperandBase first_a_;
  const OperandBase first_b_;
  int depth_;
};

}  // namespace fusewright::sm90
