#include "ops/gemm/plan.h"

#include <algorithm>
#include <bit>

namespace fusewright {
namespace {

constexpr Cost kSkinnyCost{1.7, 30e3, 200};
constexpr Cost kWideSkinnyHalfCost{2.5, 17e3, 120};  // converting 16-bit weights slows the wider tiles
// These three are by Arithmetic.
constexpr Cost kDirectCosts[] = {{1.0, 0.15e6, 230}, {1.9, 0.18e6, 60}, {2.3, 0.40e6, 90}, {2.3, 0.40e6, 90}};
constexpr Cost kSmallTileCosts[] = {
    {3.5, 0.12e6, 5}, {3.0, 0.21e6, 15}, {3.5, 0.45e6, 40}, {3.5, 0.45e6, 40}};
constexpr Cost kLargeTileCosts[] = {
    {3.0, 0.2e6, 50}, {3.0, 0.42e6, 50}, {3.0, 1.15e6, 200}, {3.0, 1.15e6, 200}};

constexpr int64_t kSkinnyMaxRows = 32;
constexpr int kMinSplitStages = 2;     // a shorter piece of K costs more to add up than it saves
constexpr int kMaxClusterStages = 32;  // with longer pieces, more blocks beat saving a launch

GemmPlan with_layouts(const GemmProblem& problem) {
  return {.a = layout_of(problem, problem.a, problem.m, &BatchOffsets::a),
          .b = layout_of(problem, problem.b, problem.n, &BatchOffsets::b)};
}

int64_t cover(GemmPlan& plan, const GemmProblem& problem, int tile_m, int tile_n) {
  plan.grid.tiles_m = ceil_div(problem.m, tile_m);
  plan.grid.tiles_n = ceil_div(problem.n, tile_n);
  return plan.grid.tiles_m * plan.grid.tiles_n * problem.batch.count;
}

bool suits_skinny(const GemmProblem& problem, const GemmPlan& plan) {
  return problem.m <= kSkinnyMaxRows && plan.b.major == Major::kK;
}

void estimate(GemmPlan& plan, const GemmProblem& problem, const Device& device) {
  const auto arithmetic = static_cast<int>(arithmetic_for(problem.dtype, problem.precision));
  const auto time = [&](const Cost& cost, int area) {
    return cost.of(plan.grid.tiles_m * plan.grid.tiles_n * problem.batch.count, area, problem.k,
                   plan.grid.splits, device);
  };
  plan.microseconds =
      plan.kernel == GemmKernel::kSkinny
          ? time(plan.skinny_rows < 8 && problem.dtype != DType::kFloat32 ? kWideSkinnyHalfCost : kSkinnyCost,
                 kSkinnySums)
      : plan.kernel == GemmKernel::kDirect
          ? time(kDirectCosts[arithmetic], kDirectTile * kDirectTile)
          : time((plan.tile == sm80::kLargeTile ? kLargeTileCosts : kSmallTileCosts)[arithmetic],
                 plan.tile.m * plan.tile.n);
  if (!plan.in_cluster) plan.microseconds += partials_time(problem, plan.grid);
}

void plan_skinny(GemmPlan& plan, const GemmProblem& problem, const Device& device, int64_t extra_k) {
  plan.kernel = GemmKernel::kSkinny;

  const auto is_vectorised = [&](const OperandLayout& layout) {
    return layout.major == Major::kK && layout.in_chunks && problem.k % vector_width(problem.dtype) == 0;
  };
  plan.a.in_chunks = plan.b.in_chunks = is_vectorised(plan.a) && is_vectorised(plan.b);
  const int width = plan.a.in_chunks ? vector_width(problem.dtype) : 1;

  // Fewer rows leave room for more weights in flight, as long as every SM still gets a block.
  for (const int rows : {4, 2}) {
    if (width > 1 && problem.m <= rows &&
        cover(plan, problem, rows, kSkinnySums / rows) >= device.multiprocessors)
      plan.skinny_rows = rows;
  }
  const int64_t blocks = cover(plan, problem, plan.skinny_rows, kSkinnySums / plan.skinny_rows);

  // With few blocks, latency is all: a thread for each vector. With many, each thread takes several.
  const bool is_crowded = blocks > 4 * device.multiprocessors;
  const int64_t vectors = ceil_div(problem.k + extra_k, width * (is_crowded ? 4 : 1));
  plan.threads =
      static_cast<int>(std::clamp<int64_t>(round_up(vectors, 32), 32, is_crowded ? 128 : kSkinnyMaxThreads));
  const int64_t wanted = extra_k > 0 ? 1 : 2 * device.multiprocessors / blocks;
  plan.grid.split_k(problem.k, wanted, 8 * kSkinnyMaxThreads * width);
}

// The direct kernel loads whole vectors only, and counts K in 32 bits. On a very short K, tiles start sooner.
bool suits_direct(const GemmProblem& problem, const GemmPlan& plan) {
  const auto is_in_vectors = [&](const OperandLayout& layout, int64_t rows) {
    return layout.in_chunks &&
           (layout.major == Major::kK ? problem.k % vector_width(problem.dtype) : rows % 4) == 0;
  };
  return is_in_vectors(plan.a, problem.m) && is_in_vectors(plan.b, problem.n) && problem.k > 64 &&
         problem.k <= 1 << 30;
}

void plan_direct(GemmPlan& plan, const GemmProblem& problem, const Device& device) {
  constexpr int kMaxWarps = kDirectMaxThreads / 32;
  plan.kernel = GemmKernel::kDirect;

  const int grain = kDirectTurnBytes / element_bytes(problem.dtype);
  const int64_t tiles = cover(plan, problem, kDirectTile, kDirectTile), turns = ceil_div(problem.k, grain);

  // As many warps a tile as the card holds at once. If that is too few to go round, short blocks even out
  // best.
  const int64_t fitting =
      direct_warps_per_sm(arithmetic_for(problem.dtype, problem.precision)) * device.multiprocessors / tiles;
  const int64_t warps = std::max<int64_t>(fitting > 2 ? std::min(fitting, turns) : turns / 2, 1);
  plan.threads = 32 * static_cast<int>(std::bit_floor<uint64_t>(std::min<int64_t>(warps, kMaxWarps)));

  const int64_t blocks = std::min(fitting, turns) / kMaxWarps;
  const int64_t cluster = std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(blocks, 1, kMaxCluster)));
  plan.in_cluster =
      device.hopper && cluster > 1 && (blocks < 2 * kMaxCluster || turns <= cluster * kMaxWarps * 8);
  plan.grid.split_k(problem.k, plan.in_cluster ? cluster : std::min(blocks, turns / (4 * kMaxWarps)), grain);
  if (plan.in_cluster) plan.grid.splits = static_cast<int>(cluster);  // a piece past the end of K adds zeros
}

