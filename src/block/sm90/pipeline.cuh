// The frame of a warp-specialised kernel: a producer feeds two consumer warpgroups through a ring of
// shared-memory slots.
//
// Each slot has two mbarriers. `full` completes when the copies into it have landed. `empty` completes when
// every warp that reads it has let go, in every block of the cluster, because the blocks multicast into each
// other's slots. One lane speaks for its warp in the other block, so only wgmma may read what is multicast.
// The cluster meets once, after the barriers are set up. A producer stays until all its
// slots are free, so that no block exits while another may still signal it.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "block/reduce.cuh"
#include "block/sm90/instructions.cuh"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {

namespace ptx = cuda::ptx;

inline constexpr int kConsumers = 2;
inline constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;

__device__ __forceinline__ int cluster_size() { return ptx::get_sreg_cluster_nctarank(); }
__device__ __forceinline__ int cluster_rank() { return ptx::get_sreg_cluster_ctarank(); }

__device__ __forceinline__ void wait_for_phase(uint64_t* barrier, uint32_t parity) {
  while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {
  }
}

__device__ __forceinline__ void arrive(uint64_t* barrier) {
  static_cast<void>(ptx::mbarrier_arrive(barrier));
}

template <int kSlots>
struct RingBarriers {
  uint64_t full[kSlots];
  uint64_t empty[kSlots];
  uint64_t turn[kConsumers];
};

// A position in the ring. Producer and consumers each walk their own.
template <int kSlots>
class Ring {
 public:
  __device__ __forceinline__ explicit Ring(RingBarriers<kSlots>& barriers) : barriers_(&barriers) {}

  __device__ __forceinline__ int slot() const { return slot_; }

  __device__ __forceinline__ void advance() {
    if (++slot_ == kSlots) slot_ = 0, lap_ ^= 1;
  }

  __device__ __forceinline__ void skip(int slots) {
    lap_ ^= (slot_ + slots) / kSlots & 1;
    slot_ = (slot_ + slots) % kSlots;
  }

  __device__ __forceinline__ void wait_until_empty() const {
    wait_for_phase(&barriers_->empty[slot_], lap_ ^ 1);
  }

  // Producer: waits until the slot is free, and returns the barrier on which `bytes` of copies must complete.
  __device__ __forceinline__ uint64_t* acquire(uint32_t bytes) const {
    wait_until_empty();
    uint64_t* full = &barriers_->full[slot_];
    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, full, bytes);
    return full;
  }

  // Each thread of a producer that writes the slot itself: it has done its share.
  __device__ __forceinline__ void publish() const {
    ptx::fence_proxy_async(ptx::space_shared);
    arrive(&barriers_->full[slot_]);
  }

  // Producer: waits until every slot is free.
  __device__ __forceinline__ void drain() {
    for (int i = 0; i < kSlots; ++i, advance()) wait_until_empty();
  }

  __device__ __forceinline__ void wait_until_full() const { wait_for_phase(&barriers_->full[slot_], lap_); }

  // Whether the next slot is full already. Asking early takes the barrier's latency off the critical path.
  __device__ __forceinline__ bool is_next_full() const {
    Ring next = *this;
    next.advance();
    return ptx::mbarrier_test_wait_parity(&barriers_->full[next.slot_], next.lap_);
  }

  // Consumer: the calling warp has finished with `slot`. Here each lane says so itself, which takes no longer
  // and lets compute-sanitizer follow.
  __device__ __forceinline__ void release(int slot) const {
    __syncwarp();
    arrive(&barriers_->empty[slot]);
    if (lane_index() == 0 && cluster_size() > 1) arrive_in_block(&barriers_->empty[slot], cluster_rank() ^ 1);
  }

 private:
  RingBarriers<kSlots>* barriers_;
  int slot_ = 0;
  uint32_t lap_ = 0;
};

// The two consumers take turns at the tensor cores, so that one's other work hides behind the other's
// products. Consumer 0 has the first.
class Turns {
 public:
  __device__ __forceinline__ Turns(uint64_t (&barriers)[kConsumers], int consumer, int taken = 0)
      : barriers_(barriers), consumer_(consumer), parity_((consumer == 0) ^ (taken & 1)) {}

