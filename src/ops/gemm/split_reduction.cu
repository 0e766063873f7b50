// output = epilogue(sum over s of partials[batch, s, row, column])
//
// threadIdx.x walks the vectors and threadIdx.y the pieces. With more than one y, their sums meet in shared
// memory behind one barrier. The order is fixed.
#include <bit>

#include "block/epilogue.cuh"
#include "ops/gemm/kernels.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 256;
constexpr int kPiecesInFlight = 8;

struct Reduction {
  GemmProblem problem;
  const float* partials;
  int splits;
  Divisor vectors_of_row;
  Divisor rows;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    split_reduction_kernel(const __grid_constant__ Reduction reduction) {
  using Sums = Vector<float, kWidth>;
  __shared__ Sums of_thread[kThreads];
  const GemmProblem& problem = reduction.problem;
  const int64_t matrix_size = problem.m * problem.n;
  uint32_t matrix = blockIdx.x * blockDim.x + threadIdx.x;
  const int column = peel(matrix, reduction.vectors_of_row) * kWidth, row = peel(matrix, reduction.rows);
  const int splits = matrix < problem.batch.count ? reduction.splits : 0;
  const float* partials = reduction.partials + matrix * matrix_size * splits + row * problem.n + column;
  const auto add = [](Sums& sums, const Sums& more) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sums.elements[i] += more.elements[i];
  };
  wait_for_previous_kernel();

  const ColumnWriter<T, kWidth> writer(problem.epilogue, column, problem.n);
  Sums sums{};
#pragma unroll 1
  for (int first = threadIdx.y * kPiecesInFlight; first < splits; first += blockDim.y * kPiecesInFlight) {
    Sums pieces[kPiecesInFlight] = {};
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) {
      if (first + i < splits) pieces[i] = Sums::load(partials + (first + i) * matrix_size);
    }
#pragma unroll
    for (int i = 1; i < kPiecesInFlight; ++i) add(pieces[0], pieces[i]);
    add(sums, pieces[0]);
  }
  if (blockDim.y > 1) {
    of_thread[threadIdx.y * blockDim.x + threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.y > 0) return;
    for (int y = 1; y < blockDim.y; ++y) add(sums, of_thread[y * blockDim.x + threadIdx.x]);
  }
  if (matrix < problem.batch.count)
    writer.write_row(problem.batch.offsets(matrix).output, row, sums.elements);
}

}  // namespace

// Every caller bounds its partial sums, so their index fits 31 bits.
void launch_split_reduction(const GemmProblem& problem, const float* partials, int splits,
                            const Execution& execution) {
  // Idle threads would fill some SMs, and crowd the next kernel's blocks onto the others.
  const int turns = ceil_div(splits, kPiecesInFlight);
  const int lanes = turns > 2 ? std::min<int>(std::bit_floor<unsigned>(turns + 1), 32) : 1;
  const dim3 threads(kThreads / lanes, lanes);
  dispatch_type(problem.dtype, [&]<class T>() {
    dispatch_bool(problem.n % 4 == 0, [&]<bool kInVectors>() {
      constexpr int kWidth = kInVectors ? 4 : 1;
      const int64_t blocks = ceil_div(problem.batch.count * problem.m * problem.n / kWidth, threads.x);
      launch<split_reduction_kernel<T, kWidth>>(
          execution, {blocks, threads}, Reduction{problem, partials, splits, problem.n / kWidth, problem.m});
    });
  });
}

}  // namespace fusewright
