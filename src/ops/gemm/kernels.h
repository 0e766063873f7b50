// The launchers of the product kernels.
#pragma once

#include "ops/gemm/plan.h"

namespace fusewright {

// Units that run together cover a band of tile rows, so that they share their operands in L2.
struct UnitOrder {
  static constexpr int kBand = 8;

  explicit UnitOrder(const GemmGrid& grid)
      : splits(grid.splits),
        tiles(grid.tiles_m * grid.tiles_n),
        tiles_of_band(kBand * grid.tiles_n),
        rows_of_last_band(grid.tiles_m % kBand) {}

  Divisor splits;
  Divisor tiles;
  Divisor tiles_of_band;

  Divisor rows_of_last_band;  // if it is short
};

// What the kernels read. With `partial_stride` set, the epilogue stores the plain sums of piece s of matrix b
// at (b * splits + s) * partial_stride.
struct GemmLaunch {
  GemmProblem problem;
  GemmGrid grid;
  int64_t partial_stride = 0;
  RedoCounters* counters = nullptr;
  bool has_aligned_rows = false;  // for four columns at a time
  UnitOrder order{grid};

  FUSEWRIGHT_HOST_DEVICE int64_t units() const { return grid.units(problem.batch.count); }
};

// One unit of a launch.
struct GemmWork {
  int64_t tile_m;
  int64_t tile_n;
  uint32_t matrix;
  int split;
  int64_t k;      // where its piece of K starts
  int64_t depth;  // and how long that is
  BatchOffsets offsets;
};

FUSEWRIGHT_HOST_DEVICE inline GemmWork work_of_unit(const GemmLaunch& launch, uint32_t unit) {
  const GemmGrid& grid = launch.grid;
  const UnitOrder& order = launch.order;
  const auto split = static_cast<int>(peel(unit, order.splits));
  uint32_t band = peel(unit, order.tiles);
  uint32_t tile_n = peel(band, order.tiles_of_band);
  const bool is_whole = (band + 1) * order.kBand <= grid.tiles_m;
  const uint32_t tile_m =
      band * order.kBand + (is_whole ? peel(tile_n, order.kBand) : peel(tile_n, order.rows_of_last_band));

  const int64_t k = split * grid.split_depth, left = launch.problem.k - k;
  BatchOffsets offsets = launch.problem.batch.offsets(unit);
  if (launch.partial_stride) offsets.output = (int64_t{unit} * grid.splits + split) * launch.partial_stride;
  return {tile_m, tile_n, unit, split, k, left < 0 ? 0 : left < grid.split_depth ? left : grid.split_depth,
          offsets};
}

// Where a block's tile goes. Kernels keep this in shared memory, to spare their main loop's registers.
struct TilePlace {
  int64_t matrix_offset;
  int64_t row;
  int64_t column;
  int split;
};

void launch_dot_gemm(const GemmLaunch& launch, const GemmPlan& plan, const SecondProduct& second,
                     const Execution& execution);
void launch_axpy_gemm(const GemmLaunch& launch, const GemmPlan& plan, const Execution& execution);
void launch_fma_gemm(const GemmLaunch& launch, const GemmPlan& plan, const Execution& execution);
void launch_register_fed_gemm(const GemmLaunch& launch, const GemmPlan& plan, const Execution& execution);

template <Arithmetic kArithmetic>
void launch_tiled_gemm(const GemmLaunch& launch, const GemmPlan& plan, const Execution& execution);

// Adds up the `splits` partial sums of each element of `problem`, and applies its epilogue.
void launch_split_reduction(const GemmProblem& problem, const float* partials, int splits,
                            const Execution& execution);

// Calls `launch_product(GemmLaunch)`. With `needs_partials`, the pieces of K go to the workspace, and a
// second kernel adds them in order.
template <class LaunchProduct>
void enqueue_split_k(const GemmProblem& problem, const GemmGrid& grid, bool needs_partials,
                     Execution& execution, LaunchProduct launch_product) {
  GemmLaunch launch{.problem = problem,
                    .grid = grid,
                    .counters = execution.counters(),
                    .has_aligned_rows = has_aligned_rows(problem, 4)};
  if (!needs_partials) return launch_product(launch);

  Execution::Scratch scratch(execution);
  launch.partial_stride = problem.m * problem.n;
  float* partials = scratch.take<float>(problem.batch.count * grid.splits * launch.partial_stride);
  launch.problem.epilogue = {.output = partials, .row_stride = problem.n};
  launch.has_aligned_rows = problem.n % 4 == 0;
  launch_product(launch);
  launch_split_reduction(problem, partials, grid.splits, execution);
}

}  // namespace fusewright
