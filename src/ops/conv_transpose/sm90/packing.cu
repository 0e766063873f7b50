// Packs the operands of Hopper's transposed convolution (plan.h), in one launch.
//
// A thread gathers 16-byte chunks of input channels: in the first blocks one of the weights, in the others a
// few of one pixel. float32 is rounded to TF32, or split into two such parts. Threads do not synchronise.
#include "block/reduce.cuh"
#include "block/sm80/instructions.cuh"
#include "block/sm80/split.cuh"
#include "block/vector.cuh"
#include "ops/conv_transpose/sm90/plan.h"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kPackThreads = 256;
constexpr int kChunksOfThread = 4;

using Chunk = Vector<uint32_t, 4>;

struct Packing {
  ConvProblem problem;
  ConvPlan plan;
  PackedOperands packed;
  uint32_t weight_blocks;
  Divisor pixel_blocks;
  Divisor chunk_blocks;
  bool reads_chunks;
};

// The first `count` elements, `stride` apart, and zeros.
template <class Bits>
__device__ __forceinline__ Chunk gather(const Bits* source, int64_t stride, int count) {
  constexpr int kPerWord = 4 / sizeof(Bits);
  Chunk chunk{};
#pragma unroll
  for (int i = 0; i < 4 * kPerWord; ++i, source += stride) {
    chunk.elements[i / kPerWord] |= uint32_t{i < count ? *source : Bits{0}} << (i % kPerWord * 16);
  }
  return chunk;
}

// Called by whole warps. The low part goes `to_low` chunks on.
template <class Bits>
__device__ __forceinline__ void put(Chunk chunk, Chunk* target, int parts, int64_t to_low, bool exists) {
  if (sizeof(Bits) == 4 && parts == 2) {
    Chunk low;
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      largest = max(largest, chunk.elements[i] & 0x7fffffff);
      sm80::split_float(chunk.elements[i], chunk.elements[i], low.elements[i]);
    }
    // Where all neighbours are too small to split, a NaN sends their outputs to the exact route.
    if (__reduce_max_sync(kAllLanes, largest) < sm80::kBitsOfSmallestSplit && largest > 0)
      low.elements[0] = 0x7fffffff;
    if (exists) target[to_low] = low;
  } else if (sizeof(Bits) == 4) {
#pragma unroll
    for (uint32_t& word : chunk.elements) word = sm80::round_to_tf32(word);
  }
  if (exists) *target = chunk;
}

template <class Bits>
__device__ __forceinline__ void pack_weight(const Packing& packing) {
  const ConvProblem& problem = packing.problem;
  const ConvPlan& plan = packing.plan;
  const ImageStrides& strides = problem.weight_strides;
  const int row = threadIdx.x % kConvTileChannels;
  const uint32_t index = blockIdx.x * (kPackThreads / kConvTileChannels) + threadIdx.x / kConvTileChannels;
  uint32_t group = index;
  const int in_channel = peel(group, plan.chunks) * kVectorWidth<Bits>;
  const int x = peel(group, problem.x.kernel), y = peel(group, problem.y.kernel);
  const int out_channel = peel(group, plan.channel_tiles) * kConvTileChannels + row;
  if (group >= problem.groups) return;
  const Bits* source = static_cast<const Bits*>(problem.weight) + group * problem.weight_group_stride +
                       in_channel * strides.outer + out_channel * strides.channel + y * strides.y +
                       x * strides.x;
  put<Bits>(
      gather(source, strides.outer,
             out_channel < problem.out_channels ? problem.in_channels - in_channel : 0),
      reinterpret_cast<Chunk*>(packing.packed.weight) + int64_t{index} * plan.parts * kConvTileChannels + row,
      plan.parts, kConvTileChannels, true);
}

template <class Bits>
__device__ __forceinline__ void pack_input(const Packing& packing, uint32_t group) {
  const ConvProblem& problem = packing.problem;
  const ConvPlan& plan = packing.plan;
  const ImageStrides& strides = problem.input_strides;
  const int first_chunk = peel(group, packing.chunk_blocks) * kChunksOfThread;
  const uint32_t pixel = peel(group, packing.pixel_blocks) * kPackThreads + threadIdx.x;
  uint32_t sample = pixel - plan.margin;
  const int x = peel(sample, plan.x.pitch), y = peel(sample, plan.y.pitch);
  const bool is_real =
      pixel >= plan.margin && sample < problem.samples && y < problem.y.input && x < problem.x.input;
  const Bits* source = static_cast<const Bits*>(problem.input) + sample * strides.outer + y * strides.y +
                       x * strides.x + int64_t{group} * problem.in_channels * strides.channel;

  Chunk chunks[kChunksOfThread] = {};
#pragma unroll
  for (int i = 0; i < kChunksOfThread; ++i) {
    const int channel = (first_chunk + i) * kVectorWidth<Bits>,
              count = is_real ? problem.in_channels - channel : 0;
    if (!packing.reads_chunks) {
      chunks[i] = gather(source + channel * strides.channel, strides.channel, count);
    } else if (count > 0) {
      chunks[i] = *reinterpret_cast<const Chunk*>(source + channel);
    }
  }
#pragma unroll
  for (int i = 0; i < kChunksOfThread; ++i) {
    if (first_chunk + i >= plan.chunks) break;
    Chunk* plane = reinterpret_cast<Chunk*>(packing.packed.input) +
                   (int64_t{group} * plan.chunks + first_chunk + i) * plan.parts * plan.plane;
    put<Bits>(chunks[i], plane + pixel, plan.parts, plan.plane, pixel < plan.plane);
  }
}

template <class Bits>
__global__ void __launch_bounds__(kPackThreads)
    plane_packing_kernel(const __grid_constant__ Packing packing) {
  wait_for_previous_kernel();
  blockIdx.x < packing.weight_blocks ? pack_weight<Bits>(packing)
                                     : pack_input<Bits>(packing, blockIdx.x - packing.weight_blocks);
}

}  // namespace

void launch_plane_packing(const ConvProblem& problem, const ConvPlan& plan, const PackedOperands& packed,
                          const Execution& execution) {
  const int64_t weight_blocks = ceil_div(plan.weight_bytes / plan.parts, kPackThreads * 16);
  const int64_t pixel_blocks = ceil_div(plan.plane, kPackThreads),
                chunk_blocks = ceil_div(plan.chunks, kChunksOfThread);
  const Packing packing{problem,
                        plan,
                        packed,
                        static_cast<uint32_t>(weight_blocks),
                        pixel_blocks,
                        chunk_blocks,
                        has_chunked_channels(problem)};
  dispatch_bool(problem.dtype == DType::kFloat32, [&]<bool kIsWide>() {
    launch<plane_packing_kernel<std::conditional_t<kIsWide, uint32_t, uint16_t>>>(
        execution, {weight_blocks + problem.groups * pixel_blocks * chunk_blocks, kPackThreads}, packing);
  });
}

}  // namespace fusewright::sm90
