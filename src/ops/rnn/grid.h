// The plan for a recurrence (recurrence.h) whose weight is spread over the registers of many SMs.
//
// A team of blocks takes one direction of one slice of the batch. Each block has some rows of the weight, and
// each of its warps all of those by every eighth span of K.
#pragma once

#include "ops/rnn/recurrence.h"

namespace fusewright {

inline constexpr int kGridMultipliers = 8;  // warps
inline constexpr int kHeldSpans = 16;       // by each, over all its row tiles
inline constexpr int kTileSamples = 8;
inline constexpr int kExchangeTurns = 8;  // that have places of their own

struct GridPlan {
  int row_tiles;  // of a block: 1, 2, 4 or 8
  Divisor team;
  Divisor slices;
  int samples;  // of a slice
  int all_rows;
  int state_bytes;  // of a sample
  int rows_of_cell;

  FUSEWRIGHT_HOST_DEVICE int rows() const { return row_tiles * kTileRows; }
  FUSEWRIGHT_HOST_DEVICE int cells() const { return samples * rows() / rows_of_cell; }
  FUSEWRIGHT_HOST_DEVICE int sample_tiles() const { return ceil_div(samples, kTileSamples); }
  // As many as the warps could take.
  FUSEWRIGHT_HOST_DEVICE int spans() const { return kGridMultipliers * kHeldSpans / row_tiles; }

  // The exchange is (team, turn, tile of samples, span, sample, 64 bytes).
  FUSEWRIGHT_HOST_DEVICE int turn_bytes() const {
    return sample_tiles() * spans() * kTileSamples * kSpanBytes;
  }
  int teams(const Recurrence& recurrence) const { return slices.value() * recurrence.direction_count; }
  int64_t exchange_bytes(const Recurrence& recurrence) const {
    return int64_t{teams(recurrence)} * kExchangeTurns * turn_bytes();
  }
};

// Returns false, and leaves the results unwritten, if the stream has too few of the card's SMs for all
// blocks.
bool launch_grid(const Recurrence& recurrence, const GridPlan& plan, char* exchange,
                 const Execution& execution);

}  // namespace fusewright
