// Passing values between the blocks of a cluster. Clusters exist from sm_90; for older targets this compiles
// to nothing, and planners never ask for one.
#pragma once

#include "block/sm80/instructions.cuh"
#include "block/vector.cuh"

namespace fusewright {

// Tells a block that what the others sent to its shared memory has landed. Sending and waiting take half the
// time of a cluster barrier, and a sender may exit at once. Lives in shared memory.
//
// One mailbox serves one exchange. Two that take turns serve any number, provided that each block needs the
// last delivery before it sends again: then no block can be two exchanges ahead.
class Mailbox {
 public:
  // All threads of the cluster, as early as they can. This block will receive `bytes` in each of `count`
  // neighbouring mailboxes. With kAfterWrites, mail lands after what the block has written so far.
  template <bool kAfterWrites = false>
  __device__ __forceinline__ void open(uint32_t bytes, int count = 1) {
#if __CUDA_ARCH__ >= 900
    for (int i = 0; i < count && threadIdx.x == 0; ++i) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(
                       shared_address(this + i))
                   : "memory");
    }
    __syncwarp();
    for (int i = 0; i < count && threadIdx.x == 0; ++i) this[i].expect(bytes);
    __syncwarp();
    if constexpr (kAfterWrites) {
      asm volatile("barrier.cluster.arrive.release;" ::: "memory");
    } else {
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
#endif
  }

  // All threads of the cluster, before any sends.
  __device__ __forceinline__ void wait_until_all_are_open() const {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
  }

  // One thread, after a delivery, for the next.
  __device__ __forceinline__ void expect(uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
#endif
  }

  // Writes 4, 8 or 16 bytes to where `place` lies in block `rank`.
  template <class Value>
  __device__ __forceinline__ void send(Value* place, uint32_t rank, const Value& value) const {
    static_assert(alignof(Value) == sizeof(Value));
#if __CUDA_ARCH__ >= 900
#define FUSEWRIGHT_SEND(vector, list, ...)                                                      \
  asm volatile(                                                                                 \
      "{ .reg .b32 place, barrier; mapa.shared::cluster.u32 place, %0, %2; "                    \
      "mapa.shared::cluster.u32 barrier, %1, %2; "                                              \
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes" vector ".b32 [place], " list \
      ", [barrier]; }" ::"r"(shared_address(place)),                                            \
      "r"(shared_address(this)), "r"(rank), __VA_ARGS__                                         \
      : "memory")
    const auto* words = reinterpret_cast<const uint32_t*>(&value);
    if constexpr (sizeof(Value) == 4) {
      FUSEWRIGHT_SEND("", "%3", "r"(words[0]));
    } else if constexpr (sizeof(Value) == 8) {
      FUSEWRIGHT_SEND(".v2", "{%3, %4}", "r"(words[0]), "r"(words[1]));
    } else {
      FUSEWRIGHT_SEND(".v4", "{%3, %4, %5, %6}", "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
    }
#undef FUSEWRIGHT_SEND
#endif
  }

  // `delivery` counts this mailbox's exchanges from 0.
  __device__ __forceinline__ void wait_for_delivery(uint32_t delivery = 0) const {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; "
        "}" ::"r"(shared_address(this)),
        "r"(delivery & 1)
        : "memory");
#endif
  }

 private:
  uint64_t barrier_;
};

}  // namespace fusewright
