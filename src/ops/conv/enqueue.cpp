// From a convolution, and the norm after it, to their launches.
#include <variant>

#include "ops/conv/columns.h"
#include "ops/conv/sm90/direct.h"
#include "ops/conv/sm90/resident.h"

namespace fusewright {

Packed enqueue_packing(const ConvProblem& problem, const ConvPlan& plan, bool packs_weight,
                       Execution::Scratch& scratch, Execution& execution) {
  const int bytes = element_bytes(problem.dtype);
  void* weight = packs_weight ? scratch.take_bytes(plan.packed_weight_elements(problem) * bytes) : nullptr;
  void* packed_input =
      plan.packs_input ? scratch.take_bytes(plan.packed_input_elements(problem) * bytes) : nullptr;
  PackedInput input{problem.input, problem.input_strides};
  if (plan.packs_input) {
    const int64_t pixel = int64_t{problem.groups} * plan.padded_in_channels, line = pixel * problem.x.input,
                  slice = line * problem.y.input;
    input = {packed_input, {.outer = slice * problem.z.input, .z = slice, .y = line, .x = pixel}};
  }
  input.strides.channel = plan.padded_in_channels;
  if (weight || packed_input) launch_conv_packing(problem, plan, weight, packed_input, execution);
  return {weight, input};
}

void enqueue_halves(const ConvProblem& problem, const GroupNormProblem* norm, Execution& execution) {
  const int64_t half = Execution::first_part(problem.samples);
  for (const auto& [first, count] : {std::pair{int64_t{0}, half}, std::pair{half, problem.samples - half}}) {
    if (first > 0 && !execution.needs_second_part(problem.samples)) break;
    ConvProblem part = problem;
    part.samples = count;
    part.input = advance(problem.input, problem.dtype, first * problem.input_strides.outer);
    part.epilogue.output =
        advance(problem.epilogue.output, problem.epilogue.dtype, first * problem.output_strides.outer);
    if (problem.shortcut.residual)
      part.shortcut.residual =
          advance(problem.shortcut.residual, problem.dtype, first * problem.output_strides.outer);
    GroupNormProblem part_of_norm = norm ? *norm : GroupNormProblem{};
    part_of_norm.samples = count;
    part_of_norm.input = part_of_norm.output = part.epilogue.output;
    enqueue(part, norm ? &part_of_norm : nullptr, execution);
  }
}

namespace {

// cuDNN often declines TF32, so we do where it would gain little or show most: in a short sum, and before an
// activation that bounds the results but not their errors.
bool forgoes_tf32(const ConvProblem& problem) {
  const ActivationFunction activation = problem.epilogue.activation;
  return most_terms(problem) <= 32 || activation == Activation::kTanh || activation == Activation::kSigmoid;
}

#if FUSEWRIGHT_HOPPER
using Route = std::variant<ConvPlan, ColumnsPlan, sm90::PlanesRoute, sm90::ResidentPlan, sm90::DirectPlan>;
#else
using Route = std::variant<ConvPlan, ColumnsPlan>;
#endif

Choice<Route> choose(const ConvProblem& problem, const GroupNormProblem* norm, const Device& device) {
  const bool needs_plain_float32 =
      problem.dtype == DType::kFloat32 && !problem.is_promoted && most_terms(problem) <= kLongestUnsplitSum;
  const ConvPlan plan = needs_plain_float32 ? ConvPlan{.is_per_output = true} : plan_conv(problem);
  const Estimate of_norm = norm ? estimate_norm(problem, *norm, device) : Estimate{};
  Choice<Route> choice;
  choice.offer(plan, estimate(problem, plan, device) + of_norm);
  choice.offer(plan_columns(problem, device), of_norm);
#if FUSEWRIGHT_HOPPER
  if (!plan.is_per_output) {
    choice.offer(sm90::plan_planes(problem, norm, device, false));
    choice.offer(sm90::plan_resident(problem, norm, device));
    choice.offer(sm90::plan_direct(problem, norm, device));
    choice.offer(sm90::plan_planes(problem, norm, device, true));
  }
#endif
  return choice;
}

void enqueue(const ConvProblem& problem, const GroupNormProblem* norm, const ColumnsPlan& plan,
             Execution& execution) {
  if (plan.needs_panels) return enqueue_halves(problem, norm, execution);
  enqueue(problem, plan, execution);
  if (norm) enqueue(*norm, execution);
}

void enqueue(const ConvProblem& problem, const GroupNormProblem* norm, const ConvPlan& plan,
             Execution& execution) {
  const int64_t packed_bytes =
      plan.packs_input ? plan.packed_input_elements(problem) * element_bytes(problem.dtype) : 0;
  if (packed_bytes > problem.scratch_allowed && problem.samples > 1)
    return enqueue_halves(problem, norm, execution);

  execution.name_route(plan.name());
  if (plan.is_per_output) {
    launch_per_output_conv(problem, execution);
  } else {
    Execution::Scratch scratch(execution);
    const auto [weight, input] = enqueue_packing(problem, plan, true, scratch, execution);
    launch_tiled_conv(problem, plan, weight, input, execution);
  }
  if (norm) enqueue(*norm, execution);
}

}  // namespace

void enqueue(const ConvProblem& given, const GroupNormProblem* norm, Execution& execution) {
  if (given.samples == 0) return;
  ConvProblem problem = given;
  if (problem.precision == Precision::kTf32 && forgoes_tf32(problem))
    problem.precision = Precision::kFloat32, problem.is_promoted = true;
  execution.follow([&] { return choose(problem, norm, execution.device()); },
                   [&](const Route& route) {
                     std::visit([&](const auto& plan) { enqueue(problem, norm, plan, execution); }, route);
                   });
}

}  // namespace fusewright
