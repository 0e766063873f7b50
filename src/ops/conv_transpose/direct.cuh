#pragma once

#include "ops/conv_transpose/problem.h"

namespace fusewright {

// One output's sum straight from the definition, without its bias. `channel` counts within the group.
// It stops at the first NaN, which nothing can undo.
template <class T>
__device__ __forceinline__ float direct_sum(const ConvProblem& problem, int64_t sample, int group,
                                            int channel, int output_y, int output_x) {
  const ImageStrides &of_input = problem.input_strides, &of_weight = problem.weight_strides;
  const int64_t first_in_channel = int64_t{group} * problem.in_channels;
  const T* input =
      static_cast<const T*>(problem.input) + sample * of_input.outer + first_in_channel * of_input.channel;
  const T* weight = static_cast<const T*>(problem.weight) + group * problem.weight_group_stride +
                    channel * of_weight.channel;
  int step_y = output_y + problem.y.output_shift(), step_x = output_x + problem.x.output_shift();
  const PhaseTaps taps_y = taps_of_phase(problem.y, peel(step_y, problem.y.phases()));
  const PhaseTaps taps_x = taps_of_phase(problem.x, peel(step_x, problem.x.phases()));

  float sum = 0.0f;
#pragma unroll 1
  for (int j = 0; j < taps_y.count; ++j) {
    const int y = taps_y.input_position(step_y, j);
    if (!is_inside(y, problem.y.input)) continue;
#pragma unroll 1
    for (int i = 0; i < taps_x.count; ++i) {
      const int x = taps_x.input_position(step_x, i);
      if (!is_inside(x, problem.x.input)) continue;
      const T* pixel = input + y * of_input.y + x * of_input.x;
      const T* tap =
          weight + taps_y.kernel_position(j) * of_weight.y + taps_x.kernel_position(i) * of_weight.x;
      float of_tap = 0.0f;
#pragma unroll 1
      for (int c = 0; c < problem.in_channels; ++c) {
        of_tap = fmaf(static_cast<float>(pixel[c * of_input.channel]),
                      static_cast<float>(tap[c * of_weight.outer]), of_tap);
      }
      sum += of_tap;
      if (isnan(sum)) return sum;
    }
  }
  return sum;
}

}  // namespace fusewright
