// grad_pre = grad * scale * activation'(pre_activation), and the sums of its columns for the bias.
//
// A thread keeps one vector of columns and walks a slice of the rows, several at a time. The threads that
// share columns add their sums through shared memory, in a fixed order, behind one barrier.
#include "block/epilogue.cuh"
#include "ops/gemm/epilogue_backward.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kRowLanes = kBackwardThreads / kBackwardLanes;

template <class Function>
__device__ __forceinline__ float times_slope(Function function, float grad, float kept, bool kept_is_output) {
  if constexpr (std::is_same_v<Function, Relu>) {
    return kept <= 0.0f ? 0.0f : grad;  // a product would let an infinite gradient through as NaN
  } else if constexpr (requires { function.slope_at_output(kept); }) {
    return grad * (kept_is_output ? function.slope_at_output(kept) : function.slope(kept));
  } else {
    return grad * function.slope(kept);
  }
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kBackwardThreads)
    epilogue_backward_kernel(const __grid_constant__ EpilogueBackwardProblem problem,
                             EpilogueBackwardPlan plan) {
  __shared__ float of_lane[kRowLanes][kBackwardLanes * kWidth];
  uint32_t slice = blockIdx.x;
  const int64_t tile_column = int64_t{peel(slice, plan.column_tiles)} * kBackwardLanes * kWidth;
  const int lane = threadIdx.x % kBackwardLanes, row_lane = threadIdx.x / kBackwardLanes;
  const int64_t column = tile_column + lane * kWidth;
  const int64_t end = column < problem.columns ? min(problem.rows, (slice + 1) * plan.slice_rows) : 0;
  const auto load = [&](const Operand& matrix, int64_t row) {
    if (row >= end || !matrix.data) return Vector<T, kWidth>{};
    return Vector<T, kWidth>::load(static_cast<const T*>(matrix.data) + row * matrix.row_stride +
                                   column * matrix.k_stride);
  };
  wait_for_previous_kernel();

  float sums[kWidth] = {};
  for (int64_t first = slice * plan.slice_rows + row_lane; first < end;
       first += kRowLanes * kBackwardRowsInFlight) {
    Vector<T, kWidth> grad[kBackwardRowsInFlight], kept[kBackwardRowsInFlight];
#pragma unroll
    for (int i = 0; i < kBackwardRowsInFlight; ++i) {
      grad[i] = load(problem.grad, first + i * kRowLanes);
      kept[i] = load(problem.kept, first + i * kRowLanes);
    }
    float values[kBackwardRowsInFlight][kWidth];
    dispatch_activation<kIsFloat<T>>(problem.activation, [&](auto function) {
#pragma unroll
      for (int i = 0; i < kBackwardRowsInFlight; ++i) {
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          values[i][j] = times_slope(function, problem.scale * static_cast<float>(grad[i].elements[j]),
                                     static_cast<float>(kept[i].elements[j]), problem.kept_is_output);
        }
      }
    });
#pragma unroll
    for (int i = 0; i < kBackwardRowsInFlight; ++i) {
      const int64_t row = first + i * kRowLanes;
      if (row >= end) break;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) sums[j] += values[i][j];
      const Epilogue& target = problem.grad_pre;
      if (!target.output) continue;
      store_strided(static_cast<T*>(target.output) + row * target.row_stride + column * target.column_stride,
                    target.column_stride, values[i], kWidth);
    }
  }

  if (!problem.grad_bias.output) return;
#pragma unroll
  for (int j = 0; j < kWidth; ++j) of_lane[row_lane][lane * kWidth + j] = sums[j];
  __syncthreads();
  if (threadIdx.x >= kBackwardLanes * kWidth) return;
  float total[1] = {};
#pragma unroll
  for (int i = 0; i < kRowLanes; ++i) total[0] += of_lane[i][threadIdx.x];
  ColumnWriter<T, 1>(problem.grad_bias, tile_column + threadIdx.x, problem.columns)
      .write_row(0, slice, total);
}

}  // namespace

void launch_epilogue_backward(const EpilogueBackwardProblem& problem, const EpilogueBackwardPlan& plan,
                              const Execution& execution) {
  dispatch_type(problem.dtype, [&]<class T>() {
    dispatch_bool(plan.width > 1, [&]<bool kInVectors>() {
      launch<epilogue_backward_kernel<T, kInVectors ? kVectorWidth<T> : 1>>(
          execution, {plan.column_tiles * plan.slices, kBackwardThreads}, problem, plan);
    });
  });
}

}  // namespace fusewright
