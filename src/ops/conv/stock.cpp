// What cuDNN, and PyTorch's passes around it, are expected to take.
#include <algorithm>

#include "ops/conv/backward.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

constexpr char kReason[] = "cuDNN is expected to be about as fast, or faster";

// In terms of the transposed one of a convolution and its adjoint.
class Cudnn {
 public:
  Cudnn(const ConvProblem& problem, const Device& device)
      : problem_(problem.is_ordinary() ? adjoint_of(problem) : problem),
        is_ordinary_(problem.is_ordinary()),
        device_(device) {}

  double products() const {
    return input_pixels() * taps() * problem_.groups * problem_.in_channels * problem_.out_channels;
  }
  bool uses_tensor_cores() const { return arithmetic() != Arithmetic::kSplitFloat32; }

  Estimate output() const { return is_ordinary_ ? ordinary() : transposed(); }
  Estimate input_gradient() const { return is_ordinary_ ? transposed() : ordinary(); }
  Estimate weight_gradient() const {
    return product(is_pointwise() ? CostClass::kCudnnPointwiseWeightFloat : CostClass::kCudnnWeightFloat,
                   CostClass::kCudnnWeightGrouped, taps() * padded(problem_.out_channels),
                   problem_.in_channels, input_pixels());
  }

 private:
  Arithmetic arithmetic() const { return arithmetic_for(problem_.dtype, problem_.precision); }
  double taps() const { return problem_.taps(); }
  double input_pixels() const { return problem_.input_pixels(); }
  double output_pixels() const { return problem_.output_pixels(); }
  // A plain product, in either layout.
  bool is_pointwise() const {
    return taps() == 1 && problem_.phases() == 1 && input_pixels() == output_pixels();
  }
  double padded(int channels) const { return problem_.groups > 1 ? channels : round_up(channels, 16); }

  Estimate transposed() const {
    return product(is_pointwise()          ? CostClass::kCudnnPointwiseFloat
                   : problem_.phases() > 1 ? CostClass::kCudnnStridedFloat
                                           : CostClass::kCudnnFloat,
                   CostClass::kCudnnGrouped, output_pixels(), problem_.out_channels,
                   taps() / problem_.phases() * padded(problem_.in_channels));
  }
  Estimate ordinary() const {
    return product(is_pointwise() ? CostClass::kCudnnPointwiseFloat : CostClass::kCudnnInputFloat,
                   CostClass::kCudnnInputGrouped, input_pixels(), problem_.in_channels,
                   taps() * padded(problem_.out_channels));
  }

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
        .steps = groups > 1
                     ? groups
                     : depth / 64 /
                           std::clamp(1 / tiles, 1.0, grouped == CostClass::kCudnnWeightGrouped ? 1e9 : 2.0),
        .products = outputs * depth,
        .bytes = bytes / sms,
        .awkward_bytes = rows * groups * depth / sms,
        .outputs = outputs,
        .memory_bytes = bytes};
    Estimate total = estimate(work, device_);
    if (!uses_tensor_cores() || groups > 1 || is_pointwise()) return total;
    const double elements = bytes / element_bytes(problem_.dtype);
    if (!is_channels_last) total += estimate_pass(CostClass::kCudnnTranspose, bytes, elements);
    if (problem_.in_channels % width != 0 || problem_.out_channels % width != 0)
      total += estimate_pass(CostClass::kCudnnPadding, bytes, work.products * sms / 1000);
    return total;
  }

  const ConvProblem problem_;
  const bool is_ordinary_;
  const Device& device_;
};

}  // namespace

Stock stock_of(const ConvProblem& problem, const Device& device) {
  if (problem.samples == 0) return {};
  const Cudnn cudnn(problem, device);
  if (!is_timed(device)) {
    if (problem.is_ordinary())
      return stock_in_any_case("our portable kernels are not expected to beat cuDNN's ordinary convolution");
    if (problem.groups > 1 || cudnn.products() < kLatencyBoundProducts ||
        (has_fast_tf32(device) && !cudnn.uses_tensor_cores()))
      return {};
    return stock_in_any_case("our portable kernels are not expected to beat cuDNN on this convolution");
  }
  Estimate total = cudnn.output();
  if (problem.epilogue.bias.data)
    total += estimate_pass(CostClass::kCudnnBias, output_bytes(problem),
                           output_bytes(problem) / element_bytes(problem.epilogue.dtype));
  if (problem.shortcut.exists())
    total +=
        estimate_pass(CostClass::kStockPass, (problem.shortcut.residual ? 3 : 2) * output_bytes(problem));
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
  const bool wants_input = is_present(problem.grad_input), wants_weight = is_present(problem.grad_weight);
  if (forward.samples == 0 || !(wants_input || wants_weight)) return {};
  if (!is_timed(device))
    return forward.groups > 1 && !forward.is_ordinary()
               ? Stock{}
               : stock_in_any_case("our portable kernels are not expected to beat cuDNN on these gradients");
  const Cudnn cudnn(forward, device);
  return {{kReason,
           (wants_input ? cudnn.input_gradient() : Estimate{}) +
               (wants_weight ? cudnn.weight_gradient() : Estimate{}) +
               estimate_pass(CostClass::kStockSums, is_present(problem.grad_bias) * output_bytes(forward))}};
}

}  // namespace fusewright
