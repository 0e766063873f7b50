// Recurrent steps are products with two terms, so this family has no kernel of its own.
#include "fusewright/rnn.h"
#include "ops/gemm/problem.h"
#include "runtime/entry.h"

namespace fusewright {

// hidden' = epilogue(recurrent product + input term)
struct RnnStep {
  GemmProblem recurrent;
  ExtraTerm input;
};

struct VanillaRnnProblem {
  RnnStep step;         // the first; it writes new_hidden
  GemmProblem readout;  // of new_hidden
  Tensor input;
  Tensor output;
};

static void enqueue(const RnnStep& step, Execution& execution) {
  enqueue(step.recurrent, step.input, execution);
}

// Projects all inputs in one product, runs the recurrent half step by step, and reads all states out in one.
static void enqueue_sequence(const VanillaRnnProblem& problem, Execution& execution) {
  const auto& [recurrent, input_term] = problem.step;
  const int64_t steps = problem.input.sizes[0], batch = recurrent.m, width = recurrent.n;
  const DType dtype = recurrent.dtype;
  require(static_cast<double>(steps * batch) * static_cast<double>(width) <= kMaxElements,
          "the hidden states of the sequence are too large: the limit is 2^46 elements");
  Execution::Scratch scratch(execution);
  float* projected = scratch.take<float>(steps * batch * width);
  const Tensor states = contiguous(scratch.take_bytes(steps * batch * width * element_bytes(dtype)), dtype,
                                   {steps, batch, width});
  const Tensor shared_by_all_steps = contiguous(nullptr, dtype, {});

  GemmProblem projection = recurrent;
  const Tensor projections = contiguous(projected, DType::kFloat32, {steps, batch, width});
  projection.k = input_term.k, projection.a = input_term.a, projection.b = input_term.b;
  projection.epilogue = store_into(projections);
  projection.epilogue.bias = input_term.bias;
  set_batch(projection, problem.input, shared_by_all_steps, projections);
  enqueue(projection, execution);

  GemmProblem step = recurrent;
  for (int64_t t = 0; t < steps; ++t) {
    const auto enqueue_into = [&](const Epilogue& target) {
      step.epilogue = target;
      step.epilogue.activation = recurrent.epilogue.activation;
      step.epilogue.addend = projected + t * batch * width, step.epilogue.addend_stride = width;
      enqueue(step, execution);
    };
    Tensor state = states;
    state.data = advance(states.data, dtype, t * batch * width);
    enqueue_into(store_into(state));
    if (t + 1 == steps) enqueue_into(recurrent.epilogue);  // the last state is also a result
    step.a = rows_of(state);
  }

  GemmProblem readout = problem.readout;
  readout.a = rows_of(states);
  set_batch(readout, states, shared_by_all_steps, problem.output);
  enqueue(readout, execution);
}

static void enqueue(const VanillaRnnProblem& problem, Execution& execution) {
  if (problem.input.rank == 3) return enqueue_sequence(problem, execution);
  enqueue(problem.step, execution);
  enqueue(problem.readout, execution);
}

namespace {

GemmProblem product(const Tensor& rows, const Operand& weight, const Tensor& bias, const Tensor& output,
                    Precision precision, Activation activation) {
  GemmProblem problem{.dtype = rows.dtype,
                      .precision = precision,
                      .m = rows.sizes[0],
                      .n = output.sizes[output.rank - 1],
                      .k = rows.sizes[1],
                      .a = rows_of(rows),
                      .b = weight,
                      .epilogue = store_into(output)};
  problem.epilogue.bias = channel_vector(bias);
  problem.epilogue.activation = activation;
  return problem;
}

void check_states(const Argument& input, const Tensor& rows, const Tensor& hidden, const Tensor& new_hidden) {
  Argument::required("hidden", hidden).has_rank(2).has_type_of(input);
  require(hidden.sizes[0] == rows.sizes[rows.rank - 2], "input of shape ", rows, " and hidden of shape ",
          hidden, " have different batch sizes");
  Argument::required("new_hidden", new_hidden).has_shape(shape(hidden)).has_type_of(input).is_writable();
  require(new_hidden.data != hidden.data || element_count(hidden) == 0, "new_hidden cannot be hidden itself");
}

RnnStep describe_cell(const RnnCellArgs& args) {
  check_precision(args.precision);
  check_activation(args.nonlinearity);
  const Argument input = Argument::required("input", args.input).has_rank(2);
  check_states(input, args.input, args.hidden, args.new_hidden);
  const int64_t features = args.input.sizes[1], width = args.hidden.sizes[1];
  Argument::required("weight_ih", args.weight_ih).has_shape({width, features}).has_type_of(input);
  Argument::required("weight_hh", args.weight_hh).has_shape({width, width}).has_type_of(input);
  Argument::optional("bias_ih", args.bias_ih).has_shape({width}).has_type_of(input);
  Argument::optional("bias_hh", args.bias_hh).has_shape({width}).has_type_of(input);
  return {product(args.hidden, rows_of(args.weight_hh), args.bias_hh, args.new_hidden, args.precision,
                  args.nonlinearity),
          {features, rows_of(args.input), rows_of(args.weight_ih), channel_vector(args.bias_ih)}};
}

VanillaRnnProblem describe_vanilla(const VanillaRnnArgs& args) {
  check_precision(args.precision);
  const Argument input = Argument::required("input", args.input).has_rank(2, 3);
  require(args.input.rank == 2 || args.input.sizes[0] > 0, "input of shape ", args.input,
          " has no time steps");
  check_states(input, args.input, args.hidden, args.new_hidden);
  const int64_t features = args.input.sizes[args.input.rank - 1], width = args.hidden.sizes[1];
  Argument::required("i2h_weight", args.i2h_weight).has_shape({width, features + width}).has_type_of(input);
  Argument::optional("i2h_bias", args.i2h_bias).has_shape({width}).has_type_of(input);
  const int64_t outputs = args.h2o_weight.sizes[0];
  Argument::required("h2o_weight", args.h2o_weight)
      .has_rank(2)
      .has_shape({outputs, width})
      .has_type_of(input);
  Argument::optional("h2o_bias", args.h2o_bias).has_shape({outputs}).has_type_of(input);
  Tensor expected = args.input;
  expected.sizes[expected.rank - 1] = outputs;
  Argument::required("output", args.output).has_shape(shape(expected)).has_type_of(input).is_writable();

  const Operand input_weight = rows_of(args.i2h_weight);
  Operand hidden_weight = input_weight;
  hidden_weight.data = advance(input_weight.data, args.input.dtype, features * input_weight.k_stride);
  return {{product(args.hidden, hidden_weight, Tensor{}, args.new_hidden, args.precision, Activation::kTanh),
           {features, rows_of(args.input), input_weight, channel_vector(args.i2h_bias)}},
          product(args.new_hidden, rows_of(args.h2o_weight), args.h2o_bias, args.output, args.precision,
                  Activation::kNone),
          args.input,
          args.output};
}

constexpr Entry kRnnCell{"rnn_cell", describe_cell};
constexpr Entry kVanillaRnn{"vanilla_rnn", describe_vanilla};

}  // namespace

Status query(const RnnCellArgs& args, const Context& context, Plan& plan) {
  return kRnnCell.query(args, context, plan);
}
Status rnn_cell(const RnnCellArgs& args, const Context& context) { return kRnnCell.run(args, context); }

Status query(const VanillaRnnArgs& args, const Context& context, Plan& plan) {
  return kVanillaRnn.query(args, context, plan);
}
Status vanilla_rnn(const VanillaRnnArgs& args, const Context& context) {
  return kVanillaRnn.run(args, context);
}

}  // namespace fusewright
