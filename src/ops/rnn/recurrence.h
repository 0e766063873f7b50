// The part of a recurrent layer that is bound to the order of time. Forward or backward, it is T + 1 turns of
//
//   state = cell(sums, this turn's inputs);   sums = state @ weight.T
//
// where the first turn has no sums, and the last needs no product. cells.cuh has the cells.
#pragma once

#include <span>

#include "ops/gemm/problem.h"

namespace fusewright {

// A cell works on this many neighbouring units of one sample.
inline constexpr int kCellUnits = 4;

// A (step, sample, unit) tensor. A single state has no steps, and a packed sequence counts them in rows.
struct States {
  void* data = nullptr;
  int64_t step_stride = 0;
  int64_t sample_stride = 0;
  int64_t unit_stride = 0;
};

inline bool has_whole_vectors(const States& states, int64_t width, DType dtype) {
  return states.unit_stride == 1 && is_aligned(states.data, kCellUnits * element_bytes(dtype)) &&
         (width | states.step_stride | states.sample_stride) % kCellUnits == 0;
}

// What one direction reads and writes. Those read at every turn have whole, aligned vectors of kCellUnits.
struct Direction {
  Operand weight;      // transposed for backward
  bool is_dense;       // whether its rows are whole, aligned 16-byte chunks
  bool descends;       // in time
  States states;       // written forward, read backward
  States first_state;  // optional

  States projected;  // forward only: float32, the input's term
  ChannelVector bias;
  States last_state;  // optional

  States grad_states;  // backward only; the first three are optional
  States grad_last_state;
  States grad_first_state;
  States grad_projected;
  States previous_states;  // receives the state that each step started from
};

struct Recurrence {
  DType dtype;
  Precision precision;
  Activation nonlinearity;
  bool is_backward;
  int steps;
  int batch;
  int width;
  const int64_t* first_rows;  // if packed: of each step, and one more, in device memory
  int direction_count;
  Direction directions[2];

  // Whether it is not packed, and all that cells touch at every turn is there, in whole, aligned vectors.
  bool is_regular() const;

  FUSEWRIGHT_HOST_DEVICE int padded_width() const { return round_up(width, kCellUnits); }
};

// `batch_sizes` is empty unless the sequence is packed.
void enqueue(Recurrence recurrence, std::span<const int64_t> batch_sizes, Execution& execution);

inline constexpr int kMostMultipliers = 16;  // warps
inline constexpr int kMostCells = 128;
inline constexpr int kPiecesAtOnce = 4;
inline constexpr int kSliceSamples = 8;  // at most
inline constexpr int kTileRows = 16;
inline constexpr int kSpanBytes = 64;
inline constexpr int kMostSpans = 8;  // all that a warp's registers hold
inline constexpr int kTurnsAhead = 8;
inline constexpr int kFetchedBytes = 48;  // the most that a cell fetches for a turn

// A cluster takes one direction of one slice of the batch. Each of its blocks has some rows of the weight,
// and each warp a tile of those by some spans of K.
struct PersistentPlan {
  bool uses_tensor_cores;
  Divisor cluster;  // a power of two
  Divisor slices;
  int samples;    // of a slice
  int row_tiles;  // of a block, at most
  int pieces;     // of K
  int spans;      // of a warp: 2, 4 or 8

  FUSEWRIGHT_HOST_DEVICE int rows() const { return row_tiles * kTileRows; }
  FUSEWRIGHT_HOST_DEVICE int cells() const { return samples * rows() / kCellUnits; }

  FUSEWRIGHT_HOST_DEVICE int cell_warps() const { return ceil_div(cells(), 32); }
  FUSEWRIGHT_HOST_DEVICE int warps() const { return cell_warps() + row_tiles * pieces; }

  // The strides are padded against bank conflicts.
  FUSEWRIGHT_HOST_DEVICE int state_stride() const { return (pieces * spans + 1) * kSpanBytes; }
  FUSEWRIGHT_HOST_DEVICE int sums_stride() const { return rows() + 4; }
  FUSEWRIGHT_HOST_DEVICE int sums_offset() const { return 2 * kSliceSamples * state_stride(); }
  FUSEWRIGHT_HOST_DEVICE int fetched_offset() const {
    return sums_offset() + round_up(pieces, kPiecesAtOnce) * kSliceSamples * sums_stride() * sizeof(float);
  }
  FUSEWRIGHT_HOST_DEVICE int mailbox_offset() const {
    return fetched_offset() + kTurnsAhead * cells() * kFetchedBytes;
  }
  int shared_bytes() const { return mailbox_offset() + 2 * sizeof(uint64_t); }
};

// None if a cluster's registers cannot hold the weight. Estimates are for one turn.
Choice<PersistentPlan> plan_persistent(const Recurrence& recurrence, const Device& device);

void launch_persistent(const Recurrence& recurrence, const PersistentPlan& plan, const Execution& execution);

inline constexpr int kMostNarrowUnits = 160;  // beyond which a cluster's tensor cores are as fast

// Of a block of the narrow kernel.
inline int narrow_units(const Recurrence& recurrence) {
  return recurrence.width <= 32   ? 32
         : recurrence.width <= 64 ? 64
                                  : std::max<int>(round_up(recurrence.width, 32), 128);
}

void launch_narrow(const Recurrence& recurrence, const Execution& execution);

// For a weight that stays in memory: each turn is a product and a cell, launched from the host.
struct StepwisePlan {
  bool copies_weights;  // once, into the layout that the products read fastest
  bool fuses_cells;     // into the products' epilogues
};

// Its estimate is for all turns.
Choice<StepwisePlan> plan_stepwise(const Recurrence& recurrence, const Device& device);
void enqueue(Recurrence recurrence, const StepwisePlan& plan, std::span<const int64_t> batch_sizes,
             Execution& execution);

// What the launches of single turns pass on. Each is (direction, sample, unit), with rows `stride` apart.
struct TurnBuffers {
  int stride;
  float* sums = nullptr;
  float* carried = nullptr;
  void* state = nullptr;
};

void launch_turn(const Recurrence& recurrence, int turn, const TurnBuffers& buffers,
                 const Execution& execution);

// Zeroes the last 16 bytes of each of `rows`.
void launch_padding(void* data, int64_t rows, int64_t row_bytes, const Execution& execution);

// Writes the running totals of `batch_sizes`, from 0. They travel as kernel arguments, which a graph can
// keep.
void launch_first_rows(std::span<const int64_t> batch_sizes, int64_t* first_rows, const Execution& execution);

}  // namespace fusewright
