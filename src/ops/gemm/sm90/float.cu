// output = epilogue(A B^T) in float32 on Hopper, as three float16 products:
//   A B^T = (low_A high_B^T + high_A low_B^T + high_A high_B^T) * unscale_A * unscale_B   for each 64 of K
// or, at TF32 precision, as the last alone for each 128. split.cuh has the parts.
//
// The kernel is persistent, with tiles of 128 x 128, and is fed through the ring of block/sm90/pipeline.cuh.
// A slot holds a stage: one record of B, which an earlier kernel has split and whose planes a cluster of two
// shares by multicast, and either a record of A or A as it is in memory, which the consumers split in
// registers. Each consumer takes 64 rows. It multiplies in its turn, and adds the stage to the running sums
// by ordinary FMAs, since tensor cores truncate as they accumulate. Splitting and adding run during the
// other's turns.
//
// loss_guard.cuh finds the sums that underflow may have harmed, and exact_sums.cuh works them out again.
#include "block/epilogue.cuh"
#include "block/sm90/staging.cuh"
#include "ops/gemm/sm90/exact_sums.cuh"
#include "ops/gemm/sm90/loss_guard.cuh"
#include "ops/gemm/sm90/raw_fragments.cuh"

namespace fusewright::sm90 {
namespace {

// How A arrives. With kHalfRecords, each half of a stage is summed on its own.
enum class FormOfA { kRecords, kHalfRecords, kKMajor, kRowMajor };

struct FloatGemm {
  CUtensorMap map_a;
  GemmLaunch launch;
  Records records;
};

template <Precision kPrecision, FormOfA kForm, bool kTransposed>
struct FloatKernel {
  using Scale = SplitScale<kPrecision>;
  static constexpr int kDepth = record_depth(kPrecision);
  static constexpr bool kSplitsA = kForm == FormOfA::kKMajor || kForm == FormOfA::kRowMajor;

  struct Slot {
    std::conditional_t<kSplitsA, char[4][kBoxBytes], Record> a;
    Record b;
  };
  static constexpr int kSlots = 3;

  struct Shared {
    Slot slots[kSlots];
    Staging<float> staging[kConsumerWarps];
    LossGuard guard[kConsumers];
    RingBarriers<kSlots> barriers;
  };

  const FloatGemm& gemm;
  Shared& shared;

  // The records that `tile` reads from one tile row of an operand that has `rows`.
  __device__ __forceinline__ const Record* records_for(const Tile& tile, const Record* records, int row,
                                                       int rows, int64_t BatchOffsets::* side) const {
    const GemmProblem& problem = gemm.launch.problem;
    const BatchCoordinates place(problem.batch, tile.work.matrix, side);
    const int64_t matrix =
        place.of[0] + place.of[1] * (problem.batch.strides[0].*side ? problem.batch.sizes[0] : 1);
    // The second block of a cluster may lie past the edge.
    const int64_t tile_row = matrix * ceil_div(rows, kRecordRows) + min(row, rows - 1) / kRecordRows;
    return records + tile_row * ceil_div(problem.k, kDepth) + tile.work.k / kDepth;
  }

  __device__ __forceinline__ void produce(Ring<kSlots>& ring) const {
    const GemmProblem& problem = gemm.launch.problem;
    const int share = sizeof(Record::planes) / cluster_size(), first_plane = cluster_rank();
    for_each_tile<kDepth>(gemm.launch, [&](const Tile& tile) {
      [[maybe_unused]] const BatchCoordinates of_a(problem.batch, tile.work.matrix, &BatchOffsets::a);
      [[maybe_unused]] const Record* a =
          records_for(tile, gemm.records.of_a, tile.row, problem.m, &BatchOffsets::a);
      const Record* b =
          records_for(tile, gemm.records.of_b, tile.work.tile_n * kRecordRows, problem.n, &BatchOffsets::b);
#pragma unroll 1
      for (int stage = 0; stage < tile.stages; ++stage, ring.advance()) {
        uint64_t* full = ring.acquire(sizeof(Slot));
        Slot& slot = shared.slots[ring.slot()];
        if constexpr (kSplitsA) {
          constexpr bool kKMajorA = kForm == FormOfA::kKMajor;
          const int k = tile.work.k + stage * kStageDepth;
#pragma unroll
          for (int box = 0; box < 4; box += kKMajorA ? 2 : 1) {
            copy_operand_box(slot.a[box], gemm.map_a, kKMajorA, tile.row + (kKMajorA ? 0 : 32 * box),
                             k + (kKMajorA ? 16 * box : 0), of_a, full);
          }
        } else {
          copy_bytes(&slot.a, a++, sizeof(Record), full);
        }
        copy_bytes(slot.b.planes[first_plane], b->planes[first_plane], share, full, cluster_size() == 2);
        copy_bytes(&slot.b.scales, &b++->scales, sizeof(RecordScales), full);
      }
    });
  }

