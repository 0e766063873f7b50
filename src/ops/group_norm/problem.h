#pragma once

#include "fusewright/group_norm.h"
#include "runtime/execution.h"
#include "runtime/tensor.h"

namespace fusewright {

// A dense (samples, channels, pixels) tensor, or (samples, pixels, channels) if channels_last.
struct GroupNormProblem {
  int64_t samples;
  int64_t channels;
  int64_t pixels;
  int64_t groups;
  bool channels_last;
  DType input_dtype;
  DType output_dtype;
  Activation pre_activation;
  Activation activation;
  float eps;
  const void* input;
  void* output;
  ChannelVector weight;
  ChannelVector bias;

  FUSEWRIGHT_HOST_DEVICE int64_t group_width() const { return channels / groups; }
};

// Validates. Messages call the parameters by the names given.
GroupNormProblem describe_group_norm(const GroupNormArgs& args, const char* weight_name,
                                     const char* bias_name);

void enqueue(const GroupNormProblem& problem, Execution& execution);

}  // namespace fusewright
