// output = epilogue(A B^T) in float32, for sums too short to repay a pass that splits the operands ahead.
// They may have any layout and alignment.
//
// A block takes one piece of K of a tile, and each of its two warpgroups half of that tile. Threads load a
// stage of 32 of K into registers, and store its high and low parts (block/sm80/split.cuh) in one of two
// slots, K-major in the 128-byte swizzle. They do that while the stage before is multiplied, so a stage needs
// one barrier. The sums then replace the slots, and after another barrier tile_writer.cuh finishes them.
#include "block/sm80/split.cuh"
#include "block/sm90/pipeline.cuh"
#include "ops/gemm/sm90/plan.h"
#include "ops/gemm/tile_writer.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kDepth = kShortStageDepth, kLineBytes = kDepth * sizeof(float);
constexpr int kStagesPrefetched = 16;

// One thread's share of an operand's stages: four of K, in every 32nd row.
template <int kRows>
class Feeder {
 public:
  __device__ __forceinline__ Feeder(const Operand& operand, const float* corner, int64_t rows,
                                    bool in_vectors)
      : operand_(operand), in_vectors_(in_vectors) {
    const bool is_k_major = major_of(operand) == Major::kK;
    const int row = is_k_major ? threadIdx.x / 8 : threadIdx.x % 32,
              chunk = is_k_major ? threadIdx.x % 8 : threadIdx.x / 32;
    k_ = 4 * chunk, rows_left_ = clamp_to(rows, kRows) - row;
    source_ = corner + row * operand.row_stride + k_ * operand.k_stride;
    offset_ = row * kLineBytes + (chunk ^ row % 8) * 16;
  }

  // Loads the next stage of a piece that is `depth` long.
  __device__ __forceinline__ void load(int depth) {
    const float* source = source_;
    if (in_vectors_) {
#pragma unroll
      for (int i = 0; i < kRows / 32; ++i, source += 32 * operand_.row_stride)
        held_[i] = k_ < depth && 32 * i < rows_left_ ? Quad::load(source) : Quad{};
    } else {
#pragma unroll
      for (int i = 0; i < kRows / 32; ++i, source += 32 * operand_.row_stride) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          held_[i].elements[j] = k_ + j < depth && 32 * i < rows_left_ ? source[j * operand_.k_stride] : 0.0f;
      }
    }
    source_ += kDepth * operand_.k_stride, k_ += kDepth;
  }

  // The low parts follow the high ones.
  __device__ __forceinline__ void store(char* target, sm80::RangeGuard& guard) const {
#pragma unroll
    for (int i = 0; i < kRows / 32; ++i) {
      Vector<uint32_t, 4> high, low;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        guard.see(held_[i].elements[j]);
        sm80::split_float(__float_as_uint(held_[i].elements[j]), high.elements[j], low.elements[j]);
      }
      high.store(reinterpret_cast<uint32_t*>(target + offset_ + 32 * i * kLineBytes));
      low.store(reinterpret_cast<uint32_t*>(target + offset_ + (32 * i + kRows) * kLineBytes));
    }
  }

  // Starts the later stages on their way to L2.
  __device__ __forceinline__ void prefetch(const float* corner, int64_t rows, int depth) const {
    const bool is_k_major = major_of(operand_) == Major::kK;
    const int line = threadIdx.x % kRows, row = is_k_major ? line : line / kDepth * 32;
    if (row >= rows) return;
#pragma unroll 1
    for (int k = (1 + threadIdx.x / kRows) * kDepth + (is_k_major ? 0 : line % kDepth);
         k < min(depth, kStagesPrefetched * kDepth); k += kWriterThreads / kRows * kDepth)
      asm volatile(
          "prefetch.global.L2 [%0];" ::"l"(corner + row * operand_.row_stride + k * operand_.k_stride));
  }

 private:
  using Quad = Vector<float, 4>;

  const Operand& operand_;
  bool in_vectors_;
  const float* source_;
  int k_;
  int rows_left_;
  int offset_;
  Quad held_[kRows / 32];
};

// By plain FMAs, which are slow but right for every input.
template <int kColumns>
__device__ __forceinline__ void redo_tile(SumTile<kColumns> tile, int tile_rows, const GemmProblem& problem,
                                          const GemmWork& work) {
#pragma unroll 1
  for (int i = threadIdx.x; i < tile_rows * kColumns; i += kWriterThreads) {
    const int64_t row = work.tile_m * tile_rows + i / kColumns,
                  column = work.tile_n * kColumns + i % kColumns;
    if (row >= problem.m || column >= problem.n) continue;
    const float *a = corner_of<float>(problem.a, work.offsets.a, row, work.k),
                *b = corner_of<float>(problem.b, work.offsets.b, column, work.k);
    float sum = 0.0f;
#pragma unroll 1
    for (int first = 0; first < work.depth; first += kDepth) {
      float part = 0.0f;
#pragma unroll 4
      for (int k = first; k < min(first + kDepth, static_cast<int>(work.depth)); ++k)
        part = fmaf(a[k * problem.a.k_stride], b[k * problem.b.k_stride], part);
      sum += part;
    }
    *tile.at(i / kColumns, i % kColumns) = sum;
  }
}

