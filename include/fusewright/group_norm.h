#pragma once

#include "fusewright/core.h"

namespace fusewright {

// output = activation(group_norm(pre_activation(input)) * weight + bias)
//
// `input` and `output` are both contiguous or both channels-last, and may be the same tensor. `output`,
// `weight` and `bias` each have the type of `input`, or float32.
struct GroupNormArgs {
  std::size_t struct_size = sizeof(GroupNormArgs);
  std::int64_t num_groups = 1;
  float eps = 1e-5f;
  Activation pre_activation = Activation::kNone;
  Activation activation = Activation::kNone;
  Tensor input;   // (N, C, ...)
  Tensor weight;  // (C), optional
  Tensor bias;    // (C), optional
  Tensor output;  // (N, C, ...)
};

FUSEWRIGHT_API Status query(const GroupNormArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status group_norm(const GroupNormArgs& args, const Context& context);

}  // namespace fusewright
