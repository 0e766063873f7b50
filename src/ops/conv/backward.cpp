// The input's gradient is the adjoint convolution, which the forward kernels run. The weight's is a long sum.
#include "ops/conv/backward.h"

#include <utility>
#include <variant>

#include "ops/conv/columns.h"
#include "ops/conv/sm90/correlation.h"
#include "ops/conv/sm90/direct.h"
#include "ops/conv/sm90/weight_gradient.h"
#include "ops/gemm/epilogue_backward.h"
#include "ops/gemm/kernels.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

ConvProblem writing_to(const Tensor& output, ConvProblem problem) {
  problem.output_strides = strides_of(output);
  problem.epilogue.output = output.data, problem.epilogue.column_stride = problem.output_strides.channel;
  return problem;
}

bool has_evenly_spaced_pixels(const ConvProblem& problem) {
  const ImageStrides& strides = problem.input_strides;
  const int64_t line = strides.x * problem.x.input, slice = line * problem.y.input;
  return (problem.y.input == 1 || strides.y == line) && (problem.z.input == 1 || strides.z == slice) &&
         (problem.samples == 1 || strides.outer == slice * problem.z.input);
}

// `launch(gradient)` fills the partial sums. `result` has the weight's five axes.
template <class Launch>
void enqueue_sum(WeightGradient gradient, const Tensor& result, Execution& execution, Launch launch) {
  const ConvProblem& adjoint = gradient.adjoint;
  const int64_t matrices = static_cast<int64_t>(adjoint.groups * adjoint.taps());
  const GemmProblem sums{
      .dtype = adjoint.dtype,
      .m = adjoint.in_channels,
      .n = adjoint.out_channels,
      .batch = {.axes = 4,
                .count = matrices,
                .sizes = {adjoint.x.kernel, adjoint.y.kernel, adjoint.z.kernel, adjoint.groups},
                .strides = {{.output = result.strides[4]},
                            {.output = result.strides[3]},
                            {.output = result.strides[2]},
                            {.output = adjoint.out_channels * result.strides[0]}}},
      .epilogue = {.output = result.data,
                   .row_stride = result.strides[1],
                   .column_stride = result.strides[0],
                   .dtype = result.dtype}};
  Execution::Scratch scratch(execution);
  gradient.partials = scratch.take<float>(matrices * gradient.pieces * sums.m * sums.n);
  if (gradient.pieces > 0) launch(gradient);
  launch_split_reduction(sums, gradient.partials, gradient.pieces, execution);
}

void enqueue_bias_gradient(ConvProblem adjoint, const Tensor& grad_bias, Execution& execution) {
  const int channels = adjoint.groups * adjoint.in_channels;
  if (adjoint.input_strides.channel == 1 && has_evenly_spaced_pixels(adjoint)) {
    EpilogueBackwardProblem sums{.dtype = adjoint.dtype,
                                 .scale = 1.0f,
                                 .rows = static_cast<int64_t>(adjoint.input_pixels()),
                                 .columns = channels,
                                 .grad = {adjoint.input, adjoint.input_strides.x, 1}};
    sums.grad_bias[0] = {
        .output = grad_bias.data, .column_stride = grad_bias.strides[0], .dtype = grad_bias.dtype};
    return enqueue(sums, execution);
  }
  // Sums as the gradient of a 1 x 1 weight would. A dense image is one row of vectors.
  ImageStrides& strides = adjoint.input_strides;
  const int slice = adjoint.y.input * adjoint.x.input, area = adjoint.z.input * slice;
  const bool in_vectors = strides.x == 1 && strides.y == adjoint.x.input && strides.z == slice &&
                          is_aligned(adjoint.input, 16) && (area | strides.channel | strides.outer) % 4 == 0;
  if (in_vectors) adjoint.z.input = adjoint.y.input = 1, adjoint.x.input = area / 4, strides.x = 4;
  for (ConvAxis* axis : {&adjoint.z, &adjoint.y, &adjoint.x})
    *axis = {axis->input, axis->input, 1, 1, 0, 1, true};
  adjoint.groups = adjoint.out_channels = 1, adjoint.in_channels = channels;
  enqueue_sum(plan_weight_gradient(adjoint, execution.device(), true),
              {.data = grad_bias.data, .dtype = grad_bias.dtype, .strides = {0, grad_bias.strides[0]}},
              execution,
              [&](const WeightGradient& gradient) { launch_bias_gradient(gradient, in_vectors, execution); });
}

