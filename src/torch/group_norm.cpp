#include "torch/group_norm.h"

namespace fusewright::operators {

void NormOptions::check_enough_values(const Tensor& output) const {
  if (output.rank < 2 || output.sizes[1] != num_groups) return;
  std::string shape;
  for (int axis = 0; axis < output.rank; ++axis) {
    if (axis != 1 && output.sizes[axis] != 1) return;
    shape += (axis ? ", " : "") + std::to_string(output.sizes[axis]);
  }
  throw std::domain_error("expected more than 1 value per group, but the shape is (" + shape + ")");
}

// On CUDA, stock has no norm of 16-bit input with float32 parameters.
stock::Array NormOptions::stock(const stock::Array& x, Handle weight, Handle bias) const {
  using torch::headeronly::ScalarType;
  const ScalarType given = x.scalar_type();
  const auto is_float32 = [](Handle tensor) {
    return tensor && stock::of(tensor).scalar_type() == ScalarType::Float;
  };
  const ScalarType type =
      float32_output || (x.element_size() == 2 && (is_float32(weight) || is_float32(bias)))
          ? ScalarType::Float
          : given;
  const auto parameter = [&](Handle tensor) {
    return tensor ? stock::Optional(stock::as_type(stock::of(tensor), type)) : std::nullopt;
  };
  const stock::Array output = stock::activate(
      stock::call("aten::group_norm", "", stock::as_type(stock::activate(x, pre_activation), type),
                  num_groups, parameter(weight), parameter(bias), eps, true),
      activation);
  return float32_output ? output : stock::as_type(output, given);
}

namespace {

// What forward returns for backward: nothing, the library's exact statistics, or stock's rounded ones.
enum class Kept { kNothing, kExact, kAsStock };

// Dense, and channels-last if `x` looks so.
Tensor in_format_of(const Tensor& x, DType dtype) {
  return dense(dtype, sizes_of(x), looks_channels_last(x));
}

#define ARGUMENTS "(Tensor x, Tensor? weight, Tensor? bias, " NORM_OPTIONS ")"

template <Kept kKept>
struct GroupNorm {
  static constexpr const char* kSchema = kKept == Kept::kNothing ? ARGUMENTS " -> Tensor"
                                         : kKept == Kept::kExact ? ARGUMENTS " -> (Tensor, Tensor)"
                                                                 : ARGUMENTS " -> (Tensor, Tensor, Tensor)";
  Handle x, weight, bias;
  NormOptions options;

  void describe(LibraryCall& call) const {
    auto& args = call.start(group_norm);
    const Tensor given = args.input = call.view("x", x);
    args.weight = call.view("weight", weight), args.bias = call.view("bias", bias);
    options.set(args), options.check_enough_values(given);
    call.lay_out(args.input, x, in_format_of(given, given.dtype));
    call.add_result(args.output, in_format_of(given, options.output_type(given)));
    const int64_t samples = given.sizes[0], groups = std::max<int64_t>(options.num_groups, 0);
    if (kKept == Kept::kExact) {
      call.add_result(args.saved, dense(DType::kFloat32, {samples, groups, kGroupNormSavedValues}));
      if (!args.output.data) call.zero_last_result();
    } else if (kKept == Kept::kAsStock) {
      const bool is_widened = given.dtype != DType::kFloat32 && call.is_set(Flag::kFloat32Statistics);
      for (Tensor* statistic : {&args.mean, &args.inverse_deviation})
        call.add_result(*statistic, dense(is_widened ? DType::kFloat32 : given.dtype, {samples, groups}));
    }
  }

  stock::Arrays stock() const
    requires(kKept == Kept::kNothing)
  {
    return {options.stock(stock::of(x), weight, bias)};
  }
};

GroupNormBackwardArgs& describe_backward(LibraryCall& call, Handle grad, Handle x, Handle weight, Handle bias,
                                         const NormOptions& options, Needs needs) {
  auto& args = call.start(group_norm_backward);
  args.grad_output = call.view("grad", grad);
  const Tensor given = args.input = call.view("x", x);
  args.weight = call.view("weight", weight), args.bias = call.view("bias", bias);
  options.set(args);
  call.lay_out(args.input, x, in_format_of(given, given.dtype));
  if (std::ranges::equal(sizes_of(args.grad_output), sizes_of(given)))
    call.lay_out(args.grad_output, grad, in_format_of(given, args.grad_output.dtype));
  const auto of_parameter = [&](const Tensor& parameter, bool is_needed) {
    return dense(is_needed && parameter.rank >= 0 ? parameter.dtype : given.dtype, {given.sizes[1]});
  };
  call.add_result(args.grad_input, in_format_of(given, given.dtype), needs[0]);
  call.add_result(args.grad_weight, of_parameter(args.weight, needs[1]), needs[1]);
  call.add_result(args.grad_bias, of_parameter(args.bias, needs[2]), needs[2]);
  return args;
}

#define BACKWARD_SCHEMA(statistics)                                                     \
  "(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, " statistics ", " NORM_OPTIONS \
  ", bool[] needs) -> (Tensor, Tensor, Tensor)"

struct Backward {
  static constexpr char kSchema[] = BACKWARD_SCHEMA("Tensor statistics");
  Handle grad, x, weight, bias, statistics;
  NormOptions options;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = describe_backward(call, grad, x, weight, bias, options, needs);
    args.saved = call.view("statistics", statistics);
  }
};

struct BackwardAsStock {
  static constexpr char kSchema[] = BACKWARD_SCHEMA("Tensor mean, Tensor inverse_deviation");
  Handle grad, x, weight, bias, mean, inverse_deviation;
  NormOptions options;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = describe_backward(call, grad, x, weight, bias, options, needs);
    args.mean = call.view("mean", mean),
    args.inverse_deviation = call.view("inverse_deviation", inverse_deviation);
  }
};

// Its own gradient is that of stock's InstanceNorm.
struct InstanceBackward : BackwardAsStock {};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define<GroupNorm<Kept::kNothing>>("group_norm"),
    &define<GroupNorm<Kept::kExact>>("group_norm_training"),
    &define<GroupNorm<Kept::kAsStock>>("native_group_norm"),
    &define<Backward>("group_norm_backward"),
    &define<BackwardAsStock>("native_group_norm_backward"),
    &define<InstanceBackward>("instance_norm_backward"),
};

}  // namespace
}  // namespace fusewright::operators
