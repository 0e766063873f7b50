#pragma once

#include "block/epilogue.h"
#include "math/conv_phases.h"
#include "ops/group_norm/problem.h"

namespace fusewright {

// The strides of a 4-D tensor. For a weight, `outer` is the input channel and `channel` the output channel.
struct ImageStrides {
  int64_t outer;
  int64_t channel;
  int64_t y;
  int64_t x;
};

inline ImageStrides strides_of(const Tensor& tensor) {
  return {tensor.strides[0], tensor.strides[1], tensor.strides[2], tensor.strides[3]};
}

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
  int64_t weight_group_stride;
  ImageStrides output_strides;
  Epilogue epilogue;         // its columns are the output channels
  int64_t scratch_allowed;   // bytes; beyond it, samples go in panels
  bool is_promoted = false;  // from TF32, whose error is all that the caller asks for

  FUSEWRIGHT_HOST_DEVICE bool is_ordinary() const { return y.is_ordinary; }
  FUSEWRIGHT_HOST_DEVICE int64_t output_offset(int64_t sample, int output_y, int output_x) const {
    return sample * output_strides.outer + output_y * output_strides.y + output_x * output_strides.x;
  }
};

struct ConvNormProblem {
  ConvProblem conv;
  GroupNormProblem norm;  // in place, on the convolution's output
};

// Of one output's sum.
inline double most_terms(const ConvProblem& problem) {
  return static_cast<double>(problem.in_channels) * taps_of_phase(problem.y, 0).count *
         taps_of_phase(problem.x, 0).count;
}

inline double output_bytes(const ConvProblem& problem) {
  return static_cast<double>(problem.samples) * problem.groups * problem.out_channels * problem.y.output *
         problem.x.output * element_bytes(problem.epilogue.dtype);
}

// Whether the input's channels are adjacent, in aligned chunks of 16 bytes.
bool has_chunked_channels(const ConvProblem& problem);

// `norm` is optional, and works in place on the output.
void enqueue(const ConvProblem& problem, const GroupNormProblem* norm, Execution& execution);

inline void enqueue(const ConvProblem& problem, Execution& execution) {
  enqueue(problem, nullptr, execution);
}
inline void enqueue(const ConvNormProblem& problem, Execution& execution) {
  enqueue(problem.conv, &problem.norm, execution);
}

Stock stock_of(const ConvProblem& problem, const Device& device);
// Stock's convolution, and then our norm.
Stock stock_of(const ConvNormProblem& problem, const Device& device);

// Enqueues each half of the samples on its own.
void enqueue_halves(const ConvProblem& problem, const GroupNormProblem* norm, Execution& execution);

}  // namespace fusewright
