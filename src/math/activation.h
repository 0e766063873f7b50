// The activations and their derivatives, in float32. A new activation is one functor and one case below.
//
// With kPrecise they are accurate to a few float32 roundings. Without it they take fewer instructions, and
// are still well within the rounding of a 16-bit or TF32 result.
// All give what PyTorch gives for NaN and for either infinity, and none overflows on the way.
#pragma once

#include <cmath>
#include <type_traits>

#include "math/activation_function.h"
#include "math/fast.h"

namespace fusewright {

inline constexpr float kLog2E = 1.44269504f;

// The reciprocal is within one rounding, at a tenth of a division's instructions. It is taken of a quarter,
// so that results just below the normal range survive.
template <bool kPrecise>
FUSEWRIGHT_HOST_DEVICE inline float logistic(float x) {
  if (kPrecise) return 0.25f * fast_reciprocal(fmaf(expf(-x), 0.25f, 0.25f));
  return fast_reciprocal(1.0f + fast_exp2(-kLog2E * x));
}

// The standard normal distribution function, from a minimax fit of log2 of its lower tail. That takes half
// the instructions of erff, has no branch, and does not cancel. The precise fit is within 8e-9 of the tail,
// and the other within 4e-5 of it relatively, or 1e-8. Both underflow to zero from 8.3 on, as float64's 1 +
// erf does.
template <bool kPrecise>
FUSEWRIGHT_HOST_DEVICE inline float normal_cdf(float x) {
  const auto polynomial = [t = fabsf(x)](float sum, auto... coefficients) {
    ((sum = fmaf(sum, t, coefficients)), ...);
    return sum;
  };
  const float tail =
      kPrecise ? fast_exp2(polynomial(-5.51915718e-07f, 9.34116088e-06f, -6.81253805e-05f, 2.84600595e-04f,
                                      -7.25538936e-04f, 5.72886493e-04f, 6.51577394e-03f, -5.22643030e-02f,
                                      -0.459254861f, -1.15110207f, -1.0f))
               : fast_exp2(polynomial(-3.91979294e-04f, 6.49247365e-03f, -5.03887758e-02f, -0.461287707f,
                                      -1.15050602f, -72.0f)) *
                     0x1p71f;
  return x > 0.0f ? 1.0f - tail : tail;
}

struct Identity {
  FUSEWRIGHT_HOST_DEVICE static float value(float x) { return x; }
  FUSEWRIGHT_HOST_DEVICE static float slope(float) { return 1.0f; }
};

template <bool kPrecise>
struct Gelu {
  FUSEWRIGHT_HOST_DEVICE static float value(float x) { return x * normal_cdf<kPrecise>(x); }
  FUSEWRIGHT_HOST_DEVICE static float slope(float x) {
    constexpr float kInverseSqrt2Pi = 0.398942280f;
    return fmaf(x * kInverseSqrt2Pi, fast_exp2(-0.5f * kLog2E * x * x), normal_cdf<kPrecise>(x));
  }
};

// (1 + tanh(u)) / 2 is logistic(2u), which neither cancels in the lower tail nor overflows in the upper.
// That leaves room for the approximate instructions in float32 too. Where float64's 1 + tanh(u) is zero, at
// odds of 2^54, so is this.
template <bool kPrecise>
struct GeluTanh {
  static constexpr float kLinear = 1.59576912f;  // 2 sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715f;

  FUSEWRIGHT_HOST_DEVICE static float exponent(float x) {
    return x * fmaf(x * x, -kLog2E * kCubic, -kLog2E * kLinear);
  }
  FUSEWRIGHT_HOST_DEVICE static float value(float x) {
    // 2^74 times the odds overflows just there. Inside the exponent it is free, but costs five bits.
    const float odds = kPrecise ? fast_exp2(exponent(x)) * 0x1p74f : fast_exp2(exponent(x) + 74.0f);
    return x * fast_reciprocal(fmaf(odds, 0x1p-74f, 1.0f));
  }
  FUSEWRIGHT_HOST_DEVICE static float slope(float x) {
    const float size = fabsf(exponent(x)), odds = size > 54.0f ? 0.0f : fast_exp2(-size);
    const float upper = fast_reciprocal(1.0f + odds), lower = odds * upper;
    const float bell = x * upper * lower;  // 1 - upper would cancel
    return (x > 0.0f ? upper : lower) + bell * kLinear + bell * x * x * (3.0f * kCubic);
  }
};

template <bool kPrecise>
struct Silu {
  FUSEWRIGHT_HOST_DEVICE static float value(float x) { return x * logistic<kPrecise>(x); }
  FUSEWRIGHT_HOST_DEVICE static float slope(float x) {
    const float s = logistic<kPrecise>(x);
    return s * fmaf(x, 1.0f - s, 1.0f);
  }
};

struct Relu {
  FUSEWRIGHT_HOST_DEVICE static float value(float x) { return x < 0.0f ? 0.0f : x; }  // fmaxf would drop NaN
  FUSEWRIGHT_HOST_DEVICE static float slope(float x) { return slope_at_output(x); }
  FUSEWRIGHT_HOST_DEVICE static float slope_at_output(float y) { return y <= 0.0f ? 0.0f : 1.0f; }
};

// Its result has its argument's sign, unless the slope is negative.
struct LeakyRelu {
  float negative_slope;

