// Passing values between the blocks of a cluster. Clusters exist from sm_90; for older targets this compiles
// to nothing, and planners never ask for one.
#pragma once

#include "block/sm80/instructions.cuh"
#include "block/vector.cuh"

namespace fusewright {

// Tells a block that what the others sent to its shared memory has landed. Sending and waiting take half the
// time of a cluster barrier, and a sender may exit at once. Lives in shared memory, and serves one exchange.
class Mailbox {
 public:
  // All threads of the cluster, as early as they can. This block will receive `bytes`.
  __device__ __forceinline__ void open(uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; "
          "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(&barrier_)),
          "r"(bytes)
          : "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  // All threads of the cluster, before any sends.
  __device__ __forceinline__ void wait_until_all_are_open() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  // Writes 16 bytes to where `place` lies in block `rank`.
  template <class Value>
  __device__ __forceinline__ void send(Value* place, uint32_t rank, const Value& value) const {
    static_assert(sizeof(Value) == 16 && alignof(Value) == 16);
#if __CUDA_ARCH__ >= 900
    const auto& words = reinterpret_cast<const uint4&>(value);
    asm volatile(
        "{ .reg .b32 place, barrier; mapa.shared::cluster.u32 place, %0, %2; "
        "mapa.shared::cluster.u32 barrier, %1, %2; "
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [place], {%3, %4, %5, %6}, "
        "[barrier]; }" ::"r"(shared_address(place)),
        "r"(shared_address(&barrier_)), "r"(rank), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
#endif
  }

  __device__ __forceinline__ void wait_for_delivery() const {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0; @!done bra again; "
        "}" ::"r"(shared_address(&barrier_))
        : "memory");
#endif
  }

 private:
  uint64_t barrier_;
};

}  // namespace fusewright
