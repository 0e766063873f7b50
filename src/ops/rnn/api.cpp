// Single steps, which are products with two terms, and `vanilla_rnn`.
#include "ops/gemm/problem.h"
#include "ops/rnn/layer.h"
#include "planner/cost_class.h"
#include "runtime/entry.h"

namespace fusewright {

// hidden' = epilogue(recurrent product + input term)
struct RnnStep {
  GemmProblem recurrent;
  SecondProduct input;
};

struct VanillaRnnProblem {
  RnnStep step;         // for an input of one step
  RnnArgs layer;        // or for a sequence; it has no output yet
  GemmProblem readout;  // of new_hidden
  Tensor output;
};

static void enqueue(const RnnStep& step, Execution& execution) {
  enqueue(step.recurrent, step.input, execution);
}

static void enqueue_sequence(const VanillaRnnProblem& problem, Execution& execution) {
  RnnArgs layer = problem.layer;
  const int64_t steps = layer.input.sizes[0], batch = layer.input.sizes[1], width = problem.readout.k;
  const DType dtype = layer.input.dtype;
  Execution::Scratch scratch(execution);
  layer.output = contiguous(scratch.take_bytes(steps * batch * width * element_bytes(dtype)), dtype,
                            {steps, batch, width});
  enqueue(layer, execution);

  GemmProblem readout = problem.readout;
  readout.a = rows_of(layer.output);
  set_batch(readout, layer.output, contiguous(nullptr, dtype, {}), problem.output);
  enqueue(readout, execution);
}

static void enqueue(const VanillaRnnProblem& problem, Execution& execution) {
  if (problem.output.rank == 3) return enqueue_sequence(problem, execution);
  enqueue(problem.step, execution);
  GemmProblem readout = problem.readout;
  readout.has_settled_b = !is_empty(problem.step.recurrent);
  enqueue(readout, execution);
}

static Stock stock_of(const RnnStep& step, const Device& device) {
  return stock_of(step.recurrent, step.input, device);
}

// Stock joins the input to the state, for one product a step.
static Stock stock_of(const VanillaRnnProblem& problem, const Device& device) {
  GemmProblem joined = problem.step.recurrent;
  joined.m = problem.readout.m, joined.k += problem.step.input.k, joined.a = {nullptr, joined.k, 1};
  joined.b = problem.step.input.b, joined.epilogue.bias = problem.step.input.bias;
  Stock stock = stock_of(joined, device);
  if (!is_timed(device)) return problem.output.rank == 2 ? stock : Stock{};
  if (!stock || is_empty(problem.readout)) return {};
  stock->estimate += estimate_pass(CostClass::kStockJoin,
                                   static_cast<double>(joined.m) * joined.k * element_bytes(joined.dtype)) +
                     estimate_cublas(problem.readout, device);
  if (problem.output.rank == 3) stock->estimate = stock->estimate * problem.output.sizes[0];
  return stock;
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
  checked_activation(args.nonlinearity);
  const Argument input = Argument::required("input", args.input).has_rank(2);
  check_states(input, args.input, args.hidden, args.new_hidden);
  const int64_t features = args.input.sizes[1], width = args.hidden.sizes[1];
  Argument::required("weight_ih", args.weight_ih).has_shape({width, features}).has_type_of(input);
  Argument::required("weight_hh", args.weight_hh).has_shape({width, width}).has_type_of(input);
  Argument::optional("bias_ih", args.bias_ih).has_shape({width}).has_type_of(input);
  Argument::optional("bias_hh", args.bias_hh).has_shape({width}).has_type_of(input);
  return {product(args.hidden, rows_of(args.weight_hh), args.bias_hh, args.new_hidden, args.precision,
                  args.nonlinearity),
          SecondProduct::term(features, rows_of(args.input), rows_of(args.weight_ih),
                              channel_vector(args.bias_ih))};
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

  if (args.input.rank == 3) check_layer_size(args.input.sizes[0], args.input.sizes[1], width);

  RnnWeights weights{args.i2h_weight, args.i2h_weight, args.i2h_bias};
  weights.weight_ih.sizes[1] = features, weights.weight_hh.sizes[1] = width;
  weights.weight_hh.data =
      advance(args.i2h_weight.data, args.input.dtype, features * args.i2h_weight.strides[1]);
  const auto of_one_direction = [](const Tensor& state) {
    return Tensor{state.data,
                  state.dtype,
                  3,
                  {1, state.sizes[0], state.sizes[1]},
                  {0, state.strides[0], state.strides[1]}};
  };
  return {{product(args.hidden, rows_of(weights.weight_hh), Tensor{}, args.new_hidden, args.precision,
                   Activation::kTanh),
           SecondProduct::term(features, rows_of(args.input), rows_of(weights.weight_ih),
                               channel_vector(args.i2h_bias))},
          {.precision = args.precision,
           .input = args.input,
           .hidden = of_one_direction(args.hidden),
           .forward = weights,
           .last_hidden = of_one_direction(args.new_hidden)},
          product(args.new_hidden, rows_of(args.h2o_weight), args.h2o_bias, args.output, args.precision,
                  Activation::kNone),
          args.output};
}

constexpr Entry kRnnCell{"rnn_cell", describe_cell, offsetof(RnnCellArgs, input)};
constexpr Entry kVanillaRnn{"vanilla_rnn", describe_vanilla, offsetof(VanillaRnnArgs, input)};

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
