// Named wrappers for the sm_90a instructions that libcu++ does not expose: wgmma and its companions.
#pragma once

#include "block/sm80/instructions.cuh"

namespace fusewright::sm90 {

inline constexpr int kWarpgroupSize = 128;

// The shuffle shows the compiler that a branch on this does not split warps.
__device__ __forceinline__ int warpgroup_index() {
  return __shfl_sync(0xffffffffu, threadIdx.x / kWarpgroupSize, 0);
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Arrives on `barrier` in block `rank` of the cluster.
__device__ __forceinline__ void arrive_in_block(uint64_t* barrier, uint32_t rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
      "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(barrier)),
      "r"(rank)
      : "memory");
}

// Four 8 x 16-byte matrices in mma's layout; lanes 8j to 8j + 7 give the addresses of the rows of matrix j.
__device__ __forceinline__ void store_matrices(void* row, const uint32_t (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])
               : "memory");
}

// A 16-bit operand of wgmma in shared memory: blocks of 64 rows by 64 of K, each 64 lines of 128 bytes in the
// 128-byte swizzle. A line is a row if the operand is K-major, and a value of k if it is not.
inline constexpr int kBlockBytes = 64 * 128;

// A place in shared memory, in the 16-byte units of wgmma's descriptors.
class OperandBase {
 public:
  // The shuffle shows the compiler that all lanes agree, which keeps descriptors in uniform registers.
  __device__ __forceinline__ explicit OperandBase(const void* blocks)
      : start_(__shfl_sync(0xffffffffu, (shared_address(blocks) & 0x3ffff) / 16, 0)) {}

  __device__ __forceinline__ OperandBase plus(int bytes) const {
    OperandBase moved = *this;
    moved.start_ += static_cast<uint32_t>(bytes) / 16;
    return moved;
  }

  // Of the operand that starts `offset` bytes on, at its `step`-th 16 of K.
  template <bool kKMajor>
  __device__ __forceinline__ uint64_t descriptor(int offset, int step) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kToNextEightLines = uint64_t{8 * 128 / 16} << 32;
    constexpr uint32_t kToNextBlock = (kKMajor ? 1 : kBlockBytes / 16) << 16;  // unused if K-major
    return kSwizzle128 | kToNextEightLines |
           (start_ + kToNextBlock + (offset + step * (kKMajor ? 32 : 16 * 128)) / 16);
  }

  // Of an operand without swizzle, in pieces of 8 lines of 16 bytes. K-major, its rows are such lines.
  __device__ __forceinline__ uint64_t plain_descriptor(uint32_t offset, uint32_t to_next_along_k,
                                                       uint32_t to_next_rows = 128) const {
    return uint64_t{to_next_rows / 16} << 32 | (start_ + offset / 16 + (to_next_along_k / 16 << 16));
  }

 private:
  uint32_t start_;
};

__device__ __forceinline__ uint64_t moved(uint64_t descriptor, int bytes) {
  return (descriptor & ~uint64_t{0} << 32) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kStillPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Keeps the compiler from moving reads or writes of these registers across a wgmma fence or wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (uint32_t& value : registers) asm volatile("" : "+r"(value)::"memory");
}

template <class T>
struct PtxName {
  static constexpr char kText[] = "f16";
};

template <>
struct PtxName<__nv_bfloat16> {
  static constexpr char kText[] = "bf16";
};

// `wgmma` for each width. The build makes it from wgmma.inc.in.
#include "block/sm90/wgmma.inc"

}  // namespace fusewright::sm90
