#include "fusewright/activation.h"
#include "ops/activation/plan.h"
#include "runtime/entry.h"

namespace fusewright {

static void enqueue_halves(const ActivationProblem& problem, Execution& execution) {
  const auto sizes = shape(problem.tensors[0]);
  const auto axis = std::ranges::max_element(sizes) - sizes.begin();
  const int64_t half = round_up(sizes[axis] / 2, 8);  // keeps vectors aligned
  ActivationProblem first = problem, second = problem;
  for (Tensor& tensor : first.tensors) tensor.sizes[axis] = half;
  for (Tensor& tensor : second.tensors) {
    tensor.sizes[axis] -= half;
    tensor.data = advance(tensor.data, tensor.dtype, half * tensor.strides[axis]);
  }
  enqueue(first, execution);
  enqueue(second, execution);
}

void enqueue(const ActivationProblem& problem, Execution& execution) {
  if (element_count(problem.tensors[0]) == 0) return;
  const int count = result_count(problem.is_gated, problem.is_backward) +
                    input_count(problem.is_gated, problem.is_backward) + (problem.addend_factor != 0);
  const ElementwisePlan plan = plan_elementwise(std::span(problem.tensors.data(), count));
  if (!plan.is_flat() && plan.vectors > 1 << 30) return enqueue_halves(problem, execution);
  execution.name_route(plan.width > 1 ? "activation_vector" : "activation_scalar");
  launch_activation(problem, plan, execution);
}

namespace {

ActivationProblem describe(const ActivationArgs& args) {
  const ActivationFunction activation = checked_activation(args.activation, args.negative_slope);
  const Argument input = Argument::required("input", args.input);
  Argument::optional("up", args.up).has_shape(shape(args.input)).has_type_of(input);
  Argument::required("output", args.output).has_shape(shape(args.input)).has_type_of(input).is_writable();
  return {activation, {args.output, args.input, args.up}, is_present(args.up)};
}

ActivationProblem describe_backward(const ActivationBackwardArgs& args) {
  const ActivationFunction activation = checked_activation(args.activation, args.negative_slope);
  const Argument input = Argument::required("input", args.input);
  const auto sizes = shape(args.input);
  Argument::required("grad_output", args.grad_output).has_shape(sizes).has_type_of(input);
  Argument::required("grad_input", args.grad_input).has_shape(sizes).has_type_of(input).is_writable();
  if (!is_present(args.up) && !is_present(args.grad_up))
    return {activation, {args.grad_input, args.input, args.grad_output}, false, true};
  Argument::required("up", args.up).has_shape(sizes).has_type_of(input);
  Argument::required("grad_up", args.grad_up).has_shape(sizes).has_type_of(input).is_writable();
  return {activation, {args.grad_input, args.grad_up, args.input, args.up, args.grad_output}, true, true};
}

constexpr Entry kActivate{"activate", describe, offsetof(ActivationArgs, input)};
constexpr Entry kActivateBackward{"activate_backward", describe_backward,
                                  offsetof(ActivationBackwardArgs, grad_output)};

}  // namespace

Status query(const ActivationArgs& args, const Context& context, Plan& plan) {
  return kActivate.query(args, context, plan);
}

Status activate(const ActivationArgs& args, const Context& context) { return kActivate.run(args, context); }

Status query(const ActivationBackwardArgs& args, const Context& context, Plan& plan) {
  return kActivateBackward.query(args, context, plan);
}

Status activate_backward(const ActivationBackwardArgs& args, const Context& context) {
  return kActivateBackward.run(args, context);
}

}  // namespace fusewright
