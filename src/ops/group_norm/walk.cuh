// A thread's way through the tensor, for GroupNorm's kernels.
#pragma once

#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "block/vector.cuh"
#include "math/activation.h"
#include "ops/group_norm/plan.h"
#include "runtime/launch.cuh"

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

// A walk through one tensor, in batches of kRows steps. They arrive by cp.async in a ring of slots in shared
// memory, where each thread has places of its own and so needs no barrier. Registers could not serve, because
// waiting for one load there waits for the later ones too.
template <class T, int kWidth, int kRows>
class WalkRing {
  using Row = Vector<T, kWidth>;

 public:
  using Values = float[kRows * kWidth];

  __device__ __forceinline__ WalkRing(char* memory, const void* tensor)
      : own_(reinterpret_cast<Row*>(memory) + threadIdx.x), tensor_(static_cast<const T*>(tensor)) {}

  __device__ __forceinline__ static int bytes(int slots) { return slots * kRows * blockDim.x * sizeof(Row); }

  __device__ __forceinline__ void fetch(int slot, const Walk& walk, int step) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (step + row < walk.steps)
        sm80::copy_async(place(slot, row), reinterpret_cast<const Row*>(walk.at(tensor_, step + row)));
    }
  }

  // Rows past the walk's end hold anything.
  __device__ __forceinline__ void read(int slot, Values& values) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) Row{*place(slot, row)}.to_floats(values + row * kWidth);
  }

 private:
  __device__ __forceinline__ Row* place(int slot, int row) const {
    return own_ + (slot * kRows + row) * blockDim.x;
  }

  Row* own_;
  const T* tensor_;
};

template <class T, int kWidth, int kValues>
__device__ __forceinline__ void store_batch(void* tensor, const Walk& walk, int step,
                                            const float (&values)[kValues]) {
#pragma unroll
  for (int row = 0; row < kValues / kWidth; ++row) {
    if (row == 0 || step + row < walk.steps)
      Vector<T, kWidth>::from_floats(values + row * kWidth)
          .store_global(walk.at(static_cast<T*>(tensor), step + row));
  }
}

// Applies the activation to normalised values, and stores them.
template <class T, int kWidth, int kValues>
__device__ __forceinline__ void finish_batch(const GroupNormProblem& problem, const Walk& walk, int step,
                                             float (&values)[kValues]) {
  apply_activation<kIsFloat<T>>(problem.activation, values);
  if (kIsFloat<T> || problem.output_dtype == DType::kFloat32) {
    store_batch<float, kWidth>(problem.output, walk, step, values);
  } else {
    store_batch<T, kWidth>(problem.output, walk, step, values);
  }
}

// Starts the copies of a walk's first batches by `fetch(slot, step)`.
template <int kRows, class Fetch>
__device__ __forceinline__ void start_walk(Fetch fetch) {
#pragma unroll
  for (int slot = 0; slot < kNormBatchesAhead; ++slot) fetch(slot, slot * kRows), sm80::commit_copies();
}

// Calls `visit(slot, step)` for each batch of a walk that has been started. The ring has `slots`.
template <int kRows, class Fetch, class Visit>
__device__ __forceinline__ void for_each_batch(const Walk& walk, int slots, Fetch fetch, Visit visit) {
  const auto next = [&](int slot) { return slot + 1 == slots ? 0 : slot + 1; };
#pragma unroll 1
  for (int step = 0, slot = 0, ahead = next(kNormBatchesAhead - 1); step < walk.steps;
       step += kRows, slot = next(slot), ahead = next(ahead)) {
    sm80::wait_for_copies<kNormBatchesAhead - 1>();
    visit(slot, step);
    if (step + kNormBatchesAhead * kRows < walk.steps) fetch(ahead, step + kNormBatchesAhead * kRows);
    sm80::commit_copies();
  }
}

// Calls `body.template operator()<T, kWidth>()`.
template <class Body>
void dispatch_loads(const GroupNormProblem& problem, const NormGrid& grid, Body body) {
  dispatch_type(problem.input_dtype, [&]<class T>() {
    if (grid.width == 1) return body.template operator()<T, 1>();
    if (grid.width == 4) return body.template operator()<T, 4>();
    body.template operator()<T, kVectorWidth<T>>();
  });
}

}  // namespace fusewright
