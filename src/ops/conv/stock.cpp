// What cuDNN, and PyTorch's passes around it, are expected to take.
#include <algorithm>

#include "ops/conv/backward.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

constexpr char kReason[] = "cuDNN is expected to be about as fast, or faster";
// No timings of cuDNN's ordinary convolutions are among those that the costs are fitted to.
constexpr char kUntimed[] = "our kernels have not been timed against cuDNN on ordinary convolutions";

class Cudnn {
 public:
  Cudnn(const ConvProblem& problem, const Device& device) : problem_(problem), device_(device) {}

  double products() const {
    return input_pixels() * taps() * problem_.groups * problem_.in_channels * problem_.out_channels;
  }
  bool uses_tensor_cores() const { return arithmetic() != Arithmetic::kSplitFloat32; }

  Estimate output() const {
    const double phases = static_cast<double>(problem_.y.stride) * problem_.x.stride,
                 of_output = taps() / phases;
    return product(phases > 1 ? CostClass::kCudnnStridedFloat : CostClass::kCudnnFloat,
                   CostClass::kCudnnGrouped, output_pixels(), problem_.out_channels,
                   of_output * padded(problem_.in_channels));
  }
  Estimate input_gradient() const {
    return product(CostClass::kCudnnInputFloat, CostClass::kCudnnInputGrouped, input_pixels(),
                   problem_.in_channels, taps() * padded(problem_.out_channels));
  }
  Estimate weight_gradient() const {
    return product(CostClass::kCudnnWeightFloat, CostClass::kCudnnWeightGrouped,
                   taps() * padded(problem_.out_channels), problem_.in_channels, input_pixels());
  }

 private:
  Arithmetic arithmetic() const { return arithmetic_for(problem_.dtype, problem_.precision); }
  double taps() const { return static_cast<double>(problem_.y.kernel) * problem_.x.kernel; }
  double input_pixels() const {
    return static_cast<double>(problem_.samples) * problem_.y.input * problem_.x.input;
  }
  double output_pixels() const {
    return static_cast<double>(problem_.samples) * problem_.y.output * problem_.x.output;
  }
  double padded(int channels) const { return problem_.groups > 1 ? channels : round_up(channels, 16); }

  // An implicit product of `rows` by `channels` in each group. Tensor cores want channels-last, in whole
  // vectors.
  Estimate product(CostClass dense, CostClass grouped, double rows, int channels, double depth) const {
    const int groups = problem_.groups, width = vector_width(problem_.dtype);
    const bool is_channels_last = problem_.output_strides.channel == 1,
               is_depthwise = groups > 1 && problem_.in_channels == 1;
    const double bytes = element_bytes(problem_.dtype) * groups *
                         (input_pixels() * problem_.in_channels + output_pixels() * problem_.out_channels +
                          taps() * problem_.in_channels * problem_.out_channels);
    const double columns = is_depthwise ? channels : round_up(channels, groups > 1 ? 8 : 64),
                 sms = device_.multiprocessors;
    const double outputs = rows * columns * groups / sms, tiles = outputs / (64 * 64);
    const Work work{
        .kernel = groups > 1 ? CostClass(static_cast<int>(grouped) + (is_depthwise ? 2 : is_channels_last))
                             : by_arithmetic(dense, arithmetic()),
        .blocks = 1,
        .steps =
            groups > 1
                ? groups
                : depth / 64 / std::clamp(1 / tiles, 1.0, dense == CostClass::kCudnnWeightFloat ? 1e9 : 2.0),
        .products = outputs * depth,
        .bytes = bytes / sms,
        .awkward_bytes = rows * groups * depth / sms,
        .outputs = outputs,
        .memory_bytes = bytes};
    Estimate total = estimate(work, device_);
    if (uses_tensor_cores() && groups == 1) {
      const bool is_whole = problem_.in_channels % width == 0 && problem_.out_channels % width == 0;
      if (!is_channels_last || !is_whole)
        total +=
            estimate_pass(is_channels_last ? CostClass::kCudnnPadding : CostClass::kCudnnTranspose, bytes);
    }
    return total;
  }

  const ConvProblem& problem_;
  const Device& device_;
};

}  // namespace

Stock stock_of(const ConvProblem& problem, const Device& device) {
  if (problem.is_ordinary()) return stock_in_any_case(kUntimed);
  if (problem.samples == 0) return {};
  const Cudnn cudnn(problem, device);
  if (!is_timed(device)) {
    if (problem.groups > 1 || cudnn.products() < kLatencyBoundProducts ||
        (has_fast_tf32(device) && !cudnn.uses_tensor_cores()))
      return {};
    return stock_in_any_case("our portable kernels are not expected to beat cuDNN on this convolution");
  }
  Estimate total = cudnn.output();
  if (problem.epilogue.bias.data)
    total += estimate_pass(CostClass::kStockBroadcast, output_bytes(problem),
                           output_bytes(problem) / element_bytes(problem.epilogue.dtype));
  if (problem.epilogue.activation != Activation::kNone)
    total += estimate_pass(CostClass::kStockPass, 2 * output_bytes(problem));
  return {{kReason, total}};
}

Stock stock_of(const ConvNormProblem& problem, const Device& device) {
  Stock stock = stock_of(problem.conv, device);
  if (stock && !stock->estimate.terms.empty())
    stock->estimate += estimate_norm(problem.conv, problem.norm, device);
  return stock;
}

Stock stock_of(const ConvBackwardProblem& problem, const Device& device) {
  const ConvProblem& forward = problem.forward;
  if (forward.is_ordinary()) return stock_in_any_case(kUntimed);
  const bool wants_input = is_present(problem.grad_input), wants_weight = is_present(problem.grad_weight);
  if (forward.samples == 0 || !(wants_input || wants_weight)) return {};
  if (!is_timed(device))
    return forward.groups > 1
               ? Stock{}
               : stock_in_any_case("our portable kernels are not expected to beat cuDNN on these gradients");
  const Cudnn cudnn(forward, device);
  return {{kReason,
           (wants_input ? cudnn.input_gradient() : Estimate{}) +
               (wants_weight ? cudnn.weight_gradient() : Estimate{}) +
               estimate_pass(CostClass::kStockSums, is_present(problem.grad_bias) * output_bytes(forward))}};
}

}  // namespace fusewright
