// One operand's share of a pipeline stage: kRows rows by 128 bytes of K.
//
// The tile keeps the operand's own major order, so that it is filled by plain 16-byte copies. It is a list of
// lines (rows if K-major, else values of k), each made of 16-byte chunks. A chunk's place in its line is
// XORed with the line's low bits, which spreads every fragment load over all 32 banks without padding.
#pragma once

#include "block/operand.h"
#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "block/sm80/shapes.h"
#include "block/vector.cuh"

namespace fusewright::sm80 {

inline constexpr int kStepsPerStage = kStageDepthBytes / 32;  // an mma covers 32 bytes of K

template <class T, int kRows, Major kMajor>
struct SharedTile {
  using Element = T;
  static constexpr bool kIsKMajor = kMajor == Major::kK;
  static constexpr int kChunk = kVectorWidth<T>;
  static constexpr int kDepth = kStageDepthBytes / sizeof(T);
  static constexpr int kLines = kIsKMajor ? kRows : kDepth;
  static constexpr int kLineLength = kIsKMajor ? kDepth : kRows;

  T* data;

  __device__ __forceinline__ T* at(int line, int position) const {
    constexpr bool kIsShort = kLineLength == 4 * kChunk;  // two lines then share a row of banks
    const int swizzle = kIsShort ? line / 2 & 3 : kIsKMajor || !kIsFloat<T> ? line & 7 : (line & 3) * 2;
    return data + line * kLineLength + (position ^ (swizzle * kChunk));
  }

  __device__ __forceinline__ T* element(int row, int k) const { return kIsKMajor ? at(row, k) : at(k, row); }

  // The 16 rows from `row` on, at one step of K: one A operand of mma, or two B operands. Each side
  // has its own order of the four 8-row, 16-byte quarters.
  // By words where ldmatrix cannot serve, since it transposes only 16-bit elements.
  template <Side kSide, bool kByWords = !kIsKMajor && kIsFloat<T>>
  __device__ __forceinline__ void load_fragment(uint32_t (&fragment)[4], int row, int step, int lane) const {
    const auto row_of = [&](int quarter) {
      return row + 8 * (kSide == Side::kA ? quarter % 2 : quarter / 2);
    };
    const auto k_of = [&](int quarter) {
      return (2 * step + (kSide == Side::kA ? quarter / 2 : quarter % 2)) * kChunk;
    };
    if constexpr (!kByWords && kIsKMajor) {
      load_matrices(fragment, element(row_of(lane / 8) + lane % 8, k_of(lane / 8)));
    } else if constexpr (!kByWords) {
      load_matrices_transposed(fragment, element(row_of(lane / 8), k_of(lane / 8) + lane % 8));
    } else {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        fragment[quarter] = __float_as_uint(*element(row_of(quarter) + lane / 4, k_of(quarter) + lane % 4));
      }
    }
  }
};

}  // namespace fusewright::sm80
