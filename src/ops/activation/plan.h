// Elementwise work: one shape, walked through several tensors with strides of their own.
#pragma once

#include "runtime/execution.h"
#include "runtime/tensor.h"

namespace fusewright {

struct ActivationProblem {
  Activation activation;
  Tensor input;
  Tensor output;
};

// The shape with its axes in the output's memory order, innermost first, and merged wherever every tensor
// allows. Axis 0 steps by vectors of `width` elements.
struct ElementwisePlan {
  static constexpr int kMaxTensors = 2;

  int rank = 0;
  int width = 1;
  int64_t vectors = 0;
  int tail = 0;  // elements after the last whole vector; only if rank is 1
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxTensors][kMaxRank] = {};  // in elements; tensor 0 is the output
};

ElementwisePlan plan_elementwise(std::span<const Tensor* const> tensors);

void enqueue(const ActivationProblem& problem, Execution& execution);

void launch_activation(const ActivationProblem& problem, const ElementwisePlan& plan,
                       const Execution& execution);

}  // namespace fusewright
