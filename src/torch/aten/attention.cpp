// aten's fused attention for float32. Its statistics are stock's, so that either may run the other's
// backward.
#include "torch/attention.h"

namespace fusewright::operators {
namespace {

// What stock refuses is left to it.
template <class Args>
void decline_unless_usual(const Args& args, LibraryCall& call, double dropout) {
  if (dropout != 0) call.decline("only stock draws its masks for dropout");
  for (const Tensor* tensor : {&args.query, &args.key, &args.value}) {
    if (tensor->sizes[1] != args.query.sizes[1] || tensor->strides[3] != 1 || tensor->sizes[3] % 4 != 0)
      call.decline("stock's fused kernel does not take these heads");
  }
}

struct Forward {
  static constexpr char kSchema[] =
      "(Tensor query, Tensor key, Tensor value, Tensor? mask, bool keeps, float dropout, bool is_causal, "
      "float? scale)";
  AttentionOperands operands;
  bool keeps;
  double dropout;
  bool is_causal;
  OptionalReal scale;

  void describe(LibraryCall& call) const {
    auto& args = call.start(attention);
    operands.set(args, call, is_causal, scale), args.lowest_is_masked = true;
    decline_unless_usual(args, call, dropout);
    call.add_result(args.output, heads_like(args.query, args.value.sizes[3], true));
    if (keeps) {
      call.add_result(args.log_sum_exp, log_sum_exp_for(args.query));
    } else {
      call.add_unwritten_result(dense(DType::kFloat32, {args.query.sizes[0], args.query.sizes[1], 0}));
    }
    call.add_generator_state(), call.add_generator_state();  // its seed and its offset
  }
};

struct Backward {
  static constexpr char kSchema[] =
      "(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor output, Tensor "
      "log_sum_exp, "
      "Tensor? seed, Tensor? offset, float dropout, bool[] needs, bool is_causal, float? scale)";
  Handle grad;
  AttentionOperands operands;
  Handle output, log_sum_exp, seed, offset;
  double dropout;
  Needs needs;
  bool is_causal;
  OptionalReal scale;

  void describe(LibraryCall& call) const {
    auto& args = call.start(attention_backward);
    operands.set(args, call, is_causal, scale);
    decline_unless_usual(args, call, dropout);
    if (operands.mask && needs[3]) call.decline("the mask needs a gradient");
    args.grad_output = call.view("grad", grad), args.output = call.view("output", output);
    args.log_sum_exp = call.view("log_sum_exp", log_sum_exp);
    const auto layout = [&](const Tensor& of) { return heads_like(of, of.sizes[3], true); };
    call.add_optional_result(args.grad_query, layout(args.query), needs[0]);
    call.add_optional_result(args.grad_key, layout(args.key), needs[1]);
    call.add_optional_result(args.grad_value, layout(args.value), needs[2]);
    call.add_optional_result(args.mask, {}, false);
  }
};

[[maybe_unused]] const Operator* const kOperators[] = {
    &define_private<Forward>("aten::_scaled_dot_product_efficient_attention"),
    &define_private<Backward>("aten::_scaled_dot_product_efficient_attention_backward"),
};

}  // namespace
}  // namespace fusewright::operators
