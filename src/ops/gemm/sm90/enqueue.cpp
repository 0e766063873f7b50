// The passes around Hopper's product kernels: aligned copies, the split of a float32 operand, and panels.
#include "ops/activation/plan.h"
#include "ops/gemm/sm90/plan.h"

namespace fusewright::sm90 {
namespace {

// Replaces `operand`, and its strides in the batch, by a copy that TMA can read.
void copy_to_aligned(GemmProblem& problem, Operand& operand, int64_t rows, int64_t BatchOffsets::* side,
                     Execution::Scratch& scratch, Execution& execution) {
  const AlignedCopy copy(problem, operand, rows);
  Tensor source{const_cast<void*>(operand.data),
                problem.dtype,
                2,
                {rows, problem.k},
                {operand.row_stride, operand.k_stride}};
  Tensor target{nullptr, problem.dtype, 2, {rows, problem.k}, {copy.row_stride, copy.k_stride}};
  int64_t elements = copy.matrix_elements;
  for (int axis = 0; axis < problem.batch.axes; ++axis) {
    int64_t& stride = problem.batch.strides[axis].*side;
    if (stride == 0) continue;
    source.sizes[source.rank] = target.sizes[target.rank] = problem.batch.sizes[axis];
    source.strides[source.rank++] = stride;
    target.strides[target.rank++] = stride = elements;
    elements *= problem.batch.sizes[axis];
  }
  target.data = scratch.take_bytes(elements * element_bytes(problem.dtype));
  enqueue(ActivationProblem{Activation::kNone, {target, source}}, execution);
  operand = {target.data, copy.row_stride, copy.k_stride};
}

// The part of `problem` from the given offsets on; the caller shrinks its extent.
GemmProblem shifted(GemmProblem problem, const BatchOffsets& offsets, int64_t row, int64_t column) {
  Epilogue& epilogue = problem.epilogue;
  const auto shift = [](auto& pointer, DType dtype, int64_t elements) {
    if (pointer)
      pointer = static_cast<std::remove_reference_t<decltype(pointer)>>(advance(pointer, dtype, elements));
  };
  const int64_t output_offset = offsets.output + row * epilogue.row_stride + column * epilogue.column_stride;
  shift(problem.a.data, problem.dtype, offsets.a + row * problem.a.row_stride);
  shift(problem.b.data, problem.dtype, offsets.b + column * problem.b.row_stride);
  shift(epilogue.output, epilogue.dtype, output_offset);
  shift(epilogue.pre_activation, epilogue.dtype, output_offset);
  shift(epilogue.factors, epilogue.dtype, output_offset);
  shift(epilogue.addend, DType::kFloat32, row * epilogue.addend_stride + column);
  shift(epilogue.bias.data, epilogue.bias.dtype, column * epilogue.bias.stride);
  return problem;
}

// Halves the batch, or else the operand that needs the most scratch memory. Each half is planned afresh.
void enqueue_halves(const GemmProblem& problem, const Plan& plan, Execution& execution) {
  GemmProblem first = problem, second;
  int64_t size;
  if (problem.batch.axes > 0) {
    const int axis = problem.batch.axes - 1;
    size = problem.batch.sizes[axis];
    const int64_t half = Execution::first_part(size);
    second = shifted(problem, problem.batch.offsets(problem.batch.count / size * half), 0, 0);
    for (auto [part, part_size] : {std::pair{&first, half}, std::pair{&second, size - half}}) {
      part->batch.count = problem.batch.count / size * part_size;
      part->batch.sizes[axis] = part_size;
      if (part_size == 1) --part->batch.axes;
    }
  } else {
    const int64_t rows_a = plan.a == Preparation::kNone ? 0 : problem.m;
    const int64_t rows_b = plan.b == Preparation::kNone ? 0 : problem.n;
    int64_t GemmProblem::* extent = rows_a > rows_b ? &GemmProblem::m : &GemmProblem::n;
    size = problem.*extent;
    const int64_t half = Execution::first_part(size);
    second = rows_a > rows_b ? shifted(problem, {}, half, 0) : shifted(problem, {}, 0, half);
    first.*extent = half, second.*extent -= half;
  }
  fusewright::enqueue(first, execution);
  if (execution.needs_second_part(size)) fusewright::enqueue(second, execution);
}

const char* route_name(const GemmProblem& problem, const Plan& plan, bool is_gated) {
  if (problem.dtype == DType::kFloat32) {
    if (plan.precision == Precision::kTf32) return "gemm_sm90_tf32";
    return plan.a == plan.b ? "gemm_sm90_float32" : "gemm_sm90_float32_streaming";
  }
  if (is_gated) return plan.tile_n == 256 ? "gemm_sm90_128x256_gated" : "gemm_sm90_128x128_gated";
  return plan.tile_n == 256 ? "gemm_sm90_128x256" : "gemm_sm90_128x128";
}

}  // namespace

void enqueue(const GemmProblem& given, const Plan& plan, const UpProjection* up, Execution& execution) {
  if (plan.scratch_bytes > kMaxOperandScratch) return enqueue_halves(given, plan, execution);
  execution.name_route(route_name(given, plan, up != nullptr));

  Execution::Scratch scratch(execution);
  GemmProblem problem = given;
  problem.precision = plan.precision;
  if (plan.a == Preparation::kCopy)
    copy_to_aligned(problem, problem.a, problem.m, &BatchOffsets::a, scratch, execution);
  if (plan.b == Preparation::kCopy)
    copy_to_aligned(problem, problem.b, problem.n, &BatchOffsets::b, scratch, execution);

  enqueue_split_k(problem, plan.grid, plan.grid.splits > 1, execution, [&](GemmLaunch launch) {
    if (problem.dtype == DType::kFloat16) return launch_float16_gemm(launch, plan, up, execution);
    if (problem.dtype == DType::kBFloat16) return launch_bfloat16_gemm(launch, plan, up, execution);
    if (plan.swaps_operands()) launch.problem = with_operands_swapped(launch.problem);
    Execution::Scratch inner(execution);
    const auto take_records = [&](int64_t rows, int64_t BatchOffsets::* side) {
      return inner.take<Record>(record_count(launch.problem, rows, side));
    };
    const Records records{plan.a == plan.b ? take_records(launch.problem.m, &BatchOffsets::a) : nullptr,
                          take_records(launch.problem.n, &BatchOffsets::b)};
    launch_split_records(launch.problem, records, execution);
    launch_float_gemm(launch, plan, records, execution);
  });
}

}  // namespace fusewright::sm90
