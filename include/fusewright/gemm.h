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

// output = activation(alpha * a @ b + beta * addend), with `a`, `b` and `output` as in `matmul`.
//
// The product's own kernel does it all if the addend is one row or is left out, `alpha` equals any `beta`,
// and is 1 before an activation. Anything else takes a second pass, which only float32 has.
struct AddmmArgs {
  std::size_t struct_size = sizeof(AddmmArgs);
  Precision precision = Precision::kFloat32;
  Activation activation = Activation::kNone;
  float alpha = 1.0f;
  float beta = 1.0f;
  bool accumulates = false;  // then the addend is what `output` holds
  Tensor a;
  Tensor b;
  Tensor addend;  // optional; it broadcasts to `output`
  Tensor output;
  float negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const AddmmArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status addmm(const AddmmArgs& args, const Context& context);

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
  float negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const LinearArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status linear(const LinearArgs& args, const Context& context);

// output = activation(input @ gate_weight.T + gate_bias) * (input @ up_weight.T + up_bias)
struct GatedLinearArgs {
  std::size_t struct_size = sizeof(GatedLinearArgs);
  Precision precision = Precision::kFloat32;
  Activation activation = Activation::kSilu;
  Tensor input;        // (..., K)
  Tensor gate_weight;  // (N, K)
  Tensor up_weight;    // (N, K)
  Tensor gate_bias;    // (N), optional
  Tensor up_bias;      // (N), optional
  Tensor output;       // (..., N)
  Tensor gate;         // optional: receives the first product with its bias; laid out as `output`
  Tensor up;           // optional: likewise for the second
  float negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const GatedLinearArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status gated_linear(const GatedLinearArgs& args, const Context& context);

// The gradient of `linear`'s epilogue, in one pass. Two calls of `matmul` on `grad_pre_activation` complete
// the backward step.
//
//   grad_pre_activation = grad_output * scale * activation'(pre_activation)
//   grad_bias           = the sum of its rows
//
// For `gated_linear`, `pre_activation` is its gate, the first line is also multiplied by `up`, and
//
//   grad_up      = grad_output * scale * activation(pre_activation)
//   grad_up_bias = the sum of its rows
struct EpilogueBackwardArgs {
  std::size_t struct_size = sizeof(EpilogueBackwardArgs);
  Activation activation = Activation::kNone;
  float scale = 1.0f;
  Tensor grad_output;          // (M, N)
  Tensor pre_activation;       // (M, N); optional without an activation, or with `activated`
  Tensor activated;            // (M, N), optional: activation(pre_activation), unless it is a GELU or SiLU
  Tensor grad_pre_activation;  // (M, N), optional
  Tensor grad_bias;            // (N), optional
  Tensor up;                   // (M, N), only for `gated_linear`
  Tensor grad_up;              // (M, N), optional
  Tensor grad_up_bias;         // (N), optional
  float negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const EpilogueBackwardArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status epilogue_backward(const EpilogueBackwardArgs& args, const Context& context);

}  // namespace fusewright
