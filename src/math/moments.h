// Mean and variance without cancellation: Welford's method, merged pairwise as Chan, Golub and LeVeque do.
//
// The mean is kept as a sum of two floats. For data like 100 + 0.01 * noise, rounding the mean to one float
// would be the largest error in the normalised result.
#pragma once

#include "math/integer.h"

namespace fusewright {

struct alignas(16) Moments {
  float count;
  float mean_high;
  float mean_low;
  float squared_deviations;

  FUSEWRIGHT_HOST_DEVICE float variance() const { return squared_deviations / count; }
};

// Of kCount values, kStride apart, in two passes.
template <int kCount, int kStride = 1>
FUSEWRIGHT_HOST_DEVICE inline Moments moments_of(const float* values) {
  const float pivot = values[0];
  float offset = 0.0f;
  for (int i = 0; i < kCount; ++i) offset += values[i * kStride] - pivot;
  offset *= 1.0f / kCount;
  float squares = 0.0f;
  for (int i = 0; i < kCount; ++i) {
    const float deviation = (values[i * kStride] - pivot) - offset;
    squares += deviation * deviation;
  }
  return {kCount, pivot, offset, squares};
}

// `Moments{}` is the identity.
FUSEWRIGHT_HOST_DEVICE inline Moments merge(const Moments& a, const Moments& b) {
  if (a.count == 0.0f) return b;
  if (b.count == 0.0f) return a;
  const float count = a.count + b.count;
  const float share = b.count / count;
  const float gap = (b.mean_high - a.mean_high) + (b.mean_low - a.mean_low);
  const float step = gap * share + a.mean_low;
  const float high = a.mean_high + step;
  return {count, high, step - (high - a.mean_high),
          a.squared_deviations + b.squared_deviations + gap * gap * (a.count * share)};
}

}  // namespace fusewright
