// What the kernels for the weight's gradient share.
#pragma once

#include "ops/conv/backward.h"

namespace fusewright {

// The pixels of x from the start of one piece on.
struct PixelRange {
  int64_t first_sample;
  uint32_t first;  // within that sample
  int count;

  __device__ __forceinline__ static PixelRange of_piece(const WeightGradient& gradient, int piece) {
    const ConvProblem& problem = gradient.adjoint;
    const int64_t area = int64_t{problem.y.output} * problem.x.output, start = piece * gradient.piece_pixels;
    return {start / area, static_cast<uint32_t>(start % area),
            clamp_to(problem.samples * area - start, gradient.piece_pixels)};
  }
};

// A pixel of x, and where one tap meets it in dY.
struct Meeting {
  int64_t sample;
  int y, x, grad_y, grad_x;
  bool exists;

  __device__ __forceinline__ Meeting(const WeightGradient& gradient, const PixelRange& range, int pixel,
                                     int tap_y, int tap_x) {
    const ConvAxis &of_y = gradient.adjoint.y, &of_x = gradient.adjoint.x;
    uint32_t rest = range.first + pixel;
    x = peel(rest, gradient.width), y = peel(rest, gradient.height), sample = range.first_sample + rest;
    grad_y = y * of_y.stride + tap_y * of_y.dilation - of_y.padding;
    grad_x = x * of_x.stride + tap_x * of_x.dilation - of_x.padding;
    exists = pixel < range.count && is_inside(grad_y, of_y.input) && is_inside(grad_x, of_x.input);
  }

  __device__ __forceinline__ int64_t in_grad(const ImageStrides& strides) const {
    return sample * strides.outer + grad_y * strides.y + grad_x * strides.x;
  }
};

__device__ __forceinline__ float* partial_row(const WeightGradient& gradient, int group, int tap, int piece,
                                              int channel) {
  const ConvProblem& problem = gradient.adjoint;
  const int64_t matrix = int64_t{group} * problem.y.kernel * problem.x.kernel + tap;
  return gradient.partials +
         ((matrix * gradient.pieces + piece) * problem.in_channels + channel) * problem.out_channels;
}

}  // namespace fusewright
