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

// How many different matrices one side of the batch has.
inline int64_t distinct_matrices(const Batch& batch, int64_t BatchOffsets::* side) {
  int64_t count = 1;
  for (int axis = 0; axis < batch.axes; ++axis) count *= batch.strides[axis].*side ? batch.sizes[axis] : 1;
  return count;
}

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
  bool has_settled_b = false;  // and bias: the kernel before is this call's own, and does not write them
};

inline bool is_empty(const GemmProblem& problem) {
  return problem.m == 0 || problem.n == 0 || problem.batch.count == 0;
}

// The same product with the roles of A and B exchanged. The epilogue is left as it is.
inline GemmProblem with_operands_swapped(GemmProblem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b);
  problem.has_settled_b = false;
  for (BatchOffsets& strides : problem.batch.strides) std::swap(strides.a, strides.b);
  return problem;
}

// The same results as a product of the transposes, for an epilogue without bias or addend.
inline GemmProblem transposed(GemmProblem problem) {
  std::swap(problem.epilogue.row_stride, problem.epilogue.column_stride);
  return with_operands_swapped(problem);
}

// A second product and bias, which meet a problem's own before its output is written.
struct SecondProduct {
  enum class Role {
    kNone,
    kTerm,    // output = epilogue(A B^T + a b^T + bias), as in a recurrent step; for a problem without batch
    kFactor,  // output = epilogue(A B^T) * (A b^T + bias), as in a gated product; B is one matrix
  };

  Role role = Role::kNone;
  int64_t k = 0;  // this and `a` only for a term
  Operand a;
  Operand b;
  ChannelVector bias;
  void* pre_activation = nullptr;  // optional, for a factor; typed and laid out as the output

  FUSEWRIGHT_HOST_DEVICE bool exists() const { return role != Role::kNone; }
  FUSEWRIGHT_HOST_DEVICE bool is_term() const { return role == Role::kTerm; }
  FUSEWRIGHT_HOST_DEVICE bool is_factor() const { return role == Role::kFactor; }

  static SecondProduct term(int64_t k, const Operand& a, const Operand& b, const ChannelVector& bias = {}) {
    return {Role::kTerm, k, a, b, bias};
  }

  // `problem` with this product's operands.
  GemmProblem in_place_of(GemmProblem problem) const {
    if (is_term()) problem.k = k, problem.a = a;
    problem.b = b;
    return problem;
  }
};

inline Operand transposed(const Operand& operand) {
  return {operand.data, operand.k_stride, operand.row_stride};
}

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
void enqueue(const GemmProblem& problem, const SecondProduct& second, Execution& execution);

// How long `enqueue` keeps the GPU busy.
Estimate estimate(const GemmProblem& problem, const Device& device);

// Likewise for cuBLAS, with no epilogue but a bias.
Estimate estimate_cublas(const GemmProblem& problem, const Device& device);

Stock stock_of(const GemmProblem& problem, const Device& device);
Stock stock_of(const GemmProblem& problem, const SecondProduct& second, const Device& device);

}  // namespace fusewright