// Channels-last, with evenly spaced pixels.
PackedInput enqueue_input_packing(const ConvProblem& forward, Execution::Scratch& scratch,
                                  Execution& execution) {
  const int width = vector_width(forward.dtype);
  const bool is_ready = has_chunked_channels(forward) && has_evenly_spaced_pixels(forward) &&
                        forward.input_strides.x % width == 0;
  const ConvPlan plan{.packs_input = !is_ready, .padded_in_channels = round_up(forward.in_channels, width)};
  return enqueue_packing(forward, plan, false, scratch, execution).input;
}

Estimate estimate(const ConvProblem& forward, const WeightGradient& gradient, const Device& device) {
  const double bytes = element_bytes(forward.dtype), depth = static_cast<double>(gradient.piece_pixels);
  const double input_bytes = bytes * forward.input_pixels() * forward.groups * forward.in_channels;
  const Estimate reduction = estimate_reduction(gradient);
  if (gradient.is_per_output) {
    return reduction + estimate({.kernel = CostClass::kGradientPerOutput,
                                 .blocks = gradient.blocks(),
                                 .resident = 8,
                                 .steps = depth / kPerOutputThreads,
                                 .products = depth,
                                 .bytes = depth * bytes * forward.x.stride,
                                 .awkward_bytes = (forward.input_strides.x != 1) * depth,
                                 .memory_bytes = input_bytes + output_bytes(forward)},
                                device);
  }
  const sm80::TileShape tile = gradient.tile;
  const Arithmetic arithmetic = arithmetic_for(forward.dtype, forward.precision);
  const Work work{.kernel = by_arithmetic(CostClass::kGradientSplit, arithmetic),
                  .blocks = gradient.blocks(),
                  .resident = tile.resident(arithmetic, device),
                  .steps = depth * bytes / sm80::kStageDepthBytes,
                  .products = tile.m * tile.n * depth,
                  .bytes = (tile.m + tile.n) * depth * bytes,
                  .outputs = static_cast<double>(tile.m * tile.n),
                  .memory_bytes = input_bytes + output_bytes(forward)};
  return estimate(work, device) + reduction +
         estimate_pass(CostClass::kInputPacking, !has_chunked_channels(forward) * input_bytes);
}

struct PlanesRoute {
  sm90::ConvPlan planes;
  // Without it, the weight's gradient is on the portable main loop.
  std::optional<sm90::CorrelationPlan> correlation;
  std::optional<sm90::DirectPlan> direct;  // for the input's gradient, which then needs no planes
};

#if FUSEWRIGHT_HOPPER
// Output padding can add positions that no tap reaches, and that the planes leave out.
bool holds_all(const sm90::FlatAxis& flat, const ConvAxis& axis) {
  return int64_t{flat.pitch.value()} * axis.stride - axis.padding >= axis.input;
}

std::optional<sm90::ConvPlan> planes_for(const ConvProblem& to_input, const ConvPlan& portable,
                                         const Device& device) {
  const auto planes = sm90::plan_conv(to_input, device, false);
  const int64_t allowed =
      2 * portable.packed_input_elements(to_input) * element_bytes(to_input.dtype) + (16 << 20);
  return planes && planes->parts == 1 && planes->input_bytes <= allowed ? planes : std::nullopt;
}

