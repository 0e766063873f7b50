// output = epilogue(A B^T) in float32 on Hopper, as three float16 products:
//   A B^T = (low_A high_B^T + high_A low_B^T + high_A high_B^T) * unscale_A * unscale_B   for each 64 of K
// or, at TF32 precision, as the last alone for each 128. block/sm90/split/ has the parts.
//
// The kernel is persistent, with tiles of 128 x 128, and is fed through the ring of block/sm90/pipeline.cuh.
// A slot holds a stage: one record of B, which an earlier kernel has split and whose planes a cluster of two
// shares by multicast, and either a record of A or A as it is in memory, which the consumers split in
// registers. Each consumer takes 64 rows. It multiplies in its turn, and adds the stage to the running sums
// by ordinary FMAs, since tensor cores truncate as they accumulate. Splitting and adding run during the
// other's turns, but each instruction still costs the tensor cores about a cycle. So B's scales, which seldom
// change, are applied once for a run of stages.
//
// The guard then finds the sums that cannot be trusted, and a warp settles a few of them itself. With more,
// the consumer defers its half, and the tile goes to a queue. After their own tiles, all blocks take from
// that, and work each tile out again in the ring's memory: by TF32 parts, or in float64.
#include <bit>

#include "block/epilogue.cuh"
#include "block/sm90/split/double_product.cuh"
#include "block/sm90/split/suspects.cuh"
#include "block/sm90/split/tf32_product.cuh"
#include "block/sm90/split/verdict.cuh"
#include "block/sm90/staging.cuh"
#include "block/sm90/work_queue.cuh"
#include "ops/gemm/sm90/raw_fragments.cuh"
#include "ops/gemm/sm90/schedule.cuh"

namespace fusewright::sm90 {
namespace {

// How A arrives. With kRecordsSummedTwice, each half of a stage is summed on its own.
enum class FormOfA { kRecords, kRecordsSummedTwice, kKMajor, kRowMajor };

struct FloatGemm {
  CUtensorMap map_a;
  GemmLaunch launch;
  Records records;
  Divisor stages_of_zone;
  VectorReads reads;
};

// An item of the queue.
struct alignas(8) Deferred {
  uint32_t unit;
  int16_t rank;  // in the cluster
  int16_t verdict;
};

template <Precision kPrecision, FormOfA kForm, bool kTransposed>
struct FloatKernel {
  using Scale = HalfSplit<kPrecision>;
  using Sums = SplitSums;
  static constexpr int kDepth = record_depth(kPrecision);
  static constexpr bool kKMajorA = kForm == FormOfA::kKMajor,
                        kSplitsA = kKMajorA || kForm == FormOfA::kRowMajor;

  struct Slot {
    std::conditional_t<kSplitsA, char[4][kBoxBytes], Record> a;
    Record b;
  };
  static constexpr int kSlots = 3;

  struct Shared {
    Slot slots[kSlots];
    Staging<float> staging[kConsumerWarps];
    Guard<kPrecision> guard[kConsumers];
    Deferred taken;
    int verdict;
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
    bool expects_work = false;
    for_each_tile<kDepth>(gemm.launch, [&](const Tile& tile) __attribute__((always_inline)) {
      const GemmProblem& problem = gemm.launch.problem;
      prefetch_bias<float>(
          problem.epilogue,
          (kTransposed ? tile.row : tile.work.tile_n * kRecordRows) + threadIdx.x % kWarpgroupSize,
          kTransposed ? problem.m : problem.n);
      Sums sums;
      [[maybe_unused]] float run[kLaneSums] = {};
      int stages_left = uniform(tile.stages - 1);
      bool is_full = false;
#pragma unroll 1
      do {
        if (!is_full) ring.wait_until_full();
        const int offset = uniform(ring.slot()) * sizeof(Slot),
                  zone = gemm.stages_of_zone.quotient(stages_left);
        if constexpr (kSplitsA) {
          add_raw_stage(sums, first_b.plus(offset), zone, ring, turns);
        } else {
          is_full = add_split_stage(sums, run, first_a.plus(offset), first_b.plus(offset), zone,
                                    stages_left == 0, ring, turns);
        }
        ring.advance();
      } while (--stages_left >= 0);
      if constexpr (kSplitsA) sums.of_row[0].merge_in_quad(), sums.of_row[1].merge_in_quad();
      // Asked here, so that the epilogue hides the answer's latency. It also covers the earlier tiles' items.
      const int unclaimed = unclaimed_items(*gemm.records.deferred);
      sums.unlift();
      // A run or A's parts leave no registers to keep the tile's place in.
      constexpr bool kKeepsTile = kForm == FormOfA::kRecordsSummedTwice;
      const Verdict verdict =
          finish(sums, kKeepsTile ? tile : tile_of<kDepth>(gemm.launch, fresh(tile.unit)), consumer);
      report(verdict, tile.unit, consumer);
      expects_work = verdict.defers_any() || fresh(unclaimed) > 0;
    });
    if (any_in_all_consumers(expects_work)) work_off_queue(consumer);  // and the ring is free
  }