void plan_tiled(GemmPlan& plan, const GemmProblem& problem, const Device& device) {
  const int grain = sm80::kStageDepthBytes / element_bytes(problem.dtype);
  const int64_t stages = ceil_div(problem.k, grain);
  const int sms = device.multiprocessors;

  // Large tiles do twice the work per byte loaded. They pay once they, or long pieces of them, fill the card.
  const int64_t large_tiles = cover(plan, problem, sm80::kLargeTile.m, sm80::kLargeTile.n);
  const bool is_large = std::min(problem.m, problem.n) > sm80::kSmallTile.m &&
                        3 * large_tiles * std::max<int64_t>(stages / 16, 1) >= 2 * sms;
  plan.tile = is_large ? sm80::kLargeTile : sm80::kSmallTile;
  const int64_t tiles = cover(plan, problem, plan.tile.m, plan.tile.n);

  int64_t wanted = std::min(sms / tiles, stages / kMinSplitStages);
  const int64_t cluster = std::bit_floor(static_cast<uint64_t>(std::clamp<int64_t>(wanted, 1, kMaxCluster)));
  plan.in_cluster = device.hopper && !is_large && cluster > 1 && stages <= cluster * kMaxClusterStages;
  if (plan.in_cluster) {
    plan.grid.split_k(problem.k, cluster, grain);
    plan.grid.splits = static_cast<int>(cluster);  // a piece past the end of K adds zeros
    return;
  }
  if (!is_large && stages >= 16 * std::max<int64_t>(wanted, 1))
    wanted = 2 * sms / tiles;  // two blocks fit an SM
  plan.grid.split_k(problem.k, wanted, grain);
}

}  // namespace

OperandLayout layout_of(const GemmProblem& problem, const Operand& operand, int64_t rows,
                        int64_t BatchOffsets::* side) {
  const bool k_major = major_of(operand) == Major::kK;
  const int64_t position_stride = k_major ? operand.k_stride : operand.row_stride;
  const int64_t line_stride = k_major ? operand.row_stride : operand.k_stride;
  const int64_t lines = k_major ? rows : problem.k, length = k_major ? problem.k : rows;
  const int width = vector_width(problem.dtype);
  bool in_chunks = position_stride == 1 && (lines == 1 ? length : line_stride) % width == 0 &&
                   is_aligned(operand.data, 16);
  for (int axis = 0; axis < problem.batch.axes; ++axis)
    in_chunks &= problem.batch.strides[axis].*side % width == 0;
  return {k_major ? Major::kK : Major::kRow, in_chunks};
}

