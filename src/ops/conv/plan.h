#pragma once

#include "block/sm80/shapes.h"
#include "ops/conv/problem.h"

namespace fusewright {

inline constexpr int kPerOutputThreads = 256;
inline constexpr int kPerOutputChannels = 4;  // of a thread

// Each phase of the output (math/conv_phases.h) is a product: its rows are pixels, its columns output
// channels and its K the phase's taps times the input channels.
struct ConvPlan {
  bool is_per_output = false;  // no product: a thread for each output. The other fields are then unused.
  bool packs_input = false;
  sm80::TileShape tile = sm80::kLargeTile;
  // How many horizontal phases share a product. Two that read the same inputs can, and then write
  // neighbouring pixels together. Columns come in fours: four channels of each phase in turn.
  int bundle = 1;
  int padded_in_channels = 0;  // a whole number of 16-byte chunks
  int columns = 0;
  int products = 0;     // of one group
  int depth = 0;        // the longest K
  int64_t tiles_m = 0;  // of the phase with the most pixels
  int tiles_n = 0;

  int64_t packed_weight_elements(const ConvProblem& problem) const {
    return int64_t{problem.groups} * products * columns * depth;
  }
  int64_t packed_input_elements(const ConvProblem& problem) const {
    return problem.samples * problem.z.input * problem.y.input * problem.x.input * problem.groups *
           padded_in_channels;
  }
  const char* name() const;
};

ConvPlan plan_conv(const ConvProblem& problem);

Estimate estimate(const ConvProblem& problem, const ConvPlan& plan, const Device& device);
// Of the kernel that gives each pixel a thread, on the operands or on columns.
Work work_of_per_output(const ConvProblem& problem, CostClass kernel);
// The part of an estimate that packs the input.
Estimate estimate_packing(const ConvProblem& problem, const ConvPlan& plan);
// Of a norm that runs on its own, on the output.
Estimate estimate_norm(const ConvProblem& problem, const GroupNormProblem& norm, const Device& device);

// An input whose channels are adjacent, in aligned chunks.
struct PackedInput {
  const void* data;
  ImageStrides strides;  // `channel` steps from one group to the next
};

void launch_per_output_conv(const ConvProblem& problem, const Execution& execution);

struct Packed {
  void* weight;
  PackedInput input;
};

// Packs the input if the plan says so, into memory from `scratch`.
Packed enqueue_packing(const ConvProblem& problem, const ConvPlan& plan, bool packs_weight,
                       Execution::Scratch& scratch, Execution& execution);

// Writes (group, product, column, K) weights and a (sample, z, y, x, group, channel) input. Either may be
// null.
void launch_conv_packing(const ConvProblem& problem, const ConvPlan& plan, void* weight, void* input,
                         const Execution& execution);

void launch_tiled_conv(const ConvProblem& problem, const ConvPlan& plan, const void* packed_weight,
                       const PackedInput& input, const Execution& execution);

}  // namespace fusewright
