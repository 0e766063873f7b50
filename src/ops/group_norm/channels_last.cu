// GroupNorm of a channels-last tensor:  y = act((pre(x) - mean) / sqrt(variance + eps) * weight + bias)
//
// A thread keeps one vector of channels (threadIdx.x) and walks a slice of the pixels (threadIdx.y). Moments
// are kept per channel, so a group may have any width and may straddle vectors. Three kernels run in turn:
// the moments of each slice, their merge into groups, and the normalisation, whose blocks run backwards to
// find the end of the input still in cache. The output may be the input.
#include "ops/group_norm/normalize.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 256;

// The calling thread's share of the tensor.
template <int kWidth>
struct Column {
  int64_t sample, slice, channel, first_pixel, end_pixel;

  __device__ __forceinline__ Column(const GroupNormProblem& problem, const GroupNormPlan& plan,
                                    uint32_t block) {
    channel = (int64_t{peel(block, plan.channel_tiles)} * blockDim.x + threadIdx.x) * kWidth;
    slice = peel(block, plan.slices);
    sample = block;
    first_pixel = slice * plan.slice_length + threadIdx.y;
    end_pixel = channel < problem.channels ? min(problem.pixels, (slice + 1) * plan.slice_length) : 0;
  }

  // Calls `visit(offset, stride, count)` for each batch of pixels.
  template <class Visit>
  __device__ __forceinline__ void for_each_batch(const GroupNormProblem& problem, Visit visit) const {
    for (int64_t pixel = first_pixel; pixel < end_pixel; pixel += blockDim.y * kNormLoadsInFlight) {
      int count = 0;
#pragma unroll
      for (int i = 0; i < kNormLoadsInFlight; ++i) count += pixel + i * blockDim.y < end_pixel;
      visit((sample * problem.pixels + pixel) * problem.channels + channel, blockDim.y * problem.channels,
            count);
    }
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    channel_moments_kernel(const __grid_constant__ GroupNormProblem problem, GroupNormPlan plan,
                           Moments* of_slice) {
  __shared__ Moments of_thread[kWidth][kThreads];
  const Column<kWidth> column(problem, plan, blockIdx.x);
  wait_for_previous_kernel();

  Moments moments[kWidth] = {};
  column.for_each_batch(problem, [&](int64_t offset, int64_t stride, int count) {
    const InputBatch<T, kWidth> batch(problem, offset, stride, count);
#pragma unroll
    for (int j = 0; j < kWidth; ++j) {
      if (count == kNormLoadsInFlight) {
        moments[j] = merge(moments[j], moments_of<kNormLoadsInFlight, kWidth>(batch.values + j));
        continue;
      }
#pragma unroll
      for (int i = 0; i < kNormLoadsInFlight - 1; ++i) {
        if (i < count) moments[j] = merge(moments[j], moments_of<1>(batch.values + i * kWidth + j));
      }
    }
  });

#pragma unroll
  for (int j = 0; j < kWidth; ++j) of_thread[j][threadIdx.y * blockDim.x + threadIdx.x] = moments[j];
  __syncthreads();
  if (column.channel >= problem.channels) return;
  for (int j = threadIdx.y; j < kWidth; j += blockDim.y) {
    Moments total{};
    for (int y = 0; y < blockDim.y; ++y) total = merge(total, of_thread[j][y * blockDim.x + threadIdx.x]);
    of_slice[(column.sample * problem.channels + column.channel + j) * plan.slices + column.slice] = total;
  }
}

// A block merges the `count` neighbouring moments of one group.
__global__ void __launch_bounds__(kThreads)
    merge_groups_kernel(const Moments* of_slice, int64_t count, Moments* of_group) {
  wait_for_previous_kernel();
  Moments moments{};
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x)
    moments = merge(moments, of_slice[blockIdx.x * count + i]);
  moments = block_merge(moments);
  if (threadIdx.x == 0) of_group[blockIdx.x] = moments;
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    normalize_channels_kernel(const __grid_constant__ GroupNormProblem problem, GroupNormPlan plan,
                              const Moments* of_group) {
  const Column<kWidth> column(problem, plan, gridDim.x - 1 - blockIdx.x);
  wait_for_previous_kernel();
  if (column.channel >= problem.channels) return;

  ChannelMap maps[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    const int64_t channel = column.channel + j;
    const Moments moments = of_group[column.sample * problem.groups + channel / problem.group_width()];
    maps[j] = GroupStatistics(moments, problem.eps).map_of<T>(problem, channel);
  }
  column.for_each_batch(problem, [&](int64_t offset, int64_t stride, int count) {
    InputBatch<T, kWidth> batch(problem, offset, stride, count);
#pragma unroll
    for (int j = 0; j < kNormLoadsInFlight * kWidth; ++j) batch.values[j] = maps[j % kWidth](batch.values[j]);
    batch.store(problem, offset, stride, count);
  });
}

}  // namespace

void launch_channels_last_group_norm(const GroupNormProblem& problem, const GroupNormPlan& plan,
                                     Moments* of_slice, Moments* of_group, const Execution& execution) {
  const LaunchShape columns{problem.samples * plan.slices * plan.channel_tiles,
                            dim3(plan.threads_x, plan.threads_y)};
  const int64_t per_group = problem.group_width() * plan.slices;
  const LaunchShape groups{problem.samples * problem.groups,
                           dim3(round_up(clamp_to(per_group, kThreads), kWarpSize))};
  dispatch_loads(problem, plan, [&]<class T, int kWidth>() {
    launch<channel_moments_kernel<T, kWidth>>(execution, columns, problem, plan, of_slice);
    launch<merge_groups_kernel>(execution, groups, of_slice, per_group, of_group);
    launch<normalize_channels_kernel<T, kWidth>>(execution, columns, problem, plan, of_group);
  });
}

}  // namespace fusewright
