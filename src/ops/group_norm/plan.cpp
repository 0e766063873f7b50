#include "ops/group_norm/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

namespace fusewright {
namespace {

// A block that holds its slice should leave room for several more on its SM, and should not be tiny.
constexpr int64_t kGoodSliceBytes = 44 << 10;
constexpr int64_t kOneWaveBytes = 160 << 10;
constexpr int64_t kSmallestSliceBytes = 16 << 10;
constexpr int64_t kFewPixels = 128;           // too few to fill a block with a narrow tile of channels
constexpr int64_t kKeptInL2Bytes = 24 << 20;  // Hopper's has two halves, which may each hold a line
constexpr int kStaticSharedBytes = 1 << 10;

// The widest load that the layout and every pointer allow.
int load_width(const GroupNormProblem& problem, int widest, std::initializer_list<const void*> pointers) {
  const int64_t run = problem.is_flat()       ? problem.group_width()
                      : problem.channels_last ? problem.channels
                                              : problem.pixels;
  if (!std::ranges::all_of(pointers, [](const void* pointer) { return is_aligned(pointer, 16); })) return 1;
  return run % widest == 0 ? widest : run % 4 == 0 ? 4 : 1;
}

// `tile_channels` is for channels-last. Otherwise a run has `run_channels`.
NormGrid start_grid(const GroupNormProblem& problem, int width, int64_t tile_channels, int64_t run_channels) {
  if (!problem.channels_last) {
    return {.width = width,
            .runs = problem.samples * problem.channels / run_channels,
            .length = run_channels * problem.pixels / width};
  }
  const int team = static_cast<int>(std::min(tile_channels, problem.channels) / width);
  return {.width = width,
          .team = team,
          .runs = problem.samples,
          .length = problem.pixels,
          .tiles = ceil_div(problem.channels, tile_channels),
          .vectors_of_tile = team};
}

// Gives each thread about `steps` of `length`, in blocks of up to `most` threads.
void set_threads(NormGrid& grid, const GroupNormProblem& problem, int64_t length, int steps, int most) {
  if (!problem.channels_last) {
    grid.team =
        static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(ceil_div(length, steps), 1, most)));
    grid.threads = grid.team > 32 ? grid.team : 128;
    return;
  }
  // A walk's stride in bytes is 32 bits.
  const int64_t rows = std::min(ceil_div(length, steps), (1 << 28) / problem.channels);
  grid.rows = std::clamp<int64_t>(rows, 1, most / grid.team);
  grid.threads = round_up(grid.rows.value() * grid.team, 32);
}

int64_t steps_for(const NormGrid& grid, const GroupNormProblem& problem, int64_t length) {
  return ceil_div(length, problem.channels_last ? grid.rows.value() : grid.team);
}

int64_t blocks_of_slice(const GroupNormProblem& problem, const NormGrid& grid) {
  return problem.channels_last ? grid.runs * grid.tiles.value()
                               : ceil_div(grid.runs, grid.threads / grid.team);
}

void cut(NormGrid& grid, const GroupNormProblem& problem, int64_t slices) {
  grid.slices = slices;
  grid.slice_length = ceil_div(grid.length, slices);
  if (slices > 1 && !problem.channels_last)
    grid.slice_length = round_up(grid.slice_length, 8);  // whole lines
}

// The fewest channels that are whole groups and whole vectors, and at least `bytes` long.
int64_t whole_groups(const GroupNormProblem& problem, int width, int bytes) {
  const int64_t unit = std::lcm(problem.group_width(), width);
  return std::min(round_up(bytes / element_bytes(problem.input_dtype), unit), problem.channels);
}

// As few tiles as may be, of whole groups unless those are too wide.
int64_t widest_tile(const GroupNormProblem& problem, int width) {
  const int64_t unit = std::lcm(problem.group_width(), width);
  if (unit > kNormTileChannels) return kNormTileChannels;
  const int64_t units = ceil_div(problem.channels, unit);
  return ceil_div(units, ceil_div(units, kNormTileChannels / unit)) * unit;
}

