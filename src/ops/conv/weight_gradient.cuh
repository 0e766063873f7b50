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
    const int64_t area = int64_t{problem.z.output} * problem.y.output * problem.x.output,
                  start = piece * gradient.piece_pixels;
    return {start / area, static_cast<uint32_t>(start % area),
            clamp_to(problem.samples * area - start, gradient.piece_pixels)};
  }
};

struct Tap {
  int z, y, x;

  __device__ __forceinline__ static Tap numbered(const WeightGradient& gradient, uint32_t tap) {
    const int x = peel(tap, gradient.kernel_width), y = peel(tap, gradient.kernel_height);
    return {static_cast<int>(tap), y, x};
  }
};

// A pixel of x, and where one tap meets it in dY.
struct Meeting {
  int64_t sample;
  int z, y, x, grad_z, grad_y, grad_x;
  bool exists;

  __device__ __forceinline__ Meeting(const WeightGradient& gradient, const PixelRange& range, int pixel,
                                     const Tap& tap) {
    const ConvProblem& problem = gradient.adjoint;
    const auto in_grad = [](const ConvAxis& axis, int position, int tap) {
      return position * axis.stride + tap * axis.dilation - axis.padding;
    };
    uint32_t rest = range.first + pixel;
    x = peel(rest, gradient.width), y = peel(rest, gradient.height), z = peel(rest, gradient.depth);
    sample = range.first_sample + rest;
    grad_z = in_grad(problem.z, z, tap.z), grad_y = in_grad(problem.y, y, tap.y),
    grad_x = in_grad(problem.x, x, tap.x);
    exists = pixel < range.count && is_inside(grad_z, problem.z.input) &&
             is_inside(grad_y, problem.y.input) && is_inside(grad_x, problem.x.input);
  }

  __device__ __forceinline__ int64_t in_grad(const ImageStrides& strides) const {
    return sample * strides.outer + strides.offset(grad_z, grad_y, grad_x);
  }
};

__device__ __forceinline__ float* partial_row(const WeightGradient& gradient, int group, int tap, int piece,
                                              int channel) {
  const ConvProblem& problem = gradient.adjoint;
  const int64_t matrix = int64_t{group} * problem.z.kernel * problem.y.kernel * problem.x.kernel + tap;
  return gradient.partials +
         ((matrix * gradient.pieces + piece) * problem.in_channels + channel) * problem.out_channels;
}

}  // namespace fusewright
