// dW[phase + shift * stride, o, i] = sum over the positions p of a plane of  dY[p, o, phase] * x[p - shift,
// i]
//
// A product on the portable main loop, whose rows are the planes of dY and whose columns are (shift, i). Only
// x is read once for each shift, and dY, which is larger, once in all. A block sums one piece of the
// positions, and a split reduction adds the pieces in order.
//
// The zeros beyond the edge of x would turn a NaN or an infinity in dY into a NaN that the definition lacks.
// So if the packing met one, each warp zeroes dY there too, for one of its columns' shifts in each pass.
#include <numeric>

#include "block/sm80/mainloop.cuh"
#include "ops/conv/sm90/reports.cuh"
#include "ops/conv/sm90/weight_gradient.h"
#include "ops/conv/weight_gradient.cuh"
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
  const uint32_t* reports;
  int words_of_reports;
  int shifts_of_warp;  // at most
  Divisor shifts_x;
  Divisor shifts_y;
  Divisor folds_z;
  Divisor folds_y;
  Divisor folds_x;
  bool has_paired_chunks;
};

struct BlockPlace {
  int group, piece, row, column;
  uint32_t first;  // position
  int count;
};

constexpr int kWarpColumns = kShape.n * kShape.warps_m / (kThreads / kWarpSize);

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

  __device__ __forceinline__ ShiftedPixel(const GradientLaunch& launch, uint32_t position, uint32_t shift_z) {
    const WeightGradient& gradient = launch.gradient;
    const int depth = gradient.adjoint.z.output, height = gradient.adjoint.y.output,
              width = gradient.adjoint.x.output;
    const int shift_x = peel(shift_z, launch.shifts_x), shift_y = peel(shift_z, launch.shifts_y);
    const int x = peel(position, gradient.width) - shift_x, y = peel(position, gradient.height) - shift_y,
              z = peel(position, gradient.depth) - shift_z;
    index = ((position * depth + z) * height + y) * width + x;
    exists = is_inside(z, depth) && is_inside(y, height) && is_inside(x, width);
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

// Of the columns that `is_due(column)`.
template <class T, class IsDue>
__device__ __forceinline__ void write_partials(const GradientLaunch& launch, const BlockPlace& place,
                                               SumTile<kShape.n> sums, IsDue is_due) {
  const ConvProblem& problem = launch.gradient.adjoint;
  const unsigned thread = fresh_thread_index();
  const Column column(launch, place.column + thread % kShape.n);
  if (column.channel >= problem.out_channels || !is_due(thread % kShape.n)) return;
  uint32_t shift_z = column.shift;
  const int shift_x = peel(shift_z, launch.shifts_x), shift_y = peel(shift_z, launch.shifts_y);
#pragma unroll 1
  for (int row = thread / kShape.n; row < kShape.m; row += kThreads / kShape.n) {
    const PlaneContent content(launch.folds_z, launch.folds_y, launch.folds_x, launch.has_paired_chunks,
                               (place.row + row) / kVectorWidth<T>, kVectorWidth<T>);
    const int channel = content.channel + row % kVectorWidth<T>;
    const int tap_z = tap_at_shift(problem.z, content.phase_z, shift_z),
              tap_y = tap_at_shift(problem.y, content.phase_y, shift_y),
              tap_x = tap_at_shift(problem.x, content.phase_x, shift_x);
    if (channel >= problem.in_channels || tap_z < 0 || tap_y < 0 || tap_x < 0) continue;
    const float sum = *sums.at(row, thread % kShape.n);
    partial_row(launch.gradient, place.group, (tap_z * problem.y.kernel + tap_y) * problem.x.kernel + tap_x,
                place.piece, channel)[column.channel] = sum;
  }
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
    place = {
        static_cast<int>(group),
        piece,
        row,
        column,
        first,
        clamp_to(problem.samples * gradient.depth.value() * gradient.height.value() * gradient.width.value() -
                     first,
                 gradient.piece_pixels)};
  }
  __syncthreads();
  wait_for_previous_kernel();

  const Report report = read_reports(launch.reports, launch.words_of_reports, threadIdx.x, kThreads);
  constexpr int kDepth = PlaneLoader<T>::Tile::kDepth;
  const auto multiply = [&](auto... filter) {
    return sm80::multiply<kShape, kArithmetic>(ring, PlaneLoader<T>{launch, place},
                                               ShiftLoader<T>{launch, place}, ceil_div(place.count, kDepth),
                                               filter...);
  };
  if (!__syncthreads_or(report.of_input & kNonFinite))
    return write_partials<T>(launch, place, multiply(), [](int) { return true; });

  const auto shift_at = [&](int column) { return Column(launch, place.column + column).shift; };
#pragma unroll 1
  for (int pass = 0; pass < launch.shifts_of_warp; ++pass) {
    const auto sums = multiply([&](int column, int stage) {
      uint64_t real = 0;
#pragma unroll
      for (int first = 0; first < kDepth; first += kWarpSize) {
        const ShiftedPixel pixel(launch, place.first + stage * kDepth + first + lane_index(),
                                 shift_at(column) + pass);
        real |= uint64_t{__ballot_sync(kAllLanes, pixel.exists)} << first;
      }
      return real;
    });
    write_partials<T>(launch, place, sums, [&](int column) {
      return shift_at(column) == shift_at(column / kWarpColumns * kWarpColumns) + pass;
    });
    __syncthreads();
  }
}

}  // namespace

void launch_weight_gradient(const WeightGradient& gradient, const ConvPlan& planes,
                            const PackedOperands& grad, const PackedInput& input,
                            const Execution& execution) {
  const int channels = gradient.padded_channels.value();
  const int shifts_of_warp = ceil_div(kWarpColumns + channels - std::gcd(kWarpColumns, channels), channels);
  const GradientLaunch arguments{gradient,
                                 grad.input + planes.margin * 16,
                                 planes.plane,
                                 planes.chunks,
                                 input,
                                 grad.reports,
                                 planes.words_of_reports(),
                                 shifts_of_warp,
                                 planes.x.reach + 1,
                                 planes.y.reach + 1,
                                 planes.z.folds,
                                 planes.y.folds,
                                 planes.x.folds,
                                 planes.skips_steps};
  dispatch_type(gradient.adjoint.dtype, [&]<class T>() {
    launch<plane_gradient_kernel<arithmetic_for(kDTypeOf<T>, Precision::kTf32)>>(
        execution, {gradient.blocks(), kThreads, kShape.shared_bytes()}, arguments);
  });
}

}  // namespace fusewright::sm90
