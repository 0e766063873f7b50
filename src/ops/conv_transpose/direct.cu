// output = epilogue(conv_transpose2d(input, weight)), an output at a time: from the operands, where groups
// are too narrow or sums too short for tensor cores, or from the columns of columns.h.
//
// A thread computes one pixel of one or four channels in plain float32. Threads follow the output's memory
// order, and do not synchronise.
#include "block/epilogue.cuh"
#include "ops/conv_transpose/columns.h"
#include "ops/conv_transpose/direct.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

// Several taps are in flight at once.
template <int kChannels>
__device__ __forceinline__ void add_columns(float (&sums)[kChannels], const ConvProblem& problem,
                                            const Columns& columns, int64_t sample, int channel, int output_y,
                                            int output_x) {
  constexpr int kSide = 2;
  const ImageStrides& of_weight = problem.weight_strides;
  const OutputTaps taps(problem, output_y, output_x);
  const float* first = static_cast<const float*>(columns.data) + sample * columns.sample_stride +
                       channel * of_weight.channel * columns.column_stride;
#pragma unroll 1
  for (int j = 0; j < taps.y.count; j += kSide) {
#pragma unroll 1
    for (int i = 0; i < taps.x.count; i += kSide) {
      float terms[kSide * kSide][kChannels];
#pragma unroll
      for (int tap = 0; tap < kSide * kSide; ++tap) {
        const int tap_y = j + tap / kSide, tap_x = i + tap % kSide;
        const int y = taps.y.input_position(taps.step_y, tap_y),
                  x = taps.x.input_position(taps.step_x, tap_x);
        const bool exists = tap_y < taps.y.count && tap_x < taps.x.count && is_inside(y, problem.y.input) &&
                            is_inside(x, problem.x.input);
        const int column = taps.y.kernel_position(tap_y) * static_cast<int>(of_weight.y) +
                           taps.x.kernel_position(tap_x) * static_cast<int>(of_weight.x);
        const float* term =
            first + (y * problem.x.input + x) * columns.pixel_stride + column * columns.column_stride;
#pragma unroll
        for (int own = 0; own < kChannels; ++own, term += of_weight.channel * columns.column_stride)
          terms[tap][own] = exists && channel + own < problem.out_channels ? *term : 0.0f;
      }
#pragma unroll
      for (int own = 0; own < kChannels; ++own)
        sums[own] += (terms[0][own] + terms[1][own]) + (terms[2][own] + terms[3][own]);
    }
  }
}

template <class T, int kChannels, bool kFromColumns>
__global__ void __launch_bounds__(kDirectThreads, kChannels == 1 ? 4 : 3)
    direct_conv_kernel(const __grid_constant__ ConvProblem problem, Columns columns) {
  const int bundles = ceil_div(problem.out_channels, kChannels), all_bundles = problem.groups * bundles;
  const bool channels_last = problem.output_strides.channel < problem.output_strides.x;
  uint64_t sample = uint64_t{blockIdx.x} * kDirectThreads + threadIdx.x;
  int group = channels_last ? peel(sample, all_bundles) : 0;
  const int x = peel(sample, problem.x.output), y = peel(sample, problem.y.output);
  if (!channels_last) group = peel(sample, all_bundles);
  const int channel = peel(group, bundles) * kChannels, first = group * problem.out_channels;
  wait_for_previous_kernel();
  if (sample >= problem.samples) return;

  const ColumnWriter<T, kChannels> writer(problem.epilogue, first + channel, first + problem.out_channels);
  float sums[kChannels] = {};
  if constexpr (kFromColumns) {
    add_columns(sums, problem, columns, sample, channel, y, x);
  } else {
    add_direct_sums<T>(sums, problem, sample, group, channel, y, x);
  }
  writer.write({problem.output_offset(sample, y, x), 0, 1}, sums);
}

template <int kChannels, bool kFromColumns>
void launch_as(const ConvProblem& problem, const Columns& columns, const Execution& execution) {
  const int64_t threads = problem.samples * problem.groups * ceil_div(problem.out_channels, kChannels) *
                          problem.y.output * problem.x.output;
  dispatch_type(problem.dtype, [&]<class T>() {
    launch<direct_conv_kernel<T, kChannels, kFromColumns>>(
        execution, {ceil_div(threads, kDirectThreads), kDirectThreads}, problem, columns);
  });
}

}  // namespace

void launch_direct_conv(const ConvProblem& problem, const Execution& execution) {
  problem.out_channels == 1 ? launch_as<1, false>(problem, {}, execution)
                            : launch_as<kDirectChannels, false>(problem, {}, execution);
}

void launch_column_sums(const ConvProblem& problem, const Columns& columns, const Execution& execution) {
  launch_as<kDirectChannels, true>(problem, columns, execution);
}

}  // namespace fusewright
