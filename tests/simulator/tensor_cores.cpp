// mma and wgmma. A warp computes 16 rows. Its products are exact, and each sum is truncated once.
#include <cstring>

#include "machine.h"
#include "tensor_map.h"
#include "types.h"

namespace simulator {
namespace {

constexpr int kRows = 16, kMostColumns = 256, kMostDepth = 16;

// Each is (k, row or column).
template <int kWidth>
using Matrix = double[kMostDepth][kWidth];

struct Product {
  Type sum, factor;
  int columns, depth;

  explicit Product(const Statement& statement)
      : sum(types_in(statement.words)[0]), factor(types_in(statement.words)[1]) {
    for (const std::string& word : statement.words) std::sscanf(word.c_str(), "m%*dn%dk%d", &columns, &depth);
  }

  double value(uint64_t word) const { return factor.real(factor.bits == 32 ? word & ~0x1fff : word); }

  // A register has the neighbours along K that fit 32 bits, and `row_halves` of them alternate between rows.
  template <int kWidth>
  void read_registers(Matrix<kWidth>& matrix, Warp& warp, const Operand& operand, int row_halves) const {
    const int together = factor.bits == 16 ? 2 : 1;
    for (std::size_t i = 0; i < operand.slots.size(); ++i) {
      for (int lane = 0; lane < kWarpSize; ++lane) {
        for (int part = 0; part < together; ++part)
          matrix[(i / row_halves * 4 + lane % 4) * together + part][lane / 4 + i % row_halves * 8] =
              value(warp[operand.slots[i]][lane] >> 16 * part);
      }
    }
  }

  template <int kWidth>
  void read_shared(Matrix<kWidth>& matrix, const Warp& warp, uint64_t descriptor, int first, int count,
                   bool is_k_major) const {
    const auto field = [&](int shift) -> uint32_t { return (descriptor >> shift & 0x3fff) * 16; };
    const uint32_t start = warp.block->rank << kRankShift | field(0), leading = field(16), stride = field(32);
    const int bytes = factor.bits / 8, line = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16,
              of_chunk = 16 / bytes;
    for (int row = first; row < first + count; row += is_k_major ? 1 : of_chunk) {
      for (int k = 0; k < depth; k += is_k_major ? of_chunk : 1) {
        const uint32_t offset =
            is_k_major   ? row / 8 * stride + row % 8 * line + k / of_chunk * (line == 16 ? leading : 16)
            : line == 16 ? k / 8 * leading + k % 8 * line + row / of_chunk * stride
                         : k / 8 * stride + k % 8 * line + row * bytes / line * leading + row * bytes % line;
        const uint8_t* chunk = warp.shared(swizzled(start + offset, line), 16, 16);
        for (int i = 0; i < of_chunk; ++i) {
          const uint32_t word = bytes == 2 ? reinterpret_cast<const uint16_t*>(chunk)[i]
                                           : reinterpret_cast<const uint32_t*>(chunk)[i];
          matrix[k + is_k_major * i][row - first + !is_k_major * i] = value(word);
        }
      }
    }
  }

  uint64_t truncated(double exact) const {
    if (sum.bits == 64 || std::isnan(exact)) return sum.word(exact);
    const float nearest = exact;
    return std::bit_cast<uint32_t>(nearest) -
           (std::isfinite(nearest) & (std::abs(nearest) > std::abs(exact)));
  }

  void accumulate(Warp& warp, const Matrix<kRows>& a, const Matrix<kMostColumns>& b, const Operand& results,
                  const Operand* addends) const {
    for (int row = 0; row < kRows; ++row) {
      double sums[kMostColumns];
      std::fill_n(sums, columns, 0.0);
      for (int k = 0; k < depth; ++k) {
        for (int column = 0; column < columns; ++column) sums[column] += a[k][row] * b[k][column];
      }
      for (int column = 0; column < columns; ++column) {
        const int index = column / 8 * 4 + row / 8 * 2 + column % 2, lane = row % 8 * 4 + column % 8 / 2;
        const double addend = addends ? sum.real(warp[addends->slots[index]][lane]) : 0;
        warp[results.slots[index]][lane] = truncated(sums[column] + addend);
      }
    }
  }
};

// d, a, b, c
Actions decode_mma(const Statement& statement) {
  return {[product = Product(statement), operands = statement.operands](Warp& warp) {
    if (!warp.is_together()) return false;
    Matrix<kRows> a;
    Matrix<kMostColumns> b;
    product.read_registers(a, warp, operands[1], 2), product.read_registers(b, warp, operands[2], 1);
    return product.accumulate(warp, a, b, operands[0], &operands[3]), true;
  }};
}

// d, a, b, whether to add d, two signs, and whether each 16-bit operand in shared memory is transposed
Actions decode_wgmma(const Statement& statement) {
  return {[product = Product(statement), operands = statement.operands](Warp& warp) {
    if (!warp.is_together()) return false;
    const auto scalar = [&](std::size_t operand) { return warp[operands[operand].slots[0]][0]; };
    const bool may_transpose = operands.size() > 6;
    Matrix<kRows> a;
    Matrix<kMostColumns> b;
    if (operands[1].slots.size() > 1) {
      product.read_registers(a, warp, operands[1], 2);
    } else {
      product.read_shared(a, warp, scalar(1), warp.index % 4 * kRows, kRows, !(may_transpose && scalar(6)));
    }
    product.read_shared(b, warp, scalar(2), 0, product.columns,
                        !(may_transpose && scalar(operands.size() - 1)));
    return product.accumulate(warp, a, b, operands[0], scalar(3) & 1 ? &operands[0] : nullptr), true;
  }};
}

}  // namespace

Actions decode_tensor_cores(const Statement& statement) {
  if (statement.words[0] == "mma") return decode_mma(statement);
  return statement.has("mma_async") ? decode_wgmma(statement) : Actions{};
}

}  // namespace simulator
