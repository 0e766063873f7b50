#include "ops/activation/plan.h"

#include <algorithm>

namespace fusewright {
namespace {

void merge_axes(std::span<const Tensor> tensors, ElementwisePlan& plan) {
  const Tensor& output = tensors[0];
  int order[kMaxRank];
  int axes = 0;
  for (int axis = 0; axis < output.rank; ++axis) {
    if (output.sizes[axis] == 1) continue;
    int place = axes++;
    for (; place > 0 && output.strides[order[place - 1]] > output.strides[axis]; --place)
      order[place] = order[place - 1];
    order[place] = axis;
  }

  for (const int axis : std::span(order, axes)) {
    const int last = plan.rank - 1;
    bool continues_last = plan.rank > 0;
    for (std::size_t i = 0; i < tensors.size() && continues_last; ++i) {
      continues_last = tensors[i].strides[axis] == plan.strides[i][last] * plan.sizes[last];
    }
    if (continues_last) {
      plan.sizes[last] *= output.sizes[axis];
      continue;
    }
    for (std::size_t i = 0; i < tensors.size(); ++i) plan.strides[i][plan.rank] = tensors[i].strides[axis];
    plan.sizes[plan.rank++] = output.sizes[axis];
  }
  if (plan.rank == 0) plan.sizes[plan.rank++] = 1;
}

bool allows_vectors(std::span<const Tensor> tensors, const ElementwisePlan& plan, int width) {
  if (plan.rank > 1 && plan.sizes[0] % width != 0) return false;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (plan.strides[i][0] != 1 || !is_aligned(tensors[i].data, 16)) return false;
    for (int axis = 1; axis < plan.rank; ++axis) {
      if (plan.strides[i][axis] % width != 0) return false;
    }
  }
  return true;
}

}  // namespace

ElementwisePlan plan_elementwise(std::span<const Tensor> tensors) {
  ElementwisePlan plan;
  merge_axes(tensors, plan);
  const int width = vector_width(tensors[0].dtype);
  if (allows_vectors(tensors, plan, width)) {
    plan.width = width;
    plan.tail = static_cast<int>(plan.sizes[0] % width);
    plan.sizes[0] /= width;
    for (auto& strides : plan.strides) strides[0] = width;
  }
  plan.vectors = element_count(tensors[0]) / plan.width;
  return plan;
}

}  // namespace fusewright
