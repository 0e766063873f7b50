// Packs the operands of Hopper's convolution (plan.h), in one launch.
//
// A thread gathers 16-byte chunks of input channels: in the first blocks one of the weights, in the others a
// few of one pixel, with its neighbours' help if the input is channels-last. For a bias's gradient, a block
// also sums its pixels, behind one barrier. Another comes before its report.
#include "ops/conv/sm90/reports.cuh"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kPackThreads = kPixelsOfPackingBlock;
constexpr int kChunksOfThread = kChunksOfPackingBlock;

struct Packing {
  ConvProblem problem;
  ConvPlan plan;
  PackedOperands packed;
  Divisor pixel_blocks;
  Divisor chunk_blocks;
  bool reads_chunks;
};

template <class Bits>
__device__ __forceinline__ Chunk chunk_of_taps(const Packing& packing, int group, uint32_t in_channel,
                                               int out_channel, int z, int y) {
  const ConvProblem& problem = packing.problem;
  const int x = peel(in_channel, packing.plan.stack);
  const bool exists =
      in_channel < problem.in_channels && out_channel < problem.out_channels && z >= 0 && y >= 0;
  return gather(weight_at<Bits>(problem, group, in_channel, out_channel, z, y, x), problem.weight_strides.x,
                exists ? problem.x.kernel - x : 0);
}

// These two return what the thread's values hold.
template <class Bits>
__device__ __forceinline__ uint32_t pack_weight(const Packing& packing) {
  const ConvProblem& problem = packing.problem;
  const ConvPlan& plan = packing.plan;
  // Neighbours read what is adjacent, output channels or taps, and still write whole sectors.
  const int run = problem.weight_strides.channel == 1 ? kConvTileChannels : 4;
  const int depth = plan.z.axis.kernel, height = plan.y.axis.kernel, width = plan.x.axis.kernel;
  uint32_t rest = blockIdx.x * kPackThreads + threadIdx.x;
  int row = peel(rest, run), x = peel(rest, width), y = peel(rest, height), z = peel(rest, depth);
  const int chunk = peel(rest, plan.chunks);
  row += run * peel(rest, kConvTileChannels / run);
  const int64_t index = (((int64_t{rest} * depth + z) * height + y) * width + x) * plan.chunks + chunk;
  uint32_t out_channel = peel(rest, plan.channel_tiles) * kConvTileChannels + row;
  const int group = rest;
  if (group >= problem.groups) return 0;
  const PlaneContent content(plan, chunk, kVectorWidth<Bits>);
  if (problem.is_ordinary()) {
    z = tap_at_shift(problem.z, content.phase_z, plan.z.reach - z * plan.z.axis.dilation);
    y = tap_at_shift(problem.y, content.phase_y, plan.y.reach - y * plan.y.axis.dilation);
    x = tap_at_shift(problem.x, content.phase_x, plan.x.reach - x * plan.x.axis.dilation);
  } else {
    x = x * plan.stack.value() + peel(out_channel, plan.stack);
  }
  const Chunk weights = plan.is_stacked && problem.is_ordinary()
                            ? chunk_of_taps<Bits>(packing, group, content.channel, out_channel, z, y)
                            : weight_chunk<Bits>(problem, group, content.channel, out_channel, z, y, x);
  const uint32_t holds = put<Bits>(
      weights, reinterpret_cast<Chunk*>(packing.packed.weight) + index * plan.parts * kConvTileChannels + row,
      plan.parts, kConvTileChannels, true);
  return holds | has_non_finite(weights, problem.dtype) * kNonFinite;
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
  const int phase =
      (content.phase_z * plan.y.folds.value() + content.phase_y) * plan.x.folds.value() + content.phase_x;
  packing.packed.sums[(int64_t{group} * channels + channel) * plan.sums_of_channel() +
                      phase * packing.pixel_blocks.value() + pixel_block] = sum;
}

// What the planes hold at one of their pixels.
template <class Bits>
class PixelReader {
 public:
  __device__ __forceinline__ PixelReader(const Packing& packing, uint32_t group, uint32_t pixel)
      : problem_(packing.problem) {
    const ConvPlan& plan = packing.plan;
    uint32_t sample = pixel - plan.margin;
    x_ = peel(sample, plan.x.pitch), y_ = peel(sample, plan.y.pitch), z_ = peel(sample, plan.z.pitch);
    if (problem_.is_ordinary()) {
      const auto unfold = [](int& position, const ConvAxis& axis) {
        position = position * axis.stride - axis.padding;
      };
      unfold(z_, problem_.z), unfold(y_, problem_.y), unfold(x_, problem_.x);
    }
    if (pixel < plan.margin || sample >= problem_.samples) y_ = problem_.y.input;
    image_ = static_cast<const Bits*>(problem_.input) + sample * problem_.input_strides.outer +
             int64_t{group} * problem_.in_channels * problem_.input_strides.channel;
  }

  __device__ __forceinline__ Chunk read(const PlaneContent& content, bool is_dense) const {
    const int z = z_ + content.phase_z, y = is_inside(z, problem_.z.input) ? y_ + content.phase_y : -1;
    return input_chunk(problem_, image_ + z * problem_.input_strides.z, content.channel, y,
                       x_ + content.phase_x, is_dense);
  }

