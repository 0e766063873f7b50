// The taps of one output, and its sum straight from the definition.
#pragma once

#include "block/vector.cuh"
#include "ops/conv_transpose/problem.h"

namespace fusewright {

struct OutputTaps {
  int step_y;
  int step_x;
  PhaseTaps y = {};
  PhaseTaps x = {};

  __device__ __forceinline__ OutputTaps(const ConvProblem& problem, int output_y, int output_x)
      : step_y(output_y + problem.y.output_shift()), step_x(output_x + problem.x.output_shift()) {
    y = taps_of_phase(problem.y, peel(step_y, problem.y.phases()));
    x = taps_of_phase(problem.x, peel(step_x, problem.x.phases()));
  }
};

// Of up to kChannels neighbouring channels, without their biases. `channel` counts within the group.
// With kAcrossGroups, each is a group of its own. A single sum stops at the first NaN, which nothing can
// undo.
template <class T, bool kAcrossGroups = false, int kChannels>
__device__ __forceinline__ void add_direct_sums(float (&sums)[kChannels], const ConvProblem& problem,
                                                int64_t sample, int group, int channel, int output_y,
                                                int output_x) {
  const ImageStrides &of_input = problem.input_strides, &of_weight = problem.weight_strides;
  const int64_t first_in_channel = int64_t{group} * problem.in_channels;
  const T* input =
      static_cast<const T*>(problem.input) + sample * of_input.outer + first_in_channel * of_input.channel;
  const T* weight = static_cast<const T*>(problem.weight) + group * problem.weight_group_stride +
                    channel * of_weight.channel;
  const OutputTaps taps(problem, output_y, output_x);
  const int count = kAcrossGroups ? problem.groups - group : problem.out_channels - channel;
  const int64_t inputs_apart = problem.in_channels * of_input.channel,
                weights_apart = kAcrossGroups ? problem.weight_group_stride : of_weight.channel;

#pragma unroll 1
  for (int j = 0; j < taps.y.count; ++j) {
    const int y = taps.y.input_position(taps.step_y, j);
    if (!is_inside(y, problem.y.input)) continue;
#pragma unroll 1
    for (int i = 0; i < taps.x.count; ++i) {
      const int x = taps.x.input_position(taps.step_x, i);
      if (!is_inside(x, problem.x.input)) continue;
      const T* pixel = input + y * of_input.y + x * of_input.x;
      const T* tap =
          weight + taps.y.kernel_position(j) * of_weight.y + taps.x.kernel_position(i) * of_weight.x;
      float of_tap[kChannels] = {};
#pragma unroll(kChannels == 1 || kAcrossGroups ? 1 : 2)
      for (int c = 0; c < problem.in_channels; ++c) {
        T values[kChannels] = {}, weights[kChannels] = {};  // all in flight at once
#pragma unroll
        for (int own = 0; own < kChannels; ++own) {
          if (own > 0 && own >= count) continue;
          if (own == 0 || kAcrossGroups) values[own] = pixel[c * of_input.channel + own * inputs_apart];
          weights[own] = tap[c * of_weight.outer + own * weights_apart];
        }
#pragma unroll
        for (int own = 0; own < kChannels; ++own)
          of_tap[own] = fmaf(static_cast<float>(values[kAcrossGroups ? own : 0]),
                             static_cast<float>(weights[own]), of_tap[own]);
      }
#pragma unroll
      for (int own = 0; own < kChannels; ++own) sums[own] += of_tap[own];
      if (kChannels == 1 && isnan(sums[0])) return;
    }
  }
}

template <class T>
__device__ __forceinline__ float direct_sum(const ConvProblem& problem, int64_t sample, int group,
                                            int channel, int output_y, int output_x) {
  float sum[1] = {};
  add_direct_sums<T>(sum, problem, sample, group, channel, output_y, output_x);
  return sum[0];
}

}  // namespace fusewright
