#include "ops/group_norm/plan.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace fusewright {
namespace {

constexpr int kThreads = 256;

constexpr int kMaxSteps = 4096;  // of one thread, whose sums are sequential

// A block that holds its slice should leave room for three more on its SM, and should not be tiny.
constexpr int64_t kGoodSliceBytes = 44 << 10;
constexpr int64_t kOneWaveBytes = 160 << 10;
constexpr int64_t kSmallestSliceBytes = 16 << 10;
constexpr int64_t kFewPixels = 128;  // too few to fill a block with a narrow tile of channels
constexpr int kStaticSharedBytes = 10 << 10;

// The widest load that the layout and every pointer allow.
int load_width(const GroupNormProblem& problem, int widest, std::initializer_list<const void*> pointers) {
  const int64_t run = problem.channels_last ? problem.channels : problem.pixels;
  if (!std::ranges::all_of(pointers, [](const void* pointer) { return is_aligned(pointer, 16); })) return 1;
  return run % widest == 0 ? widest : run % 4 == 0 ? 4 : 1;
}

// Vectors that a thread should have, so that it keeps 64 bytes in flight.
int steps_in_flight(const GroupNormProblem& problem, int width) {
  return std::min(64 / (width * element_bytes(problem.input_dtype)), 16);
}

NormGrid contiguous_grid(const GroupNormProblem& problem, int width, int64_t runs, int64_t elements,
                         int threads) {
  const int64_t length = elements / width;
  const int team = team_for(ceil_div(length, steps_in_flight(problem, width)), threads);
  return {.width = width, .threads = team > 32 ? team : 128, .team = team, .runs = runs, .length = length};
}

NormGrid channels_last_grid(const GroupNormProblem& problem, int width, int64_t tile_channels, int threads) {
  const int team = static_cast<int>(std::min(tile_channels, problem.channels) / width);
  // A walk's stride in bytes is 32 bits.
  const int64_t wanted_rows =
      std::min(ceil_div(problem.pixels, steps_in_flight(problem, width)), (1 << 28) / problem.channels);
  const int rows = static_cast<int>(std::clamp<int64_t>(wanted_rows, 1, threads / team));
  return {.width = width,
          .threads = round_up(rows * team, 32),
          .team = team,
          .runs = problem.samples,
          .length = problem.pixels,
          .tiles = ceil_div(problem.channels, tile_channels),
          .rows = rows,
          .vectors_of_tile = team};
}

int64_t blocks_of_slice(const GroupNormProblem& problem, const NormGrid& grid) {
  return problem.channels_last ? grid.runs * grid.tiles.value()
                               : ceil_div(grid.runs, grid.threads / grid.team);
}

void cut(NormGrid& grid, const GroupNormProblem& problem, int64_t slices) {
  grid.slices = slices;
  grid.slice_length = round_up(ceil_div(grid.length, slices), problem.channels_last ? 1 : 8);  // whole lines
  grid.blocks = blocks_of_slice(problem, grid) * slices;
}

// For kernels that read the tensor once: one wave of blocks if they are few, else blocks of a modest size.
void cut_for_streaming(NormGrid& grid, const GroupNormProblem& problem, const Device& device) {
  const int64_t steps = ceil_div(grid.length, problem.channels_last ? grid.rows.value() : grid.team);
  const int64_t resident = device.multiprocessors * (problem.channels_last ? 768 : 1024) / grid.threads;
  const int64_t blocks = std::max<int64_t>(blocks_of_slice(problem, grid), 1),
                least = steps_in_flight(problem, grid.width);
  int64_t slices = std::clamp<int64_t>(resident / blocks, 1, std::max<int64_t>(steps / least, 1));
  if (slices < 8) slices = std::max(slices, std::min(steps / (4 * least), ceil_div(8 * resident, blocks)));
  cut(grid, problem, std::max(slices, ceil_div(steps, kMaxSteps)));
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
  const int64_t units = problem.channels / unit;
  return ceil_div(units, ceil_div(units, kNormTileChannels / unit)) * unit;
}

// Whether the blocks of a cluster can each hold their slice between the two passes, and fill the card.
bool plan_single(GroupNormPlan& plan, const GroupNormProblem& problem, const Device& device) {
  NormGrid& grid = plan.grid;
  const int64_t row = problem.channels_last ? grid.tile_channels() : grid.width;
  const int64_t bytes = grid.length * row * element_bytes(problem.input_dtype),
                units = blocks_of_slice(problem, grid);
  const bool has_clusters = device.hopper && (problem.channels_last || grid.team == grid.threads);
  const int most = has_clusters ? std::clamp(kNormTileChannels / plan.groups_of_block, 1, kMaxCluster) : 1;
  // A thread's fixed costs are high, so a tensor that fits on chip at once gets few, large slices.
  const int64_t largest =
      units * bytes <= device.multiprocessors * kOneWaveBytes ? kOneWaveBytes : kGoodSliceBytes;
  const int64_t to_fill_card = std::min(device.multiprocessors / units, bytes / kSmallestSliceBytes);
  const auto wanted = static_cast<uint64_t>(std::max(ceil_div(bytes, largest), to_fill_card));
  const int64_t slices = std::min(std::bit_ceil(wanted), std::bit_floor<uint64_t>(most));
  cut(grid, problem, slices);
  const bool fills_card = 3 * grid.blocks >= 2 * device.multiprocessors;
  if (bytes / slices > (fills_card ? std::max(largest, 2 * kGoodSliceBytes) : kGoodSliceBytes)) return false;

  const int64_t steps = ceil_div(grid.slice_length, problem.channels_last ? grid.rows.value() : grid.team);
  GroupNormPlan held = plan;
  held.is_single = true;
  held.slots = static_cast<int>(ceil_div(steps, norm_batch_rows(grid.width)));
  const int shared_bytes =
      held.ring_bytes(problem.input_dtype) + problem.channels_last * held.thread_moments_bytes();
  if (shared_bytes + kStaticSharedBytes > device.shared_bytes_per_block) return false;
  plan = held;
  return true;
}

}  // namespace

