// Descriptors for Hopper's tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include "runtime/tensor.h"

namespace fusewright {

// A batch of matrices as TMA sees it. Axis 0 is dense; strides count elements. The caller has checked what
// the hardware needs: a 16-byte-aligned address and strides, and sizes below 2^31.
struct TensorMapShape {
  static constexpr int kRank = 4;

  int64_t sizes[kRank];
  int64_t strides[kRank];
};

struct TensorMapOptions {
  bool fetches_ahead = true;  // L2 loads 256 bytes at a time
  bool rounds_to_tf32 = false;
};

// Copies boxes of 128 bytes by `box_lines`, which land in the 128-byte swizzle. Outside the matrix are zeros.
CUtensorMap make_tensor_map(const void* data, DType dtype, const TensorMapShape& shape, int box_lines,
                            TensorMapOptions options);

}  // namespace fusewright
