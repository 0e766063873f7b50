// y = act((pre(x) - mean) / sqrt(variance + eps) * weight + bias), in either layout of NormGrid.
//
// A thread walks its vectors once to gather moments and once to normalise them. In a single kernel they stay
// in shared memory in between. Otherwise the second walk runs backwards, because what was read last is the
// likeliest to be in L2. A thread writes only what it has itself read, so y may be x. Channels-last, it keeps
// moments for each of its channels, so a group may have any width.
//
// The block merges its threads' moments into one piece for each group that it meets. If both passes are one
// kernel, the blocks of a cluster mail their pieces to each other. Otherwise the pieces go through device
// memory.
#include "block/cluster.cuh"
#include "ops/group_norm/channel_map.cuh"
#include "ops/group_norm/walk.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

struct NormLaunch {
  GroupNormProblem problem;
  NormGrid grid;
  NormPass pass;
  int slots;
  GroupPieces pieces;
  int merging_team;  // for channels-last
  Divisor groups;
  Divisor group_width;
  Divisor period;  // vectors of a contiguous channel

  __device__ __forceinline__ bool is_in_cluster() const {
    return pass == NormPass::kBoth && grid.slices.value() > 1;
  }
};

// A walk through the input, after the pre-activation. Its first loads start when it is made.
template <class T, int kWidth>
class Reader {
 public:
  static constexpr int kRows = norm_batch_rows(kWidth), kValues = kRows * kWidth;
  using Ring = WalkRing<T, kWidth, kRows>;

  __device__ __forceinline__ Reader(const NormLaunch& launch, const Walk& walk, char* memory)
      : launch_(launch),
        problem_(launch.problem),
        walk_(launch.pass == NormPass::kNormalize ? walk.reversed() : walk),
        ring_(memory, problem_.input) {
    start_walk<kRows>([&](int slot, int step) { ring_.fetch(slot, walk_, step); });
  }

  // Of the walk's values, or with kSeparate = kWidth of each position in a vector.
  template <int kSeparate>
  __device__ __forceinline__ void gather(Moments (&moments)[kSeparate]) {
    constexpr float kPerStep = kWidth / kSeparate;
    RunningMoments running[kSeparate];
    read(false, [&](float (&values)[kValues], int step) {
      if (step == 0) {
#pragma unroll
        for (int i = 0; i < kSeparate; ++i) running[i].pivot = values[i];
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row > 0 && step + row >= walk_.steps) break;
#pragma unroll
        for (int i = 0; i < kWidth; ++i) running[i % kSeparate].add(values[row * kWidth + i]);
      }
      const int done = step + kRows;
      if ((done & (done - 1)) != 0 || done * kPerStep < 4 || done >= walk_.steps) return;
#pragma unroll
      for (RunningMoments& sums : running) sums.move_pivot_to_mean(done * kPerStep);
    });
#pragma unroll
    for (int i = 0; i < kSeparate; ++i) moments[i] = running[i].finish(walk_.steps * kPerStep);
  }

  // `normalize_vector(values, step)` maps one vector in place.
  template <class NormalizeVector>
  __device__ __forceinline__ void normalize(NormalizeVector normalize_vector) {
    read(launch_.pass == NormPass::kBoth, [&](float (&values)[kValues], int step) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row == 0 || step + row < walk_.steps) normalize_vector(values + row * kWidth, step + row);
      }
      apply_activation<kIsFloat<T>>(problem_.activation, values);
      if (kIsFloat<T> || problem_.output_dtype == DType::kFloat32) {
        store_batch<float, kWidth>(problem_.output, walk_, step, values);
      } else {
        store_batch<T, kWidth>(problem_.output, walk_, step, values);
      }
    });
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void read(bool is_held, Visit visit) {
    const auto fetch = [&](int slot, int step) {
      if (!is_held) ring_.fetch(slot, walk_, step);
    };
    for_each_batch<kRows>(walk_, launch_.slots, fetch, [&](int slot, int step) {
      float values[kValues];
      ring_.read(slot, values);
      apply_activation<kIsFloat<T>>(problem_.pre_activation, values);
      visit(values, step);
    });
  }

  const NormLaunch& launch_;
  const GroupNormProblem& problem_;
  Walk walk_;
  Ring ring_;
};

__device__ __forceinline__ uint32_t block_of(const NormLaunch& launch) {
  return launch.pass == NormPass::kNormalize ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
}

