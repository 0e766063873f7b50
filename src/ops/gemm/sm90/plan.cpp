#include "ops/gemm/sm90/plan.h"

#include <algorithm>
#include <utility>

#include "planner/cost_class.h"

namespace fusewright::sm90 {
namespace {

constexpr int64_t kMaxExtent = int64_t{1} << 30;  // TMA's coordinates are 32 bits
constexpr int64_t kMaxStride = int64_t{1} << 37;

// Below this K, plain float32 makes so few roundings that truncation over a whole stage can double its error.
constexpr int kShortK = 256;

constexpr int kLongestInlineSum =
    2048;  // in one block of the kernel that splits inline, which adds its stages in order

bool tma_can_read(const GemmProblem& problem, const Operand& operand, int64_t rows,
                  int64_t BatchOffsets::* side) {
  const OperandLayout layout = layout_of(problem, operand, rows, side);
  const int64_t line_stride = layout.major == Major::kK ? operand.row_stride : operand.k_stride;
  const int64_t lines = layout.major == Major::kK ? rows : problem.k;
  bool is_in_range = lines == 1 || (line_stride > 0 && line_stride < kMaxStride);
  for (int axis = 0; axis < problem.batch.axes; ++axis)
    is_in_range &= problem.batch.strides[axis].*side < kMaxStride;
  return layout.in_chunks && is_in_range;
}

// TMA is slower on lines that straddle those of L2, and more so if they straddle its sectors.
double awkwardness(const Operand& operand, DType dtype, Preparation preparation) {
  const int64_t stride = std::max(operand.row_stride, operand.k_stride) * element_bytes(dtype);
  return preparation != Preparation::kNone || stride % 128 == 0 ? 0 : stride % 32 == 0 ? 0.4 : 1;
}

// The 16-bit persistent kernel has three epilogues, whose figures follow each other.
CostClass with_epilogue(CostClass in_vectors, bool is_gated, bool is_ragged) {
  return CostClass(static_cast<int>(in_vectors) + (is_gated ? 1 : is_ragged ? 2 : 0));
}

// Offers each kernel that can take a problem.
class Planner {
 public:
  Planner(const GemmProblem& problem, const SecondProduct& second, const Device& device)
      : problem_(problem), second_(second), device_(device) {}

  Choice<Plan> plan() {
    constexpr Precision kExact = Precision::kFloat32;
    const bool is_half = problem_.dtype != DType::kFloat32;
    if (is_half || problem_.precision == Precision::kTf32) try_single_tile();
    if (!is_half && !second_.exists()) try_inline_split();
    if (second_.is_term() || (second_.is_factor() && !(is_half && writes_whole_vectors(problem_) &&
                                                       is_aligned(second_.pre_activation, 16))))
      return choice_;
    if (is_half) {
      // The wide tile moves less data for its work, but its epilogue is not hidden.
      try_persistent(CostClass::kPersistent128, kExact), try_persistent(CostClass::kPersistent256, kExact);
    } else if (problem_.precision == kExact && problem_.k < kShortK) {
      try_persistent(CostClass::kRecordsSummedTwice, kExact);
    } else {
      try_persistent(CostClass::kStreaming, kExact);
      try_persistent(problem_.precision == kExact ? CostClass::kRecords : CostClass::kTf32Records,
                     problem_.precision);
    }
    return choice_;
  }

 private:
  struct Preparations {
    Plan plan;
    int64_t copied_bytes = 0;
    int64_t split_bytes = 0;
  };

  // Decides which operands are copied or split ahead. No result if that takes too much scratch memory.
  std::optional<Preparations> prepare(Plan plan, bool splits, bool splits_both) const {
    const auto copy = [&](Preparation& preparation, const GemmProblem& problem, bool is_a) -> int64_t {
      const Operand& operand = is_a ? problem.a : problem.b;
      const auto side = is_a ? &BatchOffsets::a : &BatchOffsets::b;
      const int64_t rows = is_a ? problem.m : problem.n;
      const Major major = is_a ? plan.major_a : plan.major_b;
      if (major_of(operand) == major && tma_can_read(problem, operand, rows, side)) return 0;
      preparation = Preparation::kCopy;
      return distinct_matrices(problem.batch, side) * aligned_bytes(rows, problem.k, major, problem.dtype);
    };
    int64_t copied_a = copy(plan.a, problem_, true), copied_b = copy(plan.b, problem_, false),
            split_bytes = 0;
    if (second_.is_term()) copied_a += copy(plan.second_a, second_.in_place_of(problem_), true);
    if (second_.exists()) copied_b += copy(plan.second_b, second_.in_place_of(problem_), false);
    if (splits) {
      GemmProblem worked = problem_;
      worked.precision = plan.precision;
      const int64_t split_a = record_count(worked, worked.m, &BatchOffsets::a) * int64_t{sizeof(Record)};
      const int64_t split_b = record_count(worked, worked.n, &BatchOffsets::b) * int64_t{sizeof(Record)};
      const bool a_is_cheaper = split_a + copied_b < split_b + copied_a;
      if (splits_both || a_is_cheaper) plan.a = Preparation::kSplit, copied_a = 0, split_bytes += split_a;
      if (splits_both || !a_is_cheaper) plan.b = Preparation::kSplit, copied_b = 0, split_bytes += split_b;
    }
    plan.scratch_bytes = copied_a + copied_b + split_bytes;
    if (!scratch_fits(plan.scratch_bytes)) return std::nullopt;
    return Preparations{plan, copied_a + copied_b, split_bytes};
  }

