// What the operators share with the pybind11 module.
#pragma once

#include <atomic>

#include "fusewright/core.h"

namespace fusewright::bindings {

inline std::atomic<KernelSet> kernel_set{KernelSet::kFastest};
inline std::atomic<void*> redo_counters{nullptr};
inline std::atomic<bool> names_routes{false};  // whether calls set last_route
inline thread_local const char* last_route = "";

}  // namespace fusewright::bindings
