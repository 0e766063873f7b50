// Only the recurrence waits for the step before. The input's projection comes ahead of it, and the weights'
// gradients after it, each as one product over all steps.
#include "ops/rnn/layer.h"

#include "ops/activation/plan.h"
#include "ops/gemm/epilogue_backward.h"
#include "ops/rnn/recurrence.h"
#include "planner/cost_class.h"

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
States fetchable(const Tensor& sequence, RnnKind kind, Execution::Scratch& scratch, Execution& execution) {
  const States states = states_of(sequence);
  const bool is_ready = !is_present(sequence) ||
                        has_whole_vectors(states, sequence.sizes[sequence.rank - 1], sequence.dtype, kind);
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
      .kind = layer.kind,
      .nonlinearity = layer.nonlinearity,
      .is_backward = is_backward,
      .steps = static_cast<int>(layer.batch_sizes ? layer.packed_steps : layer.input.sizes[0]),
      .batch = static_cast<int>(layer.batch_sizes ? layer.batch_sizes[0] : layer.input.sizes[1]),
      .width = static_cast<int>(layer.forward.weight_hh.sizes[1]),
      .direction_count = is_present(layer.reverse.weight_hh) ? 2 : 1};
  for (int i = 0; i < recurrence.direction_count; ++i) {
    const Operand given = rows_of((i ? layer.reverse : layer.forward).weight_hh),
                  weight = is_backward ? transposed(given) : given;
    const bool is_dense = weight.k_stride == 1 && is_aligned(weight.data, 16) &&
                          (weight.row_stride | recurrence.width) % vector_width(recurrence.dtype) == 0;
    recurrence.directions[i] = {
        .weight = weight,
        .is_dense = is_dense,
        .descends = (i == 1) != is_backward,
        .saved = states_of(half_of(layer.saved, i, int64_t{kRnnSavedValues} * recurrence.width)),
        .first_states = {state_of(layer.hidden, i)}};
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

void enqueue_bias_gradient(const Tensor& target, const Tensor& grad_sums, Execution& execution) {
  if (!is_present(target)) return;
  EpilogueBackwardProblem sums{.dtype = target.dtype,
                               .scale = 1.0f,
                               .rows = row_count(grad_sums),
                               .columns = target.sizes[0],
                               .grad = rows_of(grad_sums)};
  sums.grad_bias[0] = {.output = target.data, .column_stride = target.strides[0], .dtype = target.dtype};
  enqueue(sums, execution);
}

double count_weights(const RnnArgs& layer) {
  const Tensor& weight = layer.forward.weight_ih;
  return 1.0 * weight.sizes[0] * (weight.sizes[1] + layer.output.sizes[2]);
}

// Every eight samples read the weights again. From this many terms on, products on tensor cores are faster.
bool is_single_step(const RnnArgs& layer) {
  constexpr double kMostTerms = 1 << 25;
  const int64_t batch = layer.input.sizes[1];
  return layer.kind != RnnKind::kElman && !layer.batch_sizes && !is_present(layer.reverse.weight_hh) &&
         layer.input.sizes[0] == 1 && element_count(layer.output) > 0 &&
         (batch <= kSingleStepSamples || batch * count_weights(layer) <= kMostTerms);
}

void enqueue_single_step(const RnnArgs& layer, Execution& execution) {
  const double weights = count_weights(layer);
  execution.name_route("rnn_single_step");
  execution.expect([&] {
    return estimate_pass(CostClass::kSingleStep, weights * element_bytes(layer.input.dtype),
                         weights * layer.input.sizes[1]);
  });
  launch_single_step(layer, execution);
}

}  // namespace

void enqueue(const RnnArgs& layer, Execution& execution) {
  if (is_single_step(layer)) return enqueue_single_step(layer, execution);
  Recurrence recurrence = recurrence_of(layer, false);
  const int64_t width = recurrence.width, all_gates = recurrence.rows(),
                features = layer.forward.weight_ih.sizes[1];
  Execution::Scratch scratch(execution);
  const Operand input = as_matrix(layer.input, scratch, execution);
  for (int i = 0; i < recurrence.direction_count; ++i) {
    const RnnWeights& weights = i ? layer.reverse : layer.forward;
    const Tensor projected = take_sequence(layer.input, all_gates, DType::kFloat32, scratch, execution);
    GemmProblem projection = product_into(store_into(projected), recurrence, row_count(projected), all_gates,
                                          features, input, rows_of(weights.weight_ih));
    projection.epilogue.bias = channel_vector(weights.bias_ih);
    enqueue(projection, execution);

    Direction& direction = recurrence.directions[i];
    direction.projected = states_of(projected), direction.bias = channel_vector(weights.bias_hh);
    direction.states = states_of(half_of(layer.output, i, width));
    direction.first_states[1] = state_of(layer.cell_state, i);
    direction.last_states[0] = state_of(layer.last_hidden, i);
    direction.last_states[1] = state_of(layer.last_cell_state, i);
  }
  enqueue(recurrence, batch_sizes_of(layer), execution);
}

