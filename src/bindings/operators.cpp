// The private torch operators `_fusewright::*`, one per library call. Each takes its workspace and its
// results as arguments, allocated in Python, and returns what Call::run returns.
#include <torch/csrc/stable/library.h>

#include <vector>

#include "call.h"

namespace fusewright::bindings {
namespace {

using std::int64_t;

Precision precision_of(bool tf32) { return tf32 ? Precision::kTf32 : Precision::kFloat32; }

int64_t activate_op(OptionalTensor workspace, TorchTensor output, TorchTensor x, OptionalTensor up,
                    int64_t activation) {
  const Call call("activate", output);
  const ActivationArgs args{.activation = Activation(activation),
                            .input = call.view("x", x),
                            .output = call.view("output", output),
                            .up = call.view("up", up)};
  return call.run(activate, args, workspace);
}

int64_t activate_backward_op(OptionalTensor workspace, TorchTensor grad_input, OptionalTensor grad_up,
                             TorchTensor grad, TorchTensor x, OptionalTensor up, int64_t activation) {
  const Call call("activate_backward", grad_input);
  const ActivationBackwardArgs args{.activation = Activation(activation),
                                    .grad_output = call.view("grad", grad),
                                    .input = call.view("x", x),
                                    .grad_input = call.view("grad_input", grad_input),
                                    .up = call.view("up", up),
                                    .grad_up = call.view("grad_up", grad_up)};
  return call.run(activate_backward, args, workspace);
}

int64_t matmul_op(OptionalTensor workspace, TorchTensor output, TorchTensor a, TorchTensor b, bool tf32) {
  const Call call("matmul", output);
  const MatmulArgs args{.precision = precision_of(tf32),
                        .a = call.view("a", a),
                        .b = call.view("b", b),
                        .output = call.view("output", output)};
  return call.run(matmul, args, workspace);
}

int64_t linear_op(OptionalTensor workspace, TorchTensor output, OptionalTensor pre_activation, TorchTensor x,
                  TorchTensor weight, OptionalTensor bias, int64_t activation, double scale, bool tf32) {
  const Call call("linear", output);
  const LinearArgs args{.precision = precision_of(tf32),
                        .activation = Activation(activation),
                        .scale = static_cast<float>(scale),
                        .input = call.view("x", x),
                        .weight = call.view("weight", weight),
                        .bias = call.view("bias", bias),
                        .output = call.view("output", output),
                        .pre_activation = call.view("pre_activation", pre_activation)};
  return call.run(linear, args, workspace);
}

int64_t epilogue_backward_op(OptionalTensor workspace, TorchTensor grad, OptionalTensor grad_pre_activation,
                             OptionalTensor grad_bias, OptionalTensor kept, int64_t activation, double scale,
                             bool is_output) {
  const Call call("epilogue_backward", grad);
  EpilogueBackwardArgs args{.activation = Activation(activation),
                            .scale = static_cast<float>(scale),
                            .grad_output = call.view("grad", grad),
                            .grad_pre_activation = call.view("grad_pre_activation", grad_pre_activation),
                            .grad_bias = call.view("grad_bias", grad_bias)};
  (is_output ? args.activated : args.pre_activation) = call.view("kept", kept);
  return call.run(epilogue_backward, args, workspace);
}

int64_t gated_linear_op(OptionalTensor workspace, TorchTensor output, OptionalTensor gate, OptionalTensor up,
                        TorchTensor x, TorchTensor gate_weight, TorchTensor up_weight,
                        OptionalTensor gate_bias, OptionalTensor up_bias, int64_t activation, bool tf32) {
  const Call call("gated_linear", output);
  const GatedLinearArgs args{.precision = precision_of(tf32),
                             .activation = Activation(activation),
                             .input = call.view("x", x),
                             .gate_weight = call.view("gate_weight", gate_weight),
                             .up_weight = call.view("up_weight", up_weight),
                             .gate_bias = call.view("gate_bias", gate_bias),
                             .up_bias = call.view("up_bias", up_bias),
                             .output = call.view("output", output),
                             .gate = call.view("gate", gate),
                             .up = call.view("up", up)};
  return call.run(gated_linear, args, workspace);
}

int64_t gating_backward_op(OptionalTensor workspace, TorchTensor grad_gate, TorchTensor grad_up,
                           OptionalTensor grad_gate_bias, OptionalTensor grad_up_bias, TorchTensor grad,
                           TorchTensor gate, TorchTensor up, int64_t activation) {
  const Call call("gating_backward", grad_gate);
  const EpilogueBackwardArgs args{.activation = Activation(activation),
                                  .grad_output = call.view("grad", grad),
                                  .pre_activation = call.view("gate", gate),
                                  .grad_pre_activation = call.view("grad_gate", grad_gate),
                                  .grad_bias = call.view("grad_gate_bias", grad_gate_bias),
                                  .up = call.view("up", up),
                                  .grad_up = call.view("grad_up", grad_up),
                                  .grad_up_bias = call.view("grad_up_bias", grad_up_bias)};
  return call.run(epilogue_backward, args, workspace);
}

int64_t group_norm_op(OptionalTensor workspace, TorchTensor output, OptionalTensor saved, TorchTensor x,
                      OptionalTensor weight, OptionalTensor bias, int64_t num_groups, double eps,
                      int64_t pre_activation, int64_t activation) {
  const Call call("group_norm", output);
  const GroupNormArgs args{.num_groups = num_groups,
                           .eps = static_cast<float>(eps),
                           .pre_activation = Activation(pre_activation),
                           .activation = Activation(activation),
                           .input = call.view("x", x),
                           .weight = call.view("weight", weight),
                           .bias = call.view("bias", bias),
                           .output = call.view("output", output),
                           .saved = call.view("saved", saved)};
  return call.run(group_norm, args, workspace);
}

int64_t group_norm_backward_op(OptionalTensor workspace, TorchTensor grad, OptionalTensor grad_input,
                               OptionalTensor grad_weight, OptionalTensor grad_bias, TorchTensor x,
                               OptionalTensor weight, OptionalTensor bias, TorchTensor saved,
                               int64_t num_groups, double eps, int64_t pre_activation, int64_t activation) {
  const Call call("group_norm_backward", grad);
  const GroupNormBackwardArgs args{.num_groups = num_groups,
                                   .eps = static_cast<float>(eps),
                                   .pre_activation = Activation(pre_activation),
                                   .activation = Activation(activation),
                                   .input = call.view("x", x),
                                   .weight = call.view("weight", weight),
                                   .bias = call.view("bias", bias),
                                   .saved = call.view("saved", saved),
                                   .grad_output = call.view("grad", grad),
                                   .grad_input = call.view("grad_input", grad_input),
                                   .grad_weight = call.view("grad_weight", grad_weight),
                                   .grad_bias = call.view("grad_bias", grad_bias)};
  return call.run(group_norm_backward, args, workspace);
}

// `geometry` holds the pairs stride, padding, output_padding and dilation, then groups.
template <class Args>
void set_convolution(Args& args, const Call& call, const TorchTensor& x, const TorchTensor& weight,
                     const std::vector<int64_t>& geometry) {
  for (int axis = 0; axis < 2; ++axis) {
    args.stride[axis] = geometry.at(axis);
    args.padding[axis] = geometry.at(2 + axis);
    args.output_padding[axis] = geometry.at(4 + axis);
    args.dilation[axis] = geometry.at(6 + axis);
  }
  args.groups = geometry.at(8);
  args.input = call.view("x", x);
  args.weight = call.view("weight", weight);
}

int64_t conv_transpose2d_op(OptionalTensor workspace, TorchTensor output, TorchTensor x, TorchTensor weight,
                            OptionalTensor bias, std::vector<int64_t> geometry, int64_t activation,
                            bool tf32) {
  const Call call("conv_transpose2d", output);
  ConvTranspose2dArgs args{.precision = precision_of(tf32),
                           .activation = Activation(activation),
                           .bias = call.view("bias", bias),
                           .output = call.view("output", output)};
  set_convolution(args, call, x, weight, geometry);
  return call.run(conv_transpose2d, args, workspace);
}

int64_t conv_transpose2d_backward_op(OptionalTensor workspace, TorchTensor grad, OptionalTensor grad_input,
                                     OptionalTensor grad_weight, OptionalTensor grad_bias, TorchTensor x,
                                     TorchTensor weight, std::vector<int64_t> geometry, bool tf32) {
  const Call call("conv_transpose2d_backward", grad);
  ConvTranspose2dBackwardArgs args{.precision = precision_of(tf32),
                                   .grad_output = call.view("grad", grad),
                                   .grad_input = call.view("grad_input", grad_input),
                                   .grad_weight = call.view("grad_weight", grad_weight),
                                   .grad_bias = call.view("grad_bias", grad_bias)};
  set_convolution(args, call, x, weight, geometry);
  return call.run(conv_transpose2d_backward, args, workspace);
}

int64_t conv_transpose2d_group_norm_op(OptionalTensor workspace, TorchTensor output, TorchTensor x,
                                       TorchTensor weight, OptionalTensor bias, OptionalTensor norm_weight,
                                       OptionalTensor norm_bias, std::vector<int64_t> geometry,
                                       int64_t num_groups, double eps, int64_t pre_activation,
                                       int64_t activation, bool tf32) {
  const Call call("conv_transpose2d_group_norm", output);
  ConvTranspose2dGroupNormArgs args{.precision = precision_of(tf32),
                                    .pre_activation = Activation(pre_activation),
                                    .activation = Activation(activation),
                                    .eps = static_cast<float>(eps),
                                    .num_groups = num_groups,
                                    .bias = call.view("bias", bias),
                                    .norm_weight = call.view("norm_weight", norm_weight),
                                    .norm_bias = call.view("norm_bias", norm_bias),
                                    .output = call.view("output", output)};
  set_convolution(args, call, x, weight, geometry);
  return call.run(conv_transpose2d_group_norm, args, workspace);
}

int64_t rnn_cell_op(OptionalTensor workspace, TorchTensor new_hidden, TorchTensor x, TorchTensor hidden,
                    TorchTensor weight_ih, TorchTensor weight_hh, OptionalTensor bias_ih,
                    OptionalTensor bias_hh, int64_t nonlinearity, bool tf32) {
  const Call call("rnn_cell", new_hidden);
  const RnnCellArgs args{.precision = precision_of(tf32),
                         .nonlinearity = Activation(nonlinearity),
                         .input = call.view("x", x),
                         .hidden = call.view("hidden", hidden),
                         .weight_ih = call.view("weight_ih", weight_ih),
                         .weight_hh = call.view("weight_hh", weight_hh),
                         .bias_ih = call.view("bias_ih", bias_ih),
                         .bias_hh = call.view("bias_hh", bias_hh),
                         .new_hidden = call.view("new_hidden", new_hidden)};
  return call.run(rnn_cell, args, workspace);
}

int64_t vanilla_rnn_op(OptionalTensor workspace, TorchTensor output, TorchTensor new_hidden, TorchTensor x,
                       TorchTensor hidden, TorchTensor i2h_weight, OptionalTensor i2h_bias,
                       TorchTensor h2o_weight, OptionalTensor h2o_bias, bool tf32) {
  const Call call("vanilla_rnn", output);
  const VanillaRnnArgs args{.precision = precision_of(tf32),
                            .input = call.view("x", x),
                            .hidden = call.view("hidden", hidden),
                            .i2h_weight = call.view("i2h_weight", i2h_weight),
                            .i2h_bias = call.view("i2h_bias", i2h_bias),
                            .h2o_weight = call.view("h2o_weight", h2o_weight),
                            .h2o_bias = call.view("h2o_bias", h2o_bias),
                            .output = call.view("output", output),
                            .new_hidden = call.view("new_hidden", new_hidden)};
  return call.run(vanilla_rnn, args, workspace);
}

}  // namespace

#define FUSEWRIGHT_OPERATOR(name, arguments)                            \
  STABLE_TORCH_LIBRARY_FRAGMENT(_fusewright, library) {                 \
    library.def(#name "(Tensor(w!)? workspace, " arguments ") -> int"); \
  }                                                                     \
  STABLE_TORCH_LIBRARY_IMPL(_fusewright, CUDA, library) { library.impl(#name, TORCH_BOX(&name##_op)); }

FUSEWRIGHT_OPERATOR(activate, "Tensor(a!) output, Tensor x, Tensor? up, int activation")
FUSEWRIGHT_OPERATOR(
    activate_backward,
    "Tensor(a!) grad_input, Tensor(b!)? grad_up, Tensor grad, Tensor x, Tensor? up, int activation")
FUSEWRIGHT_OPERATOR(matmul, "Tensor(a!) output, Tensor a, Tensor b, bool tf32")
FUSEWRIGHT_OPERATOR(linear,
                    "Tensor(a!) output, Tensor(b!)? pre_activation, Tensor x, Tensor weight, Tensor? bias, "
                    "int activation, float scale, bool tf32")
FUSEWRIGHT_OPERATOR(epilogue_backward,
                    "Tensor grad, Tensor(a!)? grad_pre_activation, Tensor(b!)? grad_bias, Tensor? kept, "
                    "int activation, float scale, bool is_output")
FUSEWRIGHT_OPERATOR(gated_linear,
                    "Tensor(a!) output, Tensor(b!)? gate, Tensor(c!)? up, Tensor x, Tensor gate_weight, "
                    "Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, int activation, bool tf32")
FUSEWRIGHT_OPERATOR(gating_backward,
                    "Tensor(a!) grad_gate, Tensor(b!) grad_up, Tensor(c!)? grad_gate_bias, "
                    "Tensor(d!)? grad_up_bias, Tensor grad, Tensor gate, Tensor up, int activation")
FUSEWRIGHT_OPERATOR(group_norm,
                    "Tensor(a!) output, Tensor(b!)? saved, Tensor x, Tensor? weight, Tensor? bias, "
                    "int num_groups, float eps, int pre_activation, int activation")
FUSEWRIGHT_OPERATOR(group_norm_backward,
                    "Tensor grad, Tensor(a!)? grad_input, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias, "
                    "Tensor x, Tensor? weight, Tensor? bias, Tensor saved, int num_groups, float eps, "
                    "int pre_activation, int activation")
FUSEWRIGHT_OPERATOR(conv_transpose2d_backward,
                    "Tensor grad, Tensor(a!)? grad_input, Tensor(b!)? grad_weight, Tensor(c!)? grad_bias, "
                    "Tensor x, Tensor weight, int[] geometry, bool tf32")
FUSEWRIGHT_OPERATOR(
    conv_transpose2d,
    "Tensor(a!) output, Tensor x, Tensor weight, Tensor? bias, int[] geometry, int activation, "
    "bool tf32")
FUSEWRIGHT_OPERATOR(conv_transpose2d_group_norm,
                    "Tensor(a!) output, Tensor x, Tensor weight, Tensor? bias, Tensor? norm_weight, "
                    "Tensor? norm_bias, int[] geometry, int num_groups, float eps, int pre_activation, "
                    "int activation, bool tf32")
FUSEWRIGHT_OPERATOR(rnn_cell,
                    "Tensor(a!) new_hidden, Tensor x, Tensor hidden, Tensor weight_ih, Tensor weight_hh, "
                    "Tensor? bias_ih, Tensor? bias_hh, int nonlinearity, bool tf32")
FUSEWRIGHT_OPERATOR(vanilla_rnn,
                    "Tensor(a!) output, Tensor(b!) new_hidden, Tensor x, Tensor hidden, Tensor i2h_weight, "
                    "Tensor? i2h_bias, Tensor h2o_weight, Tensor? h2o_bias, bool tf32")

}  // namespace fusewright::bindings
