#pragma once

#include "runtime/tensor.h"

namespace fusewright {

// What becomes of a product's float32 sums:  output = activation(sum + addend + bias) * factor * scale.
// Products and convolutions of every architecture end in it; block/epilogue.cuh is the device side.
struct Epilogue {
  void* output = nullptr;
  void* pre_activation = nullptr;  // optional; typed and laid out as the output
  const void* factors = nullptr;   // optional; likewise, and may be the output itself
  const float* addend = nullptr;   // optional; rows `addend_stride` apart, columns adjacent
  int64_t addend_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
  ChannelVector bias;             // one value a column, of the operands' type
  DType dtype = DType::kFloat32;  // of the output: the operands' type, or float32
  ActivationFunction activation = Activation::kNone;
  float scale = 1.0f;

  // One that adds `other_bias` and stores into `target`, which is laid out as the output.
  Epilogue storing_only(void* target, const ChannelVector& other_bias) const {
    return {.output = target,
            .row_stride = row_stride,
            .column_stride = column_stride,
            .bias = other_bias,
            .dtype = dtype};
  }
};

}  // namespace fusewright