void enqueue(const RnnBackwardArgs& layer, Execution& execution) {
  Recurrence recurrence = recurrence_of(layer, true);
  const bool is_gru = layer.kind == RnnKind::kGru;
  const int64_t width = recurrence.width, all_gates = recurrence.depth(),
                features = layer.forward.weight_ih.sizes[1], rows = row_count(layer.input);
  const RnnWeights* grads[] = {&layer.grad_forward, &layer.grad_reverse};
  Execution::Scratch scratch(execution);
  Tensor grad_projected[2], grad_recurred[2], previous[2];
  for (int i = 0; i < recurrence.direction_count; ++i) {
    grad_projected[i] = take_sequence(layer.input, all_gates, recurrence.dtype, scratch, execution);
    grad_recurred[i] = is_gru ? take_sequence(layer.input, all_gates, recurrence.dtype, scratch, execution)
                              : grad_projected[i];
    if (is_present(grads[i]->weight_hh))
      previous[i] = take_sequence(layer.input, width, recurrence.dtype, scratch, execution);
    Direction& direction = recurrence.directions[i];
    direction.states = fetchable(half_of(layer.output, i, width), layer.kind, scratch, execution);
    direction.grad_states = fetchable(half_of(layer.grad_output, i, width), layer.kind, scratch, execution);
    direction.grad_last_states[0] = state_of(layer.grad_last_hidden, i);
    direction.grad_last_states[1] = state_of(layer.grad_last_cell_state, i);
    direction.grad_first_states[0] = state_of(layer.grad_hidden, i);
    direction.grad_first_states[1] = state_of(layer.grad_cell_state, i);
    direction.grad_projected = states_of(grad_projected[i]);
    direction.grad_recurred = states_of(grad_recurred[i]);
    direction.previous_states = states_of(previous[i]);
  }
  enqueue(recurrence, batch_sizes_of(layer), execution);

  const bool needs_input = is_present(grads[0]->weight_ih) || is_present(grads[1]->weight_ih);
  const Operand input = needs_input ? as_matrix(layer.input, scratch, execution) : Operand{};
  for (int i = 0; i < recurrence.direction_count; ++i) {
    const auto sum_over_rows = [&](const Tensor& target, const Tensor& grad_sums, const Operand& multiplied) {
      enqueue(product_into(store_into(target), recurrence, all_gates, target.sizes[1], rows,
                           transposed(rows_of(grad_sums)), transposed(multiplied)),
              execution);
    };
    const RnnWeights& own = *grads[i];
    if (is_present(own.weight_ih)) sum_over_rows(own.weight_ih, grad_projected[i], input);
    if (is_present(own.weight_hh)) sum_over_rows(own.weight_hh, grad_recurred[i], rows_of(previous[i]));
    enqueue_bias_gradient(own.bias_ih, grad_projected[i], execution);
    if (!is_gru && is_present(own.bias_ih) && is_present(own.bias_hh)) {
      enqueue_copy(own.bias_hh, own.bias_ih, execution);
    } else {
      enqueue_bias_gradient(own.bias_hh, grad_recurred[i], execution);
    }
  }

  if (!is_present(layer.grad_input)) return;
  const GemmProblem to_input = product_into(
      {.output = layer.grad_input.data, .row_stride = features, .dtype = recurrence.dtype}, recurrence, rows,
      features, all_gates, rows_of(grad_projected[0]), transposed(rows_of(layer.forward.weight_ih)));
  if (recurrence.direction_count == 1) return enqueue(to_input, execution);
  enqueue(to_input,
          SecondProduct::term(all_gates, rows_of(grad_projected[1]),
                              transposed(rows_of(layer.reverse.weight_ih))),
          execution);
}

}  // namespace fusewright
