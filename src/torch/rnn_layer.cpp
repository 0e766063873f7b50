// A recurrent layer gives the states of all steps, and the last of each direction. `x` is (T, B, I), or
// packed rows.
#include "torch/registry.h"

namespace fusewright::operators {
namespace {

#define WEIGHTS                                                                                       \
  "Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, Tensor? weight_ih_reverse, " \
  "Tensor? weight_hh_reverse, Tensor? bias_ih_reverse, Tensor? bias_hh_reverse"
#define OPTIONS "bool follows_cudnn_flags, Tensor? batch_sizes, SymInt batch"
#define ELMAN_ARGUMENTS "Tensor x, Tensor? hidden, " WEIGHTS ", str nonlinearity, " OPTIONS
#define GATED_ARGUMENTS "Tensor x, Tensor? hidden, Tensor? cell_state, " WEIGHTS ", bool is_lstm, " OPTIONS
#define TEN_TENSORS "Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor"

struct Weights {
  Handle weight_ih, weight_hh, bias_ih, bias_hh;

  RnnWeights view(LibraryCall& call) const {
    return {call.view("weight_ih", weight_ih), call.view("weight_hh", weight_hh),
            call.view("bias_ih", bias_ih), call.view("bias_hh", bias_hh)};
  }
};

template <class Args, class Layer>
void set_layer(Args& args, const Layer& layer, LibraryCall& call) {
  args.input = call.view("x", layer.x), args.hidden = call.view("hidden", layer.hidden);
  args.forward = layer.forward.view(call), args.reverse = layer.reverse.view(call);
  args.precision =
      call.precision(args.input, layer.follows_cudnn_flags ? Flag::kRecurrenceTf32 : Flag::kMatmulTf32);
  if (!layer.batch_sizes) return;
  const auto sizes = call.integers("batch_sizes", layer.batch_sizes);
  args.batch_sizes = sizes.data(), args.packed_steps = std::ssize(sizes);
}

template <class Layer>
RnnArgs& start_layer(const Layer& layer, LibraryCall& call) {
  auto& args = call.start(rnn);
  layer.set(args, call);
  // Only a module, which asks first, has its weights in the one buffer that makes cuDNN fast.
  call.keep_from_stock(), call.keep_from_stock_if(Flag::kCudnnDisabled);
  const int64_t directions = layer.reverse.weight_ih ? 2 : 1, width = args.forward.weight_hh.sizes[1];
  call.add_result(args.output, with_width(args.input, directions * width));
  call.add_result(args.last_hidden, dense(args.input.dtype, {directions, layer.batch, width}));
  return args;
}

// Of aten's operator, which takes a list of the first states if there are two.
template <int kStates, class Layer>
stock::Arrays on_stock(const char* name, const Layer& layer, Handle cell_state = nullptr) {
  const stock::Array input = stock::of(layer.x), weight = stock::of(layer.forward.weight_hh);
  const auto or_zeros = [&](Handle tensor, const stock::Integers& sizes) {
    return tensor ? stock::of(tensor)
                  : stock::call("aten::new_zeros", "", input, sizes, std::nullopt, std::nullopt, std::nullopt,
                                std::nullopt);
  };
  const int64_t directions = layer.reverse.weight_ih ? 2 : 1;
  stock::Arrays parameters;
  for (int i = 0; i < directions; ++i) {
    const Weights& own = i ? layer.reverse : layer.forward;
    for (const Handle tensor : {own.weight_ih, own.weight_hh, own.bias_ih, own.bias_hh})
      parameters.push_back(or_zeros(tensor, {weight.size(0)}));
  }
  const auto call = [&](const auto& first) {
    constexpr int64_t kLayers = 1;
    if (layer.batch_sizes)
      return stock::call_all<1 + kStates>(name, "data", input, stock::of(layer.batch_sizes), first,
                                          parameters, true, kLayers, 0.0, false, directions == 2);
    return stock::call_all<1 + kStates>(name, "input", input, first, parameters, true, kLayers, 0.0, false,
                                        directions == 2, false);
  };
  const stock::Integers sizes = {directions, layer.batch, weight.size(1)};
  const stock::Array hidden = or_zeros(layer.hidden, sizes);
  return kStates == 2 ? call(stock::Arrays{hidden, or_zeros(cell_state, sizes)}) : call(hidden);
}

// Names the results of backward: the gradients of `x`, of the first states and of the weights.
void add_gradients(RnnBackwardArgs& args, const Tensor* cell_state, Needs needs, LibraryCall& call) {
  int index = 0;
  const auto add = [&](Tensor& gradient, const Tensor& of) {
    call.add_result(gradient, dense(args.output.dtype, sizes_of(of)), needs[index++]);
  };
  add(args.grad_input, args.input), add(args.grad_hidden, args.hidden);
  if (cell_state) add(args.grad_cell_state, *cell_state);
  for (const auto& [gradients, of] :
       {std::pair{&args.grad_forward, &args.forward}, {&args.grad_reverse, &args.reverse}}) {
    add(gradients->weight_ih, of->weight_ih), add(gradients->weight_hh, of->weight_hh);
    add(gradients->bias_ih, of->bias_ih), add(gradients->bias_hh, of->bias_hh);
  }
}

struct Elman {
  static constexpr char kSchema[] = "(" ELMAN_ARGUMENTS ") -> (Tensor, Tensor)";
  Handle x, hidden;
  Weights forward, reverse;
  Activation nonlinearity;
  bool follows_cudnn_flags;
  Handle batch_sizes;
  int64_t batch;

