// output = epilogue(conv(input, weight)), an output at a time: from the operands, where groups
// are too narrow or sums too short for tensor cores, or from the columns of columns.h.
//
// A thread computes one pixel of four channels in plain float32. Threads follow the output's memory
// order, and do not synchronise.
#include "block/epilogue.cuh"
#include "ops/conv/columns.h"
#include "ops/conv/shortcut.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

// Those of one output along one axis.
struct OutputTaps : PhaseTaps {
  int step;

  __device__ __forceinline__ OutputTaps(const ConvAxis& axis, int output)
      : step(output + axis.output_shift()) {
    static_cast<PhaseTaps&>(*this) = taps_of_phase(axis, peel(step, axis.phases()));
  }
  __device__ __forceinline__ OutputTaps() : PhaseTaps{.count = 1}, step(0) {}

  __device__ __forceinline__ int input(int tap) const { return input_position(step, tap); }
};

// Of up to kChannels neighbouring channels, without their biases. `channel` counts within the group.
// With kAcrossGroups, each is a group of its own.
template <class T, bool kAcrossGroups, bool kHasDepth, int kChannels>
__device__ __forceinline__ void add_products(float (&sums)[kChannels], const ConvProblem& problem,
                                             int64_t sample, int group, int channel, int output_z,
                                             int output_y, int output_x) {
  const ImageStrides &of_input = problem.input_strides, &of_weight = problem.weight_strides;
  const int64_t first_in_channel = int64_t{group} * problem.in_channels;
  const T* input =
      static_cast<const T*>(problem.input) + sample * of_input.outer + first_in_channel * of_input.channel;
  const T* weight = static_cast<const T*>(problem.weight) + group * problem.weight_group_stride +
                    channel * of_weight.channel;
  const OutputTaps taps_z = kHasDepth ? OutputTaps(problem.z, output_z) : OutputTaps(),
                   taps_y(problem.y, output_y), taps_x(problem.x, output_x);
  const bool multiplies_padding =
      problem.is_ordinary();  // as stock does, which shows if a weight is infinite
  const int count = kAcrossGroups ? problem.groups - group : problem.out_channels - channel;
  const int64_t inputs_apart = problem.in_channels * of_input.channel,
                weights_apart = kAcrossGroups ? problem.weight_group_stride : of_weight.channel;

#pragma unroll 1
  for (int row = 0; row < taps_z.count * taps_y.count; ++row) {
    int k = kHasDepth ? row : 0;
    const int j = kHasDepth ? peel(k, taps_y.count) : row, z = taps_z.input(k), y = taps_y.input(j);
    const bool row_exists = (!kHasDepth || is_inside(z, problem.z.input)) && is_inside(y, problem.y.input);
    if (!row_exists && !multiplies_padding) continue;
#pragma unroll 1
    for (int i = 0; i < taps_x.count; ++i) {
      const int x = taps_x.input(i);
      const bool exists = row_exists && is_inside(x, problem.x.input);
      if (!exists && !multiplies_padding) continue;
      const T* pixel = input + of_input.offset(z, y, x);
      const T* tap = weight + of_weight.offset(taps_z.kernel_position(k), taps_y.kernel_position(j),
                                               taps_x.kernel_position(i));
      float of_tap[kChannels] = {};
#pragma unroll(kAcrossGroups ? 1 : 2)
      for (int c = 0; c < problem.in_channels; ++c) {
        T values[kChannels] = {}, weights[kChannels] = {};  // all in flight at once
#pragma unroll
        for (int own = 0; own < kChannels; ++own) {
          if (own > 0 && own >= count) continue;
          if (exists && (own == 0 || kAcrossGroups))
            values[own] = pixel[c * of_input.channel + own * inputs_apart];
          weights[own] = tap[c * of_weight.outer + own * weights_apart];
        }
#pragma unroll
        for (int own = 0; own < kChannels; ++own)
          of_tap[own] = fmaf(static_cast<float>(values[kAcrossGroups ? own : 0]),
                             static_cast<float>(weights[own]), of_tap[own]);
      }
#pragma unroll
      for (int own = 0; own < kChannels; ++own) sums[own] += of_tap[own];
    }
  }
}

