// dW[phase + shift * stride, o, i] = sum over the positions p of a plane of  dY[p, o, phase] * x[p - shift,
// i]
//
// A product on the portable main loop, whose rows are the planes of dY and whose columns are (shift, i). Only
// x is read once for each shift, and dY, which is larger, once in all. A block sums one piece of the
// positions, and a split reduction adds the pieces in order.
//
// The zeros beyond the edge of x would turn a NaN or an infinity in dY into a NaN that the definition lacks.
// For one shift, dY can be zeroed there too. So a tile of several shifts that finds a NaN runs again for
// each.
#include "block/sm80/mainloop.cuh"
#include "ops/conv_transpose/sm90/weight_gradient.h"
#include "ops/conv_transpose/weight_gradient.cuh"
#include "runtime/launch.cuh"

namespace fusewright::sm90 {
namespace {

using sm80::kThreads;

constexpr sm80::TileShape kShape = sm80::kLargeTile;

struct GradientLaunch {
  WeightGradient gradient;
  const char* planes;  // from their first pixel
  int64_t plane;
  int chunks;
  PackedInput input;
  int shifts;
  Divisor shifts_x;
  Divisor folds_y;
  Divisor folds_x;
  bool has_paired_chunks;
};

struct BlockPlace {
  int group, piece, row, column;
  uint32_t first;  // position
  int count;
  int first_shift, last_shift;
};

constexpr int kEveryShift = -1;

struct Column {
  int channel;
  int shift;

  __device__ __forceinline__ Column(const GradientLaunch& launch, uint32_t column) {
    channel = peel(column, launch.gradient.padded_channels), shift = column;
  }
};

// The pixel of x that a position meets under a shift.
struct ShiftedPixel {
  uint32_t index;
  bool exists;

  __device__ __forceinline__ ShiftedPixel(const GradientLaunch& launch, uint32_t position, uint32_t shift_y) {
    const WeightGradient& gradient = launch.gradient;
    const int height = gradient.adjoint.y.output, width = gradient.adjoint.x.output;
    const int shift_x = peel(shift_y, launch.shifts_x);
    const int x = peel(position, gradient.width) - shift_x, y = peel(position, gradient.height) - shift_y;
    index = (position * height + y) * width + x, exists = is_inside(y, height) && is_inside(x, width);
  }
};

template <class T>
struct PlaneLoader {
  using Tile = sm80::SharedTile<T, kShape.m, Major::kRow>;

  const GradientLaunch& launch;
  const BlockPlace& place;
  int shift;

  __device__ __forceinline__ void load(Tile tile, int stage) const {
    constexpr int kChunksPerPass = kThreads / Tile::kLines;
    const unsigned thread = fresh_thread_index();
    const int line = thread / 2 % Tile::kLines, position = stage * Tile::kDepth + line;
    const int own = thread / 2 / Tile::kLines * 2 + thread % 2, first_chunk = place.row / Tile::kChunk + own;
    const char* source =
        launch.planes +
        ((int64_t{place.group} * launch.chunks + first_chunk) * launch.plane + place.first + position) * 16;
    int chunks = position < place.count ? launch.chunks - first_chunk : 0;
    if (shift != kEveryShift && !ShiftedPixel(launch, place.first + position, shift).exists) chunks = 0;
#pragma unroll
    for (int chunk = 0; chunk < kShape.m / Tile::kChunk;
         chunk += kChunksPerPass, source += kChunksPerPass * 16 * launch.plane)
      sm80::copy_async_16(tile.at(line, (own + chunk) * Tile::kChunk), source, chunk < chunks ? 16 : 0);
  }
};

template <class T>
struct ShiftLoader {
  using Tile = sm80::SharedTile<T, kShape.n, Major::kRow>;

  const GradientLaunch& launch;
  const BlockPlace& place;