template <int kRows, int kColumns>
__global__ void __launch_bounds__(kWriterThreads, kRows* kColumns > 64 * 64 ? 2 : 3)
    short_gemm_kernel(const __grid_constant__ GemmLaunch launch, bool a_in_vectors, bool b_in_vectors,
                      bool in_cluster) {
  constexpr int kOwnColumns = kRows == 128 ? kColumns : kColumns / 2, kSums = kOwnColumns / 2;
  constexpr int kBytesOfA = 2 * kRows * kLineBytes, kSlotBytes = short_slot_bytes(kRows, kColumns);
  extern __shared__ __align__(1024) char slots[];
  __shared__ TilePlace place;
  const GemmProblem& problem = launch.problem;
  const GemmWork work = work_of_unit(launch, blockIdx.x);
  const int64_t row = work.tile_m * kRows, column = work.tile_n * kColumns;
  const int depth = static_cast<int>(work.depth), half = warpgroup_index();
  const int own_row = kRows == 128 ? 64 * half : 0, own_column = kRows == 128 ? 0 : kOwnColumns * half;
  const float *corner_a = corner_of<float>(problem.a, work.offsets.a, row, work.k),
              *corner_b = corner_of<float>(problem.b, work.offsets.b, column, work.k);
  Feeder<kRows> a(problem.a, corner_a, problem.m - row, a_in_vectors);
  Feeder<kColumns> b(problem.b, corner_b, problem.n - column, b_in_vectors);
  const OperandBase first_a(slots + own_row * kLineBytes),
      first_b(slots + kBytesOfA + own_column * kLineBytes);
  if (threadIdx.x == 0) place = {work.offsets.output, row, column, work.split};
  wait_for_previous_kernel();

  a.load(depth), b.load(depth);
  a.prefetch(corner_a, problem.m - row, depth), b.prefetch(corner_b, problem.n - column, depth);
  prefetch_bias<float>(problem.epilogue, column + threadIdx.x, min(problem.n, column + kColumns));
  sm80::RangeGuard guard;
  const auto fill = [&](int stage) {
    if (stage * kDepth >= depth) return;
    a.store(slots + stage % 2 * kSlotBytes, guard),
        b.store(slots + stage % 2 * kSlotBytes + kBytesOfA, guard);
    ptx::fence_proxy_async(ptx::space_shared);
    if ((stage + 1) * kDepth < depth) a.load(depth), b.load(depth);
  };
  fill(0);
  float sums[kSums] = {}, part[kSums] = {};
#pragma unroll 1
  for (int stage = 0; stage * kDepth < depth; ++stage) {
    const OperandBase of_a = first_a.plus(stage % 2 * kSlotBytes),
                      of_b = first_b.plus(stage % 2 * kSlotBytes);
    const auto add = [&](bool is_low_a, bool is_low_b, bool continues) {
#pragma unroll
      for (int step = 0; step < 4; ++step)
        wgmma<float>(part, of_a.descriptor<true>(is_low_a * kRows * kLineBytes, step),
                     of_b.descriptor<true>(is_low_b * kColumns * kLineBytes, step), continues || step > 0);
    };
    __syncthreads();
    pin(part);
    wgmma_fence();
    add(true, false, false), add(false, true, true), add(false, false, true);
    wgmma_commit();
    fill(stage + 1);
    wgmma_wait<0>();
    pin(part);
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] += part[i];
  }

#pragma unroll
  for (const float sum : sums) guard.see_sum(sum);
  const SumTile<kColumns> tile{reinterpret_cast<float*>(slots)};
  if (__syncthreads_or(guard.is_tripped())) {
    redo_tile(tile, kRows, problem, work_of_unit(launch, fresh(blockIdx.x)));
  } else {
    tile.store_atoms(sums, own_row + threadIdx.x % kWarpgroupSize / kWarpSize * 16, own_column);
  }
  __syncthreads();
  const TileWriter<float, kColumns> writer{launch, place, tile, kRows};
  in_cluster ? writer.write_in_cluster() : writer.write();
}

}  // namespace

void launch_short_gemm(const GemmLaunch& gemm, const Plan& plan, const Execution& execution) {
  const GemmProblem& problem = gemm.problem;
  const auto in_vectors = [&](const Operand& operand, int64_t rows, int64_t BatchOffsets::* side) {
    const OperandLayout layout = layout_of(problem, operand, rows, side);
    return layout.major == Major::kK && layout.in_chunks && problem.k % 4 == 0;
  };
  const int least_bytes = plan.needs_partials() ? bytes_that_spread(gemm.units(), 1, execution.device()) : 0;
  const auto launch_as = [&]<int kRows, int kColumns>() {
    if (plan.tile_m != kRows || plan.tile_n != kColumns) return;
    static_assert(SumTile<kColumns>::bytes(kRows) <= short_slot_bytes(kRows, kColumns));
    const int bytes = std::max(plan.slots * short_slot_bytes(kRows, kColumns), least_bytes);
    launch<short_gemm_kernel<kRows, kColumns>>(execution, {gemm.units(), kWriterThreads, bytes, plan.cluster},
                                               gemm, in_vectors(problem.a, problem.m, &BatchOffsets::a),
                                               in_vectors(problem.b, problem.n, &BatchOffsets::b),
                                               plan.cluster > 1);
  };
  launch_as.operator()<64, 64>(), launch_as.operator()<128, 32>(), launch_as.operator()<128, 64>(),
      launch_as.operator()<64, 128>();
}

}  // namespace fusewright::sm90
