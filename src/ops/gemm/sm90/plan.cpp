#include "ops/gemm/sm90/plan.h"

#include <algorithm>

namespace fusewright::sm90 {
namespace {

constexpr int64_t kMaxExtent = int64_t{1} << 30;  // TMA's coordinates are 32 bits
constexpr int64_t kMaxStride = int64_t{1} << 37;

// Below this K, plain float32 makes so few roundings that truncation over a whole stage can double its error.
constexpr int kShortK = 256;

constexpr Cost kStreamingCost{kStartupMicroseconds, 0.63e6, 150},
    kRecordsCost{kStartupMicroseconds, 0.82e6, 170}, kHalfRecordsCost{kStartupMicroseconds, 0.56e6, 170};
constexpr Cost kTf32Cost{kStartupMicroseconds, 2.0e6, 450}, kNarrowCost{kStartupMicroseconds, 2.85e6, 40};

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

// Decides which operands are copied or split ahead, and adds up their scratch memory.
void plan_operands(Plan& plan, const GemmProblem& problem, bool splits_both) {
  const auto copy_bytes = [&](const Operand& operand, int64_t rows, int64_t BatchOffsets::* side) {
    if (tma_can_read(problem, operand, rows, side)) return int64_t{0};
    return distinct_matrices(problem.batch, side) * AlignedCopy(problem, operand, rows).matrix_elements *
           element_bytes(problem.dtype);
  };
  int64_t bytes_a = copy_bytes(problem.a, problem.m, &BatchOffsets::a);
  int64_t bytes_b = copy_bytes(problem.b, problem.n, &BatchOffsets::b);
  plan.a = bytes_a ? Preparation::kCopy : Preparation::kNone;
  plan.b = bytes_b ? Preparation::kCopy : Preparation::kNone;

  if (problem.dtype == DType::kFloat32) {
    const int64_t split_a = record_count(problem, problem.m, &BatchOffsets::a) * int64_t{sizeof(Record)};
    const int64_t split_b = record_count(problem, problem.n, &BatchOffsets::b) * int64_t{sizeof(Record)};
    const bool a_is_cheaper = split_a + bytes_b < split_b + bytes_a;
    if (splits_both || a_is_cheaper) plan.a = Preparation::kSplit, bytes_a = split_a;
    if (splits_both || !a_is_cheaper) plan.b = Preparation::kSplit, bytes_b = split_b;
  }
  plan.scratch_bytes = bytes_a + bytes_b;
}

// Sets the grid for tiles of `tile_n`, with K split only if that is estimated to be faster.
void plan_grid(Plan& plan, const GemmProblem& problem, const Device& device, bool is_gated, int tile_n,
               const Cost& cost) {
  const int64_t m = plan.swaps_operands() ? problem.n : problem.m,
                n = plan.swaps_operands() ? problem.m : problem.n;
  const int64_t rows = ceil_div(m, kTileM);
  plan.cluster = rows % 2 == 0 || rows > 16 ? 2 : 1;  // an odd count wastes one tile row
  plan.tile_n = tile_n;
  plan.grid.tiles_m = ceil_div(rows, plan.cluster),
  plan.grid.tiles_n = ceil_div(n, is_gated ? tile_n / 2 : tile_n);

  const int grain = problem.dtype == DType::kFloat32 ? record_depth(problem.precision) : kStageDepth;
  const int64_t tiles = plan.grid.tiles_m * plan.cluster * plan.grid.tiles_n * problem.batch.count;
  const auto time_with = [&](int64_t pieces) {
    plan.grid.split_k(problem.k, std::max(pieces, pieces_for_accuracy(problem)), grain);
    return plan.microseconds = cost.of(tiles, kTileM * tile_n, problem.k, plan.grid.splits, device) +
                               partials_time(problem, plan.grid) +
                               static_cast<double>(plan.scratch_bytes) / kCopyBytesPerMicrosecond;
  };
  const double whole = time_with(1);
  if (!is_gated && time_with(std::min(device.multiprocessors / tiles, problem.k / (2 * grain))) > whole)
    time_with(1);
}

// Padding to whole records can outgrow small operands. Panels are whole tiles, so they only help while a tile
// row of each operand fits, with room to spare.
bool scratch_fits(const Plan& plan, const GemmProblem& problem) {
  const int64_t row_bytes = problem.k * element_bytes(problem.dtype);
  const int64_t rows = problem.m * distinct_matrices(problem.batch, &BatchOffsets::a) +
                       problem.n * distinct_matrices(problem.batch, &BatchOffsets::b);
  return plan.scratch_bytes <= rows * row_bytes / 20 * 21 + (8 << 20) &&
         std::min(plan.scratch_bytes, 3 * kTileM * row_bytes) <= kMaxOperandScratch;
}

bool can_gate(const Plan& plan, const GemmProblem& problem, const UpProjection& up) {
  const bool weights_match = major_of(up.b) == major_of(problem.b) && plan.b == Preparation::kNone &&
                             tma_can_read(problem, up.b, problem.n, &BatchOffsets::b);
  return weights_match && writes_whole_vectors(problem) && is_aligned(up.pre_activation, 16) &&
         problem.dtype != DType::kFloat32 && plan.scratch_bytes <= kMaxOperandScratch;
}

}  // namespace

AlignedCopy::AlignedCopy(const GemmProblem& problem, const Operand& operand, int64_t rows) {
  const bool k_major = major_of(operand) == Major::kK;
  const int64_t length = k_major ? problem.k : rows;
  const int64_t line_stride = round_up(length, vector_width(problem.dtype) * (length > 512 ? 8 : 1));
  row_stride = k_major ? line_stride : 1;
  k_stride = k_major ? 1 : line_stride;
  matrix_elements = line_stride * (k_major ? rows : problem.k);
}

bool writes_whole_vectors(const GemmProblem& problem) {
  const Epilogue& epilogue = problem.epilogue;
  const int width = vector_width(problem.dtype);
  bool is_aligned_throughout = is_aligned(epilogue.output, 16) && is_aligned(epilogue.pre_activation, 16) &&
                               epilogue.column_stride == 1 && epilogue.row_stride % width == 0 &&
                               problem.n % width == 0;
  for (const BatchOffsets& strides : problem.batch.strides)
    is_aligned_throughout &= strides.output % width == 0 && strides.output < kMaxStride;
  return is_aligned_throughout && epilogue.row_stride < kMaxStride && epilogue.dtype == problem.dtype &&
         !epilogue.addend && !epilogue.factors;
}

int64_t distinct_matrices(const Batch& batch, int64_t BatchOffsets::* side) {
  int64_t count = 1;
  for (int axis = 0; axis < batch.axes; ++axis) count *= batch.strides[axis].*side ? batch.sizes[axis] : 1;
  return count;
}

GemmProblem with_operands_swapped(GemmProblem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b);
  for (BatchOffsets& strides : problem.batch.strides) std::swap(strides.a, strides.b);
  return problem;
}

