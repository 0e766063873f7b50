// Packs the operands of Hopper's transposed convolution (plan.h), in one launch.
//
// A thread gathers 16-byte chunks of input channels: in the first blocks one of the weights, in the others a
// few of one pixel. For a bias's gradient, a block also sums its pixels, behind one barrier.
#include "ops/conv_transpose/sm90/chunks.cuh"
#include "ops/conv_transpose/sm90/plan.h"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kPackThreads = kPixelsOfPackingBlock;
constexpr int kChunksOfThread = 4;

struct Packing {
  ConvProblem problem;
  ConvPlan plan;
  PackedOperands packed;
  uint32_t weight_blocks;
  Divisor pixel_blocks;
  Divisor chunk_blocks;
  bool reads_chunks;
};

// What a plane holds. Only an adjoint has more than one phase.
struct PlaneContent {
  int phase_x;
  int phase_y;
  uint32_t channel;

  __device__ __forceinline__ PlaneContent(const ConvPlan& plan, uint32_t chunk, int width) {
    phase_x = peel(chunk, plan.x.folds), phase_y = peel(chunk, plan.y.folds), channel = chunk * width;
  }
};

template <class Bits>
__device__ __forceinline__ void pack_weight(const Packing& packing) {
  const ConvProblem& problem = packing.problem;
  const ConvPlan& plan = packing.plan;
  const int row = threadIdx.x % kConvTileChannels;
  const uint32_t index = blockIdx.x * (kPackThreads / kConvTileChannels) + threadIdx.x / kConvTileChannels;
  uint32_t group = index;
  const PlaneContent content(plan, peel(group, plan.chunks), kVectorWidth<Bits>);
  int x = peel(group, plan.x.axis.kernel), y = peel(group, plan.y.axis.kernel);
  const int out_channel = peel(group, plan.channel_tiles) * kConvTileChannels + row;
  if (group >= problem.groups) return;
  if (problem.y.is_adjoint) {
    y = tap_at_shift(problem.y, content.phase_y, plan.y.reach - y);
    x = tap_at_shift(problem.x, content.phase_x, plan.x.reach - x);
  }
  put<Bits>(
      weight_chunk<Bits>(problem, group, content.channel, out_channel, y, x),
      reinterpret_cast<Chunk*>(packing.packed.weight) + int64_t{index} * plan.parts * kConvTileChannels + row,
      plan.parts, kConvTileChannels, true);
}

template <class T>
__device__ __forceinline__ void write_sums(const Packing& packing, const Chunk (&chunks)[kChunksOfThread],
                                           int group, int first_chunk, int pixel_block) {
  constexpr int kWidth = kVectorWidth<T>, kCount = kChunksOfThread * kWidth,
                kWarps = kPackThreads / kWarpSize;
  __shared__ float of_warp[kWarps][kWarpSize];
  float values[kCount];
#pragma unroll
  for (int i = 0; i < kChunksOfThread; ++i)
    reinterpret_cast<const Vector<T, kWidth>&>(chunks[i]).to_floats(values + i * kWidth);
  of_warp[warp_index()][lane_index()] = warp_sum_each(values);
  __syncthreads();

  const ConvPlan& plan = packing.plan;
  const PlaneContent content(plan, first_chunk + threadIdx.x / kWidth, kWidth);
  const int channel = content.channel + threadIdx.x % kWidth, channels = packing.problem.in_channels;
  if (threadIdx.x >= kCount || channel >= channels) return;
  float sum = 0.0f;
#pragma unroll
  for (const auto& sums : of_warp) sum += sums[threadIdx.x * (kWarpSize / kCount)];
  const int phase = content.phase_y * plan.x.folds.value() + content.phase_x;
  packing.packed.sums[(int64_t{group} * channels + channel) * plan.sums_of_channel() +
                      phase * packing.pixel_blocks.value() + pixel_block] = sum;
}

