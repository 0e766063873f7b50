// What the operators share with the pybind11 module.
#pragma once

#include <atomic>

#include "../runtime/test_hooks.h"

namespace fusewright::bindings {

inline std::atomic<KernelSet> kernel_set{KernelSet::kFastest};
inline std::atomic<RedoCounters*> redo_counters{nullptr};
inline std::atomic<uint32_t> shuffle{0};
inline std::atomic<bool> names_routes{false};  // whether calls set last_route
inline thread_local const char* last_route = "";

}  // namespace fusewright::bindings
