#include "ops/gemm/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "planner/cost_class.h"

namespace fusewright {
namespace {

constexpr int64_t kLongestFmaSum = 48;  // a longer one, added in order, makes too many roundings

// Offers each kernel that can take a problem.
class Planner {
 public:
  Planner(const GemmProblem& problem, const SecondProduct& second, const Device& device,
          Choice<GemmPlan>& choice, bool is_transposed)
      : problem_(problem),
        second_(second),
        device_(device),
        arithmetic_(arithmetic_for(problem.dtype, problem.precision)),
        a_(layout_of(problem, problem.a, problem.m, &BatchOffsets::a)),
        b_(layout_of(problem, problem.b, problem.n, &BatchOffsets::b)),
        is_transposed_(is_transposed),
        choice_(choice) {}

  void offer_for_few_rows() {
    if (problem_.m > kMostFewRows) return;
    if (b_.major == Major::kK && !second_.is_factor()) try_dot();
    if (b_.major == Major::kRow && problem_.b.row_stride == 1 && !second_.exists()) try_axpy();
  }

  void offer_tiles() {
    if (!is_half() && problem_.k <= kLongestFmaSum) try_fma();
    if (needs_plain_float32(problem_)) return;
    if (suits_register_fed()) try_register_fed();
    try_tiles();
  }

 private:
  bool is_half() const { return problem_.dtype != DType::kFloat32; }

  CostClass by_type(CostClass first) const { return CostClass(static_cast<int>(first) + is_half()); }

  GemmPlan cover(GemmKernel kernel, int rows, int columns) const {
    return {.kernel = kernel,
            .rows = rows,
            .a = a_,
            .b = b_,
            .grid = {ceil_div(problem_.m, rows), ceil_div(problem_.n, columns)},
            .is_transposed = is_transposed_};
  }

  int64_t tiles_of(const GemmPlan& plan) const {
    return plan.grid.tiles_m * plan.grid.tiles_n * problem_.batch.count;
  }

  // Elements that lie apart each take a sector of their own.
  double awkwardness(const Operand& operand, const OperandLayout& layout) const {
    if (layout.in_chunks) return 0;
    return operand.k_stride != 1 && operand.row_stride != 1 ? 4 : layout.in_words && is_half() ? 0.4 : 1;
  }

  void consider(const GemmPlan& plan, const Tiling& tiling) {
    choice_.offer(plan, estimate(problem_, plan.grid,
                                 work_of(problem_, second_, plan.grid, plan.in_cluster, tiling), device_));
  }

  void consider_splits(GemmPlan plan, const Tiling& tiling, bool allows_cluster) {
    for_each_split(problem_, plan.grid, ceil_div(problem_.k, tiling.step), tiling.step,
                   allows_cluster && device_.hopper, device_, [&](const GemmGrid& grid, bool in_cluster) {
                     plan.grid = grid, plan.in_cluster = in_cluster;
                     consider(plan, tiling);
                   });
  }

  void try_dot() {
    const auto has_vectors = [](const GemmProblem& term) {
      const auto is_whole = [](const OperandLayout& layout) {
        return layout.major == Major::kK && layout.in_chunks;
      };
      return is_whole(layout_of(term, term.a, term.m, &BatchOffsets::a)) &&
             is_whole(layout_of(term, term.b, term.n, &BatchOffsets::b)) &&
             term.k % vector_width(term.dtype) == 0;
    };
    const bool in_vectors =
        has_vectors(problem_) && (!second_.exists() || has_vectors(second_.in_place_of(problem_)));
    const int width = in_vectors ? vector_width(problem_.dtype) : kDotSpread, sms = device_.multiprocessors;
    GemmPlan plan = cover(GemmKernel::kDot, 8, kDotSums / 8);
    // Fewer rows leave room for more weights in flight, as long as every SM still gets a block.
    for (const int rows : {4, 2}) {
      const GemmPlan wider = cover(GemmKernel::kDot, rows, kDotSums / rows);
      if (problem_.m <= rows && tiles_of(wider) >= sms) plan = wider;
    }
    plan.a.in_chunks = plan.b.in_chunks = in_vectors;
    // With few blocks, latency is all: a thread for each vector. With many, each thread takes several.
    const bool is_crowded = tiles_of(plan) > 4 * sms;
    const int64_t vectors = ceil_div(problem_.k + second_.k, width * (is_crowded ? 4 : 1));
    plan.threads =
        static_cast<int>(std::clamp<int64_t>(round_up(vectors, 32), 32, is_crowded ? 128 : kDotMaxThreads));
    const int64_t pieces = std::max(2 * sms / tiles_of(plan), pieces_for_accuracy(problem_));
    plan.grid.split_k(problem_.k, second_.exists() ? 1 : pieces, 8 * kDotMaxThreads * width);
    if (second_.exists() && pieces_for_accuracy(problem_) > 1) return;
    // A warp's load takes a cycle for each line of L1 that it touches.
    const auto awkwardness = [&](const Operand& operand) {
      return in_vectors ? 0.0
             : operand.k_stride == 1
                 ? 1.0
                 : std::min<double>(operand.k_stride * element_bytes(problem_.dtype), 128) *
                       (is_half() ? 0.33 : 0.7);
    };
    consider(plan, {by_type(CostClass::kDotFloat), plan.rows, kDotSums / plan.rows, plan.threads * width,
                    std::min(768 / plan.threads, 16), awkwardness(problem_.a), awkwardness(problem_.b)});
  }