  // Writes the consumer's half of the tile, or defers it.
  __device__ __forceinline__ Verdict finish(Sums& sums, const Tile& tile, int consumer) const {
    const GemmProblem& problem = gemm.launch.problem;
    const int row = tile.row + 16 * warp_index(), column = tile.work.tile_n * kRecordRows;
    RedoCounters* counters = lane_index() == 0 && row < problem.m ? gemm.launch.counters : nullptr;
    const Suspects suspects = shared.guard[consumer].find_suspects(sums, consumer);
    if (counters) atomicAdd(&counters->tiles, 1);
    if (any_in_consumer(consumer, suspects.of_row(0) | suspects.of_row(1))) [[unlikely]] {
      const auto [a, b, depth] = lines_of(problem, tile.work, row, 16, column, kRecordRows);
      Inquiry<kPrecision> inquiry(suspects, a, b, depth, tile.stages * kDepth,
                                  gemm.stages_of_zone.value() * kDepth);
      inquiry.acquit(sums.of_row, shared.guard[consumer]);
      if (any_in_consumer(consumer, inquiry.has_too_many())) {
        if (counters) atomicAdd(&counters->redone_tiles, 1);
        return deferral(sums, consumer);
      }
      if (const int count = inquiry.count(); counters) atomicAdd(&counters->redone_sums, count);
      inquiry.redo(sums.total);
    }
    if (row < problem.m) write(sums.total, tile.work.offsets.output, row, column);
    return {};
  }

  __device__ __forceinline__ static Verdict deferral(const Sums& sums, int consumer) {
    const LineRange(&rows)[2] = sums.of_row, &column = sums.of_column;
    const bool is_extreme = fmaxf(fmaxf(rows[0].unscale, rows[1].unscale), column.unscale) >= 0x1p22f ||
                            (rows[0].marks | rows[1].marks | column.marks) & Loss::kNonFinite;
    return {Verdict::kDeferred << consumer | (any_in_consumer(consumer, is_extreme) ? Verdict::kExtreme : 0)};
  }

  __device__ __forceinline__ void report(Verdict own, uint32_t unit, int consumer) const {
    if (fresh_thread_index() % kWarpgroupSize != 0) return;
    if (const Verdict whole = own.join(shared.verdict, consumer); whole.defers_any()) [[unlikely]] {
      const Deferred item{unit, static_cast<int16_t>(cluster_rank()), static_cast<int16_t>(whole.bits)};
      push(*gemm.records.deferred, std::bit_cast<uint64_t>(item));
    }
  }

  __device__ __forceinline__ void work_off_queue(int consumer) const {
    const GemmProblem& problem = gemm.launch.problem;
    Deferred& item = shared.taken;
    const auto verdict = [&] { return Verdict{uniform(item.verdict)}; };
    const auto place = [&] { return tile_of<kDepth>(gemm.launch, uniform(item.unit), uniform(item.rank)); };
#pragma unroll 1
    while (true) {
      if (fresh_thread_index() == 0) item = std::bit_cast<Deferred>(pop(*gemm.records.deferred));
      sync_all_consumers();
      if (!verdict().defers_any()) return;
      float sums[kLaneSums] = {};
      redo(sums, place(), verdict());
      const Tile tile = place();
      const bool is_deferred = verdict().defers(consumer);
      sync_all_consumers();  // the item has been read
      const int row = tile.row + fresh_thread_index() / kWarpSize * 16;
      if (is_deferred && row < problem.m)
        write(sums, tile.work.offsets.output, row, tile.work.tile_n * kRecordRows);
    }
  }

