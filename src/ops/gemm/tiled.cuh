// output = epilogue(A B^T) on the portable main loop, for any layout, size and alignment.
//
// A block sums one tile over one piece of K, and tile_writer.cuh finishes it.
#pragma once

#include "block/sm80/mainloop.cuh"
#include "block/sm80/matrix_loader.cuh"
#include "ops/gemm/tile_writer.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace sm80 {

template <class T, int kRows, Major kMajor>
__device__ __forceinline__ auto loader_for(const Operand& operand, const OperandLayout& layout,
                                           int64_t offset, int64_t row, int64_t rows, const GemmWork& work) {
  return MatrixLoader<T, kRows, kMajor>(corner_of<T>(operand, offset, row, work.k), operand.row_stride,
                                        operand.k_stride, rows - row, work.depth, layout.in_chunks,
                                        layout.in_words);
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
  const SumTile<kShape.n> sums = multiply<kShape, kArithmetic>(ring, a, b, stages);
  const TileWriter<T, kShape.n> writer{launch, place, sums, kShape.m};
  (kSize == TileSize::kSmall && plan.in_cluster) ? writer.write_in_cluster() : writer.write();
}

template <Arithmetic kArithmetic>
void launch_gemm(const GemmLaunch& gemm, const GemmPlan& plan, const Execution& execution) {
  dispatch_among<TileSize::kSmall, TileSize::kLarge>(
      plan.tile == kLargeTile ? TileSize::kLarge : TileSize::kSmall, [&]<TileSize kSize>() {
        TileShape used = kTileShape<kSize>;  // a short K leaves room for more blocks
        used.stages =
            clamp_to(ceil_div(gemm.grid.split_depth * element_bytes(gemm.problem.dtype), kStageDepthBytes),
                     used.stages);
        const LaunchShape shape{gemm.units(), kThreads,
                                std::max(used.shared_bytes(), SumTile<kTileShape<kSize>.n>::bytes(used.m)),
                                plan.in_cluster ? plan.grid.splits : 1};
        dispatch_among<Major::kK, Major::kRow>(plan.a.major, [&]<Major kMajorA>() {
          dispatch_among<Major::kK, Major::kRow>(plan.b.major, [&]<Major kMajorB>() {
            launch<gemm_kernel<kSize, kArithmetic, kMajorA, kMajorB>>(execution, shape, gemm, plan);
          });
        });
      });
}

}  // namespace sm80

template <Arithmetic kArithmetic>
void launch_tiled_gemm(const GemmLaunch& gemm, const GemmPlan& plan, const Execution& execution) {
  sm80::launch_gemm<kArithmetic>(gemm, plan, execution);
}

}  // namespace fusewright
