#include "ops/conv/columns.h"

#include "ops/activation/plan.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

constexpr int64_t kMostElements = 1 << 30;

int64_t area_of(const ConvProblem& problem) { return int64_t{problem.y.input} * problem.x.input; }
int64_t pixel_count(const ConvProblem& problem) { return problem.samples * area_of(problem); }
int64_t column_count(const ConvProblem& problem) {
  return int64_t{problem.out_channels} * problem.y.kernel * problem.x.kernel;
}

Estimate estimate_packing(const ConvProblem& problem) {
  return estimate_pass(CostClass::kPixelPacking, static_cast<double>(pixel_count(problem)) *
                                                     problem.in_channels * element_bytes(problem.dtype));
}

bool suits_columns(const ConvProblem& problem) {
  const ImageStrides& strides = problem.weight_strides;
  const Tensor weight{nullptr,
                      problem.dtype,
                      4,
                      {1, problem.out_channels, problem.y.kernel, problem.x.kernel},
                      {0, strides.channel, strides.y, strides.x}};
  return !problem.is_ordinary() && !problem.has_depth() && problem.groups == 1 && problem.samples > 0 &&
         (is_contiguous(weight) || is_channels_last(weight)) &&
         static_cast<double>(area_of(problem)) * column_count(problem) <= kMostElements / 2;
}

// `by_sample` starts each sample on a whole vector.
Columns lay_out(const ConvProblem& problem, DType dtype, bool by_sample) {
  const int64_t width = vector_width(dtype), area = area_of(problem), count = column_count(problem);
  if (problem.output_strides.channel == 1 || pixel_count(problem) <= 64) {
    const int64_t row = round_up(count, width);
    return {nullptr, area * row, row, 1, pixel_count(problem) * row};
  }
  const int64_t of_sample = by_sample ? round_up(area, width) : area,
                line = round_up(problem.samples * of_sample, width);
  return {nullptr, of_sample, 1, line, count * line};
}

// An image, or the columns, as matrices of pixels by channels: one for all samples if it can be.
struct PixelMatrices {
  Operand rows;
  int64_t sample_stride;
  bool is_single;

  static PixelMatrices of(const ConvProblem& problem, const Columns& columns) {
    return {{columns.data, columns.pixel_stride, columns.column_stride},
            columns.sample_stride,
            problem.samples == 1 || columns.sample_stride == area_of(problem) * columns.pixel_stride};
  }

  // None if the pixels of a sample are not evenly spaced.
  static std::optional<PixelMatrices> of(const ConvProblem& problem, const void* image,
                                         const ImageStrides& strides) {
    if (problem.y.input > 1 && strides.y != strides.x * problem.x.input) return std::nullopt;
    return of(problem, {const_cast<void*>(image), strides.outer, strides.x, strides.channel});
  }

  static PixelMatrices packed(const ConvProblem& problem, const void* data) {
    return {{data, round_up(problem.in_channels, vector_width(problem.dtype)), 1}, 0, true};
  }
};

// target (pixels x n) = source (pixels x k) times the transpose of weight (n x k), or all of that transposed
// if the target's pixels are adjacent.
GemmProblem product_of(const ConvProblem& problem, const PixelMatrices& source, const Operand& weight,
                       int64_t n, int64_t k, const PixelMatrices& target, DType dtype) {
  const bool is_single = source.is_single && target.is_single;
  const auto step = [&](const PixelMatrices& matrices) {
    return matrices.is_single ? area_of(problem) * matrices.rows.row_stride : matrices.sample_stride;
  };
  GemmProblem product{.dtype = problem.dtype,
                      .precision = problem.precision,
                      .m = is_single ? pixel_count(problem) : area_of(problem),
                      .n = n,
                      .k = k,
                      .a = source.rows,
                      .b = weight,
                      .epilogue = {.output = const_cast<void*>(target.rows.data),
                                   .row_stride = target.rows.row_stride,
                                   .column_stride = target.rows.k_stride,
                                   .dtype = dtype}};
  if (!is_single)
    product.batch = {.axes = 1,
                     .count = problem.samples,
                     .sizes = {problem.samples},
                     .strides = {{step(source), 0, step(target)}}};
  return product.epilogue.column_stride == 1 ? product : transposed(product);
}

