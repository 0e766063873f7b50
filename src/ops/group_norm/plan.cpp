#include "ops/group_norm/plan.h"

#include <algorithm>
#include <bit>

namespace fusewright {
namespace {

// A block that takes a whole group reads it twice. Up to this size the second read mostly hits the caches.
constexpr int64_t kWholeGroupBytes = 160 << 10;
constexpr int64_t kLatencyBoundBytes = 32 << 10;  // below this, a second launch costs more than idle SMs

int load_width(const GroupNormProblem& problem, int64_t run_length) {
  const int width = vector_width(problem.input_dtype);
  return run_length % width == 0 && is_aligned(problem.input, 16) && is_aligned(problem.output, 16) ? width
                                                                                                    : 1;
}

// Cuts `length` into at most `wanted` slices that are whole multiples of `grain`.
void slice(GroupNormPlan& plan, int64_t length, int64_t wanted, int64_t grain) {
  plan.slice_length = round_up(ceil_div(length, std::max<int64_t>(wanted, 1)), grain);
  plan.slices = ceil_div(length, plan.slice_length);
}

GroupNormPlan plan_contiguous(const GroupNormProblem& problem, const Device& device) {
  GroupNormPlan plan{.width = load_width(problem, problem.pixels), .threads_y = 1};
  const int64_t groups = problem.samples * problem.groups, length = problem.group_width() * problem.pixels;
  const int64_t bytes = length * element_bytes(problem.input_dtype), vectors = length / plan.width;
  const bool is_whole =
      bytes <= kLatencyBoundBytes || (bytes <= kWholeGroupBytes && 3 * groups >= device.multiprocessors);
  const auto wanted_threads = std::bit_ceil(static_cast<uint64_t>(ceil_div(vectors, kNormLoadsInFlight)));
  plan.threads_x =
      static_cast<int>(std::clamp<uint64_t>(wanted_threads, 32, is_whole ? kNormMaxThreads : 256));

  // Slices are short enough for 32-bit indices, and few enough for each block to merge their moments itself.
  const int64_t wanted =
      std::max(ceil_div(8 * device.multiprocessors, groups), std::min<int64_t>(bytes >> 17, 1024));
  slice(plan, vectors, is_whole ? 1 : std::max(wanted, ceil_div(length, 1 << 30)),
        plan.threads_x * kNormLoadsInFlight);
  return plan;
}

GroupNormPlan plan_channels_last(const GroupNormProblem& problem, const Device& device) {
  constexpr int kThreads = 256;
  GroupNormPlan plan{.width = load_width(problem, problem.channels)};
  const int64_t vectors = problem.channels / plan.width;
  plan.channel_tiles = ceil_div(vectors, 64);
  plan.threads_x = static_cast<int>(ceil_div(vectors, plan.channel_tiles));
  plan.threads_y = static_cast<int>(std::min<int64_t>(kThreads / plan.threads_x, problem.pixels));
  const int64_t wanted = 4 * device.multiprocessors / (problem.samples * plan.channel_tiles);
  slice(plan, problem.pixels, wanted, 2 * plan.threads_y * kNormLoadsInFlight);
  return plan;
}

}  // namespace

GroupNormPlan plan_group_norm(const GroupNormProblem& problem, const Device& device) {
  return problem.channels_last ? plan_channels_last(problem, device) : plan_contiguous(problem, device);
}

}  // namespace fusewright
