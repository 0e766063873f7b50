// Named wrappers for the sm_80 instructions that libcu++ does not expose.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace fusewright {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

namespace sm80 {

// Copies the first `bytes` of 16 and zeroes the rest. With none to copy, `source` is not read.
__device__ __forceinline__ void copy_async_16(void* target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(bytes));
}

__device__ __forceinline__ void copy_async_4(void* target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(target)), "l"(source),
               "r"(bytes));
}

// Copies one value. cp.async takes none of two bytes, so those are copied at once.
template <class Value>
__device__ __forceinline__ void copy_async(Value* target, const Value* source) {
  if constexpr (sizeof(Value) == 2) {
    *target = *source;
  } else if constexpr (sizeof(Value) == 16) {
    copy_async_16(target, source, 16);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(target)), "l"(source),
                 "n"(sizeof(Value)));
  }
}

// For data that is read for the last time, which L2 should then give up before any other.
__device__ __forceinline__ void copy_async_16_last_use(void* target, const void* source) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
      "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, policy; }" ::"r"(shared_address(target)),
      "l"(source));
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// Four 8 x 16-byte matrices; lanes 8j to 8j + 7 give the addresses of the rows of matrix j.
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)));
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(row)));
}

__device__ __forceinline__ uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

// c (16 x 8) += a (16 rows of 32 bytes) * b (8 rows of 32 bytes). T = float multiplies as TF32.
template <class T>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], const uint32_t* b) {
#define FUSEWRIGHT_MMA(instruction)                                                  \
  asm(instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, float>) {
    FUSEWRIGHT_MMA("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32");
  } else if constexpr (std::is_same_v<T, __half>) {
    FUSEWRIGHT_MMA("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32");
  } else {
    FUSEWRIGHT_MMA("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32");
  }
#undef FUSEWRIGHT_MMA
}

}  // namespace sm80
}  // namespace fusewright