int team_for(int64_t count, int threads) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, threads))));
}

GroupNormPlan plan_group_norm(const GroupNormProblem& problem, const Device& device) {
  const int width = load_width(problem, vector_width(problem.input_dtype), {problem.input, problem.output});
  const int64_t group_width = problem.group_width();

  GroupNormPlan plan;
  if (!problem.channels_last) {
    plan.grid = contiguous_grid(problem, width, problem.samples * problem.groups,
                                group_width * problem.pixels, kThreads);
    if (plan_single(plan, problem, device)) return plan;
    cut_for_streaming(plan.grid, problem, device);
    plan.pieces = plan.grid.slices.value();
    return plan;
  }

  const int64_t widest = widest_tile(problem, width);
  const int64_t first_choice = problem.pixels < kFewPixels ? widest : whole_groups(problem, width, 128);
  for (const int64_t tile : {first_choice, whole_groups(problem, width, 64)}) {
    if (tile % group_width != 0 || tile > kNormTileChannels) continue;
    // A block that has an SM to itself needs more threads.
    const bool is_large =
        tile * problem.pixels * element_bytes(problem.input_dtype) > 2 * kGoodSliceBytes &&
        3 * problem.samples * ceil_div(problem.channels, tile) >= 2 * device.multiprocessors;
    plan.grid = channels_last_grid(problem, width, tile, is_large ? kNormMaxThreads : kThreads);
    plan.groups_of_block = static_cast<int>(plan.grid.tile_channels() / group_width);
    if (plan_single(plan, problem, device)) return plan;
  }
  plan.grid = channels_last_grid(problem, width, widest, kThreads);
  cut_for_streaming(plan.grid, problem, device);
  const int tile = plan.grid.tile_channels();
  const bool straddles = tile % group_width != 0;
  plan.groups_of_block = static_cast<int>(tile / group_width + 2 * straddles);
  plan.pieces =
      static_cast<int>(plan.grid.slices.value() * (straddles ? ceil_div(group_width - 1, tile) + 1 : 1));
  return plan;
}

NormGrid plan_normalize(const GroupNormProblem& problem) {
  const int width = load_width(problem, vector_width(problem.input_dtype), {problem.input, problem.output});
  NormGrid grid = problem.channels_last
                      ? channels_last_grid(problem, width, widest_tile(problem, width), kNormalizeThreads)
                      : contiguous_grid(problem, width, problem.samples * problem.channels, problem.pixels,
                                        kNormalizeThreads);
  const int64_t most =
      int64_t{normalize_steps(width)} * (problem.channels_last ? grid.rows.value() : grid.team);
  const int64_t slices = ceil_div(grid.length, most);
  cut(grid, problem, slices);
  grid.slice_length = std::min(grid.slice_length, most);
  return grid;
}

NormGrid plan_group_norm_backward(const GroupNormBackwardProblem& backward, const Device& device) {
  const GroupNormProblem& problem = backward.forward;
  const int width = load_width(problem, 4, {problem.input, problem.output, backward.grad_input});
  NormGrid grid =
      problem.channels_last
          ? channels_last_grid(problem, width, widest_tile(problem, width), kThreads)
          : contiguous_grid(problem, width, problem.samples * problem.channels, problem.pixels, 128);
  cut_for_streaming(grid, problem, device);
  return grid;
}

}  // namespace fusewright
