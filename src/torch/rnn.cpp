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

[[maybe_unused]] const Operator* const kOperators[] = {
    &define<Cell>("rnn_cell"),
    &define<Vanilla>("vanilla_rnn"),
};

}  // namespace
}  // namespace fusewright::operators
