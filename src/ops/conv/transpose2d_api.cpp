#include "fusewright/conv_transpose.h"
#include "ops/conv/describe.h"
#include "runtime/entry.h"

namespace fusewright {
namespace {

template <class General, class Args>
General with_shared_fields(const Args& args) {
  Argument::required("input", args.input).has_rank(4);
  return {.precision = args.precision,
          .geometry = {.transposed = true,
                       .groups = args.groups,
                       .stride = {args.stride[0], args.stride[1]},
                       .padding = {args.padding[0], args.padding[1]},
                       .output_padding = {args.output_padding[0], args.output_padding[1]},
                       .dilation = {args.dilation[0], args.dilation[1]}},
          .input = args.input,
          .weight = args.weight};
}

ConvProblem describe_plain(const ConvTranspose2dArgs& args) {
  auto general = with_shared_fields<ConvArgs>(args);
  general.activation = args.activation, general.negative_slope = args.negative_slope;
  general.bias = args.bias, general.output = args.output;
  return describe_conv(general);
}

ConvNormProblem describe_fused(const ConvTranspose2dGroupNormArgs& args) {
  auto general = with_shared_fields<ConvGroupNormArgs>(args);
  general.pre_activation = args.pre_activation, general.activation = args.activation;
  general.pre_negative_slope = args.pre_negative_slope, general.negative_slope = args.negative_slope;
  general.eps = args.eps, general.num_groups = args.num_groups;
  general.norm_weight = args.norm_weight, general.norm_bias = args.norm_bias;
  general.bias = args.bias, general.output = args.output;
  return describe_conv_norm(general);
}

ConvBackwardProblem describe_backward(const ConvTranspose2dBackwardArgs& args) {
  auto general = with_shared_fields<ConvBackwardArgs>(args);
  general.grad_output = args.grad_output, general.grad_input = args.grad_input;
  general.grad_weight = args.grad_weight, general.grad_bias = args.grad_bias;
  return describe_conv_backward(general);
}

constexpr Entry kConv{"conv_transpose2d", describe_plain, offsetof(ConvTranspose2dArgs, input)};
constexpr Entry kConvNorm{"conv_transpose2d_group_norm", describe_fused,
                          offsetof(ConvTranspose2dGroupNormArgs, input)};
constexpr Entry kBackward{"conv_transpose2d_backward", describe_backward,
                          offsetof(ConvTranspose2dBackwardArgs, input)};

}  // namespace

Status query(const ConvTranspose2dArgs& args, const Context& context, Plan& plan) {
  return kConv.query(args, context, plan);
}

Status conv_transpose2d(const ConvTranspose2dArgs& args, const Context& context) {
  return kConv.run(args, context);
}

Status query(const ConvTranspose2dGroupNormArgs& args, const Context& context, Plan& plan) {
  return kConvNorm.query(args, context, plan);
}

Status conv_transpose2d_group_norm(const ConvTranspose2dGroupNormArgs& args, const Context& context) {
  return kConvNorm.run(args, context);
}

Status query(const ConvTranspose2dBackwardArgs& args, const Context& context, Plan& plan) {
  return kBackward.query(args, context, plan);
}

Status conv_transpose2d_backward(const ConvTranspose2dBackwardArgs& args, const Context& context) {
  return kBackward.run(args, context);
}

}  // namespace fusewright
