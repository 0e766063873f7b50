// A recurrent layer over a whole sequence, and its gradients. Their arguments have been validated.
#pragma once

#include "fusewright/rnn.h"
#include "runtime/execution.h"
#include "runtime/tensor.h"

namespace fusewright {

void check_layer_size(int64_t steps, int64_t batch, int64_t width);

Stock stock_of(const RnnArgs& layer, const Device& device);  // cuDNN's

void enqueue(const RnnArgs& layer, Execution& execution);
void enqueue(const RnnBackwardArgs& layer, Execution& execution);

inline constexpr int kSingleStepSamples = 8;  // of a block

// One step of an LSTM or a GRU, in one direction.
void launch_single_step(const RnnArgs& layer, const Execution& execution);

}  // namespace fusewright
