// output = epilogue(conv(input, weight)) on the portable main loop.
//
// A block computes one tile of one phase's product (ConvPlan). A is gathered from the channels-last input: a
// row is a pixel, and K runs over (tap z, tap y, tap x, input channel). B is the packed weight. Neighbouring
// blocks take the other phases of the same pixels, so they share the input and the output's lines in L2. The
// block first lists its pixels in shared memory behind a barrier; the loader and the epilogue read that.
//
// The zeros beyond the input's edge would turn a weight that is not finite into a NaN that the definition
// lacks. With such weights, pixels at the edge run again, in classes that miss the same taps, without those
// taps.
#include "block/epilogue.cuh"
#include "block/sm80/mainloop.cuh"
#include "ops/conv/plan.h"
#include "ops/conv/shortcut.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace sm80 {
namespace {

struct alignas(16) Pixel {
  int sample;  // from the tile's first on, or -1 for a row that does not exist
  int step_z;
  int step_y;
  int step_x;
};

struct Product {
  int64_t first_sample;
  int group;
  int phase_z;
  int phase_y;
  int phase_x;  // the first of the bundle
  int tile_column;
  int depth;
  PhaseTaps taps_z;
  PhaseTaps taps_y;
  PhaseTaps taps_x;
  const void* weights;
};

// The rows of a tile that a pass is for.
template <int kRows>
struct RowClass {
  static constexpr int kEveryRow = kRows;

  int model;  // a row of the class
  bool is_member[kRows];
};

__device__ __forceinline__ bool is_real(const PhaseTaps& taps, int step, int tap, const ConvAxis& axis) {
  return is_inside(taps.input_position(step, tap), axis.input);
}

// Whether `agrees(axis, taps, step, tap)` for each tap of each axis; `step` names the axis's member of
// Pixel.
template <class Agrees>
__device__ __forceinline__ bool for_all_taps(const ConvProblem& problem, const Product& product,
                                             Agrees agrees) {
  bool all = true;
#pragma unroll 1
  for (int tap = 0; tap < product.taps_z.count; ++tap)
    all &= agrees(problem.z, product.taps_z, &Pixel::step_z, tap);
#pragma unroll 1
  for (int tap = 0; tap < product.taps_y.count; ++tap)
    all &= agrees(problem.y, product.taps_y, &Pixel::step_y, tap);
#pragma unroll 1
  for (int tap = 0; tap < product.taps_x.count; ++tap)
    all &= agrees(problem.x, product.taps_x, &Pixel::step_x, tap);
  return all;
}

template <class T, TileShape kShape>
struct WeightLoader {
  using Tile = SharedTile<T, kShape.n, Major::kK>;

  const ConvProblem& problem;
  const ConvPlan& plan;
  const Product& product;
  const Pixel* pixels;
  const RowClass<kShape.m>& rows;

  __device__ __forceinline__ const T* row_at(int row) const {
    return static_cast<const T*>(product.weights) + int64_t{row} * plan.depth;
  }

  __device__ __forceinline__ void load(Tile tile, int stage) const {
    constexpr int kChunksPerRow = Tile::kDepth / Tile::kChunk, kRowsPerPass = kThreads / kChunksPerRow;
    const unsigned thread = fresh_thread_index();
    const int position = thread % kChunksPerRow * Tile::kChunk, k = stage * Tile::kDepth + position;
    bool exists = k < product.depth;
    if (rows.model != rows.kEveryRow) {
      uint32_t tap_z = k / plan.padded_in_channels;
      const int tap_x = peel(tap_z, product.taps_x.count), tap_y = peel(tap_z, product.taps_y.count);
      exists &= is_real(product.taps_z, pixels[rows.model].step_z, tap_z, problem.z) &&
                is_real(product.taps_y, pixels[rows.model].step_y, tap_y, problem.y) &&
                is_real(product.taps_x, pixels[rows.model].step_x, tap_x, problem.x);
    }
    const int columns = exists ? plan.columns - product.tile_column : 0;
    const T* source = row_at(thread / kChunksPerRow) + k;
#pragma unroll
    for (int pass = 0; pass < kShape.n / kRowsPerPass; ++pass, source += int64_t{kRowsPerPass} * plan.depth) {
      const int row = thread / kChunksPerRow + pass * kRowsPerPass;
      copy_async_16(tile.at(row, position), source, row < columns ? 16 : 0);
    }
  }

