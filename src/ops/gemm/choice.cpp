#include "ops/gemm/choice.h"

#include "planner/cost_class.h"

namespace fusewright {

Precision useful_precision(const GemmProblem& problem) {
  if (problem.precision == Precision::kFloat32) return problem.precision;
  constexpr double kSmallWork = 1 << 25;
  const bool is_small =
      static_cast<double>(problem.batch.count * problem.m) * problem.n * problem.k <= kSmallWork;
  const bool is_aligned = layout_of(problem, problem.a, problem.m, &BatchOffsets::a).in_chunks &&
                          layout_of(problem, problem.b, problem.n, &BatchOffsets::b).in_chunks;
  return is_small && !is_aligned ? Precision::kFloat32 : problem.precision;
}

Choice<GemmRoute> choose_gemm(const GemmProblem& given, const SecondProduct& second, const Device& device) {
  GemmProblem problem = given;
  problem.precision = useful_precision(given);
  Choice<GemmRoute> choice;
  choice.offer(plan_gemm(problem, device, second));
#if FUSEWRIGHT_HOPPER
  choice.offer(sm90::plan_gemm(problem, device, second));
#endif
  if (second.exists()) {
    const double outputs = static_cast<double>(given.batch.count * given.m) * given.n;
    choice.offer(OneAfterTheOther{}, estimate(second.in_place_of(given), device) + estimate(given, device) +
                                         estimate_pass(CostClass::kTakeUp, 0, outputs));
  }
  return choice;
}

Estimate estimate(const GemmProblem& problem, const Device& device) {
  return is_empty(problem) ? Estimate{} : choose_gemm(problem, {}, device)->estimate;
}

}  // namespace fusewright
