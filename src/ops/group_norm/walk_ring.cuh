// Streams a walk through shared memory.
#pragma once

#include "ops/group_norm/walk.cuh"

namespace fusewright {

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

// Starts the copies of a walk's first batches by `fetch(slot, step)`.
template <int kRows, class Fetch>
__device__ __forceinline__ void start_walk(Fetch fetch) {
#pragma unroll
  for (int slot = 0; slot < kNormBatchesAhead; ++slot) fetch(slot, slot * kRows), sm80::commit_copies();
}

// Calls `visit(slot, step)` for each batch of a walk that has been started.
template <int kRows, class Fetch, class Visit>
__device__ __forceinline__ void for_each_batch(const Walk& walk, Fetch fetch, Visit visit) {
#pragma unroll 1
  for (int step = 0, slot = 0; step < walk.steps; step += kRows, slot = (slot + 1) % kNormBatchesAhead) {
    sm80::wait_for_copies<kNormBatchesAhead - 1>();
    visit(slot, step);
    if (step + kNormBatchesAhead * kRows < walk.steps) fetch(slot, step + kNormBatchesAhead * kRows);
    sm80::commit_copies();
  }
}

}  // namespace fusewright
