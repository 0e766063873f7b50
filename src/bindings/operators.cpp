// One function for each library call. Each takes its results first, allocated in Python.
#include <pybind11/stl.h>

#include <array>

#include "call.h"

namespace fusewright::bindings {
namespace {

using std::int64_t;

Precision precision_of(bool tf32) { return tf32 ? Precision::kTf32 : Precision::kFloat32; }

void activate_op(TorchTensor output, TorchTensor x, TorchTensor up, int64_t activation) {
  LibraryCall call("activate", output);
  const ActivationArgs args{.activation = Activation(activation),
                            .input = call.view("x", x),
                            .output = call.view("output", output),
                            .up = call.view("up", up)};
  call.run(activate, args);
}

void activate_backward_op(TorchTensor grad_input, TorchTensor grad_up, TorchTensor grad, TorchTensor x,
                          TorchTensor up, int64_t activation) {
  LibraryCall call("activate_backward", grad_input);
  const ActivationBackwardArgs args{.activation = Activation(activation),
                                    .grad_output = call.view("grad", grad),
                                    .input = call.view("x", x),
                                    .grad_input = call.view("grad_input", grad_input),
                                    .up = call.view("up", up),
                                    .grad_up = call.view("grad_up", grad_up)};
  call.run(activate_backward, args);
}

void matmul_op(TorchTensor output, TorchTensor a, TorchTensor b, bool tf32) {
  LibraryCall call("matmul", output);
  const MatmulArgs args{.precision = precision_of(tf32),
                        .a = call.view("a", a),
                        .b = call.view("b", b),
                        .output = call.view("output", output)};
  call.run(matmul, args);
}

void linear_op(TorchTensor output, TorchTensor pre_activation, TorchTensor x, TorchTensor weight,
               TorchTensor bias, int64_t activation, double scale, bool tf32) {
  LibraryCall call("linear", output);
  const LinearArgs args{.precision = precision_of(tf32),
                        .activation = Activation(activation),
                        .scale = static_cast<float>(scale),
                        .input = call.view("x", x),
                        .weight = call.view("weight", weight),
                        .bias = call.view("bias", bias),
                        .output = call.view("output", output),
                        .pre_activation = call.view("pre_activation", pre_activation)};
  call.run(linear, args);
}

void epilogue_backward_op(TorchTensor grad, TorchTensor grad_pre_activation, TorchTensor grad_bias,
                          TorchTensor kept, int64_t activation, double scale, bool is_output) {
  LibraryCall call("epilogue_backward", grad);
  EpilogueBackwardArgs args{.activation = Activation(activation),
                            .scale = static_cast<float>(scale),
                            .grad_output = call.view("grad", grad),
                            .grad_pre_activation = call.view("grad_pre_activation", grad_pre_activation),
                            .grad_bias = call.view("grad_bias", grad_bias)};
  (is_output ? args.activated : args.pre_activation) = call.view("kept", kept);
  call.run(epilogue_backward, args);
}

void gated_linear_op(TorchTensor output, TorchTensor gate, TorchTensor up, TorchTensor x,
                     TorchTensor gate_weight, TorchTensor up_weight, TorchTensor gate_bias,
                     TorchTensor up_bias, int64_t activation, bool tf32) {
  LibraryCall call("gated_linear", output);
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
  call.run(gated_linear, args);
}

void gating_backward_op(TorchTensor grad_gate, TorchTensor grad_up, TorchTensor grad_gate_bias,
                        TorchTensor grad_up_bias, TorchTensor grad, TorchTensor gate, TorchTensor up,
                        int64_t activation) {
  LibraryCall call("gating_backward", grad_gate);
  const EpilogueBackwardArgs args{.activation = Activation(activation),
                                  .grad_output = call.view("grad", grad),
                                  .pre_activation = call.view("gate", gate),
                                  .grad_pre_activation = call.view("grad_gate", grad_gate),
                                  .grad_bias = call.view("grad_gate_bias", grad_gate_bias),
                                  .up = call.view("up", up),
                                  .grad_up = call.view("grad_up", grad_up),
                                  .grad_up_bias = call.view("grad_up_bias", grad_up_bias)};
  call.run(epilogue_backward, args);
}

using Statistics = std::array<TorchTensor, 3>;  // saved, mean and inverse_deviation

void group_norm_op(TorchTensor output, const Statistics& statistics, TorchTensor x, TorchTensor weight,
                   TorchTensor bias, int64_t num_groups, double eps, int64_t pre_activation,
                   int64_t activation) {
  LibraryCall call("group_norm", output);
  const GroupNormArgs args{.num_groups = num_groups,
                           .eps = static_cast<float>(eps),
                           .pre_activation = Activation(pre_activation),
                           .activation = Activation(activation),
                           .input = call.view("x", x),
                           .weight = call.view("weight", weight),
                           .bias = call.view("bias", bias),
                           .output = call.view("output", output),
                           .saved = call.view("saved", statistics[0]),
                           .mean = call.view("mean", statistics[1]),
                           .inverse_deviation = call.view("inverse_deviation", statistics[2])};
  call.run(group_norm, args);
}

void group_norm_backward_op(TorchTensor grad, TorchTensor grad_input, TorchTensor grad_weight,
                            TorchTensor grad_bias, TorchTensor x, TorchTensor weight, TorchTensor bias,
                            const Statistics& statistics, int64_t num_groups, double eps,
                            int64_t pre_activation, int64_t activation) {
  LibraryCall call("group_norm_backward", grad);
  const GroupNormBackwardArgs args{.num_groups = num_groups,
                                   .eps = static_cast<float>(eps),
                                   .pre_activation = Activation(pre_activation),
                                   .activation = Activation(activation),
                                   .input = call.view("x", x),
                                   .weight = call.view("weight", weight),
                                   .bias = call.view("bias", bias),
                                   .saved = call.view("saved", statistics[0]),
                                   .grad_output = call.view("grad", grad),
                                   .grad_input = call.view("grad_input", grad_input),
                                   .grad_weight = call.view("grad_weight", grad_weight),
                                   .grad_bias = call.view("grad_bias", grad_bias),
                                   .mean = call.view("mean", statistics[1]),
                                   .inverse_deviation = call.view("inverse_deviation", statistics[2])};
  call.run(group_norm_backward, args);
}

using Geometry =
    std::array<int64_t, 9>;  // the pairs stride, padding, output_padding and dilation, then groups

template <class Args>
void set_convolution(Args& args, LibraryCall& call, TorchTensor x, TorchTensor weight,
                     const Geometry& geometry) {
  for (int axis = 0; axis < 2; ++axis) {
    args.stride[axis] = geometry[axis];
    args.padding[axis] = geometry[2 + axis];
    args.output_padding[axis] = geometry[4 + axis];
    args.dilation[axis] = geometry[6 + axis];
  }
  args.groups = geometry[8];
  args.input = call.view("x", x);
  args.weight = call.view("weight", weight);
}

void conv_transpose2d_op(TorchTensor output, TorchTensor x, TorchTensor weight, TorchTensor bias,
                         const Geometry& geometry, int64_t activation, bool tf32) {
  LibraryCall call("conv_transpose2d", output);
  ConvTranspose2dArgs args{.precision = precision_of(tf32),
                           .activation = Activation(activation),
                           .bias = call.view("bias", bias),
                           .output = call.view("output", output)};
  set_convolution(args, call, x, weight, geometry);
  call.run(conv_transpose2d, args);
}

void conv_transpose2d_backward_op(TorchTensor grad, TorchTensor grad_input, TorchTensor grad_weight,
                                  TorchTensor grad_bias, TorchTensor x, TorchTensor weight,
                                  const Geometry& geometry, bool tf32) {
  LibraryCall call("conv_transpose2d_backward", grad);
  ConvTranspose2dBackwardArgs args{.precision = precision_of(tf32),
                                   .grad_output = call.view("grad", grad),
                                   .grad_input = call.view("grad_input", grad_input),
                                   .grad_weight = call.view("grad_weight", grad_weight),
                                   .grad_bias = call.view("grad_bias", grad_bias)};
  set_convolution(args, call, x, weight, geometry);
  call.run(conv_transpose2d_backward, args);
}

void conv_transpose2d_group_norm_op(TorchTensor output, TorchTensor x, TorchTensor weight, TorchTensor bias,
                                    TorchTensor norm_weight, TorchTensor norm_bias, const Geometry& geometry,
                                    int64_t num_groups, double eps, int64_t pre_activation,
                                    int64_t activation, bool tf32) {
  LibraryCall call("conv_transpose2d_group_norm", output);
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
  call.run(conv_transpose2d_group_norm, args);
}

void rnn_cell_op(TorchTensor new_hidden, TorchTensor x, TorchTensor hidden, TorchTensor weight_ih,
                 TorchTensor weight_hh, TorchTensor bias_ih, TorchTensor bias_hh, int64_t nonlinearity,
                 bool tf32) {
  LibraryCall call("rnn_cell", new_hidden);
  const RnnCellArgs args{.precision = precision_of(tf32),
                         .nonlinearity = Activation(nonlinearity),
                         .input = call.view("x", x),
                         .hidden = call.view("hidden", hidden),
                         .weight_ih = call.view("weight_ih", weight_ih),
                         .weight_hh = call.view("weight_hh", weight_hh),
                         .bias_ih = call.view("bias_ih", bias_ih),
                         .bias_hh = call.view("bias_hh", bias_hh),
                         .new_hidden = call.view("new_hidden", new_hidden)};
  call.run(rnn_cell, args);
}

void vanilla_rnn_op(TorchTensor output, TorchTensor new_hidden, TorchTensor x, TorchTensor hidden,
                    TorchTensor i2h_weight, TorchTensor i2h_bias, TorchTensor h2o_weight,
                    TorchTensor h2o_bias, bool tf32) {
  LibraryCall call("vanilla_rnn", output);
  const VanillaRnnArgs args{.precision = precision_of(tf32),
                            .input = call.view("x", x),
                            .hidden = call.view("hidden", hidden),
                            .i2h_weight = call.view("i2h_weight", i2h_weight),
                            .i2h_bias = call.view("i2h_bias", i2h_bias),
                            .h2o_weight = call.view("h2o_weight", h2o_weight),
                            .h2o_bias = call.view("h2o_bias", h2o_bias),
                            .output = call.view("output", output),
                            .new_hidden = call.view("new_hidden", new_hidden)};
  call.run(vanilla_rnn, args);
}

using LayerWeights = std::array<TorchTensor, 8>;  // or their gradients; those of the reverse direction last

RnnWeights view_weights(LibraryCall& call, const LayerWeights& weights, int direction) {
  const TorchTensor* own = weights.data() + 4 * direction;
  return {call.view("weight_ih", own[0]), call.view("weight_hh", own[1]), call.view("bias_ih", own[2]),
          call.view("bias_hh", own[3])};
}

struct Layer {
  TorchTensor x;
  TorchTensor hidden;
  LayerWeights weights;
  int64_t nonlinearity;
  std::vector<int64_t> batch_sizes;  // empty unless packed
  bool tf32;