int64_t pieces_for_accuracy(const GemmProblem& problem) {
  constexpr int64_t kLongestSum = 16384;
  constexpr double kMaxPartialBytes = 200 << 20;
  if (problem.k <= kLongestSum ||
      arithmetic_for(problem.dtype, problem.precision) != Arithmetic::kSplitFloat32)
    return 1;
  // The partial sums may take a fifth of one pair of operands.
  const double room = std::min(0.2 * static_cast<double>(problem.m + problem.n) * problem.k,
                               kMaxPartialBytes / sizeof(float));
  const auto fitting =
      static_cast<int64_t>(room / (static_cast<double>(problem.batch.count * problem.m) * problem.n));
  return std::max<int64_t>(std::min(ceil_div(problem.k, kLongestSum), fitting), 1);
}

double partials_time(const GemmProblem& problem, const GemmGrid& grid) {
  const double bytes =
      static_cast<double>(problem.batch.count * problem.m) * problem.n * grid.splits * sizeof(float);
  return grid.splits == 1 ? 0.0 : 2.5 + 1.5 * bytes / kCopyBytesPerMicrosecond;
}

void GemmGrid::split_k(int64_t k, int64_t wanted, int grain) {
  const int64_t grains = std::max<int64_t>(ceil_div(k, grain), 1);
  const int64_t grains_per_split = ceil_div(grains, std::max<int64_t>(wanted, 1));
  splits = static_cast<int>(ceil_div(grains, grains_per_split));
  split_depth = grains_per_split * grain;
}

const char* GemmPlan::name() const {
  if (kernel == GemmKernel::kSkinny) return grid.splits > 1 ? "gemm_skinny_split" : "gemm_skinny";
  if (kernel == GemmKernel::kDirect)
    return in_cluster ? "gemm_direct_cluster" : grid.splits > 1 ? "gemm_direct_split" : "gemm_direct";
  if (in_cluster) return "gemm_sm80_64x64_cluster";
  if (tile == sm80::kLargeTile) return grid.splits > 1 ? "gemm_sm80_128x128_split" : "gemm_sm80_128x128";
  return grid.splits > 1 ? "gemm_sm80_64x64_split" : "gemm_sm80_64x64";
}

GemmPlan plan_gemm(const GemmProblem& problem, const Device& device) {
  const GemmPlan start = with_layouts(problem);
  const auto planned_by = [&](auto planner) {
    GemmPlan plan = start;
    planner(plan, problem, device);
    if (const int64_t pieces = pieces_for_accuracy(problem); pieces > plan.grid.splits) {
      plan.in_cluster = false;
      plan.grid.split_k(problem.k, pieces, sm80::kStageDepthBytes / sizeof(float));
    }
    estimate(plan, problem, device);
    return plan;
  };
  GemmPlan best = planned_by(plan_tiled);
  const auto consider = [&](const GemmPlan& plan) {
    if (plan.microseconds < best.microseconds) best = plan;
  };
  if (suits_direct(problem, start)) consider(planned_by(plan_direct));
  if (suits_skinny(problem, start))
    consider(planned_by([](auto&... arguments) { plan_skinny(arguments..., 0); }));
  return best;
}

std::optional<GemmPlan> plan_joint_gemm(const GemmProblem& problem, const ExtraTerm& extra,
                                        const Device& device) {
  GemmProblem second = problem;
  second.k = extra.k, second.a = extra.a, second.b = extra.b;
  GemmPlan plan = with_layouts(problem), second_plan = with_layouts(second);
  if (!suits_skinny(problem, plan) || second_plan.b.major != Major::kK) return std::nullopt;

  plan_skinny(second_plan, second, device, problem.k);
  plan.a.in_chunks &= second_plan.a.in_chunks;
  plan_skinny(plan, problem, device, extra.k);
  const double joint = kSkinnyCost.of(plan.grid.units(1), kSkinnySums, problem.k + extra.k, 1, device);
  constexpr double kLeastForTwoLaunches = 4.5;  // spares small steps the planning of the other way
  const bool is_faster = joint < kLeastForTwoLaunches || joint < plan_gemm(problem, device).microseconds +
                                                                     plan_gemm(second, device).microseconds;
  return plan.grid.splits == 1 && is_faster ? std::optional(plan) : std::nullopt;
}

}  // namespace fusewright
