// The portable main loop:  sums[i, j] = sum over k of A[i, k] * B[j, k]  for one block tile.
//
// Products and convolutions differ only in their loaders. A loader names its `Tile` and has
// `load(tile, stage)`, which starts the copies of one stage of K.
//
// Shared memory is a ring of kShape.stages slots, filled by cp.async. One barrier a stage does two jobs: it
// publishes the stage that has landed, and shows that every warp has left the slot that is refilled next.
// At the end the ring is reused for the sums, so that epilogues can walk them in any order.
#pragma once

#include "block/sm80/warp_tile.cuh"
#include "block/sum_tile.cuh"

namespace fusewright::sm80 {

template <TileSize kSize, Arithmetic kArithmetic>
inline constexpr int kBlocksPerSm = kTileShape<kSize>.blocks_by_registers(kArithmetic);

template <TileShape kShape, class LoaderA, class LoaderB, class Consume>
__device__ __forceinline__ void run_pipeline(char* ring, const LoaderA& a, const LoaderB& b, int stages,
                                             Consume consume) {
  using T = typename LoaderA::Tile::Element;
  const auto tile_a = [&](int slot) {
    return
        typename LoaderA::Tile{reinterpret_cast<T*>(ring + slot * (kShape.m + kShape.n) * kStageDepthBytes)};
  };
  const auto tile_b = [&](int slot) {
    return typename LoaderB::Tile{tile_a(slot).data + kShape.m * LoaderA::Tile::kDepth};
  };

  int slot = 0;  // the one to refill; the one after it holds the oldest stage
#pragma unroll 1
  for (int ahead = 0; ahead < stages + kShape.stages - 1; ++ahead) {
    const bool is_primed = ahead >= kShape.stages - 1;
    if (is_primed) {
      wait_for_copies<kShape.stages - 2>();
      __syncthreads();
    }
    if (ahead < stages) {
      a.load(tile_a(slot), ahead);
      b.load(tile_b(slot), ahead);
    }
    commit_copies();
    slot = slot + 1 == kShape.stages ? 0 : slot + 1;
    if (is_primed) consume(tile_a(slot), tile_b(slot));
  }
}

// `ring` holds kShape.shared_bytes(). The whole block calls this, and may read the result at once.
// An optional `filter(column, stage)` gives the bits of K that count for the warp whose columns start there.
template <TileShape kShape, Arithmetic kArithmetic, class LoaderA, class LoaderB, class... Filter>
__device__ __forceinline__ SumTile<kShape.n> multiply(char* ring, const LoaderA& a, const LoaderB& b,
                                                      int stages, Filter... filter) {
  WarpTile<kShape> warp;
  if constexpr (kArithmetic == Arithmetic::kSplitFloat32) {
    LiftedSplit lifted;
    run_pipeline<kShape>(ring, a, b, stages, [&](auto tile_a, auto tile_b) {
#pragma unroll
      for (int first = 0; first < (kShape.m + kShape.n) * tile_a.kDepth; first += 4 * kThreads) {
        for (const float value : Vector<float, 4>::load(tile_a.data + first + 4 * threadIdx.x).elements)
          lifted.see(value);  // tile B follows tile A, so this covers both
      }
      warp.add_split_product(lifted, tile_a, tile_b);
    });
    const auto run = [&](auto& split) {
      run_pipeline<kShape>(ring, a, b, stages,
                           [&](auto... tiles) { warp.add_split_product(split, tiles...); });
    };
    settle_open_sums(warp.sums(), lifted, [](bool flag) { return __syncthreads_or(flag); }, run);
  } else {
    int stage = 0;
    run_pipeline<kShape>(ring, a, b, stages, [&](auto tile_a, auto tile_b) {
      warp.add_product(tile_a, tile_b, filter(warp.first_column(), stage)...);
      ++stage;
    });
    __syncthreads();
  }

  const SumTile<kShape.n> sums{reinterpret_cast<float*>(ring)};
  warp.for_each_pair([&](int row, int column, float left, float right) {
    *reinterpret_cast<float2*>(sums.at(row, column)) = {left, right};
  });
  __syncthreads();
  return sums;
}

}  // namespace fusewright::sm80
