// dW[phase + shift * stride, o, i] = sum over the positions p of a plane of  dY[p, o, phase] * x[p - shift,
// i]
//
// A product on the portable main loop, whose rows are the planes of dY and whose columns are (shift, i). Only
// x is read once for each shift, and dY, which is larger, once in all. A block sums one piece of the
// positions, and a split reduction adds the pieces in order.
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
  Divisor shifts_x;
};

struct BlockPlace {
  int group, piece, row, column;
  uint32_t first;  // position
  int count;
};

struct Column {
  int channel;
  int shift_x;
  int shift_y;

  __device__ __forceinline__ Column(const GradientLaunch& launch, uint32_t column) {
    channel = peel(column, launch.gradient.padded_channels), shift_x = peel(column, launch.shifts_x),
    shift_y = column;
  }
};

template <class T>
struct PlaneLoader {
  using Tile = sm80::SharedTile<T, kShape.m, Major::kRow>;

  const GradientLaunch& launch;
  const BlockPlace& place;

  __device__ __forceinline__ void load(Tile tile, int stage) const {
    constexpr int kChunksPerPass = kThreads / Tile::kLines;
    const unsigned thread = fresh_thread_index();
    const int line = thread / 2 % Tile::kLines, position = stage * Tile::kDepth + line;
    const int own = thread / 2 / Tile::kLines * 2 + thread % 2, first_chunk = place.row / Tile::kChunk + own;
    const char* source =
        launch.planes +
        ((int64_t{place.group} * launch.chunks + first_chunk) * launch.plane + place.first + position) * 16;
    const int chunks = position < place.count ? launch.chunks - first_chunk : 0;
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
    const WeightGradient& gradient = launch.gradient;
    const int height = gradient.adjoint.y.output, width = gradient.adjoint.x.output;
    const unsigned thread = fresh_thread_index();
    const int own = thread % kChunksPerLine * Tile::kChunk;
    const Column column(launch, place.column + own);
    const T* source = static_cast<const T*>(launch.input.data) + place.group * launch.input.strides.channel +
                      column.channel;
#pragma unroll
    for (int pass = 0; pass < Tile::kLines / kLinesPerPass; ++pass) {
      const int line = thread / kChunksPerLine + pass * kLinesPerPass, position = stage * Tile::kDepth + line;
      uint32_t sample = place.first + position;
      const int x = peel(sample, gradient.width) - column.shift_x,
                y = peel(sample, gradient.height) - column.shift_y;
      sm80::copy_async_16(tile.at(line, own),
                          source + ((sample * height + y) * width + x) * launch.input.strides.x,
                          position < place.count && is_inside(y, height) && is_inside(x, width) ? 16 : 0);
    }
  }
};

// Padding turns an infinity into NaN where the definition has none, so a NaN is summed again without it.
template <class T>
__device__ __forceinline__ float sum_without_padding(const WeightGradient& gradient, const BlockPlace& place,
                                                     const Column& column, int channel, int phase_y,
                                                     int phase_x) {
  const ConvProblem& problem = gradient.adjoint;
  const T* grad = static_cast<const T*>(problem.input) +
                  (int64_t{place.group} * problem.in_channels + channel) * problem.input_strides.channel;
  const T* input =
      static_cast<const T*>(problem.epilogue.output) +
      (int64_t{place.group} * problem.out_channels + column.channel) * problem.output_strides.channel;
  float sum = 0.0f;
#pragma unroll 1
  for (int position = 0; position < place.count && !isnan(sum); ++position) {
    uint32_t sample = place.first + position;
    const int x = peel(sample, gradient.width), y = peel(sample, gradient.height);
    const int grad_y = y * problem.y.stride + phase_y - problem.y.padding,
              grad_x = x * problem.x.stride + phase_x - problem.x.padding;
    if (!is_inside(grad_y, problem.y.input) || !is_inside(grad_x, problem.x.input) ||
        !is_inside(y - column.shift_y, problem.y.output) || !is_inside(x - column.shift_x, problem.x.output))
      continue;
    const ImageStrides& strides = problem.input_strides;
    sum =
        fmaf(static_cast<float>(grad[sample * strides.outer + grad_y * strides.y + grad_x * strides.x]),
             static_cast<float>(input[problem.output_offset(sample, y - column.shift_y, x - column.shift_x)]),
             sum);
  }
  return sum;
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
                      gradient.piece_pixels)};
  }
  __syncthreads();
  wait_for_previous_kernel();

  const auto sums =
      sm80::multiply<kShape, kArithmetic>(ring, PlaneLoader<T>{launch, place}, ShiftLoader<T>{launch, place},
                                          ceil_div(place.count, PlaneLoader<T>::Tile::kDepth));
  const Column column(launch, place.column + threadIdx.x % kShape.n);
  if (column.channel >= problem.out_channels) return;
#pragma unroll 1
  for (int row = threadIdx.x / kShape.n; row < kShape.m; row += kThreads / kShape.n) {
    uint32_t chunk = (place.row + row) / kVectorWidth<T>;
    const int phase_x = peel(chunk, problem.x.stride), phase_y = peel(chunk, problem.y.stride);
    const int channel = chunk * kVectorWidth<T> + row % kVectorWidth<T>;
    const int tap_y = tap_at_shift(problem.y, phase_y, column.shift_y),
              tap_x = tap_at_shift(problem.x, phase_x, column.shift_x);
    if (channel >= problem.in_channels || tap_y < 0 || tap_x < 0) continue;
    float sum = *sums.at(row, threadIdx.x % kShape.n);
    if (isnan(sum)) sum = sum_without_padding<T>(gradient, place, column, channel, phase_y, phase_x);
    partial_row(gradient, place.group, tap_y * problem.x.kernel + tap_x, place.piece,
                channel)[column.channel] = sum;
  }
}

}  // namespace

void launch_weight_gradient(const WeightGradient& gradient, const ConvPlan& planes, const char* packed_grad,
                            const PackedInput& input, const Execution& execution) {
  const GradientLaunch arguments{
      gradient, packed_grad + planes.margin * 16, planes.plane, planes.chunks, input, planes.x.reach + 1};
  dispatch_type(gradient.adjoint.dtype, [&]<class T>() {
    launch<plane_gradient_kernel<arithmetic_for(kDTypeOf<T>, Precision::kTf32)>>(
        execution, {gradient.blocks(), kThreads, kShape.shared_bytes()}, arguments);
  });
}

}  // namespace fusewright::sm90
