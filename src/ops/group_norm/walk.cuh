// A thread's way through the tensor, for GroupNorm's kernels.
#pragma once

#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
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
      uint32_t row = fresh_thread_index();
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

}  // namespace fusewright
