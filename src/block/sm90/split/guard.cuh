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
  uint32_t unproven[2] = {};  // right after all if its terms are large enough
  uint32_t by_row[2] = {};    // these two are zero, and right if that line's small values meet only zeros
  uint32_t by_column[2] = {};

  __device__ __forceinline__ uint32_t of_row(int row) const {
    return certain[row] | unproven[row] | by_row[row] | by_column[row];
  }
};

template <Precision kPrecision>
class Guard {
 public:
  // Called by the whole warpgroup, on sums that are no longer lifted.
  __device__ __forceinline__ Suspects find_suspects(const SplitSums& sums, int consumer) {
    of_column_[watched_position()] = sums.of_column;
    of_warp_[warp_index() % kWarps] = {warp_max(sums.of_column.unscale), warp_max(sums.of_column.loss)};
    sync_consumer(consumer);
    if (all_pass_at_once(sums)) [[likely]]
      return {};
    return test_each(sums);
  }

  __device__ __forceinline__ const LineRange& of_column(int column) const {
    return of_column_[scale_position(column)];
  }

  // The sum of the terms' magnitudes from which one line's loss is harmless beside another's values.
  __device__ __forceinline__ static float needed_for(const LineRange& lossy, const LineRange& other) {
    return lossy.loss * HalfSplit<kPrecision>::kLimit * other.unscale;
  }

 private:
  static constexpr int kWarps = kWarpgroupSize / kWarpSize;

  // For values that are not negative, which order as their bits do.
  __device__ __forceinline__ static float warp_max(float value) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(value)));
  }

  __device__ __forceinline__ static float needed(const SplitSums& sums, int row, const LineRange& column) {
    return needed_for_scales(sums, row, column) + needed_for(sums.of_row[row], column) +
           needed_for(column, sums.of_row[row]);
  }

  // Without the lift, each of up to 2^24 stages may lose 2^-114, or 2^-150 of the scale that is applied last.
  __device__ __forceinline__ static float needed_for_scales(const SplitSums& sums, int row,
                                                            const LineRange& column) {
    const float unscale = sums.of_row[row].unscale;
    return sums.lift == 1.0f && unscale != 0.0f ? fmaf(fmaxf(unscale, column.unscale), 0x1p-104f, 0x1p-68f)
                                                : 0.0f;
  }

  // Whether a NaN or an infinity is the operands' own, and not made by overflow or by a flushed factor.
  __device__ __forceinline__ static bool explains_non_finite(const LineRange& a, const LineRange& b) {
    return (((a.marks | b.marks) & Loss::kFlags) == Loss::kNonFinite) &
           (fmaxf(a.unscale, b.unscale) < 0x1p10f);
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
      passes &= smallest + zero_if_finite >= needed(sums, row, worst);
    }
    return passes;
  }

  __device__ __forceinline__ Suspects test_each(const SplitSums& sums) const {
    const LineRange* own_columns = of_column_ + fresh_thread_index() % 4u * 4;
    uint32_t doubted[2] = {};
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      const int row = i % 2, column = i / 2;
      const LineRange b = own_columns[scale_position(column_in_warp(0, column))];
      const float total = sums.total[sum_index(row, column)],
                  last =
                      sums.stage[sum_index(row, column)] * (sums.of_row[row].last_unscale * b.last_unscale);
      const float shown = fmaxf(fabsf(total), fabsf(fmaf(last, 0.0f, last)));  // an overflow shows nothing
      if (!(fmaf(total, 0.0f, shown) >= needed(sums, row, b))) doubted[row] |= 1u << column;
    }
    Suspects suspects;
    if (doubted[0] | doubted[1]) sort(suspects, sums, 0, doubted[0]), sort(suspects, sums, 1, doubted[1]);
    return suspects;
  }

  __device__ __forceinline__ void sort(Suspects& suspects, const SplitSums& sums, int row,
                                       uint32_t doubted) const {
    uint32_t zero = 0, finite = 0, explained = 0, meeting = 0, by_row = 0, by_column = 0;
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column) {
      if (sums.total[sum_index(row, column)] == 0.0f) zero |= 1u << column;
      if (isfinite(sums.total[sum_index(row, column)])) finite |= 1u << column;
    }
#pragma unroll 4
    for (int column = 0; column < kLaneColumns; ++column) {
      const LineRange &a = sums.of_row[row], b = of_column(column_in_warp(lane_index(), column));
      const uint32_t bit = 1u << column;
      if (explains_non_finite(a, b)) explained |= bit;
      if (a.zones() & b.zones()) meeting |= bit;
      if (a.lossy_zones() & b.zones()) by_row |= bit;
      if (a.zones() & b.lossy_zones()) by_column |= bit;
    }
    if (sums.lift == 1.0f) {
      suspects.certain[row] = doubted & (meeting | ~finite);
    } else {
      suspects.certain[row] = ~finite & ~explained;
      suspects.unproven[row] = doubted & finite & ~zero & (by_row | by_column);
      suspects.by_row[row] = doubted & zero & by_row, suspects.by_column[row] = doubted & zero & by_column;
    }
  }

  LineRange of_column_[kSplitColumns];
  LineRange of_warp_[kWarps];
};

}  // namespace fusewright::sm90