  // Of this thread's share.
  __device__ __forceinline__ bool finds_non_finite() const {
    bool found = false;
#pragma unroll 1
    for (int k = threadIdx.x % 8 * Tile::kChunk; k < product.depth; k += 8 * Tile::kChunk) {
#pragma unroll
      for (int first = 0; first < kShape.n; first += kThreads / 8) {
        const int row =
            min(first + static_cast<int>(threadIdx.x / 8), plan.columns - product.tile_column - 1);
        found |= has_non_finite(*reinterpret_cast<const Chunk*>(row_at(row) + k), kDTypeOf<T>);
      }
    }
    return found;
  }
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
    uint32_t rest = stage * Tile::kDepth + position;
    const bool is_in_sum = rest < product.depth;
    const int channel = peel(rest, channels), tap_x = peel(rest, product.taps_x.count),
              tap_y = product.taps_z.count > 1 ? peel(rest, product.taps_y.count) : rest,
              tap_z = product.taps_z.count > 1 ? rest : 0;
    const T* source = static_cast<const T*>(input.data) + product.first_sample * input.strides.outer +
                      product.group * input.strides.channel + channel;
#pragma unroll
    for (int pass = 0; pass < kRows / kRowsPerPass; ++pass) {
      const int row = thread / kChunksPerRow + pass * kRowsPerPass;
      const Pixel pixel = pixels[row];
      const int z = product.taps_z.input_position(pixel.step_z, tap_z);
      const int y = product.taps_y.input_position(pixel.step_y, tap_y);
      const int x = product.taps_x.input_position(pixel.step_x, tap_x);
      const bool exists = is_in_sum && pixel.sample >= 0 && is_inside(z, problem.z.input) &&
                          is_inside(y, problem.y.input) && is_inside(x, problem.x.input);
      copy_async_16(tile.at(row, position),
                    source + pixel.sample * input.strides.outer + input.strides.offset(z, y, x),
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

// Returns whether the thread met a NaN.
template <class T, TileShape kShape>
__device__ __forceinline__ bool write_tile(const ConvProblem& problem, const ConvPlan& plan,
                                           const Product& product, const Pixel* pixels,
                                           const RowClass<kShape.m>& rows, SumTile<kShape.n> sums) {
  bool has_nan = false;
  const int first_channel = product.group * problem.out_channels;
  const auto write_rows = [&](int column, int first_row, int row_step) {
    const Quad quad(plan, product, product.tile_column + column);
    const ColumnWriter<T, 4> writer(problem.epilogue, first_channel + quad.channel,
                                    first_channel + problem.out_channels);
    if (writer.is_empty()) return;
#pragma unroll 1
    for (int row = first_row; row < kShape.m; row += row_step) {
      const Pixel pixel = pixels[row];
      const int z = output_position(problem.z, product.phase_z, pixel.step_z);
      const int y = output_position(problem.y, product.phase_y, pixel.step_y);
      const int x = output_position(problem.x, quad.phase_x, pixel.step_x);
      if (!rows.is_member[row] || !is_inside(x, problem.x.output)) continue;
      float values[4];
      sums.read(row, column, values);
      has_nan |= isnan(values[0] + values[1] + values[2] + values[3]);
      const int64_t offset = problem.output_offset(product.first_sample + pixel.sample, z, y, x);
      apply_shortcut<T>(problem, offset, first_channel + quad.channel, first_channel + problem.out_channels,
                        values);
      writer.write({offset, 0, 1}, values);
    }
  };

  // The lanes of a warp follow the output's memory order: across the channels, or else across the pixels.
  constexpr int kQuads = kShape.n / 4;
  const int quads_per_warp = problem.output_strides.channel == 1 ? min(kWarpSize / 2, kQuads) : plan.bundle;
  const int rows_per_warp = kWarpSize / quads_per_warp;
  const int warps_across = min(kQuads / quads_per_warp, kThreads / kWarpSize);
  const unsigned thread = fresh_thread_index(), warp = thread / kWarpSize, lane = thread % kWarpSize;
  const int first_row = warp / warps_across * rows_per_warp + lane / quads_per_warp;
#pragma unroll 1
  for (int quad = warp % warps_across * quads_per_warp + lane % quads_per_warp; quad < kQuads;
       quad += warps_across * quads_per_warp) {
    write_rows(4 * quad, first_row, kThreads / kWarpSize / warps_across * rows_per_warp);
  }
  return has_nan;
}

// Makes `rows` the next class of those that `waits`, and takes it off. Returns whether there is one.
template <int kRows>
__device__ __forceinline__ bool choose_class(const ConvProblem& problem, const Product& product,
                                             const Pixel* pixels, RowClass<kRows>& rows, bool& waits) {
  if (threadIdx.x == 0) rows.model = rows.kEveryRow;
  if (!__syncthreads_or(waits)) return false;
  if (waits) atomicMin(&rows.model, threadIdx.x);
  __syncthreads();
  const bool is_member =
      waits && for_all_taps(problem, product, [&](auto& axis, auto& taps, auto step, int tap) {
        return is_real(taps, pixels[threadIdx.x].*step, tap, axis) ==
               is_real(taps, pixels[rows.model].*step, tap, axis);
      });
  if (threadIdx.x < kRows) rows.is_member[threadIdx.x] = is_member;
  waits &= !is_member;
  return true;
}

template <TileSize kSize, Arithmetic kArithmetic>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<kSize, kArithmetic>)
    tiled_conv_kernel(const __grid_constant__ ConvProblem problem, const __grid_constant__ ConvPlan plan,
                      const void* packed_weight, const __grid_constant__ PackedInput input) {
  using T = ElementOf<kArithmetic>;
  constexpr TileShape kShape = kTileShape<kSize>;
  extern __shared__ __align__(128) char ring[];
  __shared__ Pixel pixels[kShape.m];
  __shared__ Product product;
  __shared__ RowClass<kShape.m> rows;

  uint32_t group = blockIdx.x;
  const int tile_column = peel(group, plan.tiles_n) * kShape.n, product_index = peel(group, plan.products);
  const int64_t tile_row = int64_t{peel(group, plan.tiles_m)} * kShape.m;
  int phase_z = product_index;
  const int phase_x = peel(phase_z, problem.x.phases() / plan.bundle) * plan.bundle,
            phase_y = peel(phase_z, problem.y.phases());
  const StepRange steps_z = steps_of_phases(problem.z, phase_z, 1),
                  steps_y = steps_of_phases(problem.y, phase_y, 1),
                  steps_x = steps_of_phases(problem.x, phase_x, plan.bundle);
  const int64_t of_sample = int64_t{steps_z.count} * steps_y.count * steps_x.count,
                first_sample = tile_row / max(of_sample, int64_t{1});
  if (threadIdx.x < kShape.m) {
    uint64_t sample = tile_row + threadIdx.x;
    const int step_x = steps_x.first + peel(sample, max(steps_x.count, 1));
    const int step_y = steps_y.first + peel(sample, max(steps_y.count, 1));
    const int step_z = steps_z.first + peel(sample, max(steps_z.count, 1));
    rows.is_member[threadIdx.x] = sample < problem.samples;
    pixels[threadIdx.x] = {sample < problem.samples ? static_cast<int>(sample - first_sample) : -1, step_z,
                           step_y, step_x};
  } else if (threadIdx.x == kShape.m) {
    const PhaseTaps taps_z = taps_of_phase(problem.z, phase_z), taps_y = taps_of_phase(problem.y, phase_y),
                    taps_x = taps_of_phase(problem.x, phase_x);
    const T* weights =
        static_cast<const T*>(packed_weight) +
        ((int64_t{group} * plan.products + product_index) * plan.columns + tile_column) * plan.depth;
    product = {first_sample,
               static_cast<int>(group),
               phase_z,
               phase_y,
               phase_x,
               tile_column,
               taps_z.count * taps_y.count * taps_x.count * plan.padded_in_channels,
               taps_z,
               taps_y,
               taps_x,
               weights};
    rows.model = rows.kEveryRow;
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (tile_row >= problem.samples * of_sample) return;

  const PixelLoader<T, kShape.m> a{problem, input, product, pixels, plan.padded_in_channels};
  const WeightLoader<T, kShape> b{problem, plan, product, pixels, rows};
  bool waits = false;
#pragma unroll 1
  do {
    const bool is_first = rows.model == rows.kEveryRow;
    const auto sums =
        multiply<kShape, kArithmetic>(ring, a, b, ceil_div(product.depth, kStageDepthBytes / sizeof(T)));
    const bool has_nan = __syncthreads_or(write_tile<T, kShape>(problem, plan, product, pixels, rows, sums));
    if (!is_first) continue;
    // In an ordinary convolution, stock too multiplies its padding.
    if (!has_nan || problem.is_ordinary() || !__syncthreads_or(b.finds_non_finite())) return;
    waits = threadIdx.x < kShape.m && rows.is_member[threadIdx.x] &&
            !for_all_taps(
                problem, product,
                [&](auto& axis, auto& taps, auto step, int tap) {
                  return is_real(taps, pixels[threadIdx.x].*step, tap, axis);
                });
  } while (choose_class(problem, product, pixels, rows, waits));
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
      launch<sm80::tiled_conv_kernel<kSize, kArithmetic>>(execution, shape, problem, plan, packed_weight,
                                                          input);
    };
    launch_with.template operator()<sm80::TileSize::kLarge>();
    launch_with.template operator()<sm80::TileSize::kNarrow>();
    launch_with.template operator()<sm80::TileSize::kThin>();
  });
}

}  // namespace fusewright
