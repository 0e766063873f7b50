// Elementwise activations. All tensors of a call have one shape and type, and any strides.
// A result may be the same tensor as an input.
#pragma once

#include "fusewright/core.h"

namespace fusewright {

// output = activation(input), times `up` if that is given
struct ActivationArgs {
  std::size_t struct_size = sizeof(ActivationArgs);
  Activation activation = Activation::kNone;
  Tensor input;
  Tensor output;
  Tensor up;  // optional
  float negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const ActivationArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status activate(const ActivationArgs& args, const Context& context);

// grad_input = grad_output * activation'(input), times `up` if that is given
// grad_up    = grad_output * activation(input)
struct ActivationBackwardArgs {
  std::size_t struct_size = sizeof(ActivationBackwardArgs);
  Activation activation = Activation::kNone;
  Tensor grad_output;
  Tensor input;
  Tensor grad_input;
  Tensor up;       // optional
  Tensor grad_up;  // with `up` only
  float negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const ActivationBackwardArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status activate_backward(const ActivationBackwardArgs& args, const Context& context);

}  // namespace fusewright
