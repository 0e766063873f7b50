#include "ops/conv/plan.h"

#include <algorithm>
#include <cmath>

#include "ops/group_norm/plan.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

// In narrower groups, as in a depthwise convolution, a tensor-core tile would be nearly all padding.
constexpr int64_t kMinChannelPairs = 8, kMinChannelPairsInGroups = 64;

int64_t most_steps(const ConvAxis& axis, int bundle) {
  int most = 0;
  for (int phase = 0; phase < axis.phases(); phase += bundle)
    most = std::max(most, steps_of_phases(axis, phase, bundle).count);
  return most;
}

}  // namespace

bool has_chunked_channels(const ConvProblem& problem) {
  const int width = vector_width(problem.dtype);
  const ImageStrides& strides = problem.input_strides;
  const auto steps_by_chunks = [&](int64_t size, int64_t stride) { return size == 1 || stride % width == 0; };
  return strides.channel == 1 && problem.in_channels % width == 0 && is_aligned(problem.input, 16) &&
         steps_by_chunks(problem.samples, strides.outer) && steps_by_chunks(problem.z.input, strides.z) &&
         steps_by_chunks(problem.y.input, strides.y) && steps_by_chunks(problem.x.input, strides.x);
}

const char* ConvPlan::name() const {
  if (is_per_output) return "conv_per_output";
  if (tile == sm80::kThinTile) return "conv_sm80_128x32";
  return tile == sm80::kLargeTile ? "conv_sm80_128x128" : "conv_sm80_128x64";
}

ConvPlan plan_conv(const ConvProblem& problem) {
  const ConvAxis& x = problem.x;
  const int64_t padded_in_channels = round_up(int64_t{problem.in_channels}, vector_width(problem.dtype));
  const double most_taps = problem.most_taps_of_phase(), phases = problem.phases();

  // Packed weights give every phase room for the most taps, which a stride far beyond the kernel would waste.
  const bool is_sparse = phases * most_taps > 16 * problem.taps();
  const bool is_narrow = int64_t{problem.in_channels} * problem.out_channels <
                         (problem.groups > 1 ? kMinChannelPairsInGroups : kMinChannelPairs);
  const bool overflows = phases > 1 << 20 || most_taps * padded_in_channels > 1 << 30;
  if (is_sparse || is_narrow || overflows) return {.is_per_output = true};

  ConvPlan plan{.packs_input = !has_chunked_channels(problem)};
  const bool pairs_share_inputs = x.phases() % 2 == 0 && x.kernel % 2 == 0 && x.dilation == 1;
  plan.bundle = pairs_share_inputs ? 2 : 1;
  plan.padded_in_channels = static_cast<int>(padded_in_channels);
  plan.columns = round_up(problem.out_channels, 4) * plan.bundle;
  plan.products = static_cast<int>(phases / plan.bundle);
  plan.depth = static_cast<int>(most_taps * padded_in_channels);
  const bool wastes_half_a_tile = round_up(plan.columns, 128) - plan.columns >= 64 && plan.columns < 512;
  plan.tile = plan.columns <= sm80::kThinTile.n ? sm80::kThinTile
              : wastes_half_a_tile              ? sm80::kNarrowTile
                                                : sm80::kLargeTile;
  plan.tiles_m = ceil_div(
      problem.samples * most_steps(problem.z, 1) * most_steps(problem.y, 1) * most_steps(x, plan.bundle),
      plan.tile.m);
  plan.tiles_n = ceil_div(plan.columns, plan.tile.n);
  return plan;
}

