// output = epilogue(conv_transpose2d(input, weight)) on the portable main loop.
//
// A block computes one tile of one phase's product (ConvPlan). A is gathered from the channels-last input: a
// row is a pixel, and K runs over (tap y, tap x, input channel). B is the packed weight. Neighbouring blocks
// take the other phases of the same pixels, so they share the input and the output's lines in L2.
// The block first lists its pixels in shared memory behind a barrier; the loader and the epilogue read that.
#include "block/epilogue.cuh"
#include "block/sm80/mainloop.cuh"
#include "block/sm80/matrix_loader.cuh"
#include "ops/conv_transpose/direct.cuh"
#include "ops/conv_transpose/plan.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace sm80 {
namespace {

struct alignas(16) Pixel {
  int64_t sample;  // past the last for a row that does not exist
  int step_y;
  int step_x;
};

struct Product {
  int group;
  int phase_y;
  int phase_x;  // the first of the bundle
  int tile_column;
  int depth;
  PhaseTaps taps_y;
  PhaseTaps taps_x;
};

template <class T, int kRows>
struct PixelLoader {
  using Tile = SharedTile<T, kRows, Major::kK>;

  const ConvProblem& problem;
  const PackedInput& input;
  const Product& product;
  const Pixel* pixels;
  int channels;

  __device__ __forceinline__ void load(Tile tile, int stage) const {
    constexpr int kChunksPerRow = Tile::kDepth / Tile::kChunk, kRowsPerPass = kThreads / kChunksPerRow;
    const unsigned thread = fresh_thread_index();
    const int position = thread % kChunksPerRow * Tile::kChunk;
    uint32_t tap_y = stage * Tile::kDepth + position;
    const int channel = peel(tap_y, channels), tap_x = peel(tap_y, product.taps_x.count);
    const T* source = static_cast<const T*>(input.data) + product.group * input.strides.channel + channel;
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsPerPass; ++pass) {
      const int row = thread / kChunksPerRow + pass * kRowsPerPass;
      const Pixel pixel = pixels[row];
      const int y = product.taps_y.input_position(pixel.step_y, tap_y);
      const int x = product.taps_x.input_position(pixel.step_x, tap_x);
      const bool exists = tap_y < product.taps_y.count && pixel.sample < problem.samples &&
                          is_inside(y, problem.y.input) && is_inside(x, problem.x.input);
      copy_async_16(tile.at(row, position),
                    source + pixel.sample * input.strides.outer + y * input.strides.y + x * input.strides.x,
                    exists ? 16 : 0);
    }
  }
};

// Four neighbouring columns of a tile: four output channels of one horizontal phase.
struct Quad {
  int channel;  // within the group
  int phase_x;

  __device__ __forceinline__ Quad(const ConvPlan& plan, const Product& product, int column)
      : channel(plan.bundle == 2 ? column / 8 * 4 : column),
        phase_x(product.phase_x + (column / 4 & (plan.bundle - 1))) {}
};

// The zeros beyond the input's edge turn an infinite weight into NaN where the definition has none. So a NaN
// is worked out again from the definition.
template <class T>
__device__ __noinline__ float recheck_nan(const ConvProblem& problem, int64_t sample, int group, int channel,
                                          int y, int x) {
  return direct_sum<T>(problem, sample, group, channel, y, x);
}

template <class T, TileShape kShape>
__device__ __forceinline__ void write_tile(const ConvProblem& problem, const ConvPlan& plan,
                                           const Product& product, const Pixel* pixels,
                                           SumTile<kShape.n> sums) {
  const int first_channel = product.group * problem.out_channels;
  const auto write_rows = [&](int column, int first_row, int row_step) {
    const Quad quad(plan, product, product.tile_column + column);
    const ColumnWriter<T, 4> writer(problem.epilogue, first_channel + quad.channel,
                                    first_channel + problem.out_channels);
    if (writer.is_empty()) return;
#pragma unroll 1
    for (int row = first_row; row < kShape.m; row += row_step) {
      const Pixel pixel = pixels[row];
      const int y = output_position(problem.y, product.phase_y, pixel.step_y);
      const int x = output_position(problem.x, quad.phase_x, pixel.step_x);
      if (pixel.sample >= problem.samples || !is_inside(x, problem.x.output)) continue;
      float values[4];
      sums.read(row, column, values);
      if (isnan(values[0] + values[1] + values[2] + values[3])) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (!isnan(values[i]) || quad.channel + i >= problem.out_channels) continue;
          values[i] = recheck_nan<T>(problem, pixel.sample, product.group, quad.channel + i, y, x);
        }
      }
      writer.write({problem.output_offset(pixel.sample, y, x), 0, 1}, values);
    }
  };

  // The lanes of a warp follow the output's memory order: across the channels, or else across the pixels.
  constexpr int kQuads = kShape.n / 4;
  const int quads_per_warp = problem.output_strides.channel == 1 ? min(kWarpSize / 2, kQuads) : plan.bundle;
  const int rows_per_warp = kWarpSize / quads_per_warp;
  const int warps_across = min(kQuads / quads_per_warp, kThreads / kWarpSize);
  const int first_row = warp_index() / warps_across * rows_per_warp + lane_index() / quads_per_warp;
