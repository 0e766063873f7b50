// Lays the operands of a convolution out so that K is adjacent in memory, in one launch.
//
// The first blocks gather the weights of each phase, a thread an element. The others transpose tiles of the
// input to channels-last through shared memory, behind one barrier. Padding channels are zeros in both.
// Elements are only moved, so the two 16-bit types share their code.
#include "block/reduce.cuh"
#include "ops/conv/plan.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 256;
constexpr int kTilePixels = 128, kTileChannels = 32;

template <class Bits>
__device__ __forceinline__ void pack_weight(const ConvProblem& problem, const ConvPlan& plan, Bits* packed) {
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  uint64_t group = index;
  int tap = peel(group, plan.depth);
  const int column = peel(group, plan.columns);
  int phase_z = peel(group, plan.products);
  if (group >= problem.groups) return;

  const int in_channel = peel(tap, plan.padded_in_channels);
  const int out_channel = column / (4 * plan.bundle) * 4 + column % 4;
  const int phase_x =
                peel(phase_z, problem.x.phases() / plan.bundle) * plan.bundle + column / 4 % plan.bundle,
            phase_y = peel(phase_z, problem.y.phases());
  const PhaseTaps taps_z = taps_of_phase(problem.z, phase_z), taps_y = taps_of_phase(problem.y, phase_y),
                  taps_x = taps_of_phase(problem.x, phase_x);
  Bits value = 0;
  if (tap < taps_z.count * taps_y.count * taps_x.count && in_channel < problem.in_channels &&
      out_channel < problem.out_channels) {
    const ImageStrides& strides = problem.weight_strides;
    const int x = taps_x.kernel_position(peel(tap, taps_x.count)),
              y = taps_y.kernel_position(peel(tap, taps_y.count));
    value = static_cast<const Bits*>(
        problem.weight)[group * problem.weight_group_stride + in_channel * strides.outer +
                        out_channel * strides.channel + strides.offset(taps_z.kernel_position(tap), y, x)];
  }
  packed[index] = value;
}

template <class Bits>
__device__ __forceinline__ void pack_input(const ConvProblem& problem, const ConvPlan& plan, uint32_t tile,
                                           Bits* packed) {
  __shared__ uint32_t staged[kTileChannels][kTilePixels + 1];
  const ImageStrides& strides = problem.input_strides;
  const int channels = problem.groups * plan.padded_in_channels;
  const int first_channel = peel(tile, ceil_div(channels, kTileChannels)) * kTileChannels;
  const int64_t first_pixel = int64_t{tile} * kTilePixels;
  const int pixels = clamp_to(
      problem.samples * problem.z.input * problem.y.input * problem.x.input - first_pixel, kTilePixels);

  constexpr int kChannelsPerPass = kThreads / kTilePixels;
  const int own_pixel = threadIdx.x % kTilePixels, own_channel = threadIdx.x / kTilePixels;
  uint64_t sample = first_pixel + own_pixel;
  const int x = peel(sample, problem.x.input), y = peel(sample, problem.y.input),
            z = problem.has_depth() ? peel(sample, problem.z.input) : 0;
  const Bits* source =
      static_cast<const Bits*>(problem.input) + sample * strides.outer + strides.offset(z, y, x);
  int group = first_channel + own_channel;
  int channel = peel(group, plan.padded_in_channels);
  Bits loaded[kTileChannels / kChannelsPerPass];
#pragma unroll
  for (Bits& value : loaded) {
    const bool exists = own_pixel < pixels && group < problem.groups && channel < problem.in_channels;
    value = exists ? source[(group * problem.in_channels + channel) * strides.channel] : 0;
    channel += kChannelsPerPass;
    if (channel >= plan.padded_in_channels) channel -= plan.padded_in_channels, ++group;
  }
#pragma unroll
  for (int i = 0; i < kTileChannels / kChannelsPerPass; ++i)
    staged[own_channel + i * kChannelsPerPass][own_pixel] = loaded[i];
  __syncthreads();

  if (first_channel + lane_index() >= channels) return;
#pragma unroll 4
  for (int pixel = warp_index(); pixel < pixels; pixel += kThreads / kWarpSize) {
    packed[(first_pixel + pixel) * channels + first_channel + lane_index()] = staged[lane_index()][pixel];
  }
}

template <class Bits>
__global__ void __launch_bounds__(kThreads)
    conv_packing_kernel(const __grid_constant__ ConvProblem problem, ConvPlan plan, uint32_t weight_blocks,
                        void* weight, void* input) {
  wait_for_previous_kernel();
  if (blockIdx.x < weight_blocks) {
    pack_weight(problem, plan, static_cast<Bits*>(weight));
  } else {
    pack_input(problem, plan, blockIdx.x - weight_blocks, static_cast<Bits*>(input));
  }
}

}  // namespace

void launch_conv_packing(const ConvProblem& problem, const ConvPlan& plan, void* weight, void* input,
                         const Execution& execution) {
  const int64_t weight_blocks = weight ? ceil_div(plan.packed_weight_elements(problem), kThreads) : 0;
  const int64_t input_blocks =
      ceil_div(problem.samples * problem.z.input * problem.y.input * problem.x.input, kTilePixels) *
      ceil_div(problem.groups * plan.padded_in_channels, kTileChannels);
  const LaunchShape shape{weight_blocks + (input ? input_blocks : 0), kThreads};
  dispatch_bool(problem.dtype == DType::kFloat32, [&]<bool kIsWide>() {
    launch<conv_packing_kernel<std::conditional_t<kIsWide, uint32_t, uint16_t>>>(
        execution, shape, problem, plan, static_cast<uint32_t>(weight_blocks), weight, input);
  });
}

}  // namespace fusewright
