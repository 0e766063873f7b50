#pragma once

#include "fusewright/group_norm.h"
#include "math/moments.h"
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
  ActivationFunction pre_activation;
  ActivationFunction activation;
  float eps;
  const void* input;
  void* output;
  ChannelVector weight;
  ChannelVector bias;
  Moments* saved;  // optional; one a group

  FUSEWRIGHT_HOST_DEVICE int64_t group_width() const { return channels / groups; }
  // As after a Linear. Vectors then run across the channels of a group.
  bool is_flat() const { return pixels == 1 && !channels_last; }
};

struct GroupNormBackwardProblem {
  GroupNormProblem forward;  // its output is the output's gradient
  void* grad_input;          // these three are optional
  ChannelVector grad_weight;
  ChannelVector grad_bias;

  bool wants_parameters() const { return grad_weight.data || grad_bias.data; }
};

// Each group's mean and inverse deviation, as PyTorch keeps them. Null if a call has none.
struct RoundedStatistics {
  void* mean = nullptr;
  void* inverse_deviation = nullptr;
  DType dtype = DType::kFloat32;
};

// Moments of parts of the groups: `count` neighbours for each group of each sample.
struct GroupPieces {
  Moments* data = nullptr;
  int count = 0;
};

// Validates. Messages call the parameters by the names given.
GroupNormProblem describe_group_norm(const GroupNormArgs& args, const char* weight_name,
                                     const char* bias_name);

// `pieces` may be given by the kernel that made the input, which saves a pass over it.
void enqueue(const GroupNormProblem& problem, Execution& execution, GroupPieces pieces = {});

// The moments of whole groups, where the problem saves them or else in memory from `scratch`.
const Moments* enqueue_merge(const GroupNormProblem& problem, GroupPieces pieces, Execution::Scratch& scratch,
                             Execution& execution);

}  // namespace fusewright
