// What PyTorch's recurrent layer is expected to take.
#include "ops/gemm/problem.h"
#include "ops/rnn/layer.h"
#include "ops/rnn/recurrence.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

constexpr int kMostResidentUnits = 384;       // up to which PyTorch asks cuDNN to keep the weight on chip
constexpr int kMostResidentGatedUnits = 192;  // up to which cuDNN can

// cuDNN has tensor cores for whole tiles of float16. Its other kernels slow down in steps as the weight
// grows.
Estimate estimate_resident_turn(DType dtype, int64_t batch, int64_t width, int gates, const Device& device) {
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
                   .products = of_sm * units * units * gates,
                   .outputs = of_sm * units * gates},
                  device);
}

}  // namespace

// cuDNN projects the input at once. It then takes two launches a step, but for narrow states, which stay on
// chip. Without it, as in bfloat16, PyTorch takes three.
Stock stock_of(const RnnArgs& layer, const Device& device) {
  const Tensor& weight = layer.forward.weight_ih;
  const DType dtype = weight.dtype;
  const int gates = shape_of(layer.kind).gates;
  const int64_t steps = layer.batch_sizes ? layer.packed_steps : layer.input.sizes[0],
                width = weight.sizes[0] / gates;
  const int64_t rows = layer.input.sizes[0] * (layer.batch_sizes ? 1 : layer.input.sizes[1]),
                batch = ceil_div(rows, steps);
  if (!is_timed(device) || rows * width == 0 || weight.sizes[1] == 0) return {};
  const auto product = [&](int64_t m, int64_t k) {
    return GemmProblem{.dtype = dtype,
                       .precision = layer.precision,
                       .m = m,
                       .n = gates * width,
                       .k = k,
                       .a = {nullptr, k, 1},
                       .b = {nullptr, k, 1},
                       .epilogue = {.row_stride = gates * width, .dtype = dtype}};
  };
  const double states = static_cast<double>(batch) * gates * width, bytes = element_bytes(dtype);
  if (gates > 1 && steps == 1)  // as LSTMCell and GRUCell do it
    return {{"stock's cell is expected to be about as fast, or faster",
             estimate_cublas(product(batch, weight.sizes[1]), device) +
                 estimate_cublas(product(batch, width), device) +
                 estimate_pass(CostClass::kStockCell, states * bytes, states)}};
  if (arithmetic_for(dtype, layer.precision) == Arithmetic::kSplitFloat32) return {};
  Estimate turn;
  if (width <= (gates == 1 ? kMostResidentUnits : kMostResidentGatedUnits) && dtype != DType::kBFloat16 &&
      !layer.batch_sizes) {
    turn = estimate_resident_turn(dtype, batch, width, gates, device);
  } else {
    turn = estimate_cublas(product(batch, width), device) +
           estimate_pass(dtype == DType::kBFloat16 ? CostClass::kStockCell : CostClass::kCudnnCell,
                         states * bytes, states);
  }
  const Estimate total =
      estimate_cublas(product(rows, weight.sizes[1]), device) + turn * steps +
      estimate_pass(dtype == DType::kBFloat16 ? CostClass::kStockLayer : CostClass::kCudnnLayer,
                    bytes * gates * width * (width + weight.sizes[1]), states * steps);
  return {{"cuDNN is expected to be about as fast, or faster",
           total * (is_present(layer.reverse.weight_hh) ? 2 : 1)}};
}

}  // namespace fusewright