  void try_axpy() {
    const int rows = problem_.m <= 4 ? 2 : 8;
    consider_splits(cover(GemmKernel::kAxpy, rows, kAxpyColumns),
                    {by_type(CostClass::kAxpyFloat), rows, kAxpyColumns, kAxpyWarps * kAxpyTurn,
                     rows == 2 ? 3 : 2, 0, awkwardness(problem_.b, b_)},
                    true);
  }

  // The register-fed kernel loads whole vectors only, and counts K in 32 bits.
  bool suits_register_fed() const {
    const auto is_in_vectors = [&](const OperandLayout& layout, int64_t rows) {
      return layout.in_chunks &&
             (layout.major == Major::kK ? problem_.k % vector_width(problem_.dtype) : rows % 4) == 0;
    };
    return is_in_vectors(a_, problem_.m) && is_in_vectors(b_, problem_.n) && problem_.k > 0 &&
           problem_.k <= 1 << 30;
  }

  void try_register_fed() {
    constexpr int kMaxWarps = kRegisterFedMaxThreads / 32;
    const auto power_of_two = [](int64_t count, int most) {
      return static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(count, 1, most)));
    };
    const int grain = kRegisterFedTurnBytes / element_bytes(problem_.dtype),
              warps_of_sm = register_fed_warps_per_sm(arithmetic_);
    const int64_t turns = ceil_div(problem_.k, grain);
    GemmPlan plan = cover(GemmKernel::kRegisterFed, kRegisterFedTile, kRegisterFedTile);
    // As many warps a tile as the card holds at once, or else short blocks, which even out best.
    for (int64_t last = 0; const int fillings : {1, 4}) {
      const int64_t fitting = fillings * warps_of_sm * device_.multiprocessors / tiles_of(plan);
      const int warps = power_of_two(fitting > 2 ? std::min(fitting, turns) : turns / 2, kMaxWarps);
      const int64_t blocks = std::min(fitting, turns) / kMaxWarps, fewest = pieces_for_accuracy(problem_);
      const int cluster = power_of_two(blocks, kMaxCluster);
      plan.threads = 32 * warps;
      plan.in_cluster = device_.hopper && cluster > 1 && cluster >= fewest &&
                        (blocks < 2 * kMaxCluster || turns <= cluster * kMaxWarps * 8);
      plan.grid.split_k(
          problem_.k, plan.in_cluster ? cluster : std::max(std::min(blocks, turns / (4 * kMaxWarps)), fewest),
          grain);
      if (plan.in_cluster) plan.grid.splits = cluster;  // a piece past the end of K adds zeros
      if (std::exchange(last, int64_t{warps} * plan.grid.splits) == int64_t{warps} * plan.grid.splits) break;
      consider(plan, {by_arithmetic(CostClass::kRegisterFedSplit, arithmetic_), kRegisterFedTile,
                      kRegisterFedTile, warps * grain, warps_of_sm / warps,
                      a_.major == Major::kRow ? 1.0 : 0.0, b_.major == Major::kRow ? 1.0 : 0.0});
    }
  }

