// output = epilogue(sum over s of partials[batch, s, row, column])
//
// threadIdx.x walks the elements and threadIdx.y the pieces. With more than one y, their sums meet in shared
// memory behind one barrier. The order is fixed.
#include "block/epilogue.cuh"
#include "ops/gemm/kernels.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 256;
constexpr int kPiecesInFlight = 8;

template <class T>
__global__ void __launch_bounds__(kThreads)
    split_reduction_kernel(const __grid_constant__ GemmProblem problem, const float* partials, int splits) {
  __shared__ float of_thread[kThreads];
  const int64_t matrix_size = problem.m * problem.n;
  uint64_t matrix = uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const int64_t column = peel(matrix, problem.n), row = peel(matrix, problem.m);
  const bool is_inside = matrix < problem.batch.count;
  partials += matrix * splits * matrix_size + row * problem.n + column;
  wait_for_previous_kernel();

  const ColumnWriter<T, 1> writer(problem.epilogue, column, problem.n);
  float sum[1] = {};
  for (int first = threadIdx.y * kPiecesInFlight; is_inside && first < splits;
       first += blockDim.y * kPiecesInFlight) {
    float pieces = 0.0f;
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i)
      pieces += first + i < splits ? partials[(first + i) * matrix_size] : 0.0f;
    sum[0] += pieces;
  }
  if (blockDim.y > 1) {
    of_thread[threadIdx.y * blockDim.x + threadIdx.x] = sum[0];
    __syncthreads();
    if (threadIdx.y > 0) return;
    for (int y = 1; y < blockDim.y; ++y) sum[0] += of_thread[y * blockDim.x + threadIdx.x];
  }
  if (is_inside) writer.write_row(problem.batch.offsets(matrix).output, row, sum);
}

}  // namespace

void launch_split_reduction(const GemmProblem& problem, const float* partials, int splits,
                            const Execution& execution) {
  const int lanes = splits > 2 * kPiecesInFlight ? 8 : 1;
  const dim3 threads(kThreads / lanes, lanes);
  const int64_t blocks = ceil_div(problem.batch.count * problem.m * problem.n, threads.x);
  dispatch_type(problem.dtype, [&]<class T>() {
    launch<split_reduction_kernel<T>>(execution, {blocks, threads}, problem, partials, splits);
  });
}

}  // namespace fusewright
