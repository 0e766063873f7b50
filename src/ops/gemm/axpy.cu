// output = epilogue(A B^T) for a few rows of A and a row-major B, at any alignment.
//
// A block takes 128 columns, and lane l has columns l, l + 32 and so on, so loads of single elements fill
// their lines. The warps take turns along K. Each passes its piece of A through shared memory of its own.
// Their sums meet there behind a barrier, in a fixed order, and tile_writer.cuh finishes them. The arithmetic
// is plain float32.
#include "block/reduce.cuh"
#include "ops/gemm/tile_writer.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kOwnColumns = kAxpyColumns / kWarpSize;
constexpr int kStretch =
    8 * kAxpyWarps * kAxpyTurn;  // of K, summed from zero so that roundings do not pile up

template <class T, int kRows>
__device__ __forceinline__ void add_warp_sums(float (&sums)[kRows][kOwnColumns], const GemmProblem& problem,
                                              const GemmWork& work, int64_t start) {
  constexpr int kOfA = kAxpyTurn * kRows;
  __shared__ __align__(16) float of_a[kAxpyWarps][kOfA];
  float* staged = of_a[warp_index()];
  const int64_t row = work.tile_m * kRows + lane_index() % kRows,
                column = work.tile_n * kAxpyColumns + lane_index();
  const int columns = clamp_to(problem.n - column, kAxpyColumns);

#pragma unroll 1
  for (int64_t k = start + warp_index() * kAxpyTurn; k < min(start + kStretch, work.depth);
       k += kAxpyWarps * kAxpyTurn) {
    const int depth = clamp_to(work.depth - k, kAxpyTurn);
    T left[ceil_div(kOfA, kWarpSize)], right[kAxpyTurn][kOwnColumns];
    const T* b = corner_of<T>(problem.b, work.offsets.b, column, work.k + k);
#pragma unroll
    for (int i = 0; i < kAxpyTurn; ++i, b += problem.b.k_stride) {
#pragma unroll
      for (int j = 0; j < kOwnColumns; ++j)
        right[i][j] = i < depth && j * kWarpSize < columns ? b[j * kWarpSize] : T(0.0f);
    }
#pragma unroll
    for (int i = 0; i < kOfA; i += kWarpSize) {
      const int own_k = (i + lane_index()) / kRows;
      left[i / kWarpSize] = own_k < depth && row < problem.m
                                ? *corner_of<T>(problem.a, work.offsets.a, row, work.k + k + own_k)
                                : T(0.0f);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOfA; i += kWarpSize) {
      if (i + lane_index() < kOfA) staged[i + lane_index()] = static_cast<float>(left[i / kWarpSize]);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kAxpyTurn; ++i) {
      const auto rows = Vector<float, kRows>::load(staged + i * kRows);
#pragma unroll
      for (int j = 0; j < kRows * kOwnColumns; ++j) {
        float& sum = sums[j / kOwnColumns][j % kOwnColumns];
        sum = fmaf(rows.elements[j / kOwnColumns], static_cast<float>(right[i][j % kOwnColumns]), sum);
      }
    }
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(kAxpyWarps* kWarpSize, kRows == 2 ? 3 : 2)
    axpy_gemm_kernel(const __grid_constant__ GemmLaunch launch, bool in_cluster) {
  using Tile = SumTile<kAxpyColumns>;
  __shared__ __align__(16) float memory[kAxpyWarps * kRows * Tile::kStride];
  const Tile tile{memory};  // the rows of each warp in turn
  const GemmWork work = work_of_unit(launch, blockIdx.x);
  const TilePlace place{work.offsets.output, work.tile_m * kRows, work.tile_n * kAxpyColumns, work.split};
  wait_for_previous_kernel();
  prefetch_bias<T>(launch.problem.epilogue, place.column + threadIdx.x % kAxpyColumns, launch.problem.n);

#pragma unroll 1
  for (int64_t start = 0; start == 0 || start < work.depth; start += kStretch) {
    float sums[kRows][kOwnColumns] = {};
    add_warp_sums<T>(sums, launch.problem, work, start);
#pragma unroll
    for (int i = 0; i < kRows * kOwnColumns; ++i) {
      float& total =
          *tile.at(warp_index() * kRows + i / kOwnColumns, i % kOwnColumns * kWarpSize + lane_index());
      total = sums[i / kOwnColumns][i % kOwnColumns] + (start > 0 ? total : 0.0f);
    }
  }
  __syncthreads();
#pragma unroll
  for (int first = 0; first < kRows * kAxpyColumns; first += kAxpyWarps * kWarpSize) {
    const int row = (first + threadIdx.x) / kAxpyColumns, column = threadIdx.x % kAxpyColumns;
    float total = 0.0f;
#pragma unroll
    for (int warp = 0; warp < kAxpyWarps; ++warp) total += *tile.at(warp * kRows + row, column);
    *tile.at(row, column) = total;
  }
  __syncthreads();
  const TileWriter<T, kAxpyColumns> writer{launch, place, tile, kRows};
  in_cluster ? writer.write_in_cluster() : writer.template write_rows<4, 1, false>(0, writer.rows());
}

}  // namespace

void launch_axpy_gemm(const GemmLaunch& gemm, const GemmPlan& plan, const Execution& execution) {
  const LaunchShape shape{gemm.units(), kAxpyWarps * kWarpSize, 0, plan.in_cluster ? plan.grid.splits : 1};
  dispatch_type(gemm.problem.dtype, [&]<class T>() {
    dispatch_among<2, 8>(plan.rows, [&]<int kRows>() {
      launch<axpy_gemm_kernel<T, kRows>>(execution, shape, gemm, plan.in_cluster);
    });
  });
}

}  // namespace fusewright
