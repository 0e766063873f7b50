// aten's convolution.
#include "torch/conv.h"

namespace fusewright::operators {
namespace {

#define OPTIONS                                                                                             \
  "SymInt[] stride, SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, SymInt " \
  "groups"

struct Options {
  PerAxis stride, padding, dilation;
  bool transposed;
  PerAxis output_padding;
  int64_t groups;

  // Returns whether stock's results are channels-last, or nothing if the call is declined.
  template <class Args>
  std::optional<bool> set(Args& args, LibraryCall& call, Handle x, Handle weight) const {
    const int axes = layout_of(x).rank - 2;
    // The layout that stock gives after a strided signal depends on its release.
    const auto suits = [&](const Tensor& tensor) {
      return !is_empty(tensor) &&
             (axes == 2 || axes == 3 || (axes == 1 && is_laid_out_as(tensor, dense({}, sizes_of(tensor)))));
    };
    if (!suits(layout_of(x)) || !suits(layout_of(weight))) {
      call.decline("it is empty, or has one axis and is not contiguous");
      return std::nullopt;
    }
    const auto on_each_axis = [&](const PerAxis& list) {
      return list.count == 1 ? PerAxis::of(axes, [&](std::size_t) { return list.values[0]; }) : list;
    };
    return Geometry{on_each_axis(stride), on_each_axis(padding), on_each_axis(output_padding), groups,
                    on_each_axis(dilation)}
        .set(args, call, {axes, transposed}, x, weight);
  }
};

struct Forward {
  static constexpr char kSchema[] = "(Tensor x, Tensor weight, Tensor? bias, " OPTIONS ")";
  Handle x, weight, bias;
  Options options;

  void describe(LibraryCall& call) const {
    auto& args = call.start(conv);
    const auto is_channels_last = options.set(args, call, x, weight);
    if (!is_channels_last.has_value()) return;
    args.bias = call.view("bias", bias);
    call.add_result(args.output,
                    output_of(args.geometry, args.input, args.weight, args.input.dtype, *is_channels_last));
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
    auto& args = call.start(conv_backward);
    const auto is_channels_last = options.set(args, call, x, weight);
    if (!is_channels_last.has_value()) return;
    args.grad_output = call.view("grad", grad);
    keep_repeatable_gradients(call, args.geometry);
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