#pragma unroll 1
  for (int quad = warp_index() % warps_across * quads_per_warp + lane_index() % quads_per_warp; quad < kQuads;
       quad += warps_across * quads_per_warp) {
    write_rows(4 * quad, first_row, kThreads / kWarpSize / warps_across * rows_per_warp);
  }
}

template <TileSize kSize, Arithmetic kArithmetic>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<kSize, kArithmetic>)
    conv_transpose_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ ConvPlan plan,
                          const void* packed_weight, const __grid_constant__ PackedInput input) {
  using T = ElementOf<kArithmetic>;
  constexpr TileShape kShape = kTileShape<kSize>;
  extern __shared__ __align__(128) char ring[];
  __shared__ Pixel pixels[kShape.m];
  __shared__ Product product;
  __shared__ MatrixLoader<T, kShape.n, Major::kK> b;

  uint32_t group = blockIdx.x;
  const int tile_column = peel(group, plan.tiles_n) * kShape.n, product_index = peel(group, plan.products);
  const int64_t tile_row = int64_t{peel(group, plan.tiles_m)} * kShape.m;
  int phase_y = product_index;
  const int phase_x = peel(phase_y, problem.x.phases() / plan.bundle) * plan.bundle;
  const StepRange steps_y = steps_of_phases(problem.y, phase_y, 1);
  const StepRange steps_x = steps_of_phases(problem.x, phase_x, plan.bundle);
  if (threadIdx.x < kShape.m) {
    uint64_t sample = tile_row + threadIdx.x;
    const int step_x = steps_x.first + peel(sample, max(steps_x.count, 1));
    const int step_y = steps_y.first + peel(sample, max(steps_y.count, 1));
    pixels[threadIdx.x] = {static_cast<int64_t>(sample), step_y, step_x};
  } else if (threadIdx.x == kShape.m) {
    const PhaseTaps taps_y = taps_of_phase(problem.y, phase_y), taps_x = taps_of_phase(problem.x, phase_x);
    product = {static_cast<int>(group),
               phase_y,
               phase_x,
               tile_column,
               taps_y.count * taps_x.count * plan.padded_in_channels,
               taps_y,
               taps_x};
    const T* weight =
        static_cast<const T*>(packed_weight) +
        ((int64_t{group} * plan.products + product_index) * plan.columns + tile_column) * plan.depth;
    b = {weight, plan.depth, 1, plan.columns - tile_column, product.depth, true};
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (tile_row >= problem.samples * steps_y.count * steps_x.count) return;

  const PixelLoader<T, kShape.m> a{problem, input, product, pixels, plan.padded_in_channels};
  const int stages = ceil_div(product.depth, kStageDepthBytes / sizeof(T));
  write_tile<T, kShape>(problem, plan, product, pixels, multiply<kShape, kArithmetic>(ring, a, b, stages));
}

}  // namespace
}  // namespace sm80

void launch_tiled_conv(const ConvProblem& problem, const ConvPlan& plan, const void* packed_weight,
                       const PackedInput& input, const Execution& execution) {
  const LaunchShape shape{plan.tiles_m * plan.tiles_n * plan.products * problem.groups, sm80::kThreads,
                          plan.tile.shared_bytes()};
  dispatch_arithmetic(arithmetic_for(problem.dtype, problem.precision), [&]<Arithmetic kArithmetic>() {
    const auto launch_with = [&]<sm80::TileSize kSize>() {
      if (plan.tile != sm80::kTileShape<kSize>) return;
      launch<sm80::conv_transpose_kernel<kSize, kArithmetic>>(execution, shape, problem, plan, packed_weight,
                                                              input);
    };
    launch_with.template operator()<sm80::TileSize::kLarge>();
    launch_with.template operator()<sm80::TileSize::kNarrow>();
    launch_with.template operator()<sm80::TileSize::kThin>();
  });
}

}  // namespace fusewright
