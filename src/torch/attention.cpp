// Stock has a fused kernel and a plain formula, which differ in the layout of the result, in what they keep
// for backward, and in whether the lowest float masks. `as_fused` says which of them to follow.
#include "torch/attention.h"

namespace fusewright::operators {
namespace {

#define OPERANDS "Tensor query, Tensor key, Tensor value, Tensor? mask"
#define OPTIONS "bool is_causal, float? scale, bool as_fused"

template <bool kTrains>
struct Attention {
  static constexpr const char* kSchema =
      kTrains ? "(" OPERANDS ", " OPTIONS ") -> (Tensor, Tensor)" : "(" OPERANDS ", " OPTIONS ") -> Tensor";
  AttentionOperands operands;
  bool is_causal;
  OptionalReal scale;
  bool as_fused;

  void describe(LibraryCall& call) const {
    auto& args = call.start(attention);
    operands.set(args, call, is_causal, scale), args.lowest_is_masked = as_fused;
    call.add_result(args.output, heads_like(args.query, args.value.sizes[3], as_fused));
    if (kTrains && as_fused) call.add_result(args.log_sum_exp, log_sum_exp_for(args.query));
    if (kTrains && !as_fused)
      call.add_result(args.saved, heads_like(args.query, kAttentionSavedValues, false));
  }

  stock::Arrays stock() const
    requires(!kTrains)
  {
    const auto& [query, key, value, mask] = operands;
    return {stock::call("aten::scaled_dot_product_attention", "", stock::of(query), stock::of(key),
                        stock::of(value), stock::if_any(mask), 0.0, is_causal,
                        scale.exists ? std::optional(scale.value) : std::nullopt,
                        layout_of(query).sizes[1] != layout_of(key).sizes[1])};
  }
};

struct Backward {
  static constexpr char kSchema[] = "(Tensor grad, " OPERANDS ", Tensor output, Tensor statistics, " OPTIONS
                                    ", bool[] needs) -> (Tensor, Tensor, Tensor)";
  Handle grad;
  AttentionOperands operands;
  Handle output, statistics;
  bool is_causal;
  OptionalReal scale;
  bool as_fused;
  Needs needs;

  void describe(LibraryCall& call) const {
    auto& args = call.start(attention_backward);
    operands.set(args, call, is_causal, scale);
    args.grad_output = call.view("grad", grad), args.output = call.view("output", output);
    (as_fused ? args.log_sum_exp : args.saved) = call.view("statistics", statistics);
    const auto layout = [&](const Tensor& of) { return heads_like(of, of.sizes[3], as_fused); };
    call.add_result(args.grad_query, layout(args.query), needs[0]);
    call.add_result(args.grad_key, layout(args.key), needs[1]);
    call.add_result(args.grad_value, layout(args.value), needs[2]);
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define<Attention<false>>("attention"),
    &define<Attention<true>>("attention_training"),
    &define<Backward>("attention_backward"),
};

}  // namespace
}  // namespace fusewright::operators
