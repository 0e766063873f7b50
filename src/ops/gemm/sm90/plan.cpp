#include "ops/gemm/sm90/plan.h"

#include <algorithm>
#include <cstdlib>

namespace fusewright::sm90 {
namespace {

constexpr int64_t kMaxExtent = int64_t{1} << 30;  // TMA's coordinates are 32 bits
constexpr int64_t kMaxStride = int64_t{1} << 37;
constexpr int kMinSplitStages = 4;

// Below this K, plain float32 makes so few roundings that truncation over a whole stage can double its error.
constexpr int kShortK = 256;

int tune(const char* name, int fallback) {
  const char* v = std::getenv(name);
  return v ? std::atoi(v) : fallback;
}  // TUNE

// Measured on an H100 and an H200: microseconds, and per microsecond the multiply-adds of one SM.
struct Speed {
  double startup;
  double rate;
};
constexpr Speed kPortableSpeeds[] = {{3, 0.3e6}, {3, 0.6e6}, {3, 1.0e6}, {3, 1.0e6}};  // by Arithmetic
constexpr Speed kHopperSpeeds[] = {{9, 1.0e6}, {8, 1.8e6}, {4.5, 2.8e6}, {4.5, 2.8e6}};
constexpr double kCopyBytesPerMicrosecond = 1.3e6;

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
    const int64_t split_a =
        record_count(problem, problem.m, &BatchOffsets::a) * record_bytes(problem.precision);
    const int64_t split_b =
        record_count(problem, problem.n, &BatchOffsets::b) * record_bytes(problem.precision);
    const bool a_is_cheaper = split_a + bytes_b < split_b + bytes_a;
    if (splits_both || a_is_cheaper) plan.a = Preparation::kSplit, bytes_a = split_a;
    if (splits_both || !a_is_cheaper) plan.b = Preparation::kSplit, bytes_b = split_b;
  }
  plan.scratch_bytes = bytes_a + bytes_b;
}

void plan_grid(Plan& plan, const GemmProblem& problem, const Device& device, bool is_gated) {
  const int64_t m = plan.swaps_operands() ? problem.n : problem.m,
                n = plan.swaps_operands() ? problem.m : problem.n;
  const int64_t rows = ceil_div(m, kTileM), stages = ceil_div(problem.k, kStageDepth);
  plan.cluster = rows % 2 == 0 || rows > 16 ? 2 : 1;             // an odd count wastes one tile row
  plan.cluster = std::min(plan.cluster, tune("FW_CLUSTER", 2));  // TUNE
  plan.grid.tiles_m = ceil_div(rows, plan.cluster);
  plan.grid.band = tune("FW_BAND", 8);
  const auto cover = [&](int tile_n) {
    plan.tile_n = tile_n;
    plan.grid.tiles_n = ceil_div(n, is_gated ? tile_n / 2 : tile_n);
    return plan.grid.tiles_m * plan.cluster * plan.grid.tiles_n * problem.batch.count;
  };

  // The wide tile moves less data for its work, but its epilogue is not hidden.
  const int sms = device.multiprocessors;
  const int64_t wide_rounds = ceil_div(cover(256), sms);
  int64_t tiles = cover(128);
  const bool is_wide =
      problem.dtype != DType::kFloat32 &&
      tune("FW_WIDE", stages >= (problem.epilogue.activation == Activation::kNone ? 12 : 48) &&
                          2 * wide_rounds * 10 <= ceil_div(tiles, sms) * 11);
  if (is_wide) tiles = cover(256);
  const int64_t to_fill_card = is_gated ? 1 : std::min(sms / tiles, stages / kMinSplitStages);
  plan.grid.split_k(problem.k, std::max(to_fill_card, pieces_for_accuracy(problem)), kStageDepth);
}

bool beats_portable(const Plan& plan, const GemmProblem& problem, const Device& device, int products) {
  const auto arithmetic = static_cast<int>(arithmetic_for(problem.dtype, problem.precision));
  const auto time = [&](const Speed& speed, int tile) {
    const double area =
        static_cast<double>(problem.batch.count * round_up(problem.m, tile)) * round_up(problem.n, tile);
    return speed.startup +
           products * area * round_up(problem.k, tile / 2) / (speed.rate * device.multiprocessors);
  };
  const double hopper =
      time(kHopperSpeeds[arithmetic], kTileM) + plan.scratch_bytes / kCopyBytesPerMicrosecond;
  return hopper < time(kPortableSpeeds[arithmetic], sm80::kSmallTile.m) + (products - 1) * 3.0;
}

// Padding to whole records can outgrow small operands.
bool keeps_scratch_small(const Plan& plan, const GemmProblem& problem) {
  const int64_t rows = problem.m * distinct_matrices(problem.batch, &BatchOffsets::a) +
                       problem.n * distinct_matrices(problem.batch, &BatchOffsets::b);
  return plan.scratch_bytes <= rows * problem.k * element_bytes(problem.dtype) / 4 * 5 + (8 << 20);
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
    is_aligned_throughout &= strides.output % width == 0;
  return is_aligned_throughout && epilogue.dtype == problem.dtype && !epilogue.addend && !epilogue.factors;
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
  Plan plan;
  plan.halves_stages =
      arithmetic_for(problem.dtype, problem.precision) == Arithmetic::kSplitFloat32 && problem.k < kShortK;
  plan_operands(plan, problem,
                plan.halves_stages || tune("FW_BOTH", std::min(problem.m, problem.n) > 4 * kTileM));
  if (!plan.halves_stages && !keeps_scratch_small(plan, problem)) plan_operands(plan, problem, false);
  // Panels are whole tiles, so they only help while a tile row of each operand fits, with room to spare.
  const bool fits_in_panels = 3 * kTileM * problem.k * element_bytes(problem.dtype) <= kMaxOperandScratch;
  if (plan.scratch_bytes > kMaxOperandScratch && !fits_in_panels) return std::nullopt;
  if (up) {
    const bool weights_match = major_of(up->b) == major_of(problem.b) && plan.b == Preparation::kNone &&
                               tma_can_read(problem, up->b, problem.n, &BatchOffsets::b);
    if (problem.dtype == DType::kFloat32 || !weights_match || !writes_whole_vectors(problem) ||
        !is_aligned(up->pre_activation, 16) || plan.scratch_bytes > kMaxOperandScratch)
      return std::nullopt;
  }
  plan_grid(plan, problem, device, up != nullptr);
  if (plan.grid.units(problem.batch.count) > kMaxExtent || !keeps_scratch_small(plan, problem) ||
      !tune("FW_HOPPER", beats_portable(plan, problem, device, up ? 2 : 1)))
    return std::nullopt;
  return plan;
}

}  // namespace fusewright::sm90
