// The one way that anything is chosen: among a kernel's tiles, a family's kernels, and ours or stock's.
#pragma once

#include <optional>

#include "planner/estimate.h"

namespace fusewright {

template <class Plan>
struct Candidate {
  Plan plan;
  Estimate estimate;
};

// The best of the candidates offered so far, if any.
template <class Plan>
struct Choice : std::optional<Candidate<Plan>> {
  void offer(const Plan& plan, Estimate estimate) {
    if (!this->has_value() || estimate < (*this)->estimate)
      this->emplace(Candidate<Plan>{plan, std::move(estimate)});
  }

  // The winner among a part of the candidates, with what must run beside it.
  template <class Part>
  void offer(const Choice<Part>& part, const Estimate& beside = {}) {
    if (part) offer(Plan{part->plan}, part->estimate + beside);
  }
};

}  // namespace fusewright
