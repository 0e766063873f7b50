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
#include "block/sm90/box_store.cuh"
#include "block/sm90/staging.cuh"
#include "ops/gemm/sm90/schedule.cuh"

namespace fusewright::sm90 {

struct HalfGemm {
  CUtensorMap map_a;
  CUtensorMap map_b;
  CUtensorMap map_up;
  CUtensorMap map_output;  // these three only if it writes whole vectors
  CUtensorMap map_pre_activation;
  CUtensorMap map_up_pre_activation;
  GemmLaunch launch;
  SecondProduct up;
  bool k_major_a;
  bool k_major_b;
  bool writes_whole_vectors;
  bool streams_b;  // there is one row of tiles, so each reads its own B, once
  int box_rows_a;  // fewer than 64 if A has no more, since TMA is slow to make up zeros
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
    union {
      Staging<T> staging;
      typename BoxStore<T>::Buffers boxes;
    } of_warp[kConsumerWarps];
    alignas(16) float biases[kConsumers][kTileN];
    RingBarriers<kSlots> barriers;
  };

  const HalfGemm& gemm;
  Shared& shared;

  __device__ __forceinline__ void produce(Ring<kSlots>& ring) const {
    const bool is_pair = cluster_size() == 2;
    for_each_tile(gemm.launch, [&](const Tile& tile) {
      const BatchCoordinates of_a(gemm.launch.problem.batch, tile.work.matrix, &BatchOffsets::a);
      const BatchCoordinates of_b(gemm.launch.problem.batch, tile.work.matrix, &BatchOffsets::b);
      const int column = tile.work.tile_n * kColumns;
      // Rows past the edge keep stale values, and their sums are never stored.
      const int blocks_a = ceil_div(clamp_to(gemm.launch.problem.m - tile.row, kTileM), 64);
      // Tiles that share no weights start at different places along K, which spreads them over device memory.
      int turned = gemm.streams_b ? 2 * static_cast<int>(tile.work.tile_n) % tile.stages : 0;
#pragma unroll 1
      for (int stage = 0; stage < tile.stages; ++stage, ring.advance()) {
        const int k = tile.work.k + turned * kStageDepth;
        if (++turned == tile.stages) turned = 0;
        uint64_t* full = ring.acquire(sizeof(Slot::b) + blocks_a * gemm.box_rows_a * 128);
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
          if (block >= blocks_a) break;
          copy_operand_box(slot.a[block], gemm.map_a, gemm.k_major_a, tile.row + 64 * block, k, of_a, full);
        }
      }
    });
  }

  __device__ __forceinline__ void consume(Ring<kSlots> ring, int consumer) const {
    Turns turns(shared.barriers.turn, consumer);
    const int first_block = kTakesTurns ? 0 : consumer;
    BoxStore<T> boxes(shared.of_warp[uniform_warp_index()].boxes);
    int count = 0;
    for_each_tile(gemm.launch, [&](const Tile& tile) {
      if (kTakesTurns) {
        if (count++ % kConsumers != consumer) return ring.skip(tile.stages);
        turns.wait();  // also keeps this consumer from running a lap ahead of the ring
      }
      const auto biases = load_biases(tile);
      Sums sums;
      const auto issued_all = [&] {
        if (kTakesTurns) turns.pass();
      };
      if (kTakesTurns && gemm.box_rows_a < 64 && gemm.k_major_b) {  // the second block of rows is empty
        multiply<true, true, 1>(sums, ring, tile.stages, first_block, issued_all);
      } else if (gemm.k_major_a) {
        gemm.k_major_b ? multiply<true, true>(sums, ring, tile.stages, first_block, issued_all)
                       : multiply<true, false>(sums, ring, tile.stages, first_block, issued_all);
      } else {
        gemm.k_major_b ? multiply<false, true>(sums, ring, tile.stages, first_block, issued_all)
                       : multiply<false, false>(sums, ring, tile.stages, first_block, issued_all);
      }
      const int row = tile.row + 64 * first_block + uniform_warp_index() % 4 * 16;
      if (!kGated && !gemm.writes_whole_vectors) return write_any(sums, tile, row);
      share_biases(biases, consumer);
      dispatch_activation<false>(gemm.launch.problem.epilogue.activation, [&](auto function) {
        write_boxes(sums, function, shared.biases[consumer], tile, row, boxes);
      });
    });
    boxes.finish();
  }

  // One stage's products stay in flight while the next stage's are issued.
  template <bool kKMajorA, bool kKMajorB, int kBlocks = kOwnBlocks, class Callback>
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
        for (int block = 0; block < kBlocks; ++block) {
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

  // Loaded before the products and first used after them. A gated tile has the gate's, then up's.
  using OwnBiases = Vector<T, kTileN / kWarpgroupSize>;

  __device__ __forceinline__ OwnBiases load_biases(const Tile& tile) const {
    OwnBiases biases = {};
#pragma unroll
    for (int i = 0; i < kTileN / kWarpgroupSize; ++i) {
      const int place = i * kWarpgroupSize + threadIdx.x % kWarpgroupSize;
      const ChannelVector& bias = place < kColumns ? gemm.launch.problem.epilogue.bias : gemm.up.bias;
      const int column = tile.work.tile_n * kColumns + place % kColumns;
      if (bias.data && column < gemm.launch.problem.n)
        biases.elements[i] = static_cast<const T*>(bias.data)[column * bias.stride];
    }
    return biases;
  }

  __device__ __forceinline__ void share_biases(const OwnBiases& biases, int consumer) const {
    sync_consumer(consumer);  // every warp has read the last tile's
#pragma unroll
    for (int i = 0; i < kTileN / kWarpgroupSize; ++i) {
      shared.biases[consumer][i * kWarpgroupSize + threadIdx.x % kWarpgroupSize] =
          static_cast<float>(biases.elements[i]);
    }
    sync_consumer(consumer);
  }

  // A warp's results leave in pieces of 16 x 64: for each stretch of columns, each of its blocks of rows.
  static constexpr int kPieces = kOwnBlocks * kColumns / 64;

  // The usual case, in half the instructions of `write_any`: all arithmetic is done where the sums lie.
  template <class Function>
  __device__ __forceinline__ void write_boxes(const Sums& sums, Function function, const float* biases,
                                              const Tile& tile, int warp_row, BoxStore<T>& boxes) const {
    const GemmProblem& problem = gemm.launch.problem;
    const Epilogue& epilogue = problem.epilogue;
    const BatchCoordinates batch(problem.batch, tile.work.matrix, &BatchOffsets::output);
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      const int corner[4] = {static_cast<int>(tile.work.tile_n) * kColumns + piece / kOwnBlocks * 64,
                             warp_row + piece % kOwnBlocks * 64, batch.of[0], batch.of[1]};
      if (corner[0] >= static_cast<int>(problem.n) || corner[1] >= static_cast<int>(problem.m)) continue;
      // Calls `visit(i, sum + bias)` for this piece of the columns from `first_column` on.
      const auto with_biases = [&](int first_column, auto visit) {
        with_constant<kPieces>(piece, [&](int constant) {
          const int stretch = first_column + constant / kOwnBlocks * 64;
#pragma unroll
          for (int i = 0; i < 32; i += 4) {
            const auto pair = Vector<float, 2>::load(biases + stretch + 2 * i + lane_index() % 4 * 2);
#pragma unroll
            for (int j = i; j < i + 4; ++j)
              visit(j, sums[constant % kOwnBlocks][stretch / 2 + j] + pair.elements[j % 2]);
          }
        });
      };

      float values[32];
      const auto keep = [&](int i, float value) { values[i] = value; };
      if (kGated && gemm.up.pre_activation) {
        with_biases(kTileN - kColumns, keep);
        boxes.store(values, gemm.map_up_pre_activation, corner);
      }
      with_biases(0, keep);
      if (epilogue.pre_activation) boxes.store(values, gemm.map_pre_activation, corner);
#pragma unroll
      for (float& value : values) value = function.value(value);
      if constexpr (kGated) {
        with_biases(kColumns, [&](int i, float up) { values[i] *= up; });
      } else if (epilogue.scale != 1.0f) {
#pragma unroll
        for (float& value : values) value *= epilogue.scale;
      }
      boxes.store(values, gemm.map_output, corner);
    }
  }

  __device__ __forceinline__ void write_any(const Sums& sums, const Tile& tile, int warp_row) const {
    const GemmProblem& problem = gemm.launch.problem;
    Staging<T>& staging = shared.of_warp[warp_index()].staging;
    const int own_row = lane_index() / 8, own_column = lane_index() % 8 * 8;
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      const int row = warp_row + piece % kOwnBlocks * 64, rows_left = problem.m - row;
      if (rows_left <= 0) continue;
      const int column = tile.work.tile_n * kColumns + piece / kOwnBlocks * 64 + own_column;
      const ColumnWriter<T, 8> writer(problem.epilogue, column, problem.n);
      __syncwarp();
      with_constant<kPieces>(piece, [&](int constant) {
        staging.put(sums[constant % kOwnBlocks] + constant / kOwnBlocks * 32);
      });
      __syncwarp();
      float values[4 * 8];
      staging.get(values);
      writer.write_rows(tile.work.offsets.output, row + own_row, 4, (rows_left - own_row + 3) >> 2, values);
    }
  }
};

