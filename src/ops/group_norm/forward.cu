// y = act((pre(x) - mean) / sqrt(variance + eps) * weight + bias), in either layout of NormGrid.
//
// A block copies its whole slice to shared memory at once, and fetches its channels' parameters meanwhile.
// It merges its threads' moments, behind barriers, into one piece for each group that it meets. The blocks of
// a cluster mail their pieces to each other, and each thread normalises what it copied. So y may be x.
//
// Groups too large for that take two launches, which run the first and the second half of this. A launch that
// normalises runs backwards, because what the kernel before it touched last is the likeliest to be in L2.
#include "block/cluster.cuh"
#include "ops/group_norm/channel_map.cuh"
#include "ops/group_norm/held_slice.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

struct NormLaunch {
  GroupNormProblem problem;
  GroupNormPlan plan;
  GroupPieces pieces;       // if set, the launch only writes these
  const Moments* of_group;  // if set, it only normalises
  Divisor groups;
  Divisor channels;
  Divisor group_width;
  Divisor period;  // vectors of a contiguous channel, or 2^30 if that is less
  int merging_team;

  __device__ __forceinline__ bool is_in_cluster() const {
    return plan.is_single && plan.grid.slices.value() > 1;
  }
  // Whether its traffic should leave L2 first, so that what the second launch has yet to read stays.
  __device__ __forceinline__ bool passes_through_l2() const {
    return of_group ? plan.uncached_blocks > 0 : blockIdx.x < plan.uncached_blocks;
  }
  __device__ __forceinline__ uint32_t block() const {
    return pieces.data ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  }
};

// Flat, every value has parameters of its own, so those are read as they are needed.
template <class T, int kWidth, bool kFlat>
__global__ void __launch_bounds__(kNormMaxThreads, kFlat ? 2 : 3)
    contiguous_norm_kernel(const __grid_constant__ NormLaunch launch) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Mailbox mailbox;
  __shared__ Moments of_block[kMaxCluster];
  const GroupNormProblem& problem = launch.problem;
  const NormGrid& grid = launch.plan.grid;
  const int slices = grid.slices.value();
  if (launch.is_in_cluster()) mailbox.open(slices * sizeof(Moments));
  const Place<false> place(problem, grid, launch.block());
  const Team team{grid.team};
  const bool exists = place.run < grid.runs, leads = exists && team.member() == 0;
  const int64_t period = problem.pixels / kWidth,
                skipped = kFlat || place.start == 0 || launch.pieces.data ? 0 : place.start / period;
  uint32_t sample = place.run - (kFlat ? 0 : team.index());
  const int first_channel = peel(sample, launch.groups) * launch.group_width.value() + skipped;
  const int channels = kFlat || launch.pieces.data ? 0 : launch.plan.channels_of_block;
  const auto fetch_affine = [&](int i) {
    uint32_t channel = first_channel + i;
    return i < channels ? Affine::fetch<T>(problem, peel(channel, launch.channels)) : uint2{};
  };
  // Of the slice, counted from the start of its first channel.
  int first_vector =
      launch.period.value() - clamp_to((skipped + 1) * period - place.start, launch.period.value());
  wait_for_previous_kernel();

  uint2 affine = fetch_affine(threadIdx.x);
  Moments moments = launch.of_group && exists ? launch.of_group[place.run] : Moments{};
  const HeldSlice<T, kWidth> slice(problem, place.walk, memory, blockDim.x, launch.passes_through_l2());
  Affine* affines = reinterpret_cast<Affine*>(memory + launch.plan.slice_bytes);
#pragma unroll 1
  for (int i = threadIdx.x; i < channels; affine = fetch_affine(i += blockDim.x))
    affines[i] = Affine::convert<T>(problem, affine);
  slice.wait();
  if (!launch.of_group) moments = team.merge(slice.moments());
  if (launch.pieces.data) {
    if (leads) launch.pieces.data[place.run * launch.pieces.count + place.slice] = moments;
    return;
  }
  if (launch.is_in_cluster()) {
    mailbox.wait_until_all_are_open();
    if (threadIdx.x < slices) mailbox.send(of_block + place.slice, threadIdx.x, moments);
    mailbox.wait_for_delivery();
    moments = Team{kMaxCluster}.merge(of_block, slices);
  }
  if (problem.saved && launch.plan.is_single && leads && place.slice == 0) problem.saved[place.run] = moments;
  __syncthreads();

  const GroupStatistics statistics(moments, problem.eps);
  if constexpr (kFlat) {
    const int own = first_channel + (static_cast<int>(place.start) + team.member()) * kWidth;
    return slice.write([&](float (&values)[kWidth], int step) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        values[i] =
            statistics.map_of(Affine::load<T>(problem, own + step * place.walk.stride + i))(values[i]);
    });
  }
  affines += team.index() * launch.group_width.value(), first_vector += team.member();
  slice.write([&](float (&values)[kWidth], int step) {
    const ChannelMap map =
        statistics.map_of(affines[launch.period.quotient(first_vector + step * team.size)]);
#pragma unroll
    for (float& value : values) value = map(value);
  });
}

