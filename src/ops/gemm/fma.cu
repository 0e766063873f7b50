// output = epilogue(A B^T) in plain float32, for a K so short that writing the output takes most of the time.
// The operands may have any layout and alignment.
//
// A block copies all of K for its tile into shared memory, with rows adjacent, and meets at one barrier. A
// thread then sums kRows neighbouring rows by four columns, and stores them from its registers. The columns
// are neighbours too, except that a large tile has them a quarter of its width apart if the output's rows are
// not aligned.
#include "block/epilogue.cuh"
#include "block/sm80/instructions.cuh"
#include "ops/gemm/kernels.h"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

// Neighbouring threads follow the operand's memory.
__device__ __forceinline__ void copy_tile(float* tile, int stride, const Operand& operand,
                                          const float* corner, int rows, int depth) {
  constexpr int kSide = 16;
  static_assert(kSide * kSide == kFmaThreads);
  const bool is_k_major = major_of(operand) == Major::kK;
  const int first_row = is_k_major ? threadIdx.x / kSide : threadIdx.x % kSide;
#pragma unroll 1
  for (int k = is_k_major ? threadIdx.x % kSide : threadIdx.x / kSide; k < depth; k += kSide) {
    const float* source = corner + first_row * operand.row_stride + k * operand.k_stride;
#pragma unroll 4
    for (int row = first_row; row < rows; row += kSide, source += kSide * operand.row_stride)
      sm80::copy_async(tile + k * stride + row, source);
  }
}

template <int kRows, bool kAdjacent>
__global__ void __launch_bounds__(kFmaThreads, fma_blocks_per_sm(kRows))
    fma_gemm_kernel(const __grid_constant__ GemmLaunch launch, FmaTile tile) {
  extern __shared__ __align__(16) float tile_a[];
  const GemmProblem& problem = launch.problem;
  const GemmWork work = work_of_unit(launch, blockIdx.x);
  const int64_t row = work.tile_m * tile.rows(), column = work.tile_n * tile.columns();
  const int depth = static_cast<int>(problem.k), stride = tile.stride();
  const int rows = clamp_to(problem.m - row, tile.rows()),
            columns = clamp_to(problem.n - column, tile.columns());
  float* tile_b = tile_a + tile.rows();
  wait_for_previous_kernel();

  copy_tile(tile_a, stride, problem.a, corner_of<float>(problem.a, work.offsets.a, row, 0), rows, depth);
  copy_tile(tile_b, stride, problem.b, corner_of<float>(problem.b, work.offsets.b, column, 0), columns,
            depth);
  sm80::commit_copies();
  prefetch_bias<float>(problem.epilogue, column + 8 * threadIdx.x, column + columns);
  const int own_row = (threadIdx.x >> tile.lane_bits) * kRows,
            own_column = (threadIdx.x & (tile.lanes() - 1)) * (kAdjacent ? 4 : 1);
  sm80::wait_for_copies<0>();
  __syncthreads();
  if (own_row >= rows || own_column >= columns) return;

  float sums[kRows * 4] = {};
#pragma unroll 4
  for (int k = 0; k < depth; ++k) {
    const auto a = Vector<float, kRows>::load(tile_a + k * stride + own_row);
    Vector<float, 4> b;
    if constexpr (kAdjacent) {
      b = b.load(tile_b + k * stride + own_column);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) b.elements[j] = tile_b[k * stride + own_column + j * tile.lanes()];
    }
#pragma unroll
    for (int i = 0; i < kRows * 4; ++i) sums[i] = fmaf(a.elements[i / 4], b.elements[i % 4], sums[i]);
  }

  if constexpr (kAdjacent) {
    ColumnWriter<float, 4>(problem.epilogue, column + own_column, problem.n)
        .write_rows(work.offsets.output, row + own_row, 1, rows - own_row, sums);
  } else {
#pragma unroll 1
    for (int own = own_column; own < columns; own += tile.lanes()) {
      float values[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        values[i] = sums[4 * i];
#pragma unroll
        for (int j = 4 * i; j < 4 * i + 3; ++j) sums[j] = sums[j + 1];
      }
      ColumnWriter<float, 1>(problem.epilogue, column + own, problem.n)
          .write_rows(work.offsets.output, row + own_row, 1, rows - own_row, values);
    }
  }
}

}  // namespace

void launch_fma_gemm(const GemmLaunch& gemm, const GemmPlan& plan, const Execution& execution) {
  const LaunchShape shape{gemm.units(), kFmaThreads, plan.fma_tile.shared_bytes(gemm.problem.k)};
  const FmaTile tile = plan.fma_tile;
  if (tile.rows_of_thread == 2) return launch<fma_gemm_kernel<2, true>>(execution, shape, gemm, tile);
  dispatch_bool(gemm.has_aligned_rows, [&]<bool kAdjacent>() {
    launch<fma_gemm_kernel<8, kAdjacent>>(execution, shape, gemm, tile);
  });
}

}  // namespace fusewright
