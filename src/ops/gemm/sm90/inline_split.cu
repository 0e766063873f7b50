// output = epilogue(A B^T) in float32, for sums too short to repay a pass that splits the operands ahead.
// They may have any layout and alignment.
//
// A block takes one piece of K of a tile, as block/sm90/split/tf32_product.cuh describes. The sums then
// replace the slots, and after another barrier tile_writer.cuh finishes them.
#include "block/sm80/split/passes.cuh"
#include "block/sm90/split/tf32_product.cuh"
#include "ops/gemm/sm90/plan.h"
#include "ops/gemm/tile_writer.cuh"

namespace fusewright::sm90 {
namespace {

// Starts the stages after the first on their way to L2.
template <int kRows>
__device__ __forceinline__ void prefetch(const Lines& lines, int depth) {
  constexpr int kDepth = kFedDepth, kMostStages = 16;
  const bool is_k_major = major_of(lines.operand) == Major::kK;
  const int line = threadIdx.x % kRows, row = is_k_major ? line : line / kDepth * 32;
  if (row >= lines.count) return;
#pragma unroll 1
  for (int k = (1 + threadIdx.x / kRows) * kDepth + (is_k_major ? 0 : line % kDepth);
       k < min(depth, kMostStages * kDepth); k += kWriterThreads / kRows * kDepth)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(&lines.at(row, k)));
}

template <int kRows, int kColumns>
__global__ void __launch_bounds__(kWriterThreads, 2)
    inline_split_gemm_kernel(const __grid_constant__ GemmLaunch launch, VectorReads reads, bool in_cluster) {
  using Product = Tf32Product<kRows, kColumns>;
  static_assert(kFeeders == kWriterThreads && Product::kSlotBytes == inline_slot_bytes(kRows, kColumns));
  extern __shared__ __align__(1024) char slots[];
  __shared__ TilePlace place;
  const GemmProblem& problem = launch.problem;
  const GemmWork work = work_of_unit(launch, blockIdx.x);
  const int64_t row = work.tile_m * kRows, column = work.tile_n * kColumns;
  const auto [a, b, depth] = lines_of(problem, work, row, kRows, column, kColumns, reads);
  Product first(slots, a, b, depth);
  if (threadIdx.x == 0) place = {work.offsets.output, row, column, work.split};
  wait_for_previous_kernel();

  first.start_loading();
  prefetch<kRows>(a, depth), prefetch<kColumns>(b, depth);
  prefetch_bias<float>(problem.epilogue, column + threadIdx.x, min(problem.n, column + kColumns));
  typename Product::Sums sums = {};
  sm80::LiftedSplit lifted;
  first.add_to(sums, lifted, [] { __syncthreads(); });
  sm80::settle_open_sums(
      sums, lifted, [](bool flag) { return __syncthreads_or(flag); },
      [&](auto& split) {
        const GemmWork work = work_of_unit(launch, fresh(blockIdx.x));
        const auto [a, b, depth] =
            lines_of(problem, work, work.tile_m * kRows, kRows, work.tile_n * kColumns, kColumns, reads);
        Product again(slots, a, b, depth);
        again.start_loading();
        again.add_to(sums, split, [] { __syncthreads(); });
      });

  const SumTile<kColumns> tile{reinterpret_cast<float*>(slots)};
  tile.store_atoms(sums, Product::own_row() + threadIdx.x % kWarpgroupSize / kWarpSize * 16,
                   Product::own_column());
  __syncthreads();
  const TileWriter<float, kColumns> writer{launch, place, tile, kRows};
  in_cluster ? writer.write_in_cluster() : writer.write();
}

}  // namespace

void launch_inline_split_gemm(const GemmLaunch& gemm, const Plan& plan, const Execution& execution) {
  const int least_bytes = plan.needs_partials() ? bytes_that_spread(gemm.units(), 1, execution.device()) : 0;
  const auto launch_as = [&]<int kRows, int kColumns>() {
    if (plan.tile_m != kRows || plan.tile_n != kColumns) return;
    static_assert(SumTile<kColumns>::bytes(kRows) <= inline_slot_bytes(kRows, kColumns));
    const int bytes = std::max(plan.slots * inline_slot_bytes(kRows, kColumns), least_bytes);
    launch<inline_split_gemm_kernel<kRows, kColumns>>(execution,
                                                      {gemm.units(), kWriterThreads, bytes, plan.cluster},
                                                      gemm, vector_reads(gemm.problem), plan.cluster > 1);
  };
  launch_as.operator()<128, 64>(), launch_as.operator()<64, 128>();
}

}  // namespace fusewright::sm90
