// A recurrence whose turns are launches of their own.
#include <utility>

#include "ops/activation/plan.h"
#include "ops/gemm/aligned_copy.h"
#include "ops/gemm/choice.h"
#include "ops/rnn/recurrence.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

constexpr int64_t kLargestCopy = 256 << 20;

TurnBuffers lay_out(const Recurrence& recurrence) {
  return {static_cast<int>(aligned_line(recurrence.rows(), recurrence.dtype)),
          static_cast<int>(aligned_line(recurrence.depth(), recurrence.dtype))};
}

GemmProblem product_of_turn(const Recurrence& recurrence, const TurnBuffers& buffers, int direction) {
  const int64_t row = int64_t{direction} * recurrence.batch;
  return {
      .dtype = recurrence.dtype,
      .precision = recurrence.precision,
      .m = recurrence.batch,
      .n = recurrence.rows(),
      .k = recurrence.depth(),
      .a = {advance(buffers.state, recurrence.dtype, row * buffers.state_stride), buffers.state_stride, 1},
      .b = recurrence.directions[direction].weight,
      .epilogue = {.output = advance(buffers.sums, DType::kFloat32, row * buffers.sums_stride),
                   .row_stride = buffers.sums_stride}};
}

int step_of_turn(const Recurrence& recurrence, const Direction& direction, int turn) {
  return direction.descends ? recurrence.steps - 1 - turn : turn;
}

void* at_step(const States& states, DType dtype, int step) {
  return advance(states.data, dtype, step * states.step_stride);
}

// The Elman cell is an epilogue, which writes the state where the next product reads it.
GemmProblem product_with_cell(const Recurrence& recurrence, const TurnBuffers& buffers, int which, int turn) {
  const Direction& direction = recurrence.directions[which];
  const States& states = direction.states;
  const int step = step_of_turn(recurrence, direction, turn);
  GemmProblem product = product_of_turn(recurrence, buffers, which);
  if (turn > 0)
    product.a = {at_step(states, recurrence.dtype, step_of_turn(recurrence, direction, turn - 1)),
                 states.sample_stride, 1};
  product.epilogue = {
      .output = at_step(states, recurrence.dtype, step),
      .addend = static_cast<const float*>(at_step(direction.projected, DType::kFloat32, step)),
      .addend_stride = direction.projected.sample_stride,
      .row_stride = states.sample_stride,
      .bias = direction.bias,
      .dtype = recurrence.dtype,
      .activation = recurrence.nonlinearity};
  return product;
}

void enqueue_last_state(const Recurrence& recurrence, const Direction& direction, Execution& execution) {
  const States &states = direction.states, &last = direction.last_states[0];
  if (!last.data) return;
  const auto matrix = [&](void* data, const States& of) {
    return Tensor{
        data, recurrence.dtype, 2, {recurrence.batch, recurrence.width}, {of.sample_stride, of.unit_stride}};
  };
  enqueue(ActivationProblem{Activation::kNone,
                            {matrix(last.data, last),
                             matrix(at_step(states, recurrence.dtype,
                                            step_of_turn(recurrence, direction, recurrence.steps - 1)),
                                    states)}},
          execution);
}

}  // namespace

Choice<StepwisePlan> plan_stepwise(const Recurrence& recurrence, const Device& device) {
  const auto has_vectors = [&](const Direction& direction) {
    const States& states = direction.states;
    return states.unit_stride == 1 && is_aligned(states.data, 16) &&
           (recurrence.width | states.step_stride | states.sample_stride) % vector_width(recurrence.dtype) ==
               0;
  };
  const int directions = recurrence.direction_count;
  const bool fuses_cells =
      recurrence.kind == RnnKind::kElman && !recurrence.is_backward && !recurrence.first_rows &&
      std::all_of(recurrence.directions, recurrence.directions + directions, has_vectors);
  const Estimate of_cells =
      estimate_pass(fuses_cells ? CostClass::kFusedCell : CostClass::kCell, 0,
                    1.0 * directions * recurrence.batch * recurrence.width * shape_of(recurrence.kind).gates);
  GemmProblem product = product_of_turn(recurrence, lay_out(recurrence), 0);
  const auto of_turns = [&] {
    return (estimate(product, device) * directions + of_cells) * recurrence.steps;
  };
  Choice<StepwisePlan> choice;
  choice.offer({false, fuses_cells}, of_turns());
  product.b = {nullptr, aligned_line(recurrence.depth(), recurrence.dtype), 1};
  const int64_t bytes = aligned_bytes(recurrence.rows(), recurrence.depth(), Major::kK, recurrence.dtype);
  if (bytes <= kLargestCopy)
    choice.offer({true, fuses_cells}, of_turns() + estimate_pass(CostClass::kCopy, 1.0 * directions * bytes));
  return choice;
}

void enqueue(Recurrence recurrence, const StepwisePlan& plan, std::span<const int64_t> batch_sizes,
             Execution& execution) {
  Execution::Scratch scratch(execution);
  AlignedCopies copies{recurrence.dtype};
  for (int i = 0; i < recurrence.direction_count && plan.copies_weights; ++i) {
    Batch none;
    copies.add(recurrence.directions[i].weight, recurrence.rows(), recurrence.depth(), Major::kK, none,
               &BatchOffsets::b, scratch);
  }
  launch_aligned_copies(copies, execution);
  TurnBuffers buffers = lay_out(recurrence);
  const int64_t rows = int64_t{recurrence.direction_count} * recurrence.batch;
  const CellShape cell = shape_of(recurrence.kind);
  buffers.sums = scratch.take<float>(rows * buffers.sums_stride);
  buffers.carried = scratch.take<float>(recurrence.cells() * cell.states * cell.units);
  buffers.state = scratch.take_bytes(rows * buffers.state_stride * element_bytes(recurrence.dtype));

  // Unless the sequence is packed, its later turns need what the second does, so a rehearsal can stop there.
  const int turns =
      execution.is_live() || !batch_sizes.empty() ? recurrence.steps : std::min(recurrence.steps, 2);
  GemmRoute routes[2];
  int64_t planned_rows[2] = {};
  for (int turn = 0; turn < turns; ++turn) {
    if (turn == 0 || !plan.fuses_cells) launch_turn(recurrence, turn, buffers, execution);
    for (int which = 0; which < recurrence.direction_count; ++which) {
      GemmProblem product = plan.fuses_cells ? product_with_cell(recurrence, buffers, which, turn)
                                             : product_of_turn(recurrence, buffers, which);
      if (!batch_sizes.empty())
        product.m = batch_sizes[step_of_turn(recurrence, recurrence.directions[which], turn)];
      if (is_empty(product)) continue;
      if (std::exchange(planned_rows[which], product.m) != product.m || turn == 1)
        routes[which] = execution.recall([&] { return choose_gemm(product, {}, execution.device())->plan; });
      enqueue(product, {}, routes[which], execution);
    }
  }
  if (!plan.fuses_cells) return launch_turn(recurrence, recurrence.steps, buffers, execution);
  for (int which = 0; which < recurrence.direction_count; ++which)
    enqueue_last_state(recurrence, recurrence.directions[which], execution);
}

}  // namespace fusewright