  void try_fma() {
    constexpr int kFewestLaneBits = 2, kMostLaneBits = 5, kMostSharedBytes = 64 << 10;
    const auto awkwardness = [](const Operand& operand) {
      return operand.row_stride == 1 ? 0.0 : operand.k_stride == 1 ? 1.0 : 4.0;
    };
    for (const int rows_of_thread : {2, 8}) {
      FmaTile tile{rows_of_thread, rows_of_thread == 2 ? 4 : 5};
      while (tile.lane_bits < kMostLaneBits && tile.rows() >= 2 * problem_.m) ++tile.lane_bits;
      while (tile.lane_bits > kFewestLaneBits && tile.columns() >= 2 * problem_.n) --tile.lane_bits;
      // A narrower tile may leave less over at the edge, but its unaligned stores would be too short.
      for (const int last = std::max(tile.lane_bits - has_aligned_rows(problem_, 4), kFewestLaneBits);
           tile.lane_bits >= last; --tile.lane_bits) {
        const int bytes = tile.shared_bytes(problem_.k);
        if (bytes > kMostSharedBytes) continue;
        GemmPlan plan = cover(GemmKernel::kFma, tile.rows(), tile.columns());
        plan.fma_tile = tile;
        plan.grid.split_k(problem_.k, 1, 4);
        consider(
            plan,
            {rows_of_thread == 2 ? CostClass::kFmaSmall : CostClass::kFmaLarge, tile.rows(), tile.columns(),
             16, std::min(fma_blocks_per_sm(rows_of_thread), device_.shared_bytes_per_block / (bytes + 1024)),
             awkwardness(problem_.a), awkwardness(problem_.b)});
      }
    }
  }

  void try_tiles() {
    for (const bool is_large : {false, true}) {
      if (is_large && std::min(problem_.m, problem_.n) <= sm80::kSmallTile.m) break;
      const sm80::TileShape tile = is_large ? sm80::kLargeTile : sm80::kSmallTile;
      GemmPlan plan = cover(GemmKernel::kTiled, tile.m, tile.n);
      plan.tile = tile;
      const CostClass cost =
          by_arithmetic(is_large ? CostClass::kLargeTileSplit : CostClass::kSmallTileSplit, arithmetic_);
      consider_splits(
          plan,
          {cost, tile.m, tile.n, sm80::kStageDepthBytes / element_bytes(problem_.dtype),
           tile.resident(arithmetic_, device_), awkwardness(problem_.a, a_), awkwardness(problem_.b, b_)},
          !is_large);
    }
  }

  const GemmProblem& problem_;
  const SecondProduct& second_;
  const Device& device_;
  const Arithmetic arithmetic_;
  const OperandLayout a_;
  const OperandLayout b_;
  const bool is_transposed_;
  Choice<GemmPlan>& choice_;
};

}  // namespace

OperandLayout layout_of(const GemmProblem& problem, const Operand& operand, int64_t rows,
                        int64_t BatchOffsets::* side) {
  const bool k_major = major_of(operand) == Major::kK;
  const int64_t position_stride = k_major ? operand.k_stride : operand.row_stride;
  const int64_t line_stride = k_major ? operand.row_stride : operand.k_stride;
  const int64_t lines = k_major ? rows : problem.k, length = k_major ? problem.k : rows;
  int64_t strides = lines == 1 ? length : line_stride;
  for (int axis = 0; axis < problem.batch.axes; ++axis) strides |= problem.batch.strides[axis].*side;
  const auto starts_on = [&](int bytes) {
    return position_stride == 1 && strides * element_bytes(problem.dtype) % bytes == 0 &&
           is_aligned(operand.data, bytes);
  };
  return {k_major ? Major::kK : Major::kRow, starts_on(16),
          starts_on(4) && length * element_bytes(problem.dtype) % 4 == 0};
}

bool has_aligned_rows(const GemmProblem& problem, int width) {
  const Epilogue& epilogue = problem.epilogue;
  int64_t strides = epilogue.row_stride | problem.n;
  for (int axis = 0; axis < problem.batch.axes; ++axis) strides |= problem.batch.strides[axis].output;
  const int bytes = width * element_bytes(epilogue.dtype);
  return epilogue.column_stride == 1 && strides % width == 0 && is_aligned(epilogue.output, bytes) &&
         is_aligned(epilogue.pre_activation, bytes);
}

