// The formulas of backward.cu for a few values, whose channels take turns among kChannels.
#pragma once

#include "math/activation.h"
#include "ops/group_norm/channel_map.cuh"
#include "ops/group_norm/plan.h"

namespace fusewright {

// Turns x into pre(x) - mean, and dy into g.
template <class T, class Grad, int kChannels, int kValues>
__device__ __forceinline__ void reach_norm(const GroupNormProblem& problem,
                                           const ChannelMap (&maps)[kChannels], float (&centred)[kValues],
                                           float (&g)[kValues]) {
  apply_activation<kIsFloat<T>>(problem.pre_activation, centred);
  if (!kIsFloat<T> && problem.pre_activation != Activation::kNone)  // rounded, as forward had it
    Vector<T, kValues>::from_floats(centred).to_floats(centred);
  float z[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i)
    z[i] = maps[i % kChannels](centred[i]), centred[i] -= maps[i % kChannels].mean;
  apply_slope<kIsFloat<Grad>>(problem.activation, g, z);
}

// From the sums of g and of g (pre(x) - mean), to those of g and of g n.
__device__ __forceinline__ GradientSums normalised(GradientSums sums, const GroupStatistics& statistics) {
  return {sums.plain, fmaf(-statistics.mean_rest, sums.plain, sums.weighted) * statistics.inverse_deviation};
}

// From a group's averages, to the factors of 1 and of pre(x) - mean in dx.
__device__ __forceinline__ GradientSums factors_of(GradientSums averages, const GroupStatistics& statistics) {
  const float slope = -averages.weighted * statistics.inverse_deviation * statistics.inverse_deviation;
  return {-averages.plain * statistics.inverse_deviation - slope * statistics.mean_rest, slope};
}

// Turns g into dx. `read(x)` gives the input again.
template <class T, int kChannels, int kValues, class Read>
__device__ __forceinline__ void reach_input(const GroupNormProblem& problem,
                                            const ChannelMap (&maps)[kChannels],
                                            const GradientSums (&factors)[kChannels],
                                            const float (&centred)[kValues], float (&g)[kValues], Read read) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const GradientSums& own = factors[i % kChannels];
    g[i] = fmaf(g[i], maps[i % kChannels].scale, fmaf(centred[i], own.weighted, own.plain));
  }
  if (problem.pre_activation == Activation::kNone) return;
  float x[kValues];
  read(x);
  apply_slope<kIsFloat<T>>(problem.pre_activation, g, x);
}

}  // namespace fusewright
