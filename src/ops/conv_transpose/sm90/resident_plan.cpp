#include <algorithm>
#include <numeric>

#include "block/operand.h"
#include "ops/conv_transpose/sm90/resident.h"
#include "runtime/knob.h"

namespace fusewright::sm90 {
namespace {

constexpr int kStaticSharedBytes = 1 << 10;

// Lanes store neighbouring pixels, at offsets of 32 bits.
bool suits_output(const ConvProblem& problem) {
  const ImageStrides& strides = problem.output_strides;
  const double span = static_cast<double>(strides.channel) * problem.out_channels +
                      static_cast<double>(strides.y) * (problem.y.output + 2 * kConvMaxStride);
  return strides.x == 1 && span < 1 << 28 && problem.x.output < 1 << 16 && problem.y.output < 1 << 16;
}

// In microseconds, on an H200.
double time_of_block(const ResidentPlan& plan) {
  constexpr double kProduct = 0.016, kEpilogue = 0.4, kRound = 0.5, kInputBytes = 30e3;
  const double unit = std::max(plan.steps * (2 * plan.parts - 1) * kProduct, kEpilogue);
  const int units = round_up(plan.units, kResidentWarpgroups);
  return 1 + plan.input_bytes() / plan.parts / kInputBytes + plan.rounds_of_block * (units * unit + kRound) +
         units * kEpilogue / 2;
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
  const int64_t round_channels =
      norm ? norm->group_width() : std::gcd(problem.out_channels, std::lcm(phases, kUnitColumns) / phases);
  const int64_t column_tiles = ceil_div(round_channels * phases, kUnitColumns), pitch = flat_x.pitch.value();
  const int64_t pixel_tiles = ceil_div(steps_of_phases(y, 0, y.stride).count * pitch, kUnitPixels);
  if (steps > kMostResidentSteps || pitch > 1 << 12 ||
      pixel_tiles * column_tiles > kMaxCluster * kResidentUnits)
    return std::nullopt;

  ResidentPlan plan{
      .pitch = pitch,
      .first_step_y = flat_y.first_step,
      .first_step_x = flat_x.first_step,
      .phases_y = y.stride,
      .phases_x = x.stride,
      .shifts_x = flat_x.reach + 1,
      .shifts = (flat_y.reach + 1) * (flat_x.reach + 1),
      .parts = arithmetic_for(problem.dtype, problem.precision) == Arithmetic::kSplitFloat32 ? 2 : 1,
      .chunks = chunks,
      .steps = round_up(static_cast<int>(steps), kStepsOfBatch),
      .round_channels = static_cast<int>(round_channels),
      .rounds = static_cast<int>(problem.out_channels / round_channels),
      .column_tiles = static_cast<int>(column_tiles),
      .halo = static_cast<int>(flat_y.reach * pitch + flat_x.reach)};
  std::optional<ResidentPlan> best;
  for (int cluster = knob("CLUSTER", 1); cluster <= kMaxCluster; cluster *= 2) {
    plan.cluster = cluster, plan.pixel_tiles = ceil_div(pixel_tiles, cluster);
    plan.units = plan.pixel_tiles.value() * plan.column_tiles;
    plan.line = round_up(plan.pixel_tiles.value() * kUnitPixels + plan.halo, 8);
    if (plan.units > kResidentUnits ||
        plan.shared_bytes() + kStaticSharedBytes > device.shared_bytes_per_block)
      continue;
    for (int ranges = 1; ranges < 2 * std::min(plan.rounds, device.multiprocessors); ranges *= 2) {
      plan.rounds_of_block = ceil_div(plan.rounds, ranges),
      plan.round_ranges = ceil_div(plan.rounds, plan.rounds_of_block);
      const int64_t waves =
          ceil_div(problem.samples * plan.round_ranges.value(), clusters_at_once(device, cluster));
      plan.microseconds = 4 + static_cast<double>(waves) * time_of_block(plan);
      if (!best || plan.microseconds < best->microseconds) best = plan;
    }
  }
  if (!best || int64_t{best->rounds} * best->round_bytes() > problem.scratch_allowed) return std::nullopt;

  for (int step = 0; step < steps; ++step) {
    uint32_t shift_y = step;
    const int chunk = 2 * peel(shift_y, chunks / 2), shift_x = peel(shift_y, best->shifts_x);
    best->step_offsets[step] =
        static_cast<uint16_t>(chunk * best->parts * best->line + best->halo - shift_y * pitch - shift_x);
  }
  return best;
}

}  // namespace fusewright::sm90
