// A recurrence whose turns are launches of their own.
#include "ops/activation/plan.h"
#include "ops/gemm/aligned_copy.h"
#include "ops/rnn/recurrence.h"

namespace fusewright {
namespace {

// From an H200.
constexpr double kCellMicroseconds = 1.5, kCopyMicroseconds = 2.5, kCopyBytesPerMicrosecond = 1.5e6;
constexpr int64_t kLargestCopy = 256 << 20;

TurnBuffers lay_out(const Recurrence& recurrence) {
  return {static_cast<int>(aligned_line(recurrence.width, recurrence.dtype))};
}

GemmProblem product_of_turn(const Recurrence& recurrence, const TurnBuffers& buffers, int direction) {
  const int64_t offset = int64_t{direction} * buffers.stride * recurrence.batch;
  return {
      .dtype = recurrence.dtype,
      .precision = recurrence.precision,
      .m = recurrence.batch,
      .n = recurrence.width,
      .k = recurrence.width,
      .a = {advance(buffers.state, recurrence.dtype, offset), buffers.stride, 1},
      .b = recurrence.directions[direction].weight,
      .epilogue = {.output = advance(buffers.sums, DType::kFloat32, offset), .row_stride = buffers.stride}};
}

int step_of_turn(const Recurrence& recurrence, const Direction& direction, int turn) {
  return direction.descends ? recurrence.steps - 1 - turn : turn;
}

void* at_step(const States& states, DType dtype, int step) {
  return advance(states.data, dtype, step * states.step_stride);
}

// The Elman cell is an epilogue, which writes the state where the next product reads it.
void enqueue_fused_turn(const Recurrence& recurrence, const TurnBuffers& buffers, int which, int turn,
                        Execution& execution) {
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
  enqueue(product, execution);
  if (turn + 1 < recurrence.steps || !direction.last_state.data) return;
  const auto matrix = [&](void* data, const States& of) {
    return Tensor{
        data, recurrence.dtype, 2, {recurrence.batch, recurrence.width}, {of.sample_stride, of.unit_stride}};
  };
  enqueue(ActivationProblem{Activation::kNone,
                            {matrix(direction.last_state.data, direction.last_state),
                             matrix(product.epilogue.output, states)}},
          execution);
}

}  // namespace

StepwisePlan plan_stepwise(const Recurrence& recurrence, const Device& device) {
  const auto has_vectors = [&](const Direction& direction) {
    const States& states = direction.states;
    return states.unit_stride == 1 && is_aligned(states.data, 16) &&
           (recurrence.width | states.step_stride | states.sample_stride) % vector_width(recurrence.dtype) ==
               0;
  };
  StepwisePlan plan{.fuses_cells =
                        !recurrence.is_backward && !recurrence.first_rows &&
                        std::all_of(recurrence.directions, recurrence.directions + recurrence.direction_count,
                                    has_vectors)};
  GemmProblem product = product_of_turn(recurrence, lay_out(recurrence), 0);
  const double given = microseconds(product, device);
  product.b = {nullptr, aligned_line(recurrence.width, recurrence.dtype), 1};
  const int64_t bytes = aligned_bytes(recurrence.width, recurrence.width, Major::kK, recurrence.dtype);
  const double copied = microseconds(product, device) +
                        (kCopyMicroseconds + bytes / kCopyBytesPerMicrosecond) / recurrence.steps;
  plan.copies_weights = bytes <= kLargestCopy && copied < given;
  plan.microseconds = recurrence.direction_count * (plan.copies_weights ? copied : given) +
                      (plan.fuses_cells ? 0 : kCellMicroseconds);
  return plan;
}

void enqueue(Recurrence recurrence, const StepwisePlan& plan, std::span<const int64_t> batch_sizes,
             Execution& execution) {
  Execution::Scratch scratch(execution);
  AlignedCopies copies{recurrence.dtype};
  for (int i = 0; i < recurrence.direction_count && plan.copies_weights; ++i) {
    Batch none;
    copies.add(recurrence.directions[i].weight, recurrence.width, recurrence.width, Major::kK, none,
               &BatchOffsets::b, scratch);
  }
  launch_aligned_copies(copies, execution);
  TurnBuffers buffers = lay_out(recurrence);
  const int64_t count = int64_t{recurrence.direction_count} * recurrence.batch * buffers.stride;
  buffers.sums = scratch.take<float>(count), buffers.carried = scratch.take<float>(count);
  buffers.state = scratch.take_bytes(count * element_bytes(recurrence.dtype));

  // Unless the sequence is packed, its later turns need what the second does, so a rehearsal can stop there.
  const int turns =
      execution.is_live() || !batch_sizes.empty() ? recurrence.steps : std::min(recurrence.steps, 2);
  for (int turn = 0; turn < turns; ++turn) {
    if (turn == 0 || !plan.fuses_cells) launch_turn(recurrence, turn, buffers, execution);
    for (int which = 0; which < recurrence.direction_count; ++which) {
      if (plan.fuses_cells) {
        enqueue_fused_turn(recurrence, buffers, which, turn, execution);
        continue;
      }
      GemmProblem product = product_of_turn(recurrence, buffers, which);
      if (!batch_sizes.empty())
        product.m = batch_sizes[step_of_turn(recurrence, recurrence.directions[which], turn)];
      enqueue(product, execution);
    }
  }
  if (!plan.fuses_cells) launch_turn(recurrence, recurrence.steps, buffers, execution);
}

}  // namespace fusewright
