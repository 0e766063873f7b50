#include "ops/conv/describe.h"
#include "runtime/entry.h"

namespace fusewright {
namespace {

constexpr Entry kConv{"conv", describe_conv, offsetof(ConvArgs, input)};
constexpr Entry kConvNorm{"conv_group_norm", describe_conv_norm, offsetof(ConvGroupNormArgs, input)};
constexpr Entry kBackward{"conv_backward", describe_conv_backward, offsetof(ConvBackwardArgs, input)};

}  // namespace

Status query(const ConvArgs& args, const Context& context, Plan& plan) {
  return kConv.query(args, context, plan);
}

Status conv(const ConvArgs& args, const Context& context) { return kConv.run(args, context); }

Status query(const ConvGroupNormArgs& args, const Context& context, Plan& plan) {
  return kConvNorm.query(args, context, plan);
}

Status conv_group_norm(const ConvGroupNormArgs& args, const Context& context) {
  return kConvNorm.run(args, context);
}

Status query(const ConvBackwardArgs& args, const Context& context, Plan& plan) {
  return kBackward.query(args, context, plan);
}

Status conv_backward(const ConvBackwardArgs& args, const Context& context) {
  return kBackward.run(args, context);
}

}  // namespace fusewright
