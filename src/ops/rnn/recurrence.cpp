// Plans a recurrence's single launch, and chooses between that and a launch for each turn.
#include "ops/rnn/recurrence.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "ops/rnn/grid.h"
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

Choice<NarrowPlan> plan_narrow(const Recurrence& recurrence, const Device& device) {
  const int width = recurrence.width;
  if (recurrence.kind != RnnKind::kElman || recurrence.is_backward || recurrence.first_rows) return {};
  Choice<NarrowPlan> choice;
  const auto offer = [&](int units, int cluster, CostClass kernel) {
    choice.offer({units, cluster},
                 estimate({.kernel = kernel,
                           .blocks = int64_t{recurrence.batch} * recurrence.direction_count * cluster,
                           .resident = cluster > 1 ? 2 : 256 / units,
                           .cluster = cluster,
                           .steps = 1.0 * units,
                           .products = 1.0 * units * units / cluster,
                           .outputs = 1},
                          device));
  };
  if (width <= 64) {
    offer(round_up(width, 32), 1, CostClass::kNarrowTurn);
  } else if (width <= kMostNarrowUnits) {
    offer(std::max(round_up(width, 32), 128), 1, CostClass::kNarrowPooledTurn);
  }
  if (device.hopper && width > 128 && width <= 256)
    offer(round_up(width, kNarrowShare), ceil_div(width, kNarrowShare), CostClass::kNarrowClusterTurn);
  return choice;
}

// The weight as cells lay it out.
struct OnChip {
  int rows;
  int depth;
  int rows_of_cell;

  explicit OnChip(const Recurrence& recurrence) {
    const CellShape cell = shape_of(recurrence.kind);
    const int units = round_up(recurrence.width, cell.units), of_unit = room_for(cell.gates),
              rows_of_unit = recurrence.is_backward ? 1 : of_unit;
    rows = units * rows_of_unit, depth = units * (of_unit / rows_of_unit);
    rows_of_cell = rows_of_unit * cell.units;
  }
};

Choice<GridPlan> plan_grid(const Recurrence& recurrence, const Device& device) {
  if (!device.hopper || arithmetic_for(recurrence.dtype, recurrence.precision) == Arithmetic::kSplitFloat32)
    return {};
  const OnChip weight(recurrence);
  const int64_t state_bytes = int64_t{weight.depth} * element_bytes(recurrence.dtype);
  Choice<GridPlan> best;
  for (GridPlan plan{1}; plan.row_tiles <= 8 && state_bytes <= plan.spans() * kSpanBytes;
       plan.row_tiles *= 2) {
    plan.team = ceil_div(weight.rows, plan.rows());
    const int most_slices = device.multiprocessors / (plan.team.value() * recurrence.direction_count);
    if (most_slices == 0) continue;
    plan.samples = ceil_div(recurrence.batch, most_slices),
    plan.slices = ceil_div(recurrence.batch, plan.samples);
    plan.all_rows = weight.rows, plan.state_bytes = state_bytes, plan.rows_of_cell = weight.rows_of_cell;
    if (plan.samples > kMostCells || plan.cells() > kMostCells) continue;
    best.offer(plan, estimate({.kernel = CostClass::kGridTurn,
                               .blocks = plan.teams(recurrence) * plan.team.value(),
                               .steps = std::ceil(2.0 * plan.sample_tiles() / plan.row_tiles),
                               .products = 1.0 * kGridMultipliers * kHeldSpans * plan.sample_tiles(),
                               .bytes = 1.0 * plan.sample_tiles() * kTileSamples * plan.spans() * kSpanBytes,
                               .awkward_bytes = 1.0 * plan.teams(recurrence) * plan.team.value(),
                               .outputs = 1.0 * plan.cells(),
                               .is_ragged = !recurrence.is_regular(),
                               .activates = recurrence.is_backward},
                              device));
  }
  return best;
}

using Route = std::variant<NarrowPlan, PersistentPlan, GridPlan, StepwisePlan>;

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
  offer_resident(plan_grid(recurrence, device), CostClass::kGridStart);
  return choice;
}

// A stream that has only a part of the card, as in a green context, may lack room. It then goes step by step.
void enqueue([[maybe_unused]] const Recurrence& recurrence, [[maybe_unused]] const GridPlan& plan,
             [[maybe_unused]] std::span<const int64_t> batch_sizes, [[maybe_unused]] Execution& execution) {
#if FUSEWRIGHT_HOPPER
  execution.choose_on_each_run();
  Execution::Scratch scratch(execution);
  const bool has_run =
      launch_grid(recurrence, plan, scratch.take<char>(plan.exchange_bytes(recurrence)), execution);
  if (!has_run || !execution.is_live()) enqueue(recurrence, StepwisePlan{}, batch_sizes, execution);
#endif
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
  const auto [all_rows, depth, rows_of_cell] = OnChip(recurrence);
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
                            rows_of_cell,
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
        } else if (const auto* plan = std::get_if<GridPlan>(&route)) {
          execution.rename_route("rnn_grid");
          enqueue(recurrence, *plan, batch_sizes, execution);
        } else if (const auto* plan = std::get_if<NarrowPlan>(&route)) {
          execution.rename_route(plan->cluster > 1 ? "rnn_narrow_cluster" : "rnn_narrow");
          launch_narrow(recurrence, *plan, execution);
        }
      });
}

}  // namespace fusewright
