// Finishes a block's tile of a product from its sums in shared memory.
//
// Each thread takes four neighbouring columns of some rows or, if the output's rows are not aligned for that,
// one. When the pieces of K form a cluster, block r finishes the r-th share of the rows, and reads the other
// blocks' sums from their shared memory in a fixed order. A cluster barrier comes before those reads, and
// another keeps every block's memory alive until they are done.
#pragma once

#include <cooperative_groups.h>

#include "block/epilogue.cuh"
#include "block/sum_tile.cuh"
#include "ops/gemm/kernels.h"

namespace fusewright {

inline constexpr int kWriterThreads = 256;  // a block may have more

// The bias and the kept values of a second product. A factor's sums are the right half of the tile.
struct SecondEpilogue {
  SecondProduct::Role role;
  Epilogue epilogue;
};

template <class T, int kColumns, bool kHasSecond = false>
struct TileWriter {
  const GemmLaunch& launch;
  const TilePlace& place;
  SumTile<kColumns> sums;
  int tile_rows;
  const SecondEpilogue* second = nullptr;

  // The whole block calls one of these two.
  __device__ __forceinline__ void write() const {
    if (launch.has_aligned_rows) return write_rows<4, 4, false>(0, rows());
    write_rows<1, 8, false>(0, rows());
  }

  __device__ __forceinline__ void write_in_cluster() const {
#if __CUDA_ARCH__ >= 900
    const int share = launch.order.splits.quotient(rows() + launch.grid.splits - 1);
    cooperative_groups::this_cluster().sync();
    write_rows<4, 1, true>(place.split * share, min(rows(), (place.split + 1) * share));
    // Only the reads above must be over, so this need not wait for the stores as cluster.sync() would.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
  }

  __device__ __forceinline__ int rows() const { return clamp_to(launch.problem.m - place.row, tile_rows); }

  template <int kWidth, bool kInCluster>
  __device__ __forceinline__ void read(int row, int column, float* values) const {
    using Sums = Vector<float, kWidth>;
    if constexpr (!kInCluster) return Sums::load(sums.at(row, column)).to_floats(values);
#if __CUDA_ARCH__ >= 900
    Sums pieces[kMaxCluster] = {};
#pragma unroll
    for (int split = 0; split < kMaxCluster; ++split) {
      if (split < launch.grid.splits)
        pieces[split] =
            Sums::load(cooperative_groups::this_cluster().map_shared_rank(sums.at(row, column), split));
    }
#pragma unroll
    for (int i = kWidth; i < kMaxCluster * kWidth; ++i)
      pieces[0].elements[i % kWidth] += pieces[i / kWidth].elements[i % kWidth];
    pieces[0].to_floats(values);
#endif
  }

  template <int kWidth, int kRowsAtOnce, bool kInCluster>
  __device__ __forceinline__ void write_rows(int first, int end) const {
    constexpr int kValues = kRowsAtOnce * kWidth, kLanes = kColumns / kWidth;
    const bool is_gated = kHasSecond && second->role == SecondProduct::Role::kFactor;
    const int column = (threadIdx.x & ((kLanes >> is_gated) - 1)) * kWidth,
              apart = (kWriterThreads << is_gated) / kLanes;
    const ColumnWriter<T, kWidth> writer(launch.problem.epilogue, place.column + column, launch.problem.n),
        of_second(kHasSecond ? second->epilogue : launch.problem.epilogue, place.column + column,
                  launch.problem.n);
    if (writer.is_empty() || threadIdx.x >= kWriterThreads) return;
#pragma unroll 1
    for (int row = first + (threadIdx.x << is_gated) / kLanes; row < end; row += kRowsAtOnce * apart) {
      int count = 0;
      const auto read_rows = [&](int from, float (&values)[kValues]) {
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i)
          read<kWidth, kInCluster>(min(row + i * apart, end - 1), from, values + i * kWidth);
      };
#pragma unroll
      for (int i = 0; i < kRowsAtOnce; ++i) count += row + i * apart < end;
      const OutputRows output = writer.rows_from(place.matrix_offset, place.row + row, apart, count);
      float values[kValues];
      read_rows(column, values);
      if (kHasSecond && second->role == SecondProduct::Role::kTerm)
        of_second.add_bias_and_keep(output, values);
      writer.write_rows(place.matrix_offset, place.row + row, apart, count, values, [&](float* activated) {
        if (!is_gated) return;
        float factors[kValues];
        read_rows(kColumns / 2 + column, factors);
        of_second.add_bias_and_keep(output, factors);
#pragma unroll
        for (int i = 0; i < kValues; ++i) activated[i] *= factors[i];
      });
    }
  }
};

}  // namespace fusewright