Operand rows_of_weight(const ConvProblem& problem) {
  return {problem.weight, problem.weight_strides.outer, 1};
}

GemmProblem to_columns(const ConvProblem& problem, const PixelMatrices& input, const Columns& columns) {
  return product_of(problem, input, transposed(rows_of_weight(problem)), column_count(problem),
                    problem.in_channels, PixelMatrices::of(problem, columns), DType::kFloat32);
}

GemmProblem to_input(const ConvProblem& problem, const Columns& columns, const PixelMatrices& grad_input) {
  return product_of(problem, PixelMatrices::of(problem, columns), rows_of_weight(problem),
                    problem.in_channels, column_count(problem), grad_input, problem.dtype);
}

GemmProblem to_weight(const ConvProblem& problem, const Columns& columns, const PixelMatrices& input,
                      const Tensor& grad_weight) {
  return {
      .dtype = problem.dtype,
      .precision = problem.precision,
      .m = problem.in_channels,
      .n = column_count(problem),
      .k = pixel_count(problem),
      .a = transposed(input.rows),
      .b = transposed(PixelMatrices::of(problem, columns).rows),
      .epilogue = {.output = grad_weight.data, .row_stride = grad_weight.strides[0], .dtype = problem.dtype}};
}

std::optional<PixelMatrices> given_input(const ConvProblem& problem) {
  return PixelMatrices::of(problem, problem.input, problem.input_strides);
}

std::optional<PixelMatrices> given_grad_input(const ConvBackwardProblem& problem) {
  return PixelMatrices::of(problem.forward, problem.grad_input.data, strides_of(problem.grad_input));
}

PixelMatrices enqueue_input(const ConvProblem& problem, const ColumnsPlan& plan, Execution::Scratch& scratch,
                            Execution& execution) {
  if (!plan.packs_input) return *given_input(problem);
  const ConvPlan packing{.packs_input = true,
                         .padded_in_channels = round_up(problem.in_channels, vector_width(problem.dtype))};
  return PixelMatrices::packed(problem,
                               enqueue_packing(problem, packing, false, scratch, execution).input.data);
}

Choice<ColumnsPlan> plan_panel(const ConvProblem& problem, const Device& device) {
  const Estimate of_sums = estimate(work_of_per_output(problem, CostClass::kColumnSums), device);
  Choice<ColumnsPlan> choice;
  const auto offer = [&](const PixelMatrices& input, bool packs) {
    const Columns columns = lay_out(problem, DType::kFloat32, !input.is_single);
    choice.offer({columns, packs}, (packs ? estimate_packing(problem) : Estimate{}) +
                                       estimate(to_columns(problem, input, columns), device) + of_sums);
  };
  offer(PixelMatrices::packed(problem, nullptr), true);
  if (const auto input = given_input(problem)) offer(*input, false);
  return choice;
}

// The product's own scratch memory counts too.
bool fits_scratch(const ConvProblem& problem, const ColumnsPlan& plan, const Device& device) {
  Prepared notes;
  Execution rehearsal = Execution::rehearsal(device, notes);
  enqueue(problem, plan, rehearsal);
  return static_cast<int64_t>(rehearsal.workspace_bytes()) <= problem.scratch_allowed;
}

}  // namespace

Choice<ColumnsPlan> plan_columns(const ConvProblem& problem, const Device& device) {
  if (!suits_columns(problem) ||
      static_cast<double>(pixel_count(problem)) * column_count(problem) > kMaxElements)
    return {};
  const int64_t bytes_of_sample = area_of(problem) * column_count(problem) * int64_t{sizeof(float)};
  for (ConvProblem panel = problem; panel.samples > 0; panel.samples = Execution::first_part(panel.samples)) {
    if (panel.samples * bytes_of_sample > problem.scratch_allowed) continue;
    Choice<ColumnsPlan> choice = plan_panel(panel, device);
    if (!fits_scratch(panel, choice->plan, device)) continue;
    choice->plan.needs_panels = panel.samples < problem.samples;
    choice->estimate = choice->estimate * (static_cast<double>(problem.samples) / panel.samples);
    return choice;
  }
  return {};
}

