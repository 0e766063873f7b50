// The device side of problem.h's Shortcut.
#pragma once

#include "block/reduce.cuh"
#include "ops/conv/problem.h"
#include "ops/group_norm/channel_map.cuh"

namespace fusewright {

template <class T>
__device__ __forceinline__ ChannelMap batch_norm_of(const Shortcut& shortcut, int channel) {
  const auto load = [&](const ChannelVector& vector, float fallback) {
    return load_channel<T>(vector, channel, fallback);
  };
  return {load(shortcut.mean, 0.0f) - load(shortcut.conv_bias, 0.0f),
          load(shortcut.weight, 1.0f) * rsqrtf(load(shortcut.variance, 1.0f) + shortcut.eps),
          load(shortcut.bias, 0.0f)};
}

// For the sums of one pixel, at `offset` in the output, and of the channels from `first` on that lie before
// `end`.
template <class T, int kCount>
__device__ __forceinline__ void apply_shortcut(const ConvProblem& problem, int64_t offset, int first, int end,
                                               float (&sums)[kCount]) {
  const Shortcut& shortcut = problem.shortcut;
  if (!shortcut.exists()) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int channel = fresh(min(first + i, end - 1));
    if (shortcut.mean.data) sums[i] = batch_norm_of<T>(shortcut, channel)(sums[i]);
    if (shortcut.residual)
      sums[i] += static_cast<float>(
          static_cast<const T*>(shortcut.residual)[offset + channel * problem.output_strides.channel]);
  }
}

}  // namespace fusewright
