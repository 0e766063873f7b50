// dW[tap, o, i] = sum over the pixels p of x of  dY[p * stride + tap * dilation - padding, o] * x[p, i]
//
// Both kernels take a transposed convolution's adjoint, whose input is dY and whose output is x. A block sums
// one piece of the pixels, and a split reduction adds the pieces in order. The tiled kernel is a product on
// the portable main loop: its rows are (tap, o), gathered from the packed dY, and its columns are i. The
// per-output kernel gives a block one element, and sums in plain float32.
#include "block/sm80/mainloop.cuh"
#include "block/sm80/matrix_loader.cuh"
#include "ops/conv/weight_gradient.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace sm80 {
namespace {

struct BlockPlace {
  PixelRange range;
  int group, piece, row, column;
};

template <class T, int kRows>
struct TapLoader {
  using Tile = SharedTile<T, kRows, Major::kRow>;

  const WeightGradient& gradient;
  const PackedInput& grad;
  const BlockPlace& place;

  __device__ __forceinline__ void load(Tile tile, int stage) const {
    constexpr int kChunksPerLine = kRows / Tile::kChunk, kLinesPerPass = kThreads / kChunksPerLine;
    const unsigned thread = fresh_thread_index();
    const int position = thread % kChunksPerLine * Tile::kChunk;
    uint32_t number = place.row + position;
    const int channel = peel(number, gradient.padded_channels);
    const Tap tap = Tap::numbered(gradient, number);
    const T* source = static_cast<const T*>(grad.data) + place.group * grad.strides.channel + channel;
#pragma unroll
    for (int pass = 0; pass < Tile::kLines / kLinesPerPass; ++pass) {
      const int line = thread / kChunksPerLine + pass * kLinesPerPass;
      const Meeting meeting(gradient, place.range, stage * Tile::kDepth + line, tap);
      copy_async_16(tile.at(line, position), source + meeting.in_grad(grad.strides),
                    meeting.exists && tap.z < gradient.adjoint.z.kernel ? 16 : 0);
    }
  }
};

template <TileSize kSize, Arithmetic kArithmetic>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm<kSize, kArithmetic>)
    weight_gradient_kernel(const __grid_constant__ WeightGradient gradient,
                           const __grid_constant__ PackedInput grad,
                           const __grid_constant__ PackedInput input) {
  using T = ElementOf<kArithmetic>;
  constexpr TileShape kShape = kTileShape<kSize>;
  extern __shared__ __align__(128) char ring[];
  __shared__ BlockPlace place;
  __shared__ MatrixLoader<T, kShape.n, Major::kRow> b;
  const ConvProblem& problem = gradient.adjoint;
  if (threadIdx.x == 0) {
    uint32_t group = blockIdx.x;
    const int row = peel(group, gradient.tiles_m) * kShape.m,
              column = peel(group, gradient.tiles_n) * kShape.n;
    const int piece = peel(group, gradient.pieces);
    place = {PixelRange::of_piece(gradient, piece), static_cast<int>(group), piece, row, column};
    const T* corner = static_cast<const T*>(input.data) + piece * gradient.piece_pixels * input.strides.x +
                      group * input.strides.channel + column;
    b = {corner, 1, input.strides.x, problem.out_channels - column, place.range.count, true};
  }
  __syncthreads();
  wait_for_previous_kernel();

  const int stages = ceil_div(place.range.count, kStageDepthBytes / sizeof(T));
  const auto sums =
      multiply<kShape, kArithmetic>(ring, TapLoader<T, kShape.m>{gradient, grad, place}, b, stages);
  const int column = threadIdx.x % kShape.n;
  if (place.column + column >= problem.out_channels) return;
  for (int row = threadIdx.x / kShape.n; row < kShape.m; row += kThreads / kShape.n) {
    uint32_t tap = place.row + row;
    const int channel = peel(tap, gradient.padded_channels);
    if (channel < problem.in_channels && tap < problem.z.kernel * problem.y.kernel * problem.x.kernel)
      partial_row(gradient, place.group, tap, place.piece, channel)[place.column + column] =
          *sums.at(row, column);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    per_output_weight_gradient_kernel(const __grid_constant__ WeightGradient gradient) {
  constexpr int kInFlight = 8;
  const ConvProblem& problem = gradient.adjoint;
  uint32_t group = blockIdx.x;
  const int tap = peel(group, gradient.tiles_m);
  const int column = peel(group, problem.out_channels), channel = peel(group, problem.in_channels),
            piece = peel(group, gradient.pieces);
  const PixelRange range = PixelRange::of_piece(gradient, piece);
  const T* grad = static_cast<const T*>(problem.input) +
                  (int64_t{group} * problem.in_channels + channel) * problem.input_strides.channel;
  const T* input = static_cast<const T*>(problem.epilogue.output) +
                   (int64_t{group} * problem.out_channels + column) * problem.output_strides.channel;
  wait_for_previous_kernel();

  float sum = 0.0f, unused = 0.0f;
  for (int first = threadIdx.x; first < range.count; first += kInFlight * kThreads) {
    T grads[kInFlight], inputs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Meeting meeting(gradient, range, first + i * kThreads, Tap::numbered(gradient, tap));
      grads[i] = meeting.exists ? grad[meeting.in_grad(problem.input_strides)] : T(0.0f);
      inputs[i] = first + i * kThreads < range.count
                      ? input[problem.output_offset(meeting.sample, meeting.z, meeting.y, meeting.x)]
                      : T(0.0f);
    }
    float part = 0.0f;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      part = fmaf(static_cast<float>(grads[i]), static_cast<float>(inputs[i]), part);
    sum += part;
  }
  Team{kThreads}.sum(sum, unused);
  if (threadIdx.x == 0) partial_row(gradient, group, tap, piece, channel)[column] = sum;
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads)
    bias_gradient_kernel(const __grid_constant__ WeightGradient gradient) {
  constexpr int kInFlight = 4;
  const ConvProblem& problem = gradient.adjoint;
  uint32_t piece = blockIdx.x;
  const int channel = peel(piece, problem.in_channels);
  const PixelRange range = PixelRange::of_piece(gradient, piece);
  const T* grad = static_cast<const T*>(problem.input) + channel * problem.input_strides.channel;
  wait_for_previous_kernel();

  float sum = 0.0f, unused = 0.0f;
  for (int first = threadIdx.x; first < range.count; first += kInFlight * kThreads) {
    Vector<T, kWidth> loaded[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const Meeting meeting(gradient, range, first + i * kThreads, {});
      if (meeting.exists) loaded[i] = loaded[i].load(grad + meeting.in_grad(problem.input_strides));
    }
    float part = 0.0f;
#pragma unroll
    for (int i = 0; i < kInFlight * kWidth; ++i)
      part += static_cast<float>(loaded[i / kWidth].elements[i % kWidth]);
    sum += part;
  }
  Team{kThreads}.sum(sum, unused);
  if (threadIdx.x == 0) *partial_row(gradient, 0, 0, piece, channel) = sum;
}

}  // namespace
}  // namespace sm80

