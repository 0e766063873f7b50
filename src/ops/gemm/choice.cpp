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

std::array<GemmProblem, 2> OneAfterTheOther::products(GemmProblem problem, const SecondProduct& second,
                                                      float* sums) {
  GemmProblem ahead = second.in_place_of(problem);
  Epilogue& epilogue = problem.epilogue;
  if (second.is_term()) {
    ahead.epilogue = {.output = sums, .row_stride = problem.n, .bias = second.bias};
    epilogue.addend = sums, epilogue.addend_stride = problem.n;
  } else {
    ahead.epilogue =
        epilogue.storing_only(second.pre_activation ? second.pre_activation : epilogue.output, second.bias);
    epilogue.factors = ahead.epilogue.output;
  }
  return {ahead, problem};
}

Choice<GemmRoute> choose_gemm(const GemmProblem& given, const SecondProduct& second, const Device& device) {
  GemmProblem problem = given;
  problem.precision = useful_precision(given);
  Choice<GemmRoute> choice;
  choice.offer(plan_gemm(problem, device, second));
#if FUSEWRIGHT_HOPPER
  // Their tensor maps cost the host microseconds, so a near tie goes to the others.
  const Estimate near_tie{0.25};
  if (const auto hopper = sm90::plan_gemm(problem, device, second);
      hopper && !(choice && choice->estimate < hopper->estimate + near_tie))
    choice.offer(hopper);
#endif
  if (second.exists()) {
    const double outputs = static_cast<double>(given.batch.count * given.m) * given.n;
    const auto [ahead, last] =
        OneAfterTheOther::products(given, second, reinterpret_cast<float*>(kWorkspaceAlignment));
    choice.offer(OneAfterTheOther{}, estimate(ahead, device) + estimate(last, device) +
                                         estimate_pass(CostClass::kTakeUp, 0, outputs));
  }
  return choice;
}

Estimate estimate(const GemmProblem& problem, const Device& device) {
  return is_empty(problem) ? Estimate{} : choose_gemm(problem, {}, device)->estimate;
}

}  // namespace fusewright
