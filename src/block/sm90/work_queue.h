#pragma once

#include "math/integer.h"

namespace fusewright::sm90 {

// The head of a queue (work_queue.cuh), which its items follow. An earlier kernel must zero all its words.
struct alignas(16) WorkQueue {
  uint32_t pushed;
  uint32_t popped;
  int unclaimed;

  static constexpr int64_t words(int64_t most_items) {
    return sizeof(WorkQueue) / sizeof(uint64_t) + most_items;
  }
  FUSEWRIGHT_HOST_DEVICE uint64_t* items() { return reinterpret_cast<uint64_t*>(this + 1); }
};

}  // namespace fusewright::sm90
