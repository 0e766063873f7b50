#include "ops/conv/describe.h"

#include <algorithm>

namespace fusewright {
namespace {

constexpr int64_t kMaxExtent = int64_t{1} << 29;  // keeps the index maps within 32 bits
constexpr int kVolumeRank = 2 + kMaxConvAxes;

ConvAxis describe_axis(const ConvGeometry& geometry, const Tensor& image, const Tensor& weight, int axis) {
  const int64_t input = image.sizes[2 + axis], kernel = weight.sizes[2 + axis];
  const int64_t stride = geometry.stride[axis], padding = geometry.padding[axis],
                dilation = geometry.dilation[axis], output_padding = geometry.output_padding[axis];
  const bool has_samples = image.sizes[0] > 0;
  require(stride > 0, "stride must be positive, but is ", stride);
  require(dilation > 0, "dilation must be positive, but is ", dilation);
  require(padding >= 0, "padding cannot be negative, but is ", padding);
  require(geometry.transposed || output_padding == 0, "output_padding is ", output_padding,
          ", but only a transposed convolution has any");
  require(output_padding >= 0 && output_padding < std::max(stride, dilation), "output_padding is ",
          output_padding, ", but must be smaller than either stride or dilation, and not negative");
  require(input > 0 || !has_samples, "input of shape ", image, " has no pixels");

  const char* too_large = "the convolution is too large: the limit along one axis is 2^29";
  require(std::max({input, kernel, stride, padding, dilation}) <= kMaxExtent, too_large);
  const int64_t span = (kernel - 1) * dilation + 1;
  // The longer of the input and the output, with its padding.
  const int64_t padded =
      geometry.transposed ? (input - 1) * stride + span + output_padding : input + 2 * padding;
  require(padded <= kMaxExtent, too_large);
  require(geometry.transposed ? padded > 2 * padding || !has_samples : padded >= span, "padding ", padding,
          " leaves no output for input of shape ", image, " and weight of shape ", weight);
  const int64_t output =
      geometry.transposed ? std::max<int64_t>(padded - 2 * padding, 0) : (padded - span) / stride + 1;
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  return {narrow(input),   narrow(output),   narrow(kernel),      narrow(stride),
          narrow(padding), narrow(dilation), !geometry.transposed};
}

// With an axis of size 1 for each that it lacks.
Tensor as_volume(Tensor tensor) {
  for (; is_present(tensor) && tensor.rank < kVolumeRank; ++tensor.rank) {
    std::shift_right(tensor.sizes + 2, tensor.sizes + kVolumeRank, 1);
    std::shift_right(tensor.strides + 2, tensor.strides + kVolumeRank, 1);
    tensor.sizes[2] = 1, tensor.strides[2] = tensor.sizes[3] * tensor.strides[3];
  }
  return tensor;
}

// Every panel of samples packs the weight anew, so a large weight needs room for large panels.
int64_t scratch_allowed(const Tensor& input, const Tensor& weight) {
  const int bytes = element_bytes(input.dtype);
  return std::max(element_count(input) * bytes / 4 * 5 + 28'000'000, 4 * element_count(weight) * bytes);
}

// All argument structs name the convolution's fields alike.
template <class Args>
ConvProblem describe_convolution(const Args& args, const char* output_name, const Tensor& output,
                                 const Tensor& bias) {
  const ConvGeometry& geometry = args.geometry;
  const Tensor& weight = args.weight;
  check_precision(args.precision);
  const Argument input = Argument::required("input", args.input).has_rank(3, kVolumeRank);
  Argument::required("weight", weight).has_rank(args.input.rank).has_type_of(input);
  require(element_count(weight) > 0, "weight of shape ", weight, " is empty");

  // The weight's first axis runs through all groups, and its second through one.
  const int in_axis = !geometry.transposed, out_axis = geometry.transposed;
  const int64_t groups = geometry.groups;
  require(groups > 0, "groups must be positive, but is ", groups);
  require(weight.sizes[0] % groups == 0, "the ", weight.sizes[0], geometry.transposed ? " input" : " output",
          " channels of weight ", weight, " are not divisible by groups = ", groups);
  const int64_t of_group[] = {weight.sizes[0] / groups, weight.sizes[1]};
  const int64_t in_channels = groups * of_group[in_axis], out_channels = groups * of_group[out_axis];
  require(args.input.sizes[1] == in_channels, "input of shape ", args.input, " must have ", in_channels,
          " channels to fit weight of shape ", weight);
  require(std::max(in_channels, out_channels) <= kMaxExtent,
          "there are too many channels: the limit is 2^29");
  Argument::optional("bias", bias).has_shape({out_channels}).has_type_of(input);

  const int axes = args.input.rank - 2;
  ConvAxis z{1, 1, 1, 1, 0, 1, !geometry.transposed}, y = z, x = z;
  int64_t output_sizes[kVolumeRank] = {args.input.sizes[0], out_channels};
  for (int axis = 0; axis < axes; ++axis) {
    z = y, y = x, x = describe_axis(geometry, args.input, weight, axis);
    output_sizes[2 + axis] = x.output;
  }
  Argument::required(output_name, output)
      .has_shape(std::span(output_sizes).first(args.input.rank))
      .has_float32_or_type_of(input);

  ImageStrides weight_strides = strides_of(as_volume(weight));
  weight_strides.outer = weight.strides[in_axis], weight_strides.channel = weight.strides[out_axis];
  return {.dtype = args.input.dtype,
          .precision = args.precision,
          .samples = args.input.sizes[0],
          .groups = static_cast<int>(groups),
          .in_channels = static_cast<int>(of_group[in_axis]),
          .out_channels = static_cast<int>(of_group[out_axis]),
          .z = z,
          .y = y,
          .x = x,
          .input = args.input.data,
          .weight = weight.data,
          .input_strides = strides_of(as_volume(args.input)),
          .weight_strides = weight_strides,
          .weight_group_stride = of_group[0] * weight.strides[0],
          .output_strides = strides_of(as_volume(output)),
          .epilogue = {.output = output.data,
                       .column_stride = output.strides[1],
                       .bias = channel_vector(bias),
                       .dtype = output.dtype},
          .scratch_allowed = scratch_allowed(args.input, weight)};
}

template <class Args>
ConvProblem describe_forward(const Args& args, ActivationFunction activation) {
  ConvProblem problem = describe_convolution(args, "output", args.output, args.bias);
  Argument::required("output", args.output).is_writable();
  problem.epilogue.activation = activation;
  return problem;
}

}  // namespace

ConvProblem describe_conv(const ConvArgs& args) {
  ConvProblem problem = describe_forward(args, checked_activation(args.activation, args.negative_slope));
  const Argument input = Argument::required("input", args.input);
  Argument::optional("residual", args.residual).has_shape(shape(args.output)).has_type_of(input);
  require(element_count(args.output) == 0 || same_strides(args.residual, args.output),
          "residual must be laid out as output");
  const auto of_norm = [&](const char* name, const Tensor& vector) {
    Argument::optional(name, vector).has_shape({args.output.sizes[1]}).has_float32_or_type_of(input);
    require(is_present(args.norm_mean) || !is_present(vector), name, " needs norm_mean");
    return channel_vector(vector);
  };
  problem.shortcut = {.residual = is_present(args.residual) ? args.residual.data : nullptr,
                      .mean = of_norm("norm_mean", args.norm_mean),
                      .variance = of_norm("norm_variance", args.norm_variance),
                      .weight = of_norm("norm_weight", args.norm_weight),
                      .bias = of_norm("norm_bias", args.norm_bias),
                      .eps = args.eps};
  if (is_present(args.norm_mean)) {
    Argument::required("norm_variance", args.norm_variance);
    std::swap(problem.shortcut.conv_bias, problem.epilogue.bias);
  }
  return problem;
}

ConvNormProblem describe_conv_norm(const ConvGroupNormArgs& args) {
  const ConvProblem conv =
      describe_forward(args, checked_activation(args.pre_activation, args.pre_negative_slope));
  const GroupNormArgs norm{.num_groups = args.num_groups,
                           .eps = args.eps,
                           .activation = args.activation,
                           .input = args.output,
                           .weight = args.norm_weight,
                           .bias = args.norm_bias,
                           .output = args.output,
                           .negative_slope = args.negative_slope};
  return {conv, describe_group_norm(norm, "norm_weight", "norm_bias")};
}

ConvBackwardProblem describe_conv_backward(const ConvBackwardArgs& args) {
  ConvProblem forward = describe_convolution(args, "grad_output", args.grad_output, Tensor{});
  const Argument input = Argument::required("input", args.input);
  Argument::required("grad_output", args.grad_output).has_type_of(input);
  const auto check_gradient = [&](const char* name, const Tensor& gradient, std::span<const int64_t> sizes) {
    Argument::optional(name, gradient).has_shape(sizes).has_type_of(input).is_writable();
  };
  check_gradient("grad_input", args.grad_input, shape(args.input));
  check_gradient("grad_weight", args.grad_weight, shape(args.weight));
  check_gradient("grad_bias", args.grad_bias, shape(args.grad_output).subspan(1, 1));
  require(std::max(forward.product_of(&ConvAxis::input), forward.product_of(&ConvAxis::output)) <= 1 << 30,
          "a sample is too large for its gradient: the limit is 2^30 pixels");
  if (forward.is_ordinary()) forward.scratch_allowed = scratch_allowed(args.grad_output, args.weight);
  return {forward, as_volume(args.grad_input), as_volume(args.grad_weight), args.grad_bias};
}

}  // namespace fusewright
