// What PyTorch's recurrent layer is expected to take.
#include "ops/gemm/problem.h"
#include "ops/rnn/layer.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

constexpr int kMostResidentUnits = 384;  // up to which PyTorch asks cuDNN to keep the weight on chip

// cuDNN has tensor cores for whole tiles of float16. Its other kernels slow down in steps as the weight
// grows.
Estimate estimate_resident_turn(DType dtype, int64_t batch, int64_t width, const Device& device) {
  const bool is_float = dtype == DType::kFloat32, has_tiles = !is_float && batch % 8 == 0 && width % 8 == 0;
  const CostClass kernel = has_tiles
                               ? width > 256 ? CostClass::kCudnnWideTiledTurn : CostClass::kCudnnTiledTurn
                           : width > 256 ? CostClass::kCudnnSpillingTurn
                           : width > 128 ? CostClass::kCudnnWideTurn
                           : is_float    ? CostClass::kCudnnResidentTurnFloat
                                         : CostClass::kCudnnResidentTurnHalf;
  const double units = round_up(width, 32),
               of_sm = ceil_div(batch / (has_tiles ? 8 : 1), device.multiprocessors);
  return estimate({.kernel = kernel,
                   .blocks = 1,
                   .steps = units,
                   .products = of_sm * units * units,
                   .outputs = of_sm * units},
                  device);
}

}  // namespace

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
  const double states = static_cast<double>(batch) * width, bytes = element_bytes(dtype);
  Estimate turn;
  if (width <= kMostResidentUnits && dtype != DType::kBFloat16 && !layer.batch_sizes) {
    turn = estimate_resident_turn(dtype, batch, width, device);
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
