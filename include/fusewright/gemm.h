// Matrix products. All tensors of a call have one type and any strides; sums are kept in float32.
#pragma once

#include "fusewright/core.h"

namespace fusewright {

// output = a @ b. The leading dimensions of `a` and `b` broadcast to those of `output`.
struct MatmulArgs {
  std::size_t struct_size = sizeof(MatmulArgs);
  Precision precision = Precision::kFloat32;
  Tensor a;       // (..., M, K)
  Tensor b;       // (..., K, N)
  Tensor output;  // (..., M, N)
};

FUSEWRIGHT_API Status query(const MatmulArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status matmul(const MatmulArgs& args, const Context& context);

// output = activation(input @ weight.T + bias) * scale
struct LinearArgs {
  std::size_t struct_size = sizeof(LinearArgs);
  Precision precision = Precision::kFloat32;
  Activation activation = Activation::kNone;
  float scale = 1.0f;
  Tensor input;           // (..., K)
  Tensor weight;          // (N, K)
  Tensor bias;            // (N), optional
  Tensor output;          // (..., N)
  Tensor pre_activation;  // optional: receives input @ weight.T + bias; laid out as `output`
};

FUSEWRIGHT_API Status query(const LinearArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status linear(const LinearArgs& args, const Context& context);

// The gradient of `linear`'s epilogue, in one pass. Two calls of `matmul` on `grad_pre_activation` complete
// the backward step.
//
//   grad_pre_activation = grad_output * scale * activation'(pre_activation)
//   grad_bias           = the sum of its rows
struct EpilogueBackwardArgs {
  std::size_t struct_size = sizeof(EpilogueBackwardArgs);
  Activation activation = Activation::kNone;
  float scale = 1.0f;
  Tensor grad_output;          // (M, N)
  Tensor pre_activation;       // (M, N); optional without an activation, or with `activated`
  Tensor activated;            // (M, N), optional: activation(pre_activation), for relu, tanh and sigmoid
  Tensor grad_pre_activation;  // (M, N), optional
  Tensor grad_bias;            // (N), optional
};

FUSEWRIGHT_API Status query(const EpilogueBackwardArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status epilogue_backward(const EpilogueBackwardArgs& args, const Context& context);

}  // namespace fusewright
