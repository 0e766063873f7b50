// Finds the float32 kernel's sums that underflow may have harmed, or that are not finite.
//
// What underflow took from a sum is at most each operand's loss times the other's largest value. That must be
// a small share of the sum of the terms' magnitudes, of which the total is a lower bound. So is the last
// stage, which speaks for a total that is small only by chance.
#pragma once

#include "ops/gemm/sm90/exact_sums.cuh"
#include "ops/gemm/sm90/split.cuh"

namespace fusewright::sm90 {

// What the guard knows of one row of an operand, over all of K.
struct alignas(16) RowRange {
  float unscale = 0.0f;               // the largest
  float loss = 0.0f;                  // the sum
  float smallest_unscale = INFINITY;  // of the stages that are not all zero
  float last_unscale = 0.0f;

  __device__ __forceinline__ void add_stage(float stage_unscale) {
    unscale = fmaxf(unscale, stage_unscale);
    if (stage_unscale != 0.0f) smallest_unscale = fminf(smallest_unscale, stage_unscale);
    last_unscale = stage_unscale;
  }
};

// A consumer thread's state while it works on one tile.
struct Sums {
  float total[kLaneSums] = {};
  float stage[kLaneSums];  // the last one's, still scaled
  RowRange of_row[2];
  RowRange of_column;  // thread t watches the column whose scales are at position t
};

// In shared memory, one for each consumer.
class LossGuard {
 public:
  // Called by the whole consumer. Bit i of the result stands for this lane's sum i.
  template <Precision kPrecision>
  __device__ __forceinline__ uint64_t find_suspects(const Sums& sums, int consumer) {
    constexpr float kFactor = SplitScale<kPrecision>::kLimit / SplitScale<kPrecision>::kAllowedLoss;
    const auto needed = [](const RowRange& a, const RowRange& b) {
      // A stage whose two factors multiply to zero is lost whole. It is below 2^-114, and there are at most
      // 2^24.
      const float for_lost_stages = a.smallest_unscale * b.smallest_unscale == 0.0f ? 0x1p-68f : 0.0f;
      return fmaf(a.loss * kFactor, b.unscale, fmaf(a.unscale, b.loss * kFactor, for_lost_stages));
    };
    sync_consumer(consumer);  // every warp has read the last tile's ranges
    of_column_[threadIdx.x % kWarpgroupSize] = sums.of_column;
    of_warp_[warp_index() % kWarps] = {warp_max(sums.of_column.unscale), warp_max(sums.of_column.loss),
                                       warp_min(sums.of_column.smallest_unscale)};
    sync_consumer(consumer);

    // Nearly always, each row's smallest sum passes even beside the worst column.
    RowRange worst;
#pragma unroll
    for (const RowRange& range : of_warp_)
      worst = {fmaxf(worst.unscale, range.unscale), fmaxf(worst.loss, range.loss),
               fminf(worst.smallest_unscale, range.smallest_unscale)};
    float smallest[2] = {INFINITY, INFINITY}, zero_if_finite[2] = {};
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      smallest[i / 2 % 2] = fminf(smallest[i / 2 % 2], fabsf(sums.total[i]));
      zero_if_finite[i / 2 % 2] = fmaf(sums.total[i], 0.0f, zero_if_finite[i / 2 % 2]);
    }
    if (smallest[0] + zero_if_finite[0] >= needed(sums.of_row[0], worst) &&
        smallest[1] + zero_if_finite[1] >= needed(sums.of_row[1], worst))
      return 0;

    uint32_t suspects[2] = {};
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      const RowRange &a = sums.of_row[i / 2 % 2],
                     b = of_column_[scale_position(i / 4 * 8 + i % 2) + lane_index() % 4 * 4];
      const float shown = fmaxf(fabsf(sums.total[i]), fabsf(sums.stage[i]) * b.last_unscale * a.last_unscale);
      if (!(shown >= needed(a, b) && isfinite(sums.total[i]))) suspects[i / 32] |= 1u << i % 32;
    }
    return uint64_t{suspects[1]} << 32 | suspects[0];
  }

 private:
  static constexpr int kWarps = kWarpgroupSize / kWarpSize;

  // Values that are not negative order as their bits do.
  __device__ __forceinline__ static float warp_max(float value) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value)));
  }

  __device__ __forceinline__ static float warp_min(float value) {
    return __uint_as_float(__reduce_min_sync(kAllLanes, __float_as_uint(value)));
  }

  RowRange of_column_[kRecordRows];
  RowRange of_warp_[kWarps];
};

}  // namespace fusewright::sm90
