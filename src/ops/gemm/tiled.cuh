// output = epilogue(A B^T) on the portable main loop, for any layout, size and alignment.
//
// A block sums one tile over one piece of K. Then each thread finishes four neighbouring columns of some
// rows. When the pieces of a tile form a cluster, block r finishes the r-th share of the rows, and reads the
// other blocks' sums from their shared memory in a fixed order. A cluster barrier comes before those reads,
// and another keeps every block's memory alive until they are done.
#pragma once

#include <cooperative_groups.h>

#include "block/epilogue.cuh"
#include "block/sm80/mainloop.cuh"
#include "block/sm80/matrix_loader.cuh"
#include "ops/gemm/kernels.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace sm80 {

template <class T, int kRows, Major kMajor>
__device__ __forceinline__ auto loader_for(const Operand& operand, const OperandLayout& layout,
                                           int64_t offset, int64_t row, int64_t rows, const GemmWork& work) {
  return MatrixLoader<T, kRows, kMajor>(corner_of<T>(operand, offset, row, work.k), operand.row_stride,
                                        operand.k_stride, rows - row, work.depth, layout.in_chunks);
}

template <class T, TileShape kShape>
__device__ __forceinline__ void write_tile(const GemmLaunch& launch, bool in_cluster, const TilePlace& place,
                                           SumTile<kShape> sums) {
  constexpr int kThreadsPerRow = kShape.n / 4, kRowsPerPass = kThreads / kThreadsPerRow;
  const int column = threadIdx.x % kThreadsPerRow * 4, first_row = threadIdx.x / kThreadsPerRow;
  const ColumnWriter<T, 4> writer(launch.problem.epilogue, place.column + column, launch.problem.n);
  const int rows = clamp_to(launch.problem.m - place.row, kShape.m);

#if __CUDA_ARCH__ >= 900
  if (kShape == kSmallTile && in_cluster) {
    const auto cluster = cooperative_groups::this_cluster();
    const int share = kShape.m / launch.grid.splits, end = min(rows, (place.split + 1) * share);
    cluster.sync();
    for (int row = place.split * share + first_row; row < end; row += kRowsPerPass) {
      float pieces[kMaxCluster][4] = {};
#pragma unroll
      for (int split = 0; split < kMaxCluster; ++split) {
        if (split >= launch.grid.splits) break;
        SumTile<kShape>{cluster.map_shared_rank(sums.data, split)}.read(row, column, pieces[split]);
      }
#pragma unroll
      for (int split = 1; split < kMaxCluster; ++split) {
        for (int i = 0; i < 4; ++i) pieces[0][i] += pieces[split][i];
      }
      writer.write_row(place.matrix_offset, place.row + row, pieces[0]);
    }
    // Only the reads above must be over, so this need not wait for the stores as cluster.sync() would.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    return;
  }
#endif

  constexpr int kRowsAtOnce = 4;
#pragma unroll 1
  for (int row = first_row; row < rows; row += kRowsAtOnce * kRowsPerPass) {
    float values[kRowsAtOnce * 4];
#pragma unroll
    for (int i = 0; i < kRowsAtOnce; ++i) sums.read(row + i * kRowsPerPass, column, values + 4 * i);
    writer.write_rows(place.matrix_offset, place.row + row, kRowsPerPass, ceil_div(rows - row, kRowsPerPass),
                      values);
  }
}

template <TileSize kSize, Arithmetic kArithmetic, Major kMajorA, Major kMajorB>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<kSize, kArithmetic>)
    gemm_kernel(const __grid_constant__ GemmLaunch launch, const __grid_constant__ GemmPlan plan) {
  using T = ElementOf<kArithmetic>;
  constexpr TileShape kShape = kTileShape<kSize>;
  extern __shared__ __align__(128) char ring[];
  // These are the same for all threads, and the main loop has no registers to spare for them.
  __shared__ TilePlace place;
  __shared__ MatrixLoader<T, kShape.m, kMajorA> a;
  __shared__ MatrixLoader<T, kShape.n, kMajorB> b;
  const GemmProblem& problem = launch.problem;
  const GemmWork work = work_of_unit(launch, blockIdx.x);
  const int64_t row = work.tile_m * kShape.m, column = work.tile_n * kShape.n;
  if (threadIdx.x == 0) {
    place = {work.offsets.output, row, column, work.split};
    a = loader_for<T, kShape.m, kMajorA>(problem.a, plan.a, work.offsets.a, row, problem.m, work);
    b = loader_for<T, kShape.n, kMajorB>(problem.b, plan.b, work.offsets.b, column, problem.n, work);
  }
  const int stages = ceil_div(work.depth, kStageDepthBytes / sizeof(T));
  __syncthreads();
  wait_for_previous_kernel();

  prefetch_bias<T>(problem.epilogue, column + threadIdx.x, min(problem.n, column + kShape.n));
  write_tile<T, kShape>(launch, plan.in_cluster, place, multiply<kShape, kArithmetic>(ring, a, b, stages));
}

}  // namespace sm80

template <Arithmetic kArithmetic>
void launch_tiled_gemm(const GemmLaunch& gemm, const GemmPlan& plan, const Execution& execution) {
  const LaunchShape shape{gemm.units(), sm80::kThreads, plan.tile.shared_bytes(),
                          plan.in_cluster ? plan.grid.splits : 1};
  dispatch_bool(plan.a.major == Major::kK, [&]<bool kKMajorA>() {
    dispatch_bool(plan.b.major == Major::kK, [&]<bool kKMajorB>() {
      constexpr Major kMajorA = kKMajorA ? Major::kK : Major::kRow,
                      kMajorB = kKMajorB ? Major::kK : Major::kRow;
      if (plan.tile == sm80::kLargeTile) {
        launch<sm80::gemm_kernel<sm80::TileSize::kLarge, kArithmetic, kMajorA, kMajorB>>(execution, shape,
                                                                                         gemm, plan);
      } else {
        launch<sm80::gemm_kernel<sm80::TileSize::kSmall, kArithmetic, kMajorA, kMajorB>>(execution, shape,
                                                                                         gemm, plan);
      }
    });
  });
}

}  // namespace fusewright
