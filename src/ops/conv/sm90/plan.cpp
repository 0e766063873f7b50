#include "ops/conv/sm90/plan.h"

#include <algorithm>
#include <numeric>

#include "block/operand.h"
#include "ops/conv/plan.h"
#include "ops/conv/sm90/weight_gradient.h"
#include "ops/group_norm/plan.h"
#include "planner/cost_class.h"

namespace fusewright::sm90 {
namespace {

constexpr int kMostTermsOfSplitSum = 64;  // tensor cores truncate, so float32 adds up at least this often

constexpr int64_t kMaxPlane = int64_t{1} << 30;

// The most chunks of channels that one slot holds, for one vertical tap and all horizontal ones.
bool plan_ring(ConvPlan& plan, bool keeps_weights) {
  int64_t taps = 0, taps_of_phase = 0;
  for (int phase = 0; phase < kConvMaxStride; phase += 2) {
    const int64_t first = plan.x.taps[phase].count, second = plan.x.taps[phase + 1].count;
    taps = std::max(taps, first + second), taps_of_phase = std::max({taps_of_phase, first, second});
  }
  for (plan.stage_chunks = 8 / plan.parts; plan.stage_chunks >= 2; plan.stage_chunks /= 2) {
    if (plan.chunks % plan.stage_chunks != 0) continue;
    if (plan.parts == 2 && 4 * taps_of_phase * plan.stage_chunks > kMostTermsOfSplitSum) continue;
    const int64_t of_stage = taps * plan.stage_chunks * plan.parts * kChunkOfWeights;
    const int64_t of_weights = keeps_weights ? plan.weight_bytes : kConvSlots * of_stage;
    if (of_weights + kConvSlots * plan.stage_line_bytes() > kConvRingBytes) continue;
    if (keeps_weights && plan.stage_chunks < std::min(plan.chunks, 4))
      continue;  // short stages cost more than they save
    plan.stage_weight_bytes = static_cast<int>(of_stage),
    plan.stages_of_tap = plan.chunks / plan.stage_chunks;
    plan.keeps_weights = keeps_weights, plan.lines_offset = static_cast<int>(of_weights);
    for (int phase = 1; phase < kConvMaxStride && keeps_weights; ++phase)
      plan.first_stages[phase] = plan.first_stages[phase - 1] +
                                 plan.z.taps[0].count * plan.y.taps[phase - 1].count * plan.stages_of_tap;
    return true;
  }
  return false;
}

int channels_of_store(const ConvProblem& problem) {
  const ImageStrides& strides = problem.output_strides;
  if (strides.channel != 1) return 0;
  if ((problem.out_channels | strides.outer | strides.z | strides.y | strides.x) % 4 == 0 &&
      is_aligned(problem.epilogue.output, 4 * element_bytes(problem.epilogue.dtype)))
    return 4;
  return problem.out_channels > 16;  // fewer would leave lanes idle
}

// A stage's chunks must divide their count, and short stages are slow. So a few chunks of zeros may pay.
int padded_chunks(int chunks, int parts) {
  for (int multiple = 8 / parts; multiple > 2; multiple /= 2) {
    if (8 * (round_up(chunks, multiple) - chunks) <= chunks / parts) return round_up(chunks, multiple);
  }
  return round_up(chunks, 2);
}

bool can_stack(const ConvProblem& problem) {
  const ConvAxis& x = problem.x;
  if (problem.is_ordinary())
    return x.kernel > 2 && x.kernel <= 32 && problem.in_channels <= vector_width(problem.dtype);
  return problem.dtype == DType::kFloat32 && x.stride == kStackedPhases && x.kernel % x.stride == 0 &&
         x.dilation == 1 && problem.output_strides.x == 1 &&
         problem.out_channels < INT32_MAX / 16 / problem.groups && !problem.shortcut.exists();
}

int stack_of(const ConvProblem& problem) {
  return problem.is_ordinary() ? round_up(problem.x.kernel, vector_width(problem.dtype)) : problem.x.stride;
}

}  // namespace

ConvProblem as_multiplied(ConvProblem problem, bool is_stacked) {
  if (!is_stacked) return problem;
  const ConvAxis x = problem.x;
  if (problem.is_ordinary()) {
    problem.in_channels *= stack_of(problem);
    problem.x = {x.output, x.output, 1, 1, 0, 1, true};
  } else {
    const StepRange steps = steps_of_phases(x, 0, x.stride);
    problem.out_channels *= stack_of(problem);
    problem.x = {x.input, steps.count, x.kernel / x.stride, 1, steps.first, 1};
  }
  return problem;
}

FlatAxis flatten(const ConvAxis& given, bool keeps_dilation) {
  const int reach = reach_of(given), dilation = keeps_dilation ? given.dilation : 1;
  const ConvAxis axis =
      given.is_ordinary
          ? ConvAxis{given.output + reach, given.output, reach / dilation + 1, 1, reach, dilation}
          : given;
  const StepRange steps = steps_of_phases(axis, 0, axis.stride);
  FlatAxis flat{axis, given.is_ordinary ? given.stride : 1,
                std::max(axis.input + std::max(reach - steps.first, 0), steps.first + steps.count),
                steps.first, reach};
  for (int phase = 0; phase < axis.stride; ++phase) flat.taps[phase] = taps_of_phase(axis, phase);
  return flat;
}

TappedShifts tapped_shifts(const ConvAxis& axis) {
  TappedShifts shifts{};
  for (int tap = 0; tap < axis.kernel; ++tap)
    shifts.phases[tap * axis.dilation / axis.stride] |= 1 << tap * axis.dilation % axis.stride;
  return shifts;
}

double padded_taps(const ConvProblem& problem) {
  return problem.product_of(
      [](const ConvAxis& axis) { return (reach_of(axis) + 1.0) * axis.stride / axis.kernel; });
}

// Three taps at a stride of 2 pass, along every axis.
bool has_few_padded_taps(const ConvProblem& problem) {
  return padded_taps(problem) <= (problem.has_depth() ? 2.5 : 2);
}

std::optional<ConvPlan> plan_conv(const ConvProblem& given, const Device& device, bool by_sample,
                                  bool is_stacked) {
  if (is_stacked && (!can_stack(given) || (by_sample && !given.is_ordinary()))) return std::nullopt;
  const ConvProblem problem = as_multiplied(given, is_stacked);
  const int longest_stride = std::max({problem.z.stride, problem.y.stride, problem.x.stride});
  if (!device.hopper || longest_stride > kConvMaxStride) return std::nullopt;
  const bool is_split = arithmetic_for(problem.dtype, problem.precision) == Arithmetic::kSplitFloat32,
             folds = problem.is_ordinary() && longest_stride > 1;
  if (folds && (!has_few_padded_taps(problem) || problem.in_channels > 1 << 20)) return std::nullopt;
  ConvPlan plan{.is_stacked = is_stacked,
                .stack = is_stacked ? stack_of(given) : 1,
                .z = flatten(problem.z, !folds),
                .y = flatten(problem.y, !folds),
                .x = flatten(problem.x, !folds)};
  const ConvAxis &z = plan.z.axis, &y = plan.y.axis, &x = plan.x.axis;
  plan.is_paired = x.stride > 1, plan.skips_steps = folds && padded_taps(problem) > 1;
  if (plan.is_paired && problem.shortcut.exists()) return std::nullopt;
  if (plan.skips_steps) {
    if (is_split || std::max({plan.z.reach, plan.y.reach, plan.x.reach}) >= TappedShifts::kMost)
      return std::nullopt;
    plan.shifts_z = tapped_shifts(problem.z), plan.shifts_y = tapped_shifts(problem.y),
    plan.shifts_x = tapped_shifts(problem.x);
  }
  plan.channels_of_store = channels_of_store(problem);
  plan.parts = is_split ? 2 : 1;
  plan.chunks = padded_chunks(
      round_up(ceil_div(problem.in_channels, vector_width(problem.dtype)), 1 + plan.skips_steps) *
          plan.z.folds.value() * plan.y.folds.value() * plan.x.folds.value(),
      plan.parts);
  const int64_t pitch = plan.x.pitch.value(), slice = pitch * plan.y.pitch.value();
  if (plan.x.reach > kConvRingBytes / 16 || slice > kMaxPlane / 4 / problem.samples / plan.z.pitch.value())
    return std::nullopt;

  const int64_t area = slice * plan.z.pitch.value();
  plan.margin = plan.z.reach * slice + plan.y.reach * pitch + plan.x.reach;
  plan.plane = round_up(plan.margin + problem.samples * area + plan.z.first_step * slice +
                            plan.y.first_step * pitch + plan.x.first_step + kConvTileOutputs,
                        8);
  plan.span = static_cast<uint32_t>(by_sample ? area : problem.samples * area);
  plan.channel_tiles = ceil_div(problem.out_channels, kConvTileChannels);
  plan.bundles = ceil_div(x.stride, 2), plan.phases_y = y.stride, plan.phases_z = z.stride,
  plan.groups = problem.groups;
  plan.tiles_of_span = ceil_div(plan.span, plan.tile_pixels());
  const int64_t channel_tiles = int64_t{plan.channel_tiles.value()} * problem.groups;
  const int64_t tiles_of_channels = (by_sample ? problem.samples : 1) * plan.pieces_of_channel();
  if (plan.plane > kMaxPlane || channel_tiles > INT32_MAX / 2 / tiles_of_channels) return std::nullopt;
  plan.tiles = channel_tiles * tiles_of_channels;

  // Phases differ in their taps, so every block should get its share of each.
  int64_t blocks = std::min<int64_t>(plan.tiles, device.multiprocessors);
  const bool is_uneven =
      z.kernel % z.stride != 0 || y.kernel % y.stride != 0 || (x.stride > 2 && x.kernel % x.stride != 0);
  const int64_t period = int64_t{plan.channel_tiles.value()} * plan.bundles.value() * y.stride * z.stride;
  while (is_uneven && plan.tiles > blocks && std::gcd(blocks, period) > 1) --blocks;
  plan.blocks = blocks;

  plan.input_bytes = int64_t{problem.groups} * plan.chunks * plan.parts * plan.plane * 16;
  plan.weight_bytes =
      channel_tiles * z.kernel * y.kernel * x.kernel * plan.chunks * plan.parts * kChunkOfWeights;
  if (plan.weight_bytes / 16 > kMaxPlane) return std::nullopt;
  const int64_t input_blocks = problem.groups * ceil_div(plan.plane, kPixelsOfPackingBlock) *
                               ceil_div(plan.chunks, kChunksOfPackingBlock);
  if (input_blocks > INT32_MAX / 2) return std::nullopt;
  plan.weight_blocks = static_cast<int>(ceil_div(plan.weight_bytes / plan.parts, kPixelsOfPackingBlock * 16));
  plan.input_blocks = static_cast<int>(input_blocks);
  plan.reporting_blocks =
      plan.weight_blocks + (plan.parts == 2 || problem.is_ordinary() ? plan.input_blocks : 0);
  const bool reuses_weights =
      channel_tiles == 1 && plan.bundles.value() == 1 && z.stride == 1 && plan.tiles > 2 * blocks;
  if (!(reuses_weights && plan_ring(plan, true)) && !plan_ring(plan, false)) return std::nullopt;
  return plan;
}

WeightGradient plan_weight_gradient(const ConvProblem& adjoint, const ConvPlan& planes,
                                    const Device& device) {
  const int width = vector_width(adjoint.dtype);
  const int64_t padded = round_up(adjoint.out_channels, width);
  WeightGradient gradient = fusewright::plan_weight_gradient(adjoint, device, false);
  gradient.tile = sm80::kLargeTile;
  gradient.tiles_m = ceil_div(planes.chunks * width, sm80::kLargeTile.m);
  gradient.tiles_n = static_cast<int>(ceil_div(
      padded * (planes.z.reach + 1) * (planes.y.reach + 1) * (planes.x.reach + 1), sm80::kLargeTile.n));
  gradient.width = planes.x.pitch, gradient.height = planes.y.pitch, gradient.depth = planes.z.pitch;
  gradient.padded_channels = padded;
  cut_into_pieces(gradient, planes.span, device);
  return gradient;
}

static Work work_of(const ConvProblem& problem, const ConvPlan& plan) {
  const ConvAxis &z = plan.z.axis, &y = plan.y.axis, &x = plan.x.axis;
  const double rows_of_taps = static_cast<double>(z.kernel) * y.kernel / (z.stride * y.stride),
               taps_x = static_cast<double>(x.kernel) / x.stride;
  const double stages = rows_of_taps * plan.stages_of_tap,
               outputs = std::min(problem.out_channels, kConvTileChannels) * kConvTileOutputs;
  const bool is_channels_last = problem.output_strides.channel == 1;
  return {.kernel = by_arithmetic(CostClass::kPlanesSplit, arithmetic_for(problem.dtype, problem.precision)),
          .blocks = plan.tiles,
          .resident = 2,
          .steps = stages,
          .products = kConvTileChannels * kConvTileOutputs * rows_of_taps * taps_x * plan.chunks *
                      vector_width(problem.dtype),
          .bytes = stages * (plan.stage_line_bytes() + (plan.keeps_weights ? 0 : plan.stage_weight_bytes)),
          .awkward_bytes =
              is_channels_last ? 0 : outputs * element_bytes(problem.epilogue.dtype) * plan.bundles.value(),
          .outputs = outputs,
          .is_ragged = is_channels_last && plan.channels_of_store != 4,
          .activates = problem.epilogue.activation != Activation::kNone,
          .memory_bytes = output_bytes(problem) + plan.input_bytes};
}

Estimate estimate_packing(const ConvProblem& problem, const ConvPlan& plan) {
  const bool is_by_pixel = problem.input_strides.channel != 1 || (plan.is_stacked && problem.is_ordinary());
  const CostClass pass = is_by_pixel                     ? CostClass::kPlanePacking
                         : has_chunked_channels(problem) ? CostClass::kPlanePackingOfChunks
                                                         : CostClass::kPlanePackingOfChannels;
  return estimate_pass(pass, plan.input_bytes);
}

Estimate estimate(const ConvProblem& problem, const ConvPlan& plan, const Device& device) {
  return estimate(work_of(as_multiplied(problem, plan.is_stacked), plan), device) +
         estimate_packing(problem, plan) + estimate_pass(CostClass::kPlaneWeights, plan.weight_bytes);
}

static NormFusion choose_fusion(const ConvProblem& problem, const ConvPlan& by_sample,
                                const GroupNormProblem& norm, const Device& device) {
  // Exact float32 leaves the convolution no instructions to spare, and a norm of one pass has many.
  if (by_sample.parts == 2 && plan_group_norm(norm, device, false).is_single) return NormFusion::kApart;
  // Small samples leave their tiles half empty, and their output stays in L2 anyway.
  if (3 * by_sample.span < 2 * by_sample.tiles_of_span.value() * by_sample.tile_pixels())
    return NormFusion::kNone;
  // Up to this K, a second product takes less time than writing float32 and reading it back.
  constexpr int kLongestRepeatedDepth = 192;
  const double taps = problem.taps() / problem.product_of(&ConvAxis::stride);
  const bool is_cheap = by_sample.parts == 1 && taps * by_sample.chunks * 4 <= kLongestRepeatedDepth;
  return is_cheap && problem.epilogue.dtype == DType::kFloat32 ? NormFusion::kTwice : NormFusion::kMeasure;
}

Choice<PlanesRoute> plan_planes(const ConvProblem& problem, const GroupNormProblem* norm,
                                const Device& device, bool is_stacked) {
  const auto by_sample = norm ? plan_conv(problem, device, true, is_stacked) : std::nullopt;
  const NormFusion fusion = by_sample
                                ? choose_fusion(as_multiplied(problem, is_stacked), *by_sample, *norm, device)
                                : NormFusion::kNone;
  const bool measures = fusion == NormFusion::kMeasure || fusion == NormFusion::kTwice;
  const auto plan = measures ? by_sample : plan_conv(problem, device, false, is_stacked);
  if (!plan) return {};
  const int64_t pieces_of_sample = measures ? norm->channels * plan->pieces_of_channel() : 0;
  if (pieces_of_sample > INT32_MAX) return {};

  // Padding and the low parts of float32 can outgrow the scratch memory. Then the samples go in panels.
  const int64_t allowed = problem.scratch_allowed - plan->weight_bytes;
  const bool needs_panels =
      plan->input_bytes + problem.samples * pieces_of_sample * int64_t{sizeof(Moments)} > allowed;
  if (needs_panels && (problem.samples == 1 || allowed < plan->weight_bytes / 4)) return {};
  ConvProblem convolved = problem;
  if (fusion == NormFusion::kApart) convolved.epilogue.activation = Activation::kNone;
  Estimate total = estimate(convolved, *plan, device);
  if (norm)
    total += measures ? estimate_pass(CostClass::kMeasuredNorm, output_bytes(problem))
                      : estimate_norm(problem, *norm, device);
  return {{{{*plan, fusion, pieces_of_sample, needs_panels}, total}}};
}

}  // namespace fusewright::sm90