  __device__ __forceinline__ void redo(float (&sums)[kLaneSums], const Tile& tile, Verdict verdict) const {
    using Product = Tf32Product<kTileM, kRecordRows, 4>;
    static_assert(2 * Product::kSlotBytes <= sizeof(shared.slots) &&
                  DoubleProduct::kSlotBytes == Product::kSlotBytes);
    const auto [a, b, depth] = lines_of(gemm.launch.problem, tile.work, tile.row, kTileM,
                                        tile.work.tile_n * kRecordRows, kRecordRows, gemm.reads);
    char* slots = reinterpret_cast<char*>(shared.slots);
    const auto sync = [] { sync_all_consumers(); };
    if constexpr (Scale::kHasLow) {
      if (verdict.bits & Verdict::kExtreme) return DoubleProduct(slots, a, b, depth).write_to(sums, sync);
    }
    std::conditional_t<Scale::kHasLow, sm80::LiftedSplit, sm80::RoundedSplit> split;
    Product product(slots, a, b, depth);
    product.start_loading();
    product.add_to(sums, split, sync);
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

  // What this lane's columns from `first` on must be multiplied by.
  __device__ __forceinline__ static Vector<float, 4> own_factors(const RecordScales& scales, int first) {
    return Vector<float, 4>::load(&scales.unscale[4 * first + lane_index() % 4 * 4]);
  }

  __device__ __forceinline__ static void load_factors(float (&of_b)[kLaneColumns],
                                                      const RecordScales& scales) {
#pragma unroll
    for (int i = 0; i < kLaneColumns; i += 4) own_factors(scales, i).to_floats(of_b + i);
    pin(of_b);
  }

  // A line's entries in a record.
  struct LineScales {
    float unscale;
    float loss;

    __device__ __forceinline__ LineScales(const RecordScales& scales, int position)
        : unscale(scales.unscale[position]), loss(scales.loss[position]) {}

    __device__ __forceinline__ void add_to(LineRange& range, int zone) const {
      range.add_scale(zone, unscale), range.add_loss(zone, Loss::unpack(loss));
    }
  };

  __device__ __forceinline__ static void wait_for_products(Sums& sums) {
    wgmma_wait<0>();
    pin(sums.stage);
  }

  // Both operands are records. Returns whether the next slot is known to be full.
  __device__ __forceinline__ bool add_split_stage(Sums& sums, float (&run)[kLaneSums], OperandBase a,
                                                  OperandBase b, int zone, bool is_last,
                                                  const Ring<kSlots>& ring, Turns& turns) const {
    const Slot& slot = shared.slots[ring.slot()];
    const auto high = [&](int step) { return a.descriptor<true>(0, step); };
    const auto low = [&](int step) { return a.descriptor<true>(kPlaneBytes, step); };
    multiply<kForm == FormOfA::kRecordsSummedTwice ? kSteps / 2 : kSteps>(sums, 0, high, low, b, turns);
    // This also keeps the loads behind the last product, which a wait among the products would hold up.
    const bool is_next_full = ring.is_next_full();
    const int row = 16 * warp_index() + row_in_warp(lane_index(), 0);
    const LineScales of_rows[] = {{slot.a.scales, row}, {slot.a.scales, row + 1}},
                     of_column(slot.b.scales, watched_position());
    for (int i = 0; i < 2; ++i) of_rows[i].add_to(sums.of_row[i], zone);
    of_column.add_to(sums.of_column, zone);

    float of_b[kLaneColumns];
    if constexpr (kForm == FormOfA::kRecordsSummedTwice) {
      load_factors(of_b, slot.b.scales);
      sums.choose_lift_once(of_b);
      sums.lift_columns(of_b), pin(of_b);
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        if (half == 1) multiply<kSteps / 2>(sums, kSteps / 2, high, low, b, turns);
        wait_for_products(sums);
        if (half == 1) ring.release(ring.slot());
        sums.add_stage_in_two_steps(of_b);
      }
    } else {
      const bool ends_run = is_last | __any_sync(kAllLanes, signbit(of_column.loss));
      if (!sums.has_chosen_lift()) load_factors(of_b, slot.b.scales), sums.choose_lift_once(of_b);
      float of_a[2];
      sums.lift_rows(of_a), pin(of_a);
      wait_for_products(sums);
      if (!ends_run) ring.release(ring.slot());
      sums.add_stage_to(run, of_a);
      if (ends_run) {
#pragma unroll
        for (int i = 0; i < kLaneColumns; i += 4)
          sums.end_run(run, i, own_factors(slot.b.scales, i).elements);
        ring.release(ring.slot());
      }
    }
    return __all_sync(kAllLanes, is_next_full);
  }

