// The plan for a transposed convolution whose input stays on chip.
//
// A block keeps a stretch of one sample's planes (plan.h), some whole rows, in shared memory. It works
// through the output channels in rounds. A round is one group of the norm, whose results stay in registers
// until its moments are known. All phases run over the same shifts of the input, so they are columns of one
// product.
#pragma once

#include "ops/conv/sm90/plan.h"

namespace fusewright::sm90 {

// A unit is the product of this many pixels and columns. A round's columns are its channels by their phases.
inline constexpr int kUnitPixels = 64;
inline constexpr int kUnitColumns = 32;

inline constexpr int kResidentWarpgroups = 5;  // at most
inline constexpr int kHeldUnits = 2;           // by each
inline constexpr int kResidentUnits = kResidentWarpgroups * kHeldUnits;

inline constexpr int kStepsOfBatch = 4;  // a step is 32 bytes of K
inline constexpr int kMostResidentSteps = 64;

struct ColumnParameters {
  float bias[kUnitColumns];
  float norm_weight[kUnitColumns];
  float norm_bias[kUnitColumns];
  uint8_t is_tiny[2 * kMostResidentSteps];  // for each chunk of the weights
};

// The part of a block's shared memory that has one size. The planes follow, then the weights and parameters
// of two rounds, then one round's staged output.
struct alignas(128) ResidentTables {
  uint64_t round_landed[2];  // these four are mbarriers
  uint64_t moments_posted;
  uint64_t values_staged;
  Moments of_warp[2][kMaxCluster * kResidentWarpgroups * 4];
  // These are by column. A map is `(value - mean) * scale + shift`.
  uint32_t offsets[kResidentUnits * kUnitColumns];  // in the staged output
  uint32_t phases[kResidentUnits * kUnitColumns];   // y << 16 | x
  float scales[kResidentUnits * kUnitColumns];
  float shifts[kResidentUnits * kUnitColumns];
  float mean;
  bool has_tiny_input;
};

struct ResidentPlan {
  Divisor pitch;
  int first_step_y;
  int first_step_x;
  Divisor phases_y;
  Divisor phases_x;
  Divisor shifts_x;
  int shifts;
  TappedShifts tapped_y;
  TappedShifts tapped_x;
  int parts;   // as in ConvPlan
  int chunks;  // likewise
  int steps;   // whole batches

  int round_channels;
  int rounds;
  int column_tiles;
  int rows;  // of a stretch
  int pixel_tiles;
  int warpgroups;
  int halo;                                   // pixels that a block holds ahead of its first
  int line;                                   // and in all
  int staged_stride;                          // bytes; modulo 16, the same as that of the output's channels
  uint16_t step_offsets[kMostResidentSteps];  // in the planes, in chunks

  // Block i takes stretch i % stretches of a sample, for some of the rounds. With a norm, a sample's
  // stretches are a cluster.
  int stretches;
  int round_ranges;
  int rounds_of_block;

  // Bytes of shared memory.
  int weight_bytes;  // of a round, which its parameters follow
  int round_bytes;
  int rounds_offset;
  int staged_offset;

  int units() const { return pixel_tiles * column_tiles; }
  int input_bytes() const { return chunks * parts * line * 16; }
  int64_t shared_bytes() const { return staged_offset + int64_t{round_channels} * staged_stride + 16; }
};

// None if the problem does not fit. `norm` is optional.
Choice<ResidentPlan> plan_resident(const ConvProblem& problem, const GroupNormProblem* norm,
                                   const Device& device);

void enqueue(const ConvProblem& problem, const GroupNormProblem* norm, const ResidentPlan& plan,
             Execution& execution);

// `packed` has room for every round's weights and parameters.
void launch_resident_conv(const ConvProblem& problem, const GroupNormProblem* norm, const ResidentPlan& plan,
                          char* packed, const Execution& execution);

}  // namespace fusewright::sm90
