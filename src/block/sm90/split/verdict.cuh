// What the guard found in a tile, put together from the halves of its two consumers.
//
// They finish half a stage apart, and a barrier would cost every tile that time. So the first leaves its
// verdict in a word of shared memory, and the second takes it out.
#pragma once

namespace fusewright::sm90 {

struct Verdict {
  // The first two are shifted by the consumer's index.
  static constexpr int kFinished = 1, kDeferred = 4;
  static constexpr int kExtreme = 16;  // a value is not finite, or could make lifted TF32 parts overflow

  int bits = 0;

  __device__ __forceinline__ bool defers(int consumer) const { return bits & kDeferred << consumer; }
  __device__ __forceinline__ bool defers_any() const { return defers(0) | defers(1); }

  // One thread of each consumer calls this for each tile, on a word that starts as zero. The second gets the
  // whole tile's verdict, and the first an empty one.
  __device__ __forceinline__ Verdict join(int& word, int consumer) const {
    const int own = kFinished << consumer;
    int left;
    do left = atomicCAS(&word, 0, bits | own);
    while (left & own);  // with tiles of one stage, the other can be a whole tile behind
    return {left == 0 ? 0 : bits | atomicExch(&word, 0)};
  }
};

}  // namespace fusewright::sm90