// Of one run or tile, before it is cut.
int64_t unit_bytes(const GroupNormProblem& problem, const NormGrid& grid) {
  return grid.length * (problem.channels_last ? grid.tile_channels() : grid.width) *
         element_bytes(problem.input_dtype);
}

int most_groups_of_tile(const GroupNormProblem& problem, const NormGrid& grid) {
  const int64_t tile = grid.tile_channels(), width = problem.group_width();
  return problem.channels_last ? static_cast<int>(tile / width + (tile % width != 0 ? 2 : 0)) : 1;
}

// Chooses the threads for these slices, and lays their shared memory out.
GroupNormPlan plan_slices(const GroupNormProblem& problem, const Device& device, NormGrid grid,
                          int64_t slices, bool is_single) {
  cut(grid, problem, slices);
  // A thread's fixed costs are high, so it takes more if there is enough to go round.
  const int bytes = element_bytes(problem.input_dtype);
  const bool is_large =
      problem.samples * problem.channels * problem.pixels * bytes > device.multiprocessors * (64 << 10);
  const int steps = (is_large || problem.channels_last ? 8 : 4) * (grid.width == 1 ? 4 : 1);
  set_threads(grid, problem, grid.slice_length, steps, kNormMaxThreads);
  // Flat, neighbouring lanes should read neighbouring parameters.
  if (problem.is_flat() && grid.team < 32) set_threads(grid, problem, grid.slice_length, 2, 32);
  if (slices > 1 && !problem.channels_last) grid.team = grid.threads;
  GroupNormPlan plan{.is_single = is_single, .groups_of_block = most_groups_of_tile(problem, grid)};

  if (problem.channels_last) {
    plan.channels_of_block = grid.tile_channels();
    grid.threads = std::max(grid.threads, round_up(plan.channels_of_block, 32));
    plan.measured_columns = plan.channels_of_block / norm_measured_width(grid.width);
    plan.measuring_rows =
        std::min<int64_t>(grid.threads / plan.measured_columns.value(), ceil_div(grid.slice_length, 4));
    plan.slice_bytes = static_cast<int>(round_up(grid.slice_length * plan.channels_of_block * bytes, 16));
    plan.mail_offset =
        plan.slice_bytes + plan.channels_of_block * plan.measuring_rows.value() * sizeof(Moments);
    plan.maps_offset =
        plan.mail_offset + is_single * plan.groups_of_block * static_cast<int>(slices) * sizeof(Moments);
    plan.shared_bytes = plan.maps_offset + plan.channels_of_block * 3 * sizeof(float);
  } else {
    const int64_t of_run =
        std::min(problem.group_width(), grid.slice_length * grid.width / problem.pixels + 2);
    plan.channels_of_block = problem.is_flat() ? 0 : static_cast<int>(of_run * (grid.threads / grid.team));
    plan.slice_bytes =
        static_cast<int>(steps_for(grid, problem, grid.slice_length) * grid.threads * grid.width * bytes);
    plan.shared_bytes = plan.slice_bytes + plan.channels_of_block * 2 * sizeof(float);
  }
  grid.blocks = blocks_of_slice(problem, grid) * slices;
  plan.grid = grid;
  return plan;
}

