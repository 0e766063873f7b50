// What planners know about a GPU. It is a plain value, so tests can describe cards that they do not have.
#pragma once

#include "fusewright/core.h"

namespace fusewright {

inline constexpr int kMaxCluster = 8;  // the largest that needs no opt-in

struct Device {
  int ordinal = 0;
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  bool dependent_launch = false;  // a kernel may start before the one ahead of it ends
  bool hopper = false;            // the sm_90a kernels can run
};

// How many clusters run together if each block needs an SM. A cluster stays within one group of 16 or 18 SMs,
// so the large ones leave some over.
constexpr int clusters_at_once(const Device& device, int size) {
  const int used = size <= 2 ? 12 : size <= 4 || size == kMaxCluster ? 11 : 10;  // of every 12
  return device.multiprocessors * used / 12 / size + (device.multiprocessors < 2 * size);
}

// Describes the current device, or fails with kUnsupportedDevice.
Device current_device(KernelSet kernels);

}  // namespace fusewright
