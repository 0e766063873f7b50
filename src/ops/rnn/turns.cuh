// A cell's way through all turns of one launch, and the order in which cells lie on chip.
#pragma once

#include "ops/rnn/cells.cuh"

namespace fusewright {

// Block barriers, at which cells and multipliers hand over to each other.
inline constexpr int kSumsReady = 1, kStateSent = 2;

// What an index on chip stands for, along an axis with kGates for each unit. The order is (cell, gate, unit),
// so a cell's values are neighbours.
template <int kGates, int kUnits>
struct GateOfUnit {
  static constexpr int kOfCell = room_for(kGates) * kUnits;

  __device__ __forceinline__ explicit GateOfUnit(int index)
      : gate(index % kOfCell / kUnits), unit(index / kOfCell * kUnits + index % kUnits) {}

  __device__ __forceinline__ bool exists(int width) const { return gate < kGates && unit < width; }
  __device__ __forceinline__ int index_in_memory(int width) const { return gate * width + unit; }

  int gate;
  int unit;
};

// A cell's sums, from the pieces of K.
template <int kValues, int kUnits>
__device__ __forceinline__ void add_pieces(float (&totals)[kValues][kUnits], const float* piece,
                                           const float* end, int piece_stride) {
#pragma unroll 1
  do {
    Vector<float, room_for(kValues) * kUnits> parts[kPiecesAtOnce];
#pragma unroll
    for (auto& part : parts) part = part.load(piece), piece += piece_stride;
#pragma unroll
    for (int i = 0; i < kValues * kUnits; ++i)
      totals[i / kUnits][i % kUnits] +=
          (parts[0].elements[i] + parts[1].elements[i]) + (parts[2].elements[i] + parts[3].elements[i]);
  } while (piece < end);
}

// Calls `send(message, offset)` for each 16 bytes, or fewer, of the first `count` units' values and of zeros.
template <class T, bool kRoundsToTf32, int kValues, int kUnits, class Send>
__device__ __forceinline__ void for_each_message(const float (&values)[kValues][kUnits], int count,
                                                 Send send) {
  constexpr int kAll = room_for(kValues) * kUnits, kAtOnce = kAll < kVectorWidth<T> ? kAll : kVectorWidth<T>;
  float padded[kAll] = {};
#pragma unroll
  for (int i = 0; i < kValues * kUnits; ++i) {
    padded[i] = i % kUnits < count ? values[i / kUnits][i % kUnits] : 0.0f;
    if (kRoundsToTf32) padded[i] = __uint_as_float(sm80::round_to_tf32(__float_as_uint(padded[i])));
  }
#pragma unroll
  for (int first = 0; first < kAll; first += kAtOnce)
    send(Vector<T, kAtOnce>::from_floats(padded + first), first * sizeof(T));
}

template <class Cell>
struct Fetched {
  typename Cell::Inputs inputs;
  TimeStep time;
};

// `ring` is this cell's first place for what it fetches ahead, and the others lie `cells` apart.
//
//   add_sums(totals, turn)   once the multipliers have left them
//   send(values, turn)       before those go on; in the last turn nobody waits for it
//   after_sending(turn)      once they have gone on
template <bool kRegular, bool kPrecise, class Cell, class AddSums, class Send, class AfterSending>
__device__ __forceinline__ void run_turns(Cell& cell, bool exists, Fetched<Cell>* ring, int cells,
                                          AddSums add_sums, Send send, AfterSending after_sending) {
  cell.place.steps = uniform(cell.place.steps), cell.place.is_tanh = uniform(cell.place.is_tanh);
  const auto fetch = [&](uint32_t turn) {
    Fetched<Cell>& slot = ring[turn % kTurnsAhead * cells];
    const TimeStep time = cell.place.time_step(turn - Cell::kLag);
    if (!kRegular) slot.time = time;
    if (time.is_active) cell.fetch(slot.inputs, time.step);
    sm80::commit_copies();
  };

  Fetched<Cell> now{};
  TimeStep before{};
  const auto take = [&](uint32_t turn) {
    sm80::wait_for_copies<kTurnsAhead - 1>();
    const Fetched<Cell>& slot = ring[turn % kTurnsAhead * cells];
    before = now.time, now = {slot.inputs, kRegular ? cell.place.time_step(turn - Cell::kLag) : slot.time};
  };
  if (exists) {
#pragma unroll 1
    for (int turn = 0; turn < kTurnsAhead; ++turn) fetch(turn);
    cell.start();
    take(0);
  }
#pragma unroll 1
  for (uint32_t turn = 0; turn <= cell.place.steps; ++turn) {
    if (turn > 0) meet_at_barrier<kSumsReady>();
    typename Cell::Turn results;
    if (exists) {
      float totals[Cell::kSums][Cell::kUnits] = {};
      add_sums(totals, turn);
      results = cell.template advance<kPrecise>(totals, now.inputs, now.time, before);
      send(results.sent, turn);
    }
    __syncwarp();
    if (turn < cell.place.steps) meet_at_barrier<kStateSent>();
    if (exists) {
      after_sending(turn);
      cell.write(results, now.inputs, now.time, before);
      fetch(turn + kTurnsAhead);
      take(turn + 1);
    }
    __syncwarp();
  }
  if (exists) cell.finish();
}

}  // namespace fusewright
