// output = epilogue(A B^T) in float32 on Hopper, as three float16 products:
//   A B^T = (low_A high_B^T + high_A low_B^T + high_A high_B^T) * unscale_A * unscale_B   for each 64 of K
// or, at TF32 precision, as the last of them alone. split.cuh has the parts.
//
// The kernel is persistent, with tiles of 128 x 128, and is fed through the ring of block/sm90/pipeline.cuh.
// A slot holds A as it is in memory, and one record of B, which an earlier kernel has split and which a
// cluster of two shares by multicast. Each consumer takes 64 rows. It splits its A in registers, multiplies
// in its turn, and adds the stage to the running sums by ordinary FMAs, since tensor cores truncate as they
// accumulate. Splitting, adding and the epilogue run during the other consumer's turns.
//
// A sum that underflow may have harmed, or that is not finite, is worked out again by exact_sums.cuh.
#include "block/epilogue.cuh"
#include "block/sm90/staging.cuh"
#include "ops/gemm/sm90/exact_sums.cuh"
#include "ops/gemm/sm90/split.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kSteps = kStageDepth / 16;
constexpr int kBoxBytes = 32 * kStageDepth * sizeof(float);  // TMA's lines are 32 floats

struct FloatGemm {
  CUtensorMap map_a;
  GemmLaunch launch;
  const char* records;
  int pass_step;  // TUNE
};

// What the guard knows of one row of an operand, over all of K.
struct alignas(16) RowRange {
  float unscale = 0.0f;  // the largest
  float loss = 0.0f;     // the sum
  float last_unscale = 0.0f;

  __device__ __forceinline__ void add_stage(float stage_unscale) {
    unscale = fmaxf(unscale, stage_unscale);
    last_unscale = stage_unscale;
  }
};

// One lane's share of A in one stage: 16 values of each of two rows, in the order of mma's fragments.
// Taking rows 2 g and 2 g + 1 where mma has g and g + 8 makes both major orders 8-byte loads without
// conflicts.
template <bool kKMajor>
struct RawFragments {
  float values[2][4 * kSteps];

  // K-major, the tile is two boxes of 128 rows by 32 of K. Otherwise it is four of 64 of K by 32 rows.
  __device__ __forceinline__ RawFragments(const char* tile, int warp_row) {
    const int row = warp_row + lane_index() / 4 * 2;
    const auto pair_at = [](const char* box, int line, int position) {
      return *reinterpret_cast<const float2*>(box + line * 128 + ((position % 32 * 4) ^ (line % 8 * 16)));
    };
#pragma unroll
    for (int i = 0; i < 4 * kSteps; i += 2) {
      const int k = 4 * i + lane_index() % 4 * 2;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        if constexpr (kKMajor) {
          const float2 pair = pair_at(tile + i / 8 * 2 * kBoxBytes, row + j, k);
          values[j][i] = pair.x, values[j][i + 1] = pair.y;
        } else {
          const float2 pair = pair_at(tile + row / 32 * kBoxBytes + 4 * i * 128, k % 8 + j, row);
          values[0][i + j] = pair.x, values[1][i + j] = pair.y;
        }
      }
    }
  }

  // Of the whole row, which four lanes share.
  __device__ __forceinline__ float largest(int row) const {
    float halves[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) halves[i % 2] = fmaxf(halves[i % 2], fabsf(values[row][i]));
    float result = fmaxf(halves[0], halves[1]);
    result = fmaxf(result, __shfl_xor_sync(kAllLanes, result, 1));
    return fmaxf(result, __shfl_xor_sync(kAllLanes, result, 2));
  }
};

template <Precision kPrecision, bool kKMajorA, bool kTransposed>
struct FloatKernel {
  using Scale = SplitScale<kPrecision>;
  static constexpr int kPlanes = Scale::kHasLow ? 2 : 1;
  static constexpr int kSlots = Scale::kHasLow ? 3 : 4;

  struct Slot {
    char a[4 * kBoxBytes];
    char b[kPlanes][kPlaneBytes];
    RecordScales scales;
  };

  struct Shared {
    Slot slots[kSlots];
    Staging<float> staging[kConsumerWarps];
    RowRange of_column[kConsumers][kRecordRows];
    RingBarriers<kSlots> barriers;
  };

  // A consumer's state while it works on one tile.
  struct Sums {
    float total[kLaneSums] = {};
    float stage[kLaneSums];  // the last one's, still scaled
    RowRange of_row[2];
    RowRange of_column;  // thread t watches column t
  };

  const FloatGemm& gemm;
  Shared& shared;

