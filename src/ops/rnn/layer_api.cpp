#include "ops/rnn/layer.h"
#include "ops/rnn/recurrence.h"
#include "runtime/entry.h"

namespace fusewright {
namespace {

// The shapes that a layer's tensors must have.
class LayerShapes {
 public:
  template <class Args>
  explicit LayerShapes(const Args& args)
      : input_(Argument::required("input", args.input)), sequence_(args.input), kind_(args.kind) {
    check_precision(args.precision);
    require(kind_ >= RnnKind::kElman && kind_ <= RnnKind::kGru, "kind must be a value of RnnKind");
    require(args.nonlinearity == Activation::kTanh ||
                (args.nonlinearity == Activation::kRelu && kind_ == RnnKind::kElman),
            "nonlinearity must be tanh or relu, and only an Elman cell takes relu");
    input_.has_rank(args.batch_sizes ? 2 : 3);
    Argument::required("weight_hh", args.forward.weight_hh).has_rank(2);
    directions_ = is_present(args.reverse.weight_hh) ? 2 : 1;
    width_ = args.forward.weight_hh.sizes[0] / shape_of(kind_).gates,
    features_ = args.input.sizes[args.input.rank - 1];
    const int64_t steps = args.batch_sizes ? args.packed_steps : args.input.sizes[0];
    require(steps > 0, "input of shape ", args.input, " has no time steps");
    batch_ = args.batch_sizes ? args.batch_sizes[0] : args.input.sizes[1];
    check_layer_size(steps, batch_, width_ * std::max(shape_of(kind_).saved, 1));
    if (args.batch_sizes) check_batch_sizes({args.batch_sizes, static_cast<std::size_t>(steps)});

    weights(args.forward, true);
    directions_ == 2 ? weights(args.reverse, true) : has_none(args.reverse);
    state("hidden", args.hidden);
    Argument::required("output", args.output);
    sequence("output", args.output);
    require(kind_ != RnnKind::kElman || !is_present(args.saved), "an Elman cell takes no `saved`");
    sequence("saved", args.saved, kRnnSavedValues);
  }

  Argument sequence(const char* name, const Tensor& tensor, int values_of_unit = 1) const {
    Tensor expected = sequence_;
    expected.sizes[expected.rank - 1] = directions_ * values_of_unit * width_;
    return Argument::optional(name, tensor).has_shape(shape(expected)).has_type_of(input_);
  }

  Argument state(const char* name, const Tensor& tensor) const {
    return Argument::optional(name, tensor).has_shape({directions_, batch_, width_}).has_type_of(input_);
  }

  Argument cell_state(const char* name, const Tensor& tensor) const {
    require(kind_ == RnnKind::kLstm || !is_present(tensor), "only an LSTM takes ", name);
    return state(name, tensor);
  }

  // Otherwise they are gradients.
  void weights(const RnnWeights& given, bool are_parameters) const {
    const auto check = [&](const char* name, const Tensor& tensor, std::initializer_list<int64_t> sizes) {
      const Argument argument = are_parameters && sizes.size() == 2 ? Argument::required(name, tensor)
                                                                    : Argument::optional(name, tensor);
      argument.has_shape(sizes).has_type_of(input_);
      if (!are_parameters) argument.is_writable();
    };
    const int64_t rows = shape_of(kind_).gates * width_;
    check("weight_ih", given.weight_ih, {rows, features_}),
        check("weight_hh", given.weight_hh, {rows, width_});
    check("bias_ih", given.bias_ih, {rows}), check("bias_hh", given.bias_hh, {rows});
  }

  void has_none(const RnnWeights& given) const {
    require(!is_present(given.weight_ih) && !is_present(given.weight_hh) && !is_present(given.bias_ih) &&
                !is_present(given.bias_hh),
            "the reverse direction has no weight_hh, so it can have nothing else");
  }

  bool is_bidirectional() const { return directions_ == 2; }

 private:
  void check_batch_sizes(std::span<const int64_t> batch_sizes) const {
    int64_t rows = 0, last = batch_;
    for (const int64_t size : batch_sizes) {
      require(size > 0 && size <= last, "batch_sizes must be positive and must not rise");
      rows += last = size;
    }
    require(rows == sequence_.sizes[0], "batch_sizes add up to ", rows, ", but input has shape ", sequence_);
  }

  Argument input_;
  const Tensor& sequence_;
  RnnKind kind_;
  int64_t directions_, batch_, width_, features_;
};

RnnArgs describe(const RnnArgs& args) {
  const LayerShapes shapes(args);
  shapes.sequence("output", args.output).is_writable();
  shapes.state("last_hidden", args.last_hidden).is_writable();
  shapes.cell_state("cell_state", args.cell_state);
  shapes.cell_state("last_cell_state", args.last_cell_state).is_writable();
  shapes.sequence("saved", args.saved, kRnnSavedValues).is_writable();
  return args;
}

RnnBackwardArgs describe_backward(const RnnBackwardArgs& args) {
  const LayerShapes shapes(args);
  shapes.sequence("grad_output", args.grad_output);
  shapes.state("grad_last_hidden", args.grad_last_hidden);
  shapes.state("grad_hidden", args.grad_hidden).is_writable();
  shapes.cell_state("grad_last_cell_state", args.grad_last_cell_state);
  shapes.cell_state("grad_cell_state", args.grad_cell_state).is_writable();
  if (args.kind != RnnKind::kElman) Argument::required("saved", args.saved);
  Argument::optional("grad_input", args.grad_input)
      .has_shape(shape(args.input))
      .has_type_of(Argument::required("input", args.input));
  require(!is_present(args.grad_input) || is_contiguous(args.grad_input), "grad_input must be contiguous");
  shapes.weights(args.grad_forward, false);
  shapes.is_bidirectional() ? shapes.weights(args.grad_reverse, false) : shapes.has_none(args.grad_reverse);
  return args;
}

constexpr Entry kRnn{"rnn", describe, offsetof(RnnArgs, input)};
constexpr Entry kRnnBackward{"rnn_backward", describe_backward, offsetof(RnnBackwardArgs, input)};

}  // namespace

void check_layer_size(int64_t steps, int64_t batch, int64_t width) {
  require(steps <= 1 << 30 && batch <= 1 << 28 && width <= 1 << 24 &&
              static_cast<double>(steps) * static_cast<double>(batch) * static_cast<double>(width) <=
                  kMaxElements,
          "the sequence is too large: the limits are 2^30 steps, 2^28 samples, 2^24 units and 2^46 states in "
          "all, or a fifth of those two with gates");
}

Status query(const RnnArgs& args, const Context& context, Plan& plan) {
  return kRnn.query(args, context, plan);
}
Status rnn(const RnnArgs& args, const Context& context) { return kRnn.run(args, context); }

Status query(const RnnBackwardArgs& args, const Context& context, Plan& plan) {
  return kRnnBackward.query(args, context, plan);
}
Status rnn_backward(const RnnBackwardArgs& args, const Context& context) {
  return kRnnBackward.run(args, context);
}

}  // namespace fusewright
