#include <algorithm>

#include "fusewright/conv_transpose.h"
#include "ops/conv_transpose/backward.h"
#include "runtime/entry.h"

namespace fusewright {

struct ConvNormProblem {
  ConvProblem conv;
  GroupNormProblem norm;  // in place, on the convolution's output
};

static void enqueue(const ConvProblem& problem, Execution& execution) {
  enqueue(problem, nullptr, execution);
}

static void enqueue(const ConvNormProblem& problem, Execution& execution) {
  enqueue(problem.conv, &problem.norm, execution);
}

static Stock stock_of(const ConvNormProblem& problem, const Device& device) {
  Stock stock = stock_of(problem.conv, device);  // and then our norm
  if (stock && is_timed(device)) stock->estimate += estimate_norm(problem.conv, problem.norm, device);
  return stock;
}

namespace {

constexpr int64_t kMaxExtent = int64_t{1} << 29;  // keeps the index maps within 32 bits

template <class Args>
ConvAxis describe_axis(const Args& args, int axis) {
  const int64_t input = args.input.sizes[2 + axis], kernel = args.weight.sizes[2 + axis];
  const int64_t stride = args.stride[axis], padding = args.padding[axis], dilation = args.dilation[axis];
  const int64_t output_padding = args.output_padding[axis];
  require(stride > 0, "stride must be positive, but is ", stride);
  require(dilation > 0, "dilation must be positive, but is ", dilation);
  require(padding >= 0, "padding cannot be negative, but is ", padding);
  require(output_padding >= 0 && output_padding < std::max(stride, dilation), "output_padding is ",
          output_padding, ", but must be smaller than either stride or dilation, and not negative");
  require(input > 0 || args.input.sizes[0] == 0, "input of shape ", args.input, " has no pixels");

  const char* too_large = "the convolution is too large: the limit along one axis is 2^29";
  require(std::max({input, kernel, stride, padding, dilation}) <= kMaxExtent, too_large);
  const int64_t reach = (input - 1) * stride + (kernel - 1) * dilation + output_padding + 1;
  require(reach <= kMaxExtent, too_large);
  require(reach > 2 * padding || args.input.sizes[0] == 0, "padding ", padding,
          " leaves no output for input of shape ", args.input, " and weight of shape ", args.weight);
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  return {narrow(input),   narrow(std::max<int64_t>(reach - 2 * padding, 0)),
          narrow(kernel),  narrow(stride),
          narrow(padding), narrow(dilation)};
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
  check_precision(args.precision);
  const Argument input = Argument::required("input", args.input).has_rank(4);
  Argument::required("weight", args.weight).has_rank(4).has_type_of(input);
  require(element_count(args.weight) > 0, "weight of shape ", args.weight, " is empty");
  const int64_t in_channels = args.weight.sizes[0];
  require(args.groups > 0, "groups must be positive, but is ", args.groups);
  require(in_channels % args.groups == 0, "the ", in_channels, " input channels of weight ", args.weight,
          " are not divisible by groups = ", args.groups);
  require(args.input.sizes[1] == in_channels, "input of shape ", args.input, " must have ", in_channels,
          " channels to fit weight of shape ", args.weight);
  const int64_t out_channels = args.weight.sizes[1] * args.groups;
  require(std::max(in_channels, out_channels) <= kMaxExtent,
          "there are too many channels: the limit is 2^29");
  Argument::optional("bias", bias).has_shape({out_channels}).has_type_of(input);
  const ConvAxis y = describe_axis(args, 0), x = describe_axis(args, 1);
  Argument::required(output_name, output)
      .has_shape({args.input.sizes[0], out_channels, y.output, x.output})
      .has_float32_or_type_of(input);

  return {.dtype = args.input.dtype,
          .precision = args.precision,
          .samples = args.input.sizes[0],
          .groups = static_cast<int>(args.groups),
          .in_channels = static_cast<int>(in_channels / args.groups),
          .out_channels = static_cast<int>(args.weight.sizes[1]),
          .y = y,
          .x = x,
          .input = args.input.data,
          .weight = args.weight.data,
          .input_strides = strides_of(args.input),
          .weight_strides = strides_of(args.weight),
          .weight_group_stride = in_channels / args.groups * args.weight.strides[0],
          .output_strides = strides_of(output),
          .epilogue = {.output = output.data,
                       .column_stride = output.strides[1],
                       .bias = channel_vector(bias),
                       .dtype = output.dtype},
          .scratch_allowed = scratch_allowed(args.input, args.weight)};
}

template <class Args>
ConvProblem describe_forward(const Args& args, Activation activation) {
  check_activation(activation);
  ConvProblem problem = describe_convolution(args, "output", args.output, args.bias);
  Argument::required("output", args.output).is_writable();
  problem.epilogue.activation = activation;
  return problem;
}

ConvProblem describe_plain(const ConvTranspose2dArgs& args) {
  return describe_forward(args, args.activation);
}

ConvNormProblem describe_fused(const ConvTranspose2dGroupNormArgs& args) {
  const ConvProblem conv = describe_forward(args, args.pre_activation);
  GroupNormArgs norm{.num_groups = args.num_groups,
                     .eps = args.eps,
                     .activation = args.activation,
                     .input = args.output,
                     .weight = args.norm_weight,
                     .bias = args.norm_bias,
                     .output = args.output};
  return {conv, describe_group_norm(norm, "norm_weight", "norm_bias")};
}

ConvBackwardProblem describe_backward(const ConvTranspose2dBackwardArgs& args) {
  const ConvProblem forward = describe_convolution(args, "grad_output", args.grad_output, Tensor{});
  const Argument input = Argument::required("input", args.input);
  Argument::required("grad_output", args.grad_output).has_type_of(input);
  Argument::optional("grad_input", args.grad_input)
      .has_shape(shape(args.input))
      .has_type_of(input)
      .is_writable();
  Argument::optional("grad_weight", args.grad_weight)
      .has_shape(shape(args.weight))
      .has_type_of(input)
      .is_writable();
  Argument::optional("grad_bias", args.grad_bias)
      .has_shape({args.grad_output.sizes[1]})
      .has_type_of(input)
      .is_writable();
  require(std::max(int64_t{forward.y.input} * forward.x.input,
                   int64_t{forward.y.output} * forward.x.output) <= 1 << 30,
          "an image is too large for its gradient: the limit is 2^30 pixels");
  return {forward, args.grad_input, args.grad_weight, args.grad_bias};
}

constexpr Entry kConvBackward{"conv_transpose2d_backward", describe_backward,
                              offsetof(ConvTranspose2dBackwardArgs, input)};
constexpr Entry kConv{"conv_transpose2d", describe_plain, offsetof(ConvTranspose2dArgs, input)};
constexpr Entry kConvNorm{"conv_transpose2d_group_norm", describe_fused,
                          offsetof(ConvTranspose2dGroupNormArgs, input)};

}  // namespace

Status query(const ConvTranspose2dArgs& args, const Context& context, Plan& plan) {
  return kConv.query(args, context, plan);
}

Status conv_transpose2d(const ConvTranspose2dArgs& args, const Context& context) {
  return kConv.run(args, context);
}

Status query(const ConvTranspose2dGroupNormArgs& args, const Context& context, Plan& plan) {
  return kConvNorm.query(args, context, plan);
}

Status conv_transpose2d_group_norm(const ConvTranspose2dGroupNormArgs& args, const Context& context) {
  return kConvNorm.run(args, context);
}

Status query(const ConvTranspose2dBackwardArgs& args, const Context& context, Plan& plan) {
  return kConvBackward.query(args, context, plan);
}

Status conv_transpose2d_backward(const ConvTranspose2dBackwardArgs& args, const Context& context) {
  return kConvBackward.run(args, context);
}

}  // namespace fusewright
