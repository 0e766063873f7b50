// The layers: a product with a weight, and the gated pair of them.
#include "fusewright/gemm.h"
#include "ops/gemm/problem.h"
#include "runtime/entry.h"

namespace fusewright {

struct GatedProblem {
  GemmProblem gate;
  SecondProduct up;
};

static void enqueue(const GatedProblem& problem, Execution& execution) {
  enqueue(problem.gate, problem.up, execution);
}

static Stock stock_of(const GatedProblem& problem, const Device& device) {
  return stock_of(problem.gate, problem.up, device);
}

namespace {

// A vector as a matrix of one row.
Tensor as_matrix(Tensor tensor) {
  if (tensor.rank != 1) return tensor;
  tensor.rank = 2;
  tensor.sizes[1] = tensor.sizes[0], tensor.strides[1] = tensor.strides[0];
  tensor.sizes[0] = 1;
  return tensor;
}

// One weight of a layer with what belongs to it, under the names that messages give them.
struct Projection {
  const char* weight_name;
  const Tensor& weight;
  const char* bias_name;
  const Tensor& bias;
  const char* kept_name;
  const Tensor& kept;
};

template <class Args>
GemmProblem describe_projection(const Args& args, const Projection& projection) {
  check_precision(args.precision);
  const Tensor& weight = projection.weight;
  const Argument input = Argument::required("input", args.input).has_rank(1, kMaxRank);
  Argument::required(projection.weight_name, weight).has_rank(2).has_type_of(input);
  const int64_t n = weight.sizes[0], k = weight.sizes[1];
  require(size_from_end(args.input, 1) == k, "input of shape ", args.input, " does not fit ",
          projection.weight_name, " of shape ", weight, ": their last dimensions differ");
  Argument::optional(projection.bias_name, projection.bias).has_shape({n}).has_type_of(input);

  Tensor expected = args.input;
  expected.sizes[expected.rank - 1] = n;
  Argument::required("output", args.output).has_shape(shape(expected)).has_type_of(input).is_writable();
  Argument::optional(projection.kept_name, projection.kept).has_shape(shape(expected)).has_type_of(input);
  require(same_strides(projection.kept, args.output), projection.kept_name,
          " must have the strides of output");

  const Tensor rows = as_matrix(args.input), output = as_matrix(args.output);
  GemmProblem problem{.dtype = args.input.dtype,
                      .precision = args.precision,
                      .m = size_from_end(rows, 2),
                      .n = n,
                      .k = k,
                      .a = rows_of(rows),
                      .b = rows_of(weight),
                      .epilogue = store_into(output)};
  problem.epilogue.pre_activation = is_present(projection.kept) ? projection.kept.data : nullptr;
  problem.epilogue.bias = channel_vector(projection.bias);
  problem.epilogue.activation = checked_activation(args.activation, args.negative_slope);
  set_batch(problem, rows, weight, output);
  return problem;
}

GemmProblem describe_linear(const LinearArgs& args) {
  GemmProblem problem = describe_projection(
      args, {"weight", args.weight, "bias", args.bias, "pre_activation", args.pre_activation});
  problem.epilogue.scale = args.scale;
  return problem;
}

GatedProblem describe_gated(const GatedLinearArgs& args) {
  const GemmProblem gate = describe_projection(
      args, {"gate_weight", args.gate_weight, "gate_bias", args.gate_bias, "gate", args.gate});
  Argument::required("up_weight", args.up_weight).has_shape(shape(args.gate_weight));
  const GemmProblem up =
      describe_projection(args, {"up_weight", args.up_weight, "up_bias", args.up_bias, "up", args.up});
  return {gate,
          {.role = SecondProduct::Role::kFactor,
           .b = up.b,
           .bias = up.epilogue.bias,
           .pre_activation = up.epilogue.pre_activation}};
}

constexpr Entry kGatedLinear{"gated_linear", describe_gated, offsetof(GatedLinearArgs, input)};
constexpr Entry kLinear{"linear", describe_linear, offsetof(LinearArgs, input)};

}  // namespace

Status query(const LinearArgs& args, const Context& context, Plan& plan) {
  return kLinear.query(args, context, plan);
}
Status linear(const LinearArgs& args, const Context& context) { return kLinear.run(args, context); }

Status query(const GatedLinearArgs& args, const Context& context, Plan& plan) {
  return kGatedLinear.query(args, context, plan);
}
Status gated_linear(const GatedLinearArgs& args, const Context& context) {
  return kGatedLinear.run(args, context);
}

}  // namespace fusewright