// Both gradients read one packed copy of the output's. If making that copy also sums the bias's gradient,
// that is taken off the problem.
void enqueue_on_planes(ConvBackwardProblem& problem, const ConvProblem& adjoint, const ConvProblem& to_input,
                       const PlanesRoute& route, Execution& execution) {
  const sm90::ConvPlan& planes = route.planes;
  execution.name_route(route.correlation ? "conv_backward_sm90_correlation" : "conv_backward_sm90");
  Execution::Scratch scratch(execution);
  sm90::PackedOperands packed{scratch.take<char>(planes.weight_bytes), scratch.take<char>(planes.input_bytes),
                              scratch.take<uint32_t>(planes.words_of_reports())};
  const bool sums_bias = is_present(problem.grad_bias) && holds_all(planes.z, adjoint.z) &&
                         holds_all(planes.y, adjoint.y) && holds_all(planes.x, adjoint.x);
  if (sums_bias) packed.sums = scratch.take<float>(problem.grad_bias.sizes[0] * planes.sums_of_channel());
  sm90::launch_plane_packing(to_input, planes, packed, execution);
  if (sums_bias) sm90::launch_channel_sums(planes, packed, std::exchange(problem.grad_bias, {}), execution);
  if (route.direct) {
    sm90::enqueue(to_input, nullptr, *route.direct, execution);
  } else if (is_present(problem.grad_input)) {
    sm90::launch_conv(to_input, planes, packed, {}, execution);
  }
  if (!is_present(problem.grad_weight)) return;
  if (auto correlation = route.correlation) {
    correlation->gradient.adjoint = adjoint;  // a plan outlives the addresses of the call that made it
    char* strips = scratch.take<char>(correlation->packed_bytes());
    sm90::launch_strip_packing(*correlation, strips, execution);
    return enqueue_sum(correlation->gradient, problem.grad_weight, execution,
                       [&](const WeightGradient& gradient) {
                         correlation->gradient = gradient;
                         sm90::launch_correlation(*correlation, planes, packed, strips, execution);
                       });
  }
  const PackedInput input = enqueue_input_packing(problem.forward, scratch, execution);
  enqueue_sum(sm90::plan_weight_gradient(adjoint, planes, execution.device()), problem.grad_weight, execution,
              [&](const WeightGradient& gradient) {
                sm90::launch_weight_gradient(gradient, planes, packed, input, execution);
              });
}
#endif

}  // namespace

ConvProblem adjoint_of(const ConvProblem& forward) {
  ConvProblem adjoint = forward;
  for (ConvAxis* axis : {&adjoint.z, &adjoint.y, &adjoint.x})
    std::swap(axis->input, axis->output), axis->is_ordinary = !axis->is_ordinary;
  std::swap(adjoint.in_channels, adjoint.out_channels);
  std::swap(adjoint.input_strides, adjoint.output_strides);
  std::swap(adjoint.weight_strides.outer, adjoint.weight_strides.channel);
  adjoint.input = forward.epilogue.output;
  adjoint.epilogue = {.output = const_cast<void*>(forward.input), .dtype = forward.dtype};
  return adjoint;
}

WeightGradient plan_weight_gradient(const ConvProblem& adjoint, const Device& device, bool is_per_output) {
  const int64_t padded = round_up(adjoint.in_channels, vector_width(adjoint.dtype)),
                taps = static_cast<int64_t>(adjoint.taps());
  const int64_t pairs = int64_t{adjoint.in_channels} * adjoint.out_channels;
  require(taps * pairs * adjoint.groups <= INT32_MAX / 8,
          "the weight is too large for its gradient: the limit is 2^28 elements");
  const sm80::TileShape tile =
      adjoint.out_channels > 2 * sm80::kThinTile.n ? sm80::kLargeTile : sm80::kThinTile;
  WeightGradient gradient{
      .adjoint = adjoint,
      .is_per_output = is_per_output,
      .tile = tile,
      .tiles_m = static_cast<int>(is_per_output ? taps : ceil_div(taps * padded, tile.m)),
      .tiles_n = static_cast<int>(is_per_output ? pairs : ceil_div(adjoint.out_channels, tile.n)),
      .width = adjoint.x.output,
      .height = adjoint.y.output,
      .depth = adjoint.z.output,
      .kernel_width = adjoint.x.kernel,
      .kernel_height = adjoint.y.kernel,
      .padded_channels = padded};

  cut_into_pieces(gradient, static_cast<int64_t>(adjoint.output_pixels()), device);
  return gradient;
}

