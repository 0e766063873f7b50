// Only the recurrence waits for the step before. The input's projection comes ahead of it, and the weights'
// gradients after it, each as one product over all steps.
#include "ops/rnn/layer.h"

#include "ops/activation/plan.h"
#include "ops/gemm/epilogue_backward.h"
#include "ops/rnn/recurrence.h"

namespace fusewright {
namespace {

// A sequence has (T, B) rows, or one axis of them if it is packed.
int64_t row_count(const Tensor& sequence) {
  return sequence.sizes[0] * (sequence.rank == 3 ? sequence.sizes[1] : 1);
}

// A new sequence with the steps and samples of `like`, and rows padded with zeros to whole, aligned vectors.
Tensor take_sequence(const Tensor& like, int64_t width, DType dtype, Execution::Scratch& scratch,
                     const Execution& execution) {
  const int64_t stride = round_up(width, vector_width(dtype));
  Tensor sequence = like;
  sequence.dtype = dtype, sequence.data = scratch.take_bytes(row_count(like) * stride * element_bytes(dtype));
  if (stride != width && row_count(like) > 0)
    launch_padding(sequence.data, row_count(like), stride * element_bytes(dtype), execution);
  sequence.sizes[like.rank - 1] = width;
  sequence.strides[0] = like.sizes[1] * stride, sequence.strides[like.rank - 2] = stride,
  sequence.strides[like.rank - 1] = 1;
  return sequence;
}

void enqueue_copy(const Tensor& target, const Tensor& source, Execution& execution) {
  enqueue(ActivationProblem{Activation::kNone, {target, source}}, execution);
}

Tensor copy_of(const Tensor& sequence, Execution::Scratch& scratch, Execution& execution) {
  const Tensor copy =
      take_sequence(sequence, sequence.sizes[sequence.rank - 1], sequence.dtype, scratch, execution);
  enqueue_copy(copy, sequence, execution);
  return copy;
}

// All rows as one matrix, through a copy if they are not evenly spaced.
Operand as_matrix(const Tensor& sequence, Execution::Scratch& scratch, Execution& execution) {
  if (sequence.rank == 3 && sequence.sizes[1] == 1)
    return {sequence.data, sequence.strides[0], sequence.strides[2]};
  const bool is_even = sequence.rank == 2 || sequence.sizes[0] == 1 ||
                       sequence.strides[0] == sequence.sizes[1] * sequence.strides[1];
  return rows_of(is_even ? sequence : copy_of(sequence, scratch, execution));
}

// One direction's columns of a sequence.
Tensor half_of(Tensor sequence, int direction, int64_t width) {
  if (!is_present(sequence)) return sequence;
  sequence.data =
      advance(sequence.data, sequence.dtype, direction * width * sequence.strides[sequence.rank - 1]);
  sequence.sizes[sequence.rank - 1] = width;
  return sequence;
}

States states_of(const Tensor& sequence) {
  if (!is_present(sequence)) return {};
  return {sequence.data, sequence.strides[0], sequence.strides[sequence.rank - 2],
          sequence.strides[sequence.rank - 1]};
}

// Of a sequence that cells fetch at every turn.
States fetchable(const Tensor& sequence, Execution::Scratch& scratch, Execution& execution) {
  const States states = states_of(sequence);
  const bool is_ready =
      !is_present(sequence) || has_whole_vectors(states, sequence.sizes[sequence.rank - 1], sequence.dtype);
  return is_ready ? states : states_of(copy_of(sequence, scratch, execution));
}

// One direction of a (D, B, H) tensor.
States state_of(const Tensor& state, int direction) {
  if (!is_present(state)) return {};
  return {advance(state.data, state.dtype, direction * state.strides[0]), 0, state.strides[1],
          state.strides[2]};
}

template <class Layer>
std::span<const int64_t> batch_sizes_of(const Layer& layer) {
  return {layer.batch_sizes, static_cast<std::size_t>(layer.batch_sizes ? layer.packed_steps : 0)};
}

template <class Layer>
Recurrence recurrence_of(const Layer& layer, bool is_backward) {
  Recurrence recurrence{
      .dtype = layer.input.dtype,
      .precision = layer.precision,
      .nonlinearity = layer.nonlinearity,
      .is_backward = is_backward,
      .steps = static_cast<int>(layer.batch_sizes ? layer.packed_steps : layer.input.sizes[0]),
      .batch = static_cast<int>(layer.batch_sizes ? layer.batch_sizes[0] : layer.input.sizes[1]),
      .width = static_cast<int>(layer.forward.weight_hh.sizes[0]),
      .direction_count = is_present(layer.reverse.weight_hh) ? 2 : 1};
  for (int i = 0; i < recurrence.direction_count; ++i) {
    const Operand given = rows_of((i ? layer.reverse : layer.forward).weight_hh),
                  weight = is_backward ? transposed(given) : given;
    const bool is_dense = weight.k_stride == 1 && is_aligned(weight.data, 16) &&
                          (weight.row_stride | recurrence.width) % vector_width(recurrence.dtype) == 0;
    recurrence.directions[i] = {.weight = weight,
                                .is_dense = is_dense,
                                .descends = (i == 1) != is_backward,
                                .first_state = state_of(layer.hidden, i)};
  }
  return recurrence;
}

GemmProblem product_into(const Epilogue& target, const Recurrence& recurrence, int64_t m, int64_t n,
                         int64_t k, const Operand& a, const Operand& b) {
  return {.dtype = recurrence.dtype,
          .precision = recurrence.precision,
          .m = m,
          .n = n,
          .k = k,
          .a = a,
          .b = b,
          .epilogue = target};
}

void enqueue_bias_gradients(const RnnWeights& grads, const Tensor& grad_projected, Execution& execution) {
  const Tensor& first = is_present(grads.bias_ih) ? grads.bias_ih : grads.bias_hh;
  if (!is_present(first)) return;
  EpilogueBackwardProblem sums{.dtype = first.dtype,
                               .scale = 1.0f,
                               .rows = row_count(grad_projected),
                               .columns = first.sizes[0],
                               .grad = rows_of(grad_projected)};
  sums.grad_bias[0] = {.output = first.data, .column_stride = first.strides[0], .dtype = first.dtype};
  enqueue(sums, execution);
  if (is_present(grads.bias_ih) && is_present(grads.bias_hh)) enqueue_copy(grads.bias_hh, first, execution);
}

}  // namespace

void enqueue(const RnnArgs& layer, Execution& execution) {
  Recurrence recurrence = recurrence_of(layer, false);
  const int64_t width = recurrence.width, features = layer.forward.weight_ih.sizes[1];
  Execution::Scratch scratch(execution);
  const Operand input = as_matrix(layer.input, scratch, execution);
  for (int i = 0; i < recurrence.direction_count; ++i) {
    const RnnWeights& weights = i ? layer.reverse : layer.forward;
    const Tensor projected = take_sequence(layer.input, width, DType::kFloat32, scratch, execution);
    GemmProblem projection = product_into(store_into(projected), recurrence, row_count(projected), width,
                                          features, input, rows_of(weights.weight_ih));
    projection.epilogue.bias = channel_vector(weights.bias_ih);
    enqueue(projection, execution);

    Direction& direction = recurrence.directions[i];
    direction.projected = states_of(projected), direction.bias = channel_vector(weights.bias_hh);
    direction.states = states_of(half_of(layer.output, i, width)),
    direction.last_state = state_of(layer.last_hidden, i);
  }
  enqueue(recurrence, batch_sizes_of(layer), execution);
}

void enqueue(const RnnBackwardArgs& layer, Execution& execution) {
  Recurrence recurrence = recurrence_of(layer, true);
  const int64_t width = recurrence.width, features = layer.forward.weight_ih.sizes[1],
                rows = row_count(layer.input);
  const RnnWeights* grads[] = {&layer.grad_forward, &layer.grad_reverse};
  Execution::Scratch scratch(execution);
  Tensor grad_projected[2], previous[2];
  for (int i = 0; i < recurrence.direction_count; ++i) {
    grad_projected[i] = take_sequence(layer.input, width, recurrence.dtype, scratch, execution);
    if (is_present(grads[i]->weight_hh))
      previous[i] = take_sequence(layer.input, width, recurrence.dtype, scratch, execution);
    Direction& direction = recurrence.directions[i];
    direction.states = fetchable(half_of(layer.output, i, width), scratch, execution);
    direction.grad_states = fetchable(half_of(layer.grad_output, i, width), scratch, execution);
    direction.grad_last_state = state_of(layer.grad_last_hidden, i),
    direction.grad_first_state = state_of(layer.grad_hidden, i);
    direction.grad_projected = states_of(grad_projected[i]),
    direction.previous_states = states_of(previous[i]);
  }
  enqueue(recurrence, batch_sizes_of(layer), execution);

  const bool needs_input = is_present(grads[0]->weight_ih) || is_present(grads[1]->weight_ih);
  const Operand input = needs_input ? as_matrix(layer.input, scratch, execution) : Operand{};
  for (int i = 0; i < recurrence.direction_count; ++i) {
    const auto sum_over_rows = [&](const Tensor& target, const Operand& multiplied) {
      enqueue(product_into(store_into(target), recurrence, width, target.sizes[1], rows,
                           transposed(rows_of(grad_projected[i])), transposed(multiplied)),
              execution);
    };
    if (is_present(grads[i]->weight_ih)) sum_over_rows(grads[i]->weight_ih, input);
    if (is_present(grads[i]->weight_hh)) sum_over_rows(grads[i]->weight_hh, rows_of(previous[i]));
    enqueue_bias_gradients(*grads[i], grad_projected[i], execution);
  }

  if (!is_present(layer.grad_input)) return;
  const GemmProblem to_input = product_into(
      {.output = layer.grad_input.data, .row_stride = features, .dtype = recurrence.dtype}, recurrence, rows,
      features, width, rows_of(grad_projected[0]), transposed(rows_of(layer.forward.weight_ih)));
  if (recurrence.direction_count == 1) return enqueue(to_input, execution);
  enqueue(
      to_input,
      SecondProduct::term(width, rows_of(grad_projected[1]), transposed(rows_of(layer.reverse.weight_ih))),
      execution);
}

}  // namespace fusewright
