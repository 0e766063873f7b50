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

  // Of a K-major operand without swizzle: rows are 16 bytes apart, and their next 16 bytes `to_next_chunk`.
  __device__ __forceinline__ uint64_t plain_descriptor(uint32_t offset, uint32_t to_next_chunk) const {
    constexpr uint64_t kToNextEightRows = uint64_t{8} << 32;
    return kToNextEightRows | (start_ + offset / 16 + (to_next_chunk / 16 << 16));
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

// clang-format off
#define FUSEWRIGHT_SUMS_8(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define FUSEWRIGHT_SUMS_64(i) \
  FUSEWRIGHT_SUMS_8(i), FUSEWRIGHT_SUMS_8(i + 8), FUSEWRIGHT_SUMS_8(i + 16), FUSEWRIGHT_SUMS_8(i + 24), \
  FUSEWRIGHT_SUMS_8(i + 32), FUSEWRIGHT_SUMS_8(i + 40), FUSEWRIGHT_SUMS_8(i + 48), FUSEWRIGHT_SUMS_8(i + 56)
#define FUSEWRIGHT_TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define FUSEWRIGHT_FIRST_60 \
  FUSEWRIGHT_TEN() FUSEWRIGHT_TEN(1) FUSEWRIGHT_TEN(2) FUSEWRIGHT_TEN(3) FUSEWRIGHT_TEN(4) FUSEWRIGHT_TEN(5)
#define FUSEWRIGHT_LIST_64 "{" FUSEWRIGHT_FIRST_60 "%60, %61, %62, %63}"
#define FUSEWRIGHT_LIST_128 \
  "{" FUSEWRIGHT_FIRST_60 FUSEWRIGHT_TEN(6) FUSEWRIGHT_TEN(7) FUSEWRIGHT_TEN(8) FUSEWRIGHT_TEN(9) FUSEWRIGHT_TEN(10) \
  FUSEWRIGHT_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}"

// d (64 x 2 kSums) = a (64 x 32 bytes) * b + (accumulate ? d : 0), both in shared memory. float means TF32.
// Warp w holds rows 16 w to 16 w + 15, as a row of mma's 16 x 8 atoms.
template <class T = __half, bool kKMajorA = true, bool kKMajorB = true, int kSums>
__device__ __forceinline__ void wgmma(float (&d)[kSums], uint64_t a, uint64_t b, bool accumulate) {
#define FUSEWRIGHT_INPUTS "l"(a), "l"(b), "r"(int{accumulate}), "n"(int{!kKMajorA}), "n"(int{!kKMajorB})
#define FUSEWRIGHT_WGMMA(types, majors_16, majors_32, majors_64, majors_128) \
  if constexpr (kSums == 16) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %18, 0; wgmma.mma_async.sync.aligned.m64n32" types " {" \
                 FUSEWRIGHT_TEN() "%10, %11, %12, %13, %14, %15}, %16, %17, p, 1, 1" majors_16 "; }" \
                 : FUSEWRIGHT_SUMS_8(0), FUSEWRIGHT_SUMS_8(8) : FUSEWRIGHT_INPUTS); \
  } else if constexpr (kSums == 32) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64" types " {" \
                 FUSEWRIGHT_TEN() FUSEWRIGHT_TEN(1) FUSEWRIGHT_TEN(2) "%30, %31}, %32, %33, p, 1, 1" majors_32 "; }" \
                 : FUSEWRIGHT_SUMS_8(0), FUSEWRIGHT_SUMS_8(8), FUSEWRIGHT_SUMS_8(16), FUSEWRIGHT_SUMS_8(24) \
                 : FUSEWRIGHT_INPUTS); \
  } else if constexpr (kSums == 64) { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128" types " " \
                 FUSEWRIGHT_LIST_64 ", %64, %65, p, 1, 1" majors_64 "; }" : FUSEWRIGHT_SUMS_64(0) : FUSEWRIGHT_INPUTS); \
  } else { \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256" types " " \
                 FUSEWRIGHT_LIST_128 ", %128, %129, p, 1, 1" majors_128 "; }" \
                 : FUSEWRIGHT_SUMS_64(0), FUSEWRIGHT_SUMS_64(64) : FUSEWRIGHT_INPUTS); \
  }
  if constexpr (std::is_same_v<T, float>) {
    static_assert(kKMajorA && kKMajorB);
    FUSEWRIGHT_WGMMA("k8.f32.tf32.tf32", "", "", "", "")
  } else if constexpr (std::is_same_v<T, __half>) {
    FUSEWRIGHT_WGMMA("k16.f32.f16.f16", ", %19, %20", ", %35, %36", ", %67, %68", ", %131, %132")
  } else {
    FUSEWRIGHT_WGMMA("k16.f32.bf16.bf16", ", %19, %20", ", %35, %36", ", %67, %68", ", %131, %132")
  }
}

// The same in float16, with `a` in registers as mma takes it and a K-major `b`.
__device__ __forceinline__ void wgmma(float (&d)[64], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
               FUSEWRIGHT_LIST_64 ", {%64, %65, %66, %67}, %68, p, 1, 1, 0; }"
               : FUSEWRIGHT_SUMS_64(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}));
}
// clang-format on

}  // namespace fusewright::sm90