  __device__ __forceinline__ void consume(Ring<kSlots> ring, int consumer) const {
    Turns turns(shared.barriers.turn, consumer);
    const OperandBase first_a(reinterpret_cast<char*>(&shared.slots[0].a) + consumer * kBlockBytes),
        first_b(&shared.slots[0].b);
    for_each_tile<kDepth>(gemm.launch, [&](const Tile& tile) {
      const GemmProblem& problem = gemm.launch.problem;
      prefetch_bias<float>(
          problem.epilogue,
          (kTransposed ? tile.row : tile.work.tile_n * kRecordRows) + threadIdx.x % kWarpgroupSize,
          kTransposed ? problem.m : problem.n);
      Sums sums;
      int stages_left = tile.stages;
      bool is_full = false;
#pragma unroll 1
      do {
        if (!is_full) ring.wait_until_full();
        const int offset = ring.slot() * sizeof(Slot);
        if constexpr (kSplitsA) {
          add_raw_stage(sums, first_b.plus(offset), ring, turns);
        } else {
          is_full = add_split_stage(sums, first_a.plus(offset), first_b.plus(offset), ring, turns);
        }
        ring.advance();
      } while (--stages_left > 0);
      if constexpr (kSplitsA) {  // four lanes each saw a quarter of a row
#pragma unroll
        for (RowRange& range : sums.of_row) {
          range.loss += __shfl_xor_sync(kAllLanes, range.loss, 1);
          range.loss += __shfl_xor_sync(kAllLanes, range.loss, 2);
        }
      }

      const int row = tile.row + 16 * warp_index(), column = tile.work.tile_n * kRecordRows;
      const uint64_t suspects = shared.guard[consumer].template find_suspects<kPrecision>(sums, consumer);
      if (row >= problem.m) return;
      if (gemm.launch.counters && lane_index() == 0) atomicAdd(&gemm.launch.counters->tiles, 1);
      if (__any_sync(kAllLanes, suspects != 0))
        ExactSums(gemm.launch, tile.work, row, column).redo(sums.total, suspects);
      write(sums.total, tile.work.offsets.output, row, column);
    });
  }

  // Starts the products of kCount steps from `first` on. `high(step)` and `low(step)` give A's parts.
  template <int kCount, class High, class Low>
  __device__ __forceinline__ void multiply(Sums& sums, int first, High high, Low low, OperandBase b,
                                           Turns& turns) const {
    turns.wait();
    wgmma_fence();
    if constexpr (Scale::kHasLow) {  // the small terms first, while truncation costs them least
#pragma unroll
      for (int i = 0, step = first; i < kCount; ++i, ++step) {
        wgmma(sums.stage, low(step), b.descriptor<true>(0, step), i > 0);
        wgmma(sums.stage, high(step), b.descriptor<true>(kPlaneBytes, step), true);
      }
    }
#pragma unroll
    for (int i = 0, step = first; i < kCount; ++i, ++step) {
      wgmma(sums.stage, high(step), b.descriptor<true>(0, step), Scale::kHasLow || i > 0);
      // At TF32 precision the second planes are more of K.
      if constexpr (!Scale::kHasLow)
        wgmma(sums.stage, low(step), b.descriptor<true>(kPlaneBytes, step), true);
      if (i == 1) turns.pass();  // early enough for the other's first product to queue up
    }
    wgmma_commit();
  }