// `Summed` is the type of the elements, or void if no sums are wanted.
template <class Bits, class Summed>
__device__ __forceinline__ void pack_input(const Packing& packing, uint32_t group) {
  const ConvProblem& problem = packing.problem;
  const ConvPlan& plan = packing.plan;
  const int first_chunk = peel(group, packing.chunk_blocks) * kChunksOfThread;
  const uint32_t pixel_block = peel(group, packing.pixel_blocks),
                 pixel = pixel_block * kPackThreads + threadIdx.x;
  uint32_t sample = pixel - plan.margin;
  int x = peel(sample, plan.x.pitch), y = peel(sample, plan.y.pitch);
  if (problem.y.is_adjoint)
    y = y * problem.y.stride - problem.y.padding, x = x * problem.x.stride - problem.x.padding;
  if (pixel < plan.margin || sample >= problem.samples) y = problem.y.input;
  const Bits* image = static_cast<const Bits*>(problem.input) + sample * problem.input_strides.outer +
                      int64_t{group} * problem.in_channels * problem.input_strides.channel;

  Chunk chunks[kChunksOfThread];
  const auto load = [&](bool is_dense) {
#pragma unroll
    for (int i = 0; i < kChunksOfThread; ++i) {
      const PlaneContent content(plan, first_chunk + i, kVectorWidth<Bits>);
      chunks[i] =
          input_chunk(problem, image, content.channel, y + content.phase_y, x + content.phase_x, is_dense);
    }
  };
  packing.reads_chunks ? load(true) : load(false);
#pragma unroll
  for (int i = 0; i < kChunksOfThread; ++i) {
    if (first_chunk + i >= plan.chunks) break;
    Chunk* plane = reinterpret_cast<Chunk*>(packing.packed.input) +
                   (int64_t{group} * plan.chunks + first_chunk + i) * plan.parts * plan.plane;
    put<Bits>(chunks[i], plane + pixel, plan.parts, plan.plane, pixel < plan.plane);
  }
  if constexpr (!std::is_void_v<Summed>) write_sums<Summed>(packing, chunks, group, first_chunk, pixel_block);
}

template <class Bits, class Summed>
__global__ void __launch_bounds__(kPackThreads)
    plane_packing_kernel(const __grid_constant__ Packing packing) {
  wait_for_previous_kernel();
  blockIdx.x < packing.weight_blocks ? pack_weight<Bits>(packing)
                                     : pack_input<Bits, Summed>(packing, blockIdx.x - packing.weight_blocks);
}

template <class T>
__global__ void __launch_bounds__(kPackThreads)
    channel_sum_kernel(const float* sums, int count, T* totals, int64_t stride) {
  sums += int64_t{blockIdx.x} * count;
  wait_for_previous_kernel();
  float total = 0.0f, unused = 0.0f;
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += kPackThreads) total += sums[i];
  Team{kPackThreads}.sum(total, unused);
  if (threadIdx.x == 0) totals[blockIdx.x * stride] = static_cast<T>(total);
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
  const LaunchShape shape{weight_blocks + problem.groups * pixel_blocks * chunk_blocks, kPackThreads};
  dispatch_type(problem.dtype, [&]<class T>() {
    packed.sums ? launch<plane_packing_kernel<BitsOf<T>, T>>(execution, shape, packing)
                : launch<plane_packing_kernel<BitsOf<T>, void>>(execution, shape, packing);
  });
}

void launch_channel_sums(const ConvPlan& plan, const PackedOperands& packed, const Tensor& totals,
                         const Execution& execution) {
  dispatch_type(totals.dtype, [&]<class T>() {
    launch<channel_sum_kernel<T>>(execution, {totals.sizes[0], kPackThreads}, packed.sums,
                                  plan.sums_of_channel(), static_cast<T*>(totals.data), totals.strides[0]);
  });
}

}  // namespace fusewright::sm90
