#include "ops/group_norm/plan.h"
#include "runtime/entry.h"

namespace fusewright {

GroupNormProblem describe_group_norm(const GroupNormArgs& args, const char* weight_name,
                                     const char* bias_name) {
  check_activation(args.pre_activation);
  check_activation(args.activation);
  const Argument input = Argument::required("input", args.input).has_rank(2, kMaxRank);
  const int64_t channels = args.input.sizes[1];
  require(args.num_groups > 0, "num_groups must be positive, but is ", args.num_groups);
  require(channels % args.num_groups == 0, "the ", channels, " channels of shape ", args.input,
          " are not divisible by num_groups = ", args.num_groups);
  Argument::optional(weight_name, args.weight).has_shape({channels}).has_float32_or_type_of(input);
  Argument::optional(bias_name, args.bias).has_shape({channels}).has_float32_or_type_of(input);
  Argument::required("output", args.output).has_shape(shape(args.input)).has_float32_or_type_of(input);
  require(args.output.data != args.input.data || args.output.dtype == args.input.dtype ||
              element_count(args.input) == 0,
          "in place, output must have the type of input");
  const bool both_contiguous = is_contiguous(args.input) && is_contiguous(args.output);
  require(both_contiguous || (is_channels_last(args.input) && is_channels_last(args.output)),
          "the norm's input and output must both be contiguous or both channels-last");

  int64_t pixels = 1;
  for (const int64_t size : shape(args.input).subspan(2)) pixels *= size;
  return {.samples = args.input.sizes[0],
          .channels = channels,
          .pixels = pixels,
          .groups = args.num_groups,
          .channels_last = !both_contiguous,
          .input_dtype = args.input.dtype,
          .output_dtype = args.output.dtype,
          .pre_activation = args.pre_activation,
          .activation = args.activation,
          .eps = args.eps,
          .input = args.input.data,
          .output = args.output.data,
          .weight = channel_vector(args.weight),
          .bias = channel_vector(args.bias)};
}

void enqueue(const GroupNormProblem& problem, Execution& execution) {
  if (problem.samples * problem.channels * problem.pixels == 0) return;
  const GroupNormPlan plan = plan_group_norm(problem, execution.device());
  const int64_t groups = problem.samples * problem.groups;
  Execution::Scratch scratch(execution);
  if (problem.channels_last) {
    execution.name_route("group_norm_channels_last");
    Moments* of_slice = scratch.take<Moments>(problem.samples * problem.channels * plan.slices);
    launch_channels_last_group_norm(problem, plan, of_slice, scratch.take<Moments>(groups), execution);
  } else {
    execution.name_route(plan.slices > 1 ? "group_norm_sliced" : "group_norm_whole");
    Moments* of_slice = scratch.take<Moments>(plan.slices > 1 ? groups * plan.slices : 0);
    launch_contiguous_group_norm(problem, plan, of_slice, execution);
  }
}

namespace {

GroupNormProblem describe(const GroupNormArgs& args) { return describe_group_norm(args, "weight", "bias"); }

constexpr Entry kGroupNorm{"group_norm", describe};

}  // namespace

Status query(const GroupNormArgs& args, const Context& context, Plan& plan) {
  return kGroupNorm.query(args, context, plan);
}

Status group_norm(const GroupNormArgs& args, const Context& context) { return kGroupNorm.run(args, context); }

}  // namespace fusewright
