#include <cfloat>
#include <numbers>

#include "fusewright/attention.h"
#include "ops/attention/problem.h"
#include "runtime/entry.h"

namespace fusewright {
namespace {

constexpr int64_t kMaxExtent = 1 << 28;

Matrices matrices_of(const Tensor& tensor) {
  if (!is_present(tensor)) return {};
  const int64_t* strides = tensor.strides;
  if (tensor.rank == 3) return {static_cast<float*>(tensor.data), strides[0], strides[1], strides[2], 0, 1};
  bool is_in_vectors = strides[3] == 1 && tensor.sizes[3] % 4 == 0 && is_aligned(tensor.data, 16);
  for (int axis = 0; axis < 3; ++axis) is_in_vectors &= tensor.sizes[axis] == 1 || strides[axis] % 4 == 0;
  return {static_cast<float*>(tensor.data),  strides[0],   strides[1], strides[2], strides[3],
          static_cast<int>(tensor.sizes[3]), is_in_vectors};
}

template <class Args>
AttentionProblem describe_operands(const Args& args, bool is_backward) {
  const Argument query = Argument::required("query", args.query).has_rank(4);
  require(args.query.dtype == DType::kFloat32, "query is ", args.query.dtype, ", but must be float32");
  const Argument key = Argument::required("key", args.key).has_rank(4).has_type_of(query),
                 value = Argument::required("value", args.value).has_rank(4).has_type_of(query);
  const int64_t samples = args.query.sizes[0], heads = args.query.sizes[1], queries = args.query.sizes[2],
                width = args.query.sizes[3], families = args.key.sizes[1], keys = args.key.sizes[2],
                value_width = args.value.sizes[3], padded_queries = round_up(queries, 32);
  key.has_shape({samples, families, keys, width}), value.has_shape({samples, families, keys, value_width});
  require(families > 0 && heads > 0 && heads % families == 0, "the heads of query ", args.query,
          " must be a multiple of those of key ", args.key);
  require(queries > 0 && keys > 0 && width > 0 && value_width > 0, "query ", args.query, " and value ",
          args.value, " may only be empty of samples");
  require(std::max(width, value_width) <= kMaxHeadSize, "a head's size must be at most ", kMaxHeadSize,
          ", but query has shape ", args.query, " and value ", args.value);
  require(std::max(heads * round_up(queries, 64), keys) <= kMaxExtent, "query ", args.query, " or key ",
          args.key, " has too many rows: the limit is 2^28 a sample");
  Argument::optional("mask", args.mask).has_shape({samples, heads, queries, keys}).has_type_of(query);
  const Argument results[] = {
      Argument::required("output", args.output).has_shape({samples, heads, queries, value_width}),
      Argument::optional("saved", args.saved).has_shape({samples, heads, queries, kAttentionSavedValues}),
      Argument::optional("log_sum_exp", args.log_sum_exp).has_shape({samples, heads, padded_queries})};
  for (const Argument& result : results)
    is_backward ? result.has_type_of(query) : result.has_type_of(query).is_writable();
  const int kept = is_present(args.saved) + is_present(args.log_sum_exp);
  require(kept <= 1 && kept >= is_backward, "give ", is_backward ? "" : "at most ",
          "one of saved and log_sum_exp");
  return {.samples = samples,
          .families = static_cast<int>(families),
          .members = static_cast<int>(heads / families),
          .queries = static_cast<int>(queries),
          .keys = static_cast<int>(keys),
          .scale = args.scale,
          .is_causal = args.is_causal,
          .query = matrices_of(args.query),
          .key = matrices_of(args.key),
          .value = matrices_of(args.value),
          .mask = matrices_of(args.mask),
          .output = matrices_of(args.output),
          .statistics = matrices_of(is_present(args.saved) ? args.saved : args.log_sum_exp),
          .padded_queries = static_cast<int>(is_present(args.saved) ? queries : padded_queries),
          .is_backward = is_backward};
}

AttentionProblem describe(const AttentionArgs& args) {
  AttentionProblem problem = describe_operands(args, false);
  problem.lowest_score = args.lowest_is_masked ? -FLT_MAX / std::numbers::log2e_v<float> : -FLT_MAX;
  return problem;
}

AttentionProblem describe_backward(const AttentionBackwardArgs& args) {
  AttentionProblem problem = describe_operands(args, true);
  const Argument query = Argument::required("query", args.query);
  Argument::required("grad_output", args.grad_output).has_shape(shape(args.output)).has_type_of(query);
  const auto gradient = [&](const char* name, const Tensor& tensor, const Tensor& of) {
    Argument::optional(name, tensor).has_shape(shape(of)).has_type_of(query).is_writable();
    return matrices_of(tensor);
  };
  problem.grad_output = matrices_of(args.grad_output);
  problem.grad_query = gradient("grad_query", args.grad_query, args.query);
  problem.grad_key = gradient("grad_key", args.grad_key, args.key);
  problem.grad_value = gradient("grad_value", args.grad_value, args.value);
  return problem;
}

constexpr Entry kAttention{"attention", describe, offsetof(AttentionArgs, query)};
constexpr Entry kBackward{"attention_backward", describe_backward, offsetof(AttentionBackwardArgs, query)};

}  // namespace

Status query(const AttentionArgs& args, const Context& context, Plan& plan) {
  return kAttention.query(args, context, plan);
}

Status attention(const AttentionArgs& args, const Context& context) { return kAttention.run(args, context); }

Status query(const AttentionBackwardArgs& args, const Context& context, Plan& plan) {
  return kBackward.query(args, context, plan);
}

Status attention_backward(const AttentionBackwardArgs& args, const Context& context) {
  return kBackward.run(args, context);
}

}  // namespace fusewright
