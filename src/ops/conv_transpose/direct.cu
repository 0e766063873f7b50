// output = epilogue(conv_transpose2d(input, weight)) for groups too narrow for tensor cores.
//
// A thread computes one output in plain float32. Threads follow the output's memory order, and do not
// synchronise.
#include "block/epilogue.cuh"
#include "ops/conv_transpose/direct.cuh"
#include "ops/conv_transpose/plan.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    direct_conv_kernel(const __grid_constant__ ConvProblem problem) {
  const int channels = problem.groups * problem.out_channels;
  const bool channels_last = problem.output_strides.channel < problem.output_strides.x;
  uint64_t sample = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  int channel = channels_last ? peel(sample, channels) : 0;
  const int x = peel(sample, problem.x.output), y = peel(sample, problem.y.output);
  if (!channels_last) channel = peel(sample, channels);
  wait_for_previous_kernel();
  if (sample >= problem.samples) return;

  float sum[1] = {
      direct_sum<T>(problem, sample, channel / problem.out_channels, channel % problem.out_channels, y, x)};
  ColumnWriter<T, 1>(problem.epilogue, channel, channels)
      .write({problem.output_offset(sample, y, x), 0, 1}, sum);
}

}  // namespace

void launch_direct_conv(const ConvProblem& problem, const Execution& execution) {
  const int64_t outputs =
      problem.samples * problem.groups * problem.out_channels * problem.y.output * problem.x.output;
  dispatch_type(problem.dtype, [&]<class T>() {
    launch<direct_conv_kernel<T>>(execution, {ceil_div(outputs, kThreads), kThreads}, problem);
  });
}

}  // namespace fusewright
