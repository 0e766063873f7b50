// From the public arguments, which these validate, to problems.
#pragma once

#include "fusewright/conv.h"
#include "ops/conv/backward.h"

namespace fusewright {

ConvProblem describe_conv(const ConvArgs& args);
ConvNormProblem describe_conv_norm(const ConvGroupNormArgs& args);
ConvBackwardProblem describe_conv_backward(const ConvBackwardArgs& args);

}  // namespace fusewright
