#include "ops/gemm/choice.h"

namespace fusewright {
namespace {

struct Question {
  GemmProblem problem;
  SecondProduct second;
  Device device;

  bool operator==(const Question&) const = default;
};

// All that a plan may depend on is whether an address is null, and how it is aligned.
template <class... Pointers>
void blur(Pointers&... pointers) {
  ((pointers =
        pointers ? reinterpret_cast<Pointers>(
                       kWorkspaceAlignment + reinterpret_cast<std::uintptr_t>(pointers) % kWorkspaceAlignment)
                 : nullptr),
   ...);
}

// TF32 gains little on a small product with unaligned rows, and cuBLAS often computes those in full.
Precision useful_precision(const GemmProblem& problem) {
  constexpr double kSmallWork = 1 << 25;
  const bool is_small =
      static_cast<double>(problem.batch.count * problem.m) * problem.n * problem.k <= kSmallWork;
  const bool is_aligned = layout_of(problem, problem.a, problem.m, &BatchOffsets::a).in_chunks &&
                          layout_of(problem, problem.b, problem.n, &BatchOffsets::b).in_chunks;
  return is_small && !is_aligned ? Precision::kFloat32 : problem.precision;
}

GemmChoice answer(Question question) {
  auto& [problem, second, device] = question;
  problem.precision = useful_precision(problem);
  GemmChoice choice{problem.precision, plan_gemm(problem, device, second)};
  // The kernels for few rows also take few columns, unless the epilogue goes by column.
  if (problem.n <= kMostSkinnyRows && problem.n < problem.m && !second.exists() &&
      !problem.epilogue.bias.data && !problem.epilogue.addend) {
    constexpr double kToStoreColumn = 0.125;  // microseconds, for each of a thin tile's rows
    GemmPlan plan = plan_gemm(transposed(problem), device);
    if (plan.kernel == GemmKernel::kThin) plan.microseconds += kToStoreColumn * plan.rows;
    choice.is_transposed = (plan.kernel == GemmKernel::kSkinny || plan.kernel == GemmKernel::kThin) &&
                           plan.microseconds < choice.portable.microseconds;
    if (choice.is_transposed) choice.portable = plan;
  }
#if FUSEWRIGHT_HOPPER
  choice.hopper = sm90::plan_gemm(problem, device, second, choice.portable.microseconds);
#endif
  return choice;
}

}  // namespace

// Weighing every candidate takes as long as a launch, and a call asks several times. So a thread remembers
// recent answers.
GemmChoice choose_gemm(const GemmProblem& problem, const SecondProduct& second, const Device& device) {
  constexpr int kSetBits = 4, kWays = 4;
  struct Set {
    Question questions[kWays];
    GemmChoice choices[kWays];
    unsigned oldest;
  };
  thread_local Set sets[1 << kSetBits];

  Question question{problem, second, device};
  Epilogue& epilogue = question.problem.epilogue;
  blur(question.problem.a.data, question.problem.b.data, epilogue.output, epilogue.pre_activation,
       epilogue.factors, epilogue.addend, epilogue.bias.data, question.second.a.data, question.second.b.data,
       question.second.bias.data, question.second.pre_activation);
  uint64_t hash = 0;
  for (const int64_t size : {problem.m, problem.n, problem.k}) hash = (hash + size) * 0x9e3779b97f4a7c15;
  Set& set = sets[hash >> (64 - kSetBits)];
  for (int way = 0; way < kWays; ++way) {
    if (set.questions[way] == question) return set.choices[way];
  }
  const int way = set.oldest++ % kWays;
  set.choices[way] = answer(question), set.questions[way] = question;
  return set.choices[way];
}

}  // namespace fusewright
