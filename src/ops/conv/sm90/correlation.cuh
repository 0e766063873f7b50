// What the correlation shares with the kernel that packs its strips.
#pragma once

#include "ops/conv/sm90/correlation.h"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {

// The pixel of x at a position of the planes. Those that pad rows, slices and samples have none.
struct PixelAt {
  int64_t offset;
  bool exists;

  __device__ __forceinline__ PixelAt(const WeightGradient& gradient, uint32_t position) {
    const ConvProblem& problem = gradient.adjoint;
    const int x = peel(position, gradient.width), y = peel(position, gradient.height),
              z = peel(position, gradient.depth);
    offset = problem.output_offset(position, z, y, x);
    exists =
        position < problem.samples && z < problem.z.output && y < problem.y.output && x < problem.x.output;
  }
};

}  // namespace fusewright::sm90
