// From a planned product to its launches.
#include "ops/gemm/kernels.h"
#include "ops/gemm/sm90/plan.h"

namespace fusewright {
namespace {

bool is_empty(const GemmProblem& problem) {
  return problem.m == 0 || problem.n == 0 || problem.batch.count == 0;
}

void launch_portable(const GemmLaunch& launch, const GemmPlan& plan, const Execution& execution) {
  if (plan.kernel == GemmKernel::kSkinny) return launch_skinny_gemm(launch, plan, {}, execution);
  if (plan.kernel == GemmKernel::kDirect) return launch_direct_gemm(launch, plan, execution);
  dispatch_arithmetic(
      arithmetic_for(launch.problem.dtype, launch.problem.precision),
      [&]<Arithmetic kArithmetic>() { launch_tiled_gemm<kArithmetic>(launch, plan, execution); });
}

bool try_hopper([[maybe_unused]] const GemmProblem& problem, [[maybe_unused]] const UpProjection* up,
                [[maybe_unused]] double time_to_beat, [[maybe_unused]] Execution& execution) {
#if FUSEWRIGHT_HOPPER

  if (time_to_beat < sm90::kStartupMicroseconds) return false;
  if (const auto plan = sm90::plan_gemm(problem, execution.device(), up);
      plan && plan->microseconds < time_to_beat) {
    sm90::enqueue(problem, *plan, up, execution);
    return true;
  }
#endif
  return false;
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
  const GemmPlan plan = plan_gemm(problem, execution.device());
  if (try_hopper(problem, nullptr, plan.microseconds, execution)) return;
  execution.name_route(plan.name());
  enqueue_split_k(problem, plan.grid, plan.needs_partials(), execution,
                  [&](const GemmLaunch& launch) { launch_portable(launch, plan, execution); });
}

void enqueue(const GemmProblem& gate, const UpProjection& up, Execution& execution) {
  if (is_empty(gate) ||
      try_hopper(gate, &up, 2 * plan_gemm(gate, execution.device()).microseconds, execution))
    return;

  // Two products. The first leaves its result in the output, where the second multiplies it in.
  GemmProblem first = gate, second = gate;
  first.b = up.b;
  first.epilogue.bias = up.bias;
  first.epilogue.activation = Activation::kNone;
  first.epilogue.pre_activation = nullptr;
  if (up.pre_activation) first.epilogue.output = up.pre_activation;
  second.epilogue.factors = first.epilogue.output;
  enqueue(first, execution);
  enqueue(second, execution);
}

void enqueue(const GemmProblem& problem, const ExtraTerm& extra, Execution& execution) {
  if (is_empty(problem)) return;
  if (const auto plan = plan_joint_gemm(problem, extra, execution.device())) {
    execution.name_route(plan->name());
    return launch_skinny_gemm({problem, plan->grid}, *plan, extra, execution);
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
