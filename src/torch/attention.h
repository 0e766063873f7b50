// What our operators of attention and aten's share.
#pragma once

#include <cmath>

#include "math/integer.h"
#include "torch/registry.h"

namespace fusewright::operators {

// With the shape of `tensor`, and a token's heads together if `interleaves`, as PyTorch's fused kernel has
// them.
inline Tensor heads_like(const Tensor& tensor, int64_t width, bool interleaves) {
  const int64_t samples = tensor.sizes[0], heads = tensor.sizes[1], tokens = tensor.sizes[2];
  if (!interleaves) return dense(tensor.dtype, {samples, heads, tokens, width});
  Tensor layout = dense(tensor.dtype, {samples, tokens, heads, width});
  std::swap(layout.sizes[1], layout.sizes[2]), std::swap(layout.strides[1], layout.strides[2]);
  return layout;
}

inline Tensor log_sum_exp_for(const Tensor& query) {
  return dense(query.dtype, {query.sizes[0], query.sizes[1], round_up(query.sizes[2], 32)});
}

struct AttentionOperands {
  Handle query, key, value, mask;

  template <class Args>
  void set(Args& args, LibraryCall& call, bool is_causal, OptionalReal scale) const {
    args.query = call.view("query", query), args.key = call.view("key", key);
    args.value = call.view("value", value), args.mask = call.view("mask", mask);
    const int64_t width = args.query.sizes[3];
    args.is_causal = is_causal, args.scale = scale.exists ? scale.value : 1 / std::sqrt(width);
    if (args.query.dtype != DType::kFloat32) call.decline("stock has faster kernels for 16-bit attention");
    if (std::max(width, args.value.sizes[3]) > kMaxHeadSize)
      call.decline("a head has more than 128 channels");
    if (is_empty(args.query) || is_empty(args.value)) call.decline("it is empty");
    const int64_t scores[] = {args.query.sizes[0], args.query.sizes[1], args.query.sizes[2],
                              args.key.sizes[2]};
    for (int axis = 0; axis < 4 && args.mask.rank == 4; ++axis) {
      if (args.mask.sizes[axis] == 1) args.mask.sizes[axis] = scores[axis], args.mask.strides[axis] = 0;
    }
  }
};

}  // namespace fusewright::operators