  __device__ __forceinline__ void wait() {
    wait_for_phase(&barriers_[consumer_], parity_);
    parity_ ^= 1;
  }

  __device__ __forceinline__ void pass() const {
    if (lane_index() == 0) arrive(&barriers_[consumer_ ^ 1]);
  }

 private:
  uint64_t* barriers_;
  int consumer_;
  uint32_t parity_;
};

__device__ __forceinline__ void sync_consumer(int consumer) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + consumer), "n"(kWarpgroupSize) : "memory");
}

// Once would do, but racecheck then takes the first loads after it for races. Only rare routes come here.
__device__ __forceinline__ void sync_all_consumers() {
  asm volatile("bar.sync %0, %1; bar.sync %0, %1;" ::"n"(1 + kConsumers), "n"(kConsumers * kWarpgroupSize)
               : "memory");
}

template <int kVoters>
__device__ __forceinline__ bool any_at_barrier(int name, bool flag) {
  int result;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.or.pred p, %2, %3, p; selp.b32 %0, 1, 0, p; }"
               : "=r"(result)
               : "r"(int{flag}), "r"(name), "n"(kVoters)
               : "memory");
  return result;
}

// The same barrier as `sync_consumer`, as a vote.
__device__ __forceinline__ bool any_in_consumer(int consumer, bool flag) {
  return any_at_barrier<kWarpgroupSize>(1 + consumer, flag);
}

__device__ __forceinline__ bool any_in_all_consumers(bool flag) {
  return any_at_barrier<kConsumers * kWarpgroupSize>(1 + kConsumers, flag);
}

// Copies a box to this block's shared memory or, `to_pair`, to the same place in both blocks of the cluster.
__device__ __forceinline__ void copy_box(void* target, const CUtensorMap& map, const int (&corner)[4],
                                         uint64_t* full, bool to_pair = false) {
  if (to_pair) {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, &map, corner, full,
                              uint16_t{0b11});
  } else {
    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, target, &map, corner, full);
  }
}

__device__ __forceinline__ void copy_bytes(void* target, const void* source, uint32_t bytes, uint64_t* full,
                                           bool to_pair = false) {
  if (to_pair) {
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, target, source, bytes, full, uint16_t{0b11});
  } else {
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, target, source, bytes, full);
  }
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Runs `produce(ring)` in kProducers threads: one, one of each warp, or all of a warpgroup, which then fill
// each slot together. Runs `consume(ring, consumer)` in each consumer warpgroup, whose threads have
// kRegisters. `reading_warps` of a block release each slot.
template <int kProducers = 1, int kRegisters = 232, int kSlots, class Produce, class Consume>
__device__ __forceinline__ void run_roles(RingBarriers<kSlots>& barriers, int reading_warps, Produce produce,
                                          Consume consume) {
  constexpr bool kAllProduce = kProducers == kWarpgroupSize;
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < kSlots; ++slot) {
      ptx::mbarrier_init(&barriers.full[slot], kAllProduce ? kProducers : 1);
      ptx::mbarrier_init(&barriers.empty[slot], reading_warps * (kWarpSize + cluster_size() - 1));
    }
    for (uint64_t& turn : barriers.turn) ptx::mbarrier_init(&turn, kConsumerWarps / kConsumers);
    ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
  }
  __syncthreads();
  if (cluster_size() > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  const int warpgroup = warpgroup_index();
  if (warpgroup == kConsumers) {
    static_assert(kProducers == 1 || kProducers == kWarpgroupSize / kWarpSize || kAllProduce);
    shrink_registers<3 * 168 - kConsumers * kRegisters>();
    wait_for_previous_kernel();
    if (kProducers == 1 ? threadIdx.x == kConsumers * kWarpgroupSize : kAllProduce || lane_index() == 0) {
      Ring<kSlots> ring(barriers);
      produce(ring);
      ring.drain();
    }
    asm volatile("exit;");  // with a return, this code lands last, where it is slowest to fetch
  }
  grow_registers<kRegisters>();
  wait_for_previous_kernel();
  consume(Ring<kSlots>(barriers), warpgroup);
}

}  // namespace fusewright::sm90
