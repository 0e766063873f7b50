// output = epilogue(A B^T + A' B'^T + bias') for a few rows of A; the primed term is optional.
//
// Such a product is all latency or all weights, so those are spread thin: a block takes two to eight rows of
// B, its threads take one vector of K each, and every load is in flight at once. The two terms are walked as
// one K, so a recurrent step needs no concatenation. Sums meet by shuffles, then across the warps through
// shared memory behind one barrier. The arithmetic is plain float32, which needs no range guard.
// Weights that are settled are on their way while the kernel before still runs.
#include "block/epilogue.cuh"
#include "block/reduce.cuh"
#include "ops/gemm/kernels.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

// What a thread loads of one row: a 16-byte vector or, where those are not aligned, elements a warp apart.
template <class T, bool kInVectors>
struct alignas(16) Portion {
  static constexpr int kWidth = kInVectors ? kVectorWidth<T> : kDotSpread;

  // Whole words, or the compiler would take a 16-bit load apart, and so wait for it, before it issues the
  // next.
  uint32_t words[4];

  __device__ __forceinline__ static int first_position() {
    return kInVectors ? threadIdx.x * kWidth : warp_index() * kWidth * kWarpSize + lane_index();
  }

  // `left` counts the positions from `source` to the row's end.
  __device__ __forceinline__ void load(const T* source, int64_t stride, int left) {
    if constexpr (kInVectors) {
      reinterpret_cast<Chunk&>(*this) = left > 0 ? *reinterpret_cast<const Chunk*>(source) : Chunk{};
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        words[i] =
            i * kWarpSize < left ? reinterpret_cast<const BitsOf<T>*>(source)[i * kWarpSize * stride] : 0;
    }
  }

  __device__ __forceinline__ void to_floats(float (&values)[kWidth]) const {
    if constexpr (kInVectors) {
      reinterpret_cast<const Vector<T, kWidth>&>(*this).to_floats(values);
    } else {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) values[i] = static_cast<float>(reinterpret_cast<const T&>(words[i]));
    }
  }
};

// One position of K in a block's rows of an operand; rows past the edge are zeros.
template <class T, bool kInVectors, int kRows>
__device__ __forceinline__ void load_rows(Portion<T, kInVectors> (&portions)[kRows], const Operand& operand,
                                          int64_t offset, int64_t first_row, int rows, int64_t k, int left) {
  const T* source = static_cast<const T*>(operand.data) + offset + first_row * operand.row_stride +
                    (kInVectors ? k : k * operand.k_stride);
#pragma unroll
  for (int row = 0; row < kRows; ++row, source += operand.row_stride)
    portions[row].load(source, operand.k_stride, row < rows ? left : 0);
}

template <class T, bool kInVectors, int kRows>
__global__ void __launch_bounds__(kDotMaxThreads, 1)
    dot_gemm_kernel(const __grid_constant__ GemmLaunch launch, const __grid_constant__ SecondProduct extra) {
  using Loaded = Portion<T, kInVectors>;
  constexpr int kColumns = kDotSums / kRows, kWidth = Loaded::kWidth;
  __shared__ float of_warp[kDotMaxThreads / kWarpSize][kDotSums];
  const GemmProblem& problem = launch.problem;
  const GemmWork work = work_of_unit(launch, blockIdx.x);
  const int64_t first_row = work.tile_m * kRows, first_column = work.tile_n * kColumns;
  const int rows = clamp_to(problem.m - first_row, kRows);
  const int columns = clamp_to(problem.n - first_column, kColumns);
  const int own_row = threadIdx.x / kColumns;  // the first kDotSums threads each finish one output
  const int64_t own_column = first_column + threadIdx.x % kColumns;
  if (!problem.has_settled_b) wait_for_previous_kernel();

  const ColumnWriter<T, 1> writer(problem.epilogue, own_column, own_row < rows ? problem.n : 0);
  float total[1] = {writer.is_empty() ? 0.0f : load_channel<T>(extra.bias, own_column, 0.0f)};

  float sums[kDotSums] = {};
  const int64_t extra_start = kInVectors ? work.depth : round_up(work.depth, kWidth * kWarpSize);
  for (int64_t position = Loaded::first_position(); position < extra_start + extra.k;
       position += blockDim.x * kWidth) {
    const bool is_extra = position >= extra_start;
    const int64_t k = is_extra ? position - extra_start : work.k + position;
    const int left =
        kInVectors ? 1 : clamp_to(is_extra ? extra.k - k : work.depth - position, kWidth * kWarpSize);
    Loaded a[kRows], b[kColumns];
    load_rows(b, is_extra ? extra.b : problem.b, work.offsets.b, first_column, columns, k, left);
    if (problem.has_settled_b) wait_for_previous_kernel();
    load_rows(a, is_extra ? extra.a : problem.a, work.offsets.a, first_row, rows, k, left);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row >= rows) break;
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        float of_a[kWidth], of_b[kWidth], sum = 0.0f;
        a[row].to_floats(of_a), b[column].to_floats(of_b);
#pragma unroll
        for (int i = 0; i < kWidth; ++i) sum = fmaf(of_a[i], of_b[i], sum);
        sums[row * kColumns + column] += sum;
      }
    }
  }

  if (problem.has_settled_b) wait_for_previous_kernel();  // for a thread that had no part of K

  constexpr int kLanesPerSum = kWarpSize / kDotSums;
  const float sum = warp_sum_each(sums);
  if (lane_index() % kLanesPerSum == 0) of_warp[warp_index()][lane_index() / kLanesPerSum] = sum;
  __syncthreads();
  if (writer.is_empty()) return;
#pragma unroll
  for (int warp = 0; warp < kDotMaxThreads / kWarpSize; ++warp) {
    if (warp * kWarpSize < blockDim.x) total[0] += of_warp[warp][threadIdx.x];
  }
  writer.write_row(work.offsets.output, first_row + own_row, total);
}

}  // namespace

void launch_dot_gemm(const GemmLaunch& gemm, const GemmPlan& plan, const SecondProduct& second,
                     const Execution& execution) {
  dispatch_type(gemm.problem.dtype, [&]<class T>() {
    dispatch_bool(plan.a.in_chunks, [&]<bool kInVectors>() {
      dispatch_among<2, 4, 8>(plan.rows, [&]<int kRows>() {
        launch<dot_gemm_kernel<T, kInVectors, kRows>>(execution, {gemm.units(), dim3(plan.threads)}, gemm,
                                                      second);
      });
    });
  });
}

}  // namespace fusewright
