// The plan for a convolution that reads PyTorch's default layout in place: three taps wide, at a stride of 1
// or 2 along x.
//
// An octet is eight neighbouring pixels of the input, each under the middle tap of an output or, at a stride
// of 2, every other one. A tile is up to 64 octets, as a rectangle in one slice, by some output channels. A
// stage is 32 bytes of input channels under one tap along z and all taps along y, or only one of those at a
// stride of 2. It has the patch of the input around the tile, and the weights.
#pragma once

#include "ops/conv/problem.h"

namespace fusewright::sm90 {

inline constexpr int kOctet = 8;
inline constexpr int kDirectOctets = 64;
inline constexpr int kDirectTaps = 3;  // along x

FUSEWRIGHT_HOST_DEVICE constexpr int direct_slots(int stride) { return stride == 1 ? 4 : 5; }
FUSEWRIGHT_HOST_DEVICE constexpr int most_direct_slot_bytes(int stride) {
  return (stride == 1 ? 46 : 35) << 10;
}

struct DirectPlan {
  int columns;     // output channels of a tile
  Divisor octets;  // of a tile's row
  int rows;
  // As an ordinary convolution has them. A transposed one is that with its weight turned round.
  int padding_z;
  int padding_y;
  int padding_x;
  int first_x;  // of the input, under the first octet's middle tap; a whole number of chunks
  int parts;    // 2 if float32 is split into a high and a low part
  Divisor channel_stages;
  Divisor taps_y;
  int taps_of_stage;  // along y
  int stages;         // of a tile
  bool stores_vectors;

  Divisor channel_tiles;
  Divisor tiles_x;
  Divisor tiles_y;
  Divisor slices;
  Divisor groups;
  int64_t tiles;

  // A patch is (row, channel, x). A line is an odd number of chunks, against bank conflicts.
  int line_bytes;
  int patch_rows;
  int patch_bytes;
  int stage_weight_bytes;
  int64_t rows_of_weights;  // one for each 32 bytes of input channels, and tap along z and y

  FUSEWRIGHT_HOST_DEVICE int slot_bytes() const { return patch_bytes + stage_weight_bytes; }
  // In exact float32 a row of weights ends with what its products must be multiplied by.
  FUSEWRIGHT_HOST_DEVICE int row_bytes() const {
    return (kDirectTaps * parts * 2 * columns + parts - 1) * 16;
  }
  // Of moments: one from each half of a tile.
  FUSEWRIGHT_HOST_DEVICE int pieces_of_channel() const {
    return 2 * tiles_x.value() * tiles_y.value() * slices.value();
  }
  // Exact float32 leaves the convolution no instructions to spare.
  bool measures() const { return parts == 1; }
};

// None if the kernel cannot take the problem. `norm` is optional, and works in place on the output.
Choice<DirectPlan> plan_direct(const ConvProblem& problem, const GroupNormProblem* norm,
                               const Device& device);

void enqueue(const ConvProblem& problem, const GroupNormProblem* norm, const DirectPlan& plan,
             Execution& execution);

struct DirectScratch {
  char* weights;  // (group, channel tile, tap z, stage, tap y, tap x, part, chunk, output channel, 16 bytes)
  int* is_non_finite;  // for each row of them
  Moments* pieces;     // if set, receives the results' moments, by sample, channel and piece
};

void launch_direct_packing(const ConvProblem& problem, const DirectPlan& plan, const DirectScratch& scratch,
                           const Execution& execution);
void launch_direct_conv(const ConvProblem& problem, const DirectPlan& plan, const DirectScratch& scratch,
                        const Execution& execution);

}  // namespace fusewright::sm90
