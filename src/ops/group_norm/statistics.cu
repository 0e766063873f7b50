// Between a group's Moments and the two rounded numbers that PyTorch keeps for backward:
//
//   mean = mean_high + mean_low        inverse deviation = 1 / sqrt(squared deviations / count + eps)
//
// A thread has one group, and threads do not synchronise.
#include "ops/group_norm/plan.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads)
    round_statistics_kernel(const Moments* moments, float eps, T* mean, T* inverse_deviation,
                            int64_t groups) {
  const int64_t group = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (group >= groups) return;
  const Moments own = moments[group];
  mean[group] = static_cast<T>(own.mean_high + own.mean_low);
  inverse_deviation[group] = static_cast<T>(rsqrt(double{own.squared_deviations} / own.count + eps));
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    restore_moments_kernel(const T* mean, const T* inverse_deviation, Moments* moments, int64_t groups) {
  const int64_t group = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (group >= groups) return;
  const double inverse = static_cast<float>(inverse_deviation[group]);
  moments[group] = {.count = 1.0f,
                    .mean_high = static_cast<float>(mean[group]),
                    .squared_deviations = static_cast<float>(1 / (inverse * inverse))};
}

}  // namespace

void launch_statistics_rounding(const GroupNormProblem& problem, const RoundedStatistics& rounded,
                                const Execution& execution) {
  const int64_t groups = problem.samples * problem.groups;
  dispatch_type(rounded.dtype, [&]<class T>() {
    launch<round_statistics_kernel<T>>(execution, {ceil_div(groups, kThreads), kThreads}, problem.saved,
                                       problem.eps, static_cast<T*>(rounded.mean),
                                       static_cast<T*>(rounded.inverse_deviation), groups);
  });
}

void launch_moments_restoring(const GroupNormProblem& problem, const RoundedStatistics& rounded,
                              const Execution& execution) {
  const int64_t groups = problem.samples * problem.groups;
  dispatch_type(rounded.dtype, [&]<class T>() {
    launch<restore_moments_kernel<T>>(
        execution, {ceil_div(groups, kThreads), kThreads}, static_cast<const T*>(rounded.mean),
        static_cast<const T*>(rounded.inverse_deviation), problem.saved, groups);
  });
}

}  // namespace fusewright
