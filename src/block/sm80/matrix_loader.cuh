#pragma once

#include "block/sm80/shared_tile.cuh"

namespace fusewright::sm80 {

// Fills SharedTiles from a strided matrix, with zeros beyond its edges. Lines that start on 16-byte
// boundaries are copied a chunk at a time; any other strides and alignment, an element at a time.
template <class T, int kRows, Major kMajor>
class MatrixLoader {
 public:
  using Tile = SharedTile<T, kRows, kMajor>;

  MatrixLoader() = default;  // so that a block can keep one in shared memory

  // `rows` and `depth` count what is left of the matrix from `corner` on.
  __device__ __forceinline__ MatrixLoader(const T* corner, int64_t row_stride, int64_t k_stride, int64_t rows,
                                          int64_t depth, bool in_chunks)
      : corner_(corner),
        line_stride_(Tile::kIsKMajor ? row_stride : k_stride),
        position_stride_(Tile::kIsKMajor ? k_stride : row_stride),
        depth_(depth),
        rows_(clamp_to(rows, kRows)),
        in_chunks_(in_chunks) {}

  __device__ __forceinline__ void load(Tile tile, int stage) const {
    const int64_t k = int64_t{stage} * Tile::kDepth;
    const int depth = clamp_to(depth_ - k, Tile::kDepth);
    const int lines = Tile::kIsKMajor ? rows_ : depth, length = Tile::kIsKMajor ? depth : rows_;
    if (in_chunks_) {
      copy_chunks(tile, corner_ + (Tile::kIsKMajor ? k : k * line_stride_), lines, length);
    } else {
      copy_elements(tile, corner_ + k * (Tile::kIsKMajor ? position_stride_ : line_stride_), lines, length);
    }
  }

 private:
  __device__ __forceinline__ void copy_chunks(Tile tile, const T* source, int lines, int length) const {
    constexpr int kChunksPerLine = Tile::kLineLength / Tile::kChunk;
    constexpr int kLinesPerPass = kThreads / kChunksPerLine;
    const unsigned thread = kIsFloat<T> ? fresh_thread_index() : threadIdx.x;
    const int first_line = thread / kChunksPerLine, position = thread % kChunksPerLine * Tile::kChunk;
    const int bytes = min(max(length - position, 0), Tile::kChunk) * sizeof(T);
    source += first_line * line_stride_ + position;
#pragma unroll
    for (int pass = 0; pass < Tile::kLines / kLinesPerPass; ++pass) {
      const int line = first_line + pass * kLinesPerPass;
      copy_async_16(tile.at(line, position), source, line < lines ? bytes : 0);
      source += kLinesPerPass * line_stride_;
    }
  }

  __device__ __forceinline__ void copy_elements(Tile tile, const T* source, int lines, int length) const {
    constexpr int kLinesPerPass = kThreads / Tile::kLineLength;
    constexpr int kBatch = 4;
    const unsigned thread = fresh_thread_index();
    const int position = thread % Tile::kLineLength;
    if (position >= length) lines = 0;
    source += position * position_stride_;
#pragma unroll 1
    for (int first = thread / Tile::kLineLength; first < Tile::kLines; first += kBatch * kLinesPerPass) {
      [[maybe_unused]] T
          batch[kBatch];  // cp.async cannot copy two bytes, so 16-bit elements pass through here
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int line = first + i * kLinesPerPass;
        if constexpr (kIsFloat<T>) {
          copy_async_4(tile.at(line, position), source + line * line_stride_, line < lines ? sizeof(T) : 0);
        } else {
          batch[i] = line < lines ? source[line * line_stride_] : T(0.0f);
        }
      }
      if constexpr (!kIsFloat<T>) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) *tile.at(first + i * kLinesPerPass, position) = batch[i];
      }
    }
  }

  const T* corner_;
  int64_t line_stride_;
  int64_t position_stride_;
  int64_t depth_;
  int rows_;
  bool in_chunks_;
};

}  // namespace fusewright::sm80
