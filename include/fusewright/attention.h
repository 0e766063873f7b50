#pragma once

#include "fusewright/core.h"

namespace fusewright {

inline constexpr int kMaxHeadSize = 128;

// What forward keeps for backward is this many float32 values a query. Their meaning is private.
inline constexpr int kAttentionSavedValues = 2;

// output = softmax(scale * query key^T + mask) value
//
// All tensors are float32, with any strides. E and F are at most kMaxHeadSize, and H is a multiple of G. A
// query whose keys are all masked gives zeros. Only Hopper has kernels: elsewhere the plan's route is
// kNoRoute.
struct AttentionArgs {
  std::size_t struct_size = sizeof(AttentionArgs);
  float scale = 1.0f;
  bool is_causal = false;  // query i then sees the keys up to i
  bool lowest_is_masked =
      false;      // a mask under -2.35e38 then counts as -infinity, as in PyTorch's fused kernel
  Tensor query;   // (N, H, L, E)
  Tensor key;     // (N, G, S, E)
  Tensor value;   // (N, G, S, F)
  Tensor mask;    // (N, H, L, S), optional; strides of 0 broadcast it
  Tensor output;  // (N, H, L, F)
  Tensor saved;   // (N, H, L, kAttentionSavedValues), optional
  // What PyTorch's fused kernel keeps in its place. It is smaller, and rounded.
  Tensor log_sum_exp;  // (N, H, L rounded up to 32), optional
};

FUSEWRIGHT_API Status query(const AttentionArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status attention(const AttentionArgs& args, const Context& context);

// The gradients of `attention`. Fields without `grad_` are those of the forward call. It needs either `saved`
// or `log_sum_exp`.
struct AttentionBackwardArgs {
  std::size_t struct_size = sizeof(AttentionBackwardArgs);
  float scale = 1.0f;
  bool is_causal = false;
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor mask;
  Tensor output;
  Tensor saved;
  Tensor log_sum_exp;
  Tensor grad_output;
  Tensor grad_query;  // optional
  Tensor grad_key;    // optional
  Tensor grad_value;  // optional
};

FUSEWRIGHT_API Status query(const AttentionBackwardArgs& args, const Context& context, Plan& plan);
FUSEWRIGHT_API Status attention_backward(const AttentionBackwardArgs& args, const Context& context);

// The route of a call that this card has no kernel for.
inline constexpr char kNoRoute[] = "none";

}  // namespace fusewright
