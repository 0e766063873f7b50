// output = epilogue(A B^T) in float16 or bfloat16 on Hopper, or  activation(A B^T + bias) * (A U^T + bias')
// for a gated product, whose tile of B is half gate and half up weights.
//
// The kernel is persistent, and TMA feeds it through the ring of block/sm90/pipeline.cuh. A slot holds 64 of
// K as blocks of 64 rows, in the operand's own major order. A cluster of two shares B: each block loads one
// half and multicasts it. The consumers divide the work in one of two ways:
//   128 x 128  they take whole tiles in turn, so one's epilogue hides behind the other's products;
//   128 x 256  each takes 64 rows of every tile, which moves less data and suits a long K.
#pragma once

#include "block/epilogue.cuh"
#include "block/sm90/staging.cuh"
#include "ops/gemm/sm90/schedule.cuh"

namespace fusewright::sm90 {

struct HalfGemm {
  CUtensorMap map_a;
  CUtensorMap map_b;
  CUtensorMap map_up;
  GemmLaunch launch;
  Epilogue up;  // only its bias and pre-activation count
  bool k_major_a;
  bool k_major_b;
};

template <class T, int kTileN, bool kGated>
struct HalfKernel {
  static constexpr bool kTakesTurns = kTileN == 128;
  static constexpr int kBlocksA = kTileM / 64, kBlocksB = kTileN / 64;
  static constexpr int kOwnBlocks = kTakesTurns ? kBlocksA : 1;  // of A, for one consumer
  static constexpr int kColumns = kGated ? kTileN / 2 : kTileN;  // of the output
  static constexpr int kSlots = 24 / (kBlocksA + kBlocksB);

  using Sums = float[kOwnBlocks][kTileN / 2];

  struct Slot {
    char a[kBlocksA][kBlockBytes];
    char b[kBlocksB][kBlockBytes];
  };

  struct Shared {
    Slot slots[kSlots];
    Staging<T> staging[kConsumerWarps];
    RingBarriers<kSlots> barriers;
  };

  const HalfGemm& gemm;
  Shared& shared;

  __device__ __forceinline__ void produce(Ring<kSlots> ring) const {
    const bool is_pair = cluster_size() == 2;
    for_each_tile(gemm.launch, [&](const Tile& tile) {
      const BatchCoordinates of_a(gemm.launch.problem.batch, tile.work.matrix, &BatchOffsets::a);
      const BatchCoordinates of_b(gemm.launch.problem.batch, tile.work.matrix, &BatchOffsets::b);
      const int column = tile.work.tile_n * kColumns;
#pragma unroll 1
      for (int stage = 0, k = tile.work.k; stage < tile.stages; ++stage, k += kStageDepth, ring.advance()) {
        uint64_t* full = ring.acquire(sizeof(Slot));
        Slot& slot = shared.slots[ring.slot()];
#pragma unroll
        for (int block = 0; block < kBlocksB; ++block) {
          const int half = block / (kBlocksB / 2);
          if (is_pair && half != cluster_rank()) continue;
          copy_operand_box(slot.b[block], kGated && half == 1 ? gemm.map_up : gemm.map_b, gemm.k_major_b,
                           column + 64 * block % kColumns, k, of_b, full, is_pair);
        }
#pragma unroll
        for (int block = 0; block < kBlocksA; ++block) {
          copy_operand_box(slot.a[block], gemm.map_a, gemm.k_major_a, tile.row + 64 * block, k, of_a, full);
        }
      }
    });
  }

  __device__ __forceinline__ void consume(Ring<kSlots> ring, int consumer) const {
    Turns turns(shared.barriers.turn, consumer);
    const int first_block = kTakesTurns ? 0 : consumer;
    int count = 0;
    for_each_tile(gemm.launch, [&](const Tile& tile) {
      if (kTakesTurns) {
        if (count++ % kConsumers != consumer) return ring.skip(tile.stages);
        turns.wait();  // also keeps this consumer from running a lap ahead of the ring
      }
      const int column = tile.work.tile_n * kColumns + threadIdx.x % kColumns;
      prefetch_bias<T>(gemm.launch.problem.epilogue, column, gemm.launch.problem.n);
      Sums sums;
      const auto issued_all = [&] {
        if (kTakesTurns) turns.pass();
      };
      if (gemm.k_major_a) {
        gemm.k_major_b ? multiply<true, true>(sums, ring, tile.stages, first_block, issued_all)
                       : multiply<true, false>(sums, ring, tile.stages, first_block, issued_all);
      } else {
        gemm.k_major_b ? multiply<false, true>(sums, ring, tile.stages, first_block, issued_all)
                       : multiply<false, false>(sums, ring, tile.stages, first_block, issued_all);
      }
      const int row = tile.row + 64 * first_block + warp_index() % 4 * 16;
      kGated ? write_gated(sums, tile, row) : write(sums, tile, row);
    });
  }

