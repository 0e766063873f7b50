// Descriptors for Hopper's tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <span>

#include "runtime/tensor.h"

namespace fusewright {

// Axis 0 is dense; strides count elements. The caller has checked what the hardware needs: a 16-byte-aligned
// address and strides, and sizes below 2^31.
struct TensorMapAxis {
  int64_t size = 1;
  int64_t stride = 0;
  int box = 1;   // what one copy takes
  int step = 1;  // from each of those to the next
};

struct TensorMapOptions {
  bool fetches_ahead = true;  // L2 loads 256 bytes at a time
  bool rounds_to_tf32 = false;
  bool swizzles = true;  // lines of 128 bytes, as wgmma wants them
};

// For up to five axes. Outside the tensor are zeros.
CUtensorMap make_tensor_map(const void* data, DType dtype, std::span<const TensorMapAxis> axes,
                            TensorMapOptions options);

}  // namespace fusewright
