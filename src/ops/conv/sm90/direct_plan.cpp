#include <algorithm>
#include <optional>

#include "ops/conv/plan.h"
#include "ops/conv/sm90/direct.h"
#include "planner/cost_class.h"

namespace fusewright::sm90 {
namespace {

constexpr int kLongestBoxSide = 256;
constexpr int64_t kMaxStride = int64_t{1} << 37;

// Whether every row starts on a whole vector of `width` elements.
bool has_aligned_rows(const ConvProblem& problem, const void* data, int width, const ImageStrides& strides,
                      int ConvAxis::* extent) {
  const auto is_whole = [&](int64_t size, int64_t stride) {
    return size == 1 || (stride > 0 && stride < kMaxStride && stride % width == 0);
  };
  return strides.x == 1 && is_aligned(data, 16) && is_whole(2, strides.channel) &&
         is_whole(problem.samples, strides.outer) && is_whole(problem.z.*extent, strides.z) &&
         is_whole(problem.y.*extent, strides.y);
}

bool stores_vectors(const ConvProblem& problem, const DirectPlan& plan) {
  const int width = std::min(vector_width(problem.dtype), kOctet / problem.x.stride);
  const auto is_ready = [&](const void* data) {
    return has_aligned_rows(problem, data, width, problem.output_strides, &ConvAxis::output);
  };
  return plan.first_x + plan.padding_x == 1 && problem.x.output % width == 0 &&
         is_ready(problem.epilogue.output) && is_ready(problem.shortcut.residual);
}

bool suits(const ConvProblem& problem) {
  const auto &z = problem.z, &y = problem.y, &x = problem.x;
  const bool suits_strides = x.stride == 2
                                 ? problem.is_ordinary() && x.padding % 2 == 1 && y.stride <= 2
                                 : x.stride == 1 && y.stride == 1 && (z.stride == 1 || problem.is_ordinary());
  return suits_strides && x.kernel == kDirectTaps && x.dilation == 1 && reach_of(y) < kLongestBoxSide / 2 &&
         // The last stage of a group would reach into the next.
         (problem.groups == 1 || problem.in_channels % (2 * vector_width(problem.dtype)) == 0) &&
         problem.samples <= INT32_MAX && problem.output_strides.x == 1 &&
         has_aligned_rows(problem, problem.input, vector_width(problem.dtype), problem.input_strides,
                          &ConvAxis::input);
}

int padding_of(const ConvAxis& axis) {
  return axis.is_ordinary ? axis.padding : reach_of(axis) - axis.padding;
}

// Few tiles are good, and so are long rows: each has a halo, and ends within lines of L2 or even within
// sectors.
std::optional<DirectPlan> with_best_tile(DirectPlan plan, const ConvProblem& problem) {
  const int width = vector_width(problem.dtype), stride = problem.x.stride,
            all_octets =
                ceil_div((problem.x.output - 1) * stride + 2 - plan.padding_x - plan.first_x, kOctet);
  const auto cost = [](const DirectPlan& of) {
    const double for_ends = (of.stores_vectors ? 0.5 : 4.0) / of.octets.value();
    return 1.0 * of.tiles_x.value() * of.tiles_y.value() * (1 + for_ends + of.patch_bytes * 1e-5);
  };
  std::optional<DirectPlan> best;
  for (int octets = 1; octets <= std::min(all_octets, kDirectOctets); ++octets) {
    plan.octets = octets, plan.tiles_x = ceil_div(all_octets, octets);
    plan.tiles_y = ceil_div(problem.y.output, kDirectOctets / octets);
    plan.rows = ceil_div(problem.y.output, plan.tiles_y.value());
    plan.line_bytes = ((octets * kOctet / width + 2) | 1) * 16;
    plan.patch_rows = plan.rows + (plan.taps_of_stage - 1) * problem.y.dilation;
    plan.patch_bytes = plan.patch_rows * 2 * width * plan.line_bytes;
    if (plan.line_bytes / 16 * width > kLongestBoxSide || plan.slot_bytes() > most_direct_slot_bytes(stride))
      continue;
    if (!best || cost(plan) < cost(*best)) best = plan;
  }
  return best;
}

Estimate estimate(const ConvProblem& problem, const DirectPlan& plan, const Device& device) {
  const double stages = plan.stages, pixels = kDirectOctets * kOctet / problem.x.stride,
               windows = stages * plan.taps_of_stage;
  const Work work{
      .kernel = by_arithmetic(CostClass::kDirectSplit, arithmetic_for(problem.dtype, problem.precision)),
      .blocks = plan.tiles,
      .steps = stages,
      .products = windows * pixels * 2 * vector_width(problem.dtype) * kDirectTaps * plan.columns,
      .bytes = stages * plan.slot_bytes(),
      .awkward_bytes = windows * kDirectOctets * kOctet * 32,
      .outputs = pixels * std::min(plan.columns, problem.out_channels),
      .is_ragged = !plan.stores_vectors,
      .activates = problem.epilogue.activation != Activation::kNone,
      .memory_bytes = output_bytes(problem) + problem.input_pixels() * problem.groups * problem.in_channels *
                                                  element_bytes(problem.dtype)};
  return estimate(work, device) +
         estimate_pass(CostClass::kDirectWeights, 1.0 * plan.rows_of_weights * plan.row_bytes());
}

}  // namespace

Choice<DirectPlan> plan_direct(const ConvProblem& problem, const GroupNormProblem* norm,
                               const Device& device) {
  if (!device.hopper || !suits(problem)) return {};
  const int width = vector_width(problem.dtype), stride = problem.x.stride;
  DirectPlan base{
      .padding_z = padding_of(problem.z),
      .padding_y = padding_of(problem.y),
      .padding_x = padding_of(problem.x),
      .first_x = (1 - padding_of(problem.x)) & -width,
      .parts = arithmetic_for(problem.dtype, problem.precision) == Arithmetic::kSplitFloat32 ? 2 : 1,
      .channel_stages = ceil_div(problem.in_channels, 2 * width),
      .taps_y = problem.y.kernel,
      .taps_of_stage = stride == 1 ? problem.y.kernel : 1,
      .slices = problem.z.output,
      .groups = problem.groups};
  base.stores_vectors = stores_vectors(problem, base);
  if (problem.shortcut.residual && !base.stores_vectors) return {};

  Choice<DirectPlan> choice;
  for (base.columns = 32 * stride; base.columns <= 64 * stride / base.parts; base.columns *= 2) {
    base.stage_weight_bytes = base.taps_of_stage * base.row_bytes();
    base.channel_tiles = ceil_div(problem.out_channels, base.columns);
    auto plan = with_best_tile(base, problem);
    if (!plan) break;
    const double channel_tiles = 1.0 * problem.groups * plan->channel_tiles.value(),
                 of_channel = 1.0 * problem.z.output * plan->tiles_y.value() * plan->tiles_x.value(),
                 rows = channel_tiles * problem.z.kernel * plan->channel_stages.value() * problem.y.kernel;
    if (2 * problem.samples * channel_tiles * base.columns * of_channel > INT32_MAX * 8.0 ||
        2 * channel_tiles * base.columns * of_channel > INT32_MAX ||
        rows * base.row_bytes() > problem.scratch_allowed)
      break;
    plan->tiles = problem.samples * channel_tiles * of_channel, plan->rows_of_weights = rows;
    plan->stages = rows / channel_tiles / plan->taps_of_stage;
    const Estimate of_norm = !norm ? Estimate{}
                             : plan->measures()
                                 ? estimate_pass(CostClass::kMeasuredNorm, output_bytes(problem))
                                 : estimate_norm(problem, *norm, device);
    choice.offer(*plan, estimate(problem, *plan, device) + of_norm);
    if (problem.out_channels <= base.columns) break;
  }
  return choice;
}

}  // namespace fusewright::sm90
