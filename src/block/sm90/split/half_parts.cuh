// float32 values as scaled float16 parts:  x = (high + low) * unscale  (after Ootomo and Yokota,
// arXiv 2203.03341).
//
// The values of one line (a row of A or a column of B) in one stage of K share a power-of-two scale that puts
// the largest in [2^14, 2^15). A value far below the largest has parts in float16's subnormal range, and
// loses up to 2^-25 (scaled) beyond its usual relative error. guard.cuh tells whether that mattered.
#pragma once

#include "block/sm80/split/parts.cuh"

namespace fusewright::sm90 {

// What splitting did to some values of a line.
struct Loss {
  static constexpr uint32_t kFlushes = 1;    // a value other than zero may have become zero
  static constexpr uint32_t kNonFinite = 2;  // the parts hold only signs, NaNs and infinities
  static constexpr uint32_t kFlags = kFlushes | kNonFinite;

  float amount = 0.0f;  // a bound on what underflow took, over the share that a sum may lose
  uint32_t flags = 0;

  // One float holds both, rounded up. Its sign is free.
  __device__ __forceinline__ float packed() const {
    return __uint_as_float((__float_as_uint(amount) + kFlags & ~kFlags) | flags);
  }
  __device__ __forceinline__ static Loss unpack(float word) {
    return {fabsf(word), __float_as_uint(word) & kFlags};
  }
};

// The larger magnitude, or NaN.
__device__ __forceinline__ float larger_magnitude(float largest, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value)));
  return largest;
}

template <Precision kPrecision>
class HalfSplit {
 public:
  static constexpr bool kHasLow = kPrecision == Precision::kFloat32;
  // Scaled values are under the first, and those under the second may lose to underflow.
  static constexpr float kLimit = 0x1p15f, kSmall = kHasLow ? 0x1p-3f : 0x1p-10f;

  // For a line whose `largest` magnitude is not extreme.
  __device__ __forceinline__ explicit HalfSplit(float largest) {
    const uint32_t exponent = __float_as_uint(fmaxf(largest, kLeastScalable)) & 0x7f800000u;
    scale_ = __uint_as_float(((2 * 127 + 14u) << 23) - exponent);
    unscale_ = largest == 0.0f ? 0.0f : __uint_as_float(exponent - (14u << 23));  // so zeros harm no sum
  }

  __device__ __forceinline__ static bool is_extreme(float largest) {
    return !(largest < INFINITY) | (order_of_magnitude(largest) < order_of_magnitude(kLeastScalable));
  }

  // For any line. `values` are the caller's share of it, and are rewritten if it is extreme.
  template <int kCount>
  __device__ __forceinline__ static HalfSplit taming(float (&values)[kCount], float largest) {
    constexpr float kLift = 0x1p24f;
    if (!is_extreme(largest)) return HalfSplit(largest);
    const bool is_finite = largest < INFINITY;
#pragma unroll
    for (float& value : values) value = is_finite ? value * kLift : sm80::sign_or_non_finite(value);
    HalfSplit split(is_finite ? largest * kLift : 4.0f);
    split.unscale_ *= is_finite ? 1 / kLift : 1.0f, split.flags_ = is_finite ? 0 : Loss::kNonFinite;
    return split;
  }

  __device__ __forceinline__ float unscale() const { return unscale_; }

  // Two neighbouring values, as the pairs that tensor cores read. An infinity leaves its high part finite,
  // so that it meets only the other operand's high parts, which have that operand's signs.
  __device__ __forceinline__ void split(float first, float second, uint32_t& high, uint32_t& low) const {
    if constexpr (kHasLow) {
      asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(high) : "f"(second * scale_), "f"(first * scale_));
      const __half2 rounded = reinterpret_cast<const __half2&>(high);
      low = pair_of(fmaf(first, scale_, -__low2float(rounded)), fmaf(second, scale_, -__high2float(rounded)));
    } else {
      high = pair_of(first * scale_, second * scale_);
    }
  }

  // A quicker test than `loses`, from the high parts.
  template <int kCount>
  __device__ __forceinline__ static bool has_small_or_zero(const uint32_t (&high)[kCount][4]) {
    const auto pair = [&](int i) { return __habs2(reinterpret_cast<const __half2&>(high[i / 4][i % 4])); };
    __half2 least[2] = {pair(0), pair(1)};
#pragma unroll
    for (int i = 2; i < 4 * kCount; ++i) least[i % 2] = __hmin2(least[i % 2], pair(i));
    return !__hbgt2(__hmin2(least[0], least[1]), __float2half2_rn(kSmall));
  }

  template <int kCount>
  __device__ __forceinline__ bool loses(const float (&values)[kCount]) const {
    return has_any_under(kSmall, values);
  }

  // Zeros lose nothing, and a value's loss fades out at the size from which its relative error covers it.
  template <int kCount>
  __device__ __forceinline__ Loss loss_of(const float (&values)[kCount]) const {
    constexpr float kAllowedShare = kHasLow ? 0x1p-22f : 0x1p-12f;
    if (!loses(values)) return {0.0f, flags_};
    float lost = 0x1p-100f;  // for values that vanish as they are scaled
#pragma unroll
    for (const float value : values) {
      const float scaled = fabsf(value * scale_);
      lost = fmaf(__saturatef(fmaf(scaled, -1 / kSmall, 1.0f)), fminf(scaled, 0x1p-25f), lost);
    }
    return {lost * (1 / kAllowedShare) * unscale_, has_any_under(0x1p-24f, values) ? Loss::kFlushes : 0};
  }

 private:
  static constexpr float kLeastScalable = 0x1p-111f;

  template <int kCount>
  __device__ __forceinline__ bool has_any_under(float scaled_limit, const float (&values)[kCount]) const {
    uint32_t orders[2] = {~0u, ~0u};
#pragma unroll
    for (int i = 0; i < kCount; ++i) orders[i % 2] = min(orders[i % 2], order_of_magnitude(values[i]));
    const uint32_t order = min(orders[0], orders[1]);
    return (order != ~0u) & (__uint_as_float(order / 2 + 1) * scale_ < scaled_limit);
  }

  __device__ __forceinline__ static uint32_t pair_of(float first, float second) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }

  float scale_;
  float unscale_;
  uint32_t flags_ = 0;
};

}  // namespace fusewright::sm90
