// aten's convolution, of which the transposed 2-D kind is ours.
#include "torch/conv_transpose.h"

namespace fusewright::operators {
namespace {

#define OPTIONS                                                                                             \
  "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt " \
  "groups"

struct Options {
  Pair stride, padding, dilation;
  bool transposed;
  Pair output_padding;
  int64_t groups;

  // Returns whether stock's results are channels-last, or nothing if the call is declined.
  template <class Args>
  std::optional<bool> set(Args& args, LibraryCall& call, Handle x, Handle weight) const {
    const auto is_full = [](const Tensor& tensor) { return tensor.rank == 4 && !is_empty(tensor); };
    if (transposed && is_full(layout_of(x)) && is_full(layout_of(weight)))
      return Geometry{stride, padding, output_padding, groups, dilation}.set(args, call, x, weight);
    call.decline("it is empty, or is not a transposed 2-D convolution");
    return std::nullopt;
  }
};

struct Forward {
  static constexpr char kSchema[] = "(Tensor x, Tensor weight, Tensor? bias, " OPTIONS ")";
  Handle x, weight, bias;
  Options options;

  void describe(LibraryCall& call) const {
    auto& args = call.start(conv_transpose2d);
    const auto is_channels_last = options.set(args, call, x, weight);
    if (!is_channels_last.has_value()) return;
    args.bias = call.view("bias", bias);
    call.add_result(args.output, Geometry::output_of(args, args.input.dtype, *is_channels_last));
    if (is_empty(args.output)) call.decline("the result is empty");
  }
};

struct Backward {
  static constexpr char kSchema[] =
      "(Tensor grad, Tensor x, Tensor weight, SymInt[]? bias_sizes, " OPTIONS ", bool[] needs)";
  Handle grad, x, weight;
  Value unread;
  Options options;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = call.start(conv_transpose2d_backward);
    const auto is_channels_last = options.set(args, call, x, weight);
    if (!is_channels_last.has_value()) return;
    args.grad_output = call.view("grad", grad);
    call.keep_from_stock_if(Flag::kDeterministic);  // cuDNN's repeatable gradients are its slow ones
    const auto in_format = [&](const Tensor& of) { return dense(of.dtype, sizes_of(of), *is_channels_last); };
    call.add_optional_result(args.grad_input, in_format(args.input), needs[0]);
    call.add_optional_result(args.grad_weight, in_format(args.weight), needs[1]);
    call.add_optional_result(args.grad_bias, dense(args.input.dtype, {args.grad_output.sizes[1]}), needs[2]);
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define_private<Forward>("aten::convolution"),
    &define_private<Backward>("aten::convolution_backward"),
};

}  // namespace
}  // namespace fusewright::operators
