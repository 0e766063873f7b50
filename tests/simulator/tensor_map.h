#pragma once

#include <cstdint>

namespace simulator {

// What the simulated driver keeps in a CUtensorMap.
struct TensorMap {
  static constexpr int kMostAxes = 5;

  uint8_t* data;
  uint64_t strides[kMostAxes];  // in bytes, the first an element's
  uint32_t sizes[kMostAxes];
  uint32_t box[kMostAxes];
  uint8_t steps[kMostAxes];
  int swizzle_bytes;
  bool rounds_to_tf32;
};

// Where TMA and wgmma keep the byte at a shared address. Lines of 16 bytes have no swizzle.
inline uint32_t swizzled(uint32_t address, int line_bytes) {
  return address ^ (address >> 3 & (line_bytes - 16));
}

}  // namespace simulator
