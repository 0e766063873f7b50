// The products of two matrices, or of batches of them.
#include <algorithm>

#include "fusewright/gemm.h"
#include "ops/activation/plan.h"
#include "ops/gemm/problem.h"
#include "planner/cost_class.h"
#include "runtime/entry.h"

namespace fusewright {

struct AddmmProblem {
  AddmmArgs args;  // with the addend in the output's shape
  GemmProblem product;
  bool has_second_pass;
};

namespace {

GemmProblem product_of(const Tensor& a, const Tensor& b, const Tensor& output, Precision precision) {
  GemmProblem problem{.dtype = a.dtype,
                      .precision = precision,
                      .m = size_from_end(a, 2),
                      .n = size_from_end(b, 1),
                      .k = size_from_end(a, 1),
                      .a = rows_of(a),
                      .b = transposed(rows_of(b)),
                      .epilogue = store_into(output)};
  set_batch(problem, a, b, output);
  return problem;
}

template <class Args>
GemmProblem describe_product(const Args& args) {
  check_precision(args.precision);
  const Argument a = Argument::required("a", args.a).has_rank(2, kMaxRank);
  Argument::required("b", args.b).has_rank(2, kMaxRank).has_type_of(a);
  require(size_from_end(args.a, 1) == size_from_end(args.b, 2), "a of shape ", args.a, " and b of shape ",
          args.b, " cannot be multiplied");

  const int rank = std::max(args.a.rank, args.b.rank);
  int64_t sizes[kMaxRank];
  sizes[rank - 1] = size_from_end(args.b, 1);
  sizes[rank - 2] = size_from_end(args.a, 2);
  for (int position = 3; position <= rank; ++position) {
    const int64_t of_a = size_from_end(args.a, position), of_b = size_from_end(args.b, position);
    require(of_a == of_b || of_a == 1 || of_b == 1, "the leading dimensions of a ", args.a, " and b ", args.b,
            " do not broadcast");
    sizes[rank - position] = of_a == 1 ? of_b : of_a;
  }
  Argument::required("output", args.output).has_shape(std::span(sizes, rank)).has_type_of(a).is_writable();
  return product_of(args.a, args.b, args.output, args.precision);
}

Tensor broadcast_to(const Tensor& addend, const Tensor& output) {
  Tensor result = output;
  result.data = addend.data;
  for (int position = 1; position <= std::max(addend.rank, output.rank); ++position) {
    const int64_t size = size_from_end(addend, position);
    require(position <= output.rank && (size == 1 || size == size_from_end(output, position)),
            "addend of shape ", addend, " does not broadcast to the product's, ", output);
    result.strides[output.rank - position] = size == 1 ? 0 : addend.strides[addend.rank - position];
  }
  return result;
}

AddmmProblem describe_addmm(const AddmmArgs& given) {
  checked_activation(given.activation);
  AddmmProblem problem{given, describe_product(given)};
  auto& [args, product, has_second_pass] = problem;
  Argument::optional("addend", args.addend).has_type_of(Argument::required("a", args.a));
  require(!args.accumulates || !is_present(args.addend), "a call that accumulates takes no addend");
  if (is_present(args.addend)) args.addend = broadcast_to(args.addend, args.output);
  if (args.accumulates) args.addend = args.output;
  if (args.beta == 0)
    args.addend = {}, args.accumulates = false;  // as in BLAS, even a NaN then counts for nothing

  const Tensor& addend = args.addend;
  const bool is_bias = is_present(addend) && !args.accumulates && args.alpha == args.beta &&
                       std::all_of(addend.strides, addend.strides + addend.rank - 1, std::logical_not{});
  has_second_pass =
      (is_present(addend) && !is_bias) || (args.alpha != 1 && args.activation != Activation::kNone);
  require(!has_second_pass || args.a.dtype == DType::kFloat32,
          "only float32 takes such an addend or factors");
  product.epilogue.scale = args.alpha;
  if (has_second_pass) return problem;
  product.epilogue.activation = {args.activation, args.negative_slope};
  if (is_bias) product.epilogue.bias = {addend.data, addend.strides[addend.rank - 1], addend.dtype};
  return problem;
}

Estimate estimate_passes(const Tensor& output, int tensors) {
  return estimate_pass(CostClass::kStockPass, 4.0 * tensors * element_count(output));
}

}  // namespace

static void enqueue(const AddmmProblem& problem, Execution& execution) {
  if (!problem.has_second_pass) return enqueue(problem.product, execution);
  const AddmmArgs& args = problem.args;
  Execution::Scratch scratch(execution);
  Tensor sums = args.output;
  if (args.accumulates) {
    int64_t count = 1;
    for (int axis = sums.rank - 1; axis >= 0; --axis) sums.strides[axis] = count, count *= sums.sizes[axis];
    sums.data = scratch.take<float>(count);
  }
  GemmProblem product = product_of(args.a, args.b, sums, args.precision);
  product.epilogue.scale = args.alpha;
  enqueue(product, execution);
  execution.expect([&] { return estimate_passes(sums, 3); });
  enqueue(ActivationProblem{.activation = {args.activation, args.negative_slope},
                            .tensors = {args.output, sums, args.addend},
                            .addend_factor = is_present(args.addend) ? args.beta : 0},
          execution);
}

// cuBLAS applies both factors itself, to a copy of the addend.
static Stock stock_of(const AddmmProblem& problem, const Device& device) {
  GemmProblem product = problem.product;
  product.epilogue.scale = 1, product.epilogue.activation = Activation::kNone;
  Stock stock = stock_of(product, device);
  if (stock && is_timed(device) && problem.has_second_pass)
    stock->estimate += estimate_passes(problem.args.output, problem.args.accumulates ? 1 : 3);
  return stock;
}

constexpr Entry kMatmul{"matmul", describe_product<MatmulArgs>, offsetof(MatmulArgs, a)};
constexpr Entry kAddmm{"addmm", describe_addmm, offsetof(AddmmArgs, a)};

Status query(const MatmulArgs& args, const Context& context, Plan& plan) {
  return kMatmul.query(args, context, plan);
}
Status matmul(const MatmulArgs& args, const Context& context) { return kMatmul.run(args, context); }

Status query(const AddmmArgs& args, const Context& context, Plan& plan) {
  return kAddmm.query(args, context, plan);
}
Status addmm(const AddmmArgs& args, const Context& context) { return kAddmm.run(args, context); }

}  // namespace fusewright
