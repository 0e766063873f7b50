#include "torch/registry.h"

namespace fusewright::operators {
namespace {

Tensor state_like(const Tensor& hidden, const Tensor& x) { return dense(x.dtype, sizes_of(hidden)); }

struct Cell {
  static constexpr char kSchema[] =
      "(Tensor x, Tensor hidden, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, str "
      "nonlinearity) -> Tensor";
  Handle x, hidden, weight_ih, weight_hh, bias_ih, bias_hh;
  Activation nonlinearity;

  void describe(LibraryCall& call) const {
    auto& args = call.start(rnn_cell);
    args.nonlinearity = nonlinearity, args.input = call.view("x", x),
    args.hidden = call.view("hidden", hidden);
    args.weight_ih = call.view("weight_ih", weight_ih), args.weight_hh = call.view("weight_hh", weight_hh);
    args.bias_ih = call.view("bias_ih", bias_ih), args.bias_hh = call.view("bias_hh", bias_hh);
    args.precision = call.precision(args.input, Flag::kMatmulTf32);
    call.add_result(args.new_hidden, state_like(args.hidden, args.input));
  }

  stock::Arrays stock() const {
    return {stock::call(nonlinearity == Activation::kTanh ? "aten::rnn_tanh_cell" : "aten::rnn_relu_cell", "",
                        stock::of(x), stock::of(hidden), stock::of(weight_ih), stock::of(weight_hh),
                        stock::if_any(bias_ih), stock::if_any(bias_hh))};
  }
};

struct Vanilla {
  static constexpr char kSchema[] =
      "(Tensor x, Tensor hidden, Tensor i2h_weight, Tensor? i2h_bias, Tensor h2o_weight, Tensor? h2o_bias) "
      "-> (Tensor, Tensor)";
  Handle x, hidden, i2h_weight, i2h_bias, h2o_weight, h2o_bias;

  void describe(LibraryCall& call) const {
    auto& args = call.start(vanilla_rnn);
    args.input = call.view("x", x), args.hidden = call.view("hidden", hidden);
    args.i2h_weight = call.view("i2h_weight", i2h_weight), args.i2h_bias = call.view("i2h_bias", i2h_bias);
    args.h2o_weight = call.view("h2o_weight", h2o_weight), args.h2o_bias = call.view("h2o_bias", h2o_bias);
    args.precision = call.precision(args.input, Flag::kMatmulTf32);
    call.add_result(args.output, with_width(args.input, args.h2o_weight.sizes[0]));
    call.add_result(args.new_hidden, state_like(args.hidden, args.input));
  }

  stock::Arrays stock() const {
    const stock::Array input = stock::of(x);
    stock::Array state = stock::of(hidden);
    const auto step = [&](const stock::Array& rows) {
      const stock::Array joined = stock::call("aten::cat", "", stock::Arrays{rows, state}, int64_t{1});
      state = stock::activate(stock::linear(joined, i2h_weight, i2h_bias), Activation::kTanh);
      return stock::linear(state, h2o_weight, h2o_bias);
    };
    if (input.dim() != 3) return {step(input), state};
    stock::Arrays outputs;
    for (int64_t t = 0; t < input.size(0); ++t)
      outputs.push_back(step(stock::call("aten::select", "int", input, int64_t{0}, t)));
    return {stock::call("aten::stack", "", outputs, int64_t{0}), state};
  }
};

#define LAYER_ARGUMENTS                                                                                      \
  "Tensor x, Tensor? hidden, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "         \
  "Tensor? weight_ih_reverse, Tensor? weight_hh_reverse, Tensor? bias_ih_reverse, Tensor? bias_hh_reverse, " \
  "str nonlinearity, bool follows_cudnn_flags, Tensor? batch_sizes, SymInt batch"

struct Weights {
  Handle weight_ih, weight_hh, bias_ih, bias_hh;

  RnnWeights view(LibraryCall& call) const {
    return {call.view("weight_ih", weight_ih), call.view("weight_hh", weight_hh),
            call.view("bias_ih", bias_ih), call.view("bias_hh", bias_hh)};
  }
};

// The states of all steps, and the last of each direction. `x` is (T, B, I), or packed rows.
struct Layer {
  static constexpr char kSchema[] = "(" LAYER_ARGUMENTS ") -> (Tensor, Tensor)";
  Handle x, hidden;
  Weights forward, reverse;
  Activation nonlinearity;
  bool follows_cudnn_flags;
  Handle batch_sizes;
  int64_t batch;