  void set(auto& args, LibraryCall& call) const {
    set_layer(args, *this, call), args.nonlinearity = nonlinearity;
  }

  void describe(LibraryCall& call) const { start_layer(*this, call); }

  stock::Arrays stock() const {
    return on_stock<1>(nonlinearity == Activation::kTanh ? "aten::rnn_tanh" : "aten::rnn_relu", *this);
  }
};

struct ElmanBackward {
  static constexpr char kSchema[] =
      "(Tensor output, Tensor? grad_output, Tensor? grad_last_hidden, " ELMAN_ARGUMENTS
      ", bool[] needs) -> (" TEN_TENSORS ")";
  Handle output, grad_output, grad_last_hidden;
  Elman layer;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = call.start(rnn_backward);
    args.output = call.view("output", output), args.grad_output = call.view("grad_output", grad_output);
    args.grad_last_hidden = call.view("grad_last_hidden", grad_last_hidden);
    layer.set(args, call);
    add_gradients(args, nullptr, needs, call);
  }
};

// An LSTM or a GRU. The third result is the last cell state, which is empty for a GRU.
struct Gated {
  static constexpr char kSchema[] = "(" GATED_ARGUMENTS ") -> (Tensor, Tensor, Tensor)";
  Handle x, hidden, cell_state;
  Weights forward, reverse;
  bool is_lstm;
  bool follows_cudnn_flags;
  Handle batch_sizes;
  int64_t batch;

  void set(auto& args, LibraryCall& call) const {
    set_layer(args, *this, call), args.kind = is_lstm ? RnnKind::kLstm : RnnKind::kGru;
  }

  RnnArgs& describe(LibraryCall& call) const {
    RnnArgs& args = start_layer(*this, call);
    args.cell_state = call.view("cell_state", cell_state);
    call.add_result(args.last_cell_state, dense(args.input.dtype, sizes_of(args.last_hidden)), is_lstm);
    return args;
  }

  stock::Arrays stock() const {
    if (is_lstm) return on_stock<2>("aten::lstm", *this, cell_state);
    stock::Arrays results = on_stock<1>("aten::gru", *this);
    results.push_back(stock::call("aten::new_empty", "", stock::of(x), stock::Integers{0}, std::nullopt,
                                  std::nullopt, std::nullopt, std::nullopt));
    return results;
  }
};

// Also what backward needs.
struct GatedTraining {
  static constexpr char kSchema[] = "(" GATED_ARGUMENTS ") -> (Tensor, Tensor, Tensor, Tensor)";
  Gated layer;

  void describe(LibraryCall& call) const {
    RnnArgs& args = layer.describe(call);
    call.add_result(args.saved, with_width(args.input, kRnnSavedValues * args.last_hidden.sizes[0] *
                                                           args.last_hidden.sizes[2]));
  }
};

struct GatedBackward {
  static constexpr char kSchema[] =
      "(Tensor output, Tensor saved, Tensor? grad_output, Tensor? grad_last_hidden, Tensor? "
      "grad_last_cell_state, " GATED_ARGUMENTS ", bool[] needs) -> (Tensor, " TEN_TENSORS ")";
  Handle output, saved, grad_output, grad_last_hidden, grad_last_cell_state;
  Gated layer;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = call.start(rnn_backward);
    args.output = call.view("output", output), args.saved = call.view("saved", saved);
    args.grad_output = call.view("grad_output", grad_output);
    args.grad_last_hidden = call.view("grad_last_hidden", grad_last_hidden);
    args.grad_last_cell_state = call.view("grad_last_cell_state", grad_last_cell_state);
    layer.set(args, call);
    const Tensor cell_state = call.view("cell_state", layer.cell_state);
    add_gradients(args, &cell_state, needs, call);
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define<Elman>("rnn"),
    &define<ElmanBackward>("rnn_backward"),
    &define<Gated>("gated_rnn"),
    &define<GatedTraining>("gated_rnn_training"),
    &define<GatedBackward>("gated_rnn_backward"),
};

}  // namespace
}  // namespace fusewright::operators
