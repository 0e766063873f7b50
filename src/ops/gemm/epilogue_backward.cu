// grad_pre = grad * scale * activation'(pre_activation), and the sums of its columns for the bias.
// If gated, that is also multiplied by `up`, and grad_up = grad * scale * activation(pre_activation).
//
// A thread keeps one vector of columns and walks a slice of the rows, several at a time. The threads that
// share columns add their sums through shared memory, in a fixed order, behind one barrier.
#include "block/epilogue.cuh"
#include "ops/gemm/epilogue_backward.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kFewestRowLanes = kBackwardThreads / kBackwardLanes;

template <class T, int kWidth, bool kGated>
__global__ void __launch_bounds__(kBackwardThreads)
    epilogue_backward_kernel(const __grid_constant__ EpilogueBackwardProblem problem,
                             EpilogueBackwardPlan plan) {
  constexpr int kResults = kGated ? 2 : 1, kRows = kBackwardRowsInFlight / kResults;
  __shared__ float of_thread[kResults][kBackwardThreads * kWidth];
  uint32_t slice = blockIdx.x;
  const int64_t tile_column = int64_t{peel(slice, plan.column_tiles)} * plan.lanes * kWidth;
  const int shift = __ffs(plan.lanes) - 1, row_lanes = kBackwardThreads >> shift;
  const int lane = threadIdx.x & (plan.lanes - 1), row_lane = threadIdx.x >> shift;
  const int64_t column = tile_column + lane * kWidth;
  const int64_t end = column < problem.columns ? min(problem.rows, (slice + 1) * plan.slice_rows) : 0;
  const auto load = [&](const Operand& matrix, int64_t row) {
    if (row >= end || !matrix.data) return Vector<T, kWidth>{};
    return Vector<T, kWidth>::load(static_cast<const T*>(matrix.data) + row * matrix.row_stride +
                                   column * matrix.k_stride);
  };
  wait_for_previous_kernel();

  float sums[kResults][kWidth] = {};
  for (int64_t first = slice * plan.slice_rows + row_lane; first < end; first += row_lanes * kRows) {
    Vector<T, kWidth> grad[kRows], kept[kRows], up[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      grad[i] = load(problem.grad, first + i * row_lanes);
      kept[i] = load(problem.kept, first + i * row_lanes);
      if constexpr (kGated) up[i] = load(problem.up, first + i * row_lanes);
    }
    float values[kResults][kRows][kWidth];
    dispatch_activation<kIsFloat<T>>(problem.activation, [&](auto function) {
#pragma unroll
      for (int element = 0; element < kRows * kWidth; ++element) {
        const int i = element / kWidth, j = element % kWidth;
        float incoming = problem.scale * static_cast<float>(grad[i].elements[j]);
        const auto argument = static_cast<float>(kept[i].elements[j]);
        if constexpr (kGated) {
          values[1][i][j] = incoming * function.value(argument);
          incoming *= static_cast<float>(up[i].elements[j]);
        }
        values[0][i][j] = times_slope(function, incoming, argument, problem.kept_is_output);
      }
    });
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int64_t row = first + i * row_lanes;
      if (row >= end) break;
#pragma unroll
      for (int result = 0; result < kResults; ++result) {
#pragma unroll
        for (int j = 0; j < kWidth; ++j) sums[result][j] += values[result][i][j];
        const Epilogue& target = problem.grad_of[result];
        if (!target.output) continue;
        store_strided(
            static_cast<T*>(target.output) + row * target.row_stride + column * target.column_stride,
            target.column_stride, values[result][i], kWidth);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kResults * kWidth; ++i)
    of_thread[i / kWidth][threadIdx.x * kWidth + i % kWidth] = sums[i / kWidth][i % kWidth];
  __syncthreads();
  if (threadIdx.x >= plan.lanes * kWidth) return;
#pragma unroll
  for (int result = 0; result < kResults; ++result) {
    if (!problem.grad_bias[result].output) continue;
    float total[1] = {};
#pragma unroll 1
    for (int first = 0; first < row_lanes; first += kFewestRowLanes) {
      float part = 0.0f;
#pragma unroll
      for (int i = 0; i < kFewestRowLanes; ++i)
        part += of_thread[result][(first + i) * plan.lanes * kWidth + threadIdx.x];
      total[0] += part;
    }
    ColumnWriter<T, 1>(problem.grad_bias[result], tile_column + threadIdx.x, problem.columns)
        .write_row(0, slice, total);
  }
}

}  // namespace

void launch_epilogue_backward(const EpilogueBackwardProblem& problem, const EpilogueBackwardPlan& plan,
                              const Execution& execution) {
  dispatch_type(problem.dtype, [&]<class T>() {
    dispatch_bool(plan.width > 1, [&]<bool kInVectors>() {
      dispatch_bool(problem.is_gated, [&]<bool kGated>() {
        launch<epilogue_backward_kernel<T, kInVectors ? kVectorWidth<T> : 1, kGated>>(
            execution, {plan.column_tiles * plan.slices, kBackwardThreads}, problem, plan);
      });
    });
  });
}

}  // namespace fusewright