// Several taps are in flight at once.
template <int kChannels>
__device__ __forceinline__ void add_columns(float (&sums)[kChannels], const ConvProblem& problem,
                                            const Columns& columns, int64_t sample, int channel, int output_y,
                                            int output_x) {
  constexpr int kSide = 2;
  const ImageStrides& of_weight = problem.weight_strides;
  const OutputTaps taps_y(problem.y, output_y), taps_x(problem.x, output_x);
  const float* first = static_cast<const float*>(columns.data) + sample * columns.sample_stride +
                       channel * of_weight.channel * columns.column_stride;
#pragma unroll 1
  for (int j = 0; j < taps_y.count; j += kSide) {
#pragma unroll 1
    for (int i = 0; i < taps_x.count; i += kSide) {
      float terms[kSide * kSide][kChannels];
#pragma unroll
      for (int tap = 0; tap < kSide * kSide; ++tap) {
        const int tap_y = j + tap / kSide, tap_x = i + tap % kSide;
        const int y = taps_y.input(tap_y), x = taps_x.input(tap_x);
        const bool exists = tap_y < taps_y.count && tap_x < taps_x.count && is_inside(y, problem.y.input) &&
                            is_inside(x, problem.x.input);
        const int column = taps_y.kernel_position(tap_y) * static_cast<int>(of_weight.y) +
                           taps_x.kernel_position(tap_x) * static_cast<int>(of_weight.x);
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

enum class Source { kGroup, kAcrossGroups, kColumns };

// How the threads cover the output. Channels are bundled within a range: a group, or all groups of one
// channel.
struct ThreadGrid {
  int range_channels;
  Divisor bundles_of_range;
  Divisor bundles;
  Divisor width;
  Divisor height;
  Divisor depth;
};

template <class T, Source kSource, bool kHasDepth>
__global__ void __launch_bounds__(kPerOutputThreads, kHasDepth ? 2 : 3)
    per_output_conv_kernel(const __grid_constant__ ConvProblem problem, Columns columns, ThreadGrid grid) {
  const bool channels_last = problem.output_strides.channel < problem.output_strides.x;
  uint64_t sample = uint64_t{blockIdx.x} * kPerOutputThreads + threadIdx.x;
  const auto take = [&](const Divisor& extent) -> uint32_t {
    if (sample > INT32_MAX) return peel(sample, extent.value());
    uint32_t rest = sample;
    const uint32_t coordinate = peel(rest, extent);
    return sample = rest, coordinate;
  };
  uint32_t range = channels_last ? take(grid.bundles) : 0;
  const int x = take(grid.width), y = take(grid.height), z = kHasDepth ? take(grid.depth) : 0;
  if (!channels_last) range = take(grid.bundles);
  const int channel = peel(range, grid.bundles_of_range) * kPerOutputChannels,
            first = range * grid.range_channels;
  wait_for_previous_kernel();
  if (sample >= problem.samples) return;

  const ColumnWriter<T, kPerOutputChannels> writer(problem.epilogue, first + channel,
                                                   first + grid.range_channels);
  const int64_t offset = problem.output_offset(sample, z, y, x);
  float sums[kPerOutputChannels] = {};
  if constexpr (kSource == Source::kColumns) {
    add_columns(sums, problem, columns, sample, channel, y, x);
  } else if constexpr (kSource == Source::kAcrossGroups) {
    add_products<T, true, kHasDepth>(sums, problem, sample, channel, 0, z, y, x);
  } else {
    add_products<T, false, kHasDepth>(sums, problem, sample, range, channel, z, y, x);
  }
  apply_shortcut<T>(problem, offset, first + channel, first + grid.range_channels, sums);
  writer.write({offset, 0, 1}, sums);
}

template <Source kSource, bool kHasDepth = false>
void launch_from(const ConvProblem& problem, const Columns& columns, const Execution& execution) {
  const int channels = kSource == Source::kAcrossGroups ? problem.groups : problem.out_channels;
  const int of_range = ceil_div(channels, kPerOutputChannels),
            bundles = kSource == Source::kAcrossGroups ? of_range : problem.groups * of_range;
  const ThreadGrid grid{channels, of_range, bundles, problem.x.output, problem.y.output, problem.z.output};
  const int64_t threads = problem.samples * bundles * problem.z.output * problem.y.output * problem.x.output;
  dispatch_type(problem.dtype, [&]<class T>() {
    launch<per_output_conv_kernel<T, kSource, kHasDepth>>(
        execution, {ceil_div(threads, kPerOutputThreads), kPerOutputThreads}, problem, columns, grid);
  });
}

}  // namespace

void launch_per_output_conv(const ConvProblem& problem, const Execution& execution) {
  dispatch_bool(problem.has_depth(), [&]<bool kHasDepth>() {
    problem.out_channels == 1 ? launch_from<Source::kAcrossGroups, kHasDepth>(problem, {}, execution)
                              : launch_from<Source::kGroup, kHasDepth>(problem, {}, execution);
  });
}

void launch_column_sums(const ConvProblem& problem, const Columns& columns, const Execution& execution) {
  launch_from<Source::kColumns>(problem, columns, execution);
}

}  // namespace fusewright
