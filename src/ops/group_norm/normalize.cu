// y = act((pre(x) - mean) / sqrt(variance + eps) * weight + bias), once the groups' moments are known.
//
// A thread takes a few vectors of the same channels, in either layout of NormGrid, and loads them all before
// it looks its channels up. Channels-last, the block shares that work through shared memory, behind one
// barrier. Blocks run backwards, because what the pass before touched last is the likeliest to be in L2. A
// thread writes only what it has itself read, so y may be x.
#include "ops/group_norm/channel_map.cuh"
#include "ops/group_norm/walk.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

struct Normalize {
  GroupNormProblem problem;
  NormGrid grid;
  const Moments* of_group;
  Divisor group_width;
};

template <class T, int kWidth, bool kChannelsLast>
__global__ void __launch_bounds__(kNormalizeThreads, kChannelsLast&& kWidth > 4 ? 2 : 3)
    normalize_kernel(const __grid_constant__ Normalize launch) {
  constexpr int kSteps = normalize_steps(kWidth), kChannels = kChannelsLast ? kWidth : 1;
  const GroupNormProblem& problem = launch.problem;
  const Place<kChannelsLast> place(problem, launch.grid, gridDim.x - 1 - blockIdx.x);
  const Walk& walk = place.walk;
  const auto map_of = [&](int64_t sample, int channel) {
    const Moments moments = launch.of_group[sample * problem.groups + launch.group_width.quotient(channel)];
    return GroupStatistics(moments, problem.eps).map_of<T>(problem, channel);
  };
  wait_for_previous_kernel();

  Vector<T, kWidth> loaded[kSteps] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (step < walk.steps)
      loaded[step] = loaded[step].load(walk.at(static_cast<const T*>(problem.input), step));
  }

  ChannelMap maps[kChannels];
  if constexpr (kChannelsLast) {
    __shared__ ChannelMap of_tile[kWidth][kNormTileChannels / kWidth + 1];
    const int first = place.tile * launch.grid.tile_channels();
    for (int i = threadIdx.x; i < launch.grid.tile_channels() && first + i < problem.channels;
         i += blockDim.x)
      of_tile[i % kWidth][i / kWidth] = map_of(place.run, first + i);
    __syncthreads();
    if (walk.steps == 0) return;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) maps[i] = of_tile[i][(place.channel - first) / kWidth];
  } else {
    if (walk.steps == 0) return;
    uint64_t sample = place.run;
    const int channel = peel(sample, problem.channels);
    maps[0] = map_of(sample, channel);
  }

  float values[kSteps * kWidth];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) loaded[step].to_floats(values + step * kWidth);
  apply_activation<kIsFloat<T>>(problem.pre_activation, values);
#pragma unroll
  for (int i = 0; i < kSteps * kWidth; ++i) values[i] = maps[i % kChannels](values[i]);
  finish_batch<T, kWidth>(problem, walk, 0, values);
}

__global__ void __launch_bounds__(kNormalizeThreads)
    merge_pieces_kernel(GroupPieces pieces, int64_t groups, Moments* merged, Team team) {
  const int64_t group = int64_t{blockIdx.x} * team.count() + team.index();
  wait_for_previous_kernel();
  const Moments moments = team.merge(pieces.data + group * pieces.count, group < groups ? pieces.count : 0);
  if (group < groups && team.member() == 0) merged[group] = moments;
}

}  // namespace

void launch_normalize(const GroupNormProblem& problem, const NormGrid& grid, const Moments* of_group,
                      const Execution& execution) {
  dispatch_loads(problem, grid, [&]<class T, int kWidth>() {
    dispatch_bool(problem.channels_last, [&]<bool kChannelsLast>() {
      launch<normalize_kernel<T, kWidth, kChannelsLast>>(
          execution, {grid.blocks, dim3(grid.threads)},
          Normalize{problem, grid, of_group, problem.group_width()});
    });
  });
}

void launch_merge_pieces(GroupPieces pieces, int64_t groups, Moments* merged, const Execution& execution) {
  const int team = team_for(ceil_div(pieces.count, 2), kNormalizeThreads),
            threads = team > kWarpSize ? team : 128;
  launch<merge_pieces_kernel>(execution, {ceil_div(groups, threads / team), dim3(threads)}, pieces, groups,
                              merged, Team{team});
}

}  // namespace fusewright
