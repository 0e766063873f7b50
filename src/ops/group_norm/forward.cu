// y = act((pre(x) - mean) / sqrt(variance + eps) * weight + bias), in either layout of NormGrid.
//
// A thread walks its vectors to gather moments. Channels-last, it keeps them for each of its channels, so a
// group may have any width. The block merges its threads' moments, behind barriers, into one piece for each
// group that it meets. If the plan is not single, the pieces go to device memory and normalize.cu does the
// rest.
//
// Otherwise the vectors stay in shared memory, the blocks of a cluster mail their pieces to each other, and
// each thread normalises what it read. So y may be x.
#include "block/cluster.cuh"
#include "ops/group_norm/channel_map.cuh"
#include "ops/group_norm/walk.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

struct NormLaunch {
  GroupNormProblem problem;
  NormGrid grid;
  bool is_single;
  int slots;
  GroupPieces pieces;
  int merging_team;  // for channels-last
  Divisor groups;
  Divisor group_width;
  Divisor period;  // vectors of a contiguous channel

  __device__ __forceinline__ bool is_in_cluster() const { return is_single && grid.slices.value() > 1; }
};

// A walk through the input, after the pre-activation. Its first loads start when it is made.
template <class T, int kWidth>
class Reader {
 public:
  static constexpr int kRows = norm_batch_rows(kWidth), kValues = kRows * kWidth;
  using Ring = WalkRing<T, kWidth, kRows>;

  __device__ __forceinline__ Reader(const NormLaunch& launch, const Walk& walk, char* memory)
      : launch_(launch), problem_(launch.problem), walk_(walk), ring_(memory, problem_.input) {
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
    read(true, [&](float (&values)[kValues], int step) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        if (row == 0 || step + row < walk_.steps) normalize_vector(values + row * kWidth, step + row);
      }
      finish_batch<T, kWidth>(problem_, walk_, step, values);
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

template <class T, int kWidth>
__global__ void __launch_bounds__(256, 4) contiguous_norm_kernel(const __grid_constant__ NormLaunch launch) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Mailbox mailbox;
  __shared__ Moments of_block[kMaxCluster];
  const GroupNormProblem& problem = launch.problem;
  const int slices = launch.grid.slices.value();
  if (launch.is_in_cluster()) mailbox.open(slices * sizeof(Moments));
  const Place<false> place(problem, launch.grid, blockIdx.x);
  const Team team{launch.grid.team};
  const bool exists = place.run < launch.grid.runs;
  wait_for_previous_kernel();

  Reader<T, kWidth> reader(launch, place.walk, memory);
  Moments own[1];
  reader.gather(own);
  Moments moments = team.merge(own[0]);
  if (!launch.is_single) {
    if (exists && team.member() == 0)
      launch.pieces.data[place.run * launch.pieces.count + place.slice] = moments;
    return;
  }
  if (launch.is_in_cluster()) {
    mailbox.wait_until_all_are_open();
    if (threadIdx.x < slices) mailbox.send(of_block + place.slice, threadIdx.x, moments);
    mailbox.wait_for_delivery();
    moments = Team{kMaxCluster}.merge(of_block, slices);
  }
  if (problem.saved && exists && place.slice == 0 && team.member() == 0) problem.saved[place.run] = moments;

  uint32_t sample = place.run;
  const int first_channel = peel(sample, launch.groups) * launch.group_width.value();
  const int first_vector = static_cast<int>(place.start) + team.member();
  const GroupStatistics statistics(moments, problem.eps);
  ChannelMap map;
  int mapped = -1;
  reader.normalize([&](float* values, int step) {
    const int channel = first_channel + launch.period.quotient(first_vector + step * team.size);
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
  const Place<true> at_first(problem, grid, blockIdx.x);
  if (launch.is_in_cluster()) mailbox.open(TileGroups(launch, at_first).count * slices * sizeof(Moments));
  wait_for_previous_kernel();

  Reader<T, kWidth> reader(launch, at_first.walk, memory);
  Moments own[kWidth];
  reader.gather(own);
  const Place<true> place(problem, grid,
                          fresh(blockIdx.x));  // gathering has no registers to keep it in
  const TileGroups groups(launch, place);
  const Team team = groups.team;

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
    } else if (launch.is_single) {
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
  if (!launch.is_single) return;

  if (launch.is_in_cluster()) {
    mailbox.wait_for_delivery();
    groups.for_each(
        [&](int group, bool exists) { return team.merge(of_block + group * slices, exists ? slices : 0); },
        [&](int group, const Moments& moments) {
          if (team.member() == 0) of_group[group] = moments;
        });
  }
  __syncthreads();
  if (problem.saved && place.slice == 0) {
    for (int group = threadIdx.x; group < groups.count; group += blockDim.x)
      problem.saved[groups.first_in_tensor + group] = of_group[group];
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

}  // namespace

void launch_group_norm(const GroupNormProblem& problem, const GroupNormPlan& plan, GroupPieces pieces,
                       const Execution& execution) {
  const NormGrid& grid = plan.grid;
  const int merging_team =
      std::bit_floor<unsigned>(std::clamp(grid.threads / plan.groups_of_block, 1, kWarpSize));
  const NormLaunch norm{problem,
                        grid,
                        plan.is_single,
                        plan.slots,
                        pieces,
                        merging_team,
                        problem.groups,
                        problem.group_width(),
                        problem.pixels / grid.width};
  const LaunchShape shape{
      grid.blocks, dim3(grid.threads),
      plan.ring_bytes(problem.input_dtype) + (problem.channels_last ? plan.thread_moments_bytes() : 0),
      plan.is_single ? static_cast<int>(grid.slices.value()) : 1};
  dispatch_loads(problem, grid, [&]<class T, int kWidth>() {
    if (problem.channels_last) return launch<channels_last_norm_kernel<T, kWidth>>(execution, shape, norm);
    launch<contiguous_norm_kernel<T, kWidth>>(execution, shape, norm);
  });
}

}  // namespace fusewright
