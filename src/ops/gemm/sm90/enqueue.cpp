// The passes around Hopper's product kernels: aligned copies, the split of a float32 operand, and panels.
#include "ops/gemm/sm90/plan.h"

namespace fusewright::sm90 {
namespace {

// Replaces the operands that TMA cannot read by copies.
void enqueue_copies(GemmProblem& problem, SecondProduct& second, const Plan& plan,
                    Execution::Scratch& scratch, Execution& execution) {
  AlignedCopies copies{problem.dtype};
  const auto add = [&](Preparation preparation, Operand& operand, bool is_a, int64_t k) {
    if (preparation != Preparation::kCopy) return;
    copies.add(operand, is_a ? problem.m : problem.n, k, is_a ? plan.major_a : plan.major_b, problem.batch,
               is_a ? &BatchOffsets::a : &BatchOffsets::b, scratch);
  };
  add(plan.a, problem.a, true, problem.k), add(plan.b, problem.b, false, problem.k);
  add(plan.second_a, second.a, true, second.k),
      add(plan.second_b, second.b, false, second.is_term() ? second.k : problem.k);
  launch_aligned_copies(copies, execution);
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
  if (plan.kernel == Kernel::kSingleTile)
    return is_gated           ? "gemm_sm90_single_tile_gated"
           : plan.cluster > 1 ? "gemm_sm90_single_tile_cluster"
                              : "gemm_sm90_single_tile";
  if (plan.kernel == Kernel::kInlineSplit)
    return plan.cluster > 1 ? "gemm_sm90_inline_split_cluster" : "gemm_sm90_inline_split";
  if (problem.dtype == DType::kFloat32) {
    if (plan.precision == Precision::kTf32) return "gemm_sm90_tf32";
    return plan.a == plan.b ? "gemm_sm90_float32" : "gemm_sm90_float32_streaming";
  }
  if (is_gated) return plan.tile_n == 256 ? "gemm_sm90_128x256_gated" : "gemm_sm90_128x128_gated";
  return plan.tile_n == 256 ? "gemm_sm90_128x256" : "gemm_sm90_128x128";
}

}  // namespace

void enqueue(const GemmProblem& given, const Plan& plan, const SecondProduct& given_second,
             Execution& execution) {
  if (plan.scratch_bytes > kMaxOperandScratch) return enqueue_halves(given, plan, execution);
  execution.name_route(route_name(given, plan, given_second.is_factor()));
  Execution::Scratch scratch(execution);
  GemmProblem problem = given;
  SecondProduct second = given_second;
  problem.precision = plan.precision;
  enqueue_copies(problem, second, plan, scratch, execution);

  enqueue_split_k(problem, plan.grid, plan.needs_partials(), execution, [&](GemmLaunch launch) {
    if (plan.kernel == Kernel::kSingleTile) return launch_single_tile_gemm(launch, plan, second, execution);
    if (plan.kernel == Kernel::kInlineSplit) return launch_inline_split_gemm(launch, plan, execution);
    if (problem.dtype == DType::kFloat16) return launch_float16_gemm(launch, plan, second, execution);
    if (problem.dtype == DType::kBFloat16) return launch_bfloat16_gemm(launch, plan, second, execution);
    if (plan.swaps_operands()) launch.problem = with_operands_swapped(launch.problem);
    Execution::Scratch inner(execution);
    const auto take_records = [&](int64_t rows, int64_t BatchOffsets::* side) {
      return inner.take<Record>(record_count(launch.problem, rows, side));
    };
    const int64_t words = WorkQueue::words(launch.units() * plan.cluster);
    const Records records{plan.a == plan.b ? take_records(launch.problem.m, &BatchOffsets::a) : nullptr,
                          take_records(launch.problem.n, &BatchOffsets::b),
                          reinterpret_cast<WorkQueue*>(inner.take<uint64_t>(words)), words};
    launch_split_records(launch.problem, records, execution);
    launch_float_gemm(launch, plan, records, execution);
  });
}

}  // namespace fusewright::sm90
