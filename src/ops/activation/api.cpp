#include "fusewright/activation.h"
#include "ops/activation/plan.h"
#include "runtime/entry.h"

namespace fusewright {

void enqueue(const ActivationProblem& problem, Execution& execution) {
  if (element_count(problem.output) == 0) return;
  const Tensor* tensors[] = {&problem.output, &problem.input};
  const ElementwisePlan plan = plan_elementwise(tensors);
  execution.name_route(plan.width > 1 ? "activation_vector" : "activation_scalar");
  launch_activation(problem, plan, execution);
}

namespace {

ActivationProblem describe(const ActivationArgs& args) {
  check_activation(args.activation);
  const Argument input = Argument::required("input", args.input);
  Argument::required("output", args.output).has_shape(shape(args.input)).has_type_of(input).is_writable();
  return {args.activation, args.input, args.output};
}

constexpr Entry kActivate{"activate", describe};

}  // namespace

Status query(const ActivationArgs& args, const Context& context, Plan& plan) {
  return kActivate.query(args, context, plan);
}

Status activate(const ActivationArgs& args, const Context& context) { return kActivate.run(args, context); }

}  // namespace fusewright
