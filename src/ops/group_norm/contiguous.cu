// GroupNorm of a contiguous tensor:  y = act((pre(x) - mean) / sqrt(variance + eps) * weight + bias)
//
// A group is one run of memory, and a block takes one slice of it. If that is the whole group, one kernel
// gathers the moments and then reads the group again, from cache, to normalise it. Otherwise a first kernel
// writes the moments of each slice, and each block of a second merges those of its group.
// The second pass runs backwards, because what was read last is the likeliest to be in cache.
// A thread writes only what it has itself just read, so the output may be the input.
#include "ops/group_norm/normalize.cuh"

namespace fusewright {
namespace {

enum class Pass { kStatistics, kNormalize, kBoth };

struct Slice {
  int64_t group;  // counted across samples
  int64_t start;  // within the group, in elements
  int64_t offset;
  int vectors;

  // How many of a batch's vectors, from `first` on and a block's width apart, lie inside.
  __device__ __forceinline__ int batch_size(int first) const {
    int count = 0;
#pragma unroll
    for (int i = 0; i < kNormLoadsInFlight; ++i) count += first + i * blockDim.x < vectors;
    return count;
  }
};

template <class T, int kWidth>
__device__ __forceinline__ Moments gather(const GroupNormProblem& problem, const Slice& slice) {
  Moments moments{};
  for (int first = threadIdx.x; first < slice.vectors; first += blockDim.x * kNormLoadsInFlight) {
    const int count = slice.batch_size(first);
    const InputBatch<T, kWidth> batch(problem, slice.offset + first * kWidth, blockDim.x * kWidth, count);
    if (count == kNormLoadsInFlight) {
      moments = merge(moments, moments_of<kNormLoadsInFlight * kWidth>(batch.values));
      continue;
    }
#pragma unroll
    for (int i = 0; i < kNormLoadsInFlight - 1; ++i) {
      if (i < count) moments = merge(moments, moments_of<kWidth>(batch.values + i * kWidth));
    }
  }
  return moments;
}

template <class T, int kWidth>
__device__ __forceinline__ void normalize(const GroupNormProblem& problem, const Slice& slice,
                                          const Moments& moments) {
  const GroupStatistics statistics(moments, problem.eps);
  const int64_t first_channel =
      slice.group % problem.groups * problem.group_width() + slice.start / problem.pixels;
  // Positions count vectors. A channel longer than any slice is cut short, so that they fit 32 bits.
  const int64_t per_channel = problem.pixels / kWidth,
                to_next_channel = per_channel - slice.start / kWidth % per_channel;
  const uint32_t period = clamp_to(per_channel, 1 << 30), lead = period - clamp_to(to_next_channel, period);

  const int round = blockDim.x * kNormLoadsInFlight;
  for (int first = (slice.vectors - 1) / round * round + threadIdx.x; first >= 0; first -= round) {
    const int count = slice.batch_size(first);
    const int64_t offset = slice.offset + first * kWidth;
    InputBatch<T, kWidth> batch(problem, offset, blockDim.x * kWidth, count);
#pragma unroll
    for (int i = 0; i < kNormLoadsInFlight; ++i) {
      if (i >= count) break;
      const ChannelMap map =
          statistics.map_of<T>(problem, first_channel + (lead + first + i * blockDim.x) / period);
#pragma unroll
      for (int j = i * kWidth; j < (i + 1) * kWidth; ++j) batch.values[j] = map(batch.values[j]);
    }
    batch.store(problem, offset, blockDim.x * kWidth, count);
  }
}

template <class T, int kWidth, Pass kPass>
__global__ void __launch_bounds__(kNormMaxThreads, kWidth > 4 ? 1 : 2)
    group_norm_kernel(const __grid_constant__ GroupNormProblem problem, GroupNormPlan plan,
                      Moments* of_slice) {
  uint32_t group = kPass == Pass::kStatistics ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const int64_t length = problem.group_width() * problem.pixels,
                first = peel(group, plan.slices) * plan.slice_length;
  const Slice slice{group, first * kWidth, group * length + first * kWidth,
                    clamp_to(length / kWidth - first, plan.slice_length)};
  wait_for_previous_kernel();

  Moments moments{};
  if constexpr (kPass == Pass::kNormalize) {
    for (int i = threadIdx.x; i < plan.slices; i += blockDim.x)
      moments = merge(moments, of_slice[group * plan.slices + i]);
  } else {
    moments = gather<T, kWidth>(problem, slice);
  }
  moments = block_merge(moments);

  if constexpr (kPass == Pass::kStatistics) {
    if (threadIdx.x == 0) of_slice[blockIdx.x] = moments;
  } else {
    normalize<T, kWidth>(problem, slice, moments);
  }
}

}  // namespace

void launch_contiguous_group_norm(const GroupNormProblem& problem, const GroupNormPlan& plan,
                                  Moments* of_slice, const Execution& execution) {
  const LaunchShape shape{problem.samples * problem.groups * plan.slices, dim3(plan.threads_x)};
  dispatch_loads(problem, plan, [&]<class T, int kWidth>() {
    if (plan.slices == 1)
      return launch<group_norm_kernel<T, kWidth, Pass::kBoth>>(execution, shape, problem, plan, of_slice);
    launch<group_norm_kernel<T, kWidth, Pass::kStatistics>>(execution, shape, problem, plan, of_slice);
    launch<group_norm_kernel<T, kWidth, Pass::kNormalize>>(execution, shape, problem, plan, of_slice);
  });
}

}  // namespace fusewright
