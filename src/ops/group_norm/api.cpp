#include "ops/group_norm/plan.h"
#include "runtime/entry.h"

namespace fusewright {

GroupNormProblem describe_group_norm(const GroupNormArgs& args, const char* weight_name,
                                     const char* bias_name) {
  const Argument input = Argument::required("input", args.input).has_rank(2, kMaxRank);
  const int64_t channels = args.input.sizes[1];
  require(args.num_groups > 0, "num_groups must be positive, but is ", args.num_groups);
  require(std::max(channels, args.num_groups) <= 1 << 24,
          "there are too many channels or groups: the limit is 2^24");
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

  static_assert(sizeof(Moments) == kGroupNormSavedValues * sizeof(float));
  Argument::optional("saved", args.saved)
      .has_shape({args.input.sizes[0], args.num_groups, kGroupNormSavedValues});
  require(!is_present(args.saved) || (args.saved.dtype == DType::kFloat32 && is_contiguous(args.saved) &&
                                      is_aligned(args.saved.data, 16)),
          "saved must be float32, contiguous and aligned to 16 bytes");
  require(args.input.sizes[0] * args.num_groups <= INT32_MAX,
          "there are too many groups in the batch: the limit is 2^31");

  int64_t pixels = 1;
  for (const int64_t size : shape(args.input).subspan(2)) pixels *= size;
  return {.samples = args.input.sizes[0],
          .channels = channels,
          .pixels = pixels,
          .groups = args.num_groups,
          .channels_last = !both_contiguous,
          .input_dtype = args.input.dtype,
          .output_dtype = args.output.dtype,
          .pre_activation = checked_activation(args.pre_activation, args.pre_negative_slope),
          .activation = checked_activation(args.activation, args.negative_slope),
          .eps = args.eps,
          .input = args.input.data,
          .output = args.output.data,
          .weight = channel_vector(args.weight),
          .bias = channel_vector(args.bias),
          .saved = is_present(args.saved) ? static_cast<Moments*>(args.saved.data) : nullptr};
}

const Moments* enqueue_merge(const GroupNormProblem& problem, GroupPieces pieces, Execution::Scratch& scratch,
                             Execution& execution) {
  Moments* merged = problem.saved ? problem.saved : scratch.take<Moments>(problem.samples * problem.groups);
  launch_merge_pieces(pieces, problem.samples * problem.groups, merged, execution);
  return merged;
}

static bool is_empty(const GroupNormProblem& problem) {
  return problem.samples * problem.channels * problem.pixels == 0;
}

void enqueue(const GroupNormProblem& problem, Execution& execution, GroupPieces pieces) {
  if (is_empty(problem)) return;
  Execution::Scratch scratch(execution);
  const GroupNormPlan plan = plan_group_norm(problem, execution.device(), pieces.count > 0);
  execution.name_route(!plan.is_single                ? "group_norm_streaming"
                       : plan.grid.slices.value() > 1 ? "group_norm_cluster"
                                                      : "group_norm_block");
  if (plan.is_single) return launch_group_norm(problem, plan, {}, nullptr, execution);
  if (pieces.count == 0) {
    pieces = {scratch.take<Moments>(problem.samples * problem.groups * plan.pieces), plan.pieces};
    launch_group_norm(problem, plan, pieces, nullptr, execution);
  }
  launch_group_norm(problem, plan, {}, enqueue_merge(problem, pieces, scratch, execution), execution);
}

static void enqueue_flat(const GroupNormBackwardProblem& backward, Execution& execution) {
  const FlatGradientPlan plan = plan_flat_backward(backward, execution.device());
  execution.name_route("group_norm_backward_flat");
  Execution::Scratch scratch(execution);
  GradientSums* of_slab = scratch.take<GradientSums>(plan.slabs * backward.forward.channels);
  launch_flat_backward(backward, plan, of_slab, execution);
  if (backward.wants_parameters()) launch_parameter_fold(backward, plan.slabs, of_slab, execution);
}

static void enqueue_held(const GroupNormBackwardProblem& backward, const HeldGradientPlan& plan,
                         Execution& execution) {
  execution.name_route("group_norm_backward_held");
  Execution::Scratch scratch(execution);
  const int64_t slabs = backward.forward.samples * plan.slabs_of_sample();
  GradientSums* of_slab =
      backward.wants_parameters() ? scratch.take<GradientSums>(slabs * backward.forward.channels) : nullptr;
  launch_held_backward(backward, plan, of_slab, execution);
  if (of_slab) launch_parameter_fold(backward, slabs, of_slab, execution);
}

static void enqueue(const GroupNormBackwardProblem& given, Execution& execution) {
  if (given.forward.channels == 0) return;
  GroupNormBackwardProblem backward = given;
  GroupNormProblem& problem = backward.forward;
  if (is_empty(problem)) problem.samples = 0;  // the parameters' gradients are still zeroed
  if (problem.samples == 0 || problem.is_flat()) return enqueue_flat(backward, execution);
  if (const auto plan = plan_held_backward(backward, execution.device()))
    return enqueue_held(backward, *plan, execution);
  const NormGrid grid = plan_group_norm_backward(backward, execution.device());
  execution.name_route("group_norm_backward");
  Execution::Scratch scratch(execution);
  GradientSums* of_slice =
      scratch.take<GradientSums>(problem.samples * problem.channels * grid.slices.value());
  launch_group_norm_backward(backward, grid, of_slice,
                             scratch.take<GradientSums>(problem.samples * problem.groups), execution);
}

namespace {

template <class Problem>
struct WithStatistics {
  Problem problem;
  RoundedStatistics rounded;
};

void enqueue(WithStatistics<GroupNormProblem> call, Execution& execution) {
  auto& [problem, rounded] = call;
  if (!rounded.mean || is_empty(problem)) return enqueue(problem, execution);
  Execution::Scratch scratch(execution);
  if (!problem.saved) problem.saved = scratch.take<Moments>(problem.samples * problem.groups);
  enqueue(problem, execution);
  launch_statistics_rounding(problem, rounded, execution);
}

void enqueue(WithStatistics<GroupNormBackwardProblem> call, Execution& execution) {
  GroupNormProblem& forward = call.problem.forward;
  Execution::Scratch scratch(execution);
  if (!forward.saved && !is_empty(forward)) {
    forward.saved = scratch.take<Moments>(forward.samples * forward.groups), forward.eps = 0;
    launch_moments_restoring(forward, call.rounded, execution);
  }
  enqueue(call.problem, execution);
}

template <class Args>
RoundedStatistics describe_statistics(const Args& args) {
  if (!is_present(args.mean) && !is_present(args.inverse_deviation)) return {};
  const Argument mean = Argument::required("mean", args.mean)
                            .has_shape({args.input.sizes[0], args.num_groups})
                            .has_float32_or_type_of(Argument::required("input", args.input));
  Argument::required("inverse_deviation", args.inverse_deviation)
      .has_shape(shape(args.mean))
      .has_type_of(mean);
  require(is_contiguous(args.mean) && is_contiguous(args.inverse_deviation),
          "mean and inverse_deviation must be contiguous");
  return {args.mean.data, args.inverse_deviation.data, args.mean.dtype};
}

WithStatistics<GroupNormProblem> describe(const GroupNormArgs& args) {
  return {describe_group_norm(args, "weight", "bias"), describe_statistics(args)};
}

WithStatistics<GroupNormBackwardProblem> describe_backward(const GroupNormBackwardArgs& args) {
  const Argument input = Argument::required("input", args.input).has_rank(2, kMaxRank);
  if (!is_present(args.mean)) Argument::required("saved", args.saved);
  Argument::required("grad_output", args.grad_output)
      .has_shape(shape(args.input))
      .has_float32_or_type_of(input);
  Argument::optional("grad_input", args.grad_input).has_shape(shape(args.input)).has_type_of(input);
  const bool is_empty = element_count(args.input) == 0;
  require(
      is_empty || (same_strides(args.grad_output, args.input) && same_strides(args.grad_input, args.input)),
      "grad_output and grad_input must be laid out as input");
  Argument::optional("grad_weight", args.grad_weight)
      .has_shape({args.input.sizes[1]})
      .has_float32_or_type_of(input)
      .is_writable();
  Argument::optional("grad_bias", args.grad_bias)
      .has_shape({args.input.sizes[1]})
      .has_float32_or_type_of(input)
      .is_writable();
  const GroupNormArgs forward{.num_groups = args.num_groups,
                              .eps = args.eps,
                              .pre_activation = args.pre_activation,
                              .activation = args.activation,
                              .input = args.input,
                              .weight = args.weight,
                              .bias = args.bias,
                              .output = args.grad_output,
                              .saved = args.saved,
                              .negative_slope = args.negative_slope,
                              .pre_negative_slope = args.pre_negative_slope};
  return {{describe(forward).problem, is_present(args.grad_input) ? args.grad_input.data : nullptr,
           channel_vector(args.grad_weight), channel_vector(args.grad_bias)},
          describe_statistics(args)};
}

constexpr Entry kGroupNorm{"group_norm", describe, offsetof(GroupNormArgs, input)};
constexpr Entry kGroupNormBackward{"group_norm_backward", describe_backward,
                                   offsetof(GroupNormBackwardArgs, input)};

}  // namespace

Status query(const GroupNormArgs& args, const Context& context, Plan& plan) {
  return kGroupNorm.query(args, context, plan);
}

Status group_norm(const GroupNormArgs& args, const Context& context) { return kGroupNorm.run(args, context); }

Status query(const GroupNormBackwardArgs& args, const Context& context, Plan& plan) {
  return kGroupNormBackward.query(args, context, plan);
}

Status group_norm_backward(const GroupNormBackwardArgs& args, const Context& context) {
  return kGroupNormBackward.run(args, context);
}

}  // namespace fusewright
