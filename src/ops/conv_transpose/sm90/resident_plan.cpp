#include <algorithm>

#include "block/operand.h"
#include "ops/conv_transpose/sm90/resident.h"

namespace fusewright::sm90 {
namespace {

constexpr int kStaticSharedBytes = 1 << 10;

// A stretch of each channel is stored as one run of bytes.
bool suits_output(const ConvProblem& problem) {
  const ImageStrides& strides = problem.output_strides;
  return strides.x == 1 && strides.y == problem.x.output && problem.x.output < 1 << 12 &&
         problem.y.output < 1 << 16;
}

// From measured cycles. Blocks that share an SM hide each other's latencies.
double estimate(const ResidentPlan& plan, const ConvProblem& problem, bool normalizes, const Device& device) {
  const double products = plan.steps * (2 * plan.parts - 1) * 24.0, epilogue = normalizes ? 500 : 200;
  const double busy =
      plan.input_bytes() / plan.parts / 20.0 + (products + epilogue) * plan.rounds_of_block * plan.units();
  const double latency = 8000 + plan.rounds_of_block * (normalizes ? 2000.0 : 1500.0);
  const int cluster = normalizes ? plan.stretches : 1;
  const int64_t of_sm = ceil_div(problem.samples * plan.round_ranges * plan.stretches / cluster,
                                 clusters_at_once(device, cluster));
  const int64_t fitting =
      std::min<int64_t>(kResidentWarpgroups / plan.warpgroups,
                        device.shared_bytes_per_block / (plan.shared_bytes() + kStaticSharedBytes));
  const double cycles = of_sm * busy + ceil_div(of_sm, fitting) * latency;
  return normalizes ? 3 + cycles / (plan.parts == 1 ? 1800 : 1500) : 0.8 + cycles / 1770;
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

std::optional<ResidentPlan> plan_resident(const ConvProblem& problem, const GroupNormProblem* norm,
                                          const Device& device) {
  const ConvAxis &y = problem.y, &x = problem.x;
  if (!device.hopper || problem.groups > 1 || std::max(y.stride, x.stride) > kConvMaxStride ||
      padded_taps(problem) > kMostPaddedTaps || !suits_output(problem))
    return std::nullopt;
  const FlatAxis flat_y = flatten(y), flat_x = flatten(x);
  const int phases = y.stride * x.stride,
            chunks = round_up(ceil_div(problem.in_channels, vector_width(problem.dtype)), 2);
  const double steps = (flat_y.reach + 1.0) * (flat_x.reach + 1.0) * (chunks / 2);
  const int64_t round_channels = norm ? norm->group_width() : channels_of_round(problem.out_channels, phases);
  const int64_t column_tiles = ceil_div(round_channels * phases, kUnitColumns), pitch = flat_x.pitch.value();
  const int rows = steps_of_phases(y, 0, y.stride).count;
  if (steps > kMostResidentSteps || ceil_div(pitch, kUnitPixels) * column_tiles > kResidentUnits)
    return std::nullopt;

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
  std::optional<ResidentPlan> best;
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
      plan.microseconds = estimate(plan, problem, norm != nullptr, device) *
                          handicap(device, stretches + 16 * ranges) * std::sqrt(handicap(device, 0));
      if (!best || plan.microseconds < best->microseconds) best = plan;
    }
  }
  if (!best || int64_t{best->rounds} * best->round_bytes > problem.scratch_allowed) return std::nullopt;

  for (int step = 0; step < steps; ++step) {
    uint32_t shift_y = step;
    const int chunk = 2 * peel(shift_y, chunks / 2), shift_x = peel(shift_y, best->shifts_x);
    best->step_offsets[step] =
        static_cast<uint16_t>(chunk * best->parts * best->line + best->halo - shift_y * pitch - shift_x);
  }
  return best;
}

}  // namespace fusewright::sm90
