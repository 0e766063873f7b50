// From a group's moments to the map that normalises one of its channels.
#pragma once

#include "block/vector.cuh"
#include "ops/group_norm/problem.h"

namespace fusewright {

// Subtracting first keeps a large mean from cancelling the result.
struct ChannelMap {
  float mean;
  float scale;
  float shift;

  __device__ __forceinline__ float operator()(float value) const { return fmaf(value - mean, scale, shift); }
};

struct alignas(8) Affine {
  float weight;
  float bias;

  template <class T>
  __device__ __forceinline__ static uint2 fetch(const GroupNormProblem& problem, int channel) {
    return {fetch_channel<T>(problem.weight, channel), fetch_channel<T>(problem.bias, channel)};
  }

  template <class T>
  __device__ __forceinline__ static Affine convert(const GroupNormProblem& problem, uint2 bits) {
    return {convert_channel<T>(problem.weight, bits.x, 1.0f), convert_channel<T>(problem.bias, bits.y, 0.0f)};
  }

  template <class T>
  __device__ __forceinline__ static Affine load(const GroupNormProblem& problem, int channel) {
    return convert<T>(problem, fetch<T>(problem, channel));
  }
};

struct GroupStatistics {
  float mean;
  float mean_rest;  // what `mean` lost to rounding
  float inverse_deviation;

  __device__ __forceinline__ GroupStatistics(const Moments& moments, float eps)
      : mean(moments.mean_high + moments.mean_low),
        mean_rest(moments.mean_low - (mean - moments.mean_high)),
        inverse_deviation(rsqrtf(fmaf(moments.squared_deviations, fast_reciprocal(moments.count), eps))) {}

  __device__ __forceinline__ ChannelMap map_of(Affine affine) const {
    const float scale = inverse_deviation * affine.weight;
    return {mean, scale, fmaf(-mean_rest, scale, affine.bias)};
  }
};

}  // namespace fusewright