template <class T, int kTileN, bool kGated>
__global__ void __launch_bounds__(kThreads, 1) half_gemm_kernel(const __grid_constant__ HalfGemm gemm) {
  using Kernel = HalfKernel<T, kTileN, kGated>;
  extern __shared__ __align__(1024) char memory[];
  const Kernel kernel{gemm, *reinterpret_cast<typename Kernel::Shared*>(memory)};
  if (threadIdx.x == kWarpSize) prefetch_map(gemm.map_a), prefetch_map(gemm.map_b);
  if (threadIdx.x == 2 * kWarpSize && gemm.writes_whole_vectors) prefetch_map(gemm.map_output);
  run_roles(
      kernel.shared.barriers, Kernel::kTakesTurns ? kConsumerWarps / 2 : kConsumerWarps,
      [&](auto& ring) { kernel.produce(ring); },
      [&](auto ring, int consumer) { kernel.consume(ring, consumer); });
}

template <class T>
void launch_half_gemm(const GemmLaunch& described, const Plan& plan, const SecondProduct& up,
                      const Execution& execution) {
  if (!execution.is_live()) return;  // a rehearsal has no addresses to put into tensor maps
  const GemmProblem& problem = described.problem;
  const bool k_major_a = major_of(problem.a) == Major::kK, streams_b = problem.m <= kTileM;
  const int box_rows_a = k_major_a ? clamp_to(problem.m, 64) : 64;
  HalfGemm gemm{.map_a = map_matrices(problem, problem.a, problem.m, problem.k, &BatchOffsets::a, box_rows_a),
                .map_b = map_matrices(problem, problem.b, problem.n, problem.k, &BatchOffsets::b, 64,
                                      {.fetches_ahead = !streams_b}),
                .launch = described,
                .up = up,
                .k_major_a = k_major_a,
                .k_major_b = major_of(problem.b) == Major::kK,
                .writes_whole_vectors = writes_whole_vectors(problem),
                .streams_b = streams_b,
                .box_rows_a = box_rows_a};
  if (up.exists())
    gemm.map_up = map_matrices(problem, up.b, problem.n, problem.k, &BatchOffsets::b, 64,
                               {.fetches_ahead = !streams_b});
  if (gemm.writes_whole_vectors) {
    const auto map_of = [&](const void* matrix) {
      const Operand rows{matrix, problem.epilogue.row_stride, 1};
      return matrix ? map_matrices(problem, rows, problem.m, problem.n, &BatchOffsets::output,
                                   BoxStore<T>::kRows)
                    : CUtensorMap{};
    };
    gemm.map_output = map_of(problem.epilogue.output);
    gemm.map_pre_activation = map_of(problem.epilogue.pre_activation);
    gemm.map_up_pre_activation = map_of(gemm.up.pre_activation);
  }
  dispatch_bool(plan.tile_n == 256, [&]<bool kIsWide>() {
    dispatch_bool(up.exists(), [&]<bool kGated>() {
      constexpr int kTileN = kIsWide ? 256 : 128;
      constexpr int kSharedBytes = sizeof(typename HalfKernel<T, kTileN, kGated>::Shared);
      launch<half_gemm_kernel<T, kTileN, kGated>>(
          execution, persistent_shape(described, plan, execution.device(), kSharedBytes), gemm);
    });
  });
}

}  // namespace fusewright::sm90
