// The portable main loop on the ordinary float32 units, which is right for every input.
//
// The threads form a 16 x 16 grid. Each reads four rows by four of K at a time, in 16-byte loads along
// whichever of the two is dense.
#pragma once

#include "block/sm80/mainloop.cuh"

namespace fusewright::sm80 {

// A thread's i-th row of an operand. Either order keeps a warp's loads free of bank conflicts.
template <class Tile>
__device__ __forceinline__ int plain_row(int place, int i) {
  return Tile::kIsKMajor ? 16 * i + place : i / 4 * 64 + 4 * place + i % 4;
}

template <class Tile>
__device__ __forceinline__ void load_square(float (&values)[4][4], Tile tile, int place, int first, int k) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto line = Vector<float, 4>::load(Tile::kIsKMajor ? tile.at(plain_row<Tile>(place, first + i), k)
                                                             : tile.at(k + i, plain_row<Tile>(place, first)));
#pragma unroll
    for (int j = 0; j < 4; ++j) (Tile::kIsKMajor ? values[i][j] : values[j][i]) = line.elements[j];
  }
}

// As `multiply`, for `depth` of K.
template <TileShape kShape, class LoaderA, class LoaderB>
__device__ __forceinline__ SumTile<kShape.n> multiply_plainly(char* ring, const LoaderA& a, const LoaderB& b,
                                                              int depth) {
  using TileA = typename LoaderA::Tile;
  using TileB = typename LoaderB::Tile;
  constexpr int kRows = kShape.m / 16, kColumns = kShape.n / 16;
  float own[kRows][kColumns] = {};
  run_pipeline<kShape>(ring, a, b, ceil_div(depth, TileA::kDepth), [&](TileA tile_a, TileB tile_b) {
    const unsigned thread = fresh_thread_index();
#pragma unroll 1
    for (int k = 0; k < min(depth, TileA::kDepth); k += 4) {
      float left[kRows / 4][4][4];
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) load_square(left[i], tile_a, thread / 16, 4 * i, k);
#pragma unroll
      for (int first = 0; first < kColumns; first += 4) {
        float right[4][4];
        load_square(right, tile_b, thread % 16, first, k);
#pragma unroll
        for (int term = 0; term < 4 * kRows * 4; ++term) {
          const int step = term / (4 * kRows), row = term / 4 % kRows, column = term % 4;
          own[row][first + column] =
              fmaf(left[row / 4][row % 4][step], right[column][step], own[row][first + column]);
        }
      }
    }
    depth -= TileA::kDepth;
  });
  __syncthreads();
  const SumTile<kShape.n> sums{reinterpret_cast<float*>(ring)};
  const unsigned thread = fresh_thread_index();
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i)
    *sums.at(plain_row<TileA>(thread / 16, i / kColumns), plain_row<TileB>(thread % 16, i % kColumns)) =
        own[i / kColumns][i % kColumns];
  __syncthreads();
  return sums;
}

}  // namespace fusewright::sm80
