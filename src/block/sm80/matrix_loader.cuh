#pragma once

#include "block/sm80/shared_tile.cuh"

namespace fusewright::sm80 {

// Fills SharedTiles from a strided matrix, with zeros beyond its edges. Lines that start on 16-byte
// boundaries are copied a chunk at a time; others a word or an element at a time.
template <class T, int kRows, Major kMajor>
class MatrixLoader {
 public:
  using Tile = SharedTile<T, kRows, kMajor>;

  MatrixLoader() = default;  // so that a block can keep one in shared memory

  // `rows` and `depth` count what is left of the matrix from `corner` on.
  __device__ __forceinline__ MatrixLoader(const T* corner, int64_t row_stride, int64_t k_stride, int64_t rows,
                                          int64_t depth, bool in_chunks, bool in_words = false)
      : corner_(corner),
        line_stride_(Tile::kIsKMajor ? row_stride : k_stride),
        position_stride_(Tile::kIsKMajor ? k_stride : row_stride),
        depth_(depth),
        rows_(clamp_to(rows, kRows)),
        in_chunks_(in_chunks),
        in_words_(in_words) {}

  __device__ __forceinline__ void load(Tile tile, int stage) const {
    const int64_t k = int64_t{stage} * Tile::kDepth;
    const int depth = clamp_to(depth_ - k, Tile::kDepth);
    const int lines = Tile::kIsKMajor ? rows_ : depth, length = Tile::kIsKMajor ? depth : rows_;
    if (in_chunks_)
      return copy_chunks(tile, corner_ + (Tile::kIsKMajor ? k : k * line_stride_), lines, length);
    const T* source = corner_ + k * (Tile::kIsKMajor ? position_stride_ : line_stride_);
    kIsFloat<T> || in_words_ ? copy_words(tile, source, lines, length)
                             : copy_halves(tile, source, lines, length);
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

  __device__ __forceinline__ void copy_words(Tile tile, const T* source, int lines, int length) const {
    constexpr int kPerWord = 4 / sizeof(T), kWords = Tile::kLineLength / kPerWord,
                  kLinesPerPass = kThreads / kWords;
    const unsigned thread = fresh_thread_index();
    const int position = thread % kWords * kPerWord;
    if (position >= length) lines = 0;
    source += position * position_stride_ + thread / kWords * line_stride_;
#pragma unroll 4
    for (int pass = 0; pass < Tile::kLines / kLinesPerPass; ++pass, source += kLinesPerPass * line_stride_) {
      const int line = thread / kWords + pass * kLinesPerPass;
      copy_async_4(tile.at(line, position), source, line < lines ? 4 : 0);
    }
  }

  // cp.async cannot copy two bytes, so these pass through registers, as many at once as there is room for.
  __device__ __forceinline__ void copy_halves(Tile tile, const T* source, int lines, int length) const {
    constexpr int kLinesPerPass = kThreads / Tile::kLineLength, kBatch = kRows == 64 ? 16 : 8;
    const unsigned thread = fresh_thread_index();
    const int position = thread % Tile::kLineLength;
    if (position >= length) lines = 0;
    source += position * position_stride_ + thread / Tile::kLineLength * line_stride_;
#pragma unroll 1
    for (int first = thread / Tile::kLineLength; first < Tile::kLines; first += kBatch * kLinesPerPass) {
      T batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, source += kLinesPerPass * line_stride_)
        batch[i] = first + i * kLinesPerPass < lines ? *source : T(0.0f);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) *tile.at(first + i * kLinesPerPass, position) = batch[i];
    }
  }

  const T* corner_;
  int64_t line_stride_;
  int64_t position_stride_;
  int64_t depth_;
  int rows_;
  bool in_chunks_;
  bool in_words_;
};

}  // namespace fusewright::sm80