  template <class Args>
  void set(Args& args, LibraryCall& call) const {
    args.nonlinearity = nonlinearity, args.input = call.view("x", x),
    args.hidden = call.view("hidden", hidden);
    args.forward = forward.view(call), args.reverse = reverse.view(call);
    args.precision =
        call.precision(args.input, follows_cudnn_flags ? Flag::kRecurrenceTf32 : Flag::kMatmulTf32);
    if (!batch_sizes) return;
    const auto sizes = call.integers("batch_sizes", batch_sizes);
    args.batch_sizes = sizes.data(), args.packed_steps = std::ssize(sizes);
  }

  void describe(LibraryCall& call) const {
    auto& args = call.start(rnn);
    set(args, call);
    // Only nn.RNN, which asks first, has its weights in the one buffer that makes cuDNN fast.
    call.keep_from_stock(), call.keep_from_stock_if(Flag::kCudnnDisabled);
    const int64_t directions = reverse.weight_ih ? 2 : 1, width = args.forward.weight_ih.sizes[0];
    call.add_result(args.output, with_width(args.input, directions * width));
    call.add_result(args.last_hidden, dense(args.input.dtype, {directions, batch, width}));
  }

  stock::Arrays stock() const {
    const stock::Array input = stock::of(x);
    const auto zeros = [&](const stock::Integers& sizes) {
      return stock::call("aten::new_zeros", "", input, sizes, std::nullopt, std::nullopt, std::nullopt,
                         std::nullopt);
    };
    const int64_t width = stock::of(forward.weight_ih).size(0), directions = reverse.weight_ih ? 2 : 1;
    stock::Arrays parameters;
    for (int i = 0; i < directions; ++i) {
      const Weights& own = i ? reverse : forward;
      for (const Handle tensor : {own.weight_ih, own.weight_hh, own.bias_ih, own.bias_hh})
        parameters.push_back(tensor ? stock::of(tensor) : zeros({width}));
    }
    const stock::Array first = hidden ? stock::of(hidden) : zeros({directions, batch, width});
    const char* name = nonlinearity == Activation::kTanh ? "aten::rnn_tanh" : "aten::rnn_relu";
    constexpr int64_t kLayers = 1;
    if (batch_sizes)
      return stock::call_all<2>(name, "data", input, stock::of(batch_sizes), first, parameters, true, kLayers,
                                0.0, false, directions == 2);
    return stock::call_all<2>(name, "input", input, first, parameters, true, kLayers, 0.0, false,
                              directions == 2, false);
  }
};

struct LayerBackward {
  static constexpr char kSchema[] =
      "(Tensor output, Tensor? grad_output, Tensor? grad_last_hidden, " LAYER_ARGUMENTS
      ", bool[] needs) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)";
  Handle output, grad_output, grad_last_hidden;
  Layer layer;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = call.start(rnn_backward);
    args.output = call.view("output", output), args.grad_output = call.view("grad_output", grad_output);
    args.grad_last_hidden = call.view("grad_last_hidden", grad_last_hidden);
    layer.set(args, call);
    int index = 0;
    const auto add = [&](Tensor& gradient, const Tensor& of) {
      call.add_result(gradient, dense(args.output.dtype, sizes_of(of)), needs[index++]);
    };
    add(args.grad_input, args.input), add(args.grad_hidden, args.hidden);
    for (const auto& [gradients, of] :
         {std::pair{&args.grad_forward, &args.forward}, {&args.grad_reverse, &args.reverse}}) {
      add(gradients->weight_ih, of->weight_ih), add(gradients->weight_hh, of->weight_hh);
      add(gradients->bias_ih, of->bias_ih), add(gradients->bias_hh, of->bias_hh);
    }
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define<Cell>("rnn_cell"),
    &define<Vanilla>("vanilla_rnn"),
    &define<Layer>("rnn"),
    &define<LayerBackward>("rnn_backward"),
};

}  // namespace
}  // namespace fusewright::operators
