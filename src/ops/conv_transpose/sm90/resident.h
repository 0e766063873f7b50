// The plan for a transposed convolution whose samples are small enough to stay on chip.
//
// A block keeps a stretch of one sample's planes (plan.h) in shared memory, and works through the output
// channels in rounds. A round is one group of the norm, whose results stay in registers until its moments are
// known. All phases run over the same shifts of the input, so they are columns of one product.
#pragma once

#include "ops/conv_transpose/sm90/plan.h"

namespace fusewright::sm90 {

// A unit is the product of this many pixels and columns. A round's columns are its channels by their phases.
inline constexpr int kUnitPixels = 64;
inline constexpr int kUnitColumns = 32;

inline constexpr int kResidentWarpgroups = 3;
inline constexpr int kHeldUnits = 6;  // by each warpgroup: all that its registers allow
inline constexpr int kResidentUnits = kResidentWarpgroups * kHeldUnits;

inline constexpr int kStepsOfBatch = 4;  // a step is 32 bytes of K
inline constexpr int kMostResidentSteps = 64;

struct ColumnParameters {
  float bias[kUnitColumns];
  float norm_weight[kUnitColumns];
  float norm_bias[kUnitColumns];
};

// The part of a block's shared memory that has one size. The planes follow, then the weights of two rounds,
// then the parameters of three.
struct alignas(128) ResidentTables {
  uint64_t weights_landed[2];
  Moments of_warp[2][kMaxCluster * kResidentWarpgroups * 4];
  int pixel_offsets[kResidentUnits * kUnitPixels];         // in the output
  uint32_t column_offsets[kResidentUnits * kUnitColumns];  // likewise, in bytes
  uint16_t existing[kResidentUnits][128];  // which of each thread's sums are part of the output
};

struct ResidentPlan {
  Divisor pitch;
  int first_step_y;
  int first_step_x;
  Divisor phases_y;
  Divisor phases_x;
  Divisor shifts_x;
  int shifts;
  int parts;   // as in ConvPlan
  int chunks;  // likewise
  int steps;   // whole batches

  int round_channels;
  int rounds;
  int column_tiles;
  Divisor pixel_tiles;  // of one block
  int units;
  int halo;                                   // pixels that it holds ahead of its first
  int line;                                   // and in all
  uint16_t step_offsets[kMostResidentSteps];  // in the planes, in chunks

  // Block i takes stretch i % cluster of a sample, for some of the rounds.
  Divisor cluster;
  Divisor round_ranges;
  int rounds_of_block;
  double microseconds;  // an estimate

  FUSEWRIGHT_HOST_DEVICE int input_bytes() const { return chunks * parts * line * 16; }
  FUSEWRIGHT_HOST_DEVICE int step_bytes() const { return 2 * parts * kUnitColumns * 16; }
  FUSEWRIGHT_HOST_DEVICE int weight_bytes() const { return column_tiles * steps * step_bytes(); }
  FUSEWRIGHT_HOST_DEVICE int parameter_bytes() const { return column_tiles * sizeof(ColumnParameters); }
  FUSEWRIGHT_HOST_DEVICE int round_bytes() const { return weight_bytes() + parameter_bytes(); }
  int shared_bytes() const {
    return sizeof(ResidentTables) + input_bytes() + 2 * weight_bytes() + 3 * parameter_bytes();
  }
};

// No plan if the problem does not fit. `norm` is optional.
std::optional<ResidentPlan> plan_resident(const ConvProblem& problem, const GroupNormProblem* norm,
                                          const Device& device);

// `packed` has room for every round's weights and parameters.
void launch_resident_conv(const ConvProblem& problem, const GroupNormProblem* norm, const ResidentPlan& plan,
                          char* packed, const Execution& execution);

}  // namespace fusewright::sm90
