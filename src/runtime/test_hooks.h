// The ways in which tests and the fitter steer and watch a call. They are not part of the interface.
#pragma once

#include <cstdint>

#include "planner/estimate.h"

namespace fusewright {

// How often the float32 kernel for Hopper could not trust its sums. Its tile here is one warp's 16 x 128.
struct RedoCounters {
  unsigned long long tiles;
  unsigned long long redone_tiles;
  unsigned long long redone_sums;  // single ones, in tiles that were not redone
};

// What Context::reserved points to in our own tests.
struct TestHooks {
  RedoCounters* counters = nullptr;  // in device memory
  uint32_t candidate = 0;            // the number of one to force: see planner/prepared.h
  const Device* card = nullptr;      // stands in for the current one; then nothing is launched
  bool is_simulated = false;  // the library was linked against tests/simulator, and takes the CPU's tensors

  // A query tells this of each candidate, and under number 0 of stock's.
  void (*list)(uint32_t number, const char* route, const Estimate& estimate,
               const char* (*name_of)(CostClass)) = nullptr;
};

inline TestHooks hooks_of(const Context& context) {
  return context.reserved ? *static_cast<const TestHooks*>(context.reserved) : TestHooks{};
}

}  // namespace fusewright
