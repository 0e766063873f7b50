// What PyTorch's recurrent layer is expected to take.
#include <cmath>

#include "ops/gemm/problem.h"
#include "ops/rnn/layer.h"
#include "planner/cost_class.h"

namespace fusewright {

// cuDNN projects the input at once. It then takes two launches a step, but for narrow states, which stay on
// chip. Without it, as in bfloat16, PyTorch takes three.
Stock stock_of(const RnnArgs& layer, const Device& device) {
  const Tensor& weight = layer.forward.weight_ih;
  const DType dtype = weight.dtype;
  const int64_t steps = layer.batch_sizes ? layer.packed_steps : layer.input.sizes[0],
                width = weight.sizes[0];
  const int64_t rows = layer.input.sizes[0] * (layer.batch_sizes ? 1 : layer.input.sizes[1]),
                batch = ceil_div(rows, steps);
  const Arithmetic arithmetic = arithmetic_for(dtype, layer.precision);
  if (!is_timed(device) || rows * width == 0 || weight.sizes[1] == 0 ||
      arithmetic == Arithmetic::kSplitFloat32)
    return {};
  const auto product = [&](int64_t m, int64_t k) {
    return GemmProblem{.dtype = dtype,
                       .precision = layer.precision,
                       .m = m,
                       .n = width,
                       .k = k,
                       .a = {nullptr, k, 1},
                       .b = {nullptr, k, 1},
                       .epilogue = {.row_stride = width, .dtype = dtype}};
  };
  constexpr int kMostResidentUnits = 128;
  const double states = static_cast<double>(batch) * width, bytes = element_bytes(dtype);
  Estimate turn;
  if (width <= kMostResidentUnits && dtype != DType::kBFloat16) {
    const double units = round_up(width, 32),
                 of_sm = std::ceil(static_cast<double>(batch) / device.multiprocessors);
    turn = estimate({.kernel = dtype == DType::kFloat32 ? CostClass::kCudnnResidentTurnFloat
                                                        : CostClass::kCudnnResidentTurnHalf,
                     .blocks = 1,
                     .steps = units,
                     .products = of_sm * units * units,
                     .outputs = of_sm * units},
                    device);
  } else {
    turn = estimate_cublas(product(batch, width), device) +
           estimate_pass(dtype == DType::kBFloat16 ? CostClass::kStockCell : CostClass::kCudnnCell,
                         states * bytes, states);
  }
  const Estimate total =
      estimate_cublas(product(rows, weight.sizes[1]), device) + turn * steps +
      estimate_pass(dtype == DType::kBFloat16 ? CostClass::kStockLayer : CostClass::kCudnnLayer,
                    bytes * width * (width + weight.sizes[1]), states * steps);
  return {{"cuDNN is expected to be about as fast, or faster",
           total * (is_present(layer.reverse.weight_hh) ? 2 : 1)}};
}

}  // namespace fusewright
