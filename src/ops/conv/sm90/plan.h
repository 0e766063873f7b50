// The plan for Hopper's convolution.
//
// The input is packed into planes, one for each 16 bytes of channels. A plane lists all pixels of all
// samples, with just enough zeros after each row, slice and sample to pad both them and their successors. So
// the outputs of one phase are numbered like the pixels, and a tap is a constant shift along the plane.
//
// An ordinary convolution gives each phase of its input planes of its own, which makes it a transposed one of
// stride 1 over more channels.
//
// A plan may stack the x axis onto the channels. An ordinary layer's taps then become input channels, which
// fills the chunks of an image's three. A transposed layer's phases become output channels, so that one tile
// writes whole sectors.
#pragma once

#include <optional>

#include "ops/conv/problem.h"
#include "ops/group_norm/problem.h"

namespace fusewright::sm90 {

inline constexpr int kConvTileChannels = 64;
inline constexpr int kConvTileOutputs = 256;    // of each channel
inline constexpr int kConvRingBytes = 197'376;  // what the epilogue leaves
inline constexpr int kConvSlots = 4;
inline constexpr int kConvMaxStride = 8;
// They fill a sector in float32. With fewer bytes, pairs are faster.
inline constexpr int kStackedPhases = 8;
inline constexpr int kPixelsOfPackingBlock = 256;
inline constexpr int kChunksOfPackingBlock = 4;
inline constexpr int kChunkOfWeights = kConvTileChannels * 16;  // bytes

struct FlatAxis {
  ConvAxis axis;  // that the planes are convolved along
  Divisor folds;  // phases of the input that have planes of their own
  Divisor pitch;
  int first_step;  // of position 0
  int reach;       // the furthest that a tap looks back
  PhaseTaps taps[kConvMaxStride];
};

// For each shift of the input, bit p says whether phase p has a tap there.
struct TappedShifts {
  static constexpr int kMost = 64;

  uint8_t phases[kMost];

  FUSEWRIGHT_HOST_DEVICE bool has(int phase, int shift) const { return phases[shift] >> phase & 1; }
};

TappedShifts tapped_shifts(const ConvAxis& axis);

// An ordinary convolution gets a tap for every shift, unless it `keeps_dilation`, which needs a stride of 1.
FlatAxis flatten(const ConvAxis& axis, bool keeps_dilation = false);

// If all phases run over the same shifts, how many taps that takes for each of the kernel's own.
double padded_taps(const ConvProblem& problem);
bool has_few_padded_taps(const ConvProblem& problem);

struct ConvPlan {
  bool is_stacked;
  Divisor stack;  // how many channels each one then becomes
  FlatAxis z;
  FlatAxis y;
  FlatAxis x;
  int64_t margin;    // zeros at the start of a plane
  int64_t plane;     // its length in pixels
  int parts;         // 2 if float32 is split into a high and a low plane
  int chunks;        // planes of one group and part; even
  int stage_chunks;  // 2, 4 or, with one part, 8
  int stages_of_tap;
  int stage_weight_bytes;
  // The ring has the weights of each slot, then the lines of each. If all weights fit, it keeps those of each
  // stage instead, which spares L2 most of its traffic.
  bool keeps_weights;
  int first_stages[kConvMaxStride];  // of each phase along y; there is then one along z
  int lines_offset;
  // The input's phases may lack some of the taps. Each then has two chunks in a row, so that those
  // steps can be skipped: their zeros would turn an infinity into NaN.
  bool skips_steps;
  TappedShifts shifts_z;
  TappedShifts shifts_y;
  TappedShifts shifts_x;
  int channels_of_store;  // 1 or 4 if neighbouring lanes store neighbouring channels, else 0

  // A tile is one phase of 256 pixels or, if paired, two horizontal phases of 128. Tiles start anew at each
  // span.
  bool is_paired;
  uint32_t span;  // one sample, or all
  Divisor channel_tiles;
  Divisor bundles;  // of horizontal phases
  Divisor phases_y;
  Divisor phases_z;
  Divisor groups;
  Divisor tiles_of_span;
  int64_t tiles;
  Divisor blocks;

  int64_t input_bytes;
  int64_t weight_bytes;
  int weight_blocks;  // of the packing
  int input_blocks;
  int reporting_blocks;  // the first of those, which look for odd values

