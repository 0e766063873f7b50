// Elman recurrences. All tensors of a call have one type and any strides. No result may overlap an input.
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

}  // namespace fusewright
