// The fastest way to do a product, and a second product with it.
#pragma once

#include <array>
#include <variant>

#include "ops/gemm/sm90/plan.h"

namespace fusewright {

// The second product goes first, and leaves its result where the problem's epilogue takes it up.
struct OneAfterTheOther {
  // In their order. A term's sums go to `sums`.
  static std::array<GemmProblem, 2> products(GemmProblem problem, const SecondProduct& second, float* sums);
};

using GemmRoute = std::variant<GemmPlan, sm90::Plan, OneAfterTheOther>;

// The problem is not empty.
Choice<GemmRoute> choose_gemm(const GemmProblem& problem, const SecondProduct& second, const Device& device);

void enqueue(GemmProblem problem, const SecondProduct& second, const GemmRoute& route, Execution& execution);

// TF32 gains little on a small product with unaligned rows, and cuBLAS often computes those in full.
Precision useful_precision(const GemmProblem& problem);

}  // namespace fusewright
