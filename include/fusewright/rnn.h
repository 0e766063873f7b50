// Recurrences. All tensors of a call have one type and any strides. No result may overlap an input.
#pragma once

#include "fusewright/core.h"

namespace fusewright {

// new_hidden = nonlinearity(input @ weight_ih.T + bias_ih + hidden @ weight_hh.T + bias_hh)
struct RnnCellArgs {
  std::size_t struct_size = sizeof(RnnCellArgs);
  Precision precision = Precision::kFloat32;
  Activation nonlinearity = Activation::kTanh;
  Tensor input;       // (B, I)
  Tensor hidden;      // (B, H)
  Tensor weight_ih;   // (H, I)
  Tensor weight_hh;   // (H, H)
  Tensor bias_ih;     // (H), optional
  Tensor bias_hh;     // (H), optional
  Tensor new_hidden;  // (B, H)
};

FUSEWRIGHT_API Status query(const RnnCellArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status rnn_cell(const RnnCellArgs& args, const Context& context);

// For each step:  hidden = tanh(cat(input, hidden) @ i2h_weight.T + i2h_bias)
//                 output = hidden @ h2o_weight.T + h2o_bias
struct VanillaRnnArgs {
  std::size_t struct_size = sizeof(VanillaRnnArgs);
  Precision precision = Precision::kFloat32;
  Tensor input;       // (B, I) for one step, or (T, B, I) with T > 0
  Tensor hidden;      // (B, H)
  Tensor i2h_weight;  // (H, I + H)
  Tensor i2h_bias;    // (H), optional
  Tensor h2o_weight;  // (O, H)
  Tensor h2o_bias;    // (O), optional
  Tensor output;      // (B, O) or (T, B, O)
  Tensor new_hidden;  // (B, H): the state after the last step
};

FUSEWRIGHT_API Status query(const VanillaRnnArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status vanilla_rnn(const VanillaRnnArgs& args, const Context& context);

// The cells of torch.nn.RNN, LSTM and GRU. They have G = 1, 4 and 3 gates, in torch's order.
enum class RnnKind : std::int32_t { kElman, kLstm, kGru };

// How many values of each unit and step an LSTM or a GRU saves for backward.
inline constexpr int kRnnSavedValues = 5;

// One direction's parameters of a layer, or their gradients. Like Tensor, this never grows.
struct RnnWeights {
  Tensor weight_ih;  // (G H, I)
  Tensor weight_hh;  // (G H, H)
  Tensor bias_ih;    // (G H), optional
  Tensor bias_hh;    // (G H), optional
};

// One recurrent layer over a whole sequence. With `reverse` there are D = 2 directions, and the second runs
// from the last step to the first.
//
// In a packed sequence the samples are sorted by falling length, and step t has the first `batch_sizes[t]` of
// them. Its tensors have one axis of rows, step after step, in place of (T, B).
struct RnnArgs {
  std::size_t struct_size = sizeof(RnnArgs);
  Precision precision = Precision::kFloat32;
  Activation nonlinearity = Activation::kTanh;  // or kRelu, for kElman
  const std::int64_t* batch_sizes = nullptr;    // if packed; in host memory, and read during the call
  std::int64_t packed_steps = 0;                // the length of `batch_sizes`
  Tensor input;                                 // (T, B, I) with T > 0
  Tensor hidden;                                // (D, B, H), optional: zeros
  RnnWeights forward;
  RnnWeights reverse;      // optional
  Tensor output;           // (T, B, D H)
  Tensor last_hidden;      // (D, B, H), optional
  Tensor cell_state;       // (D, B, H), for kLstm; optional: zeros
  Tensor last_cell_state;  // likewise
  Tensor saved;  // (T, B, D kRnnSavedValues H), for kLstm and kGru; optional: receives what backward needs
  RnnKind kind = RnnKind::kElman;
};

FUSEWRIGHT_API Status query(const RnnArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status rnn(const RnnArgs& args, const Context& context);

// The gradients of `rnn`, and with T = 1 of `rnn_cell`. Fields that RnnArgs has too are those of the
// forward call. Every other one is optional, and has the shape of what it is the gradient of.
struct RnnBackwardArgs {
  std::size_t struct_size = sizeof(RnnBackwardArgs);
  Precision precision = Precision::kFloat32;
  Activation nonlinearity = Activation::kTanh;
  const std::int64_t* batch_sizes = nullptr;
  std::int64_t packed_steps = 0;
  Tensor input;
  Tensor hidden;
  RnnWeights forward;
  RnnWeights reverse;
  Tensor output;
  Tensor grad_output;  // these two are given, and stand for zeros if left out
  Tensor grad_last_hidden;
  Tensor grad_input;  // contiguous
  Tensor grad_hidden;
  RnnWeights grad_forward;
  RnnWeights grad_reverse;
  Tensor saved;                 // which kLstm and kGru need
  Tensor grad_last_cell_state;  // given
  Tensor grad_cell_state;
  RnnKind kind = RnnKind::kElman;
};

FUSEWRIGHT_API Status query(const RnnBackwardArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status rnn_backward(const RnnBackwardArgs& args, const Context& context);

}  // namespace fusewright
