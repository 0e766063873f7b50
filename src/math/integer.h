#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define FUSEWRIGHT_HOST_DEVICE __host__ __device__ __attribute__((always_inline))
#else
#define FUSEWRIGHT_HOST_DEVICE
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

}  // namespace fusewright
