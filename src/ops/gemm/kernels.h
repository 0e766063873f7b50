// The launchers of the product kernels.
#pragma once

#include "ops/gemm/plan.h"

namespace fusewright {

// What the kernels read. With `partial_stride` set, the epilogue stores the plain sums of piece s of matrix b
// at (b * splits + s) * partial_stride.
struct GemmLaunch {
  GemmProblem problem;
  GemmPlan plan;
  int64_t partial_stride = 0;

  int64_t blocks() const { return plan.tiles_m * plan.tiles_n * problem.batch.count * plan.splits; }
};

// One block's share of a launch.
struct GemmWork {
  int64_t tile_m;
  int64_t tile_n;
  int split;
  int64_t k;      // where its piece of K starts
  int64_t depth;  // and how long that is
  BatchOffsets offsets;
};

// Blocks that run together cover a band of kBand tile rows, so that they share their operands in L2.
FUSEWRIGHT_HOST_DEVICE inline GemmWork work_of_block(const GemmLaunch& launch, uint32_t block) {
  constexpr uint32_t kBand = 8;
  const GemmPlan& plan = launch.plan;
  const auto tiles_m = static_cast<uint32_t>(plan.tiles_m), tiles_n = static_cast<uint32_t>(plan.tiles_n);
  const auto split = static_cast<int>(peel(block, plan.splits));
  const uint32_t tile = peel(block, tiles_m * tiles_n);
  const uint32_t band_start = tile / tiles_n / kBand * kBand;
  uint32_t tile_n = tile - band_start * tiles_n;
  const uint32_t tile_m =
      band_start + peel(tile_n, tiles_m - band_start < kBand ? tiles_m - band_start : kBand);

  const int64_t k = split * plan.split_depth, left = launch.problem.k - k;
  BatchOffsets offsets = launch.problem.batch.offsets(block);
  if (launch.partial_stride) offsets.output = (int64_t{block} * plan.splits + split) * launch.partial_stride;
  return {tile_m, tile_n, split, k, left < 0 ? 0 : left < plan.split_depth ? left : plan.split_depth,
          offsets};
}

void launch_skinny_gemm(const GemmLaunch& launch, const ExtraTerm& extra, const Execution& execution);

template <Arithmetic kArithmetic>
void launch_tiled_gemm(const GemmLaunch& launch, const Execution& execution);

// Adds up the `splits` partial sums of each element of `problem`, and applies its epilogue.
void launch_split_reduction(const GemmProblem& problem, const float* partials, int splits,
                            const Execution& execution);

}  // namespace fusewright
