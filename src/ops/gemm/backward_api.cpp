#include <algorithm>

#include "fusewright/gemm.h"
#include "ops/gemm/epilogue_backward.h"
#include "ops/gemm/kernels.h"
#include "planner/cost_class.h"
#include "runtime/entry.h"

namespace fusewright {

EpilogueBackwardPlan plan_epilogue_backward(const EpilogueBackwardProblem& problem, const Device& device) {
  const int width = vector_width(problem.dtype);
  const auto allows_vectors = [&](const Operand& matrix) {
    return !matrix.data ||
           (matrix.k_stride == 1 && matrix.row_stride % width == 0 && is_aligned(matrix.data, 16));
  };
  EpilogueBackwardPlan plan{};
  plan.width = problem.columns % width == 0 && allows_vectors(problem.grad) && allows_vectors(problem.kept) &&
                       allows_vectors(problem.up)
                   ? width
                   : 1;
  plan.lanes =
      static_cast<int>(std::bit_ceil<uint32_t>(clamp_to(problem.columns / plan.width, kBackwardLanes)));
  plan.column_tiles = ceil_div(problem.columns, plan.lanes * plan.width);

  // A few rounds in one block take less time than the launch that would add slices up.
  const int round = kBackwardThreads / plan.lanes * kBackwardRowsInFlight;
  const int64_t rounds = std::max<int64_t>(ceil_div(problem.rows, round), 1);
  const int64_t wanted =
      rounds <= 2 ? 1 : ceil_div(16 * device.multiprocessors, std::max<int64_t>(plan.column_tiles, 4));
  const int64_t rounds_per_slice = ceil_div(rounds, wanted);
  plan.slices = static_cast<int>(ceil_div(rounds, rounds_per_slice));
  plan.slice_rows = rounds_per_slice * round;
  return plan;
}

void enqueue(const EpilogueBackwardProblem& problem, Execution& execution) {
  if (problem.columns == 0) return;
  const EpilogueBackwardPlan plan = plan_epilogue_backward(problem, execution.device());
  execution.name_route("epilogue_backward");
  execution.expect([&] {
    return estimate_pass(CostClass::kBiasSums,
                         static_cast<double>(problem.rows) * problem.columns * element_bytes(problem.dtype));
  });
  Execution::Scratch scratch(execution);
  EpilogueBackwardProblem sliced = problem;
  float* partials[2] = {};
  for (int i = 0; i < 2; ++i) {
    if (plan.slices == 1 || !problem.grad_bias[i].output) continue;
    partials[i] = scratch.take<float>(plan.slices * problem.columns);
    sliced.grad_bias[i] = {.output = partials[i], .row_stride = problem.columns};
  }
  launch_epilogue_backward(sliced, plan, execution);
  for (int i = 0; i < 2; ++i) {
    const GemmProblem sums{
        .dtype = problem.dtype, .m = 1, .n = problem.columns, .epilogue = problem.grad_bias[i]};
    if (partials[i]) launch_split_reduction(sums, partials[i], plan.slices, execution);
  }
}

namespace {

EpilogueBackwardProblem describe(const EpilogueBackwardArgs& args) {
  const ActivationFunction activation = checked_activation(args.activation, args.negative_slope);
  const Argument grad = Argument::required("grad_output", args.grad_output).has_rank(2);
  const auto sizes = shape(args.grad_output);
  Argument::optional("pre_activation", args.pre_activation).has_shape(sizes).has_type_of(grad);
  Argument::optional("activated", args.activated).has_shape(sizes).has_type_of(grad);
  Argument::optional("grad_pre_activation", args.grad_pre_activation)
      .has_shape(sizes)
      .has_type_of(grad)
      .is_writable();
  Argument::optional("grad_bias", args.grad_bias).has_shape({sizes[1]}).has_type_of(grad).is_writable();
  Argument::optional("up", args.up).has_shape(sizes).has_type_of(grad);
  Argument::optional("grad_up", args.grad_up).has_shape(sizes).has_type_of(grad).is_writable();
  Argument::optional("grad_up_bias", args.grad_up_bias).has_shape({sizes[1]}).has_type_of(grad).is_writable();
  const bool is_gated = is_present(args.up) || is_present(args.grad_up) || is_present(args.grad_up_bias);
  require(!is_gated || (is_present(args.up) && is_present(args.pre_activation)),
          "a gated product needs both up and pre_activation");

  const bool kept_is_output = !is_present(args.pre_activation);
  const bool output_suffices = args.activation == Activation::kRelu || args.activation == Activation::kTanh ||
                               args.activation == Activation::kSigmoid ||
                               (args.activation == Activation::kLeakyRelu && args.negative_slope >= 0);
  require(args.activation == Activation::kNone || !kept_is_output ||
              (output_suffices && is_present(args.activated)),
          "this activation's derivative needs pre_activation");

  EpilogueBackwardProblem problem{.dtype = args.grad_output.dtype,
                                  .activation = activation,
                                  .kept_is_output = kept_is_output,
                                  .is_gated = is_gated,
                                  .scale = args.scale,
                                  .rows = sizes[0],
                                  .columns = sizes[1],
                                  .grad = rows_of(args.grad_output)};
  const Tensor& kept = kept_is_output ? args.activated : args.pre_activation;
  if (is_present(kept)) problem.kept = rows_of(kept);
  if (is_present(args.up)) problem.up = rows_of(args.up);
  const auto set_results = [&](int i, const Tensor& matrix, const Tensor& bias) {
    if (is_present(matrix)) problem.grad_of[i] = store_into(matrix);
    if (is_present(bias))
      problem.grad_bias[i] = {.output = bias.data, .column_stride = bias.strides[0], .dtype = bias.dtype};
  };
  set_results(0, args.grad_pre_activation, args.grad_bias);
  set_results(1, args.grad_up, args.grad_up_bias);
  return problem;
}

constexpr Entry kEpilogueBackward{"epilogue_backward", describe, offsetof(EpilogueBackwardArgs, grad_output)};

}  // namespace

Status query(const EpilogueBackwardArgs& args, const Context& context, Plan& plan) {
  return kEpilogueBackward.query(args, context, plan);
}

Status epilogue_backward(const EpilogueBackwardArgs& args, const Context& context) {
  return kEpilogueBackward.run(args, context);
}

}  // namespace fusewright
