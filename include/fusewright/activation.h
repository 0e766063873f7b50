#pragma once

#include "fusewright/core.h"

namespace fusewright {

// output = activation(input). Both have one shape and type, and any strides. They may be the same tensor.
struct ActivationArgs {
  std::size_t struct_size = sizeof(ActivationArgs);
  Activation activation = Activation::kNone;
  Tensor input;
  Tensor output;
};

FUSEWRIGHT_API Status query(const ActivationArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status activate(const ActivationArgs& args, const Context& context);

}  // namespace fusewright
