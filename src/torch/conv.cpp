#include "torch/conv.h"

#include <functional>
#include <utility>

#include "torch/group_norm.h"

namespace fusewright::operators {

ConvGeometry Geometry::of_library(ConvKind kind, const Tensor& x) const {
  const auto demand = [](bool holds, const char* name, int count, const char* what, std::size_t found) {
    if (!holds)
      throw std::runtime_error(name + (" must have " + std::to_string(count)) + what + ", but has " +
                               std::to_string(found));
  };
  demand(x.rank == kind.axes + 2, "x", kind.axes + 2, " dimensions", x.rank);
  ConvGeometry geometry{kind.is_transposed, groups};
  const auto copy = [&](const char* name, const PerAxis& list, int64_t* field) {
    demand(std::cmp_equal(list.count, kind.axes), name, kind.axes, " values", list.count);
    std::copy_n(list.values, kind.axes, field);
  };
  copy("stride", stride, geometry.stride), copy("padding", padding, geometry.padding);
  copy("output_padding", output_padding, geometry.output_padding),
      copy("dilation", dilation, geometry.dilation);
  return geometry;
}

bool Geometry::uses_cudnn(const LibraryCall& call, ConvKind kind) const {
  return std::equal(output_padding.values, output_padding.values + kind.axes, stride.values, std::less()) &&
         !call.is_set(Flag::kCudnnDisabled);
}

bool Geometry::is_plain_depthwise(ConvKind kind, const Tensor& x, const Tensor& weight,
                                  bool is_on_cudnn) const {
  return !kind.is_transposed && groups > 1 && x.sizes[1] == groups &&
         !(is_on_cudnn && kind.axes == 2 && (looks_channels_last(x) || looks_channels_last(weight)));
}

bool Geometry::is_small(ConvKind kind, const Tensor& x, const Tensor& weight) const {
  double products = x.sizes[0];
  for (const int64_t size : sizes_of(weight)) products *= size;
  for (int axis = 0; axis < kind.axes; ++axis)
    products *= x.sizes[2 + axis] / (kind.is_transposed ? 1.0 : stride.values[axis]);
  return products <= 0x1p24;
}

stock::Array Geometry::stock(ConvKind kind, Handle x, Handle weight, Handle bias) const {
  return stock::call("aten::convolution", "", stock::of(x), stock::of(weight), stock::if_any(bias),
                     stock::of(stride), stock::of(padding), stock::of(dilation), kind.is_transposed,
                     stock::of(output_padding), groups);
}

Tensor output_of(const ConvGeometry& geometry, const Tensor& x, const Tensor& weight, DType dtype,
                 bool is_channels_last) {
  const auto size = [](uint64_t value) { return std::max<int64_t>(value, 0); };
  int64_t sizes[kMaxRank] = {x.sizes[0], geometry.transposed
                                             ? size(uint64_t{1} * weight.sizes[1] * geometry.groups)
                                             : weight.sizes[0]};
  for (int axis = 0; axis + 2 < x.rank; ++axis) {
    const int64_t stride = geometry.stride[axis];
    const uint64_t input = x.sizes[2 + axis], padding = uint64_t{2} * geometry.padding[axis],
                   span = (weight.sizes[2 + axis] - uint64_t{1}) * geometry.dilation[axis] + 1;
    sizes[2 + axis] = geometry.transposed
                          ? size((input - 1) * stride + span + geometry.output_padding[axis] - padding)
                          : size(input + padding - span + stride) / std::max<int64_t>(stride, 1);
  }
  return dense(dtype, std::span(sizes, x.rank), is_channels_last);
}

namespace {

#define GEOMETRY \
  "SymInt[] stride, SymInt[] padding, SymInt[] output_padding, SymInt groups, SymInt[] dilation"

template <ConvKind kKind>
struct Conv {
  static constexpr char kSchema[] =
      "(Tensor x, Tensor weight, Tensor? bias, " GEOMETRY ", str? activation) -> Tensor";
  Handle x, weight, bias;
  Geometry geometry;
  ActivationFunction activation;

  ConvArgs& describe(LibraryCall& call) const {
    auto& args = call.start(conv);
    const bool is_channels_last = geometry.set(args, call, kKind, x, weight);
    set_activation(args, activation), args.bias = call.view("bias", bias);
    call.add_result(args.output,
                    output_of(args.geometry, args.input, args.weight, args.input.dtype, is_channels_last));
    return args;
  }

