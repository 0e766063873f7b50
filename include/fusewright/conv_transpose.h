// The transposed 2-D case of conv.h. Pairs are (height, width).
#pragma once

#include "fusewright/core.h"

namespace fusewright {

// output = activation(conv_transpose2d(input, weight) + bias)
struct ConvTranspose2dArgs {
  std::size_t struct_size = sizeof(ConvTranspose2dArgs);
  Precision precision = Precision::kFloat32;
  Activation activation = Activation::kNone;
  std::int64_t stride[2] = {1, 1};
  std::int64_t padding[2] = {0, 0};
  std::int64_t output_padding[2] = {0, 0};
  std::int64_t dilation[2] = {1, 1};
  std::int64_t groups = 1;
  Tensor input;   // (N, C_in, H, W)
  Tensor weight;  // (C_in, C_out / groups, kH, kW)
  Tensor bias;    // (C_out), optional
  Tensor output;  // (N, C_out, H_out, W_out), any strides
  float negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const ConvTranspose2dArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status conv_transpose2d(const ConvTranspose2dArgs& args, const Context& context);

// output = activation(group_norm(pre_activation(conv_transpose2d(input, weight) + bias)))
struct ConvTranspose2dGroupNormArgs {
  std::size_t struct_size = sizeof(ConvTranspose2dGroupNormArgs);
  Precision precision = Precision::kFloat32;
  Activation pre_activation = Activation::kNone;
  Activation activation = Activation::kNone;
  float eps = 1e-5f;
  std::int64_t stride[2] = {1, 1};
  std::int64_t padding[2] = {0, 0};
  std::int64_t output_padding[2] = {0, 0};
  std::int64_t dilation[2] = {1, 1};
  std::int64_t groups = 1;      // of the convolution
  std::int64_t num_groups = 1;  // of the norm
  Tensor input;                 // (N, C_in, H, W)
  Tensor weight;                // (C_in, C_out / groups, kH, kW)
  Tensor bias;                  // (C_out), optional
  Tensor norm_weight;           // (C_out), optional; the type of `output`, or float32
  Tensor norm_bias;             // likewise
  Tensor output;                // (N, C_out, H_out, W_out), contiguous or channels-last
  float negative_slope = kDefaultNegativeSlope;
  float pre_negative_slope = kDefaultNegativeSlope;
};

FUSEWRIGHT_API Status query(const ConvTranspose2dGroupNormArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status conv_transpose2d_group_norm(const ConvTranspose2dGroupNormArgs& args,
                                                  const Context& context);

// The gradients of `conv_transpose2d` without an activation.
struct ConvTranspose2dBackwardArgs {
  std::size_t struct_size = sizeof(ConvTranspose2dBackwardArgs);
  Precision precision = Precision::kFloat32;
  std::int64_t stride[2] = {1, 1};
  std::int64_t padding[2] = {0, 0};
  std::int64_t output_padding[2] = {0, 0};
  std::int64_t dilation[2] = {1, 1};
  std::int64_t groups = 1;
  Tensor input;
  Tensor weight;
  Tensor grad_output;  // all four have the type of `input`, and any strides
  Tensor grad_input;   // optional
  Tensor grad_weight;  // optional
  Tensor grad_bias;    // optional
};

FUSEWRIGHT_API Status query(const ConvTranspose2dBackwardArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status conv_transpose2d_backward(const ConvTranspose2dBackwardArgs& args,
                                                const Context& context);

}  // namespace fusewright
