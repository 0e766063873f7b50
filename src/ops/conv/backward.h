// The gradients of a convolution.
#pragma once

#include "ops/conv/plan.h"

namespace fusewright {

struct ConvBackwardProblem {
  ConvProblem forward;  // its output is the output's gradient
  Tensor grad_input;    // these three are optional
  Tensor grad_weight;
  Tensor grad_bias;
};

void enqueue(ConvBackwardProblem problem, Execution& execution);

Stock stock_of(const ConvBackwardProblem& problem, const Device& device);

// A sum over a transposed convolution's input pixels for each weight, cut into pieces.
struct WeightGradient {
  ConvProblem adjoint;  // from the output's gradient to the input
  bool is_per_output;
  sm80::TileShape tile;
  int tiles_m;  // or, per output, taps
  int tiles_n;  // or pairs of channels
  int pieces;
  int64_t piece_pixels;
  Divisor width;
  Divisor height;
  Divisor depth;
  Divisor kernel_width;
  Divisor kernel_height;
  Divisor padded_channels;  // of the output's gradient
  float* partials;          // (group, tap, piece, output channel, input channel)

  int64_t blocks() const { return int64_t{adjoint.groups} * pieces * tiles_m * tiles_n; }
};

WeightGradient plan_weight_gradient(const ConvProblem& adjoint, const Device& device, bool is_per_output);

// Sets the pieces for a sum over `pixels`, once the tiles are set.
void cut_into_pieces(WeightGradient& gradient, int64_t pixels, const Device& device);
// For a kernel that runs so many blocks at once, on pieces of a `multiple` of pixels.
void cut_into_pieces(WeightGradient& gradient, int64_t pixels, int blocks_at_once, int multiple);

// Of adding up the pieces.
Estimate estimate_reduction(const WeightGradient& gradient);

// The pixels of `input` are evenly spaced.
void launch_tiled_weight_gradient(const WeightGradient& gradient, const PackedInput& grad,
                                  const PackedInput& input, const Execution& execution);
void launch_per_output_weight_gradient(const WeightGradient& gradient, const Execution& execution);

// Sums the output's gradient alone. With `in_vectors`, each of its pixels stands for four neighbours.
void launch_bias_gradient(const WeightGradient& gradient, bool in_vectors, const Execution& execution);

}  // namespace fusewright
