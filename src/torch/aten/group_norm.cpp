// aten's GroupNorm. Its statistics are stock's, so that either may run the other's backward.
#include "torch/registry.h"

namespace fusewright::operators {
namespace {

struct Sizes {
  int64_t samples, channels, pixels, groups;

  // What stock does with other layouts and mixed types depends on its version.
  Tensor view_input(LibraryCall& call, const char* name, Handle x) const {
    const Tensor input = call.view(name, x);
    int64_t found = 1;
    for (int axis = 2; axis < input.rank; ++axis) found *= input.sizes[axis];
    if (input.rank < 2 || input.sizes[0] != samples || input.sizes[1] != channels || found != pixels ||
        groups < 1 || is_empty(input) || !is_laid_out_as(input, dense(input.dtype, sizes_of(input))))
      call.decline("the input is empty, or is not a contiguous (N, C, ...)");
    return input;
  }
};

Tensor view_beside(const Tensor& input, LibraryCall& call, const char* name, Handle tensor) {
  const Tensor view = call.view(name, tensor);
  if (tensor && view.dtype != input.dtype) call.decline("the tensors' types differ");
  return view;
}

#define SIZES "SymInt N, SymInt C, SymInt HxW, SymInt group"

struct Forward {
  static constexpr char kSchema[] = "(Tensor x, Tensor? weight, Tensor? bias, " SIZES ", float eps)";
  Handle x, weight, bias;
  Sizes sizes;
  double eps;

  void describe(LibraryCall& call) const {
    auto& args = call.start(group_norm);
    const Tensor input = args.input = sizes.view_input(call, "x", x);
    args.weight = view_beside(input, call, "weight", weight),
    args.bias = view_beside(input, call, "bias", bias);
    args.num_groups = sizes.groups, args.eps = static_cast<float>(eps);
    call.add_result(args.output, dense(input.dtype, sizes_of(input)));
    for (Tensor* statistic : {&args.mean, &args.inverse_deviation})
      call.add_result(*statistic, dense(input.dtype, {sizes.samples, sizes.groups}));
  }
};

struct Backward {
  static constexpr char kSchema[] =
      "(Tensor grad, Tensor x, Tensor mean, Tensor inverse_deviation, Tensor? weight, " SIZES
      ", bool[] needs)";
  Handle grad, x, mean, inverse_deviation, weight;
  Sizes sizes;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = call.start(group_norm_backward);
    const Tensor input = args.input = sizes.view_input(call, "x", x);
    args.grad_output = sizes.view_input(call, "grad", grad), args.num_groups = sizes.groups;
    args.weight = view_beside(input, call, "weight", weight),
    args.mean = view_beside(input, call, "mean", mean);
    args.inverse_deviation = view_beside(input, call, "inverse_deviation", inverse_deviation);
    if (args.grad_output.dtype != input.dtype) call.decline("the tensors' types differ");
    if (!weight && (needs[1] || needs[2]))
      call.decline("a parameter's gradient is asked for without the weight");
    call.add_optional_result(args.grad_input, dense(input.dtype, sizes_of(input)), needs[0]);
    call.add_optional_result(args.grad_weight, dense(input.dtype, {sizes.channels}), needs[1]);
    call.add_optional_result(args.grad_bias, dense(input.dtype, {sizes.channels}), needs[2]);
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define_private<Forward>("aten::native_group_norm"),
    &define_private<Backward>("aten::native_group_norm_backward"),
};

}  // namespace
}  // namespace fusewright::operators
