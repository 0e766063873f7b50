// Products for operands with odd values, by one warp, on the chunks that wgmma would read.
//
// A careful route multiplies one tap at a time, and adds it only to the outputs for which it is real. So
// padding never meets a NaN or an infinity. In exact float32 it also lifts tiny values out of the subnormals.
#pragma once

#include "ops/conv/sm90/chunks.cuh"

namespace fusewright::sm90 {

inline constexpr float kCarefulLift = 0x1p24f;

// In shared memory. Rows are 16 bytes apart, and a chunk's low part lies halfway to the next chunk.
struct ChunkRows {
  const char* first;
  int to_next_chunk;
  bool lifts;
};

// One step of 16 rows by kSums / 4 atoms. Exact float32 is three TF32 products, and lifts if it may.
template <Arithmetic kArithmetic, int kSums>
__device__ __forceinline__ void add_step(float (&sums)[kSums], const ChunkRows& a, const ChunkRows& b,
                                         int step, float lift = 1.0f) {
  constexpr int kParts = kArithmetic == Arithmetic::kSplitFloat32 ? 2 : 1;
  const unsigned lane = fresh_thread_index() % kWarpSize;
  const auto load = [&](uint32_t (&parts)[kParts][4], const ChunkRows& rows, int row, int chunk) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      sm80::load_matrices(parts[part],
                          rows.first + row * 16 + ((2 * step + chunk) * 2 + part) * (rows.to_next_chunk / 2));
      if constexpr (kParts == 2) {
#pragma unroll
        for (uint32_t& word : parts[part])
          word = __float_as_uint(__uint_as_float(word) * (rows.lifts ? lift : 1.0f));
      }
    }
  };
  uint32_t of_a[kParts][4];
  load(of_a, a, lane % 16, lane / 16);
#pragma unroll
  for (int pair = 0; pair < kSums / 8; ++pair) {
    uint32_t of_b[kParts][4];
    load(of_b, b, 16 * pair + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int atom = 0; atom < 2; ++atom) {
      auto& own = reinterpret_cast<float (&)[4]>(sums[8 * pair + 4 * atom]);
      if constexpr (kParts == 2)
        sm80::mma<float>(own, of_a[1], of_b[0] + 2 * atom),
            sm80::mma<float>(own, of_a[0], of_b[1] + 2 * atom);
      sm80::mma<ElementOf<kArithmetic>>(own, of_a[0], of_b[0] + 2 * atom);
    }
  }
}

// Adds a tap's `steps` to `sums`, which are in mma's layout.
template <Arithmetic kArithmetic, int kSums>
__device__ __forceinline__ void add_tap(float (&sums)[kSums], const ChunkRows& a, const ChunkRows& b,
                                        int steps) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if constexpr (kArithmetic != Arithmetic::kSplitFloat32) {
      add_step<kArithmetic>(sums, a, b, step);
    } else {
      const float unlift = (a.lifts ? 1 / kCarefulLift : 1.0f) * (b.lifts ? 1 / kCarefulLift : 1.0f);
      float lifted[kSums] = {}, zero_if_finite = 0.0f;
      add_step<kArithmetic>(lifted, a, b, step, kCarefulLift);
#pragma unroll
      for (float& sum : lifted) zero_if_finite = fmaf(sum, 0.0f, zero_if_finite), sum *= unlift;
      if (unlift != 1.0f && __any_sync(kAllLanes, zero_if_finite != 0.0f)) {  // the lift may have overflowed
        float plain[kSums] = {};
        add_step<kArithmetic>(plain, a, b, step);
#pragma unroll
        for (int i = 0; i < kSums; ++i) lifted[i] = isfinite(lifted[i]) ? lifted[i] : plain[i];
      }
#pragma unroll
      for (int i = 0; i < kSums; ++i) sums[i] += lifted[i];
    }
  }
}

}  // namespace fusewright::sm90