template <class T, int kWidth>
__global__ void __launch_bounds__(256, 4) contiguous_norm_kernel(const __grid_constant__ NormLaunch launch) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Mailbox mailbox;
  __shared__ Moments of_block[kMaxCluster];
  const GroupNormProblem& problem = launch.problem;
  const int slices = launch.grid.slices.value();
  if (launch.is_in_cluster()) mailbox.open(slices * sizeof(Moments));
  const Place<false> place(problem, launch.grid, block_of(launch));
  const Team team{launch.grid.team};
  const bool exists = place.run < launch.grid.runs;
  wait_for_previous_kernel();

  Reader<T, kWidth> reader(launch, place.walk, memory);
  Moments own[1] = {};
  if (launch.pass != NormPass::kNormalize) reader.gather(own);
  Moments* pieces = launch.pieces.data + place.run * launch.pieces.count;
  Moments moments = launch.pass == NormPass::kNormalize ? team.merge(pieces, exists ? launch.pieces.count : 0)
                                                        : team.merge(own[0]);
  if (launch.pass == NormPass::kStatistics) {
    if (exists && team.member() == 0) pieces[place.slice] = moments;
    return;
  }
  if (launch.is_in_cluster()) {
    mailbox.wait_until_all_are_open();
    if (threadIdx.x < slices) mailbox.send(of_block + place.slice, threadIdx.x, moments);
    mailbox.wait_for_delivery();
    moments = Team{kMaxCluster}.merge(of_block, slices);
  }
  if (problem.saved && exists && place.slice == 0 && team.member() == 0) problem.saved[place.run] = moments;

  // Positions count vectors. A channel longer than any slice is cut short, so that they fit 31 bits.
  uint64_t first_channel = place.start;
  const int64_t per_channel = problem.pixels / kWidth,
                rest = per_channel - (place.start ? peel(first_channel, per_channel) : 0);
  uint32_t sample = place.run;
  first_channel += peel(sample, launch.groups) * launch.group_width.value();
  const int period = launch.period.value();
  const bool is_reversed = launch.pass == NormPass::kNormalize;
  const int first =
      period - clamp_to(rest, period) + team.member() + is_reversed * (place.walk.steps - 1) * team.size;
  const int stride = is_reversed ? -team.size : team.size;

  const GroupStatistics statistics(moments, problem.eps);
  ChannelMap map;
  int mapped = -1;
  reader.normalize([&](float* values, int step) {
    const int channel = static_cast<int>(first_channel) + launch.period.quotient(first + step * stride);
    if (channel != mapped) map = statistics.map_of<T>(problem, mapped = channel);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = map(values[i]);
  });
}

// The groups that a block's tile of channels meets. Each team of threads takes one at a time.
struct TileGroups {
  int first_channel;
  int end_channel;
  int first;
  int count;
  int64_t first_in_tensor;
  Team team;

  __device__ __forceinline__ TileGroups(const NormLaunch& launch, const Place<true>& place)
      : first_channel(place.tile * launch.grid.tile_channels()),
        end_channel(
            min(first_channel + launch.grid.tile_channels(), static_cast<int>(launch.problem.channels))),
        first(launch.group_width.quotient(first_channel)),
        count(launch.group_width.quotient(end_channel - 1) - first + 1),
        first_in_tensor(place.run * launch.problem.groups + first),
        team{launch.merging_team} {}

  // `merge(group, exists)` is called by whole warps, and `keep(group, moments)` by the teams that have one.
  template <class Merge, class Keep>
  __device__ __forceinline__ void for_each(Merge merge, Keep keep) const {
#pragma unroll 1
    for (int done = 0; done < count; done += team.count()) {
      const int group = done + team.index();
      const Moments moments = merge(group, group < count);
      if (group < count) keep(group, moments);
    }
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kNormMaxThreads, 2)
    channels_last_norm_kernel(const __grid_constant__ NormLaunch launch) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Mailbox mailbox;
  __shared__ Moments of_block[kNormTileChannels];
  __shared__ Moments of_group[kNormTileChannels];
  const GroupNormProblem& problem = launch.problem;
  const NormGrid& grid = launch.grid;
  const int slices = grid.slices.value(), group_width = launch.group_width.value();
  const Place<true> at_first(problem, grid, block_of(launch));
  if (launch.is_in_cluster()) mailbox.open(TileGroups(launch, at_first).count * slices * sizeof(Moments));
  wait_for_previous_kernel();

