// Convolution along one to three axes, ordinary or transposed, as torch.nn.functional defines it.
// `input`, `weight` and `bias` have one type and any strides; `output` has that type, or float32.
#pragma once

#include "fusewright/core.h"

namespace fusewright {

inline constexpr int kMaxConvAxes = 3;

// Each array starts with the outermost axis. The input's rank says how many axes there are.
struct ConvGeometry {
  bool transposed = false;
  std::int64_t groups = 1;
  std::int64_t stride[kMaxConvAxes] = {1, 1, 1};
  std::int64_t padding[kMaxConvAxes] = {};
  std::int64_t output_padding[kMaxConvAxes] = {};  // only if transposed
  std::int64_t dilation[kMaxConvAxes] = {1, 1, 1};
};

// output = activation(batch_norm(conv(input, weight) + bias) + residual)
//
// The BatchNorm is that of inference, and is left out unless `norm_mean` is given.
struct ConvArgs {
  std::size_t struct_size = sizeof(ConvArgs);
  Precision precision = Precision::kFloat32;
  Activation activation = Activation::kNone;
  float eps = 1e-5f;
  ConvGeometry geometry;
  Tensor input;          // (N, C_in, ...)
  Tensor weight;         // (C_out, C_in / groups, ...) or, if transposed, (C_in, C_out / groups, ...)
  Tensor bias;           // (C_out), optional
  Tensor output;         // (N, C_out, ...), any strides
  Tensor residual;       // optional; laid out as `output`, with the type of `input`
  Tensor norm_mean;      // (C_out), optional; the type of `input`, or float32
  Tensor norm_variance;  // likewise, and given with it
  Tensor norm_weight;    // likewise, and optional beside it
  Tensor norm_bias;
  float negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const ConvArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status conv(const ConvArgs& args, const Context& context);

// output = activation(group_norm(pre_activation(conv(input, weight) + bias)))
struct ConvGroupNormArgs {
  std::size_t struct_size = sizeof(ConvGroupNormArgs);
  Precision precision = Precision::kFloat32;
  Activation pre_activation = Activation::kNone;
  Activation activation = Activation::kNone;
  float eps = 1e-5f;
  ConvGeometry geometry;
  std::int64_t num_groups = 1;  // of the norm; C_out makes it an InstanceNorm
  Tensor input;
  Tensor weight;
  Tensor bias;
  Tensor norm_weight;  // (C_out), optional; the type of `output`, or float32
  Tensor norm_bias;    // likewise
  Tensor output;       // contiguous or channels-last
  float negative_slope = kDefaultNegativeSlope;
  float pre_negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const ConvGroupNormArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status conv_group_norm(const ConvGroupNormArgs& args, const Context& context);

// The gradients of `conv` without an activation. The fields up to `weight` are those of the forward call. To
// train with an activation or a norm, call them on their own and keep the convolution's output.
struct ConvBackwardArgs {
  std::size_t struct_size = sizeof(ConvBackwardArgs);
  Precision precision = Precision::kFloat32;
  ConvGeometry geometry;
  Tensor input;
  Tensor weight;
  Tensor grad_output;  // all four have the type of `input`, and any strides
  Tensor grad_input;   // optional
  Tensor grad_weight;  // optional
  Tensor grad_bias;    // optional
};

FUSEWRIGHT_API Status query(const ConvBackwardArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status conv_backward(const ConvBackwardArgs& args, const Context& context);

}  // namespace fusewright