  // Padding to whole records can outgrow small operands. Panels are whole tiles, so they only help while a
  // tile row of each operand fits, with room to spare.
  bool scratch_fits(int64_t bytes) const {
    const int64_t row_bytes = (problem_.k + second_.k) * element_bytes(problem_.dtype);
    const int64_t rows =
        problem_.m * distinct_matrices(problem_.batch, &BatchOffsets::a) +
        problem_.n * distinct_matrices(problem_.batch, &BatchOffsets::b) * (1 + second_.is_factor());
    return bytes <= rows * row_bytes / 20 * 21 + (8 << 20) &&
           (second_.exists() ? bytes : std::min(bytes, 3 * kTileM * row_bytes)) <= kMaxOperandScratch;
  }

  void consider(const Preparations& prepared, const Work& work) {
    if (work.blocks > kMaxExtent) return;
    choice_.offer(prepared.plan, estimate(problem_, prepared.plan.grid, work, device_) +
                                     estimate_pass(CostClass::kCopy, prepared.copied_bytes) +
                                     estimate_pass(CostClass::kSplit, prepared.split_bytes));
  }

  void try_single_tile() {
    const bool is_tf32 = problem_.dtype == DType::kFloat32;  // which wgmma reads only K-major
    auto prepared = prepare({.kernel = Kernel::kSingleTile,
                             .major_a = is_tf32 ? Major::kK : major_of(problem_.a),
                             .major_b = is_tf32 ? Major::kK : major_of(problem_.b),
                             .precision = problem_.precision},
                            false, false);
    if (!prepared) return;
    Plan& plan = prepared->plan;
    const int step = 128 / element_bytes(problem_.dtype);
    const int64_t steps = ceil_div(problem_.k, step) + ceil_div(second_.k, step);
    for (const auto& [rows, columns] : {std::pair{64, 64}, {64, 128}, {128, 64}, {128, 128}}) {
      const int written = second_.is_factor() ? columns / 2 : columns;
      if (written < 64 || (rows > 64 && problem_.m <= 64) || (written > 64 && problem_.n <= 64)) continue;
      plan.tile_m = rows, plan.tile_n = columns;
      const CostClass cost = is_tf32                     ? CostClass::kSingleTileTf32
                             : rows * columns == 64 * 64 ? CostClass::kSingleTileHalf64
                                                         : CostClass::kSingleTileHalf128;
      for_each_split(
          problem_, {ceil_div(problem_.m, rows), ceil_div(problem_.n, written)}, steps, step, true, device_,
          [&](const GemmGrid& grid, bool in_cluster) {
            plan.grid = grid, plan.cluster = in_cluster ? grid.splits : 1;
            // Each block that an SM is to hold gets its share of the memory. The next kernel's should fit,
            // too.
            const int64_t of_sm = ceil_div(grid.units(problem_.batch.count), device_.multiprocessors),
                          own_steps = grid.split_depth / step;
            const int slot_bytes = (rows + columns) * 128, resident = of_sm == 1 && own_steps > 12 ? 1 : 2;
            plan.slots = clamp_to(
                std::min<int64_t>(own_steps, (device_.shared_bytes_per_block / resident - 2048) / slot_bytes),
                kMostSingleTileSlots);
            if (second_.exists() && plan.needs_partials()) return;
            consider(*prepared, work_of(problem_, second_, grid, in_cluster,
                                        {cost, rows, columns, step, resident,
                                         awkwardness(problem_.a, problem_.dtype, plan.a),
                                         awkwardness(problem_.b, problem_.dtype, plan.b)}));
          });
    }
  }

  void try_inline_split() {
    const auto awkwardness = [&](const Operand& operand, int64_t rows, int64_t BatchOffsets::* side) {
      const OperandLayout layout = layout_of(problem_, operand, rows, side);
      return operand.k_stride != 1 && operand.row_stride != 1 ? 4
             : layout.major == Major::kRow                    ? 0.4
             : layout.in_chunks                               ? 0
                                                              : 1;
    };
    const double of_a = awkwardness(problem_.a, problem_.m, &BatchOffsets::a),
                 of_b = awkwardness(problem_.b, problem_.n, &BatchOffsets::b);
    for (const auto& [rows, columns] : {std::pair{128, 64}, {64, 128}}) {
      for_each_split(problem_, {ceil_div(problem_.m, rows), ceil_div(problem_.n, columns)},
                     ceil_div(problem_.k, kInlineStageDepth), kInlineStageDepth, true, device_,
                     [&](const GemmGrid& grid, bool in_cluster) {
                       if (grid.split_depth > kLongestInlineSum) return;
                       const Plan plan{.kernel = Kernel::kInlineSplit,
                                       .grid = grid,
                                       .cluster = in_cluster ? grid.splits : 1,
                                       .tile_m = rows,
                                       .tile_n = columns,
                                       .slots = grid.split_depth > kInlineStageDepth ? 2 : 1};
                       consider({plan}, work_of(problem_, second_, grid, in_cluster,
                                                {CostClass::kInlineSplit, rows, columns, kInlineStageDepth, 2,
                                                 of_a, of_b}));
                     });
    }
  }

