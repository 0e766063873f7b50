// What planners know about a GPU. It is a plain value, so tests can describe cards that they do not have.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>

#include "fusewright/core.h"
#include "math/integer.h"

namespace fusewright {

inline constexpr int kMaxCluster = 8;              // the largest that needs no opt-in
inline constexpr int kReservedSharedBytes = 1024;  // the driver's, for each block

struct Device {
  int ordinal = 0;
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  bool dependent_launch = false;  // a kernel may start before the one ahead of it ends
  bool hopper = false;            // the sm_90a kernels can run
  uint32_t shuffle = 0;           // a seed for `handicap`; zero except in tests

  bool operator==(const Device&) const = default;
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

// What the estimate of a candidate's time is multiplied by. It is 1, except where a test shuffles the
// candidates, so that small inputs reach every kernel. Any candidate must give the right result.
inline double handicap(const Device& device, uint64_t candidate) {
  if (device.shuffle == 0) return 1;
  uint64_t hash = candidate << 32 ^ device.shuffle;
  for (int round = 0; round < 3; ++round) hash = (hash ^ hash >> 31) * 0x9e3779b97f4a7c15;
  return std::exp2((hash >> 56) / 51.0);  // up to 32
}

// Describes the current device, or fails with kUnsupportedDevice.
Device current_device(KernelSet kernels);

// A number that no other context of the process has had. A thread has none until the runtime needs one.
std::optional<uint64_t> current_context();

}  // namespace fusewright