  template <class Args>
  Args as(LibraryCall& call, TorchTensor output) const {
    return {.precision = precision_of(tf32),
            .nonlinearity = Activation(nonlinearity),
            .batch_sizes = batch_sizes.empty() ? nullptr : batch_sizes.data(),
            .packed_steps = std::ssize(batch_sizes),
            .input = call.view("x", x),
            .hidden = call.view("hidden", hidden),
            .forward = view_weights(call, weights, 0),
            .reverse = view_weights(call, weights, 1),
            .output = call.view("output", output)};
  }
};

void rnn_op(TorchTensor output, TorchTensor last_hidden, const Layer& layer) {
  LibraryCall call("rnn", output);
  auto args = layer.as<RnnArgs>(call, output);
  args.last_hidden = call.view("last_hidden", last_hidden);
  call.run(rnn, args);
}

void rnn_backward_op(TorchTensor grad_input, TorchTensor grad_hidden, const LayerWeights& grad_weights,
                     TorchTensor output, TorchTensor grad_output, TorchTensor grad_last_hidden,
                     const Layer& layer) {
  LibraryCall call("rnn_backward", output);
  auto args = layer.as<RnnBackwardArgs>(call, output);
  args.grad_output = call.view("grad_output", grad_output),
  args.grad_last_hidden = call.view("grad_last_hidden", grad_last_hidden);
  args.grad_input = call.view("grad_input", grad_input),
  args.grad_hidden = call.view("grad_hidden", grad_hidden);
  args.grad_forward = view_weights(call, grad_weights, 0),
  args.grad_reverse = view_weights(call, grad_weights, 1);
  call.run(rnn_backward, args);
}

}  // namespace

void define_operators(py::module_& module) {
  module.def("activate", activate_op);
  module.def("activate_backward", activate_backward_op);
  module.def("matmul", matmul_op);
  module.def("linear", linear_op);
  module.def("epilogue_backward", epilogue_backward_op);
  module.def("gated_linear", gated_linear_op);
  module.def("gating_backward", gating_backward_op);
  module.def("group_norm", group_norm_op);
  module.def("group_norm_backward", group_norm_backward_op);
  module.def("conv_transpose2d_backward", conv_transpose2d_backward_op);
  module.def("conv_transpose2d", conv_transpose2d_op);
  module.def("conv_transpose2d_group_norm", conv_transpose2d_group_norm_op);
  module.def("rnn_cell", rnn_cell_op);
  module.def("vanilla_rnn", vanilla_rnn_op);
  module.def("rnn", rnn_op);
  module.def("rnn_backward", rnn_backward_op);
  py::class_<Layer>(module, "Layer")
      .def(py::init<TorchTensor, TorchTensor, LayerWeights, int64_t, std::vector<int64_t>, bool>());
}

}  // namespace fusewright::bindings
