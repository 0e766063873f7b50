// Elementwise work: one shape, walked through several tensors with strides of their own.
#pragma once

#include <array>

#include "runtime/execution.h"
#include "runtime/tensor.h"

namespace fusewright {

inline constexpr int kMaxElementwiseTensors = 5;

// The tensors are the results, then the input, `up` if gated, and the output's gradient if backward.
struct ActivationProblem {
  ActivationFunction activation;
  std::array<Tensor, kMaxElementwiseTensors> tensors;
  bool is_gated = false;
  bool is_backward = false;
  float addend_factor = 0;  // if not 0, the third tensor times this is added to a float32 input
};

constexpr int result_count(bool is_gated, bool is_backward) { return 1 + (is_gated && is_backward); }
constexpr int input_count(bool is_gated, bool is_backward) { return 1 + is_gated + is_backward; }

// The shape with its axes in the first result's memory order, innermost first, and merged wherever every
// tensor allows. Axis 0 steps by vectors of `width` elements.
struct ElementwisePlan {
  int rank = 0;
  int width = 1;
  int64_t vectors = 0;
  int tail = 0;  // elements after the last whole vector; only if rank is 1
  int64_t sizes[kMaxRank] = {};
  int64_t strides[kMaxElementwiseTensors][kMaxRank] = {};  // in elements

  bool is_flat() const { return rank == 1 && width > 1; }
};

ElementwisePlan plan_elementwise(std::span<const Tensor> tensors);

void enqueue(const ActivationProblem& problem, Execution& execution);

// For at most 2^30 vectors, unless the plan is flat.
void launch_activation(const ActivationProblem& problem, const ElementwisePlan& plan,
                       const Execution& execution);

}  // namespace fusewright
