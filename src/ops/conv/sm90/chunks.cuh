// The 16-byte chunks of input channels that Hopper's convolutions multiply. Elements are only moved or
// rounded, so the two 16-bit types share their code.
#pragma once

#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "block/sm80/split/parts.cuh"
#include "block/vector.cuh"
#include "ops/conv/problem.h"

namespace fusewright::sm90 {

// What some values of an operand hold. The first three matter only to split float32.
enum Holds : uint32_t {
  kTiny = 1,      // too small for TF32 parts as they are
  kOrdinary = 2,  // large enough to make the errors of tiny neighbours harmless
  kHuge = 4,      // large enough to make those of tiny factors count
  kNonFinite = 8,
};

// For the values that Veltkamp's split would overflow on. An infinity goes into the low part, beside a 1 of
// its sign. It then meets only the other operand's high part, which has that operand's sign.
__device__ __forceinline__ sm80::Parts split_any(float value) {
  if (!isfinite(value)) return {__float_as_uint(copysignf(1.0f, value)), __float_as_uint(value + value)};
  return sm80::split_by_bits(value);
}

// Rounds float32 to TF32, or splits it into two such parts. The low part goes `to_low` chunks on. Returns
// what it split.
template <class Bits>
__device__ __forceinline__ uint32_t put(Chunk chunk, Chunk* target, int parts, int64_t to_low, bool exists) {
  uint32_t smallest = ~0u;
  float largest = 0.0f;
  if (sizeof(Bits) == 4 && parts == 2) {
    Chunk high, low;
    const auto split_each = [&](auto split) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const sm80::Parts own = split(__uint_as_float(chunk.elements[i]));
        high.elements[i] = own.high, low.elements[i] = own.low;
      }
    };
    split_each([](float value) { return sm80::split_float(value, 1.0f); });
    float sum_of_lows = 0.0f;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      smallest = min(smallest, order_of_magnitude(__uint_as_float(chunk.elements[i])));
      largest = fmaxf(largest, fabsf(__uint_as_float(chunk.elements[i])));
      sum_of_lows += __uint_as_float(low.elements[i]);
    }
    if (!isfinite(sum_of_lows)) split_each([](float value) { return split_any(value); });
    chunk = high;
    if (exists) target[to_low] = low;
  } else if (sizeof(Bits) == 4) {
#pragma unroll
    for (uint32_t& word : chunk.elements) word = sm80::round_to_tf32(word);
  }
  if (exists) *target = chunk;
  return (smallest < order_of_magnitude(sm80::kSmallestSplit)) * kTiny | (largest > 0x1p-80f) * kOrdinary |
         (largest > 0x1p20f) * kHuge;
}

// The chunk of input channels from `channel` on at a position of one slice, or zeros if that is outside.
template <class Bits>
__device__ __forceinline__ Chunk input_chunk(const ConvProblem& problem, const Bits* image, int channel,
                                             int y, int x, bool is_dense) {
  const ImageStrides& strides = problem.input_strides;
  const int count =
      is_inside(y, problem.y.input) && is_inside(x, problem.x.input) ? problem.in_channels - channel : 0;
  const Bits* source = image + strides.offset(0, y, x) + channel * strides.channel;
  if (!is_dense) return gather(source, strides.channel, count);
  return count > 0 ? *reinterpret_cast<const Chunk*>(source) : Chunk{};
}

template <class Bits>
__device__ __forceinline__ const Bits* weight_at(const ConvProblem& problem, int group, int in_channel,
                                                 int out_channel, int z, int y, int x) {
  const ImageStrides& strides = problem.weight_strides;
  return static_cast<const Bits*>(problem.weight) + group * problem.weight_group_stride +
         in_channel * strides.outer + out_channel * strides.channel + strides.offset(z, y, x);
}

// As `input_chunk`, for the weights of one output channel and tap. A tap of -1 is outside.
template <class Bits>
__device__ __forceinline__ Chunk weight_chunk(const ConvProblem& problem, int group, int in_channel,
                                              int out_channel, int z, int y, int x) {
  const bool exists = out_channel < problem.out_channels && z >= 0 && y >= 0 && x >= 0;
  return gather(weight_at<Bits>(problem, group, in_channel, out_channel, z, y, x),
                problem.weight_strides.outer, exists ? problem.in_channels - in_channel : 0);
}

}  // namespace fusewright::sm90
