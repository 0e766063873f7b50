// What cuBLAS, and PyTorch's passes after it, are expected to take.
#include <algorithm>
#include <bit>
#include <cmath>

#include "ops/gemm/plan.h"
#include "planner/cost_class.h"

namespace fusewright {
namespace {

// Which of cuBLAS's kinds of kernels takes it. Its fastest need lines that start on 16 bytes.
CostClass cublas_class(const GemmProblem& problem) {
  const OperandLayout a = layout_of(problem, problem.a, problem.m, &BatchOffsets::a),
                      b = layout_of(problem, problem.b, problem.n, &BatchOffsets::b);
  const Arithmetic arithmetic = arithmetic_for(problem.dtype, problem.precision);
  if (std::min(problem.m, problem.n) == 1)
    return problem.dtype == DType::kFloat32 ? CostClass::kCublasVectorFloat : CostClass::kCublasVectorHalf;
  if (a.in_chunks && b.in_chunks && problem.n % vector_width(problem.dtype) == 0)
    return by_arithmetic(CostClass::kCublasFloat, arithmetic);
  if (problem.dtype != DType::kFloat32 && a.in_words && b.in_words && problem.n % 2 == 0)
    return CostClass::kCublasWordsHalf;
  return by_arithmetic(CostClass::kCublasUnalignedFloat, arithmetic);
}

}  // namespace

// It has so many tiles, and ways to split K, that it nearly always fills the card.
Estimate estimate_cublas(const GemmProblem& problem, const Device& device) {
  const CostClass kernel = cublas_class(problem);
  const bool is_vector = std::min(problem.m, problem.n) == 1;
  const auto side = [&](int64_t extent) {
    return static_cast<double>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(extent, is_vector ? 1 : 32, 64)));
  };
  const double rows = side(problem.m), columns = side(problem.n), k = problem.k;
  const double tiles = std::ceil(problem.m / rows) * std::ceil(problem.n / columns) * problem.batch.count;
  const double of_sm = tiles / device.multiprocessors,
               pieces = std::clamp(problem.batch.count > 1 ? 1 : std::min(1 / of_sm, k / 256), 1.0, 64.0);
  Work work = work_of(problem, {}, {1, 1}, false, {kernel, 1, 1, 1});
  const double read = work.memory_bytes / device.multiprocessors;
  work.blocks = 1, work.cluster = pieces > 1.5 ? 2 : 1;
  work.steps = k / pieces / 64, work.products = std::max(of_sm, 1 / pieces) * rows * columns * k;
  work.bytes = read,
  work.awkward_bytes = major_of(problem.m > problem.n ? problem.a : problem.b) == Major::kRow ? read : 0;
  work.outputs = of_sm * rows * columns;
  work.is_ragged = problem.batch.count > 1, work.activates = problem.epilogue.bias.data != nullptr;
  return estimate(work, device);
}

static Estimate estimate_stock_pass(const GemmProblem& problem, int tensors) {
  return estimate_pass(CostClass::kStockPass, static_cast<double>(problem.batch.count * problem.m) *
                                                  problem.n * tensors * element_bytes(problem.dtype));
}

Stock stock_of(const GemmProblem& problem, const Device& device) { return stock_of(problem, {}, device); }

Stock stock_of(const GemmProblem& problem, const SecondProduct& second, const Device& device) {
  const Epilogue& epilogue = problem.epilogue;
  const int passes = (epilogue.activation != Activation::kNone) + (epilogue.scale != 1.0f);
  if (!is_timed(device)) {
    const double products =
        static_cast<double>(problem.batch.count * problem.m) * problem.n * (problem.k + second.k);
    const bool is_exact = arithmetic_for(problem.dtype, problem.precision) == Arithmetic::kSplitFloat32;
    if (products >= kLatencyBoundProducts && problem.m > kMostFewRows && !(is_exact && has_fast_tf32(device)))
      return stock_in_any_case("our portable kernels are not expected to beat cuBLAS on this product");
  }
  if (problem.dtype != DType::kFloat32 && passes == 0 && !second.exists())
    return stock_in_any_case("cuBLAS is as fast on a plain 16-bit product");
  if (!is_timed(device) || is_empty(problem) || problem.k == 0) return {};
  Estimate total = estimate_cublas(problem, device);
  if (passes > 0) total += estimate_stock_pass(problem, 2) * passes;
  if (second.exists())
    total += estimate_cublas(second.in_place_of(problem), device) + estimate_stock_pass(problem, 3);
  return {{"cuBLAS is expected to be about as fast, or faster", total}};
}

}  // namespace fusewright
