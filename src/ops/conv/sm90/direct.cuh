// What the direct convolution's kernels (direct.h) agree on.
#pragma once

#include <cuda.h>

#include "block/sm80/split/parts.cuh"
#include "ops/conv/sm90/direct.h"

namespace fusewright::sm90 {

// Low parts are kept this much too large, so that those of tiny values are not subnormal. No lift overflows.
inline constexpr float kLowLift = 0x1p10f;
// A warp's window, or a row of weights, is lifted as a whole if all of it is under the first.
inline constexpr float kFaint = 0x1p-40f, kFaintLift = 0x1p24f;

// For a value under 2^127.
__device__ __forceinline__ sm80::Parts split_lifting_low(float value) {
  const float high = __uint_as_float(__float_as_uint(value) + 0x1000 & ~0x1fff);
  return {__float_as_uint(high), __float_as_uint((value - high) * kLowLift)};
}

// For any value. An infinity goes into the low part, as in chunks.cuh.
__device__ __forceinline__ sm80::Parts split_any_lifting_low(float value) {
  if (!isfinite(value)) return {__float_as_uint(copysignf(1.0f, value)), __float_as_uint(value + value)};
  const sm80::Parts parts = sm80::split_by_bits(value);
  return {parts.high, __float_as_uint(__uint_as_float(parts.low) * kLowLift)};
}

// Which of a stage's channels wgmma takes for the `index`-th of a chunk. Lanes then read clear of each other.
template <class T>
__device__ __forceinline__ constexpr int channel_in_stage(int chunk, int index) {
  return sizeof(T) == 4 ? 2 * chunk + index % 2 + index / 2 * 4 : 8 * chunk + index;
}

struct DirectLaunch {
  CUtensorMap input;  // (x, channel, y, z, sample)
  ConvProblem problem;
  DirectPlan plan;
  DirectScratch scratch;
};

struct DirectTile {
  int channel_tile;
  int piece;  // the first of its two
  int x;      // of the input, under the middle tap
  int y;      // these two are the output's
  int z;
  int group;
  int sample;

  __device__ __forceinline__ DirectTile(const DirectPlan& plan, uint32_t index) {
    channel_tile = peel(index, plan.channel_tiles);
    const int across = peel(index, plan.tiles_x), down = peel(index, plan.tiles_y);
    z = peel(index, plan.slices), group = peel(index, plan.groups), sample = index;
    x = plan.first_x + across * plan.octets.value() * kOctet, y = down * plan.rows;
    piece = 2 * ((z * plan.tiles_y.value() + down) * plan.tiles_x.value() + across);
  }
};

// An octet's place in its tile. Warp w has octets 8 w to 8 w + 7.
struct OctetPlace {
  int x;
  int y;

  __device__ __forceinline__ OctetPlace(const DirectPlan& plan, uint32_t octet) {
    x = peel(octet, plan.octets) * kOctet, y = octet;
  }
};

}  // namespace fusewright::sm90