void enqueue(const ConvProblem& problem, ColumnsPlan plan, Execution& execution) {
  execution.name_route("conv_columns");
  Execution::Scratch scratch(execution);
  plan.columns.data = scratch.take<float>(plan.columns.elements);
  enqueue(to_columns(problem, enqueue_input(problem, plan, scratch, execution), plan.columns), execution);
  launch_column_sums(problem, plan.columns, execution);
}

Choice<ColumnsPlan> plan_columns(const ConvBackwardProblem& backward, const Device& device) {
  const ConvProblem& problem = backward.forward;
  const bool wants_weight = is_present(backward.grad_weight);
  const ImageStrides &given = problem.weight_strides, wanted = strides_of(backward.grad_weight);
  const auto agree = [](int size, int64_t a, int64_t b) { return size == 1 || a == b; };
  const bool is_like_weight = agree(problem.out_channels, given.channel, wanted.channel) &&
                              agree(problem.y.kernel, given.y, wanted.y) &&
                              agree(problem.x.kernel, given.x, wanted.x);
  if (!suits_columns(problem) || (wants_weight && !is_like_weight) ||
      static_cast<double>(pixel_count(problem)) * round_up(column_count(problem), 8) > kMostElements)
    return {};
  ColumnsPlan plan{lay_out(problem, problem.dtype, false)};
  const int64_t grad_elements = problem.samples * problem.out_channels * problem.y.output * problem.x.output;
  if (plan.columns.elements - 2 * grad_elements > problem.scratch_allowed / element_bytes(problem.dtype))
    return {};
  Estimate total = estimate_pass(CostClass::kColumnSpread, 0, plan.columns.elements);
  // Sets `packs` if a pass and `product` on the packed matrix beat that on `given`.
  const auto choose = [&](bool& packs, const std::optional<PixelMatrices>& given, auto product) {
    Choice<bool> choice;
    if (given) choice.offer(false, estimate(product(*given), device));
    choice.offer(
        true, estimate_packing(problem) + estimate(product(PixelMatrices::packed(problem, nullptr)), device));
    packs = choice->plan, total += choice->estimate;
  };
  if (is_present(backward.grad_input))
    choose(plan.packs_grad_input, given_grad_input(backward),
           [&](const PixelMatrices& target) { return to_input(problem, plan.columns, target); });
  if (const auto input = given_input(problem); wants_weight)
    choose(plan.packs_input, input && input->is_single ? input : std::nullopt,
           [&](const PixelMatrices& source) {
             return to_weight(problem, plan.columns, source, backward.grad_weight);
           });
  return {{{plan, total}}};
}

void enqueue(const ConvBackwardProblem& backward, ColumnsPlan plan, Execution& execution) {
  const ConvProblem& problem = backward.forward;
  execution.name_route("conv_backward_columns");
  Execution::Scratch scratch(execution);
  plan.columns.data = scratch.take_bytes(plan.columns.elements * element_bytes(problem.dtype));
  launch_column_spread(problem, plan.columns, execution);
  if (is_present(backward.grad_input) && plan.packs_grad_input) {
    Execution::Scratch inner(execution);
    const int64_t row = PixelMatrices::packed(problem, nullptr).rows.row_stride;
    Tensor packed = backward.grad_input;
    packed.data = inner.take_bytes(pixel_count(problem) * row * element_bytes(problem.dtype));
    std::ranges::copy(std::initializer_list<int64_t>{area_of(problem) * row, 1, area_of(problem) * row,
                                                     problem.x.input * row, row},
                      packed.strides);
    enqueue(to_input(problem, plan.columns, PixelMatrices::packed(problem, packed.data)), execution);
    enqueue(ActivationProblem{Activation::kNone, {backward.grad_input, packed}}, execution);
  } else if (is_present(backward.grad_input)) {
    enqueue(to_input(problem, plan.columns, *given_grad_input(backward)), execution);
  }
  if (is_present(backward.grad_weight))
    enqueue(to_weight(problem, plan.columns, enqueue_input(problem, plan, scratch, execution),
                      backward.grad_weight),
            execution);
}

}  // namespace fusewright
