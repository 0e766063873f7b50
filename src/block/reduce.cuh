// Reductions across a warp or a block. Their order is fixed, so results repeat bit for bit.
#pragma once

#include "math/moments.h"

namespace fusewright {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

// The shuffle shows the compiler that all lanes agree, so what follows from it can live in uniform registers.
__device__ __forceinline__ int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }

// threadIdx.x, read here and now. What is computed from it cannot be hoisted into a main loop's registers.
__device__ __forceinline__ int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Every lane gets the sum.
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Sums kCount values across the warp in about kCount shuffles instead of 5 * kCount: at each level a lane
// passes on the half that its partner keeps. Lane l gets the sum of value l / (32 / kCount).
template <int kCount, int kDistance = kWarpSize / 2>
__device__ __forceinline__ float warp_sum_each(const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    float sum = values[0];
#pragma unroll
    for (int distance = kDistance; distance > 0; distance /= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    return sum;
  } else {
    const bool keeps_upper = lane_index() & kDistance;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float lower = values[i], upper = values[i + kCount / 2];
      kept[i] =
          (keeps_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, keeps_upper ? lower : upper, kDistance);
    }
    return warp_sum_each<kCount / 2, kDistance / 2>(kept);
  }
}

// Every lane gets the result.
__device__ __forceinline__ Moments warp_merge(Moments moments) {
  const auto from_lane = [](const Moments& own, int lane) {
    return Moments{__shfl_sync(kAllLanes, own.count, lane), __shfl_sync(kAllLanes, own.mean_high, lane),
                   __shfl_sync(kAllLanes, own.mean_low, lane),
                   __shfl_sync(kAllLanes, own.squared_deviations, lane)};
  };
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    moments = merge(moments, from_lane(moments, lane_index() ^ distance));
  }
  return from_lane(moments, 0);  // merging is not exactly commutative, so the lanes differ in their last bits
}

// Every thread gets the result. The block is whole warps, and calls this at most once.
__device__ __forceinline__ Moments block_merge(Moments moments) {
  __shared__ Moments of_warp[kWarpSize];
  moments = warp_merge(moments);
  if (blockDim.x == kWarpSize) return moments;
  if (lane_index() == 0) of_warp[warp_index()] = moments;
  __syncthreads();
  return warp_merge(lane_index() < blockDim.x / kWarpSize ? of_warp[lane_index()] : Moments{});
}

}  // namespace fusewright
