// Packs x into the strips of correlation.h, with zeros at the positions that have no pixel.
//
// A block has four strips of one tile of columns. A thread has one chunk's positions, for every fourth
// column. Threads do not synchronise.
#include "ops/conv/sm90/chunks.cuh"
#include "ops/conv/sm90/correlation.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kPackThreads = 256, kThreadsOfChunk = 4, kChunksOfBlock = kPackThreads / kThreadsOfChunk;

template <class Bits>
__global__ void __launch_bounds__(kPackThreads)
    strip_packing_kernel(const __grid_constant__ CorrelationPlan plan, Divisor blocks_of_tile,
                         Chunk* strips) {
  constexpr int kWidth = kVectorWidth<Bits>;
  const ConvProblem& problem = plan.gradient.adjoint;
  const int64_t chunks = plan.strips * kChunksOfStrip, stride = problem.output_strides.channel;
  uint32_t tile = blockIdx.x;
  const uint32_t chunk = peel(tile, blocks_of_tile) * kChunksOfBlock + threadIdx.x / kThreadsOfChunk;
  uint32_t group = tile;
  const int first_column = peel(group, plan.gradient.tiles_n) * plan.columns;
  const Bits* sources[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const PixelAt pixel(plan.gradient, chunk * kWidth + i);
    sources[i] = pixel.exists ? static_cast<const Bits*>(problem.epilogue.output) + pixel.offset +
                                    (int64_t{group} * problem.out_channels + first_column) * stride
                              : nullptr;
  }
  wait_for_previous_kernel();
  if (chunk >= chunks) return;

  constexpr int kInFlight = 4;
  Chunk* target = strips + (tile * chunks + chunk) * plan.columns;
#pragma unroll 1
  for (int first = threadIdx.x % kThreadsOfChunk; first < plan.columns;
       first += kInFlight * kThreadsOfChunk) {
    Vector<Bits, kWidth> values[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight * kWidth; ++i) {
      const int column = first + i / kWidth * kThreadsOfChunk;
      if (sources[i % kWidth] && first_column + column < problem.out_channels)
        values[i / kWidth].elements[i % kWidth] = sources[i % kWidth][column * stride];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      put<Bits>(reinterpret_cast<const Chunk&>(values[i]), target + first + i * kThreadsOfChunk, 1, 0, true);
  }
}

}  // namespace

void launch_strip_packing(const CorrelationPlan& plan, char* strips, const Execution& execution) {
  const int64_t blocks_of_tile = ceil_div(plan.strips * kChunksOfStrip, kChunksOfBlock);
  const LaunchShape shape{blocks_of_tile * plan.gradient.tiles_n * plan.gradient.adjoint.groups,
                          kPackThreads};
  dispatch_type(plan.gradient.adjoint.dtype, [&]<class T>() {
    launch<strip_packing_kernel<BitsOf<T>>>(execution, shape, plan, Divisor(blocks_of_tile),
                                            reinterpret_cast<Chunk*>(strips));
  });
}

}  // namespace fusewright::sm90
