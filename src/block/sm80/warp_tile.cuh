// One warp's share of a block's sums, and the two ways to add a pipeline stage to it.
//
// The sums are 16 x 8 atoms in mma's layout: lane l holds rows l / 4 and l / 4 + 8, columns 2 (l % 4) and the
// next.
#pragma once

#include "block/sm80/shared_tile.cuh"
#include "block/sm80/split/passes.cuh"

namespace fusewright::sm80 {

template <TileShape kShape>
class WarpTile {
  static constexpr int kWarpsN = kThreads / kWarpSize / kShape.warps_m;
  static constexpr int kRows = kShape.m / kShape.warps_m, kColumns = kShape.n / kWarpsN;
  static constexpr int kAtomsM = kRows / 16, kAtomsN = kColumns / 8;

 public:
  __device__ __forceinline__ WarpTile() {
    const int warp = uniform_warp_index();
    row_ = warp / kWarpsN * kRows, column_ = warp % kWarpsN * kColumns;
  }

  __device__ __forceinline__ int first_column() const { return column_; }

  // One tensor-core product: float16, bfloat16, or float32 rounded to TF32. With `kept`, a bit for each of
  // the stage's K, the rest of A counts as zeros.
  template <class TileA, class TileB, class... Bits>
  __device__ __forceinline__ void add_product(TileA tile_a, TileB tile_b, Bits... kept) {
    using T = typename TileA::Element;
    const auto round = [](uint32_t (&fragment)[4]) {
      if constexpr (kIsFloat<T>) {
        for (uint32_t& value : fragment) value = round_to_tf32(value);
      }
    };
#pragma unroll
    for (int step = 0; step < kStepsPerStage; ++step) {
      uint32_t b[kAtomsN / 2][4];
#pragma unroll
      for (int pair = 0; pair < kAtomsN / 2; ++pair) {
        tile_b.template load_fragment<Side::kB>(b[pair], column_ + 16 * pair, step, lane_index());
        round(b[pair]);
      }
#pragma unroll
      for (int m = 0; m < kAtomsM; ++m) {
        uint32_t a[4];
        tile_a.template load_fragment<Side::kA>(a, row_ + 16 * m, step, lane_index());
        round(a);
        (keep<T>(a, kept >> step * TileA::kDepth / kStepsPerStage), ...);
#pragma unroll
        for (int n = 0; n < kAtomsN; ++n) mma<T>(sums_[m][n], a, &b[n / 2][n % 2 * 2]);
      }
    }
  }

  // float32 as split/parts.cuh describes. Later passes have registers for only one step at a time.
  template <class Split, class TileA, class TileB>
  __device__ __forceinline__ void add_split_product(Split& split, TileA tile_a, TileB tile_b) {
    constexpr int kSteps = std::is_same_v<Split, LiftedSplit> ? kStepsPerStage : 1;
#pragma unroll 1
    for (int first = 0; first < kStepsPerStage; first += kSteps)
      add_stretch<kSteps>(split, tile_a, tile_b, first);
  }

  __device__ __forceinline__ auto& sums() {
    return reinterpret_cast<float (&)[kAtomsM * kAtomsN * 4]>(sums_);
  }

  // Calls `visit(row, column, left, right)` for each pair of neighbouring sums that this thread holds.
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(Visit visit) {
    const unsigned lane = fresh_thread_index() & (kWarpSize - 1);
    const int row = row_ + lane / 4, column = column_ + lane % 4 * 2;
#pragma unroll
    for (int m = 0; m < kAtomsM; ++m) {
#pragma unroll
      for (int n = 0; n < kAtomsN; ++n) {
        visit(row + 16 * m, column + 8 * n, sums_[m][n][0], sums_[m][n][1]);
        visit(row + 16 * m + 8, column + 8 * n, sums_[m][n][2], sums_[m][n][3]);
      }
    }
  }

 private:
  template <class T>
  __device__ __forceinline__ static void keep(uint32_t (&a)[4], uint32_t bits) {
    constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t own = bits >> (i / 2 * 4 + lane_index() % 4) * kPerWord;
      a[i] &= kIsFloat<T> ? -(own & 1) : (own & 1) * 0xffff | (own & 2) * 0x7fff8000;
    }
  }

  struct SplitFragment {
    uint32_t high[4], low[4];

    template <Side kSide, class Split, class Tile>
    __device__ __forceinline__ void load(Split& split, Tile tile, int row, int step, int lane) {
      // With ldmatrix for A as well, the compiler loads so far ahead that it spills.
      tile.template load_fragment<kSide, kSide == Side::kA || !Tile::kIsKMajor>(high, row, step, lane);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Parts parts = split.template of<kSide>(__uint_as_float(high[i]));
        high[i] = parts.high, low[i] = parts.low;
      }
    }
  };

  template <int kSteps, class Split, class TileA, class TileB>
  __device__ __forceinline__ void add_stretch(Split& split, TileA tile_a, TileB tile_b, int first) {
    const int lane = fresh_thread_index() & (kWarpSize - 1);
    SplitFragment b[kAtomsN / 2][kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int pair = 0; pair < kAtomsN / 2; ++pair)
        b[pair][step].template load<Side::kB>(split, tile_b, column_ + 16 * pair, first + step, lane);
    }
#pragma unroll
    for (int m = 0; m < kAtomsM; ++m) {
      SplitFragment a[kSteps];
      float stage[kAtomsN][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        a[step].template load<Side::kA>(split, tile_a, row_ + 16 * m, first + step, lane);
        if constexpr (Split::kHasLow) {
#pragma unroll
          for (int n = 0; n < kAtomsN; ++n)
            mma<float>(stage[n], a[step].low, &b[n / 2][step].high[n % 2 * 2]);
#pragma unroll
          for (int n = 0; n < kAtomsN; ++n)
            mma<float>(stage[n], a[step].high, &b[n / 2][step].low[n % 2 * 2]);
        }
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int n = 0; n < kAtomsN; ++n) mma<float>(stage[n], a[step].high, &b[n / 2][step].high[n % 2 * 2]);
      }
      split.add(sums(), reinterpret_cast<float (&)[4 * kAtomsN]>(stage), 4 * kAtomsN * m);
    }
  }

  int row_;
  int column_;
  float sums_[kAtomsM][kAtomsN][4] = {};
};

}  // namespace fusewright::sm80
