// Turns a warp's sums from wgmma's layout into whole vectors of the output, through shared memory.
//
// A piece is 16 rows by eight 16-byte vectors of T. After it is staged, lane l holds vector l % 8 of rows
// l / 8, l / 8 + 4 and so on, so that a warp stores whole 128-byte lines. Each warp has a buffer of its own
// and synchronises with nobody else. The swizzles keep every access free of bank conflicts.
#pragma once

#include "block/reduce.cuh"
#include "block/vector.cuh"

namespace fusewright::sm90 {

template <class T>
struct alignas(16) Staging {
  static constexpr int kRows = 16;
  static constexpr int kWidth = kVectorWidth<T>;
  static constexpr int kColumns = 8 * kWidth;
  // The float32 kernel gives lane 4 g rows 2 g and 2 g + 1 of its atoms, instead of g and g + 8.
  static constexpr bool kRowsArePaired = kIsFloat<T>;

  float data[kRows * kColumns];

  __device__ __forceinline__ void put(const float* sums, int lane = lane_index()) {
    const int group = lane / 4;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const int half = i / 2 % 2, row = kRowsArePaired ? 2 * group + half : group + 8 * half;
      *reinterpret_cast<float2*>(at(row, i / 4 * 8 + lane % 4 * 2)) = {sums[i], sums[i + 1]};
    }
  }

  __device__ __forceinline__ void get(float (&values)[4 * kWidth], int lane = lane_index()) {
#pragma unroll
    for (int i = 0; i < 4 * kWidth; i += 4) {
      Vector<float, 4>::load(at(lane / 8 + i / kWidth * 4, lane % 8 * kWidth + i % kWidth))
          .to_floats(values + i);
    }
  }

  // For float32 sums whose rows are the output's columns: stages a piece as 32 rows of 16.
  __device__ __forceinline__ void put_transposed(const float* sums, int lane) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      if (i % 4 >= 2) continue;
      const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
      *reinterpret_cast<float2*>(at_transposed(row, lane / 4 * 2)) = {sums[i], sums[i + 2]};
    }
  }

  // Lane l gets vector l % 4 of rows l / 4, l / 4 + 8 and so on.
  __device__ __forceinline__ void get_transposed(float (&values)[16], int lane) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Vector<float, 4>::load(at_transposed(lane / 4 + 8 * i, lane % 4 * 4)).to_floats(values + 4 * i);
    }
  }

 private:
  __device__ __forceinline__ float* at(int row, int column) {
    const int group = kRowsArePaired ? row / 2 : row;
    return data + row * kColumns + (column ^ (group % 4 * 8) ^ (column / 32 * 4));
  }

  __device__ __forceinline__ float* at_transposed(int row, int column) {
    return data + ((row * kRows + column) ^ (row / 2 % 4 * 8));
  }
};

// Calls `body(index)` with a run-time index below kCount turned into a constant, so that it can pick
// registers. One branch is always taken, or what they write would count as live all the way back.
template <int kCount, class Body>
__device__ __forceinline__ void with_constant(int index, Body body) {
  if constexpr (kCount > 1) {
    if (index != kCount - 1) return with_constant<kCount - 1>(index, body);
  }
  body(kCount - 1);
  asm volatile("// %0" ::"n"(kCount)
               : "memory");  // keeps the branches from being merged into an indexed access
}

}  // namespace fusewright::sm90
