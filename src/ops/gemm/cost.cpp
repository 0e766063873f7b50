#include "ops/gemm/cost.h"

#include <cmath>

namespace fusewright {
namespace {

struct Cost {
  // Microseconds of latency.
  float startup, meeting, block, step;
  // Microseconds of one SM, for a million.
  float products, bytes, awkward_bytes, outputs, ragged_outputs, activations;
};

// clang-format off
constexpr Cost kCosts[] = {
    { 0.45,     0,  1.36,  0.72, 0.061,  15.2,  1.49,  3570,  2020,  3780},  // kSkinnyFloat
    { 1.81,     0,  0.37,  0.13,  2.94,  23.1,  6.75,  4420,  1570,   317},  // kSkinnyHalf
    { 0.98,  1.22,  0.46,  0.95,  12.2,  0.67,     0,  1440,   121,    20},  // kThinFloat
    { 1.48,  0.71,     0,  0.96,  16.4,  0.25,     0,   308,   400,    20},  // kThinHalf
    { 0.23,  1.04,  2.73,  1.11,  4.64,  0.37,  3.26,   524,   721,   163},  // kDirectSplit
    { 2.42,  0.51,  0.86,  0.99,  4.55,  0.26,  3.02,   250,   106,   102},  // kDirectTf32
    { 3.25,  0.86,     0,     0, 0.036,  12.6,  15.6,   274,   109,   193},  // kDirectHalf
    { 0.34,  1.07,  2.14,  1.05,  8.26,     0,  40.9,   229,  67.5,   126},  // kSmallTileSplit
    { 0.83,  0.96,  1.79,  0.55,  5.18, 0.063,    28,   267,   126,    20},  // kSmallTileTf32
    { 2.09,     1,  0.13,  0.52,     2,     0,  94.3,   286,     0,  1.97},  // kSmallTileHalf
    {    0,     0,  5.35,  1.37,  6.97,  5.63,  2.82,  1.49,   182,   127},  // kLargeTileSplit
    { 1.57,     0,  3.17,  0.54,  1.12,  26.2,  32.4,  50.1,   112,  8.35},  // kLargeTileTf32
    { 3.11,     0,  0.48,  0.96,   0.7,  3.04,    59,   136,    40,  65.8},  // kLargeTileHalf
    { 1.83,     0,     0,  0.48,  8.28,  15.5,  3.75,   166,   250,   117},  // kPlainSmall
    { 2.11,     0,  0.22,  0.09,  4.49,  24.8,  5.59,  78.8,   110,  81.1},  // kPlainLarge
    { 2.82,  1.65,     0,  0.18, 0.085,  12.6,  1.79,   162,    70,  10.3},  // kCompactTf32
    { 3.28,  1.53,     0,  0.14,  0.24,  5.54,  7.24,   154,   109,    41},  // kCompactHalf
    { 3.16,     0,     0,     0,  0.19,  2.22,  9.44,    66,   618,    37},  // kNarrow
    { 3.95,     0,     0,     0,  0.28,  1.78,  1.29,  58.5,   596,  29.8},  // kWide
    {  3.2,     0,  2.49,  1.32,  1.09,     0,  3.37,   235,   304,   142},  // kStreaming
    {  2.6,     0,  2.06,  1.06,  0.56,  0.14,     0,   313,   178,   111},  // kRecords
    { 3.66,     0,  2.26,  1.02,  1.29, 0.031,     0,   183,   143,   154},  // kRecordsSummedTwice
    { 2.19,     0,  3.64,  0.86,  0.33,  1.46,     0,   178,   211,   256},  // kTf32Records
    { 1.98,  1.05, 0.048,  0.69,  5.95,  1.43,  14.2,   153,   104,  93.8},  // kShortSquare
    { 1.81,  1.07, 0.061,  0.83,  5.76,  3.99,  15.4,   176,   148,   102},  // kShortNarrow
    { 1.81,  1.58,  0.18,  1.03,  3.68,   3.9,  11.3,   165,   105,   122},  // kShortWide
    { 2.26,     0,   1.6,  0.13,  49.5,  96.6,     0,  1080,     0,     0},  // kConvDirect
    { 2.87,     0,  0.96,  1.25,  4.38,  36.4,  6.61,   378,  16.4,    50},  // kConvTileSplit
    {    1,     0,  0.96,  1.44,  1.75,  6.99,  0.81,   387,  5.24,    50},  // kConvTileTf32
    { 0.29,     0,  2.77,  1.33,  1.09,  5.14,  30.3,   237,   200,    50},  // kConvTileHalf
    { 1.26,     0,  5.45,  0.61,  2.32,  1.22, 0.098,   214,   242,    50},  // kPlanesSplit
    { 0.94,     0,  5.15,  0.34,   0.2,  6.65, 0.078,   256,   766,    50},  // kPlanesTf32
    { 1.42,     0,  5.35,  0.36, 0.091,  9.64,  0.09,   196,   905,    50},  // kPlanesHalf
    { 3.38,     0,  1.88,  1.16,  4.72,  0.37,     0,   823,     0,     0},  // kGradientSplit
    {  0.3,     0,   0.2,   1.1,  0.94,  28.5,     0,  1680,     0,     0},  // kGradientTf32
    { 1.43,     0,  0.18,  1.52,  0.53,  8.51,     0,  1480,     0,     0},  // kGradientHalf
};
// clang-format on

// Of a whole card: microseconds to start, and for a megabyte.
struct Pass {
  float startup, rate;

  double of(double bytes) const { return bytes > 0 ? startup + rate * 1e-6 * bytes : 0; }
};

constexpr Pass kMemory{0, 0.29}, kCopy{2.68, 0.6}, kSplit{0.61, 0.57}, kInputPacking{1.31, 0.81},
    kWeightPacking{0.3, 3.75}, kPartials{2.91, 0.35};

}  // namespace

double microseconds(const Work& work, const Device& device) {
  const Cost& cost = kCosts[static_cast<int>(work.kernel)];
  const int64_t places =
      work.cluster == 1 ? device.multiprocessors : clusters_at_once(device, work.cluster) * work.cluster;
  const int64_t of_sm = ceil_div(work.blocks, places), waves = ceil_div(of_sm, work.resident);
  const double per_output =
      cost.outputs + work.is_ragged * cost.ragged_outputs + work.activates * cost.activations;
  const double limits[] = {of_sm * 1e-6 *
                               (work.products * cost.products + work.bytes * cost.bytes +
                                work.awkward_bytes * cost.awkward_bytes + work.outputs * per_output),
                           waves * (cost.block + work.steps * cost.step), kMemory.of(work.memory_bytes)};
  double sum = 0;  // the largest limit decides, and one that comes close adds a little
  for (const double limit : limits) sum += limit * limit * limit * limit;
  const double time = cost.startup + (work.cluster > 1 ? waves * cost.meeting : 0) +
                      std::sqrt(std::sqrt(sum)) + kCopy.of(work.copied_bytes) + kSplit.of(work.split_bytes) +
                      kInputPacking.of(work.packed_input_bytes) +
                      kWeightPacking.of(work.packed_weight_bytes) + kPartials.of(work.partial_bytes);
  if (device.shuffle == 0) return time;
  const int kernel = static_cast<int>(work.kernel);
  return time * handicap(device, kernel) *
         std::sqrt(handicap(device, kernel + 64 * (work.blocks + static_cast<int64_t>(work.outputs))));
}

double least_microseconds(CostClass kernel) {
  const Cost& cost = kCosts[static_cast<int>(kernel)];
  return cost.startup + cost.block;
}

}  // namespace fusewright
