// InstanceNorm is a GroupNorm with a group for each channel.
#include "torch/registry.h"

namespace fusewright::operators {
namespace {

#define ARGUMENTS "(Tensor x, Tensor? weight, Tensor? bias, float eps, str? activation)"

// With kMeasures it also returns each channel's mean and inverse deviation, in float32 as stock keeps them.
template <bool kMeasures>
struct InstanceNorm {
  static constexpr const char* kSchema =
      kMeasures ? ARGUMENTS " -> (Tensor, Tensor, Tensor)" : ARGUMENTS " -> Tensor";
  Handle x, weight, bias;
  double eps;
  ActivationFunction activation;

  void describe(LibraryCall& call) const {
    auto& args = call.start(group_norm);
    const Tensor given = args.input = call.view("x", x), layout = dense(given.dtype, sizes_of(given));
    if (given.rank < 3 || std::ranges::count(sizes_of(given).subspan(2), 1) == given.rank - 2)
      throw std::domain_error("x must have more than 1 spatial element");
    args.weight = call.view("weight", weight), args.bias = call.view("bias", bias);
    args.num_groups = given.sizes[1], args.eps = static_cast<float>(eps), set_activation(args, activation);
    call.lay_out(args.input, x, layout);
    call.add_result(args.output, layout);
    if (!kMeasures) return;
    for (Tensor* statistic : {&args.mean, &args.inverse_deviation})
      call.add_result(*statistic, dense(DType::kFloat32, sizes_of(given).first(2)));
  }

  stock::Arrays stock() const
    requires(!kMeasures)
  {
    const stock::Optional no_statistic;
    return {
        stock::activate(stock::call("aten::instance_norm", "", stock::of(x), stock::if_any(weight),
                                    stock::if_any(bias), no_statistic, no_statistic, true, 0.0, eps, true),
                        activation)};
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define<InstanceNorm<false>>("instance_norm"),
    &define<InstanceNorm<true>>("instance_norm_training"),
};

}  // namespace
}  // namespace fusewright::operators