  __device__ __forceinline__ void produce(Ring<kSlots> ring) const {
    const GemmProblem& problem = gemm.launch.problem;
    const int share = record_bytes(kPrecision) / cluster_size(), share_offset = share * cluster_rank();
    for_each_tile(gemm.launch, [&](const Tile& tile) {
      const BatchCoordinates of_a(problem.batch, tile.work.matrix, &BatchOffsets::a);
      const BatchCoordinates of_b(problem.batch, tile.work.matrix, &BatchOffsets::b);
      const int64_t matrix =
          of_b.of[0] + of_b.of[1] * (problem.batch.strides[0].b ? problem.batch.sizes[0] : 1);
      const int64_t first_record =
          (matrix * gemm.launch.grid.tiles_n + tile.work.tile_n) * ceil_div(problem.k, kStageDepth) +
          tile.work.k / kStageDepth;
      const char* record = gemm.records + first_record * record_bytes(kPrecision) + share_offset;
#pragma unroll 1
      for (int stage = 0, k = tile.work.k; stage < tile.stages; ++stage, k += kStageDepth, ring.advance()) {
        uint64_t* full = ring.acquire(sizeof(Slot));
        Slot& slot = shared.slots[ring.slot()];
#pragma unroll
        for (int box = 0; box < 4; box += kKMajorA ? 2 : 1) {
          copy_operand_box(slot.a + box * kBoxBytes, gemm.map_a, kKMajorA,
                           tile.row + (kKMajorA ? 0 : 32 * box), k + (kKMajorA ? 16 * box : 0), of_a, full);
        }
        copy_bytes(slot.b[0] + share_offset, record, share, full, cluster_size() == 2);
        record += record_bytes(kPrecision);
      }
    });
  }

  __device__ __forceinline__ void consume(Ring<kSlots> ring, int consumer) const {
    Turns turns(shared.barriers.turn, consumer);
    for_each_tile(gemm.launch, [&](const Tile& tile) {
      Sums sums;
      int stages_left = tile.stages;
#pragma unroll 1
      do {
        ring.wait_until_full();
        add_stage(sums, shared.slots[ring.slot()], turns);
        __syncwarp();
        ring.release(ring.slot());
        ring.advance();
      } while (--stages_left > 0);

      const int row = tile.row + 16 * warp_index(), column = tile.work.tile_n * kRecordRows;
      const uint64_t suspects = find_suspects(sums, consumer);
      if (row >= gemm.launch.problem.m) return;
      if (gemm.launch.counters && lane_index() == 0) atomicAdd(&gemm.launch.counters->tiles, 1);
      if (__any_sync(kAllLanes, suspects != 0))
        ExactSums(gemm.launch, tile.work, row, column).redo(sums.total, suspects);
      write(sums.total, tile.work.offsets.output, row, column);
    });
  }

  __device__ __forceinline__ void add_stage(Sums& sums, const Slot& slot, Turns& turns) const {
    const OperandBase b(slot.b);
    const RawFragments<kKMajorA> raw(slot.a, 16 * warp_index());
    const Scale scales[2] = {Scale(raw.largest(0)), Scale(raw.largest(1))};
    uint32_t high[kSteps][4], low[kSteps][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &raw.values[i % 2][4 * step + i / 2 * 2];
        scales[i % 2].split(pair[0], pair[1], high[step][i], low[step][i]);
      }
      pin(high[step]);
      if constexpr (Scale::kHasLow) pin(low[step]);
    }

    turns.wait();
    wgmma_fence();
    if constexpr (Scale::kHasLow) {  // the small terms first, while truncation costs them least
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma(sums.stage, low[step], b.descriptor<true>(0, step), step > 0);
        wgmma(sums.stage, high[step], b.descriptor<true>(kPlaneBytes, step), true);
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma(sums.stage, high[step], b.descriptor<true>(0, step), Scale::kHasLow || step > 0);
      if (step == gemm.pass_step) turns.pass();  // early enough for the other's first product to queue up
    }
    wgmma_commit();

#pragma unroll
    for (int row = 0; row < 2; ++row) {
      RowRange& range = sums.of_row[row];
      range.add_stage(scales[row].unscale());
#pragma unroll
      for (const float value : raw.values[row]) range.loss = scales[row].add_loss(value, range.loss);
      asm volatile("" : "+f"(range.loss));  // while the products run, not after
    }
    sums.of_column.add_stage(slot.scales.unscale[threadIdx.x % kWarpgroupSize]);
    sums.of_column.loss += slot.scales.loss[threadIdx.x % kWarpgroupSize];

