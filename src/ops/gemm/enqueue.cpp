// From a planned product to its launches.
#include "ops/gemm/choice.h"

namespace fusewright {
namespace {

void launch_portable(const GemmLaunch& launch, const GemmPlan& plan, const SecondProduct& second,
                     const Execution& execution) {
  switch (plan.kernel) {
    case GemmKernel::kDot: return launch_dot_gemm(launch, plan, second, execution);
    case GemmKernel::kAxpy: return launch_axpy_gemm(launch, plan, execution);
    case GemmKernel::kRegisterFed: return launch_register_fed_gemm(launch, plan, execution);
    case GemmKernel::kFma: return launch_fma_gemm(launch, plan, execution);
    case GemmKernel::kTiled:
      return dispatch_arithmetic(
          arithmetic_for(launch.problem.dtype, launch.problem.precision),
          [&]<Arithmetic kArithmetic>() { launch_tiled_gemm<kArithmetic>(launch, plan, execution); });
  }
}

void enqueue_apart(const GemmProblem& problem, const SecondProduct& second, Execution& execution) {
  Execution::Scratch scratch(execution);
  float* sums = second.is_term() ? scratch.take<float>(problem.m * problem.n) : nullptr;
  for (const GemmProblem& product : OneAfterTheOther::products(problem, second, sums))
    enqueue(product, execution);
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

void enqueue(GemmProblem problem, const SecondProduct& second, const GemmRoute& route, Execution& execution) {
  if (std::holds_alternative<OneAfterTheOther>(route)) return enqueue_apart(problem, second, execution);
  problem.precision = useful_precision(problem);
#if FUSEWRIGHT_HOPPER
  if (const auto* plan = std::get_if<sm90::Plan>(&route))
    return sm90::enqueue(problem, *plan, second, execution);
#endif
  const auto& plan = std::get<GemmPlan>(route);
  execution.name_route(plan.name());
  enqueue_split_k(plan.is_transposed ? transposed(problem) : problem, plan.grid, plan.needs_partials(),
                  execution,
                  [&](const GemmLaunch& launch) { launch_portable(launch, plan, second, execution); });
}

void enqueue(const GemmProblem& problem, const SecondProduct& second, Execution& execution) {
  if (is_empty(problem)) return;
  execution.follow([&] { return choose_gemm(problem, second, execution.device()); },
                   [&](const GemmRoute& route) { enqueue(problem, second, route, execution); });
}

void enqueue(const GemmProblem& problem, Execution& execution) { enqueue(problem, {}, execution); }

}  // namespace fusewright
