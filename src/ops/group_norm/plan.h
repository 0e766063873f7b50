#pragma once

#include "math/moments.h"
#include "ops/group_norm/problem.h"

namespace fusewright {

inline constexpr int kNormMaxThreads = 512;
inline constexpr int kNormLoadsInFlight = 4;

// A block takes one slice of a group (contiguous), or one slice of a sample's pixels for `threads_x` vectors
// of its channels (channels-last).
struct GroupNormPlan {
  int width;  // elements a load
  int threads_x;
  int threads_y;
  int64_t slices;
  int64_t slice_length;   // in vectors (contiguous) or pixels (channels-last)
  int64_t channel_tiles;  // channels-last only
};

GroupNormPlan plan_group_norm(const GroupNormProblem& problem, const Device& device);

// `of_slice` holds a Moments for each slice of each group; it is not used if there is one slice.
void launch_contiguous_group_norm(const GroupNormProblem& problem, const GroupNormPlan& plan,
                                  Moments* of_slice, const Execution& execution);

// `of_slice` holds a Moments for each slice of each channel of each sample, and `of_group` one for each
// group.
void launch_channels_last_group_norm(const GroupNormProblem& problem, const GroupNormPlan& plan,
                                     Moments* of_slice, Moments* of_group, const Execution& execution);

}  // namespace fusewright
