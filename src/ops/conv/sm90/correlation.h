// The weight's gradient on wgmma, as a correlation of the output's gradient dY with the input x.
//
// dY is read from the planes (plan.h). x is packed into strips: positions are numbered as in a plane, and a
// chunk holds 16 bytes of neighbouring positions of one channel, which makes it K-major.
#pragma once

#include "ops/conv/backward.h"
#include "ops/conv/sm90/plan.h"

namespace fusewright::sm90 {

inline constexpr int kCorrelationWarps = 8;
inline constexpr int kChunksOfStrip = 16;  // of each channel, in a slot
inline constexpr int kChannelsOfJob = 16;

FUSEWRIGHT_HOST_DEVICE constexpr int correlation_slots(int columns) { return columns == 128 ? 3 : 4; }

// A warp's job is 16 channels of the planes, under one row of taps and a few neighbouring taps along x. A
// block has eight jobs, and `columns` channels of x.
struct CorrelationPlan {
  WeightGradient gradient;  // its `width`, `height` and `depth` are the pitches of the planes
  int columns;              // 32, 64 or 128
  int taps_of_job;          // 2 or 3
  Divisor tap_groups;
  Divisor taps_y;
  Divisor taps_z;
  int jobs;
  int lines_of_job;
  int line_bytes;
  int64_t strips;  // of one tile of columns

  FUSEWRIGHT_HOST_DEVICE int strip_bytes() const { return kChunksOfStrip * columns * 16; }
  FUSEWRIGHT_HOST_DEVICE int slot_bytes() const {
    return strip_bytes() + kCorrelationWarps * lines_of_job * line_bytes;
  }
  int64_t packed_bytes() const {
    return int64_t{gradient.adjoint.groups} * gradient.tiles_n * strips * strip_bytes();
  }
};

Choice<CorrelationPlan> plan_correlation(const ConvProblem& adjoint, const ConvPlan& planes,
                                         const Device& device);

// Writes (group, tile of columns, chunk, column, 16 bytes).
void launch_strip_packing(const CorrelationPlan& plan, char* strips, const Execution& execution);
void launch_correlation(const CorrelationPlan& plan, const ConvPlan& planes, const PackedOperands& grad,
                        const char* strips, const Execution& execution);

}  // namespace fusewright::sm90
