#include "torch/registry.h"

namespace fusewright::operators {
namespace {

struct Matmul {
  static constexpr char kSchema[] = "(Tensor a, Tensor b) -> Tensor";
  Handle a, b;

  void describe(LibraryCall& call) const {
    auto& args = call.start(matmul);
    args.a = call.view("a", a), args.b = call.view("b", b);
    args.precision = call.precision(args.a, Flag::kMatmulTf32);
    const int rank = std::max({args.a.rank, args.b.rank, 2});
    int64_t sizes[kMaxRank];
    for (int from_end = 1; from_end <= rank; ++from_end) {
      const auto size = [&](const Tensor& of) {
        return from_end <= of.rank ? of.sizes[of.rank - from_end] : 1;
      };
      sizes[rank - from_end] = size(from_end == 1 || (from_end > 2 && size(args.a) == 1) ? args.b : args.a);
    }
    call.add_result(args.output, dense(args.a.dtype, std::span(sizes, rank)));
  }

  stock::Arrays stock() const { return {stock::call("aten::matmul", "", stock::of(a), stock::of(b))}; }
};

// Declines the rare forms of F.linear that the kernels do not take.
void check_projection(LibraryCall& call, const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (x.rank == 0 || weight.rank != 2) call.decline("x is a scalar, or a weight is not a matrix");
  if (bias.rank >= 0 && (bias.rank != 1 || (bias.sizes[0] == 1 && weight.sizes[0] != 1)))
    call.decline("a bias is broadcast");
}

// One product, even after a copy, beats many thin ones.
void space_rows_evenly(LibraryCall& call, Tensor& field, Handle x) {
  if (!has_evenly_spaced_rows(field)) call.lay_out(field, x, dense(field.dtype, sizes_of(field)));
}

#define LINEAR_ARGUMENTS "(Tensor x, Tensor weight, Tensor? bias, str? activation, float scale)"

// For training it also returns the pre-activation.
template <bool kTraining>
struct Linear {
  static constexpr const char* kSchema =
      kTraining ? LINEAR_ARGUMENTS " -> (Tensor, Tensor)" : LINEAR_ARGUMENTS " -> Tensor";
  Handle x, weight, bias;
  ActivationFunction activation;
  double scale;

  void describe(LibraryCall& call) const {
    auto& args = call.start(linear);
    args.input = call.view("x", x), args.weight = call.view("weight", weight),
    args.bias = call.view("bias", bias);
    set_activation(args, activation), args.scale = static_cast<float>(scale);
    check_projection(call, args.input, args.weight, args.bias);
    args.precision = call.precision(args.input, Flag::kMatmulTf32);
    space_rows_evenly(call, args.input, x);
    call.add_result(args.output, with_width(args.input, args.weight.sizes[0]));
    if (kTraining) call.add_result(args.pre_activation, args.output);
  }

  stock::Arrays stock() const {
    const stock::Array product = stock::linear(stock::of(x), weight, bias),
                       output = stock::scaled(stock::activate(product, activation), scale);
    if (!kTraining) return {output};
    const bool is_same = activation == Activation::kNone && scale == 1;
    return {output, is_same ? stock::call("aten::clone", "", product, std::nullopt) : product};
  }
};

// `linear` in the form in which stock saves it.
struct Addmm {
  static constexpr char kSchema[] = "(Tensor a, Tensor b, Tensor bias) -> Tensor";
  Handle a, b, bias;

  void describe(LibraryCall& call) const {
    auto& args = call.start(linear);
    args.input = call.view("x", a), args.weight = call.view("weight", b), args.bias = call.view("bias", bias);
    std::swap(args.weight.sizes[0], args.weight.sizes[1]),
        std::swap(args.weight.strides[0], args.weight.strides[1]);
    args.precision = call.precision(args.input, Flag::kMatmulTf32);
    call.add_result(args.output, with_width(args.input, args.weight.sizes[0]));
  }
};

#define GATED_ARGUMENTS \
  "(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, str? activation)"

// For training it also returns the two products.
template <bool kTraining>
struct GatedLinear {
  static constexpr const char* kSchema =
      kTraining ? GATED_ARGUMENTS " -> (Tensor, Tensor, Tensor)" : GATED_ARGUMENTS " -> Tensor";
  Handle x, gate_weight, up_weight, gate_bias, up_bias;
  ActivationFunction activation;

