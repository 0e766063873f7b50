// float32 as three TF32 products of high and low parts (after Ootomo and Yokota, arXiv 2203.03341).
//
// Tensor cores truncate as they accumulate. So a short stretch of K is summed from zero, small terms first,
// and only then added to the running sum by an ordinary, rounding addition.
#pragma once

#include <cstdint>

namespace fusewright::sm80 {

// Veltkamp's split in two FMAs: `high` is the value rounded to 11 bits. Above 2^114 it overflows, which shows
// as a sum that is not finite.
__device__ __forceinline__ void split_float(uint32_t bits, uint32_t& high, uint32_t& low) {
  const float value = __uint_as_float(bits);
  const float rounded = fmaf(value, -8192.0f, fmaf(value, 8192.0f, value));
  high = __float_as_uint(rounded);
  low = __float_as_uint(value - rounded);
}

inline constexpr uint32_t kBitsOfSmallestSplit = (127 - 112) << 23;  // 2^-112

// Notices the float32 values for which split products are not good enough.
class RangeGuard {
 public:
  // Near the subnormals, a low part no longer fits TF32 and a sum loses too much to truncation.
  __device__ __forceinline__ void see(float value) {
    smallest_ = min(smallest_, 2 * __float_as_uint(value) - 1);  // drops the sign; zero wraps to the top
  }

  // An infinity splits into NaN, and NaN may hide the sign that a saturating activation needs.
  __device__ __forceinline__ void see_sum(float sum) {
    see(sum);
    finite_ &= isfinite(sum);
  }

  __device__ __forceinline__ bool is_tripped() const {
    return !finite_ || smallest_ < 2 * kBitsOfSmallestSplit - 1;
  }

 private:
  uint32_t smallest_ = ~0u;
  bool finite_ = true;
};

}  // namespace fusewright::sm80