void launch_tiled_weight_gradient(const WeightGradient& gradient, const PackedInput& grad,
                                  const PackedInput& input, const Execution& execution) {
  const ConvProblem& problem = gradient.adjoint;
  dispatch_arithmetic(arithmetic_for(problem.dtype, problem.precision), [&]<Arithmetic kArithmetic>() {
    dispatch_bool(gradient.tile == sm80::kLargeTile, [&]<bool kIsLarge>() {
      constexpr auto kSize = kIsLarge ? sm80::TileSize::kLarge : sm80::TileSize::kThin;
      launch<sm80::weight_gradient_kernel<kSize, kArithmetic>>(
          execution, {gradient.blocks(), sm80::kThreads, gradient.tile.shared_bytes()}, gradient, grad,
          input);
    });
  });
}

void launch_per_output_weight_gradient(const WeightGradient& gradient, const Execution& execution) {
  dispatch_type(gradient.adjoint.dtype, [&]<class T>() {
    launch<sm80::per_output_weight_gradient_kernel<T>>(execution, {gradient.blocks(), sm80::kThreads},
                                                       gradient);
  });
}

void launch_bias_gradient(const WeightGradient& gradient, bool in_vectors, const Execution& execution) {
  dispatch_type(gradient.adjoint.dtype, [&]<class T>() {
    dispatch_bool(in_vectors, [&]<bool kInVectors>() {
      launch<sm80::bias_gradient_kernel<T, kInVectors ? 4 : 1>>(
          execution, {gradient.blocks(), sm80::kThreads}, gradient);
    });
  });
}

}  // namespace fusewright
