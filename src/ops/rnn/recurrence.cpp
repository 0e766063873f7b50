// Plans a recurrence: one persistent launch, or else a cell and a product for each turn.
#include "ops/rnn/recurrence.h"

#include <algorithm>

#include "ops/gemm/plan.h"

namespace fusewright {
namespace {

constexpr double kCellMicroseconds = 1.5;

// From the cycles of an H200.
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
  return (ceil_div(of_sm, fitting) * latency + of_sm * busy) / 1750;
}

GemmProblem product_of_turn(const Recurrence& recurrence, const TurnBuffers& buffers, int direction,
                            int64_t samples) {
  const int64_t stride = recurrence.padded_width(), offset = direction * stride * recurrence.batch;
  return {.dtype = recurrence.dtype,
          .precision = recurrence.precision,
          .m = samples,
          .n = recurrence.width,
          .k = recurrence.width,
          .a = {advance(buffers.state, recurrence.dtype, offset), stride, 1},
          .b = recurrence.directions[direction].weight,
          .epilogue = {.output = advance(buffers.sums, DType::kFloat32, offset), .row_stride = stride}};
}

void enqueue_turns(const Recurrence& recurrence, std::span<const int64_t> batch_sizes, Execution& execution) {
  const int64_t count = int64_t{recurrence.direction_count} * recurrence.batch * recurrence.padded_width();
  Execution::Scratch scratch(execution);
  const TurnBuffers buffers{scratch.take<float>(count), scratch.take<float>(count),
                            scratch.take_bytes(count * element_bytes(recurrence.dtype))};
  const bool turns_differ = execution.is_live() || !batch_sizes.empty();
  for (int turn = 0; turn < (turns_differ ? recurrence.steps : 1); ++turn) {
    launch_turn(recurrence, turn, buffers, execution);
    for (int direction = 0; direction < recurrence.direction_count; ++direction) {
      const int step = recurrence.directions[direction].descends ? recurrence.steps - 1 - turn : turn;
      enqueue(product_of_turn(recurrence, buffers, direction,
                              batch_sizes.empty() ? recurrence.batch : batch_sizes[step]),
              execution);
    }
  }
  launch_turn(recurrence, recurrence.steps, buffers, execution);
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
    plan.microseconds = time_of_turn(plan, recurrence, device);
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
  const double product =
      plan_gemm(product_of_turn(recurrence, {}, 0, recurrence.batch), execution.device()).microseconds;
  if (plan && plan->microseconds < kCellMicroseconds + recurrence.direction_count * product) {
    execution.rename_route(plan->cluster.value() > 1 ? "rnn_persistent_cluster" : "rnn_persistent");
    return launch_persistent(recurrence, *plan, execution);
  }
  execution.rename_route("rnn_stepwise");
  enqueue_turns(recurrence, batch_sizes, execution);
}

}  // namespace fusewright
