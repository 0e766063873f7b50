// The 16-byte chunks of input channels that Hopper's convolutions multiply. Elements are only moved or
// rounded, so the two 16-bit types share their code.
#pragma once

#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "block/sm80/split.cuh"
#include "block/vector.cuh"
#include "ops/conv_transpose/problem.h"

namespace fusewright::sm90 {

// Rounds float32 to TF32, or splits it into two such parts. Called by whole warps. The low part goes `to_low`
// chunks on.
template <class Bits>
__device__ __forceinline__ void put(Chunk chunk, Chunk* target, int parts, int64_t to_low, bool exists) {
  if (sizeof(Bits) == 4 && parts == 2) {
    Chunk low;
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      largest = max(largest, chunk.elements[i] & 0x7fffffff);
      sm80::split_float(chunk.elements[i], chunk.elements[i], low.elements[i]);
    }
    // Where all neighbours are too small to split, a NaN sends their outputs to the exact route.
    if (__reduce_max_sync(kAllLanes, largest) < sm80::kBitsOfSmallestSplit && largest > 0)
      low.elements[0] = 0x7fffffff;
    if (exists) target[to_low] = low;
  } else if (sizeof(Bits) == 4) {
#pragma unroll
    for (uint32_t& word : chunk.elements) word = sm80::round_to_tf32(word);
  }
  if (exists) *target = chunk;
}

// The chunk of input channels from `channel` on at a position of the image, or zeros if that is outside.
template <class Bits>
__device__ __forceinline__ Chunk input_chunk(const ConvProblem& problem, const Bits* image, int channel,
                                             int y, int x, bool is_dense) {
  const ImageStrides& strides = problem.input_strides;
  const int count =
      is_inside(y, problem.y.input) && is_inside(x, problem.x.input) ? problem.in_channels - channel : 0;
  const Bits* source = image + y * strides.y + x * strides.x + channel * strides.channel;
  if (!is_dense) return gather(source, strides.channel, count);
  return count > 0 ? *reinterpret_cast<const Chunk*>(source) : Chunk{};
}

// Likewise for the weights of one output channel and tap. A tap of -1 is outside.
template <class Bits>
__device__ __forceinline__ Chunk weight_chunk(const ConvProblem& problem, int group, int in_channel,
                                              int out_channel, int y, int x) {
  const ImageStrides& strides = problem.weight_strides;
  const Bits* source = static_cast<const Bits*>(problem.weight) + group * problem.weight_group_stride +
                       in_channel * strides.outer + out_channel * strides.channel + y * strides.y +
                       x * strides.x;
  const bool exists = out_channel < problem.out_channels && y >= 0 && x >= 0;
  return gather(source, strides.outer, exists ? problem.in_channels - in_channel : 0);
}

}  // namespace fusewright::sm90
