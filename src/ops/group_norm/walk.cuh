// A thread's way through the tensor, for GroupNorm's kernels.
#pragma once

#include "block/reduce.cuh"
#include "block/vector.cuh"
#include "math/activation.h"
#include "ops/group_norm/plan.h"

namespace fusewright {

// `steps` vectors, `stride` elements apart.
struct Walk {
  int64_t offset;
  int stride;
  int steps;

  __device__ __forceinline__ Walk reversed() const {
    return {offset + int64_t{steps - 1} * stride, -stride, steps};
  }

  template <class T>
  __device__ __forceinline__ T* at(T* tensor, int step) const {
    step = fresh(step);  // one multiply-add here is cheaper than a register pair for every slot
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return reinterpret_cast<T*>(reinterpret_cast<Byte*>(tensor + offset) +
                                int64_t{step} * (stride * int{sizeof(T)}));
  }
};

// A thread's place in a NormGrid. A thread beyond the tensor has no steps.
template <bool kChannelsLast>
struct Place {
  int slice;
  int64_t run;    // or sample
  int64_t start;  // of the slice
  int tile;       // these two are for channels-last only
  int channel;    // the thread's first
  Walk walk;

  __device__ __forceinline__ Place(const GroupNormProblem& problem, const NormGrid& grid, uint32_t block) {
    slice = peel(block, grid.slices);
    start = slice * grid.slice_length;
    const int length = clamp_to(grid.length - start, grid.slice_length);
    if constexpr (kChannelsLast) {
      tile = peel(block, grid.tiles), run = block;
      uint32_t row = threadIdx.x;
      channel = tile * grid.tile_channels() + peel(row, grid.vectors_of_tile) * grid.width;
      const int rows = grid.rows.value();
      const bool exists = row < rows && channel < problem.channels;
      walk = {(run * grid.length + start + row) * problem.channels + channel,
              rows * static_cast<int>(problem.channels),
              exists ? static_cast<int>(grid.rows.quotient(length + rows - 1 - row)) : 0};
    } else {
      const Team team{grid.team};
      run = int64_t{block} * team.count() + team.index();
      const int steps = (length + team.size - 1 - team.member()) >> (__ffs(team.size) - 1);
      walk = {(run * grid.length + start + team.member()) * grid.width, team.size * grid.width,
              run < grid.runs ? steps : 0};
    }
  }
};

// The vectors of kRows steps in a row. Those past the walk's end are zeros.
template <class T, int kWidth, int kRows>
struct WalkBatch {
  // As words, because the compiler would give each 16-bit element a register of its own.
  using Row = std::conditional_t<kWidth == 1, Vector<T, 1>, Vector<uint32_t, (kWidth * sizeof(T) + 3) / 4>>;
  Row rows[kRows];

  __device__ __forceinline__ void load(const void* tensor, const Walk& walk, int step) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      rows[row] = {};
      if (step + row < walk.steps)
        rows[row] = *reinterpret_cast<const Row*>(walk.at(static_cast<const T*>(tensor), step + row));
    }
  }

  __device__ __forceinline__ void to_floats(float (&values)[kRows * kWidth]) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      reinterpret_cast<const Vector<T, kWidth>&>(rows[row]).to_floats(values + row * kWidth);
  }

  __device__ __forceinline__ static void store(void* tensor, const Walk& walk, int step,
                                               const float (&values)[kRows * kWidth]) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (row > 0 && step + row >= walk.steps) break;
      Vector<T, kWidth>::from_floats(values + row * kWidth)
          .store_global(walk.at(static_cast<T*>(tensor), step + row));
    }
  }
};

// So many that a batch is 16 bytes, or four single elements.
template <class T, int kWidth>
inline constexpr int kBatchRows = kWidth == 1 ? 4 : kVectorWidth<T> / kWidth;

// Calls `visit(slot, step)` for each batch of a walk. The visitor takes the batch that waits in that slot and
// refills the slot from kSlots * kRows steps on, so that loads stay in flight while it computes.
template <int kSlots, int kRows, class Visit>
__device__ __forceinline__ void for_each_batch(const Walk& walk, Visit visit) {
#pragma unroll 1
  for (int first = 0; first < walk.steps; first += kSlots * kRows) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (slot > 0 && first + slot * kRows >= walk.steps) break;
      visit(slot, first + slot * kRows);
    }
  }
}

}  // namespace fusewright
