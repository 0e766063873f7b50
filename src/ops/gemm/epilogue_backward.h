#pragma once

#include "ops/gemm/problem.h"

namespace fusewright {

// All matrices are rows x columns; an Operand's K is their column.
struct EpilogueBackwardProblem {
  DType dtype;
  ActivationFunction activation;
  bool kept_is_output;
  bool is_gated;
  float scale;
  int64_t rows;
  int64_t columns;
  Operand grad;
  Operand kept;  // optional
  Operand up;    // only if gated
  // For the pre-activation, then for `up`. These only store, and each is optional.
  Epilogue grad_of[2];
  Epilogue grad_bias[2];
};

void enqueue(const EpilogueBackwardProblem& problem, Execution& execution);

// A block takes up to kBackwardLanes vectors of columns and one slice of the rows.
inline constexpr int kBackwardThreads = 256;
inline constexpr int kBackwardLanes = 16;
inline constexpr int kBackwardRowsInFlight = 4;

struct EpilogueBackwardPlan {
  int width;
  int lanes;  // a power of two
  int64_t column_tiles;
  int slices;
  int64_t slice_rows;
};

EpilogueBackwardPlan plan_epilogue_backward(const EpilogueBackwardProblem& problem, const Device& device);

// Row s of each of `problem.grad_bias` gets the column sums of slice s.
void launch_epilogue_backward(const EpilogueBackwardProblem& problem, const EpilogueBackwardPlan& plan,
                              const Execution& execution);

}  // namespace fusewright
