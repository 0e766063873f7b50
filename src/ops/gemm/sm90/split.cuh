// float32 values as scaled float16 parts:  x = (high + low) * unscale  (after Ootomo and Yokota,
// arXiv 2203.03341).
//
// The values of one row in one stage share a power-of-two scale that puts the largest in [2^14, 2^15).
// A value far below the largest has parts in float16's subnormal range, and loses up to 2^-25 (scaled) beyond
// its usual relative error. `loss` bounds that excess, so that the kernel can tell whether it mattered.
#pragma once

#include <cuda_fp16.h>

#include "ops/gemm/sm90/plan.h"

namespace fusewright::sm90 {

template <Precision kPrecision>
class SplitScale {
 public:
  static constexpr bool kHasLow = kPrecision == Precision::kFloat32;
  // A scaled value is smaller than this.
  static constexpr float kLimit = 0x1p15f;
  // A sum may lose this share of the sum of its terms' magnitudes.
  static constexpr float kAllowedLoss = kHasLow ? 0x1p-22f : 0x1p-12f;

  // The exponent's floor keeps a product of two scaled values, times `unscale`, a normal number.
  __device__ __forceinline__ explicit SplitScale(float largest = 0.0f) {
    const uint32_t exponent = max(__float_as_uint(largest) & 0x7f800000u, 24u << 23);
    scale_ = __uint_as_float(((2 * 127 + 14u) << 23) - exponent);
    unscale_ = largest == 0.0f ? 0.0f : __uint_as_float(exponent - (14u << 23));  // so zeros harm no sum
  }

  __device__ __forceinline__ float unscale() const { return unscale_; }

  // Two neighbouring values, as the pairs that tensor cores read.
  __device__ __forceinline__ void split(float first, float second, uint32_t& high, uint32_t& low) const {
    const __half2 rounded = __floats2half2_rn(first * scale_, second * scale_);
    high = reinterpret_cast<const uint32_t&>(rounded);
    if constexpr (kHasLow) {
      const __half2 rest = __floats2half2_rn(fmaf(first, scale_, -__low2float(rounded)),
                                             fmaf(second, scale_, -__high2float(rounded)));
      low = reinterpret_cast<const uint32_t&>(rest);
    }
  }

  // The most that underflow takes from `value`, unscaled. It is zero for zero, and fades out at the size
  // from which the relative error covers it.
  __device__ __forceinline__ float add_loss(float value, float loss) const {
    const float exposure = __saturatef(fmaf(fabsf(value), scale_ * (kHasLow ? -0x1p3f : -0x1p10f), 1.0f));
    return fmaf(exposure, fminf(fabsf(value), 0x1p-25f * unscale_), loss);
  }

 private:
  float scale_;
  float unscale_;
};

}  // namespace fusewright::sm90
