// The gradients of backward.cu for a flat tensor, (samples, channels), where no channel has pixels to sum.
//
// One launch sums the parameters' gradients over slabs of samples, a lane for each channel, behind one
// barrier. Another gives each group a team, which reads it once for its two averages and once more for dx.
#include "block/reduce.cuh"
#include "math/activation.h"
#include "ops/group_norm/channel_map.cuh"
#include "ops/group_norm/plan.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kBatch = 4;

// Values that lie `stride` apart, of which the first `count` exist. The others have n = g = 0.
template <class T, class Grad>
struct Batch {
  float x[kBatch] = {};
  float n[kBatch];
  float g[kBatch] = {};
  float weight[kBatch];

  template <class StatisticsOf, class AffineOf>
  __device__ __forceinline__ Batch(const GroupNormProblem& problem, int64_t offset, int64_t stride, int count,
                                   StatisticsOf statistics_of, AffineOf affine_of) {
    float z[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < count) {
        x[i] = static_cast<float>(static_cast<const T*>(problem.input)[offset + i * stride]);
        g[i] = static_cast<float>(static_cast<const Grad*>(problem.output)[offset + i * stride]);
      }
      n[i] = x[i];
    }
    apply_activation<kIsFloat<T>>(problem.pre_activation, n);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const GroupStatistics statistics = statistics_of(min(i, count - 1));
      const Affine affine = affine_of(min(i, count - 1));
      const auto value = static_cast<float>(static_cast<T>(n[i]));  // rounded, as forward had it
      z[i] = i < count ? statistics.map_of(affine)(value) : 0.0f;
      n[i] =
          i < count ? (value - statistics.mean - statistics.mean_rest) * statistics.inverse_deviation : 0.0f;
      weight[i] = affine.weight;
    }
    apply_slope<kIsFloat<Grad>>(problem.activation, g, z);
  }

  // Never fused with a sum, so that it cancels its own average in a group of one.
  __device__ __forceinline__ float weighted(int i) const { return __fmul_rn(weight[i], g[i]); }
};

template <class T, class Grad>
__global__ void __launch_bounds__(kFlatRows* kWarpSize)
    flat_parameter_sums_kernel(const __grid_constant__ GroupNormProblem problem, FlatGradientPlan plan,
                               GradientSums* of_slab) {
  __shared__ GradientSums of_thread[kFlatRows][kWarpSize];
  uint32_t slab = blockIdx.x;
  const int channel = peel(slab, plan.tiles) * kWarpSize + lane_index();
  const int group = plan.group_width.quotient(channel);
  const int64_t first = slab * plan.slab_samples;
  const int samples = channel < problem.channels ? clamp_to(problem.samples - first, plan.slab_samples) : 0;
  wait_for_previous_kernel();

  const Affine affine = samples > 0 ? Affine::load<T>(problem, channel) : Affine{};
  GradientSums sums{};
#pragma unroll 1
  for (int row = warp_index() * kBatch; row < samples; row += kFlatRows * kBatch) {
    const Moments* saved = problem.saved + (first + row) * problem.groups + group;
    const Batch<T, Grad> batch(
        problem, (first + row) * problem.channels + channel, problem.channels, samples - row,
        [&](int i) { return GroupStatistics(saved[i * problem.groups], problem.eps); },
        [&](int) { return affine; });
    GradientSums part{};
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      part = {part.plain + batch.g[i], fmaf(batch.g[i], batch.n[i], part.weighted)};
    sums = {sums.plain + part.plain, sums.weighted + part.weighted};
  }
  of_thread[warp_index()][lane_index()] = sums;
  __syncthreads();
  if (warp_index() > 0 || samples == 0) return;
#pragma unroll
  for (int row = 1; row < kFlatRows; ++row) {
    const GradientSums other = of_thread[row][lane_index()];
    sums = {sums.plain + other.plain, sums.weighted + other.weighted};
  }
  of_slab[slab * problem.channels + channel] = sums;
}

template <class T, class Grad>
__global__ void __launch_bounds__(kNormMaxThreads)
    flat_input_gradient_kernel(const __grid_constant__ GroupNormBackwardProblem backward,
                               FlatGradientPlan plan) {
  const GroupNormProblem& problem = backward.forward;
  const Team team{plan.team};
  const int64_t run = int64_t{blockIdx.x} * team.count() + team.index();
  const int width = run < problem.samples * problem.groups ? plan.group_width.value() : 0;
  uint32_t sample = run;
  const int first_channel = peel(sample, plan.groups) * width;
  wait_for_previous_kernel();

  const GroupStatistics statistics(problem.saved[width > 0 ? run : 0], problem.eps);
  const auto for_each_batch = [&](auto visit) {
#pragma unroll 1
    for (int place = team.member(); place < width; place += kBatch * team.size) {
      const int count = (width - place + team.size - 1) >> (__ffs(team.size) - 1);
      const Batch<T, Grad> batch(
          problem, run * width + place, team.size, count, [&](int) { return statistics; },
          [&](int i) { return Affine::load<T>(problem, first_channel + place + i * team.size); });
      visit(batch, run * width + place, count);
    }
  };
  float plain = 0.0f, weighted = 0.0f;
  for_each_batch([&](const Batch<T, Grad>& batch, int64_t, int) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      plain += batch.weighted(i), weighted = fmaf(batch.weighted(i), batch.n[i], weighted);
  });
  team.sum(plain, weighted);
  plain = __fdividef(plain, width), weighted = __fdividef(weighted, width);

  for_each_batch([&](const Batch<T, Grad>& batch, int64_t offset, int count) {
    float dx[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      dx[i] = fmaf(-batch.n[i], weighted, batch.weighted(i) - plain) * statistics.inverse_deviation;
    apply_slope<kIsFloat<T>>(problem.pre_activation, dx, batch.x);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < count) static_cast<T*>(backward.grad_input)[offset + i * team.size] = static_cast<T>(dx[i]);
    }
  });
}

}  // namespace

void launch_flat_backward(const GroupNormBackwardProblem& backward, const FlatGradientPlan& plan,
                          GradientSums* of_slab, const Execution& execution) {
  const GroupNormProblem& problem = backward.forward;
  const int threads = plan.team > kWarpSize ? plan.team : 128;
  dispatch_type(problem.input_dtype, [&]<class T>() {
    dispatch_bool(problem.output_dtype == DType::kFloat32, [&]<bool kIsWide>() {
      using Grad = std::conditional_t<kIsWide, float, T>;
      if (plan.slabs > 0)
        launch<flat_parameter_sums_kernel<T, Grad>>(
            execution, {plan.slabs * plan.tiles.value(), kFlatRows * kWarpSize}, problem, plan, of_slab);
      if (backward.grad_input && problem.samples > 0)
        launch<flat_input_gradient_kernel<T, Grad>>(
            execution, {ceil_div(problem.samples * problem.groups, threads / plan.team), dim3(threads)},
            backward, plan);
    });
  });
}

}  // namespace fusewright