  __device__ __forceinline__ static void add_in_two_steps(Sums& sums, const float (&of_b)[kLaneSums / 2]) {
#pragma unroll
    for (int i = 0; i < kLaneSums; ++i) {
      sums.total[i] =
          fmaf(sums.stage[i] * of_b[i / 4 * 2 + i % 2], sums.of_row[i / 2 % 2].last_unscale, sums.total[i]);
    }
  }

  // What this lane's columns must be multiplied by.
  __device__ __forceinline__ static void load_factors(float (&of_b)[kLaneSums / 2],
                                                      const RecordScales& scales) {
#pragma unroll
    for (int i = 0; i < kLaneSums / 2; i += 4) {
      Vector<float, 4>::load(&scales.unscale[4 * i + lane_index() % 4 * 4]).to_floats(of_b + i);
    }
    pin(of_b);
  }

  __device__ __forceinline__ static void watch(RowRange& range, const RecordScales& scales, int position) {
    range.add_stage(scales.unscale[position]);
    range.loss += scales.loss[position];
  }

  __device__ __forceinline__ static void wait_for_products(Sums& sums) {
    wgmma_wait<0>();
    pin(sums.stage);
  }

  // Both operands are records. All that can be is done while the products run, so one FMA a sum is left.
  // Returns whether the next slot is known to be full.
  __device__ __forceinline__ bool add_split_stage(Sums& sums, OperandBase a, OperandBase b,
                                                  const Ring<kSlots>& ring, Turns& turns) const {
    const Slot& slot = shared.slots[ring.slot()];
    const auto high = [&](int step) { return a.descriptor<true>(0, step); };
    const auto low = [&](int step) { return a.descriptor<true>(kPlaneBytes, step); };
    multiply<kForm == FormOfA::kHalfRecords ? kSteps / 2 : kSteps>(sums, 0, high, low, b, turns);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      watch(sums.of_row[i], slot.a.scales, 16 * warp_index() + lane_index() / 4 * 2 + i);
    watch(sums.of_column, slot.b.scales, threadIdx.x % kWarpgroupSize);
    float of_b[kLaneSums / 2];
    load_factors(of_b, slot.b.scales);
    const bool is_next_full = ring.is_next_full();

    if constexpr (kForm == FormOfA::kHalfRecords) {
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        if (half == 1) multiply<kSteps / 2>(sums, kSteps / 2, high, low, b, turns);
        wait_for_products(sums);
        if (half == 1) ring.release(ring.slot());
        add_in_two_steps(sums, of_b);
      }
    } else {
      float factors[kLaneSums];
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i)
        factors[i] = of_b[i / 4 * 2 + i % 2] * sums.of_row[i / 2 % 2].last_unscale;
      pin(factors);
      wait_for_products(sums);
      ring.release(ring.slot());
#pragma unroll
      for (int i = 0; i < kLaneSums; ++i) sums.total[i] = fmaf(sums.stage[i], factors[i], sums.total[i]);
    }
    return is_next_full;
  }

