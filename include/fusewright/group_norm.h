#pragma once

#include "fusewright/core.h"

namespace fusewright {

// What forward keeps for backward is this many float32 values a group. Their meaning is private.
inline constexpr int kGroupNormSavedValues = 4;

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
  Tensor saved;   // (N, num_groups, kGroupNormSavedValues), optional; float32, contiguous, 16-byte aligned
  // What PyTorch's own norm keeps for backward. It is smaller than `saved`, and rounded.
  Tensor mean;               // (N, num_groups), optional; contiguous; the type of `input`, or float32
  Tensor inverse_deviation;  // as `mean`, and given with it
  float negative_slope = kDefaultNegativeSlope;
  float pre_negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const GroupNormArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status group_norm(const GroupNormArgs& args, const Context& context);

// The gradients of `group_norm`. Fields without `grad_` are those of the forward call. It needs either
// `saved`, or `mean` and `inverse_deviation`.
struct GroupNormBackwardArgs {
  std::size_t struct_size = sizeof(GroupNormBackwardArgs);
  std::int64_t num_groups = 1;
  float eps = 1e-5f;
  Activation pre_activation = Activation::kNone;
  Activation activation = Activation::kNone;
  Tensor input;
  Tensor weight;
  Tensor bias;
  Tensor saved;
  Tensor grad_output;  // laid out as `input`; its type, or float32
  Tensor grad_input;   // optional; laid out and typed as `input`
  Tensor grad_weight;  // (C), optional; the type of `input`, or float32
  Tensor grad_bias;    // likewise
  Tensor mean;
  Tensor inverse_deviation;
  float negative_slope = kDefaultNegativeSlope;
  float pre_negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const GroupNormBackwardArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status group_norm_backward(const GroupNormBackwardArgs& args, const Context& context);

}  // namespace fusewright