    wgmma_wait<0>();
    pin(sums.stage);
#pragma unroll
    for (int i = 0; i < kLaneSums; i += 4) {
      const float2 of_b =
          *reinterpret_cast<const float2*>(&slot.scales.unscale[2 * i + lane_index() % 4 * 2]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        sums.total[i + j] =
            fmaf(sums.stage[i + j] * (j % 2 ? of_b.y : of_b.x), scales[j / 2].unscale(), sums.total[i + j]);
      }
    }
  }

  // What underflow took from a sum is at most each operand's loss times the other's largest value. That must
  // be a small share of the sum of the terms' magnitudes, of which the total is a lower bound. So is the last
  // stage, which speaks for a total that is small only by chance.
  __device__ __forceinline__ uint64_t find_suspects(const Sums& sums, int consumer) const {
    constexpr float kFactor = Scale::kLimit / Scale::kAllowedLoss;
    sync_consumer(consumer);  // every warp has read the last tile's ranges
    RowRange of_column = sums.of_column;
    of_column.loss *= kFactor;
    shared.of_column[consumer][threadIdx.x % kWarpgroupSize] = of_column;
    RowRange of_row[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float loss = sums.of_row[row].loss;
      loss += __shfl_xor_sync(kAllLanes, loss, 1);
      loss += __shfl_xor_sync(kAllLanes, loss, 2);
      of_row[row] = {sums.of_row[row].unscale, loss * kFactor, sums.of_row[row].last_unscale};
    }
    sync_consumer(consumer);

    uint32_t suspects[2] = {};
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      const RowRange &a = of_row[i / 2 % 2],
                     b = shared.of_column[consumer][i / 4 * 8 + lane_index() % 4 * 2 + i % 2];
      const float needed = fmaf(a.loss, b.unscale, a.unscale * b.loss);
      const float shown = fmaxf(fabsf(sums.total[i]), fabsf(sums.stage[i]) * b.last_unscale * a.last_unscale);
      if (!(shown >= needed && isfinite(sums.total[i]))) suspects[i / 32] |= 1u << i % 32;
    }
    return uint64_t{suspects[1]} << 32 | suspects[0];
  }

  // A piece is 16 of the kernel's rows by 32 of its columns.
  __device__ __forceinline__ void write(const float (&sums)[kLaneSums], int64_t matrix_offset, int row,
                                        int column) const {
    const GemmProblem& problem = gemm.launch.problem;
    Staging<float>& staging = shared.staging[warp_index()];
    const int own_row = lane_index() / (kTransposed ? 4 : 8),
              own_column = lane_index() % (kTransposed ? 4 : 8) * 4;
    const auto writer_of = [&](int first_column) {
      return ColumnWriter<float, 4>(problem.epilogue, first_column + own_column,
                                    kTransposed ? problem.m : problem.n);
    };
    ColumnWriter<float, 4> next = writer_of(kTransposed ? row : column);
#pragma unroll 1
    for (int piece = 0; piece < kRecordRows / 32 && column < problem.n; ++piece, column += 32) {
      const ColumnWriter<float, 4> writer = next;
      if (!kTransposed) next = writer_of(column + 32);  // its biases arrive meanwhile
      __syncwarp();
      with_constant<kRecordRows / 32>(piece, [&](int constant) {
        kTransposed ? staging.put_transposed(sums + 16 * constant) : staging.put<4>(sums + 16 * constant);
      });
      __syncwarp();
      float values[4 * 4];
      if constexpr (kTransposed) {
        staging.get_transposed(values);
        writer.write_rows(matrix_offset, column + own_row, 8,
                          static_cast<int>(problem.n - column - own_row + 7) >> 3, values);
      } else {
        staging.get(values, own_row, 4, own_column);
        writer.write_rows(matrix_offset, row + own_row, 4,
                          static_cast<int>(problem.m - row - own_row + 3) >> 2, values);
      }
    }
  }
};

template <Precision kPrecision, bool kKMajorA, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1) float_gemm_kernel(const __grid_constant__ FloatGemm gemm) {
  using Kernel = FloatKernel<kPrecision, kKMajorA, kTransposed>;
  extern __shared__ __align__(1024) char memory[];
  const Kernel kernel{gemm, *reinterpret_cast<typename Kernel::Shared*>(memory)};
  if (threadIdx.x == kWarpSize) prefetch_map(gemm.map_a);
  run_roles(
      kernel.shared.barriers, kConsumerWarps, [&](auto ring) { kernel.produce(ring); },
      [&](auto ring, int consumer) { kernel.consume(ring, consumer); });
}

}  // namespace

void launch_float_gemm(const GemmLaunch& described, const Plan& plan, const void* records,
                       const Execution& execution) {
  if (!execution.is_live()) return;  // a rehearsal has no addresses to put into tensor maps
  const GemmProblem& problem = described.problem;
  const bool k_major = major_of(problem.a) == Major::kK;
  const FloatGemm gemm{
      map_operand(problem, problem.a, problem.m, &BatchOffsets::a, k_major ? kTileM : kStageDepth), described,
      static_cast<const char*>(records), getenv("FW_PASS") ? atoi(getenv("FW_PASS")) : 1};
  dispatch_bool(problem.precision == Precision::kTf32, [&]<bool kIsTf32>() {
    dispatch_bool(k_major, [&]<bool kKMajorA>() {
      dispatch_bool(plan.swaps_operands, [&]<bool kTransposed>() {
        constexpr Precision kPrecision = kIsTf32 ? Precision::kTf32 : Precision::kFloat32;
        constexpr int kSharedBytes = sizeof(typename FloatKernel<kPrecision, kKMajorA, kTransposed>::Shared);
        launch<float_gemm_kernel<kPrecision, kKMajorA, kTransposed>>(
            execution, persistent_shape(described, plan, execution.device(), kSharedBytes), gemm);
      });
    });
  });
}

}  // namespace fusewright::sm90