  Reader<T, kWidth> reader(launch, at_first.walk, memory);
  Moments own[kWidth] = {};
  if (launch.pass != NormPass::kNormalize) reader.gather(own);
  const Place<true> place(problem, grid,
                          fresh(block_of(launch)));  // gathering has no registers to keep it in
  const TileGroups groups(launch, place);
  const Team team = groups.team;
  if (launch.pass != NormPass::kNormalize) {
    // By channel and row, so a group's are neighbours. An empty one after each vector's avoids bank
    // conflicts.
    Moments* of_thread = reinterpret_cast<Moments*>(memory + Reader<T, kWidth>::Ring::bytes(launch.slots));
    const int rows = grid.rows.value();
    const auto of_channel = [&](int channel) { return of_thread + channel * rows + channel / kWidth; };
    uint32_t row = fresh_thread_index();
    Moments* own_first = of_channel(peel(row, grid.vectors_of_tile) * kWidth);
#pragma unroll
    for (int i = 0; i < kWidth && row < rows; ++i) own_first[i * rows + row] = own[i];
    if (row == 0) own_first[kWidth * rows] = {};
    __syncthreads();
    if (launch.is_in_cluster()) mailbox.wait_until_all_are_open();

    const auto merge_threads = [&](int group, bool exists) {
      const int start = (groups.first + group) * group_width - groups.first_channel;
      const Moments *first = of_channel(max(start, 0)),
                    *end = of_channel(min(start + group_width, groups.end_channel - groups.first_channel));
      return team.merge(first, exists ? end - first : 0);
    };
    groups.for_each(merge_threads, [&](int group, const Moments& moments) {
      if (launch.is_in_cluster()) {
        for (int rank = team.member(); rank < slices; rank += team.size)
          mailbox.send(of_block + group * slices + place.slice, rank, moments);
      } else if (launch.pass == NormPass::kBoth) {
        if (team.member() == 0) of_group[group] = moments;
      } else if (team.member() == 0) {
        // A group that straddles tiles has pieces from each. Its last tile fills the places left over.
        const int start = (groups.first + group) * group_width;
        Moments* pieces = launch.pieces.data + (groups.first_in_tensor + group) * launch.pieces.count;
        int piece = (place.tile - start / grid.tile_channels()) * slices + place.slice;
        pieces[piece] = moments;
        while (start + group_width <= groups.end_channel && (piece += slices) < launch.pieces.count)
          pieces[piece] = {};
      }
    });
    if (launch.pass == NormPass::kStatistics) return;
  }

  if (launch.pass == NormPass::kNormalize || launch.is_in_cluster()) {
    if (launch.is_in_cluster()) mailbox.wait_for_delivery();
    groups.for_each(
        [&](int group, bool exists) {
          if (launch.is_in_cluster()) return team.merge(of_block + group * slices, exists ? slices : 0);
          return team.merge(launch.pieces.data + (groups.first_in_tensor + group) * launch.pieces.count,
                            exists ? launch.pieces.count : 0);
        },
        [&](int group, const Moments& moments) {
          if (team.member() == 0) of_group[group] = moments;
        });
  }
  __syncthreads();
  if (problem.saved && place.slice == 0) {
    for (int group = threadIdx.x; group < groups.count; group += blockDim.x) {
      if ((groups.first + group) * group_width >= groups.first_channel)
        problem.saved[groups.first_in_tensor + group] = of_group[group];
    }
  }
  if (place.walk.steps == 0) return;

  ChannelMap maps[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const Moments moments = of_group[launch.group_width.quotient(place.channel + i) - groups.first];
    maps[i] = GroupStatistics(moments, problem.eps).map_of<T>(problem, place.channel + i);
  }
  reader.normalize([&](float* values, int) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = maps[i](values[i]);
  });
}

__global__ void __launch_bounds__(kNormMaxThreads)
    merge_pieces_kernel(GroupPieces pieces, int64_t groups, Moments* merged, Team team) {
  const int64_t group = int64_t{blockIdx.x} * team.count() + team.index();
  wait_for_previous_kernel();
  const Moments moments = team.merge(pieces.data + group * pieces.count, group < groups ? pieces.count : 0);
  if (group < groups && team.member() == 0) merged[group] = moments;
}

}  // namespace

void launch_group_norm(const GroupNormProblem& problem, const GroupNormPlan& plan, NormPass pass,
                       GroupPieces pieces, const Execution& execution) {
  const NormGrid& grid = plan.grid;
  const int merging_team =
      std::bit_floor<unsigned>(std::clamp(grid.threads / plan.groups_of_block, 1, kWarpSize));
  const NormLaunch norm{problem,
                        grid,
                        pass,
                        plan.slots,
                        pieces,
                        merging_team,
                        problem.groups,
                        problem.group_width(),
                        std::min<int64_t>(problem.pixels / grid.width, 1 << 30)};
  LaunchShape shape{grid.blocks, dim3(grid.threads), plan.ring_bytes(problem.input_dtype),
                    pass == NormPass::kBoth ? static_cast<int>(grid.slices.value()) : 1};
  dispatch_type(problem.input_dtype, [&]<class T>() {
    const auto launch_with = [&]<int kWidth>() {
      if (!problem.channels_last) return launch<contiguous_norm_kernel<T, kWidth>>(execution, shape, norm);
      if (pass != NormPass::kNormalize) shape.shared_bytes += plan.thread_moments_bytes();
      launch<channels_last_norm_kernel<T, kWidth>>(execution, shape, norm);
    };
    if (grid.width == 1) return launch_with.template operator()<1>();
    if (grid.width == 4) return launch_with.template operator()<4>();
    launch_with.template operator()<kVectorWidth<T>>();
  });
}

void launch_merge_pieces(GroupPieces pieces, int64_t groups, Moments* merged, const Execution& execution) {
  const int team = team_for(ceil_div(pieces.count, 4), 256), threads = team > kWarpSize ? team : 128;
  launch<merge_pieces_kernel>(execution, {ceil_div(groups, threads / team), dim3(threads)}, pieces, groups,
                              merged, Team{team});
}

}  // namespace fusewright
