// A thread's share of a warpgroup's 64 x 128 sums of split products, and what it knows of their operands.
//
// A warp holds 16 rows. Lane 4 g + t has rows 2 g and 2 g + 1 and, as its column j of 32, column
// 8 (j / 2) + 2 t + j % 2.
#pragma once

#include "block/reduce.cuh"
#include "block/sm90/split/half_parts.cuh"

namespace fusewright::sm90 {

inline constexpr int kSplitColumns = 128;
inline constexpr int kLaneColumns = kSplitColumns / 4, kLaneSums = 2 * kLaneColumns;

__device__ __forceinline__ constexpr int row_in_warp(int lane, int row) { return lane / 4 * 2 + row; }
__device__ __forceinline__ constexpr int column_in_warp(int lane, int column) {
  return column / 2 * 8 + lane % 4 * 2 + column % 2;
}
__device__ __forceinline__ constexpr int sum_index(int row, int column) {
  return column / 2 * 4 + 2 * row + column % 2;
}

// Where the scales of a column lie: the four that one lane needs of each 16 are neighbours.
__device__ __forceinline__ constexpr int scale_position(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
}

// Of the column that a thread watches. A warp meets each quarter of the columns, and each bank.
__device__ __forceinline__ int watched_position() {
  return lane_index() + (threadIdx.x / 8 + warp_index()) % 4 * kWarpSize;
}

// One line over all of K, which is cut into up to kZones zones of whole stages, counted from its end.
struct alignas(16) LineRange {
  static constexpr int kZones = 15;

  float unscale = 0.0f;  // the largest, with its zone in the last bits
  float loss = 0.0f;     // the sum
  uint32_t marks = 0;    // Loss's two flags, the zones that are not all zero, then those that lost something
  float last_unscale = 0.0f;

  __device__ __forceinline__ void add_scale(int zone, float stage_unscale) {
    last_unscale = stage_unscale;
    if (stage_unscale != 0.0f)
      marks |= 4 << zone, unscale = fmaxf(unscale, __uint_as_float(__float_as_uint(stage_unscale) | zone));
  }

  __device__ __forceinline__ void add_loss(int zone, Loss stage_loss) {
    loss += stage_loss.amount, marks |= stage_loss.flags;
    if (stage_loss.amount != 0.0f) marks |= 4 << kZones << zone;
  }

  // For a row of which four lanes each saw a quarter.
  __device__ __forceinline__ void merge_in_quad() {
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      loss += __shfl_xor_sync(kAllLanes, loss, distance);
      marks |= __shfl_xor_sync(kAllLanes, marks, distance);
    }
  }

  __device__ __forceinline__ int peak_zone() const { return __float_as_uint(unscale) & 15; }
  __device__ __forceinline__ uint32_t zones() const { return marks >> 2 & (1 << kZones) - 1; }
  __device__ __forceinline__ uint32_t lossy_zones() const { return marks >> 2 >> kZones; }
};

struct SplitSums {
  float total[kLaneSums] = {};
  float stage[kLaneSums];  // the last one's, still scaled
  LineRange of_row[2];
  LineRange of_column;
  float lift = 0.0f;  // the totals are its cube too large, until `unlift`

  __device__ __forceinline__ bool has_chosen_lift() const { return lift != 0.0f; }

  // Lifted, no product of two scales underflows while its stage still counts. The first stage's largest
  // scales guess whether there is room for that; a wrong guess overflows, which the guard sees.
  __device__ __forceinline__ void choose_lift_once(const float (&of_b)[kLaneColumns]) {
    if (has_chosen_lift()) return;
    float b[2] = {};
#pragma unroll
    for (int i = 0; i < kLaneColumns; ++i) b[i % 2] = fmaxf(b[i % 2], of_b[i]);
    const float largest_a = fmaxf(of_row[0].unscale, of_row[1].unscale), largest_b = fmaxf(b[0], b[1]);
    lift = largest_a < 0x1p36f && largest_b < 0x1p50f && largest_a * largest_b < 0x1p20f ? 0x1p16f : 1.0f;
  }

  __device__ __forceinline__ void unlift() {
    const float factor = lift == 1.0f ? 1.0f : 0x1p-48f;
#pragma unroll
    for (float& sum : total) sum *= factor;
  }

  __device__ __forceinline__ void lift_rows(float (&of_a)[2]) const {
    for (int row = 0; row < 2; ++row) of_a[row] = of_row[row].last_unscale * (lift * lift * lift);
  }

  // Over a run of stages in which the columns keep their scales, one FMA a sum is enough for each stage.
  __device__ __forceinline__ void add_stage_to(float (&run)[kLaneSums], const float (&lifted_of_a)[2]) const {
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      const int at = sum_index(i % 2, i / 2);
      run[at] = fmaf(stage[at], lifted_of_a[i % 2], run[at]);
    }
  }

  // `of_b` has the run's unscale for four of this lane's columns, from `first` on.
  __device__ __forceinline__ void end_run(float (&run)[kLaneSums], int first, const float (&of_b)[4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int at = sum_index(i % 2, first + i / 2);
      total[at] = fmaf(run[at], of_b[i / 2], total[at]);
      asm volatile("mov.f32 %0, 0f00000000;"
                   : "=f"(run[at]));  // or it is cleared again in every branch that follows
    }
  }

  // Where no registers are left for a run. `of_b` has the stage's unscale for each of this lane's columns.
  __device__ __forceinline__ void lift_columns(float (&of_b)[kLaneColumns]) const {
#pragma unroll
    for (float& unscale : of_b) unscale *= lift * lift;
  }

  __device__ __forceinline__ void add_stage_in_two_steps(const float (&lifted_of_b)[kLaneColumns]) {
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      const int at = sum_index(i % 2, i / 2);
      total[at] = fmaf(stage[at] * lifted_of_b[i / 2], of_row[i % 2].last_unscale * lift, total[at]);
    }
  }
};

}  // namespace fusewright::sm90
