// The two operands of a product, both seen as rows of length K:  C[i, j] = sum over k of A[i, k] * B[j, k].
#pragma once

#include "runtime/tensor.h"

namespace fusewright {

struct Operand {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t k_stride = 0;
};

// Element (row, k) of the matrix that starts `offset` elements on.
template <class T>
FUSEWRIGHT_HOST_DEVICE inline const T* corner_of(const Operand& operand, int64_t offset, int64_t row,
                                                 int64_t k) {
  return static_cast<const T*>(operand.data) + offset + row * operand.row_stride + k * operand.k_stride;
}

// The direction, if any, in which a float32 operand is made of whole, aligned 16-byte vectors.
enum class Vectors { kNone, kAlongK, kAcrossLines };

// Some lines of a float32 operand, from the start of a piece of K on.
struct Lines {
  const Operand& operand;
  const float* corner;
  int count;
  Vectors vectors;

  FUSEWRIGHT_HOST_DEVICE const float& at(int line, int k) const {
    return corner[line * operand.row_stride + k * operand.k_stride];
  }
};

enum class Side { kA, kB };

// Which index moves fastest in memory.
enum class Major { kK, kRow };

FUSEWRIGHT_HOST_DEVICE constexpr Major major_of(const Operand& operand) {
  if (operand.k_stride == 1 || operand.row_stride == 1)
    return operand.k_stride == 1 ? Major::kK : Major::kRow;
  return operand.k_stride <= operand.row_stride ? Major::kK : Major::kRow;
}

// How two tiles are multiplied on tensor cores.
enum class Arithmetic { kSplitFloat32, kTf32, kFloat16, kBFloat16 };

// Up to this many terms, plain float32 makes so few roundings that split float32 is not as accurate.
inline constexpr int kLongestUnsplitSum = 16;

constexpr Arithmetic arithmetic_for(DType dtype, Precision precision) {
  if (dtype == DType::kFloat16) return Arithmetic::kFloat16;
  if (dtype == DType::kBFloat16) return Arithmetic::kBFloat16;
  return precision == Precision::kTf32 ? Arithmetic::kTf32 : Arithmetic::kSplitFloat32;
}

template <class Body>
void dispatch_arithmetic(Arithmetic arithmetic, Body body) {
  switch (arithmetic) {
    case Arithmetic::kSplitFloat32: return body.template operator()<Arithmetic::kSplitFloat32>();
    case Arithmetic::kTf32: return body.template operator()<Arithmetic::kTf32>();
    case Arithmetic::kFloat16: return body.template operator()<Arithmetic::kFloat16>();
    case Arithmetic::kBFloat16: return body.template operator()<Arithmetic::kBFloat16>();
  }
}

}  // namespace fusewright