Work work_of_per_output(const ConvProblem& problem, CostClass kernel) {
  const int64_t bundles = kernel == CostClass::kConvPerOutputAcrossGroups
                              ? ceil_div(problem.groups, kPerOutputChannels)
                              : problem.groups * ceil_div<int64_t>(problem.out_channels, kPerOutputChannels);
  const double taps = problem.taps() / problem.phases();
  const double channels = kernel == CostClass::kColumnSums ? 1 : problem.in_channels,
               terms = kPerOutputThreads * taps * channels;
  const bool is_channels_last = problem.output_strides.channel == 1;
  // Neighbouring threads with other channels read other lines.
  const double lines = is_channels_last               ? std::min<int64_t>(bundles, 32)
                       : problem.input_strides.x == 1 ? 0
                                                      : 8;
  return {.kernel = kernel,
          .blocks = ceil_div(static_cast<int64_t>(problem.output_pixels()) * bundles, kPerOutputThreads),
          .resident = problem.has_depth() ? 2 : 3,
          .steps = most_terms(problem) / problem.in_channels * channels,
          .products = terms,
          .bytes = kPerOutputThreads * taps *
                   (kernel == CostClass::kColumnSums
                        ? std::min(1.0, problem.input_pixels() * problem.phases() / problem.output_pixels())
                        : 1),
          .awkward_bytes = terms * lines,
          .outputs = kPerOutputThreads,
          .is_ragged = !is_channels_last,
          .memory_bytes = output_bytes(problem)};
}

static Work work_of(const ConvProblem& problem, const ConvPlan& plan, const Device& device) {
  if (plan.is_per_output)
    return work_of_per_output(problem, problem.out_channels == 1 ? CostClass::kConvPerOutputAcrossGroups
                                                                 : CostClass::kConvPerOutput);
  const double bytes = element_bytes(problem.dtype);
  const double taps = problem.taps() / problem.phases();
  const bool is_channels_last = problem.output_strides.channel == 1;
  const Arithmetic arithmetic = arithmetic_for(problem.dtype, problem.precision);
  const double depth = taps * plan.padded_in_channels, columns = std::min(plan.columns, plan.tile.n);
  return {.kernel = by_arithmetic(CostClass::kConvTileSplit, arithmetic),
          .blocks = plan.tiles_m * plan.tiles_n * plan.products * problem.groups,
          .resident = plan.tile.resident(arithmetic, device),
          .steps = std::ceil(plan.depth * bytes / sm80::kStageDepthBytes) +
                   plan.tile.n / 32,  // and of the epilogue
          .products = plan.tile.m * plan.tile.n * depth,
          .bytes = (plan.tile.m + columns) * depth * bytes,
          .awkward_bytes =
              is_channels_last ? 0 : plan.tile.m * columns * bytes * problem.x.phases() / plan.bundle,
          .outputs = plan.tile.m * columns,
          .is_ragged = is_channels_last && problem.out_channels % 4 != 0,
          .activates = problem.epilogue.activation != Activation::kNone,
          .memory_bytes = output_bytes(problem)};
}

Estimate estimate_packing(const ConvProblem& problem, const ConvPlan& plan) {
  if (!plan.packs_input) return {};
  const double bytes =
      static_cast<double>(plan.packed_input_elements(problem)) * element_bytes(problem.dtype);
  return estimate_pass(CostClass::kInputPacking,
                       bytes * std::max(1.0, 8.0 / problem.groups / plan.padded_in_channels));
}

Estimate estimate(const ConvProblem& problem, const ConvPlan& plan, const Device& device) {
  const double weight_bytes =
      static_cast<double>(plan.packed_weight_elements(problem)) * element_bytes(problem.dtype);
  return estimate(work_of(problem, plan, device), device) + estimate_packing(problem, plan) +
         estimate_pass(CostClass::kWeightPacking, weight_bytes);
}

Estimate estimate_norm(const ConvProblem& problem, const GroupNormProblem& norm, const Device& device) {
  const double bytes = output_bytes(problem);
  return estimate_pass(
      plan_group_norm(norm, device, false).is_single ? CostClass::kNorm : CostClass::kStreamingNorm, bytes,
      bytes / element_bytes(problem.epilogue.dtype));
}

}  // namespace fusewright