  FUSEWRIGHT_HOST_DEVICE float value(float x) const { return x > 0.0f ? x : x * negative_slope; }
  FUSEWRIGHT_HOST_DEVICE float slope(float x) const { return x > 0.0f ? 1.0f : negative_slope; }
};

struct Tanh {
  FUSEWRIGHT_HOST_DEVICE static float value(float x) { return tanhf(x); }
  FUSEWRIGHT_HOST_DEVICE static float slope(float x) { return slope_at_output(value(x)); }
  FUSEWRIGHT_HOST_DEVICE static float slope_at_output(float y) { return fmaf(-y, y, 1.0f); }
};

template <bool kPrecise>
struct Sigmoid {
  FUSEWRIGHT_HOST_DEVICE static float value(float x) { return logistic<kPrecise>(x); }
  FUSEWRIGHT_HOST_DEVICE static float slope(float x) { return slope_at_output(value(x)); }
  FUSEWRIGHT_HOST_DEVICE static float slope_at_output(float y) { return y * (1.0f - y); }
};

// The gradient of an activation's argument. `kept` is that argument or, with `kept_is_output`, its result.
template <class Function>
FUSEWRIGHT_HOST_DEVICE inline float times_slope(Function function, float grad, float kept,
                                                bool kept_is_output = false) {
  if constexpr (std::is_same_v<Function, Relu>) {
    return kept <= 0.0f ? 0.0f : grad;  // a product would let an infinite gradient through as NaN
  } else if constexpr (requires { function.slope_at_output(kept); }) {
    return grad * (kept_is_output ? function.slope_at_output(kept) : function.slope(kept));
  } else {
    return grad * function.slope(kept);
  }
}

// Calls `body` with the functor of `activation`. Kernels branch here once for many values, which costs
// less than compiling each of them once per activation.
template <bool kPrecise, class Body>
FUSEWRIGHT_HOST_DEVICE inline void dispatch_activation(ActivationFunction activation, Body body) {
  switch (activation.kind) {
    case Activation::kNone: return body(Identity{});
    case Activation::kGelu: return body(Gelu<kPrecise>{});
    case Activation::kGeluTanh: return body(GeluTanh<kPrecise>{});
    case Activation::kSilu: return body(Silu<kPrecise>{});
    case Activation::kRelu: return body(Relu{});
    case Activation::kTanh: return body(Tanh{});
    case Activation::kSigmoid: return body(Sigmoid<kPrecise>{});
    case Activation::kLeakyRelu: return body(LeakyRelu{activation.negative_slope});
  }
}

template <bool kPrecise, int kCount>
FUSEWRIGHT_HOST_DEVICE inline void apply_activation(ActivationFunction activation, float (&values)[kCount]) {
  if (activation == Activation::kNone) return;
  dispatch_activation<kPrecise>(activation, [&](auto function) {
    for (int i = 0; i < kCount; ++i) values[i] = function.value(values[i]);
  });
}

template <bool kPrecise, int kCount>
FUSEWRIGHT_HOST_DEVICE inline void apply_slope(ActivationFunction activation, float (&grads)[kCount],
                                               const float (&arguments)[kCount]) {
  if (activation == Activation::kNone) return;
  dispatch_activation<kPrecise>(activation, [&](auto function) {
    for (int i = 0; i < kCount; ++i) grads[i] = times_slope(function, grads[i], arguments[i]);
  });
}

}  // namespace fusewright