  __device__ __forceinline__ void load(Tile tile, int stage) const {
    constexpr int kChunksPerLine = kShape.n / Tile::kChunk, kLinesPerPass = kThreads / kChunksPerLine;
    const unsigned thread = fresh_thread_index();
    const int own = thread % kChunksPerLine * Tile::kChunk;
    const Column column(launch, place.column + own);
    const T* source = static_cast<const T*>(launch.input.data) + place.group * launch.input.strides.channel +
                      column.channel;
#pragma unroll
    for (int pass = 0; pass < Tile::kLines / kLinesPerPass; ++pass) {
      const int line = thread / kChunksPerLine + pass * kLinesPerPass, position = stage * Tile::kDepth + line;
      const ShiftedPixel pixel(launch, place.first + position, column.shift);
      sm80::copy_async_16(tile.at(line, own), source + pixel.index * launch.input.strides.x,
                          position < place.count && pixel.exists ? 16 : 0);
    }
  }
};

// Returns whether the thread wrote a NaN.
template <class T>
__device__ __forceinline__ bool write_partials(const GradientLaunch& launch, const BlockPlace& place,
                                               SumTile<kShape.n> sums, int shift) {
  const ConvProblem& problem = launch.gradient.adjoint;
  const unsigned thread = fresh_thread_index();
  const Column column(launch, place.column + thread % kShape.n);
  if (column.channel >= problem.out_channels || (shift != kEveryShift && column.shift != shift)) return false;
  uint32_t shift_y = column.shift;
  const int shift_x = peel(shift_y, launch.shifts_x);
  bool has_nan = false;
#pragma unroll 1
  for (int row = thread / kShape.n; row < kShape.m; row += kThreads / kShape.n) {
    const PlaneContent content(launch.folds_y, launch.folds_x, launch.has_paired_chunks,
                               (place.row + row) / kVectorWidth<T>, kVectorWidth<T>);
    const int channel = content.channel + row % kVectorWidth<T>;
    const int tap_y = tap_at_shift(problem.y, content.phase_y, shift_y),
              tap_x = tap_at_shift(problem.x, content.phase_x, shift_x);
    if (channel >= problem.in_channels || tap_y < 0 || tap_x < 0) continue;
    const float sum = *sums.at(row, thread % kShape.n);
    has_nan |= isnan(sum);
    partial_row(launch.gradient, place.group, tap_y * problem.x.kernel + tap_x, place.piece,
                channel)[column.channel] = sum;
  }
  return has_nan;
}

template <Arithmetic kArithmetic>
__global__ void __launch_bounds__(kThreads, 2)
    plane_gradient_kernel(const __grid_constant__ GradientLaunch launch) {
  using T = ElementOf<kArithmetic>;
  extern __shared__ __align__(128) char ring[];
  __shared__ BlockPlace place;
  const WeightGradient& gradient = launch.gradient;
  const ConvProblem& problem = gradient.adjoint;
  if (threadIdx.x == 0) {
    uint32_t group = blockIdx.x;
    const int row = peel(group, gradient.tiles_m) * kShape.m,
              column = peel(group, gradient.tiles_n) * kShape.n;
    const int piece = peel(group, gradient.pieces);
    const uint32_t first = piece * gradient.piece_pixels;
    place = {static_cast<int>(group),
             piece,
             row,
             column,
             first,
             clamp_to(problem.samples * gradient.height.value() * gradient.width.value() - first,
                      gradient.piece_pixels),
             Column(launch, column).shift,
             min(Column(launch, column + kShape.n - 1).shift, launch.shifts - 1)};
  }
  __syncthreads();
  wait_for_previous_kernel();

  int shift = place.first_shift == place.last_shift ? place.first_shift : kEveryShift;
#pragma unroll 1
  while (true) {
    const auto sums = sm80::multiply<kShape, kArithmetic>(
        ring, PlaneLoader<T>{launch, place, shift}, ShiftLoader<T>{launch, place},
        ceil_div(place.count, PlaneLoader<T>::Tile::kDepth));
    const bool has_nan = __syncthreads_or(write_partials<T>(launch, place, sums, shift));
    if (shift == kEveryShift ? !has_nan : shift == place.last_shift) return;
    shift = shift == kEveryShift ? place.first_shift : shift + 1;
  }
}

}  // namespace

void launch_weight_gradient(const WeightGradient& gradient, const ConvPlan& planes, const char* packed_grad,
                            const PackedInput& input, const Execution& execution) {
  const GradientLaunch arguments{gradient,
                                 packed_grad + planes.margin * 16,
                                 planes.plane,
                                 planes.chunks,
                                 input,
                                 (planes.y.reach + 1) * (planes.x.reach + 1),
                                 planes.x.reach + 1,
                                 planes.y.folds,
                                 planes.x.folds,
                                 planes.skips_steps};
  dispatch_type(gradient.adjoint.dtype, [&]<class T>() {
    launch<plane_gradient_kernel<arithmetic_for(kDTypeOf<T>, Precision::kTf32)>>(
        execution, {gradient.blocks(), kThreads, kShape.shared_bytes()}, arguments);
  });
}

}  // namespace fusewright::sm90
