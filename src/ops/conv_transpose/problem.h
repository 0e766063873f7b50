#pragma once

#include "block/epilogue.h"
#include "math/conv_phases.h"
#include "runtime/execution.h"

namespace fusewright {

// The strides of a 4-D tensor. For a weight, `outer` is the input channel and `channel` the output channel.
struct ImageStrides {
  int64_t outer;
  int64_t channel;
  int64_t y;
  int64_t x;
};

struct ConvProblem {
  DType dtype;
  Precision precision;
  int64_t samples;
  int groups;
  int in_channels;   // of one group
  int out_channels;  // of one group
  ConvAxis y;
  ConvAxis x;
  const void* input;
  const void* weight;
  ImageStrides input_strides;
  ImageStrides weight_strides;
  ImageStrides output_strides;
  Epilogue epilogue;  // its columns are the output channels

  FUSEWRIGHT_HOST_DEVICE int64_t output_offset(int64_t sample, int output_y, int output_x) const {
    return sample * output_strides.outer + output_y * output_strides.y + output_x * output_strides.x;
  }
};

}  // namespace fusewright