  stock::Arrays stock() const {
    return {stock::activate(geometry.stock(kKind, x, weight, bias), activation)};
  }
};

template <ConvKind kKind>
struct ConvShortcut {
  static constexpr char kSchema[] =
      "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? mean, Tensor? variance, Tensor? "
      "norm_weight, "
      "Tensor? norm_bias, " GEOMETRY ", float eps, str? activation) -> Tensor";
  Handle x, weight, bias, residual, mean, variance, norm_weight, norm_bias;
  Geometry geometry;
  double eps;
  ActivationFunction activation;

  void describe(LibraryCall& call) const {
    ConvArgs& args = Conv<kKind>{x, weight, bias, geometry, activation}.describe(call);
    args.norm_mean = call.view("mean", mean), args.norm_variance = call.view("variance", variance);
    args.norm_weight = call.view("norm_weight", norm_weight),
    args.norm_bias = call.view("norm_bias", norm_bias);
    args.residual = call.view("residual", residual), args.eps = static_cast<float>(eps);
    if (std::ranges::equal(sizes_of(args.residual), sizes_of(args.output)) &&
        args.residual.dtype == args.output.dtype)
      call.lay_out(args.residual, residual, args.output);
  }
};

template <ConvKind kKind>
struct ConvGroupNorm {
  static constexpr char kSchema[] =
      "(Tensor x, Tensor weight, Tensor? bias, Tensor? norm_weight, Tensor? norm_bias, " GEOMETRY
      ", " NORM_OPTIONS ") -> Tensor";
  Handle x, weight, bias, norm_weight, norm_bias;
  Geometry geometry;
  NormOptions options;

  void describe(LibraryCall& call) const {
    auto& args = call.start(conv_group_norm);
    const bool is_channels_last = geometry.set(args, call, kKind, x, weight);
    args.bias = call.view("bias", bias);
    args.norm_weight = call.view("norm_weight", norm_weight),
    args.norm_bias = call.view("norm_bias", norm_bias);
    call.add_result(args.output, output_of(args.geometry, args.input, args.weight,
                                           options.output_type(args.input), is_channels_last));
    options.set(args), options.check_enough_values(args.output);
  }

  // The norm is still ours, if it can be.
  stock::Arrays stock() const {
    const stock::Array convolved = geometry.stock(kKind, x, weight, bias);
    const stock::Optional output = stock::on_kernels("group_norm", Routing::kFastest,
                                                     {{.tensor = convolved.get()},
                                                      {.tensor = norm_weight},
                                                      {.tensor = norm_bias},
                                                      {.integer = options.num_groups},
                                                      {.real = options.eps},
                                                      {.activation = options.pre_activation},
                                                      {.activation = options.activation},
                                                      {.flag = options.float32_output}});
    return {output ? *output : options.stock(convolved, norm_weight, norm_bias)};
  }
};

template <ConvKind kKind>
struct Backward {
  static constexpr char kSchema[] =
      "(Tensor grad, Tensor x, Tensor weight, " GEOMETRY ", bool[] needs) -> (Tensor, Tensor, Tensor)";
  Handle grad, x, weight;
  Geometry geometry;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = call.start(conv_backward);
    args.grad_output = call.view("grad", grad);
    geometry.set(args, call, kKind, x, weight);
    keep_repeatable_gradients(call, args.geometry);
    call.add_result(args.grad_input, like(args.input), needs[0]);
    call.add_result(args.grad_weight, like(args.weight), needs[1]);
    call.add_result(args.grad_bias, dense(args.input.dtype, {args.grad_output.sizes[1]}), needs[2]);
  }
};

#define OPERATORS(name, ...)                                             \
  &define<Conv<ConvKind{__VA_ARGS__}>>(name),                            \
      &define<ConvGroupNorm<ConvKind{__VA_ARGS__}>>(name "_group_norm"), \
      &define<ConvShortcut<ConvKind{__VA_ARGS__}>>(name "_shortcut"),    \
      &define<Backward<ConvKind{__VA_ARGS__}>>(name "_backward")

[[maybe_unused]] const Operator* const kOperators[] = {
    OPERATORS("conv1d", 1, false),          OPERATORS("conv2d", 2, false),
    OPERATORS("conv3d", 3, false),          OPERATORS("conv_transpose1d", 1, true),
    OPERATORS("conv_transpose2d", 2, true), OPERATORS("conv_transpose3d", 3, true),
};

}  // namespace
}  // namespace fusewright::operators
