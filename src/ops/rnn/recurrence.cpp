// Plans a recurrence's single launch, and chooses between that and a launch for each turn.
#include "ops/rnn/recurrence.h"

#include <algorithm>
#include <cmath>

namespace fusewright {
namespace {

// From Hopper's cycles.
double time_of_turn(const PersistentPlan& plan, const Recurrence& recurrence, const Device& device) {
  const int warps = plan.row_tiles * plan.pieces, cluster = plan.cluster.value();
  const double products =
      plan.uses_tensor_cores ? warps * plan.spans * 5.0 : plan.samples * warps * (plan.spans * 3.0 + 4);
  const double mail =
      cluster > 1 ? plan.samples * recurrence.width * (element_bytes(recurrence.dtype) + 2) / 48.0 : 0;
  const double busy = products + mail + plan.cells() * 0.4 + warps * 6;
  const double latency = (cluster > 1 ? 520 + 6 * cluster : 330) + 8 * plan.pieces + 10 * plan.spans +
                         (plan.uses_tensor_cores ? 0 : 70 * plan.samples - 120);
  const int64_t of_sm =
      ceil_div(int64_t{plan.slices.value()} * recurrence.direction_count, clusters_at_once(device, cluster));
  const int fitting = std::max(std::min((kMostMultipliers + kMostCells / 32) / plan.warps(),
                                        device.shared_bytes_per_block / plan.shared_bytes()),
                               1);
  return 0.1 + (ceil_div(of_sm, fitting) * latency + of_sm * busy) / 1520;
}

// Infinite if the narrow kernel cannot take the recurrence.
double time_of_narrow_turn(const Recurrence& recurrence, const Device& device) {
  if (recurrence.is_backward || recurrence.first_rows || recurrence.width > kMostNarrowUnits) return INFINITY;
  const int units = narrow_units(recurrence);
  const int64_t of_sm =
      ceil_div(int64_t{recurrence.batch} * recurrence.direction_count, device.multiprocessors);
  return ceil_div(of_sm, 256 / units) * 0.17 + of_sm * (0.009 + 1.15e-5 * units * units);
}

}  // namespace

bool Recurrence::is_regular() const {
  const auto is_whole = [&](const States& states) {
    return states.data && has_whole_vectors(states, width, dtype);
  };
  return !first_rows &&
         std::all_of(directions, directions + direction_count, [&](const Direction& direction) {
           return is_whole(direction.states) &&
                  (!is_backward || (direction.grad_states.data && direction.previous_states.data));
         });
}

std::optional<PersistentPlan> plan_persistent(const Recurrence& recurrence, const Device& device) {
  const int64_t all_tiles = ceil_div(recurrence.width, kTileRows),
                all_spans = ceil_div(int64_t{recurrence.width} * element_bytes(recurrence.dtype), kSpanBytes);
  const Arithmetic arithmetic = arithmetic_for(recurrence.dtype, recurrence.precision);
  std::optional<PersistentPlan> best;
  const auto consider = [&](PersistentPlan plan) {
    if (plan.cells() > kMostCells || plan.shared_bytes() > device.shared_bytes_per_block) return;
    plan.microseconds = time_of_turn(plan, recurrence, device) *
                        handicap(device, plan.spans + plan.uses_tensor_cores +
                                             16 * (plan.cluster.value() + 16 * plan.samples));
    if (!best || plan.microseconds < best->microseconds) best = plan;
  };
  for (int cluster = 1; cluster <= (device.hopper ? kMaxCluster : 1); cluster *= 2) {
    for (int spans = 2; spans <= kMostSpans; spans *= 2) {
      const int64_t row_tiles = ceil_div(all_tiles, cluster), pieces = ceil_div(all_spans, spans);
      // Every block must have rows, since waiting for its mail is what keeps the others from running ahead.
      if (row_tiles * pieces > kMostMultipliers || cluster > all_tiles) continue;
      for (int samples = 1; samples <= kSliceSamples && samples < 2 * recurrence.batch; samples *= 2) {
        PersistentPlan plan{false,
                            cluster,
                            ceil_div(recurrence.batch, samples),
                            samples,
                            static_cast<int>(row_tiles),
                            static_cast<int>(pieces),
                            spans};
        if (recurrence.dtype == DType::kFloat32) consider(plan);
        plan.uses_tensor_cores = true;
        if (arithmetic != Arithmetic::kSplitFloat32) consider(plan);
      }
    }
  }
  return best;
}

void enqueue(Recurrence recurrence, std::span<const int64_t> batch_sizes, Execution& execution) {
  if (recurrence.batch == 0 || recurrence.width == 0) return;
  Execution::Scratch scratch(execution);
  if (!batch_sizes.empty()) {
    int64_t* first_rows = scratch.take<int64_t>(recurrence.steps + 1);
    launch_first_rows(batch_sizes, first_rows, execution);
    recurrence.first_rows = first_rows;
  }
  const auto plan = plan_persistent(recurrence, execution.device());
  const StepwisePlan stepwise = plan_stepwise(recurrence, execution.device());
  const double persistent = plan ? plan->microseconds : INFINITY,
               narrow = time_of_narrow_turn(recurrence, execution.device()) *
                        std::sqrt(handicap(execution.device(), 0));
  if (narrow < std::min(persistent, stepwise.microseconds)) {
    execution.rename_route("rnn_narrow");
    return launch_narrow(recurrence, execution);
  }
  if (persistent < stepwise.microseconds) {
    execution.rename_route(plan->cluster.value() > 1 ? "rnn_persistent_cluster" : "rnn_persistent");
    return launch_persistent(recurrence, *plan, execution);
  }
  execution.rename_route("rnn_stepwise");
  enqueue(recurrence, stepwise, batch_sizes, execution);
}

}  // namespace fusewright
