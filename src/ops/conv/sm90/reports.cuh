// How the packing of the planes tells later kernels of odd values: a byte from each of its blocks, so that
// nothing must be cleared ahead.
#pragma once

#include "ops/conv/sm90/chunks.cuh"
#include "ops/conv/sm90/plan.h"

namespace fusewright::sm90 {

// What each operand `Holds`, but with kFaint for kOrdinary: some block had tiny values and no ordinary one.
struct Report {
  static constexpr uint32_t kFaint = kOrdinary;

  uint32_t of_weights;
  uint32_t of_input;

  __device__ __forceinline__ static bool needs_lift(uint32_t own, uint32_t other) {
    return (own & kFaint) || ((own & kTiny) && (other & kHuge));
  }
  __device__ __forceinline__ bool lifts_weights() const { return needs_lift(of_weights, of_input); }
  __device__ __forceinline__ bool lifts_input() const { return needs_lift(of_input, of_weights); }
};

// Called by a whole block of the packing, with what each thread's values hold. It has one barrier.
__device__ __forceinline__ void write_report(uint32_t* words, const ConvPlan& plan, uint32_t holds) {
  __shared__ uint32_t of_warp[kPixelsOfPackingBlock / kWarpSize];
  holds = __reduce_or_sync(kAllLanes, holds);
  if (lane_index() == 0) of_warp[warp_index()] = holds;
  __syncthreads();
  const uint32_t byte = blockIdx.x + threadIdx.x;
  const bool fills_word = blockIdx.x + 1 == plan.reporting_blocks && byte < 4 * plan.words_of_reports();
  if (threadIdx.x > 0 && !fills_word) return;
  for (const uint32_t other : of_warp) holds |= other;
  holds = (holds & ~kOrdinary) | ((holds & (kTiny | kOrdinary)) == kTiny) * Report::kFaint;
  reinterpret_cast<uint8_t*>(words)[byte] = blockIdx.x < plan.weight_blocks ? holds : holds << 4;
}

// Called by a whole warp, which reads every `step`-th word from `first` on with each lane.
__device__ __forceinline__ Report read_reports(const uint32_t* words, int count, int first = lane_index(),
                                               int step = kWarpSize) {
  uint32_t found = 0;
#pragma unroll 4
  for (int word = first; word < count; word += step) found |= words[word];
  found |= found >> 16;
  found = uniform(__reduce_or_sync(kAllLanes, found | found >> 8));
  return {found & 0xf, found >> 4 & 0xf};
}

}  // namespace fusewright::sm90
