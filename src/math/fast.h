// The GPU's approximate instructions: good to a rounding or two, and blind to subnormals.
#pragma once

#include <cmath>

#include "math/integer.h"

namespace fusewright {

FUSEWRIGHT_HOST_DEVICE inline float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}

FUSEWRIGHT_HOST_DEVICE inline float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1.0f / x;
#endif
}

// Within 2^-11, so only for 16-bit results.
FUSEWRIGHT_HOST_DEVICE inline float fast_tanh(float x) {
#ifdef __CUDA_ARCH__
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanhf(x);
#endif
}

}  // namespace fusewright
