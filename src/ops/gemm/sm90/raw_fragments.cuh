// float32 values of A, from the boxes that TMA put into shared memory to the lanes that split them.
#pragma once

#include "block/reduce.cuh"
#include "block/sm90/split/half_parts.cuh"
#include "ops/gemm/sm90/plan.h"

namespace fusewright::sm90 {

inline constexpr int kSteps = kStageDepth / 16;
inline constexpr int kBoxBytes = 32 * kStageDepth * sizeof(float);  // TMA's lines are 32 floats

// One lane's share of A in kCount steps of a stage: 4 values a step of each of two rows, in the order of
// mma's fragments. Taking rows 2 g and 2 g + 1 where mma has g and g + 8 makes both major orders 8-byte loads
// without conflicts.
template <bool kKMajor, int kCount = kSteps>
struct RawFragments {
  float values[2][4 * kCount];

  // K-major, the tile is two boxes of 128 rows by 32 of K. Otherwise it is four of 64 of K by 32 rows.
  __device__ __forceinline__ RawFragments(const char* tile, int warp_row, int first_step = 0) {
    const unsigned lane = fresh_thread_index() % kWarpSize;
    const int row = warp_row + lane / 4 * 2;
    const auto pair_at = [](const char* box, int line, int position) {
      return *reinterpret_cast<const float2*>(box + line * 128 + ((position % 32 * 4) ^ (line % 8 * 16)));
    };
#pragma unroll
    for (int i = 0; i < 4 * kCount; i += 2) {
      const unsigned first_k = 16 * first_step + 4 * i, k = first_k + lane % 4 * 2;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if constexpr (kKMajor) {
          const float2 pair = pair_at(tile + first_k / 32 * 2 * kBoxBytes, row + j, k);
          values[j][i] = pair.x, values[j][i + 1] = pair.y;
        } else {
          const float2 pair = pair_at(tile + row / 32 * kBoxBytes + first_k * 128, k % 8 + j, row);
          values[0][i + j] = pair.x, values[1][i + j] = pair.y;
        }
      }
    }
  }

  template <class Scale>
  __device__ __forceinline__ void split(const Scale (&scales)[2], uint32_t (&high)[kSteps][4],
                                        uint32_t (&low)[kSteps][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const float* pair = &values[i % 2][i / 2 * 2];
      scales[i % 2].split(pair[0], pair[1], high[i / 4][i % 4], low[i / 4][i % 4]);
    }
  }

  // Of the whole row, which four lanes share.
  __device__ __forceinline__ float largest(int row) const {
    float halves[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) halves[i % 2] = larger_magnitude(halves[i % 2], values[row][i]);
    float result = larger_magnitude(halves[0], halves[1]);
    result = larger_magnitude(result, __shfl_xor_sync(kAllLanes, result, 1));
    return larger_magnitude(result, __shfl_xor_sync(kAllLanes, result, 2));
  }
};

}  // namespace fusewright::sm90
