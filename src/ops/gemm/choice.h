// The fastest way to do a product, and a second product with it, in one main kernel.
#pragma once

#include <optional>

#include "ops/gemm/sm90/plan.h"

namespace fusewright {

struct GemmChoice {
  Precision precision;
  GemmPlan portable;
  bool is_transposed = false;        // for `portable`
  std::optional<sm90::Plan> hopper;  // if it is faster

  // Infinite if there is no way.
  double microseconds() const { return hopper ? hopper->microseconds : portable.microseconds; }
};

GemmChoice choose_gemm(const GemmProblem& problem, const SecondProduct& second, const Device& device);

}  // namespace fusewright
