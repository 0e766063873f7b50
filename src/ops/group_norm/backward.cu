// The gradients of  y = act(z),  z = n * weight + bias,  n = (pre(x) - mean) / deviation.  With g = dy
// act'(z):
//
//   d bias = sum of g                d weight = sum of g n                 (over a channel)
//   dx = pre'(x) / deviation * (weight g - average(weight g) - n average(weight g n))   (over a group)
//
// Both activations are recomputed. A thread stays with its channels, in either layout of NormGrid. One launch
// writes the two sums for each slice of each channel; a small one folds them into groups and parameters; a
// third walks backwards and writes dx. Threads meet only to add sums, behind barriers and in a fixed order.
#include "ops/group_norm/channel_gradient.cuh"
#include "ops/group_norm/walk_ring.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kThreads = 256;

struct BackwardLaunch {
  GroupNormBackwardProblem problem;
  NormGrid grid;
  GradientSums* of_slice;
  GradientSums* of_group;  // averages, with the weights
  Divisor group_width;
};

// For sm_80, CUDA 12 cannot fit the largest variants into a third of the registers.
#if __CUDA_ARCH__ == 800 && __CUDACC_VER_MAJOR__ == 12
constexpr int kBlocksOfLargest = 2;
#else
constexpr int kBlocksOfLargest = 3;
#endif

template <class T, class Grad, int kWidth, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, kChannelsLast && sizeof(Grad) > sizeof(T) ? kBlocksOfLargest : 3)
    norm_backward_kernel(const __grid_constant__ BackwardLaunch launch, bool gathers_sums) {
  constexpr int kRows = norm_batch_rows(kWidth), kValues = kRows * kWidth,
                kChannels = kChannelsLast ? kWidth : 1;
  const GroupNormProblem& problem = launch.problem.forward;
  const NormGrid& grid = launch.grid;
  const Place<kChannelsLast> place(problem, grid, gathers_sums ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  const Walk walk = gathers_sums ? place.walk : place.walk.reversed();
  uint64_t sample = place.run;
  const int channel = kChannelsLast ? place.channel : peel(sample, problem.channels);
  const auto group_of = [&](int i) {
    return sample * problem.groups + launch.group_width.quotient(channel + i);
  };
  wait_for_previous_kernel();

  extern __shared__ __align__(16) char memory[];
  const WalkRing<T, kWidth, kRows> inputs(memory, problem.input);
  const WalkRing<Grad, kWidth, kRows> grads(memory + inputs.bytes(kNormBatchesAhead), problem.output);
  const auto fetch = [&](int slot, int step) {
    inputs.fetch(slot, walk, step), grads.fetch(slot, walk, step);
  };
  start_walk<kRows>(fetch);

  // While gathering, the sums of g and of g (pre(x) - mean). Afterwards, the factors of 1 and of that
  // difference in dx.
  GradientSums terms[kChannels] = {};
  ChannelMap maps[kChannels];
#pragma unroll
  for (int i = 0; i < kChannels && walk.steps > 0; ++i) {
    const GroupStatistics statistics(problem.saved[group_of(i)], problem.eps);
    maps[i] = statistics.map_of(Affine::load<T>(problem, channel + i));
    if (!gathers_sums) terms[i] = factors_of(launch.of_group[group_of(i)], statistics);
  }

  for_each_batch<kRows>(walk, fetch, [&](int slot, int step) {
    float g[kValues], centred[kValues];
    inputs.read(slot, centred), grads.read(slot, g);
    reach_norm<T, Grad>(problem, maps, centred, g);
    if (gathers_sums) {
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        if (i >= kWidth && step + i / kWidth >= walk.steps) break;
        GradientSums& sums = terms[i % kChannels];
        sums = {sums.plain + g[i], fmaf(g[i], centred[i], sums.weighted)};
      }
    } else {
      reach_input<T>(problem, maps, terms, centred, g, [&](float (&x)[kValues]) { inputs.read(slot, x); });
      store_batch<T, kWidth>(launch.problem.grad_input, walk, step, g);
    }
  });
  if (!gathers_sums) return;

  const auto write = [&](int own_channel, GradientSums sums) {
    const GroupStatistics statistics(problem.saved[group_of(own_channel - channel)], problem.eps);
    launch.of_slice[(sample * problem.channels + own_channel) * grid.slices.value() + place.slice] =
        normalised(sums, statistics);
  };
  if constexpr (kChannelsLast) {
    __shared__ GradientSums of_thread[kThreads * kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) of_thread[threadIdx.x * kWidth + i] = terms[i];
    __syncthreads();
    const int tile = grid.tile_channels();
    for (int i = threadIdx.x; i < tile && place.tile * tile + i < problem.channels; i += blockDim.x) {
      GradientSums sums{};
      for (int row = 0; row < grid.rows.value(); ++row) {
        sums.plain += of_thread[row * tile + i].plain, sums.weighted += of_thread[row * tile + i].weighted;
      }
      write(place.tile * tile + i, sums);
    }
  } else {
    const Team team{grid.team};
    team.sum(terms[0].plain, terms[0].weighted);
    if (place.run < grid.runs && team.member() == 0) write(channel, terms[0]);
  }
}

