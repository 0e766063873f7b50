// A transposed convolution, or its gradients, as plain products.
//
// The weight is a matrix of input channels by columns, where a column is one tap of one output channel. Each
// input pixel times that matrix gives the terms that it adds to the outputs around it. Backward, the output's
// gradient is spread out to the same pixels and columns. The columns pass through memory, so this pays where
// they are few: with few output channels or few pixels. It reads the weight as it lies, and can split K.
#pragma once

#include "ops/conv/backward.h"
#include "ops/gemm/problem.h"

namespace fusewright {

// A (sample, pixel, column) tensor, with the columns in the weight's memory order.
struct Columns {
  void* data = nullptr;
  int64_t sample_stride = 0;
  int64_t pixel_stride = 0;
  int64_t column_stride = 0;
  int64_t elements = 0;
};

struct ColumnsPlan {
  Columns columns;
  bool packs_input;           // because the product is faster on one matrix of all pixels, or needs it
  bool packs_grad_input;      // likewise, through a copy
  bool needs_panels = false;  // then only the estimate holds for all samples
};

// None if the problem is ordinary or has groups or depth, or its weight or its columns do not make a matrix,
// or scratch memory has no room for them.
Choice<ColumnsPlan> plan_columns(const ConvProblem& problem, const Device& device);
Choice<ColumnsPlan> plan_columns(const ConvBackwardProblem& problem, const Device& device);

void enqueue(const ConvProblem& problem, ColumnsPlan plan, Execution& execution);
// For the gradients of the input and the weight.
void enqueue(const ConvBackwardProblem& problem, ColumnsPlan plan, Execution& execution);

// Adds up each output's float32 terms, and applies the epilogue.
void launch_column_sums(const ConvProblem& problem, const Columns& columns, const Execution& execution);
// Fills the columns, and their padding, from the problem's output. A sample follows the one before at once.
void launch_column_spread(const ConvProblem& problem, const Columns& columns, const Execution& execution);

}  // namespace fusewright
