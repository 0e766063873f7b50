// From a planned product to its launches.
#include "ops/gemm/kernels.h"

namespace fusewright {
namespace {

bool is_empty(const GemmProblem& problem) {
  return problem.m == 0 || problem.n == 0 || problem.batch.count == 0;
}

void launch_product(const GemmLaunch& launch, const Execution& execution) {
  if (launch.plan.kernel == GemmKernel::kSkinny) return launch_skinny_gemm(launch, {}, execution);
  switch (arithmetic_for(launch.problem.dtype, launch.problem.precision)) {
    case Arithmetic::kSplitFloat32: return launch_tiled_gemm<Arithmetic::kSplitFloat32>(launch, execution);
    case Arithmetic::kTf32: return launch_tiled_gemm<Arithmetic::kTf32>(launch, execution);
    case Arithmetic::kFloat16: return launch_tiled_gemm<Arithmetic::kFloat16>(launch, execution);
    case Arithmetic::kBFloat16: return launch_tiled_gemm<Arithmetic::kBFloat16>(launch, execution);
  }
}

}  // namespace

void set_batch(GemmProblem& problem, const Tensor& a, const Tensor& b, const Tensor& output) {
  Batch& batch = problem.batch;
  for (int from_end = 3; from_end <= output.rank; ++from_end) {
    const auto stride = [&](const Tensor& tensor) {
      const int axis = tensor.rank - from_end;
      return axis >= 0 && tensor.sizes[axis] != 1 ? tensor.strides[axis] : 0;
    };
    const int64_t size = output.sizes[output.rank - from_end];
    if (size == 1) continue;
    const BatchOffsets strides{stride(a), stride(b), stride(output)};
    if (batch.axes == 0 && strides.b == 0) {
      if (problem.m == 1) problem.a.row_stride = strides.a, problem.epilogue.row_stride = strides.output;
      if (strides.a == problem.m * problem.a.row_stride &&
          strides.output == problem.m * problem.epilogue.row_stride) {
        problem.m *= size;
        continue;
      }
    }
    batch.sizes[batch.axes] = size;
    batch.strides[batch.axes++] = strides;
    batch.count *= size;
  }
}

void enqueue(const GemmProblem& problem, Execution& execution) {
  if (is_empty(problem)) return;
  GemmLaunch launch{problem, plan_gemm(problem, execution.device())};
  execution.name_route(launch.plan.name());
  if (!launch.plan.needs_partials()) return launch_product(launch, execution);

  Execution::Scratch scratch(execution);
  launch.partial_stride = problem.m * problem.n;
  float* partials = scratch.take<float>(problem.batch.count * launch.plan.splits * launch.partial_stride);
  launch.problem.epilogue = {.output = partials, .row_stride = problem.n};
  launch_product(launch, execution);
  launch_split_reduction(problem, partials, launch.plan.splits, execution);
}

void enqueue(const GemmProblem& problem, const ExtraTerm& extra, Execution& execution) {
  if (is_empty(problem)) return;
  if (const auto plan = plan_joint_gemm(problem, extra, execution.device())) {
    execution.name_route(plan->name());
    return launch_skinny_gemm({problem, *plan}, extra, execution);
  }

  Execution::Scratch scratch(execution);
  float* sums = scratch.take<float>(problem.m * problem.n);
  GemmProblem first = problem, second = problem;
  first.k = extra.k, first.a = extra.a, first.b = extra.b;
  first.epilogue = {.output = sums, .row_stride = problem.n, .bias = extra.bias};
  second.epilogue.addend = sums, second.epilogue.addend_stride = problem.n;
  enqueue(first, execution);
  enqueue(second, execution);
}

}  // namespace fusewright
