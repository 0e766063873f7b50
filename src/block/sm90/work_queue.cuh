// Items of work that any block of a persistent kernel may take from any other, through device memory.
//
// Nobody waits for a block that may not be running. A taker leaves once the queue is empty, so whoever adds
// an item must also come to take. Who takes which is chance, and so must not matter to the results.
#pragma once

#include <cuda/atomic>

#include "block/sm90/work_queue.h"

namespace fusewright::sm90 {

template <class T>
__device__ __forceinline__ auto shared_by_blocks(T& value) {
  return cuda::atomic_ref<T, cuda::thread_scope_device>(value);
}

// An item is not zero, and refers to nothing that this kernel has written.
__device__ __forceinline__ void push(WorkQueue& queue, uint64_t item) {
  shared_by_blocks(queue.items()[atomicAdd(&queue.pushed, 1)]).store(item, cuda::memory_order_relaxed);
  atomicAdd(&queue.unclaimed, 1);
}

// It may be negative for a moment.
__device__ __forceinline__ int unclaimed_items(WorkQueue& queue) {
  return shared_by_blocks(queue.unclaimed).load(cuda::memory_order_relaxed);
}

// Zero if there is none.
__device__ __forceinline__ uint64_t pop(WorkQueue& queue) {
  while (unclaimed_items(queue) > 0) {
    if (atomicSub(&queue.unclaimed, 1) > 0) {
      const auto slot = shared_by_blocks(queue.items()[atomicAdd(&queue.popped, 1)]);
      while (true) {  // a running thread is about to store it
        if (const uint64_t item = slot.load(cuda::memory_order_relaxed)) return item;
      }
    }
    atomicAdd(&queue.unclaimed, 1);  // the claim may have hidden a new item from others, so look again
  }
  return 0;
}

}  // namespace fusewright::sm90
