#include "torch/group_norm.h"

#define GEOMETRY \
  "SymInt[] stride, SymInt[] padding, SymInt[] output_padding, SymInt groups, SymInt[] dilation"

namespace fusewright::operators {
namespace {

struct Geometry {
  Pair stride, padding, output_padding;
  int64_t groups;
  Pair dilation;

  // Returns whether stock would use cuDNN. Otherwise it uses products, which follow their own flag and give
  // a contiguous result.
  template <class Args>
  bool set(Args& args, LibraryCall& call, Handle x, Handle weight) const {
    const auto copy = [](Pair pair, int64_t (&field)[2]) { field[0] = pair.y, field[1] = pair.x; };
    copy(stride, args.stride), copy(padding, args.padding), copy(output_padding, args.output_padding),
        copy(dilation, args.dilation);
    args.groups = groups, args.input = call.view("x", x), args.weight = call.view("weight", weight);
    const bool uses_cudnn =
        output_padding.y < stride.y && output_padding.x < stride.x && !call.is_set(Flag::kCudnnDisabled);
    args.precision = call.precision(args.input, uses_cudnn ? Flag::kConvolutionTf32 : Flag::kMatmulTf32);
    if (!uses_cudnn) call.keep_from_stock();
    return uses_cudnn;
  }

  // Sizes may wrap round or be cut off at zero. The library then names the argument that is at fault.
  template <class Args>
  static Tensor output_of(const Args& args, DType dtype, bool uses_cudnn) {
    const auto size = [](uint64_t value) { return std::max<int64_t>(value, 0); };
    const auto extent = [&](int axis) {
      const uint64_t steps = args.input.sizes[2 + axis] - 1, taps = args.weight.sizes[2 + axis] - 1;
      return size(steps * args.stride[axis] + taps * args.dilation[axis] + args.output_padding[axis] + 1 -
                  uint64_t{2} * args.padding[axis]);
    };
    return dense(
        dtype,
        {args.input.sizes[0], size(uint64_t{1} * args.weight.sizes[1] * args.groups), extent(0), extent(1)},
        uses_cudnn && (looks_channels_last(args.input) || looks_channels_last(args.weight)));
  }

  stock::Array stock(Handle x, Handle weight, Handle bias) const {
    return stock::call("aten::convolution", "", stock::of(x), stock::of(weight), stock::if_any(bias),
                       stock::of(stride), stock::of(padding), stock::of(dilation), true,
                       stock::of(output_padding), groups);
  }
};

struct Conv {
  static constexpr char kSchema[] =
      "(Tensor x, Tensor weight, Tensor? bias, " GEOMETRY ", str? activation) -> Tensor";
  Handle x, weight, bias;
  Geometry geometry;
  Activation activation;

  void describe(LibraryCall& call) const {
    auto& args = call.start(conv_transpose2d);
    const bool uses_cudnn = geometry.set(args, call, x, weight);
    args.activation = activation, args.bias = call.view("bias", bias);
    call.add_result(args.output, Geometry::output_of(args, args.input.dtype, uses_cudnn));
  }

  stock::Arrays stock() const { return {stock::activate(geometry.stock(x, weight, bias), activation)}; }
};

struct ConvGroupNorm {
  static constexpr char kSchema[] =
      "(Tensor x, Tensor weight, Tensor? bias, Tensor? norm_weight, Tensor? norm_bias, " GEOMETRY
      ", " NORM_OPTIONS ") -> Tensor";
  Handle x, weight, bias, norm_weight, norm_bias;
  Geometry geometry;
  NormOptions options;

  void describe(LibraryCall& call) const {
    auto& args = call.start(conv_transpose2d_group_norm);
    const bool uses_cudnn = geometry.set(args, call, x, weight);
    args.bias = call.view("bias", bias);
    args.norm_weight = call.view("norm_weight", norm_weight),
    args.norm_bias = call.view("norm_bias", norm_bias);
    call.add_result(args.output, Geometry::output_of(args, options.output_type(args.input), uses_cudnn));
    options.set(args), options.check_enough_values(args.output);
  }

  // The norm is still ours, if it can be.
  stock::Arrays stock() const {
    const auto name = [](Activation activation) -> std::optional<std::string> {
      if (activation == Activation::kNone) return std::nullopt;
      return std::string(kActivationNames[static_cast<int>(activation) - 1]);
    };
    return {stock::call("fusewright::group_norm", "", geometry.stock(x, weight, bias),
                        stock::if_any(norm_weight), stock::if_any(norm_bias), options.num_groups, options.eps,
                        name(options.pre_activation), name(options.activation), options.float32_output)};
  }
};

struct Backward {
  static constexpr char kSchema[] =
      "(Tensor grad, Tensor x, Tensor weight, " GEOMETRY ", bool[] needs) -> (Tensor, Tensor, Tensor)";
  Handle grad, x, weight;
  Geometry geometry;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = call.start(conv_transpose2d_backward);
    args.grad_output = call.view("grad", grad);
    geometry.set(args, call, x, weight);
    call.keep_from_stock_if(Flag::kDeterministic);  // cuDNN's repeatable gradients are its slow ones
    call.add_result(args.grad_input, like(args.input), needs[0]);
    call.add_result(args.grad_weight, like(args.weight), needs[1]);
    call.add_result(args.grad_bias, dense(args.input.dtype, {args.grad_output.sizes[1]}), needs[2]);
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define<Conv>("conv_transpose2d"),
    &define<ConvGroupNorm>("conv_transpose2d_group_norm"),
    &define<Backward>("conv_transpose2d_backward"),
};

}  // namespace
}  // namespace fusewright::operators
