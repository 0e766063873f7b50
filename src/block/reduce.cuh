// Reductions across a warp or a block. Their order is fixed, so results repeat bit for bit.
#pragma once

#include "math/moments.h"

namespace fusewright {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }

// The shuffle shows the compiler that all lanes agree, so what follows from the value can live in uniform
// registers. It also makes it keep the value, where it would load an argument again.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ __forceinline__ int uniform_warp_index() { return uniform(warp_index()); }

// threadIdx.x, read here and now. What is computed from it cannot be hoisted into a main loop's registers.
__device__ __forceinline__ int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Likewise for any value: what follows from it is computed again instead of being kept in registers.
__device__ __forceinline__ int fresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// As __syncthreads, but warps may come to it from different branches.
template <int kName>
__device__ __forceinline__ void meet_at_barrier() {
  asm volatile("barrier.sync %0;" ::"n"(kName) : "memory");
}

// Every lane gets the sum.
__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Sums kCount values across the warp in about kCount shuffles instead of 5 * kCount: at each level a lane
// passes on the half that its partner keeps. Lane l gets the sum of value l / (32 / kCount). Lanes that are
// closer than kLeastDistance keep sums of their own.
template <int kCount, int kDistance = kWarpSize / 2, int kLeastDistance = 1>
__device__ __forceinline__ float warp_sum_each(const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    float sum = values[0];
#pragma unroll
    for (int distance = kDistance; distance >= kLeastDistance; distance /= 2)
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
    return warp_sum_each<kCount / 2, kDistance / 2, kLeastDistance>(kept);
  }
}

// `size` neighbouring threads that add up pairs of values: a power of two within a warp, or else the whole
// block of up to 512. Every thread of the block takes part in every sum, and gets its team's totals.
struct Team {
  int size;

  __device__ __forceinline__ int member() const { return threadIdx.x & (size - 1); }
  __device__ __forceinline__ int index() const { return threadIdx.x >> (__ffs(size) - 1); }
  __device__ __forceinline__ int count() const { return blockDim.x >> (__ffs(size) - 1); }

  __device__ __forceinline__ void sum_in_warp(float& a, float& b) const {
#pragma unroll
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      if (distance >= size) continue;
      a += __shfl_xor_sync(kAllLanes, a, distance);
      b += __shfl_xor_sync(kAllLanes, b, distance);
    }
  }

  __device__ __forceinline__ void sum(float& a, float& b) const {
    constexpr int kMostWarps = 16;
    __shared__ __align__(16) float2 of_warp[kMostWarps];
    sum_in_warp(a, b);
    if (size <= kWarpSize) return;
    __syncthreads();  // the last sum has been read
    if (lane_index() == 0) of_warp[warp_index()] = {a, b};
    __syncthreads();
    a = b = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kMostWarps; warp += 2) {
      if (warp * kWarpSize >= size) break;
      const float4 pair = *reinterpret_cast<const float4*>(of_warp + warp);
      a += pair.x + pair.z, b += pair.y + pair.w;
    }
  }

  // Of each member's own moments.
  __device__ __forceinline__ Moments merge(const Moments& own) const {
    return combine([&](auto visit) { visit(own); }, [&](float& a, float& b) { sum(a, b); });
  }

  // Of the `parts` moments from `first` on.
  __device__ __forceinline__ Moments merge(const Moments* first, int parts) const {
    const auto for_each_part = [&](auto visit) {
#pragma unroll 4
      for (int i = member(); i < parts; i += size) visit(Moments{first[i]});
    };
    return combine(for_each_part, [&](float& a, float& b) { sum(a, b); });
  }
};

}  // namespace fusewright
