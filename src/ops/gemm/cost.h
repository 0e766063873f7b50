// Estimates of the time of a product or a convolution, by which planners choose kernels, tiles and pieces of
// K.
#pragma once

#include <algorithm>

#include "block/operand.h"
#include "math/integer.h"
#include "runtime/device.h"

namespace fusewright {

// The kernels that have figures of their own. Neighbours that end alike are in the order of Arithmetic.
enum class CostClass {
  kSkinnyFloat,
  kSkinnyHalf,
  kThinFloat,
  kThinHalf,
  kDirectSplit,
  kDirectTf32,
  kDirectHalf,
  kSmallTileSplit,
  kSmallTileTf32,
  kSmallTileHalf,
  kLargeTileSplit,
  kLargeTileTf32,
  kLargeTileHalf,
  kPlainSmall,
  kPlainLarge,
  kCompactTf32,
  kCompactHalf,
  kNarrow,
  kWide,
  kStreaming,
  kRecords,
  kRecordsSummedTwice,
  kTf32Records,
  kShortSquare,
  kShortNarrow,
  kShortWide,
  kConvDirect,
  kConvTileSplit,
  kConvTileTf32,
  kConvTileHalf,
  kPlanesSplit,
  kPlanesTf32,
  kPlanesHalf,
  kGradientSplit,
  kGradientTf32,
  kGradientHalf,
};

inline CostClass by_arithmetic(CostClass first, Arithmetic arithmetic) {
  return CostClass(static_cast<int>(first) + std::min(static_cast<int>(arithmetic), 2));
}

// What a plan asks of the card.
struct Work {
  CostClass kernel;
  int64_t blocks;
  int resident = 1;  // blocks that share an SM
  int cluster = 1;   // blocks that add up their sums

  // Of one block.
  double steps;  // that each wait for memory
  double products;
  double bytes;
  double awkward_bytes;  // those of them that do not come in whole, aligned lines, weighted by how far off
  double outputs;
  bool is_ragged;  // whether outputs are stored one by one
  bool activates;

  // Of the whole call.
  double memory_bytes;
  double copied_bytes = 0;        // by a pass ahead of the kernel
  double split_bytes = 0;         // likewise
  double packed_input_bytes = 0;  // of a convolution
  double packed_weight_bytes = 0;
  double partial_bytes = 0;
};

// The figures are fitted to Hopper cards. Plans are only compared, so other cards use the same.
double microseconds(const Work& work, const Device& device);

// No plan with this kernel takes less, so planners can skip it once they have a faster one.
double least_microseconds(CostClass kernel);

}  // namespace fusewright
