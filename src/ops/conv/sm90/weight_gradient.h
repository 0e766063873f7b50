// The weight's gradient from the planes (plan.h) that were packed for the input's gradient.
#pragma once

#include "ops/conv/backward.h"
#include "ops/conv/sm90/plan.h"

namespace fusewright::sm90 {

// Here `padded_channels` are those of the input, and `width` and `height` the pitches of the planes.
WeightGradient plan_weight_gradient(const ConvProblem& adjoint, const ConvPlan& planes, const Device& device);

// The pixels of `input` are evenly spaced.
void launch_weight_gradient(const WeightGradient& gradient, const ConvPlan& planes,
                            const PackedOperands& grad, const PackedInput& input, const Execution& execution);

}  // namespace fusewright::sm90
