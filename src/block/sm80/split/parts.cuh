// float32 as three TF32 products of high and low parts (after Ootomo and Yokota, arXiv 2203.03341).
//
// Tensor cores truncate as they accumulate. So a short stretch of K is summed from zero, small terms first,
// and only then added to the running sum by an ordinary, rounding addition.
//
// A main loop takes any split here: `split.of<kSide>(value)` for each operand, then `split.add` for each
// stretch's sums. passes.cuh says when which.
#pragma once

#include <cstdint>

#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "block/vector.cuh"

namespace fusewright::sm80 {

inline constexpr float kSmallestSplit = 0x1p-112f;  // whose low part is still a TF32 value

struct Parts {
  uint32_t high;
  uint32_t low;
};

// Of `value * lift`, by Veltkamp's split: the high part has 11 bits. Above 2^114 it overflows.
__device__ __forceinline__ Parts split_float(float value, float lift) {
  const float rounded = fmaf(value, -8192.0f * lift, value * (8193.0f * lift));
  return {__float_as_uint(rounded), __float_as_uint(fmaf(value, lift, -rounded))};
}

// For any finite value, at twice the cost.
__device__ __forceinline__ Parts split_by_bits(float value) {
  const uint32_t high =
      __float_as_uint(copysignf(fminf(fabsf(value), 0x1.ffcp127f), value)) + 0x1000 & ~0x1fff;
  return {high, __float_as_uint(value - __uint_as_float(high))};
}

// A finite value other than zero becomes one of its sign between 1 and 5. The rest stay as they are.
__device__ __forceinline__ float sign_or_non_finite(float value) {
  return fmaf(value, 0x1p-126f, copysignf(value != 0.0f, value));
}

// Lifts both operands clear of the subnormals, at no cost. Every sum that comes out finite is right.
struct LiftedSplit {
  static constexpr bool kHasLow = true;
  static constexpr float kLift = 0x1p24f;

  bool saw_non_finite = false;

  // A main loop shows each value here at least once.
  __device__ __forceinline__ void see(float value) { saw_non_finite |= !isfinite(value); }

  template <Side>
  __device__ __forceinline__ static Parts of(float value) {
    return split_float(value, kLift);
  }

  // To the sums from `first` on.
  template <int kCount>
  __device__ __forceinline__ static void add(float* sums, const float (&stretch)[kCount], int first = 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[first + i] = fmaf(stretch[i], 1 / (kLift * kLift), sums[first + i]);
  }
};

// TF32 as stock has it, with no low parts. It needs no further pass.
struct RoundedSplit {
  static constexpr bool kHasLow = false;

  template <Side>
  __device__ __forceinline__ static Parts of(float value) {
    return {round_to_tf32(__float_as_uint(value))};
  }

  template <int kCount>
  __device__ __forceinline__ static void add(float* sums, const float (&stretch)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += stretch[i];
  }
};

// Keeps only what decides whether a sum is NaN or infinite, and adds only to the sums that are.
struct SignSplit {
  static constexpr bool kHasLow = false;

  template <Side>
  __device__ __forceinline__ static Parts of(float value) {
    return {__float_as_uint(sign_or_non_finite(value))};
  }

  template <int kCount>
  __device__ __forceinline__ static void add(float* sums, const float (&stretch)[kCount], int first = 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!isfinite(stretch[i])) sums[first + i] += stretch[i];
    }
  }
};

// Tests the bits here and now. Kept from one stage to the next, they would take a register each.
template <int kCount, class Visit>
__device__ __forceinline__ void for_each_bit(uint64_t bits, Visit visit) {
  const int halves[] = {fresh(static_cast<int>(bits)), kCount > 32 ? fresh(static_cast<int>(bits >> 32)) : 0};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (halves[i / 32] & 1u << i % 32) visit(i);
  }
}

// What a pass multiplies each operand's values by, under a limit and from it on. Zero leaves them out.
struct Windows {
  struct Scales {
    float small;
    float large;
  };

  float limit;
  Scales of_side[2];
  float unscale = 1.0f;
};

class WindowSplit {
 public:
  static constexpr bool kHasLow = true;

  // Bit i of `open` says whether sum i is added to.
  __device__ __forceinline__ WindowSplit(const Windows& windows, uint64_t open)
      : windows_(windows), open_(open) {}

  template <Side kSide>
  __device__ __forceinline__ Parts of(float value) {
    const Windows::Scales& scales = windows_.of_side[int{kSide == Side::kB}];
    uint32_t& smallest = smallest_[int{kSide == Side::kB}];
    smallest = min(smallest, order_of_magnitude(value));
    return split_by_bits(value * (fabsf(value) < windows_.limit ? scales.small : scales.large));
  }

  // Whether a value other than zero lay under the limit.
  __device__ __forceinline__ bool left_out(Side side) const {
    return windows_.limit != 0.0f && smallest_[side == Side::kB] < order_of_magnitude(windows_.limit);
  }

  template <int kCount>
  __device__ __forceinline__ void add(float* sums, const float (&stretch)[kCount], int first = 0) const {
    for_each_bit<kCount>(open_ >> first, [&](int i) {
      sums[first + i] = fmaf(stretch[i], windows_.unscale, sums[first + i]);
    });
  }

 private:
  const Windows windows_;
  uint64_t open_;
  uint32_t smallest_[2] = {~0u, ~0u};
};

}  // namespace fusewright::sm80
