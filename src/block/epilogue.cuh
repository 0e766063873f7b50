#pragma once

#include "block/epilogue.h"
#include "block/vector.cuh"
#include "math/activation.h"

namespace fusewright {

// Finishes and stores up to kCount neighbouring columns, row after row. Their biases are read once.
// T is the operands' type.
template <class T, int kCount>
class ColumnWriter {
 public:
  // The columns from `column` on, as far as they lie before `end`.
  __device__ __forceinline__ ColumnWriter(const Epilogue& epilogue, int64_t column, int64_t end)
      : epilogue_(epilogue), column_(column), count_(clamp_to(end - column, kCount)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      bias_[i] = i < count_ ? load_channel<T>(epilogue.bias, column + i, 0.0f) : 0.0f;
  }

  __device__ __forceinline__ bool is_empty() const { return count_ == 0; }

  __device__ __forceinline__ void write_row(int64_t matrix_offset, int64_t row, float (&sums)[kCount]) const {
    if (epilogue_.addend) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (i < count_) sums[i] += epilogue_.addend[row * epilogue_.addend_stride + column_ + i];
      }
    }
    write_at(matrix_offset + row * epilogue_.row_stride, sums);
  }

  // For rows that are not evenly spaced, such as the pixels of a convolution.
  __device__ __forceinline__ void write_at(int64_t row_offset, float (&sums)[kCount]) const {
    const int64_t offset = row_offset + column_ * epilogue_.column_stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += bias_[i];
    if (epilogue_.pre_activation) store(epilogue_.pre_activation, offset, sums);
    apply_activation<kIsFloat<T>>(epilogue_.activation, sums);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= epilogue_.scale;
    store(epilogue_.output, offset, sums);
  }

 private:
  __device__ __forceinline__ void store(void* base, int64_t offset, const float (&values)[kCount]) const {
    if (kIsFloat<T> || epilogue_.dtype == DType::kFloat32) {
      store_strided(static_cast<float*>(base) + offset, epilogue_.column_stride, values, count_);
    } else {
      store_strided(static_cast<T*>(base) + offset, epilogue_.column_stride, values, count_);
    }
  }

  const Epilogue& epilogue_;
  int64_t column_;
  int count_;
  float bias_[kCount];
};

}  // namespace fusewright
