// The shapes and strides that torch would give new tensors. They are Tensors without data.
#pragma once

#include <algorithm>
#include <span>

#include "fusewright/core.h"

namespace fusewright::operators {

Tensor dense(DType dtype, std::span<const int64_t> sizes, bool is_channels_last = false);

inline Tensor dense(DType dtype, std::initializer_list<int64_t> sizes, bool is_channels_last = false) {
  return dense(dtype, std::span(sizes), is_channels_last);
}

inline std::span<const int64_t> sizes_of(const Tensor& tensor) {
  return {tensor.sizes, static_cast<std::size_t>(tensor.rank < 0 ? 0 : tensor.rank)};
}

inline bool is_empty(const Tensor& tensor) { return std::ranges::count(sizes_of(tensor), 0) > 0; }

// Row-major, with the shape of `tensor` but for the last size.
Tensor with_width(const Tensor& tensor, int64_t width);

// As torch.empty_like.
Tensor like(const Tensor& tensor);

// As Tensor.suggest_memory_format.
bool looks_channels_last(const Tensor& tensor);

// Whether the strides agree wherever they matter.
bool is_laid_out_as(const Tensor& tensor, const Tensor& layout);

// Whether one stride leads through all the rows, whatever axes they have.
bool has_evenly_spaced_rows(const Tensor& tensor);

// Whether the ranges of memory that two views span meet.
bool may_overlap(const Tensor& first, const Tensor& second);

}  // namespace fusewright::operators
