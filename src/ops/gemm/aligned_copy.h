// Copies of operands in the layout that the fastest kernels read: dense lines that start on 16-byte
// boundaries and end in zeros.
#pragma once

#include "ops/gemm/problem.h"

namespace fusewright {

// A line of such a copy, in elements. A long one is padded to 128 bytes.
inline int64_t aligned_line(int64_t length, DType dtype) {
  return round_up(length, vector_width(dtype) * (length > 512 ? 8 : 1));
}

inline int64_t aligned_bytes(int64_t rows, int64_t k, Major major, DType dtype) {
  return (major == Major::kK ? rows * aligned_line(k, dtype) : k * aligned_line(rows, dtype)) *
         element_bytes(dtype);
}

// All that one launch copies. Each has fewer than 2^31 chunks.
struct AlignedCopies {
  static constexpr int kMost = 4, kBatchAxes = 2, kThreads = 256, kChunksOfThread = 4;

  struct Copy {
    const void* source;
    void* target;
    int64_t line_stride;  // of the source, like the next two
    int64_t position_stride;
    int64_t matrix_strides[kBatchAxes];
    int length;
    Divisor chunks;  // of a line of the target
    Divisor lines;
    Divisor inner_matrices;
    uint32_t all_lines;
    uint32_t blocks;

    // Whether neighbouring threads take neighbouring lines, because those are closer in the source.
    FUSEWRIGHT_HOST_DEVICE bool transposes() const { return line_stride == 1 && position_stride != 1; }
  };

  DType dtype;
  int count = 0;
  Copy copies[kMost];

  // Points `operand`, and its strides in `batch`, at a copy in memory from `scratch`.
  void add(Operand& operand, int64_t rows, int64_t k, Major major, Batch& batch, int64_t BatchOffsets::* side,
           Execution::Scratch& scratch) {
    const bool k_major = major == Major::kK;
    const int64_t length = k_major ? k : rows, lines = k_major ? rows : k, line = aligned_line(length, dtype);
    Copy& copy = copies[count++] = {.source = operand.data,
                                    .line_stride = k_major ? operand.row_stride : operand.k_stride,
                                    .position_stride = k_major ? operand.k_stride : operand.row_stride,
                                    .length = static_cast<int>(length),
                                    .chunks = line / vector_width(dtype),
                                    .lines = lines};
    int64_t matrices = 1;
    for (int axis = 0; axis < batch.axes; ++axis) {
      int64_t& stride = batch.strides[axis].*side;
      if (stride == 0) continue;
      copy.matrix_strides[axis] = stride;
      stride = matrices * lines * line;
      matrices *= batch.sizes[axis];
      if (axis == 0) copy.inner_matrices = matrices;
    }
    copy.all_lines = static_cast<uint32_t>(matrices * lines);
    const int64_t of_line =
        copy.transposes() ? round_up(copy.chunks.value(), kChunksOfThread) : copy.chunks.value();
    copy.blocks = static_cast<uint32_t>(ceil_div(copy.all_lines * of_line, kThreads * kChunksOfThread));
    copy.target = scratch.take_bytes(matrices * lines * line * element_bytes(dtype));
    operand = {copy.target, k_major ? line : 1, k_major ? 1 : line};
  }
};

void launch_aligned_copies(const AlignedCopies& copies, const Execution& execution);

}  // namespace fusewright
