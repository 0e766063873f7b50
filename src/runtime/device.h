// What planners know about a GPU. It is a plain value, so tests can describe cards that they do not have.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "fusewright/core.h"
#include "math/integer.h"

namespace fusewright {

inline constexpr int kMaxCluster = 8;              // the largest that needs no opt-in
inline constexpr int kReservedSharedBytes = 1024;  // the driver's, for each block

struct Work;

// How tests and the fitter reach candidates that the estimates would not choose.
struct Steering {
  const Work* forced = nullptr;       // wins wherever it, or else another launch of its kernel, is offered
  std::vector<Work>* seen = nullptr;  // collects all that are offered
};

struct Device {
  int ordinal = 0;
  int capability = 0;  // such as 90
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  bool dependent_launch = false;  // a kernel may start before the one ahead of it ends
  bool hopper = false;            // the sm_90a kernels can run
  Steering steering = {};
};

// How many clusters run together if each block needs an SM. A cluster stays within one group of SMs, and
// those differ in size, so the large ones leave some over.
constexpr int clusters_at_once(const Device& device, int size) {
  constexpr int kUsed[kMaxCluster] = {132, 132, 117, 120, 110, 102, 105, 120};  // of an H100's 132
  return device.multiprocessors * kUsed[size - 1] / 132 / size + (device.multiprocessors < 2 * size);
}

// How many blocks share an SM, if its registers would hold `by_registers`.
constexpr int resident_blocks(const Device& device, int shared_bytes, int by_registers) {
  return std::min(by_registers, (device.shared_bytes_per_block + kReservedSharedBytes) /
                                    (shared_bytes + kReservedSharedBytes));
}

// Blocks that start while the kernel before them ends would crowd on the first SMs to fall free, and stay
// there. With this much shared memory each, an SM has no room for more than its share.
inline int bytes_that_spread(int64_t blocks, int cluster, const Device& device) {
  constexpr int kLargestShare = 8;
  const int64_t share = ceil_div(blocks, clusters_at_once(device, cluster) * cluster);
  return share <= kLargestShare ? (device.shared_bytes_per_block + kReservedSharedBytes) / (share + 1) : 0;
}

// Describes the current device, or fails with kUnsupportedDevice.
Device current_device();

// A number that no other context of the process has had. A thread has none until the runtime needs one.
std::optional<uint64_t> current_context();

}  // namespace fusewright
