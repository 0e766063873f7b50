// The fastest way to do a product, and a second product with it.
#pragma once

#include <variant>

#include "ops/gemm/sm90/plan.h"

namespace fusewright {

struct OneAfterTheOther {};

using GemmRoute = std::variant<GemmPlan, sm90::Plan, OneAfterTheOther>;

// The problem is not empty.
Choice<GemmRoute> choose_gemm(const GemmProblem& problem, const SecondProduct& second, const Device& device);

void enqueue(GemmProblem problem, const SecondProduct& second, const GemmRoute& route, Execution& execution);

// TF32 gains little on a small product with unaligned rows, and cuBLAS often computes those in full.
Precision useful_precision(const GemmProblem& problem);

}  // namespace fusewright