  FUSEWRIGHT_HOST_DEVICE int words_of_reports() const { return ceil_div(reporting_blocks, 4); }
  FUSEWRIGHT_HOST_DEVICE int tile_pixels() const {
    return is_paired ? kConvTileOutputs / 2 : kConvTileOutputs;
  }
  // Of a plane, in a slot.
  FUSEWRIGHT_HOST_DEVICE int line_bytes() const { return (tile_pixels() + x.reach) * 16; }
  FUSEWRIGHT_HOST_DEVICE int stage_line_bytes() const { return stage_chunks * parts * line_bytes(); }
  FUSEWRIGHT_HOST_DEVICE int pieces_of_channel() const {
    return tiles_of_span.value() * phases_z.value() * phases_y.value() * bundles.value();
  }
  FUSEWRIGHT_HOST_DEVICE int sums_of_channel() const {
    return z.folds.value() * y.folds.value() * x.folds.value() *
           static_cast<int>(ceil_div(plane, kPixelsOfPackingBlock));
  }
};

// What a plane holds. Only an ordinary convolution has more than one phase.
struct PlaneContent {
  int phase_x;
  int phase_y;
  int phase_z;
  uint32_t channel;  // the first

  FUSEWRIGHT_HOST_DEVICE PlaneContent(const Divisor& folds_z, const Divisor& folds_y, const Divisor& folds_x,
                                      bool in_pairs, uint32_t chunk, int width) {
    uint32_t rest = chunk >> in_pairs;
    phase_x = peel(rest, folds_x), phase_y = peel(rest, folds_y), phase_z = peel(rest, folds_z);
    channel = ((rest << in_pairs) + (chunk & in_pairs)) * width;
  }

  FUSEWRIGHT_HOST_DEVICE PlaneContent(const ConvPlan& plan, uint32_t chunk, int width)
      : PlaneContent(plan.z.folds, plan.y.folds, plan.x.folds, plan.skips_steps, chunk, width) {}
};

// No plan if these kernels cannot take the problem. `by_sample` keeps every tile within one sample.
std::optional<ConvPlan> plan_conv(const ConvProblem& problem, const Device& device, bool by_sample,
                                  bool is_stacked = false);

// The problem that the products and the epilogue see.
ConvProblem as_multiplied(ConvProblem problem, bool is_stacked);

Estimate estimate(const ConvProblem& problem, const ConvPlan& plan, const Device& device);
// The part of that which packs the input.
Estimate estimate_packing(const ConvProblem& problem, const ConvPlan& plan);

enum class NormFusion {
  kNone,     // the norm runs on its own
  kApart,    // and takes the activation over
  kMeasure,  // the convolution gathers the moments, and the norm makes one pass in place
  kTwice,    // the convolution runs once for the moments and once more to normalise; it is never stored
};

struct PlanesRoute {
  ConvPlan plan;
  NormFusion fusion;
  int64_t pieces_of_sample;  // of moments, if the convolution gathers them
  bool needs_panels;
};

// `norm` is optional, and works in place on the output.
Choice<PlanesRoute> plan_planes(const ConvProblem& problem, const GroupNormProblem* norm,
                                const Device& device, bool is_stacked);

// What a launch does with its results, after the bias and the problem's activation.
struct ConvOutlet {
  bool stores = true;
  Moments* pieces = nullptr;          // if set, receives their moments, by sample, channel and piece
  const Moments* of_group = nullptr;  // if set, `norm` is applied with these
  GroupNormProblem norm;
  Divisor group_width;
};

struct PackedOperands {
  char* weight;  // (group, channel tile, tap z, tap y, tap x, chunk, part, 64 output channels, 16 bytes)
  char* input;   // (group, chunk, part, pixel, 16 bytes)
  uint32_t* reports = nullptr;  // see reports.cuh
  float* sums =
      nullptr;  // if set, of the input before it is rounded: (group, channel, phase, block of pixels)
};

void enqueue(ConvProblem problem, const GroupNormProblem* norm, const PlanesRoute& route,
             Execution& execution);

void launch_plane_packing(const ConvProblem& problem, const ConvPlan& plan, const PackedOperands& packed,
                          const Execution& execution);
void launch_channel_sums(const ConvPlan& plan, const PackedOperands& packed, const Tensor& totals,
                         const Execution& execution);
void launch_conv(const ConvProblem& problem, const ConvPlan& plan, const PackedOperands& packed,
                 const ConvOutlet& outlet, const Execution& execution);

}  // namespace fusewright::sm90