std::optional<Plan> plan_gemm(const GemmProblem& problem, const Device& device, const UpProjection* up) {
  if (!device.hopper || problem.k == 0 || problem.batch.axes > kBatchAxes) return std::nullopt;
  if (std::max({problem.m, problem.n, problem.k, problem.batch.count}) > kMaxExtent) return std::nullopt;
  std::optional<Plan> best;
  const auto consider = [&](Precision precision, bool splits_both, int tile_n, const Cost& cost) {
    GemmProblem worked = problem;
    Plan plan{.precision = worked.precision = precision, .halves_stages = &cost == &kHalfRecordsCost};
    plan_operands(plan, worked, splits_both);
    if (!scratch_fits(plan, worked) || (up && !can_gate(plan, worked, *up))) return;
    plan_grid(plan, worked, device, up != nullptr, tile_n, cost);
    if (plan.grid.units(problem.batch.count) <= kMaxExtent &&
        (!best || plan.microseconds < best->microseconds))
      best = plan;
  };
  constexpr Precision kExact = Precision::kFloat32;
  if (problem.dtype != DType::kFloat32) {
    // The wide tile moves less data for its work, but its epilogue is not hidden.
    consider(kExact, false, 128, kNarrowCost);

    consider(kExact, false, 256,
             {kStartupMicroseconds, 3.0e6, problem.epilogue.activation == Activation::kNone ? 75.0 : 220.0});
  } else if (problem.precision == kExact && problem.k < kShortK) {
    consider(kExact, true, 128, kHalfRecordsCost);
  } else {
    consider(kExact, false, 128, kStreamingCost);

    consider(problem.precision, true, 128, problem.precision == kExact ? kRecordsCost : kTf32Cost);
  }
  return best;
}

}  // namespace fusewright::sm90