// The channels of a block, and the groups that they meet.
struct Tile {
  int index;
  int first_channel;
  int channels;
  int first_group;
  int groups;
  int64_t first_group_in_tensor;

  __device__ __forceinline__ Tile(const NormLaunch& launch, const Place<true>& place)
      : index(place.tile),
        first_channel(index * launch.plan.grid.tile_channels()),
        channels(
            min(launch.plan.grid.tile_channels(), static_cast<int>(launch.problem.channels) - first_channel)),
        first_group(launch.group_width.quotient(first_channel)),
        groups(launch.group_width.quotient(first_channel + channels - 1) - first_group + 1),
        first_group_in_tensor(place.run * launch.problem.groups + first_group) {}
};

// Calls `keep(group, moments)` in a team of threads for each group of the tile. To measure, threads trade
// their vectors for pairs of channels: a group may then have any width, and there are few parts to merge.
template <class T, int kWidth, class Keep>
__device__ __forceinline__ void measure_tile(const NormLaunch& launch, const Tile& tile, int pixels,
                                             char* memory, Keep keep) {
  constexpr int kPair = norm_measured_width(kWidth);
  const int columns = launch.plan.measured_columns.value(), rows = launch.plan.measuring_rows.value();
  uint32_t row = threadIdx.x;
  const int channel = peel(row, launch.plan.measured_columns) * kPair;
  Moments* of_thread = reinterpret_cast<Moments*>(memory + launch.plan.slice_bytes);  // by channel and row
  __syncthreads();
  if (row < rows && channel < tile.channels) {
    Moments own[kPair];
    measure(reinterpret_cast<const Vector<T, kPair>*>(memory) + threadIdx.x, rows * columns,
            launch.plan.measuring_rows.quotient(pixels + rows - 1 - row), launch.problem.output_dtype, own);
#pragma unroll
    for (int i = 0; i < kPair; ++i) of_thread[(channel + i) * rows + row] = own[i];
  }
  __syncthreads();

  const Team team{launch.merging_team};
  const int width = launch.group_width.value();
#pragma unroll 1
  for (int done = 0; done + warp_index() * kWarpSize / team.size < tile.groups; done += team.count()) {
    const int group = done + team.index(), start = (tile.first_group + group) * width - tile.first_channel;
    const int first = max(start, 0), end = min(start + width, tile.channels);
    const Moments moments = team.merge(of_thread + first * rows, (end - first) * rows);
    if (group < tile.groups) keep(group, moments, team);
  }
}