  // A is as it is in memory. Its parts leave no registers for multiplying the two factors ahead.
  __device__ __forceinline__ void add_raw_stage(Sums& sums, OperandBase b, const Ring<kSlots>& ring,
                                                Turns& turns) const {
    const Slot& slot = shared.slots[ring.slot()];
    const RawFragments<kForm == FormOfA::kKMajor> raw(slot.a[0], 16 * warp_index());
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
      pin(low[step]);
    }
    multiply<kSteps>(
        sums, 0, [&](int step) -> auto& { return high[step]; }, [&](int step) -> auto& { return low[step]; },
        b, turns);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      RowRange& range = sums.of_row[row];
      range.add_stage(scales[row].unscale());
#pragma unroll
      for (const float value : raw.values[row]) range.loss = scales[row].add_loss(value, range.loss);
      asm volatile("" : "+f"(range.loss));  // while the products run, not after
    }
    watch(sums.of_column, slot.b.scales, threadIdx.x % kWarpgroupSize);
    float of_b[kLaneSums / 2];
    load_factors(of_b, slot.b.scales);
    wait_for_products(sums);
    ring.release(ring.slot());
    add_in_two_steps(sums, of_b);
  }

  // A piece is 16 of the kernel's rows by 32 of its columns.
  __device__ __forceinline__ void write(const float (&sums)[kLaneSums], int64_t matrix_offset, int row,
                                        int column) const {
    const GemmProblem& problem = gemm.launch.problem;
    Staging<float>& staging = shared.staging[warp_index()];
    const int own_row = lane_index() / (kTransposed ? 4 : 8),
              own_column = lane_index() % (kTransposed ? 4 : 8) * 4;
#pragma unroll 1
    for (int piece = 0; piece < kRecordRows / 32 && column < problem.n; ++piece, column += 32) {
      const ColumnWriter<float, 4> writer(problem.epilogue, (kTransposed ? row : column) + own_column,
                                          kTransposed ? problem.m : problem.n);
      __syncwarp();
      with_constant<kRecordRows / 32>(piece, [&](int constant) {
        kTransposed ? staging.put_transposed(sums + 16 * constant) : staging.put(sums + 16 * constant);
      });
      __syncwarp();
      float values[4 * 4];
      if constexpr (kTransposed) {
        staging.get_transposed(values);
        writer.write_rows(matrix_offset, column + own_row, 8,
                          static_cast<int>(problem.n - column - own_row + 7) >> 3, values);
      } else {
        staging.get(values);
        writer.write_rows(matrix_offset, row + own_row, 4,
                          static_cast<int>(problem.m - row - own_row + 3) >> 2, values);
      }
    }
  }
};

template <Precision kPrecision, FormOfA kForm, bool kTransposed>
__global__ void __launch_bounds__(kThreads, 1) float_gemm_kernel(const __grid_constant__ FloatGemm gemm) {
  using Kernel = FloatKernel<kPrecision, kForm, kTransposed>;
  extern __shared__ __align__(1024) char memory[];
  const Kernel kernel{gemm, *reinterpret_cast<typename Kernel::Shared*>(memory)};
  if (Kernel::kSplitsA && threadIdx.x == kWarpSize) prefetch_map(gemm.map_a);
  run_roles(
      kernel.shared.barriers, kConsumerWarps, [&](auto& ring) { kernel.produce(ring); },
      [&](auto ring, int consumer) { kernel.consume(ring, consumer); });
}

}  // namespace

void launch_float_gemm(const GemmLaunch& described, const Plan& plan, const Records& records,
                       const Execution& execution) {
  if (!execution.is_live()) return;  // a rehearsal has no addresses to put into tensor maps
  const GemmProblem& problem = described.problem;
  FloatGemm gemm{.launch = described, .records = records};
  const auto launch_as =
      [&]<FormOfA kForm, bool kTransposed = false, Precision kPrecision = Precision::kFloat32>() {
        constexpr int kSharedBytes = sizeof(typename FloatKernel<kPrecision, kForm, kTransposed>::Shared);
        launch<float_gemm_kernel<kPrecision, kForm, kTransposed>>(
            execution, persistent_shape(described, plan, execution.device(), kSharedBytes), gemm);
      };
  if (plan.precision == Precision::kTf32)
    return launch_as.operator()<FormOfA::kRecords, false, Precision::kTf32>();
  if (plan.halves_stages) return launch_as.operator()<FormOfA::kHalfRecords>();
  if (records.of_a) return launch_as.operator()<FormOfA::kRecords>();

  dispatch_bool(major_of(problem.a) == Major::kK, [&]<bool kKMajorA>() {
    gemm.map_a = map_matrices(problem, problem.a, problem.m, problem.k, &BatchOffsets::a,
                              kKMajorA ? kTileM : kStageDepth);
    dispatch_bool(plan.swaps_operands(), [&]<bool kTransposed>() {
      launch_as.template operator()<kKMajorA ? FormOfA::kKMajor : FormOfA::kRowMajor, kTransposed>();
    });
  });
}

}  // namespace fusewright::sm90
