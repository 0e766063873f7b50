// Mean and variance without cancellation: deviations are always taken from a pivot near the mean.
//
// The mean is kept as a sum of two floats. For data like 100 + 0.01 * noise, rounding the mean to one float
// would be the largest error in the normalised result.
#pragma once

#include "math/fast.h"

namespace fusewright {

struct alignas(16) Moments {
  float count;
  float mean_high;
  float mean_low;
  float squared_deviations;
};

// Sums over values that arrive one by one. The caller counts them, since many such sums share a count.
// The closer the pivot is to their mean, the less is lost.
struct RunningMoments {
  float pivot = 0.0f;
  float sum = 0.0f;
  float squares = 0.0f;

  FUSEWRIGHT_HOST_DEVICE void add(float value) {
    const float deviation = value - pivot;
    sum += deviation;
    squares = fmaf(deviation, deviation, squares);
  }

  FUSEWRIGHT_HOST_DEVICE Moments finish(float count) const {
    if (count == 0.0f) return {};
    const float offset = sum * fast_reciprocal(count), deviations = fmaf(-offset, sum, squares);
    return {count, pivot, offset, deviations < 0.0f ? 0.0f : deviations};  // fmaxf would drop NaN
  }
};

// The moments of many parts together, in two rounds of plain sums: the first finds a pivot for the second.
// `for_each_part(visit)` visits the caller's parts, and `total(a, b)` sums both over all callers, in place.
template <class ForEachPart, class Total>
FUSEWRIGHT_HOST_DEVICE inline Moments combine(ForEachPart for_each_part, Total total) {
  constexpr float kShrink = 0x1p-48f;  // so that no count times a mean overflows
  float count = 0.0f, weighted = 0.0f;
  for_each_part([&](const Moments& part) {
    count += part.count;
    weighted = fmaf(part.count * kShrink, part.mean_high + part.mean_low, weighted);
  });
  total(count, weighted);

  RunningMoments all{count == 0.0f ? 0.0f : weighted * fast_reciprocal(count * kShrink)};
  for_each_part([&](const Moments& part) {
    const float deviation = (part.mean_high - all.pivot) + part.mean_low;
    all.sum = fmaf(part.count, deviation, all.sum);
    all.squares += fmaf(part.count * deviation, deviation, part.squared_deviations);
  });
  total(all.sum, all.squares);
  return all.finish(count);
}

}  // namespace fusewright