  void describe(LibraryCall& call) const {
    auto& args = call.start(gated_linear);
    set_activation(args, activation), args.input = call.view("x", x);
    args.gate_weight = call.view("gate_weight", gate_weight),
    args.up_weight = call.view("up_weight", up_weight);
    args.gate_bias = call.view("gate_bias", gate_bias), args.up_bias = call.view("up_bias", up_bias);
    check_projection(call, args.input, args.gate_weight, args.gate_bias);
    check_projection(call, args.input, args.up_weight, args.up_bias);
    args.precision = call.precision(args.input, Flag::kMatmulTf32);
    space_rows_evenly(call, args.input, x);
    call.add_result(args.output, with_width(args.input, args.gate_weight.sizes[0]));
    if (kTraining) call.add_result(args.gate, args.output), call.add_result(args.up, args.output);
  }

  stock::Arrays stock() const {
    const stock::Array gate = stock::linear(stock::of(x), gate_weight, gate_bias),
                       up = stock::linear(stock::of(x), up_weight, up_bias);
    const stock::Array output = stock::call("aten::mul", "Tensor", stock::activate(gate, activation), up);
    return kTraining ? stock::Arrays{output, gate, up} : stock::Arrays{output};
  }
};

Tensor column_sums_of(const Tensor& matrix) { return dense(matrix.dtype, {matrix.sizes[1]}); }

// The gradients of the pre-activation and the bias. `kept` is the former or, with `is_output`, its
// activation.
struct EpilogueBackward {
  static constexpr char kSchema[] =
      "(Tensor grad, Tensor? kept, str? activation, float scale, bool is_output, bool sums_columns) -> "
      "(Tensor, Tensor)";
  Handle grad, kept;
  ActivationFunction activation;
  double scale;
  bool is_output, sums_columns;

  void describe(LibraryCall& call) const {
    auto& args = call.start(epilogue_backward);
    set_activation(args, activation), args.scale = static_cast<float>(scale),
                                      args.grad_output = call.view("grad", grad);
    (is_output ? args.activated : args.pre_activation) = call.view("kept", kept);
    call.add_result(args.grad_pre_activation, dense(args.grad_output.dtype, sizes_of(args.grad_output)));
    call.add_result(args.grad_bias, column_sums_of(args.grad_output), sums_columns);
  }
};

struct BiasBackward {
  static constexpr char kSchema[] = "(Tensor grad) -> Tensor";
  Handle grad;

  void describe(LibraryCall& call) const {
    auto& args = call.start(epilogue_backward);
    args.grad_output = call.view("grad", grad);
    call.add_result(args.grad_bias, column_sums_of(args.grad_output));
  }
};

// The gradients of `gate` and `up` in `activation(gate) * up`, then their column sums.
struct GatingBackward {
  static constexpr char kSchema[] =
      "(Tensor grad, Tensor gate, Tensor up, str? activation, bool sums_columns) -> (Tensor, Tensor, Tensor, "
      "Tensor)";
  Handle grad, gate, up;
  ActivationFunction activation;
  bool sums_columns;

  void describe(LibraryCall& call) const {
    auto& args = call.start(epilogue_backward);
    set_activation(args, activation), args.grad_output = call.view("grad", grad);
    args.pre_activation = call.view("gate", gate), args.up = call.view("up", up);
    for (Tensor* matrix : {&args.grad_pre_activation, &args.grad_up})
      call.add_result(*matrix, dense(args.grad_output.dtype, sizes_of(args.grad_output)));
    for (Tensor* sums : {&args.grad_bias, &args.grad_up_bias})
      call.add_result(*sums, column_sums_of(args.grad_output), sums_columns);
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define<Matmul>("matmul"),
    &define<Linear<false>>("linear"),
    &define<Linear<true>>("linear_training"),
    &define_private<Addmm>("addmm"),
    &define<GatedLinear<false>>("gated_linear"),
    &define<GatedLinear<true>>("gated_linear_training"),
    &define<EpilogueBackward>("epilogue_backward"),
    &define<BiasBackward>("bias_backward"),
    &define<GatingBackward>("gating_backward"),
};

}  // namespace
}  // namespace fusewright::operators
