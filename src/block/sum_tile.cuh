#pragma once

#include "block/reduce.cuh"
#include "block/vector.cuh"

namespace fusewright {

// A block's finished sums in shared memory. The padding keeps both their writing, from mma's layout, and
// their reading free of bank conflicts.
template <int kColumns>
struct SumTile {
  static constexpr int kStride = kColumns + 8;

  float* data;

  static constexpr int bytes(int rows) { return rows * kStride * sizeof(float); }

  __device__ __forceinline__ float* at(int row, int column) const { return data + row * kStride + column; }

  // A warp's row of mma's 16 x 8 atoms.
  template <int kCount>
  __device__ __forceinline__ void store_atoms(const float (&sums)[kCount], int row, int column) const {
    const unsigned lane = fresh_thread_index() % kWarpSize;
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      *reinterpret_cast<float2*>(at(row + lane / 4 + i / 2 % 2 * 8, column + i / 4 * 8 + lane % 4 * 2)) = {
          sums[i], sums[i + 1]};
  }

  __device__ __forceinline__ void read(int row, int column, float* sums) const {
    Vector<float, 4>::load(at(row, column)).to_floats(sums);
  }
};

}  // namespace fusewright
