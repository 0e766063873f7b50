#include "torch/conv_transpose.h"

#include "torch/group_norm.h"

#define GEOMETRY \
  "SymInt[] stride, SymInt[] padding, SymInt[] output_padding, SymInt groups, SymInt[] dilation"

namespace fusewright::operators {
namespace {

struct Conv {
  static constexpr char kSchema[] =
      "(Tensor x, Tensor weight, Tensor? bias, " GEOMETRY ", str? activation) -> Tensor";
  Handle x, weight, bias;
  Geometry geometry;
  Activation activation;

  void describe(LibraryCall& call) const {
    auto& args = call.start(conv_transpose2d);
    const bool is_channels_last = geometry.set(args, call, x, weight);
    args.activation = activation, args.bias = call.view("bias", bias);
    call.add_result(args.output, Geometry::output_of(args, args.input.dtype, is_channels_last));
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
    const bool is_channels_last = geometry.set(args, call, x, weight);
    args.bias = call.view("bias", bias);
    args.norm_weight = call.view("norm_weight", norm_weight),
    args.norm_bias = call.view("norm_bias", norm_bias);
    call.add_result(args.output,
                    Geometry::output_of(args, options.output_type(args.input), is_channels_last));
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
