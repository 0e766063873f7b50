// Splits the keys and values, and in backward the queries and their output's gradient, into tiles (plan.h).
//
// A block has one tile, and a warp 16 rows of it, as rows.cuh holds them. Warps synchronise with nobody else.
// In backward it also sums delta. If the statistics are in two parts, the second becomes a factor of dO's
// scale and of delta, which spares the passes an instruction.
#include "ops/attention/rows.cuh"

namespace fusewright::sm90 {
namespace {

template <int kWidth>
__global__ void __launch_bounds__(kWarpgroupSize)
    attention_packing_kernel(const __grid_constant__ AttentionPanel panel) {
  const AttentionProblem& problem = panel.problem;
  const int key_tiles = panel.keys.first_tile(panel.families, 0);
  const bool has_queries = blockIdx.x >= key_tiles;
  const AttentionSide& side = has_queries ? panel.queries : panel.keys;
  const uint32_t index = blockIdx.x - has_queries * key_tiles;
  uint32_t family = index;
  const int first_row = peel(family, side.tiles) * kTileRows, member = peel(family, side.members);
  const auto load = [&](const Matrices& matrices) {
    return WarpRows<kWidth>::load(matrices, panel.row_of(matrices, side, family, member, first_row),
                                  side.rows - first_row);
  };
  AttentionTile<kWidth>& tile = reinterpret_cast<AttentionTile<kWidth>*>(side.packed)[index];
  wait_for_previous_kernel();
  const WarpRows<kWidth> operands[] = {load(side.operands[0]), load(side.operands[1])};

  Summary summary{};
  float factors[2] = {1.0f, 1.0f};
  if (has_queries) {
    const WarpRows<kWidth> output = load(problem.output);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      double delta = 0.0;
      float shown = 0.0f, shift = INFINITY;
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) {
        const float grad = operands[1].values[half][i], value = output.values[half][i];
        delta = fma(double{grad}, double{value}, delta), shown = fmaf(fabsf(grad), fabsf(value), shown);
      }
      delta = quad_sum(delta), summary.shown = larger_magnitude(summary.shown, quad_sum(shown));
      const int row = own_row(half);
      if (first_row + row < side.rows) {
        const float* statistics = panel.row_of(problem.statistics, side, family, member, first_row + row);
        shift = statistics[0];
        if (problem.statistics.columns == 2)
          factors[half] = expf(-statistics[problem.statistics.column_stride]);
      }
      if (lane_index() % 4 != 0) continue;
      panel.deltas[int64_t{index} * kTileRows + row] = delta;
      tile.facts.shift[scale_position(row)] = shift;
      tile.facts.delta[scale_position(row)] = delta * factors[half];
    }
  }
  summary.largest[0] = write_operand(tile, 0, operands[0], true);
  summary.largest[1] = write_operand(tile, 1, operands[1], true, has_queries, factors);
  write_summary(side, index, summary);
}

}  // namespace

void launch_attention_packing(const AttentionPanel& panel, const Execution& execution) {
  const int64_t tiles = panel.keys.first_tile(panel.families, 0) +
                        panel.problem.is_backward * panel.queries.first_tile(panel.families, 0);
  dispatch_among<32, 64, 128>(panel.width, [&]<int kWidth>() {
    launch<attention_packing_kernel<kWidth>>(execution, {tiles, kWarpgroupSize}, panel);
  });
}

}  // namespace fusewright::sm90