void cut_into_pieces(WeightGradient& gradient, int64_t pixels, const Device& device) {
  const int resident = resident_blocks(device, gradient.is_per_output ? 0 : gradient.tile.shared_bytes(), 2);
  cut_into_pieces(gradient, pixels, resident * device.multiprocessors, 64);
}

Estimate estimate_reduction(const WeightGradient& gradient) {
  const ConvProblem& adjoint = gradient.adjoint;
  return estimate_pass(
      CostClass::kGradientPartials,
      4.0 * gradient.pieces * adjoint.groups * adjoint.in_channels * adjoint.out_channels * adjoint.taps());
}

// Enough to fill the card, and to keep each sum short as far as scratch memory allows.
void cut_into_pieces(WeightGradient& gradient, int64_t pixels, int blocks_at_once, int multiple) {
  constexpr int64_t kLongestPiece = 16384, kShortestPiece = 512, kMostPartials = 32 << 20;
  const ConvProblem& adjoint = gradient.adjoint;
  const int64_t weights = int64_t{adjoint.groups} * adjoint.in_channels * adjoint.out_channels *
                          static_cast<int64_t>(adjoint.taps());
  const int64_t tiles = int64_t{adjoint.groups} * gradient.tiles_m * gradient.tiles_n,
                scale = gradient.is_per_output ? 8 : 1;
  const int64_t to_fill_card = std::min(scale * blocks_at_once / tiles, pixels / (scale * kShortestPiece));
  const int64_t for_accuracy = std::min(ceil_div(pixels, scale * kLongestPiece), kMostPartials / weights);
  const int64_t wanted = std::max({to_fill_card, for_accuracy, (pixels >> 29) + 1});
  gradient.piece_pixels = std::max<int64_t>(round_up(ceil_div(pixels, wanted), multiple), multiple);
  gradient.pieces = static_cast<int>(ceil_div(pixels, gradient.piece_pixels));
}