// A group that straddles tiles has pieces from each. Its last tile fills the places left over.
__device__ __forceinline__ void write_piece(const NormLaunch& launch, const Tile& tile, int slice, int group,
                                            const Moments& moments) {
  const int width = launch.group_width.value(), start = (tile.first_group + group) * width,
            slices = launch.plan.grid.slices.value();
  Moments* pieces = launch.pieces.data + (tile.first_group_in_tensor + group) * launch.pieces.count;
  int piece = (tile.index - start / launch.plan.grid.tile_channels()) * slices + slice;
  pieces[piece] = moments;
#pragma unroll 1
  while (start + width <= tile.first_channel + tile.channels && (piece += slices) < launch.pieces.count)
    pieces[piece] = {};
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kNormMaxThreads, 2)
    channels_last_norm_kernel(const __grid_constant__ NormLaunch launch) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Mailbox mailbox;
  const GroupNormProblem& problem = launch.problem;
  const NormGrid& grid = launch.plan.grid;
  const int slices = grid.slices.value();
  const Place<true> place(problem, grid, launch.block());
  const Tile tile(launch, place);
  if (launch.is_in_cluster()) mailbox.open(tile.groups * slices * sizeof(Moments));
  Moments* of_block = reinterpret_cast<Moments*>(memory + launch.plan.mail_offset);  // by group and slice
  ChannelMap* maps = reinterpret_cast<ChannelMap*>(memory + launch.plan.maps_offset);
  wait_for_previous_kernel();

  const int channel = tile.first_channel + threadIdx.x,
            group = launch.group_width.quotient(channel) - tile.first_group;
  const bool maps_channel = threadIdx.x < tile.channels && !launch.pieces.data;
  const uint2 affine = maps_channel ? Affine::fetch<T>(problem, channel) : uint2{};
  Moments moments =
      maps_channel && launch.of_group ? launch.of_group[tile.first_group_in_tensor + group] : Moments{};
  const HeldSlice<T, kWidth> slice(problem, place.walk, memory, grid.rows.value() * grid.team,
                                   launch.passes_through_l2());
  slice.wait();

  if (!launch.of_group) {
    if (launch.is_in_cluster()) mailbox.wait_until_all_are_open();
    const int pixels = clamp_to(grid.length - place.start, grid.slice_length);
    measure_tile<T, kWidth>(launch, tile, pixels, memory, [&](int measured, const Moments& piece, Team team) {
      if (launch.is_in_cluster()) {
#pragma unroll 1
        for (int rank = team.member(); rank < slices; rank += team.size)
          mailbox.send(of_block + measured * slices + place.slice, rank, piece);
      } else if (team.member() == 0) {
        launch.pieces.data ? write_piece(launch, tile, place.slice, measured, piece)
                           : void(of_block[measured] = piece);
      }
    });
    if (launch.pieces.data) return;
    launch.is_in_cluster() ? mailbox.wait_for_delivery() : __syncthreads();
    if (maps_channel) {
      const auto for_each_slice = [&](auto visit) {
#pragma unroll 2
        for (int i = 0; i < slices; ++i) visit(Moments{of_block[group * slices + i]});
      };
      moments = slices == 1 ? of_block[group] : combine(for_each_slice, [](float&, float&) {});
      if (problem.saved && place.slice == 0 &&
          channel == (tile.first_group + group) * launch.group_width.value())
        problem.saved[tile.first_group_in_tensor + group] = moments;
    }
  }
  if (maps_channel)  // by position in a vector first, against bank conflicts
    maps[threadIdx.x % kWidth * grid.team + threadIdx.x / kWidth] =
        GroupStatistics(moments, problem.eps).map_of(Affine::convert<T>(problem, affine));
  __syncthreads();

  ChannelMap own[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i)
    own[i] = maps[i * grid.team + (place.channel - tile.first_channel) / kWidth];
  slice.write([&](float (&values)[kWidth], int) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = own[i](values[i]);
  });
}

constexpr int kMergeThreads = 512;

__global__ void __launch_bounds__(kMergeThreads)
    merge_pieces_kernel(GroupPieces pieces, int64_t groups, Moments* merged, Team team) {
  const int64_t group = int64_t{blockIdx.x} * team.count() + team.index();
  wait_for_previous_kernel();
  const Moments moments = team.merge(pieces.data + group * pieces.count, group < groups ? pieces.count : 0);
  if (group < groups && team.member() == 0) merged[group] = moments;
}

}  // namespace

void launch_group_norm(const GroupNormProblem& problem, const GroupNormPlan& plan, GroupPieces pieces,
                       const Moments* of_group, const Execution& execution) {
  const NormGrid& grid = plan.grid;
  const NormLaunch norm{problem,
                        plan,
                        pieces,
                        of_group,
                        problem.groups,
                        problem.channels,
                        problem.group_width(),
                        std::min<int64_t>(problem.pixels / grid.width, 1 << 30),
                        static_cast<int>(std::bit_floor<unsigned>(
                            std::clamp(grid.threads / plan.groups_of_block, 1, kWarpSize)))};
  const LaunchShape shape{grid.blocks, dim3(grid.threads), plan.shared_bytes,
                          plan.is_single ? static_cast<int>(grid.slices.value()) : 1};
  dispatch_type(problem.input_dtype, [&]<class T>() {
    const auto launch_with = [&]<int kWidth>() {
      if (problem.channels_last) return launch<channels_last_norm_kernel<T, kWidth>>(execution, shape, norm);
      dispatch_bool(problem.is_flat(), [&]<bool kFlat>() {
        launch<contiguous_norm_kernel<T, kWidth, kFlat>>(execution, shape, norm);
      });
    };
    if (grid.width == 1) return launch_with.template operator()<1>();
    if (grid.width == 4) return launch_with.template operator()<4>();
    launch_with.template operator()<kVectorWidth<T>>();
  });
}

void launch_merge_pieces(GroupPieces pieces, int64_t groups, Moments* merged, const Execution& execution) {
  const int team = team_for(ceil_div(pieces.count, 2), kMergeThreads),
            threads = team > kWarpSize ? team : 128;
  launch<merge_pieces_kernel>(execution, {ceil_div(groups, threads / team), dim3(threads)}, pieces, groups,
                              merged, Team{team});
}

}  // namespace fusewright