  void try_persistent(CostClass cost, Precision precision) {
    const bool splits = problem_.dtype == DType::kFloat32;
    auto prepared = prepare({.tile_n = cost == CostClass::kPersistent256 ? 256 : 128,
                             .major_a = major_of(problem_.a),
                             .major_b = major_of(problem_.b),
                             .precision = precision,
                             .halves_stages = cost == CostClass::kRecordsSummedTwice},
                            splits, cost != CostClass::kStreaming);
    if (!prepared) return;
    Plan& plan = prepared->plan;
    const GemmProblem worked = plan.swaps_operands() ? with_operands_swapped(problem_) : problem_;
    const int step = splits ? record_depth(precision) : kStageDepth;
    const int64_t rows = ceil_div(worked.m, kTileM), fewest = pieces_for_accuracy(problem_);
    Tiling tiling{cost,

                  kTileM,
                  plan.tile_n,
                  step,
                  1,
                  awkwardness(worked.a, worked.dtype, plan.swaps_operands() ? plan.b : plan.a),
                  splits ? 0 : awkwardness(worked.b, worked.dtype, plan.b)};
    // Pairs load each B once between them, but an odd count of tile rows wastes one.
    for (plan.cluster = rows % 2 == 0 || rows > 16 ? 2 : 1; plan.cluster <= std::min<int64_t>(rows, 2);
         ++plan.cluster) {
      plan.grid = {ceil_div(rows, plan.cluster),
                   ceil_div(worked.n, second_.is_factor() ? plan.tile_n / 2 : plan.tile_n)};
      const int64_t tiles = plan.grid.units(problem_.batch.count) * plan.cluster;
      const int64_t most =
          second_.exists() ? 1 : std::min(device_.multiprocessors / tiles, problem_.k / (2 * step));
      for (const int64_t pieces : {fewest, most}) {
        plan.grid.split_k(problem_.k, pieces, step);
        Work work = work_of(worked, second_, plan.grid, false, tiling);
        const double shared = (plan.cluster - 1) * 0.5 *
                              std::min<double>(plan.tile_n, worked.n * (1 + second_.is_factor())) *
                              problem_.k / plan.grid.splits * element_bytes(problem_.dtype);
        work.blocks *= plan.cluster, work.bytes -= shared,
            work.awkward_bytes -= shared * tiling.awkwardness_b;
        if (!splits) work.is_ragged = plan.grid.splits > 1 || !writes_whole_vectors(problem_);
        if (!splits) work.kernel = with_epilogue(cost, second_.is_factor(), work.is_ragged);
        // The consumers alternate, so one's activation hides behind the other's products, if those take
        // longer.
        if (work.kernel == CostClass::kPersistent128 && work.blocks > device_.multiprocessors &&
            work.steps >= 4)
          work.activates = false;
        consider(*prepared, work);
        if (most <= fewest) break;
      }
    }
  }

  const GemmProblem& problem_;
  const SecondProduct& second_;
  const Device& device_;
  Choice<Plan> choice_;
};

}  // namespace

bool writes_whole_vectors(const GemmProblem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  bool is_in_range = epilogue.row_stride < kMaxStride;
  for (const BatchOffsets& strides : problem.batch.strides) is_in_range &= strides.output < kMaxStride;
  return is_in_range && epilogue.dtype == problem.dtype &&
         has_aligned_rows(problem, vector_width(problem.dtype)) && !epilogue.addend && !epilogue.factors;
}

VectorReads vector_reads(const GemmProblem& problem) {
  const auto in_vectors = [&](const Operand& operand, int64_t rows, int64_t BatchOffsets::* side) {
    const OperandLayout layout = layout_of(problem, operand, rows, side);
    if (!layout.in_chunks || (layout.major == Major::kK ? problem.k : rows) % 4 != 0) return Vectors::kNone;
    return layout.major == Major::kK ? Vectors::kAlongK : Vectors::kAcrossLines;
  };
  return {in_vectors(problem.a, problem.m, &BatchOffsets::a),
          in_vectors(problem.b, problem.n, &BatchOffsets::b)};
}

Choice<Plan> plan_gemm(const GemmProblem& problem, const Device& device, const SecondProduct& second) {
  if (!device.hopper || problem.k == 0 || (second.is_term() && second.k == 0) ||
      problem.batch.axes > kBatchAxes || needs_plain_float32(problem))
    return {};
  if (std::max({problem.m, problem.n, problem.k + second.k, problem.batch.count}) > kMaxExtent) return {};
  return Planner(problem, second, device).plan();
}

}  // namespace fusewright::sm90
