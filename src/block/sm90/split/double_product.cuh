// A 128 x 128 tile of float32 products summed in float64, which holds any of them in one pass.
//
// Two warpgroups feed stages to two slots (feeder.cuh): of each four values, two to a plane. Each warp
// multiplies 16 rows by all columns, and holds its sums as sums.cuh has them. mma may see K in any order that
// both operands agree on, so a lane reads whole chunks. One barrier ends each stage.
#pragma once

#include <bit>

#include "block/sm90/double_mma.cuh"
#include "block/sm90/split/feeder.cuh"
#include "block/sm90/split/sums.cuh"

namespace fusewright::sm90 {

class DoubleProduct {
  static constexpr int kPlaneBytes = kSplitColumns * kFedLineBytes, kAtoms = kSplitColumns / 8;

 public:
  static constexpr int kSlotBytes = 4 * kPlaneBytes;

  __device__ __forceinline__ DoubleProduct(char* slots, const Lines& a, const Lines& b, int depth)
      : slots_(slots), a_(a), b_(b), depth_(depth) {}

  // `sync()` is a barrier of the warpgroups.
  template <class Sync>
  __device__ __forceinline__ void write_to(float (&sums)[kLaneSums], Sync sync) {
    double atoms[kAtoms][4] = {};
    const int warpgroup = warpgroup_index();
    a_.load(depth_), b_.load(depth_);
#pragma unroll 1
    for (int stage = -1; stage * kFedDepth < depth_; ++stage) {
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        if (half == warpgroup) fill(stage + 1);  // while the other multiplies
        if (stage >= 0) multiply(atoms, slot_of(stage) + half * kPlaneBytes);
      }
      sync();
    }
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) sums[i] = static_cast<float>(atoms[i / 4][i % 4]);
  }

 private:
  using Pair = Vector<double, 2>;

  __device__ __forceinline__ char* slot_of(int stage) const { return slots_ + (stage & 1) * kSlotBytes; }

  __device__ __forceinline__ void fill(int stage) {
    const int left = depth_ - stage * kFedDepth;
    if (left <= 0) return;
    const auto widen = [](const float (&values)[4], Chunk(&chunks)[2]) {
      chunks[0] = std::bit_cast<Chunk>(Pair{values[0], values[1]});
      chunks[1] = std::bit_cast<Chunk>(Pair{values[2], values[3]});
    };
    a_.store<2>(slot_of(stage), widen), b_.store<2>(slot_of(stage) + 2 * kPlaneBytes, widen);
    a_.load(left - kFedDepth), b_.load(left - kFedDepth);
  }

  // A step takes every other chunk, which is free of bank conflicts.
  __device__ __forceinline__ static void multiply(double (&atoms)[kAtoms][4], const char* plane) {
    const unsigned thread = fresh_thread_index(), line = thread % kWarpSize / 4,
                   row = thread / kWarpSize * 16;
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const char* own = plane + line * kFedLineBytes + ((thread % 4 * 2 + step) ^ line) * 16;
      const auto read = [&](int first_line) {
        return Pair::load(reinterpret_cast<const double*>(own + first_line * kFedLineBytes));
      };
      const Pair upper = read(row), lower = read(row + 8);
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        mma(atoms[atom], {upper.elements[0], lower.elements[0], upper.elements[1], lower.elements[1]},
            read(2 * kSplitColumns + 8 * atom).elements);
      }
    }
  }

  char* slots_;
  Feeder<Side::kA, kSplitColumns, 4> a_;
  Feeder<Side::kB, kSplitColumns, 4> b_;
  int depth_;
};

}  // namespace fusewright::sm90
