// Plans a recurrence's single launch, and chooses between that and a launch for each turn.
#include "ops/rnn/recurrence.h"

#include <algorithm>
#include <variant>

#include "planner/cost_class.h"

namespace fusewright {
namespace {

Work work_of_turn(const PersistentPlan& plan, const Recurrence& recurrence, const Device& device) {
  const int warps = plan.row_tiles * plan.pieces, cluster = plan.cluster.value(),
            passes = plan.uses_tensor_cores ? 1 : plan.samples;
  return {.kernel = plan.uses_tensor_cores ? CostClass::kPersistentTurn : CostClass::kPersistentTurnPlain,
          .blocks = int64_t{plan.slices.value()} * recurrence.direction_count * cluster,
          .resident = std::max(std::min((kMostMultipliers + kMostCells / 32) / plan.warps(),
                                        device.shared_bytes_per_block / plan.shared_bytes()),
                               1),
          .cluster = cluster,
          .steps = plan.pieces + plan.spans + 7.0 * passes + 2 * (shape_of(recurrence.kind).gates - 1),
          .products = 1.0 * passes * warps * plan.spans,
          .bytes = (cluster > 1) * 1.0 * plan.samples * recurrence.depth() *
                   (element_bytes(recurrence.dtype) + 2),  // of mail
          .awkward_bytes = 1.0 * passes * warps,
          .outputs = 1.0 * plan.cells(),
          .is_ragged = !recurrence.is_regular(),
          .activates = recurrence.is_backward};
}

struct NarrowPlan {};

Choice<NarrowPlan> plan_narrow(const Recurrence& recurrence, const Device& device) {
  if (recurrence.kind != RnnKind::kElman || recurrence.is_backward || recurrence.first_rows ||
      recurrence.width > kMostNarrowUnits)
    return {};
  const int units = narrow_units(recurrence);
  const Work work{.kernel = units <= 64 ? CostClass::kNarrowTurn : CostClass::kNarrowPooledTurn,
                  .blocks = int64_t{recurrence.batch} * recurrence.direction_count,
                  .resident = 256 / units,
                  .steps = 1.0 * units,
                  .products = 1.0 * units * units,
                  .outputs = 1};
  return {{{{}, estimate(work, device)}}};
}

using Route = std::variant<NarrowPlan, PersistentPlan, StepwisePlan>;

Choice<Route> choose(const Recurrence& recurrence, const Device& device) {
  Choice<Route> choice;
  choice.offer(plan_stepwise(recurrence, device));
  const auto offer_resident = [&](const auto& turn, CostClass start) {
    const double weight_bytes =
        1.0 * recurrence.rows() * recurrence.depth() * element_bytes(recurrence.dtype);
    if (turn)
      choice.offer(turn->plan,
                   turn->estimate * recurrence.steps +
                       estimate_pass(start, weight_bytes, 1.0 * recurrence.batch * recurrence.width));
  };
  offer_resident(plan_persistent(recurrence, device), CostClass::kPersistentStart);
  offer_resident(plan_narrow(recurrence, device), CostClass::kNarrowStart);
  return choice;
}

}  // namespace

bool Recurrence::is_regular() const {
  const auto is_whole = [&](const States& states) {
    return states.data && has_whole_vectors(states, width, dtype, kind);
  };
  return !first_rows &&
         std::all_of(directions, directions + direction_count, [&](const Direction& direction) {
           return is_whole(direction.states) && (!direction.saved.data || is_whole(direction.saved)) &&
                  (!is_backward || (direction.grad_states.data && direction.previous_states.data));
         });
}

Choice<PersistentPlan> plan_persistent(const Recurrence& recurrence, const Device& device) {
  const CellShape cell = shape_of(recurrence.kind);
  const int units = round_up(recurrence.width, cell.units), of_unit = room_for(cell.gates),
            rows_of_unit = recurrence.is_backward ? 1 : of_unit;
  const int all_rows = units * rows_of_unit, depth = units * (of_unit / rows_of_unit);
  const int64_t all_tiles = ceil_div(all_rows, kTileRows),
                all_spans = ceil_div(int64_t{depth} * element_bytes(recurrence.dtype), kSpanBytes);
  const Arithmetic arithmetic = arithmetic_for(recurrence.dtype, recurrence.precision);
  Choice<PersistentPlan> best;
  const auto consider = [&](PersistentPlan plan) {
    if (plan.cells() > kMostCells || plan.shared_bytes() > device.shared_bytes_per_block) return;
    best.offer(plan, estimate(work_of_turn(plan, recurrence, device), device));
  };
  for (int cluster = 1; cluster <= (device.hopper ? kMaxCluster : 1); cluster *= 2) {
    for (int spans = fewest_spans(recurrence.kind); spans <= kMostSpans; spans *= 2) {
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
                            spans,
                            all_rows,
                            depth,
                            rows_of_unit * cell.units,
                            fetched_bytes(recurrence.kind, recurrence.is_backward)};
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
  execution.follow(
      [&] { return choose(recurrence, execution.device()); },
      [&](const Route& route) {
        if (const auto* plan = std::get_if<StepwisePlan>(&route)) {
          execution.rename_route("rnn_stepwise");
          enqueue(recurrence, *plan, batch_sizes, execution);
        } else if (const auto* plan = std::get_if<PersistentPlan>(&route)) {
          execution.rename_route(plan->cluster.value() > 1 ? "rnn_persistent_cluster" : "rnn_persistent");
          launch_persistent(recurrence, *plan, execution);
        } else {
          execution.rename_route("rnn_narrow");
          launch_narrow(recurrence, execution);
        }
      });
}

}  // namespace fusewright
