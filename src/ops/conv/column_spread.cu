// columns[sample, y, x, (o, tap y, tap x)] = output[sample, o, y * stride + tap y * dilation - padding, ...]
//
// Beyond the output's edge, and in the padding of the columns, are zeros. A thread moves a few elements, a
// block's width apart in the columns. Threads do not synchronise.
#include "block/vector.cuh"
#include "ops/conv/columns.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 256, kOfThread = 4;

struct Spread {
  ConvProblem problem;
  Columns columns;
  Divisor line;
  Divisor width;
  Divisor height;
  Divisor inner_channels;  // all in a channels-last weight, else 1
  Divisor kernel_width;
  Divisor kernel_height;
  uint32_t count;  // of columns
};

template <class Bits>
__global__ void __launch_bounds__(kThreads) column_spread_kernel(const __grid_constant__ Spread spread) {
  const ConvProblem& problem = spread.problem;
  const uint32_t first = blockIdx.x * kThreads * kOfThread + threadIdx.x;
  wait_for_previous_kernel();
  Bits values[kOfThread];
#pragma unroll
  for (int i = 0; i < kOfThread; ++i) {
    uint32_t line = first + i * kThreads;
    const uint32_t position = peel(line, spread.line);
    const bool pixels_are_lines = spread.columns.column_stride == 1;
    uint32_t sample = pixels_are_lines ? line : position, column = pixels_are_lines ? position : line;
    const bool is_column = column < spread.count;
    const int inner = peel(column, spread.inner_channels);
    const int x = peel(sample, spread.width) * problem.x.stride +
                  peel(column, spread.kernel_width) * problem.x.dilation - problem.x.padding;
    const int y = peel(sample, spread.height) * problem.y.stride +
                  peel(column, spread.kernel_height) * problem.y.dilation - problem.y.padding;
    const bool exists = is_column && sample < problem.samples && is_inside(y, problem.y.output) &&
                        is_inside(x, problem.x.output);
    values[i] = exists ? static_cast<const Bits*>(
                             problem.epilogue.output)[problem.output_offset(sample, 0, y, x) +
                                                      (inner + column) * problem.output_strides.channel]
                       : 0;
  }
#pragma unroll
  for (int i = 0; i < kOfThread; ++i) {
    if (first + i * kThreads < spread.columns.elements)
      static_cast<Bits*>(spread.columns.data)[first + i * kThreads] = values[i];
  }
}

}  // namespace

void launch_column_spread(const ConvProblem& problem, const Columns& columns, const Execution& execution) {
  const Spread spread{problem,
                      columns,
                      std::max(columns.pixel_stride, columns.column_stride),
                      problem.x.input,
                      problem.y.input,
                      problem.weight_strides.channel == 1 ? problem.out_channels : 1,
                      problem.x.kernel,
                      problem.y.kernel,
                      static_cast<uint32_t>(problem.out_channels * problem.y.kernel * problem.x.kernel)};
  dispatch_type(problem.dtype, [&]<class T>() {
    launch<column_spread_kernel<BitsOf<T>>>(
        execution, {ceil_div(columns.elements, kThreads * kOfThread), kThreads}, spread);
  });
}

}  // namespace fusewright
