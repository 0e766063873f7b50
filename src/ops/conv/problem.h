#pragma once

#include <functional>

#include "block/epilogue.h"
#include "math/conv_phases.h"
#include "ops/group_norm/problem.h"

namespace fusewright {

// The strides of a 5-D tensor. For a weight, `outer` is the input channel and `channel` the output channel.
struct ImageStrides {
  int64_t outer;
  int64_t channel;
  int64_t z;
  int64_t y;
  int64_t x;

  FUSEWRIGHT_HOST_DEVICE int64_t offset(int at_z, int at_y, int at_x) const {
    return at_z * z + at_y * y + at_x * x;
  }
};

inline ImageStrides strides_of(const Tensor& tensor) {
  return {tensor.strides[0], tensor.strides[1], tensor.strides[2], tensor.strides[3], tensor.strides[4]};
}

// What comes between a convolution and its activation in a residual network.
struct Shortcut {
  const void* residual = nullptr;  // laid out as the output
  ChannelVector mean;  // of a BatchNorm, if there is one. It then takes the convolution's bias over.
  ChannelVector variance;
  ChannelVector weight;
  ChannelVector bias;
  ChannelVector conv_bias;
  float eps = 0;

  FUSEWRIGHT_HOST_DEVICE bool exists() const { return residual || mean.data; }
};

// An image is a volume of one slice, and a signal an image of one row.
struct ConvProblem {
  DType dtype;
  Precision precision;
  int64_t samples;
  int groups;
  int in_channels;   // of one group
  int out_channels;  // of one group
  ConvAxis z = {1, 1, 1, 1, 0, 1};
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
  Shortcut shortcut;

  FUSEWRIGHT_HOST_DEVICE bool is_ordinary() const { return y.is_ordinary; }
  FUSEWRIGHT_HOST_DEVICE bool has_depth() const { return !z.is_trivial(); }
  FUSEWRIGHT_HOST_DEVICE int64_t output_offset(int64_t sample, int output_z, int output_y,
                                               int output_x) const {
    return sample * output_strides.outer + output_strides.offset(output_z, output_y, output_x);
  }

  // The product over the axes of a member of ConvAxis, or of a function of it.
  template <class Of>
  double product_of(Of of) const {
    return static_cast<double>(std::invoke(of, z)) * std::invoke(of, y) * std::invoke(of, x);
  }
  double input_pixels() const { return samples * product_of(&ConvAxis::input); }
  double output_pixels() const { return samples * product_of(&ConvAxis::output); }
  double taps() const { return product_of(&ConvAxis::kernel); }
  double phases() const { return product_of(&ConvAxis::phases); }
  double most_taps_of_phase() const {
    return product_of([](const ConvAxis& axis) { return taps_of_phase(axis, 0).count; });
  }
};

// The convolution in the other direction with the same weight, from the output to the input.
ConvProblem adjoint_of(const ConvProblem& forward);

struct ConvNormProblem {
  ConvProblem conv;
  GroupNormProblem norm;  // in place, on the convolution's output
};

// Of one output's sum.
inline double most_terms(const ConvProblem& problem) {
  return problem.in_channels * problem.most_taps_of_phase();
}

inline double output_bytes(const ConvProblem& problem) {
  return problem.output_pixels() * problem.groups * problem.out_channels *
         element_bytes(problem.epilogue.dtype);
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
