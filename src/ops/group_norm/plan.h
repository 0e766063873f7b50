#pragma once

#include <optional>

#include "ops/group_norm/problem.h"

namespace fusewright {

inline constexpr int kNormMaxThreads = 512;
inline constexpr int kNormTileChannels = 256;

// Backward, a thread handles its vectors in batches of this many, and fetches a few batches ahead.
constexpr int norm_batch_rows(int width) { return width == 1 ? 8 : 2; }
inline constexpr int kNormBatchesAhead = 4;

// Channels-last, a thread measures this many neighbouring channels.
constexpr int norm_measured_width(int width) { return width == 1 ? 1 : 2; }

// How blocks cover the tensor. Block i takes slice i % slices of something.
//   Contiguous:    of `threads / team` runs of memory. A run is a group, or else one channel.
//   Channels-last: of one sample's pixels, for one tile of its channels. Threads form `rows` rows of `team`.
struct NormGrid {
  int width;  // elements a load
  int threads;
  int team;
  int64_t runs;          // or samples, if channels-last
  int64_t length;        // of a run in vectors, or of a sample in pixels
  int64_t slice_length;  // likewise
  Divisor slices;
  Divisor tiles;  // this and the next two are for channels-last only
  Divisor rows;
  Divisor vectors_of_tile;  // the same as `team`
  int64_t blocks;

  FUSEWRIGHT_HOST_DEVICE int tile_channels() const { return team * width; }
};

struct GroupNormPlan {
  NormGrid grid;
  // Whether one kernel does it all, with the slices as a cluster that holds them in shared memory. Otherwise
  // a first kernel writes `pieces` moments for each group, a second merges them and a third normalises.
  bool is_single = false;
  int pieces = 1;
  uint32_t uncached_blocks = 0;  // the first ones, whose slices L2 cannot keep until the third kernel
  int groups_of_block = 1;       // channels-last, at most
  int channels_of_block;         // at most
  Divisor measured_columns;      // how threads cover a channels-last slice to measure it
  Divisor measuring_rows;

  // Dynamic shared memory starts with the slice. Contiguous, its channels' parameters follow. Channels-last,
  // the threads' moments do, then the blocks', then the channels' maps.
  int slice_bytes;
  int mail_offset;
  int maps_offset;
  int shared_bytes;
};

// With `has_moments`, for a launch that only normalises.
GroupNormPlan plan_group_norm(const GroupNormProblem& problem, const Device& device, bool has_moments);
NormGrid plan_group_norm_backward(const GroupNormBackwardProblem& problem, const Device& device);

// A team for adding up `count` values, in a block of up to `threads`.
int team_for(int64_t count, int threads);

// Unless the plan is single, this either writes `pieces` or reads `of_group`.
void launch_group_norm(const GroupNormProblem& problem, const GroupNormPlan& plan, GroupPieces pieces,
                       const Moments* of_group, const Execution& execution);

void launch_merge_pieces(GroupPieces pieces, int64_t groups, Moments* merged, const Execution& execution);

// From `problem.saved` to the rounded form, and back. What comes back has eps in it.
void launch_statistics_rounding(const GroupNormProblem& problem, const RoundedStatistics& rounded,
                                const Execution& execution);
void launch_moments_restoring(const GroupNormProblem& problem, const RoundedStatistics& rounded,
                              const Execution& execution);

// Of the gradient g that reaches the norm's own output: the sums of g, and of g times the normalised input.
struct alignas(8) GradientSums {
  float plain;
  float weighted;
};

// `of_slice` has an entry for each slice of each channel of each sample, and `of_group` for each group.
void launch_group_norm_backward(const GroupNormBackwardProblem& problem, const NormGrid& grid,
                                GradientSums* of_slice, GradientSums* of_group, const Execution& execution);

inline constexpr int kHeldGradientWarps = 8;

// A cluster takes a group, and cuts each of its channels into `slices` times `parts` items.
struct HeldGradientPlan {
  Divisor groups;
  int group_width;
  Divisor slices;
  Divisor parts;
  int length;  // of a channel, in vectors
  int item_length;

  FUSEWRIGHT_HOST_DEVICE int items() const { return group_width * parts.value(); }  // of a block
  FUSEWRIGHT_HOST_DEVICE int slabs_of_sample() const { return slices.value() * parts.value(); }
  int shared_bytes() const { return 2 * items() * item_length * 16; }
};

// None if the three launches are better, or the only way.
std::optional<HeldGradientPlan> plan_held_backward(const GroupNormBackwardProblem& problem,
                                                   const Device& device);

// Writes the input's gradient and, unless `of_slab` is null, an entry for each channel of each slab.
void launch_held_backward(const GroupNormBackwardProblem& problem, const HeldGradientPlan& plan,
                          GradientSums* of_slab, const Execution& execution);

inline constexpr int kFlatRows = 8;  // warps of a block that sums a slab

struct FlatGradientPlan {
  int team;  // of a group
  Divisor groups;
  Divisor group_width;
  Divisor tiles;  // of 32 channels
  int64_t slab_samples;
  int64_t slabs;  // none if no parameter's gradient is wanted
};

FlatGradientPlan plan_flat_backward(const GroupNormBackwardProblem& problem, const Device& device);

// Writes the input's gradient, and an entry of `of_slab` for each channel of each slab.
void launch_flat_backward(const GroupNormBackwardProblem& problem, const FlatGradientPlan& plan,
                          GradientSums* of_slab, const Execution& execution);

// Adds those entries up, into the parameters' gradients.
void launch_parameter_fold(const GroupNormBackwardProblem& problem, int64_t slabs, GradientSums* of_slab,
                           const Execution& execution);

}  // namespace fusewright
