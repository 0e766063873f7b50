#pragma once

#include "fusewright/core.h"
#include "math/integer.h"

namespace fusewright {

// An activation with its parameter.
struct ActivationFunction {
  Activation kind;
  float negative_slope;

  ActivationFunction() = default;
  FUSEWRIGHT_HOST_DEVICE constexpr ActivationFunction(Activation kind,
                                                      float negative_slope = kDefaultNegativeSlope)
      : kind(kind), negative_slope(negative_slope) {}

  FUSEWRIGHT_HOST_DEVICE constexpr bool operator==(Activation other) const { return kind == other; }
};

}  // namespace fusewright
