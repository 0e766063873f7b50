// A batch of products with one epilogue. Every family that multiplies matrices states its work this way.
#pragma once

#include "block/epilogue.h"
#include "block/operand.h"
#include "runtime/execution.h"

namespace fusewright {

struct BatchOffsets {
  int64_t a = 0;
  int64_t b = 0;
  int64_t output = 0;
};

// The leading dimensions of a product, innermost first.
struct Batch {
  static constexpr int kMaxAxes = kMaxRank - 2;

  int axes = 0;
  int64_t count = 1;
  int64_t sizes[kMaxAxes] = {};
  BatchOffsets strides[kMaxAxes];

  template <class Index>
  FUSEWRIGHT_HOST_DEVICE BatchOffsets offsets(Index index) const {
    BatchOffsets result;
    FUSEWRIGHT_NO_UNROLL
    for (int axis = 0; axis < axes; ++axis) {
      const auto coordinate = static_cast<int64_t>(peel(index, sizes[axis]));
      result.a += coordinate * strides[axis].a;
      result.b += coordinate * strides[axis].b;
      result.output += coordinate * strides[axis].output;
    }
    return result;
  }
};

// output (m x n) = epilogue(a (m x k) times the transpose of b (n x k))
struct GemmProblem {
  DType dtype = DType::kFloat32;
  Precision precision = Precision::kFloat32;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand a;
  Operand b;
  Batch batch;
  Epilogue epilogue;
};

// A second product and bias that join a problem's sums before its epilogue, as in a recurrent step.
struct ExtraTerm {
  int64_t k = 0;
  Operand a;
  Operand b;
  ChannelVector bias;
};

// The second factor of a gated product: output = activation(A B^T + bias) * (A b^T + this bias).
struct UpProjection {
  Operand b;
  ChannelVector bias;
  void* pre_activation = nullptr;  // optional; typed and laid out as the output
};

// The last two axes of `tensor` as rows of K.
inline Operand rows_of(const Tensor& tensor) {
  return {tensor.data, tensor.strides[tensor.rank - 2], tensor.strides[tensor.rank - 1]};
}

// An epilogue that only stores, into the last two axes of `tensor`.
inline Epilogue store_into(const Tensor& tensor) {
  return {.output = tensor.data,
          .row_stride = tensor.strides[tensor.rank - 2],
          .column_stride = tensor.strides[tensor.rank - 1],
          .dtype = tensor.dtype};
}

// Takes the leading axes of `output` as the batch; those of `a` and `b` broadcast to them. Axes that only
// continue the rows of `a` and `output` are folded into m.
void set_batch(GemmProblem& problem, const Tensor& a, const Tensor& b, const Tensor& output);

void enqueue(const GemmProblem& problem, Execution& execution);

void enqueue(const GemmProblem& gate, const UpProjection& up, Execution& execution);

// For a problem without batch or addend.
void enqueue(const GemmProblem& problem, const ExtraTerm& extra, Execution& execution);

}  // namespace fusewright