// The first blocks have a team for each group, and the others one for each channel.
template <class T>
__global__ void __launch_bounds__(kThreads)
    fold_sums_kernel(const __grid_constant__ BackwardLaunch launch, uint32_t group_blocks, Team of_groups,
                     Team of_channels) {
  const GroupNormProblem& problem = launch.problem.forward;
  const bool is_group = blockIdx.x < group_blocks;
  const Team team = is_group ? of_groups : of_channels;
  const int64_t index =
      int64_t{is_group ? blockIdx.x : blockIdx.x - group_blocks} * team.count() + team.index();
  const bool exists = index < (is_group ? problem.samples * problem.groups : problem.channels);
  const int64_t slices = launch.grid.slices.value(), width = launch.group_width.value();
  const int64_t parts = exists ? (is_group ? width : problem.samples) * slices : 0;
  const int64_t first_channel = index % problem.groups * width;
  wait_for_previous_kernel();

  float plain[1] = {}, weighted[1] = {};
#pragma unroll 4
  for (int64_t part = team.member(); part < parts; part += team.size) {
    const int64_t outer = slices == 1 ? part : launch.grid.slices.quotient(part),
                  slice = part - outer * slices;
    const GradientSums sums =
        launch
            .of_slice[(is_group ? index * width + outer : outer * problem.channels + index) * slices + slice];
    const float weight = is_group ? load_channel<T>(problem.weight, first_channel + outer, 1.0f) : 1.0f;
    plain[0] = fmaf(weight, sums.plain, plain[0]), weighted[0] = fmaf(weight, sums.weighted, weighted[0]);
  }
  team.sum(plain[0], weighted[0]);
  if (!exists || team.member() != 0) return;
  if (is_group) {
    const float count = static_cast<float>(width * problem.pixels);
    launch.of_group[index] = {plain[0] / count, weighted[0] / count};
  } else {
    store_channel<T>(launch.problem.grad_bias, index, plain[0]);
    store_channel<T>(launch.problem.grad_weight, index, weighted[0]);
  }
}

// The groups are left out if there is no place for their sums.
void launch_fold(const BackwardLaunch& norm, const Execution& execution) {
  const GroupNormProblem& problem = norm.problem.forward;
  const auto team_of = [&](int64_t count) {
    const int team = team_for(ceil_div(count * norm.grid.slices.value(), 4), kThreads);
    return Team{team > kWarpSize ? kThreads : team};
  };
  const Team of_groups = team_of(problem.group_width()), of_channels = team_of(problem.samples);
  const int64_t group_blocks =
      norm.of_group ? ceil_div(problem.samples * problem.groups, kThreads / of_groups.size) : 0;
  dispatch_type(problem.input_dtype, [&]<class T>() {
    launch<fold_sums_kernel<T>>(
        execution, {group_blocks + ceil_div(problem.channels, kThreads / of_channels.size), kThreads}, norm,
        static_cast<uint32_t>(group_blocks), of_groups, of_channels);
  });
}

}  // namespace

void launch_parameter_fold(const GroupNormBackwardProblem& backward, int64_t slabs, GradientSums* of_slab,
                           const Execution& execution) {
  BackwardLaunch norm{backward, {}, of_slab};
  norm.problem.forward.samples = slabs;
  launch_fold(norm, execution);
}

void launch_group_norm_backward(const GroupNormBackwardProblem& backward, const NormGrid& grid,
                                GradientSums* of_slice, GradientSums* of_group, const Execution& execution) {
  const GroupNormProblem& problem = backward.forward;
  const BackwardLaunch norm{backward, grid, of_slice, of_group, problem.group_width()};
  const int shared_bytes = kNormBatchesAhead * norm_batch_rows(grid.width) * grid.threads * grid.width *
                           (element_bytes(problem.input_dtype) + element_bytes(problem.output_dtype));

  dispatch_type(problem.input_dtype, [&]<class T>() {
    const auto walk = [&](bool gathers_sums) {
      dispatch_bool(problem.output_dtype == DType::kFloat32, [&]<bool kIsWide>() {
        dispatch_bool(grid.width > 1, [&]<bool kInVectors>() {
          dispatch_bool(problem.channels_last, [&]<bool kChannelsLast>() {
            launch<norm_backward_kernel<T, std::conditional_t<kIsWide, float, T>, kInVectors ? 4 : 1,
                                        kChannelsLast>>(
                execution, {grid.blocks, dim3(grid.threads), shared_bytes}, norm, gathers_sums);
          });
        });
      });
    };
    walk(true);
    launch_fold(norm, execution);
    if (backward.grad_input) walk(false);
  });
}

}  // namespace fusewright
