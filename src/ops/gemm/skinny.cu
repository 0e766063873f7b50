// output = epilogue(A B^T + A' B'^T + bias') for a few rows of A; the primed term is optional.
//
// Such a product is all latency or all weights, so those are spread thin: a block takes two to eight rows of
// B, its threads take one vector of K each, and every load is in flight at once. The two terms are walked as
// one K, so a recurrent step needs no concatenation. Sums meet by shuffles, then across the warps through
// shared memory behind one barrier. The arithmetic is plain float32, which needs no range guard.
#include "block/epilogue.cuh"
#include "block/reduce.cuh"
#include "ops/gemm/kernels.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

// Whole words, or the compiler would take a 16-bit load apart, and so wait for it, before it issues the next.
template <class T, int kWidth>
using Loaded = std::conditional_t<kWidth == 1, Vector<T, 1>, Chunk>;

// One position of K in a block's rows of an operand; rows past the edge are zeros.
template <class T, int kWidth, int kRows>
__device__ __forceinline__ void load_rows(Loaded<T, kWidth> (&vectors)[kRows], const Operand& operand,
                                          int64_t offset, int64_t first_row, int rows, int64_t k) {
  const T* source = static_cast<const T*>(operand.data) + offset + first_row * operand.row_stride +
                    (kWidth > 1 ? k : k * operand.k_stride);
#pragma unroll
  for (int row = 0; row < kRows; ++row, source += operand.row_stride)
    vectors[row] = row < rows ? *reinterpret_cast<const Loaded<T, kWidth>*>(source) : Loaded<T, kWidth>{};
}

template <class T, int kWidth, int kRows>
__global__ void __launch_bounds__(kSkinnyMaxThreads, 1)
    skinny_gemm_kernel(const __grid_constant__ GemmLaunch launch, const __grid_constant__ ExtraTerm extra) {
  constexpr int kColumns = kSkinnySums / kRows;
  __shared__ float of_warp[kSkinnyMaxThreads / kWarpSize][kSkinnySums];
  const GemmProblem& problem = launch.problem;
  const GemmWork work = work_of_unit(launch, blockIdx.x);
  const int64_t first_row = work.tile_m * kRows, first_column = work.tile_n * kColumns;
  const int rows = clamp_to(problem.m - first_row, kRows);
  const int columns = clamp_to(problem.n - first_column, kColumns);
  const int own_row = threadIdx.x / kColumns;  // the first kSkinnySums threads each finish one output
  const int64_t own_column = first_column + threadIdx.x % kColumns;
  wait_for_previous_kernel();

  const ColumnWriter<T, 1> writer(problem.epilogue, own_column, own_row < rows ? problem.n : 0);
  float total[1] = {writer.is_empty() ? 0.0f : load_channel<T>(extra.bias, own_column, 0.0f)};

  float sums[kSkinnySums] = {};
  for (int64_t position = threadIdx.x * kWidth; position < work.depth + extra.k;
       position += blockDim.x * kWidth) {
    const bool is_extra = position >= work.depth;
    const int64_t k = is_extra ? position - work.depth : work.k + position;
    Loaded<T, kWidth> a[kRows], b[kColumns];
    load_rows<T, kWidth>(b, is_extra ? extra.b : problem.b, work.offsets.b, first_column, columns, k);
    load_rows<T, kWidth>(a, is_extra ? extra.a : problem.a, work.offsets.a, first_row, rows, k);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= rows) break;
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        float left[kWidth], right[kWidth], sum = 0.0f;
        reinterpret_cast<const Vector<T, kWidth>&>(a[row]).to_floats(left);
        reinterpret_cast<const Vector<T, kWidth>&>(b[column]).to_floats(right);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sum = fmaf(left[i], right[i], sum);
        sums[row * kColumns + column] += sum;
      }
    }
  }

  constexpr int kLanesPerSum = kWarpSize / kSkinnySums;
  const float sum = warp_sum_each(sums);
  if (lane_index() % kLanesPerSum == 0) of_warp[warp_index()][lane_index() / kLanesPerSum] = sum;
  __syncthreads();
  if (writer.is_empty()) return;
#pragma unroll
  for (int warp = 0; warp < kSkinnyMaxThreads / kWarpSize; ++warp) {
    if (warp * kWarpSize < blockDim.x) total[0] += of_warp[warp][threadIdx.x];
  }
  writer.write_row(work.offsets.output, first_row + own_row, total);
}

}  // namespace

void launch_skinny_gemm(const GemmLaunch& gemm, const GemmPlan& plan, const ExtraTerm& extra,
                        const Execution& execution) {
  dispatch_type(gemm.problem.dtype, [&]<class T>() {
    const auto launch_as = [&]<int kWidth, int kRows>() {
      launch<skinny_gemm_kernel<T, kWidth, kRows>>(execution, {gemm.units(), dim3(plan.threads)}, gemm,
                                                   extra);
    };
    if (!plan.a.in_chunks) return launch_as.template operator()<1, 8>();
    if (plan.skinny_rows == 2) return launch_as.template operator()<kVectorWidth<T>, 2>();
    if (plan.skinny_rows == 4) return launch_as.template operator()<kVectorWidth<T>, 4>();
    launch_as.template operator()<kVectorWidth<T>, 8>();
  });
}

}  // namespace fusewright