  // Of a stacked plan: what some neighbouring taps meet in one channel.
  __device__ __forceinline__ Chunk read_taps(const PlaneContent& content, const Divisor& stack) const {
    constexpr int kPerWord = 4 / sizeof(Bits);
    const ConvAxis& axis = problem_.x;
    const ImageStrides& strides = problem_.input_strides;
    uint32_t channel = content.channel;
    const int first = peel(channel, stack), z = z_ + content.phase_z, y = y_ + content.phase_y;
    Chunk chunk{};
    if (channel >= problem_.in_channels) return chunk;
    const int width = is_inside(z, problem_.z.input) && is_inside(y, problem_.y.input) ? axis.input : 0;
    int x = x_ + first * axis.dilation;
    const Bits* source = image_ + channel * strides.channel + strides.offset(z, y, x);
#pragma unroll
    for (int i = 0; i < 4 * kPerWord; ++i, x += axis.dilation, source += axis.dilation * strides.x) {
      const bool exists = first + i < axis.kernel && is_inside(x, width);
      chunk.elements[i / kPerWord] |= uint32_t{exists ? *source : Bits{0}} << (i % kPerWord * 16);
    }
    return chunk;
  }

 private:
  const ConvProblem& problem_;
  const Bits* image_;
  int z_;
  int y_;
  int x_;
};

// Chunk i of lane j becomes chunk j of lane i, among each four lanes.
__device__ __forceinline__ void transpose_in_quads(Chunk (&chunks)[4]) {
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = threadIdx.x & bit;
#pragma unroll
    for (int i = 0; i < 4 * 4; ++i) {
      if (i / 4 & bit) continue;
      uint32_t &lower = chunks[i / 4].elements[i % 4], &upper = chunks[i / 4 | bit].elements[i % 4];
      const uint32_t other = __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, bit);
      lower = is_upper ? other : lower, upper = is_upper ? upper : other;
    }
  }
}

// `Summed` is the type of the elements, or void if no sums are wanted.
template <class Bits, class Summed>
__device__ __forceinline__ uint32_t pack_input(const Packing& packing, uint32_t group) {
  const ConvPlan& plan = packing.plan;
  const int first_chunk = peel(group, packing.chunk_blocks) * kChunksOfThread;
  const uint32_t pixel_block = peel(group, packing.pixel_blocks),
                 pixel = pixel_block * kPackThreads + threadIdx.x;

  Chunk chunks[kChunksOfThread];
  if (std::is_void_v<Summed> && plan.is_stacked && packing.problem.is_ordinary()) {
    const PixelReader<Bits> reader(packing, group, pixel);
#pragma unroll
    for (int i = 0; i < kChunksOfThread; ++i)
      chunks[i] = reader.read_taps({plan, uint32_t(first_chunk + i), kVectorWidth<Bits>}, plan.stack);
  } else if (packing.problem.input_strides.channel == 1) {  // four lanes read each pixel together
    const PlaneContent content(plan, first_chunk + threadIdx.x % 4, kVectorWidth<Bits>);
    const auto load = [&](bool is_dense) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        chunks[i] = PixelReader<Bits>(packing, group, pixel / 4 * 4 + i).read(content, is_dense);
    };
    packing.reads_chunks ? load(true) : load(false);
    transpose_in_quads(chunks);
  } else {
    const PixelReader<Bits> reader(packing, group, pixel);
#pragma unroll
    for (int i = 0; i < kChunksOfThread; ++i)
      chunks[i] = reader.read({plan, uint32_t(first_chunk + i), kVectorWidth<Bits>}, false);
  }
  uint32_t holds = 0;
#pragma unroll
  for (int i = 0; i < kChunksOfThread; ++i) {
    if (first_chunk + i >= plan.chunks) break;
    Chunk* plane = reinterpret_cast<Chunk*>(packing.packed.input) +
                   (int64_t{group} * plan.chunks + first_chunk + i) * plan.parts * plan.plane;
    if (packing.problem.is_ordinary()) holds |= has_non_finite(chunks[i], packing.problem.dtype) * kNonFinite;
    holds |= put<Bits>(chunks[i], plane + pixel, plan.parts, plan.plane, pixel < plan.plane);
  }
  if constexpr (!std::is_void_v<Summed>) write_sums<Summed>(packing, chunks, group, first_chunk, pixel_block);
  return holds;
}

template <class Bits, class Summed>
__global__ void __launch_bounds__(kPackThreads)
    plane_packing_kernel(const __grid_constant__ Packing packing) {
  wait_for_previous_kernel();
  const ConvPlan& plan = packing.plan;
  const uint32_t own = blockIdx.x < plan.weight_blocks
                           ? pack_weight<Bits>(packing)
                           : pack_input<Bits, Summed>(packing, blockIdx.x - plan.weight_blocks);
  if (blockIdx.x < plan.reporting_blocks) write_report(packing.packed.reports, plan, own);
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
  const Packing packing{problem,
                        plan,
                        packed,
                        ceil_div(plan.plane, kPackThreads),
                        ceil_div(plan.chunks, kChunksOfThread),
                        has_chunked_channels(problem)};
  const LaunchShape shape{plan.weight_blocks + plan.input_blocks, kPackThreads};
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
