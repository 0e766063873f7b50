// Finds the sums of float16 parts that cannot be trusted. docs/accuracy.md has the argument.
//
// What underflow took from a sum is at most each line's loss times the other's largest value. That must be a
// small share of the sum of the terms' magnitudes, of which the total is a lower bound. So is the last stage,
// which speaks for a total that is small only by chance. A loss that meets only zeros does no harm at all.
//
// A warpgroup shares its columns' ranges through shared memory, behind one barrier. Another, the caller's,
// must come before the next tile's.
#pragma once

#include "block/sm90/pipeline.cuh"
#include "block/sm90/split/sums.cuh"

namespace fusewright::sm90 {

// For each of a lane's two rows, a bit for each of its columns.
struct Suspects {
  uint32_t certain[2] = {};
  uint32_t by_row[2] = {};  // these two are right after all if that line's small values meet only zeros
  uint32_t by_column[2] = {};

  __device__ __forceinline__ uint32_t of_row(int row) const {
    return certain[row] | by_row[row] | by_column[row];
  }
};

template <Precision kPrecision>
class Guard {
 public:
  // Called by the whole warpgroup, on sums that are no longer lifted.
  __device__ __forceinline__ Suspects find_suspects(const SplitSums& sums, int consumer) {
    of_column_[threadIdx.x % kWarpgroupSize] = sums.of_column;
    of_warp_[warp_index() % kWarps] = {warp_max(sums.of_column.unscale), warp_max(sums.of_column.loss)};
    sync_consumer(consumer);
    return all_pass_at_once(sums) ? Suspects{} : test_each(sums);
  }

  __device__ __forceinline__ const LineRange& of_column(int column) const {
    return of_column_[scale_position(column)];
  }

  // For values that are not negative, which order as their bits do.
  __device__ __forceinline__ static float warp_max(float value) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value)));
  }

 private:
  static constexpr int kWarps = kWarpgroupSize / kWarpSize;

  __device__ __forceinline__ static float needed_for_loss(const LineRange& a, const LineRange& b) {
    constexpr float kLimit = HalfSplit<kPrecision>::kLimit;
    return fmaf(a.loss * kLimit, b.unscale, a.unscale * (b.loss * kLimit));
  }

  // Without the lift, each of up to 2^24 stages may lose 2^-114, or 2^-150 of the row's scale.
  __device__ __forceinline__ static float needed_for_scales(const SplitSums& sums, int row) {
    const float unscale = sums.of_row[row].unscale;
    return sums.lift == 1.0f && unscale != 0.0f ? fmaf(unscale, 0x1p-104f, 0x1p-68f) : 0.0f;
  }

  // Whether a NaN or an infinity is the operands' own, and not made by overflow or by a flushed factor.
  __device__ __forceinline__ static bool explains_non_finite(const LineRange& a, const LineRange& b) {
    return ((a.marks | b.marks) & Loss::kFlags) == Loss::kNonFinite && fmaxf(a.unscale, b.unscale) < 0x1p10f;
  }

  // Nearly always, each row's smallest sum passes even beside the worst column.
  __device__ __forceinline__ bool all_pass_at_once(const SplitSums& sums) const {
    LineRange worst;
#pragma unroll
    for (const LineRange& range : of_warp_)
      worst = {fmaxf(worst.unscale, range.unscale), fmaxf(worst.loss, range.loss)};
    bool passes = true;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float smallest = INFINITY, zero_if_finite = 0.0f;
#pragma unroll
      for (int column = 0; column < kLaneColumns; ++column) {
        const float total = sums.total[sum_index(row, column)];
        smallest = fminf(smallest, fabsf(total)), zero_if_finite = fmaf(total, 0.0f, zero_if_finite);
      }
      passes &= smallest + zero_if_finite >=
                needed_for_loss(sums.of_row[row], worst) + needed_for_scales(sums, row);
    }
    return passes;
  }

  __device__ __forceinline__ Suspects test_each(const SplitSums& sums) const {
    Suspects suspects;
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      const int row = i % 2, column = i / 2;
      const LineRange &a = sums.of_row[row],
                      b = of_column_[scale_position(column_in_warp(0, column)) + lane_index() % 4 * 4];
      const float total = sums.total[sum_index(row, column)],
                  last = sums.stage[sum_index(row, column)] * (a.last_unscale * b.last_unscale);
      const float shown = fmaxf(fabsf(total), fabsf(fmaf(last, 0.0f, last)));  // an overflow shows nothing
      const bool is_finite = isfinite(total), is_short = is_finite & !(shown >= needed_for_loss(a, b));
      const bool is_certain =
          is_finite ? shown < needed_for_scales(sums, row) : sums.lift == 1.0f || !explains_non_finite(a, b);
      suspects.certain[row] |= uint32_t{is_certain} << column;
      suspects.by_row[row] |= uint32_t{is_short && a.may_harm(b)} << column;
      suspects.by_column[row] |= uint32_t{is_short && b.may_harm(a)} << column;
    }
    return suspects;
  }

  LineRange of_column_[kSplitColumns];
  LineRange of_warp_[kWarps];
};

}  // namespace fusewright::sm90
