// Hands finished 16-bit results to TMA, which writes them while the warp goes on.
//
// A box is one warp's 16 rows by 64 columns, in the 128-byte swizzle. A warp fills its two buffers in turn,
// and its first lane issues the stores and waits for them. Warps synchronise with nobody else.
#pragma once

#include "block/sm90/pipeline.cuh"
#include "block/vector.cuh"

namespace fusewright::sm90 {

template <class T>
class BoxStore {
 public:
  static constexpr int kRows = 16, kColumns = 64;
  using Buffers = T[2][kRows][kColumns];  // aligned to 1024 bytes

  __device__ __forceinline__ explicit BoxStore(Buffers& buffers) : buffers_(buffers) {}

  // `results` are in wgmma's layout. What lies beyond the tensor is dropped.
  __device__ __forceinline__ void store(const float (&results)[32], const CUtensorMap& map,
                                        const int (&corner)[4]) {
    const auto box = buffers_[next_ ^= 1];
    const int row = lane_index() % kRows;
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<1>());
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto rounded = Vector<T, 8>::from_floats(results + 8 * i);
      store_matrices(box[row] + ((2 * i + lane_index() / kRows) ^ row % 8) * 8,
                     reinterpret_cast<const uint32_t (&)[4]>(rounded));
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (lane_index() == 0) {
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &map, corner, box);
      ptx::cp_async_bulk_commit_group();
    }
  }

  // Before the block exits.
  __device__ __forceinline__ void finish() const { ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>()); }

 private:
  Buffers& buffers_;
  int next_ = 0;
};

}  // namespace fusewright::sm90
