// The part of a recurrent layer that is bound to the order of time. Forward or backward, it is T + 1 turns of
//
//   state = cell(sums, this turn's inputs);   sums = state @ weight.T
//
// where the first turn has no sums, and the last needs no product. cells.cuh has the cells, and formulas.cuh
// what each kind computes.
#pragma once

#include <span>

#include "fusewright/rnn.h"
#include "ops/gemm/problem.h"

namespace fusewright {

struct CellShape {
  int gates;
  int states;  // the first is the hidden one, which is multiplied
  int saved;   // values of a unit that backward needs beside that state
  int units;   // neighbours in one sample, on which one thread works
};

FUSEWRIGHT_HOST_DEVICE constexpr CellShape shape_of(RnnKind kind) {
  return kind == RnnKind::kLstm  ? CellShape{4, 2, kRnnSavedValues, 2}
         : kind == RnnKind::kGru ? CellShape{3, 1, kRnnSavedValues, 2}
                                 : CellShape{1, 1, 0, 4};
}

inline constexpr int kMostStates = 2;

// A (step, sample, unit) tensor. A single state has no steps, and a packed sequence counts them in rows.
// Where a unit has several values, as of gates, they lie a layer's width of units apart.
struct States {
  void* data = nullptr;
  int64_t step_stride = 0;
  int64_t sample_stride = 0;
  int64_t unit_stride = 0;
};

inline bool has_whole_vectors(const States& states, int64_t width, DType dtype, RnnKind kind) {
  const int units = shape_of(kind).units;
  return states.unit_stride == 1 && is_aligned(states.data, units * element_bytes(dtype)) &&
         (width | states.step_stride | states.sample_stride) % units == 0;
}

// What one direction reads and writes. Those read at every turn have whole, aligned vectors of a cell's
// units, unless a unit has several values in them.
struct Direction {
  Operand weight;                    // transposed for backward
  bool is_dense;                     // whether its rows are whole, aligned 16-byte chunks
  bool descends;                     // in time
  States states;                     // written forward, read backward
  States saved;                      // likewise; optional forward
  States first_states[kMostStates];  // optional

  States projected;  // forward only: float32, the input's term of each gate
  ChannelVector bias;
  States last_states[kMostStates];  // optional

  States grad_states;  // backward only; the first three are optional
  States grad_last_states[kMostStates];
  States grad_first_states[kMostStates];
  States grad_projected;
  States grad_recurred;    // of the state's term, for a GRU. In other cells the two are equal.
  States previous_states;  // receives the state that each step started from
};

struct Recurrence {
  DType dtype;
  Precision precision;
  RnnKind kind;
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

  int64_t cells() const { return int64_t{direction_count} * batch * ceil_div(width, shape_of(kind).units); }

  // Of the weight as it is multiplied: backward, the gates lie along K.
  int rows() const { return width * (is_backward ? 1 : shape_of(kind).gates); }
  int depth() const { return width * (is_backward ? shape_of(kind).gates : 1); }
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

FUSEWRIGHT_HOST_DEVICE constexpr int fewest_spans(RnnKind kind) { return kind == RnnKind::kElman ? 2 : 4; }

// The most that a cell fetches for a turn.
FUSEWRIGHT_HOST_DEVICE constexpr int fetched_bytes(RnnKind kind, bool is_backward) {
  return kind != RnnKind::kElman && is_backward ? 80 : 48;
}

// On chip, all the gates of a cell's units are neighbours. A GRU's take the room of four.
FUSEWRIGHT_HOST_DEVICE constexpr int room_for(int gates) { return gates == 3 ? 4 : gates; }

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
  int all_rows;   // of the weight on chip, in whole cells
  int depth;      // likewise
  int rows_of_cell;
  int fetched_bytes;

  FUSEWRIGHT_HOST_DEVICE int rows() const { return row_tiles * kTileRows; }
  FUSEWRIGHT_HOST_DEVICE int cells() const { return samples * rows() / rows_of_cell; }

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
    return fetched_offset() + kTurnsAhead * cells() * fetched_bytes;
  }
  int shared_bytes() const { return mailbox_offset() + 2 * sizeof(uint64_t); }
};

// None if a cluster's registers cannot hold the weight. Estimates are for one turn.
Choice<PersistentPlan> plan_persistent(const Recurrence& recurrence, const Device& device);

void launch_persistent(const Recurrence& recurrence, const PersistentPlan& plan, const Execution& execution);

inline constexpr int kMostNarrowUnits = 160;  // that one block holds
inline constexpr int kNarrowShare = 64;       // of each block in a cluster

// A block or a cluster takes one sample.
struct NarrowPlan {
  int units;  // the width, with padding
  int cluster;
};

void launch_narrow(const Recurrence& recurrence, const NarrowPlan& plan, const Execution& execution);

// For a weight that stays in memory: each turn is a product and a cell, launched from the host.
struct StepwisePlan {
  bool copies_weights;  // once, into the layout that the products read fastest
  bool fuses_cells;     // into the products' epilogues
};

// Its estimate is for all turns.
Choice<StepwisePlan> plan_stepwise(const Recurrence& recurrence, const Device& device);
void enqueue(Recurrence recurrence, const StepwisePlan& plan, std::span<const int64_t> batch_sizes,
             Execution& execution);

// What the launches of single turns pass on. The first two have a row for each direction and sample.
struct TurnBuffers {
  int sums_stride;
  int state_stride;
  float* sums = nullptr;
  void* state = nullptr;
  float* carried = nullptr;  // cell after cell
};

void launch_turn(const Recurrence& recurrence, int turn, const TurnBuffers& buffers,
                 const Execution& execution);

// Zeroes the last 16 bytes of each of `rows`.
void launch_padding(void* data, int64_t rows, int64_t row_bytes, const Execution& execution);

// Writes the running totals of `batch_sizes`, from 0. They travel as kernel arguments, which a graph can
// keep.
void launch_first_rows(std::span<const int64_t> batch_sizes, int64_t* first_rows, const Execution& execution);

}  // namespace fusewright
