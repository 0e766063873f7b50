#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define FUSEWRIGHT_HOST_DEVICE __host__ __device__ __attribute__((always_inline))
#else
#define FUSEWRIGHT_HOST_DEVICE
#endif

#ifdef __CUDA_ARCH__
#define FUSEWRIGHT_NO_UNROLL _Pragma("unroll 1")
#else
#define FUSEWRIGHT_NO_UNROLL
#endif

namespace fusewright {

using std::int64_t;
using std::uint32_t;
using std::uint64_t;

// For a >= 0 and b > 0.
template <class A, class B>
FUSEWRIGHT_HOST_DEVICE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
FUSEWRIGHT_HOST_DEVICE constexpr auto round_up(A a, B multiple) {
  return ceil_div(a, multiple) * multiple;
}

// `value` clamped to [0, limit]: how much of a tile of `limit` lies inside when `value` elements are left.
FUSEWRIGHT_HOST_DEVICE constexpr int clamp_to(int64_t value, int limit) {
  return value < 0 ? 0 : value < limit ? static_cast<int>(value) : limit;
}

// Splits a flat index into coordinates, innermost first: returns index % extent and leaves index / extent.
template <class Index, class Extent>
FUSEWRIGHT_HOST_DEVICE constexpr Index peel(Index& index, Extent extent) {
  const Index outer = index / static_cast<Index>(extent);
  const Index coordinate = index - outer * static_cast<Index>(extent);
  index = outer;
  return coordinate;
}

// Divides numbers below 2^31 by a multiplication (Granlund and Montgomery, 1994). A GPU's own division takes
// over a hundred cycles, which a short kernel feels.
class Divisor {
 public:
  constexpr Divisor(int64_t divisor = 1)
      : value_(static_cast<uint32_t>(std::clamp<int64_t>(divisor, 1, int64_t{1} << 31))),
        shift_(std::bit_width(value_ - 1)),
        multiplier_(static_cast<uint32_t>((((uint64_t{1} << shift_) - value_) << 32) / value_ + 1)) {}

  FUSEWRIGHT_HOST_DEVICE constexpr uint32_t value() const { return value_; }

  FUSEWRIGHT_HOST_DEVICE constexpr uint32_t quotient(uint32_t dividend) const {
    return (static_cast<uint32_t>(uint64_t{dividend} * multiplier_ >> 32) + dividend) >> shift_;
  }

 private:
  uint32_t value_;
  uint32_t shift_;
  uint32_t multiplier_;
};

FUSEWRIGHT_HOST_DEVICE constexpr uint32_t peel(uint32_t& index, const Divisor& extent) {
  const uint32_t outer = extent.quotient(index), coordinate = index - outer * extent.value();
  index = outer;
  return coordinate;
}

}  // namespace fusewright