// If the blocks of a cluster can each hold their slice between the two passes, and fill the card.
std::optional<GroupNormPlan> plan_cluster(const GroupNormProblem& problem, const Device& device,
                                          const NormGrid& grid) {
  const int64_t bytes = unit_bytes(problem, grid), units = grid.runs * grid.tiles.value();
  const int most = device.hopper ? kMaxCluster : 1;
  // A tensor that fits on chip at once gets few, large slices, above all in channels-last, where merging
  // costs more.
  const int64_t of_sm = units * bytes / device.multiprocessors;
  const bool is_one_wave = of_sm <= (problem.channels_last ? kOneWaveBytes : kGoodSliceBytes);
  const int64_t largest = is_one_wave             ? kOneWaveBytes
                          : problem.channels_last ? kGoodSliceBytes
                                                  : kGoodSliceBytes / 2;
  const int64_t to_fill_card = std::min(device.multiprocessors / units, bytes / kSmallestSliceBytes);
  const auto wanted = static_cast<uint64_t>(std::max(ceil_div(bytes, largest), to_fill_card));
  int slices = clamp_to(std::bit_ceil(wanted), most);
  // Clusters that do not all fit at once would double up on some SMs, which the others then wait for.
  if (is_one_wave && problem.channels_last && slices == kMaxCluster &&
      units > clusters_at_once(device, slices) && units <= clusters_at_once(device, slices - 2) &&
      bytes / (slices - 2) <= largest)
    slices -= 2;
  const bool fills_card = 3 * units * slices >= 2 * device.multiprocessors;
  const int64_t two_to_an_sm = std::min<int64_t>(2 * kGoodSliceBytes, device.shared_bytes_per_block / 2);
  if (bytes / slices > (fills_card ? std::max(largest, two_to_an_sm) : kGoodSliceBytes)) return std::nullopt;
  const GroupNormPlan plan = plan_slices(problem, device, grid, slices, true);
  if (plan.shared_bytes + kStaticSharedBytes > device.shared_bytes_per_block) return std::nullopt;
  return plan;
}

// Channels-last, its tiles must be whole groups.
std::optional<GroupNormPlan> plan_single(const GroupNormProblem& problem, const Device& device, int width) {
  const int64_t group_width = problem.group_width();
  const int64_t first_choice =
      problem.pixels < kFewPixels ? widest_tile(problem, width) : whole_groups(problem, width, 128);
  for (const int64_t tile : {first_choice, whole_groups(problem, width, 64)}) {
    if (problem.channels_last && (tile % group_width != 0 || tile > kNormTileChannels)) continue;
    if (const auto plan = plan_cluster(problem, device, start_grid(problem, width, tile, group_width)))
      return plan;
  }
  return std::nullopt;
}

// Whole groups in whole vectors may be too wide for a tile. Narrower loads then cost less than two more
// kernels, though single elements only on a small tensor.
int width_for_single(const GroupNormProblem& problem, int width) {
  constexpr int64_t kSmallElements = 2 << 20;
  if (!problem.channels_last || whole_groups(problem, width, 64) <= kNormTileChannels) return width;
  if (width > 4) return width_for_single(problem, 4);
  return problem.samples * problem.channels * problem.pixels <= kSmallElements ? 1 : width;
}

}  // namespace

int team_for(int64_t count, int threads) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, threads))));
}

GroupNormPlan plan_group_norm(const GroupNormProblem& problem, const Device& device, bool has_moments) {
  const int width = load_width(problem, vector_width(problem.input_dtype), {problem.input, problem.output});
  if (!has_moments) {
    if (const auto plan = plan_single(problem, device, width_for_single(problem, width))) return *plan;
  }

  const int64_t group_width = problem.group_width();
  const NormGrid grid = start_grid(problem, width, widest_tile(problem, width), group_width);
  const int64_t bytes = unit_bytes(problem, grid), units = grid.runs * grid.tiles.value();
  const int64_t slice_bytes =
      std::clamp(units * bytes / (2 * device.multiprocessors), kSmallestSliceBytes / 2, kSmallestSliceBytes);
  GroupNormPlan plan = plan_slices(problem, device, grid, ceil_div(bytes, slice_bytes), false);
  const bool straddles = problem.channels_last && grid.tile_channels() % group_width != 0;
  const int64_t pieces =
      ceil_div(bytes, slice_bytes) * (straddles ? ceil_div(group_width - 1, grid.tile_channels()) + 1 : 1);
  require(pieces <= 1 << 30, "a group is too large: the limit is 2^42 elements");
  plan.pieces = static_cast<int>(pieces);
  plan.uncached_blocks = clamp_to(plan.grid.blocks - kKeptInL2Bytes / plan.slice_bytes, INT32_MAX);
  return plan;
}

