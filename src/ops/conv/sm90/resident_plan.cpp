#include <algorithm>

#include "block/operand.h"
#include "ops/conv/sm90/resident.h"
#include "planner/cost_class.h"

namespace fusewright::sm90 {
namespace {

constexpr int kStaticSharedBytes = 1 << 10;

// A stretch of each channel is stored as one run of bytes.
bool suits_output(const ConvProblem& problem) {
  const ImageStrides& strides = problem.output_strides;
  return strides.x == 1 && strides.y == problem.x.output && problem.x.output < 1 << 12 &&
         problem.y.output < 1 << 16;
}

Work work_of(const ResidentPlan& plan, const ConvProblem& problem, bool normalizes, const Device& device) {
  const double units = static_cast<double>(plan.rounds_of_block) * plan.units();
  return {
      .kernel = !normalizes       ? CostClass::kResident
                : plan.parts == 1 ? CostClass::kResidentNorm
                                  : CostClass::kResidentNormSplit,
      .blocks = problem.samples * plan.round_ranges * plan.stretches,
      .resident = std::min<int>(kResidentWarpgroups / plan.warpgroups,
                                device.shared_bytes_per_block / (plan.shared_bytes() + kStaticSharedBytes)),
      .cluster = normalizes ? plan.stretches : 1,
      .steps = static_cast<double>(plan.rounds_of_block),
      .products = units * plan.steps * (2 * plan.parts - 1),
      .bytes = static_cast<double>(plan.input_bytes() / plan.parts),
      .awkward_bytes = (problem.input_strides.x != 1) * static_cast<double>(plan.input_bytes() / plan.parts),
      .outputs = units,
      .activates = problem.epilogue.activation != Activation::kNone,
      .memory_bytes = output_bytes(problem)};
}

// Without a norm, any divisor will do. This one fills its units best.
int channels_of_round(int channels, int phases) {
  const auto filling = [&](int count) {
    return static_cast<double>(count) / ceil_div(count * phases, kUnitColumns);
  };
  int best = 1;
  for (int count = 2; count * phases <= 3 * kUnitColumns && count <= channels; ++count) {
    if (filling(count) > filling(best) && channels % count == 0) best = count;
  }
  return best;
}

void set_stretches(ResidentPlan& plan, const ConvProblem& problem, int rows, int stretches) {
  plan.stretches = stretches, plan.rows = ceil_div(rows, stretches);
  plan.pixel_tiles = ceil_div(plan.rows * plan.pitch.value(), kUnitPixels);
  plan.warpgroups = plan.units() <= kResidentWarpgroups ? plan.units() : ceil_div(plan.units(), kHeldUnits);
  plan.line = round_up(plan.pixel_tiles * kUnitPixels + plan.halo, 8);
  plan.rounds_offset = sizeof(ResidentTables) + plan.input_bytes();
  plan.staged_offset = plan.rounds_offset + 2 * plan.round_bytes;
  // The padding spreads a warp's channels over the banks.
  const int bytes = element_bytes(problem.epilogue.dtype);
  plan.staged_stride = round_up(plan.rows * problem.y.stride * problem.x.output * bytes, 128) + 32 +
                       static_cast<int>(problem.output_strides.channel * bytes % 16);
}

}  // namespace

Choice<ResidentPlan> plan_resident(const ConvProblem& problem, const GroupNormProblem* norm,
                                   const Device& device) {
  const ConvAxis &y = problem.y, &x = problem.x;
  if (!device.hopper || problem.is_ordinary() || problem.has_depth() || problem.shortcut.exists() ||
      problem.groups > 1 || std::max(y.stride, x.stride) > kConvMaxStride || !has_few_padded_taps(problem) ||
      !suits_output(problem))
    return {};
  const FlatAxis flat_y = flatten(y), flat_x = flatten(x);
  const int phases = y.stride * x.stride,
            chunks = round_up(ceil_div(problem.in_channels, vector_width(problem.dtype)), 2);
  const double steps = (flat_y.reach + 1.0) * (flat_x.reach + 1.0) * (chunks / 2);
  const int64_t round_channels = norm ? norm->group_width() : channels_of_round(problem.out_channels, phases);
  const int64_t column_tiles = ceil_div(round_channels * phases, kUnitColumns), pitch = flat_x.pitch.value();
  const int rows = steps_of_phases(y, 0, y.stride).count;
  if (steps > kMostResidentSteps || ceil_div(pitch, kUnitPixels) * column_tiles > kResidentUnits) return {};

  ResidentPlan plan{
      .pitch = pitch,
      .first_step_y = flat_y.first_step,
      .first_step_x = flat_x.first_step,
      .phases_y = y.stride,
      .phases_x = x.stride,
      .shifts_x = flat_x.reach + 1,
      .shifts = (flat_y.reach + 1) * (flat_x.reach + 1),
      .tapped_y = tapped_shifts(y),
      .tapped_x = tapped_shifts(x),
      .parts = arithmetic_for(problem.dtype, problem.precision) == Arithmetic::kSplitFloat32 ? 2 : 1,
      .chunks = chunks,
      .steps = round_up(static_cast<int>(steps), kStepsOfBatch),
      .round_channels = static_cast<int>(round_channels),
      .rounds = static_cast<int>(problem.out_channels / round_channels),
      .column_tiles = static_cast<int>(column_tiles),
      .halo = static_cast<int>(flat_y.reach * pitch + flat_x.reach)};
  plan.weight_bytes = plan.column_tiles * plan.steps * 2 * plan.parts * kUnitColumns * 16;
  plan.round_bytes = plan.weight_bytes + plan.column_tiles * sizeof(ColumnParameters);
  Choice<ResidentPlan> best;
  for (int64_t tiles = kResidentUnits / column_tiles; tiles * kUnitPixels >= pitch; --tiles) {
    const int stretches = static_cast<int>(ceil_div(rows, tiles * kUnitPixels / pitch));
    if (norm && stretches > kMaxCluster) break;
    if (stretches == plan.stretches) continue;
    set_stretches(plan, problem, rows, stretches);
    if (plan.shared_bytes() + kStaticSharedBytes > device.shared_bytes_per_block) continue;
    const int64_t most_ranges =
        std::min<int64_t>(plan.rounds, ceil_div(4 * device.multiprocessors, problem.samples * stretches));
    for (int ranges = 1; ranges < 2 * most_ranges; ranges *= 2) {
      plan.rounds_of_block = ceil_div(plan.rounds, ranges);
      plan.round_ranges = ceil_div(plan.rounds, plan.rounds_of_block);
      best.offer(plan, estimate(work_of(plan, problem, norm != nullptr, device), device));
    }
  }
  if (!best || int64_t{plan.rounds} * plan.round_bytes > problem.scratch_allowed) return {};

  ResidentPlan& chosen = best->plan;
  for (int step = 0; step < steps; ++step) {
    uint32_t shift_y = step;
    const int chunk = 2 * peel(shift_y, chunks / 2), shift_x = peel(shift_y, chosen.shifts_x);
    chosen.step_offsets[step] =
        static_cast<uint16_t>(chunk * chosen.parts * chosen.line + chosen.halo - shift_y * pitch - shift_x);
  }
  return best;
}

}  // namespace fusewright::sm90