  // A is as it is in memory. Its parts leave no registers for a run.
  __device__ __forceinline__ void add_raw_stage(Sums& sums, OperandBase b, int zone, const Ring<kSlots>& ring,
                                                Turns& turns) const {
    const Slot& slot = shared.slots[ring.slot()];
    RawFragments<kKMajorA> raw(slot.a[0], 16 * warp_index());
    const float largest[2] = {raw.largest(0), raw.largest(1)};
    Scale scales[2] = {Scale(largest[0]), Scale(largest[1])};
    const bool is_extreme = Scale::is_extreme(largest[0]) | Scale::is_extreme(largest[1]);
    if (is_extreme) [[unlikely]] {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        scales[row] = Scale::taming(raw.values[row], largest[row]);
        sums.of_row[row].add_loss(zone, scales[row].loss_of(raw.values[row]));
      }
    }
    uint32_t high[kSteps][4], low[kSteps][4];
    raw.split(scales, high, low);
    const bool may_have_lost = __any_sync(kAllLanes, Scale::has_small_or_zero(high));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) pin(high[step]), pin(low[step]);
    multiply<kSteps>(
        sums, 0, [&](int step) -> auto& { return high[step]; }, [&](int step) -> auto& { return low[step]; },
        b, turns);
    if (may_have_lost) add_losses(sums, slot, zone, scales, is_extreme);
    for (int row = 0; row < 2; ++row) sums.of_row[row].add_scale(zone, scales[row].unscale());
    LineScales(slot.b.scales, watched_position()).add_to(sums.of_column, zone);
    float of_b[kLaneColumns];
    load_factors(of_b, slot.b.scales);
    sums.choose_lift_once(of_b);
    sums.lift_columns(of_b), pin(of_b);
    wait_for_products(sums);
    ring.release(ring.slot());
    sums.add_stage_in_two_steps(of_b);
  }

  // Reads A again, since no registers are left to keep it while the products run.
  __device__ __forceinline__ static void add_losses(Sums& sums, const Slot& slot, int zone,
                                                    const Scale (&scales)[2], bool is_done) {
    const RawFragments<kKMajorA> whole(slot.a[0], 16 * warp_index());
    if (is_done | !(scales[0].loses(whole.values[0]) | scales[1].loses(whole.values[1]))) return;
    asm volatile("" ::: "memory");
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const RawFragments<kKMajorA, 1> part(slot.a[0], 16 * warp_index(), step);
#pragma unroll
      for (int row = 0; row < 2; ++row)
        sums.of_row[row].add_loss(zone, scales[row].loss_of(part.values[row]));
    }
  }

  // A piece is 16 of the kernel's rows by 32 of its columns.
  __device__ __forceinline__ void write(const float (&sums)[kLaneSums], int64_t matrix_offset, int row,
                                        int column) const {
    const GemmProblem& problem = gemm.launch.problem;
    const unsigned thread = fresh_thread_index(), lane = thread % kWarpSize;
    Staging<float>& staging = shared.staging[thread / kWarpSize];
    const int own_row = lane / (kTransposed ? 4 : 8), own_column = lane % (kTransposed ? 4 : 8) * 4;
#pragma unroll 1
    for (int piece = 0; piece < kRecordRows / 32 && column < problem.n; ++piece, column += 32) {
      const ColumnWriter<float, 4> writer(problem.epilogue, (kTransposed ? row : column) + own_column,
                                          kTransposed ? problem.m : problem.n);
      __syncwarp();
      with_constant<kRecordRows / 32>(piece, [&](int constant) {
        kTransposed ? staging.put_transposed(sums + 16 * constant, lane)
                    : staging.put(sums + 16 * constant, lane);
      });
      __syncwarp();
      float values[4 * 4];
      if constexpr (kTransposed) {
        staging.get_transposed(values, lane);
        writer.write_rows(matrix_offset, column + own_row, 8,
                          static_cast<int>(problem.n - column - own_row + 7) >> 3, values);
      } else {
        staging.get(values, lane);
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
  if (threadIdx.x == 0) kernel.shared.verdict = 0;
  if (Kernel::kSplitsA && threadIdx.x == kWarpSize) prefetch_map(gemm.map_a);
  run_roles(
      kernel.shared.barriers, kConsumerWarps, [&](auto& ring) { kernel.produce(ring); },
      [&](auto ring, int consumer) __attribute__((always_inline)) { kernel.consume(ring, consumer); });
}

}  // namespace

void launch_float_gemm(const GemmLaunch& described, const Plan& plan, const Records& records,
                       const Execution& execution) {
  if (!execution.is_live()) return;  // a rehearsal has no addresses to put into tensor maps
  const GemmProblem& problem = described.problem;
  const int64_t stages = ceil_div(described.grid.split_depth, record_depth(plan.precision));
  FloatGemm gemm{.launch = described,
                 .records = records,
                 .stages_of_zone = ceil_div(stages, LineRange::kZones),
                 .reads = vector_reads(problem)};
  const auto launch_as =
      [&]<FormOfA kForm, bool kTransposed = false, Precision kPrecision = Precision::kFloat32>() {
        constexpr int kSharedBytes = sizeof(typename FloatKernel<kPrecision, kForm, kTransposed>::Shared);
        launch<float_gemm_kernel<kPrecision, kForm, kTransposed>>(
            execution, persistent_shape(described, plan, execution.device(), kSharedBytes), gemm);
      };
  if (plan.precision == Precision::kTf32)
    return launch_as.operator()<FormOfA::kRecords, false, Precision::kTf32>();
  if (plan.halves_stages) return launch_as.operator()<FormOfA::kRecordsSummedTwice>();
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