NormGrid plan_group_norm_backward(const GroupNormBackwardProblem& backward, const Device& device) {
  constexpr int kMaxSteps = 4096;  // of one thread, whose sums are sequential
  const GroupNormProblem& problem = backward.forward;
  const int width = load_width(problem, 4, {problem.input, problem.output, backward.grad_input});
  const int in_flight = std::min(64 / (width * element_bytes(problem.input_dtype)), 16);
  NormGrid grid = start_grid(problem, width, widest_tile(problem, width), 1);
  set_threads(grid, problem, grid.length, in_flight, problem.channels_last ? 256 : 128);

  // One wave of blocks if they are few, else blocks of a modest size.
  const int64_t steps = steps_for(grid, problem, grid.length), blocks = blocks_of_slice(problem, grid);
  const int64_t resident = device.multiprocessors * (problem.channels_last ? 768 : 1024) / grid.threads;
  const int64_t divisor = std::max<int64_t>(blocks, 1);
  int64_t slices = std::clamp<int64_t>(resident / divisor, 1, std::max<int64_t>(steps / in_flight, 1));
  if (slices < 8)
    slices = std::max(slices, std::min(steps / (4 * in_flight), ceil_div(8 * resident, divisor)));
  cut(grid, problem, std::max(slices, ceil_div(steps, kMaxSteps)));
  grid.blocks = blocks * grid.slices.value();
  return grid;
}

std::optional<HeldGradientPlan> plan_held_backward(const GroupNormBackwardProblem& backward,
                                                   const Device& device) {
  constexpr int64_t kThirdOfSm = 72 << 10;
  constexpr int kShortestItem = 24;  // vectors, below which too many lanes are idle
  const GroupNormProblem& problem = backward.forward;
  const int width = vector_width(problem.input_dtype), most = device.hopper ? kMaxCluster : 1;
  if (problem.channels_last || !backward.grad_input || problem.output_dtype != problem.input_dtype ||
      load_width(problem, width, {problem.input, problem.output, backward.grad_input}) != width)
    return std::nullopt;
  const int64_t group_width = problem.group_width(), length = problem.pixels / width,
                bytes = 2 * 16 * group_width * length, groups = problem.samples * problem.groups;
  const int parts = kHeldGradientWarps / std::bit_ceil<unsigned>(clamp_to(group_width, kHeldGradientWarps));
  int slices = 1;
  while (slices < most && length >= 2 * slices * parts * kShortestItem &&
         (bytes > slices * kThirdOfSm || groups * slices < 2 * device.multiprocessors))
    slices *= 2;
  const int64_t largest = std::min<int64_t>(2 * kGoodSliceBytes, device.shared_bytes_per_block / 2);
  if (length < parts * kShortestItem || bytes > slices * largest) return std::nullopt;
  return {{problem.groups, static_cast<int>(group_width), slices, parts, static_cast<int>(length),
           static_cast<int>(round_up(ceil_div(length, slices * parts), 2))}};
}

FlatGradientPlan plan_flat_backward(const GroupNormBackwardProblem& backward, const Device& device) {
  constexpr int64_t kLeanestSlab = 4 * kFlatRows,
                    kThickestSlab = 256 * kFlatRows;  // a thread's sum is sequential
  const GroupNormProblem& problem = backward.forward;
  const int64_t tiles = ceil_div(problem.channels, 32);
  const int64_t to_fill_card =
      ceil_div(problem.samples, ceil_div(int64_t{16} * device.multiprocessors, tiles));
  const int64_t slab_samples = std::clamp(round_up(to_fill_card, kLeanestSlab), kLeanestSlab, kThickestSlab);
  return {.team = team_for(ceil_div(problem.group_width(), 8), kNormMaxThreads),
          .groups = problem.groups,
          .group_width = problem.group_width(),
          .tiles = tiles,
          .slab_samples = slab_samples,
          .slabs = backward.wants_parameters() ? ceil_div(problem.samples, slab_samples) : 0};
}

}  // namespace fusewright
