#include "torch/layout.h"

#include <algorithm>
#include <array>

namespace fusewright::operators {
namespace {

using Order = std::array<int, kMaxRank>;  // of axes, from the innermost on

Order order_of(int rank, bool is_channels_last) {
  Order order{};
  for (int i = 0; i < rank; ++i) order[i] = rank - 1 - i;
  if (is_channels_last) std::rotate(order.begin(), order.begin() + rank - 2, order.begin() + rank - 1);
  return order;
}

Tensor in_order(Tensor tensor, const Order& order) {
  tensor.data = nullptr;
  uint64_t stride = 1;  // which wraps round only for a tensor that will be refused
  for (int i = 0; i < tensor.rank; ++i) {
    tensor.strides[order[i]] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(tensor.sizes[order[i]], 1);
  }
  return tensor;
}

// By stride. A broadcast axis says nothing of its place, so others move past it.
Order order_by_strides(const Tensor& tensor) {
  Order order = order_of(tensor.rank, false);
  const auto key = [&](int i) { return std::pair(tensor.strides[order[i]], tensor.sizes[order[i]]); };
  for (int next = 1; next < tensor.rank; ++next) {
    for (int moving = next, other = next - 1; other >= 0; --other) {
      if (key(other).first == 0 || key(moving).first == 0) continue;
      if (key(other).first < key(moving).first) break;
      if (key(other) > key(moving)) std::swap(order[other], order[moving]), moving = other;
    }
  }
  return order;
}

}  // namespace

Tensor dense(DType dtype, std::span<const int64_t> sizes, bool is_channels_last) {
  Tensor tensor{nullptr, dtype, static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, tensor.sizes);
  return in_order(tensor, order_of(tensor.rank, is_channels_last));
}

Tensor with_width(const Tensor& tensor, int64_t width) {
  Tensor result = tensor;
  result.sizes[std::max(tensor.rank - 1, 0)] = width;
  return dense(tensor.dtype, sizes_of(result));
}

Tensor like(const Tensor& tensor) {
  Tensor result = in_order(tensor, order_by_strides(tensor));
  if (is_laid_out_as(tensor, result)) std::copy_n(tensor.strides, kMaxRank, result.strides);
  return result;
}

bool looks_channels_last(const Tensor& tensor) {
  if ((tensor.rank != 4 && tensor.rank != 5) || tensor.strides[1] == 0) return false;
  const Order order = order_of(tensor.rank, true);
  int64_t spanned = 0;
  for (const int axis : std::span(order).first(tensor.rank)) {
    if (tensor.sizes[axis] == 0 || tensor.strides[axis] < spanned) return false;
    if (axis == 0 && spanned == tensor.strides[1]) return false;  // single values a sample
    spanned = tensor.strides[axis] * tensor.sizes[axis];
  }
  return true;
}

bool is_laid_out_as(const Tensor& tensor, const Tensor& layout) {
  bool agrees = true;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.sizes[axis] == 0) return true;
    agrees &= tensor.sizes[axis] == 1 || tensor.strides[axis] == layout.strides[axis];
  }
  return agrees;
}

bool has_evenly_spaced_rows(const Tensor& tensor) {
  int64_t next = -1;
  for (int axis = tensor.rank - 2; axis >= 0; --axis) {
    if (tensor.sizes[axis] == 1) continue;
    if (next >= 0 && tensor.strides[axis] != next) return false;
    next = tensor.strides[axis] * tensor.sizes[axis];
  }
  return true;
}

bool may_overlap(const Tensor& first, const Tensor& second) {
  const auto starts_before_end = [](const Tensor& tensor, const Tensor& other) {
    uint64_t elements = 1;
    for (int axis = 0; axis < other.rank; ++axis)
      elements += (other.sizes[axis] - uint64_t{1}) * other.strides[axis];
    return reinterpret_cast<std::uintptr_t>(tensor.data) <
           reinterpret_cast<std::uintptr_t>(other.data) + elements * (other.dtype == DType::kFloat32 ? 4 : 2);
  };
  return first.data && second.data && starts_before_end(first, second) && starts_before_end(second, first);
}

}  // namespace fusewright::operators