  // One stage's products stay in flight while the next stage's are issued.
  template <bool kKMajorA, bool kKMajorB, class Callback>
  __device__ __forceinline__ void multiply(Sums& sums, Ring<kSlots>& ring, int stages, int first_block,
                                           Callback issued_all) const {
    int previous = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      const Slot& slot = shared.slots[ring.slot()];
      const OperandBase a(slot.a[first_block]), b(slot.b);
      ring.wait_until_full();
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kStageDepth / 16; ++step) {
#pragma unroll
        for (int block = 0; block < kOwnBlocks; ++block) {
          wgmma<T, kKMajorA, kKMajorB>(sums[block], a.descriptor<kKMajorA>(block * kBlockBytes, step),
                                       b.descriptor<kKMajorB>(0, step), stage > 0 || step > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (stage > 0) ring.release(previous);
      previous = ring.slot();
    }
    issued_all();
    wgmma_wait<0>();
    ring.release(previous);
#pragma unroll
    for (auto& of_block : sums) pin(of_block);
  }

  // A consumer's sums leave as four pieces: for each stretch of columns, each of its blocks of rows.
  static constexpr int kPieces = 4;

  template <class Put>
  __device__ __forceinline__ void stage_piece(Sums& sums, int piece, Put put) const {
    __syncwarp();
    with_constant<kPieces>(piece,
                           [&](int constant) { put(sums[constant % kOwnBlocks], constant / kOwnBlocks); });
    __syncwarp();
  }

  __device__ __forceinline__ void write(Sums& sums, const Tile& tile, int warp_row) const {
    const GemmProblem& problem = gemm.launch.problem;
    Staging<T>& staging = shared.staging[warp_index()];
    const int own_row = lane_index() / 8, own_column = lane_index() % 8 * 8;
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      const int row = warp_row + piece % kOwnBlocks * 64, rows_left = problem.m - row;
      if (rows_left <= 0) continue;
      const int column = tile.work.tile_n * kColumns + piece / kOwnBlocks * 64 + own_column;
      const ColumnWriter<T, 8> writer(problem.epilogue, column, problem.n);
      stage_piece(sums, piece, [&](const float* of_block, int stretch) {
        staging.template put<8>(of_block + 32 * stretch);
      });
      float values[4 * 8];
      staging.get(values, own_row, 4, own_column);
      writer.write_rows(tile.work.offsets.output, row + own_row, 4, (rows_left - own_row + 3) >> 2, values);
    }
  }

  // A piece is 32 columns of the gate beside the same 32 of up.
  __device__ __forceinline__ void write_gated(Sums& sums, const Tile& tile, int warp_row) const {
    const GemmProblem& problem = gemm.launch.problem;
    Staging<T>& staging = shared.staging[warp_index()];
    const int own_row = lane_index() / 4, own_column = lane_index() % 4 * 8;
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      const int row = warp_row + piece % kOwnBlocks * 64, rows_left = problem.m - row;
      if (rows_left <= 0) continue;
      const int column = tile.work.tile_n * kColumns + piece / kOwnBlocks * 32 + own_column;
      const ColumnWriter<T, 8> gate_writer(problem.epilogue, column, problem.n),
          up_writer(gemm.up, column, problem.n);
      stage_piece(sums, piece, [&](const float* of_block, int stretch) {
        staging.template put<4>(of_block + 16 * stretch);
        staging.template put<4>(of_block + 16 * stretch + kColumns / 2, 32);
      });
      float gate[2 * 8], up[2 * 8];
      staging.get(gate, own_row, 8, own_column);
      staging.get(up, own_row, 8, 32 + own_column);
      const OutputRows rows =
          gate_writer.rows_of(tile.work.offsets.output, row + own_row, 8, (rows_left - own_row + 7) >> 3);
      gate_writer.add_bias(rows, gate);
      up_writer.add_bias(rows, up);
      apply_activation<false>(problem.epilogue.activation, gate);
#pragma unroll
      for (int i = 0; i < 2 * 8; ++i) gate[i] *= up[i];
      gate_writer.store(problem.epilogue.output, rows, gate);
    }
  }
};

template <class T, int kTileN, bool kGated>
__global__ void __launch_bounds__(kThreads, 1) half_gemm_kernel(const __grid_constant__ HalfGemm gemm) {
  using Kernel = HalfKernel<T, kTileN, kGated>;
  extern __shared__ __align__(1024) char memory[];
  const Kernel kernel{gemm, *reinterpret_cast<typename Kernel::Shared*>(memory)};
  if (threadIdx.x == kWarpSize) prefetch_map(gemm.map_a), prefetch_map(gemm.map_b);
  run_roles(
      kernel.shared.barriers, Kernel::kTakesTurns ? kConsumerWarps / 2 : kConsumerWarps,
      [&](auto ring) { kernel.produce(ring); },
      [&](auto ring, int consumer) { kernel.consume(ring, consumer); });
}

template <class T>
void launch_half_gemm(const GemmLaunch& described, const Plan& plan, const UpProjection* up,
                      const Execution& execution) {
  if (!execution.is_live()) return;  // a rehearsal has no addresses to put into tensor maps
  const GemmProblem& problem = described.problem;
  HalfGemm gemm{.map_a = map_operand(problem, problem.a, problem.m, &BatchOffsets::a, 64),
                .map_b = map_operand(problem, problem.b, problem.n, &BatchOffsets::b, 64),
                .launch = described,
                .up = problem.epilogue,
                .k_major_a = major_of(problem.a) == Major::kK,
                .k_major_b = major_of(problem.b) == Major::kK};
  if (up) {
    gemm.map_up = map_operand(problem, up->b, problem.n, &BatchOffsets::b, 64);
    gemm.up.bias = up->bias, gemm.up.pre_activation = up->pre_activation;
  }
  dispatch_bool(plan.tile_n == 256, [&]<bool kIsWide>() {
    dispatch_bool(up != nullptr, [&]<bool kGated>() {
      constexpr int kTileN = kIsWide ? 256 : 128;
      constexpr int kSharedBytes = sizeof(typename HalfKernel<T, kTileN, kGated>::Shared);
      launch<half_gemm_kernel<T, kTileN, kGated>>(
          execution, persistent_shape(described, plan, execution.device(), kSharedBytes), gemm);
    });
  });
}

}  // namespace fusewright::sm90