namespace {

using Route = std::variant<ConvPlan, ColumnsPlan, PlanesRoute, sm90::DirectPlan>;

// Its estimate includes the bias's gradient, which the planes spare a pass.
Choice<Route> choose(const ConvBackwardProblem& problem, const ConvProblem& adjoint,
                     const ConvProblem& to_input, const Device& device) {
  const ConvProblem& forward = problem.forward;
  const bool wants_input = is_present(problem.grad_input), wants_weight = is_present(problem.grad_weight);
  if (forward.samples == 0) return {{{ConvPlan{.is_per_output = true}, {}}}};
  const Estimate of_bias =
      estimate_pass(CostClass::kBiasSums, is_present(problem.grad_bias) * output_bytes(forward));
  // The output's gradient is packed once for both.
  const auto of_input = [&](const auto& plan) {
    return wants_input ? estimate(to_input, plan, device) : estimate_packing(to_input, plan);
  };
  const auto of_both = [&](const auto& plan, auto plan_gradient) {
    return of_input(plan) + (wants_weight ? estimate(forward, plan_gradient(), device) : Estimate{});
  };
  const ConvPlan plan = plan_conv(adjoint);
  Choice<Route> choice;
  choice.offer(plan, of_both(plan, [&] {
                       return plan_weight_gradient(adjoint, device, plan.is_per_output);
                     }) + of_bias);
  if (plan.is_per_output) return choice;
  choice.offer(plan_columns(problem, device), of_bias);
#if FUSEWRIGHT_HOPPER
  const auto direct = wants_input ? sm90::plan_direct(to_input, nullptr, device) : Choice<sm90::DirectPlan>{};
  if (!wants_weight) choice.offer(direct, of_bias);
  const auto planes = planes_for(to_input, plan, device);
  if (!planes) return choice;
  if (!wants_weight || sm90::has_few_padded_taps(to_input))  // it has a column for every shift
    choice.offer(PlanesRoute{*planes},
                 of_both(*planes, [&] { return sm90::plan_weight_gradient(adjoint, *planes, device); }));
  if (const auto correlation =
          wants_weight ? sm90::plan_correlation(adjoint, *planes, device) : Choice<sm90::CorrelationPlan>{}) {
    choice.offer(PlanesRoute{*planes, correlation->plan}, of_input(*planes) + correlation->estimate);
    if (direct)
      choice.offer(PlanesRoute{*planes, correlation->plan, direct->plan},
                   direct->estimate + estimate_packing(to_input, *planes) + correlation->estimate);
  }
#endif
  return choice;
}

void enqueue_portable(const ConvBackwardProblem& problem, const ConvProblem& adjoint,
                      const ConvProblem& to_input, const ConvPlan& plan, Execution& execution) {
  const bool wants_input = is_present(problem.grad_input) && adjoint.samples > 0;
  const auto sum_weights = [&](auto launch) {
    enqueue_sum(plan_weight_gradient(adjoint, execution.device(), plan.is_per_output), problem.grad_weight,
                execution, launch);
  };
  if (plan.is_per_output) {
    execution.name_route("conv_backward_per_output");
    if (wants_input) launch_per_output_conv(to_input, execution);
    if (!is_present(problem.grad_weight)) return;
    return sum_weights(
        [&](const WeightGradient& gradient) { launch_per_output_weight_gradient(gradient, execution); });
  }
  execution.name_route("conv_backward_sm80");
  Execution::Scratch scratch(execution);
  const Packed packed = enqueue_packing(to_input, plan, wants_input, scratch, execution);
  if (wants_input) launch_tiled_conv(to_input, plan, packed.weight, packed.input, execution);
  if (!is_present(problem.grad_weight)) return;
  const PackedInput input = enqueue_input_packing(problem.forward, scratch, execution);
  sum_weights([&](const WeightGradient& gradient) {
    launch_tiled_weight_gradient(gradient, packed.input, input, execution);
  });
}

}  // namespace

void enqueue(ConvBackwardProblem problem, Execution& execution) {
  const ConvProblem adjoint = adjoint_of(problem.forward);
  const auto enqueue_bias = [&] {
    execution.name_route("conv_backward_bias");
    if (is_present(problem.grad_bias)) enqueue_bias_gradient(adjoint, problem.grad_bias, execution);
  };
  if (!(is_present(problem.grad_input) && adjoint.samples > 0) && !is_present(problem.grad_weight))
    return enqueue_bias();
  const ConvProblem to_input = writing_to(problem.grad_input, adjoint);
  if (problem.forward.is_ordinary()) {  // the weight's gradient is the same for a convolution and its adjoint
    if (is_present(problem.grad_weight))
      enqueue({.forward = adjoint, .grad_weight = problem.grad_weight}, execution);
    if (is_present(problem.grad_input)) enqueue(to_input, execution);
    return enqueue_bias();
  }
  execution.follow([&] { return choose(problem, adjoint, to_input, execution.device()); },
                   [&](const Route& route) {
                     if (const auto* plan = std::get_if<ConvPlan>(&route))
                       enqueue_portable(problem, adjoint, to_input, *plan, execution);
                     if (const auto* plan = std::get_if<ColumnsPlan>(&route))
                       enqueue(problem, *plan, execution);
#if FUSEWRIGHT_HOPPER
                     if (const auto* plan = std::get_if<PlanesRoute>(&route))
                       enqueue_on_planes(problem, adjoint, to_input, *plan, execution);
                     if (const auto* plan = std::get_if<sm90::DirectPlan>(&route))
                       sm90::enqueue(to_input, nullptr, *plan, execution);
#endif
                     enqueue_bias();
                   });
}

}  // namespace fusewright
