// The float32 kernel's slow route: sums worked out again from the operands in device memory, by plain FMAs.
//
// A warp holds 16 rows by 128 columns. Sum i of lane l is row 2 (l / 4) + i / 2 % 2, column
// 8 (i / 4) + 2 (l % 4) + i % 2. Everything here is called by whole warps.
#pragma once

#include "block/reduce.cuh"
#include "ops/gemm/sm90/schedule.cuh"

namespace fusewright::sm90 {

inline constexpr int kLaneSums = kRecordRows / 2;

class ExactSums {
 public:
  __device__ __forceinline__ ExactSums(const GemmLaunch& launch, const GemmWork& work, int row, int column)
      : launch_(launch),
        a_(corner_of<float>(launch.problem.a, work.offsets.a, row, work.k)),
        b_(corner_of<float>(launch.problem.b, work.offsets.b, column, work.k)),
        rows_(clamp_to(launch.problem.m - row, 16)),
        columns_(clamp_to(launch.problem.n - column, kRecordRows)),
        depth_(work.depth) {}

  // Replaces the sums whose bits are set in `suspects`: one by one if they are few, else all at once.
  __device__ __forceinline__ void redo(float (&sums)[kLaneSums], uint64_t suspects) const {
    constexpr int kMostSingles = 48;  // about where the two take the same time
    uint64_t existing = 0;
#pragma unroll 1
    for (int i = 0; i < kLaneSums; ++i) {
      existing |= uint64_t{row_of(lane_index(), i) < rows_ && column_of(lane_index(), i) < columns_} << i;
    }
    suspects &= existing;
    const int count = __reduce_add_sync(kAllLanes, __popcll(suspects));
    if (launch_.counters && lane_index() == 0) {
      count > kMostSingles ? atomicAdd(&launch_.counters->redone_tiles, 1)
                           : atomicAdd(&launch_.counters->redone_sums, count);
    }
    if (count > kMostSingles) return redo_all(sums);

#pragma unroll 1
    while (const uint32_t lanes = __ballot_sync(kAllLanes, suspects != 0)) {
      const int lane = __ffs(lanes) - 1, index = __shfl_sync(kAllLanes, __ffsll(suspects) - 1, lane);
      const float sum = dot(row_of(lane, index), column_of(lane, index));
      const int own_index = lane == lane_index() ? index : -1;
      if (own_index >= 0) suspects &= suspects - 1;
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i) sums[i] = i == own_index ? sum : sums[i];
    }
  }

 private:
  __device__ __forceinline__ static int row_of(int lane, int i) { return lane / 4 * 2 + i / 2 % 2; }
  __device__ __forceinline__ static int column_of(int lane, int i) {
    return i / 4 * 8 + lane % 4 * 2 + i % 2;
  }

  __device__ __forceinline__ float dot(int row, int column) const {
    constexpr int kInFlight = 16;
    const Operand &of_a = launch_.problem.a, &of_b = launch_.problem.b;
    const float* a = a_ + row * of_a.row_stride + lane_index() * of_a.k_stride;
    const float* b = b_ + column * of_b.row_stride + lane_index() * of_b.k_stride;
    float sum = 0.0f;
#pragma unroll 1
    for (int first = lane_index(); first < depth_; first += kInFlight * kWarpSize) {
      float left[kInFlight], right[kInFlight], part = 0.0f;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, a += kWarpSize * of_a.k_stride, b += kWarpSize * of_b.k_stride) {
        const bool exists = first + i * kWarpSize < depth_;
        left[i] = exists ? *a : 0.0f, right[i] = exists ? *b : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) part = fmaf(left[i], right[i], part);
      sum += part;
    }
    return warp_sum(sum);
  }

  // Each lane loads four columns, and shuffles hand them round. Rows and columns past the edge repeat the
  // last.
  __device__ __forceinline__ void redo_all(float (&sums)[kLaneSums]) const {
    const Operand &of_a = launch_.problem.a, &of_b = launch_.problem.b;
    const float *a[2], *b[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) a[i] = a_ + min(row_of(lane_index(), 2 * i), rows_ - 1) * of_a.row_stride;
#pragma unroll
    for (int i = 0; i < 4; ++i) b[i] = b_ + min(i * kWarpSize + lane_index(), columns_ - 1) * of_b.row_stride;
#pragma unroll
    for (float& sum : sums) sum = 0.0f;

#pragma unroll 1
    for (int first = 0; first < depth_; first += kStageDepth) {
      float parts[kLaneSums] = {};
#pragma unroll 1
      for (int k = first; k < min(first + kStageDepth, depth_); ++k) {
        float left[2], right[4];
#pragma unroll
        for (int i = 0; i < 2; ++i) left[i] = a[i][k * of_a.k_stride];
#pragma unroll
        for (int i = 0; i < 4; ++i) right[i] = b[i][k * of_b.k_stride];
#pragma unroll
        for (int i = 0; i < kLaneSums; ++i) {
          if (i % 4 >= 2) continue;
          const float value = __shfl_sync(kAllLanes, right[i / 16], column_of(lane_index(), i % 16));
          parts[i] = fmaf(left[0], value, parts[i]);
          parts[i + 2] = fmaf(left[1], value, parts[i + 2]);
        }
      }
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i) sums[i] += parts[i];
    }
  }

  const GemmLaunch& launch_;
  const float* a_;
  const float* b_;
  int rows_;
  int columns_;
  int depth_;
};

}  // namespace fusewright::sm90