bool needs_plain_float32(const GemmProblem& problem) {
  return problem.k <= kLongestUnsplitSum &&
         arithmetic_for(problem.dtype, problem.precision) == Arithmetic::kSplitFloat32;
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

Work work_of(const GemmProblem& problem, const SecondProduct& second, const GemmGrid& grid, bool in_cluster,
             const Tiling& tiling) {
  const double bytes = element_bytes(problem.dtype), k = problem.k + second.k, depth = k / grid.splits;
  const double m = problem.m, n = problem.n, rows_of_b = second.is_factor() ? 2 * n : n,
               matrices = problem.batch.count;
  const double rows = std::min<double>(m, tiling.rows), columns = std::min<double>(rows_of_b, tiling.columns);
  const int grain = std::min(tiling.step, 64);
  const bool has_partials = grid.splits > 1 && !in_cluster;
  return {.kernel = tiling.kernel,
          .blocks = grid.units(problem.batch.count),
          .resident = tiling.resident,
          .cluster = in_cluster ? grid.splits : 1,
          .steps = std::ceil(depth / tiling.step),
          .products = tiling.rows * tiling.columns * std::ceil(depth / grain) * grain,
          .bytes = (rows + columns) * depth * bytes,
          .awkward_bytes = (rows * tiling.awkwardness_a + columns * tiling.awkwardness_b) * depth * bytes,
          .outputs = rows * columns / (in_cluster ? grid.splits : 1),
          .is_ragged = problem.n % 4 != 0 || (!has_partials && !has_aligned_rows(problem, 4)),
          .activates = !has_partials && problem.epilogue.activation != Activation::kNone,
          .memory_bytes = ((m * distinct_matrices(problem.batch, &BatchOffsets::a) +
                            rows_of_b * distinct_matrices(problem.batch, &BatchOffsets::b)) *
                               k +
                           matrices * m * n) *
                          bytes};
}

Estimate estimate(const GemmProblem& problem, const GemmGrid& grid, const Work& work, const Device& device) {
  const double partials = grid.splits > 1 && work.cluster == 1
                              ? static_cast<double>(problem.batch.count * problem.m) * problem.n * grid.splits
                              : 0;
  return estimate(work, device) + estimate_pass(CostClass::kPartials, partials * sizeof(float));
}

void GemmGrid::split_k(int64_t k, int64_t wanted, int grain) {
  const int64_t grains = std::max<int64_t>(ceil_div(k, grain), 1);
  const int64_t grains_per_split = ceil_div(grains, std::max<int64_t>(wanted, 1));
  splits = static_cast<int>(ceil_div(grains, grains_per_split));
  split_depth = grains_per_split * grain;
}

const char* GemmPlan::name() const {
  const auto of = [&](const char* whole, const char* cluster, const char* split) {
    return in_cluster ? cluster : grid.splits > 1 ? split : whole;
  };
  if (kernel == GemmKernel::kDot) return of("gemm_dot", nullptr, "gemm_dot_split");
  if (kernel == GemmKernel::kAxpy) return of("gemm_axpy", "gemm_axpy_cluster", "gemm_axpy_split");
  if (kernel == GemmKernel::kRegisterFed)
    return of("gemm_register_fed", "gemm_register_fed_cluster", "gemm_register_fed_split");
  if (kernel == GemmKernel::kFma) return fma_tile.rows_of_thread == 2 ? "gemm_fma_small" : "gemm_fma_large";
  if (tile == sm80::kLargeTile) return of("gemm_sm80_128x128", nullptr, "gemm_sm80_128x128_split");
  return of("gemm_sm80_64x64", "gemm_sm80_64x64_cluster", "gemm_sm80_64x64_split");
}

Choice<GemmPlan> plan_gemm(const GemmProblem& problem, const Device& device, const SecondProduct& second) {
  Choice<GemmPlan> choice;
  Planner planner(problem, second, device, choice, false);
  planner.offer_for_few_rows();
  if (second.exists()) return choice;
  planner.offer_tiles();
  // The kernels for few rows also take few columns, unless the epilogue goes by column.
  if (problem.n < problem.m && !problem.epilogue.bias.data && !problem.epilogue.addend)
    Planner(transposed(problem), second, device, choice, true).offer_for_few_rows();
  return choice;
}

}  // namespace fusewright
