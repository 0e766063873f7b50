#pragma once

#include "block/epilogue.h"
#include "block/vector.cuh"
#include "math/activation.h"

namespace fusewright {

// Evenly spaced rows of an output, of which the first `count` exist.
struct OutputRows {
  int64_t offset;
  int64_t step;
  int count;
};

// Starts a bias on its way, so that the epilogue does not wait for device memory.
template <class T>
__device__ __forceinline__ void prefetch_bias(const Epilogue& epilogue, int64_t column, int64_t end) {
  if (!epilogue.bias.data || column >= end) return;
  asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const T*>(epilogue.bias.data) +
                                                column * epilogue.bias.stride));
}

// Finishes and stores up to kCount neighbouring columns. Their biases are read once, for any number of rows.
// T is the operands' type. Values come as whole rows, one after the other; several at once hide latency.
template <class T, int kCount>
class ColumnWriter {
  struct Unchanged {
    __device__ __forceinline__ void operator()(float*) const {}
  };

 public:
  // The columns from `column` on, as far as they lie before `end`.
  __device__ __forceinline__ ColumnWriter(const Epilogue& epilogue, int64_t column, int64_t end)
      : epilogue_(&epilogue), column_(column), count_(clamp_to(end - column, kCount)) {
    const T* bias = static_cast<const T*>(epilogue.bias.data) + column * epilogue.bias.stride;
    if (!epilogue.bias.data) return;
    if (count_ == kCount && epilogue.bias.stride == 1 && is_aligned(bias, alignof(decltype(bias_)))) {
      bias_ = bias_.load(bias);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i < count_) bias_.elements[i] = bias[i * epilogue.bias.stride];
      }
    }
  }

  __device__ __forceinline__ bool is_empty() const { return count_ == 0; }

  __device__ __forceinline__ void write_row(int64_t matrix_offset, int64_t row, float (&sums)[kCount]) const {
    write_rows(matrix_offset, row, 0, 1, sums);
  }

  // `after_activation(sums)` may change them once more.
  template <int kValues, class Change = Unchanged>
  __device__ __forceinline__ void write_rows(int64_t matrix_offset, int64_t first_row, int row_step, int rows,
                                             float (&sums)[kValues], Change after_activation = {}) const {
    if (epilogue_->addend) {
      const OutputRows of_addend{first_row * epilogue_->addend_stride, row_step * epilogue_->addend_stride,
                                 rows};
      for_each_element<kValues>(of_addend, 1,
                                [&](int i, int64_t offset) { sums[i] += epilogue_->addend[offset]; });
    }
    write(rows_from(matrix_offset, first_row, row_step, rows), sums, after_activation);
  }

  __device__ __forceinline__ OutputRows rows_from(int64_t matrix_offset, int64_t first_row, int row_step,
                                                  int rows) const {
    return {matrix_offset + first_row * epilogue_->row_stride, row_step * epilogue_->row_stride, rows};
  }

  // The part of `write` up to the activation.
  template <int kValues>
  __device__ __forceinline__ void add_bias_and_keep(const OutputRows& rows, float (&sums)[kValues]) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) sums[i] += static_cast<float>(bias_.elements[i % kCount]);
    if (epilogue_->pre_activation) store(epilogue_->pre_activation, rows, sums);
  }

  // For callers that place the rows themselves, as a convolution does its pixels. Takes no addend.
  template <int kValues, class Change = Unchanged>
  __device__ __forceinline__ void write(const OutputRows& rows, float (&sums)[kValues],
                                        Change after_activation = {}) const {
    add_bias_and_keep(rows, sums);
    apply_activation<kIsFloat<T>>(epilogue_->activation, sums);
    after_activation(sums);
    if (const T* factors = static_cast<const T*>(epilogue_->factors)) {
      for_each_element<kValues>(rows, epilogue_->column_stride, [&](int i, int64_t offset) {
        sums[i] *= static_cast<float>(factors[offset]);
      });
    }
#pragma unroll
    for (float& sum : sums) sum *= epilogue_->scale;
    store(epilogue_->output, rows, sums);
  }

 private:
  template <int kValues>
  __device__ __forceinline__ void store(void* base, const OutputRows& rows,
                                        const float (&values)[kValues]) const {
    if (kIsFloat<T> || epilogue_->dtype == DType::kFloat32) {
      store_as(static_cast<float*>(base), rows, values);
    } else {
      store_as(static_cast<T*>(base), rows, values);
    }
  }

  template <int kValues, class Visit>
  __device__ __forceinline__ void for_each_element(const OutputRows& rows, int64_t column_stride,
                                                   Visit visit) const {
#pragma unroll
    for (int row = 0; row < kValues / kCount; ++row) {
      if (row >= rows.count) break;
      int64_t offset = rows.offset + row * rows.step + column_ * column_stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i, offset += column_stride) {
        if (i < count_) visit(row * kCount + i, offset);
      }
    }
  }

  template <class Out, int kValues>
  __device__ __forceinline__ void store_as(Out* base, const OutputRows& rows,
                                           const float (&values)[kValues]) const {
    using Row = Vector<Out, kCount>;
    Out* first = base + rows.offset + column_;
    if (count_ == kCount && epilogue_->column_stride == 1 && is_aligned(first, alignof(Row)) &&
        rows.step % (alignof(Row) / sizeof(Out)) == 0) {
#pragma unroll
      for (int row = 0; row < kValues / kCount; ++row) {
        if (row < rows.count) Row::from_floats(values + row * kCount).store_global(first + row * rows.step);
      }
    } else {
      for_each_element<kValues>(rows, epilogue_->column_stride,
                                [&](int i, int64_t offset) { base[offset] = static_cast<Out>(values[i]); });
    }
  }

  const Epilogue* epilogue_;
  int64_t column_;
  int count_;
  Vector<T, kCount> bias_ = {};
};

}  // namespace fusewright
