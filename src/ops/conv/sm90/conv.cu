// A convolution on Hopper, as products of 64 output channels by a stretch of the planes (plan.h).
//
// The kernel is persistent, and is fed through the ring of block/sm90/pipeline.cuh. A slot holds a few chunks
// of input channels for one row of taps: the weights of each horizontal tap, and one line of each plane.
// Lines are not swizzled, so wgmma can start at any pixel, and all horizontal taps read the same copy. Each
// phase has its own sums and its own taps. The consumers take whole tiles in turn, so that one's epilogue
// (tile_writer.cuh) hides behind the other's products. Exact float32 is three TF32 products, as in
// block/sm80/split/parts.cuh. If the packing found odd values, every tile takes the careful route.
#include <bit>

#include "block/sm90/pipeline.cuh"
#include "ops/conv/sm90/careful.cuh"
#include "ops/conv/sm90/reports.cuh"
#include "ops/conv/sm90/tile_writer.cuh"

namespace fusewright::sm90 {
namespace {

constexpr int kSlots = kConvSlots;

struct Shared {
  char ring[kConvRingBytes];
  WriterMemory of_warp[kConsumerWarps];
  RingBarriers<kSlots> barriers;
};

template <Arithmetic kArithmetic, bool kPaired, bool kHasShortcut = false>
struct ConvKernel {
  using T = ElementOf<kArithmetic>;
  using Writer = TileWriter<kArithmetic, kPaired, kHasShortcut>;
  using Sums = float[kConvTileOutputs / 2];
  using HalfOfSums = float[kConvTileOutputs / 4];
  static constexpr int kParts = kArithmetic == Arithmetic::kSplitFloat32 ? 2 : 1, kPhases = kPaired ? 2 : 1;
  static constexpr int kWordsOfTap = kConvTileOutputs / kWarpSize;

  const ConvLaunch& launch;
  const ConvPlan& plan;
  Shared& shared;

  __device__ __forceinline__ const PhaseTaps& taps_x(const ConvTile& tile, int phase) const {
    return plan.x.taps[kPaired ? 2 * tile.bundle + phase : 0];
  }

  // Along z and along y.
  __device__ __forceinline__ int2 taps_of_row(const ConvTile& tile, int row) const {
    int tap_z = 0;
#pragma unroll 1
    for (const int count = plan.y.taps[tile.phase_y].count; row >= count; row -= count) ++tap_z;
    return {tap_z, row};
  }

  __device__ __forceinline__ int tap_bytes() const { return plan.stage_chunks * kParts * kChunkOfWeights; }

  __device__ __forceinline__ int weights_offset(const ConvTile& tile, int stage, int slot) const {
    return (plan.keeps_weights ? plan.first_stages[tile.phase_y] + stage : slot) * plan.stage_weight_bytes;
  }
  __device__ __forceinline__ int lines_offset(int slot) const {
    return plan.lines_offset + slot * plan.stage_line_bytes();
  }

  // A slot takes many small copies, which one thread cannot issue fast enough. So each has a warp of its own.
  __device__ __forceinline__ void produce(Ring<kSlots>& ring) const {
    uint32_t kept_phases = 0;
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < plan.tiles; index += gridDim.x) {
      const ConvTile tile(plan, index);
#pragma unroll 1
      for (int row = 0; row < tile.rows_of_taps(plan); ++row) {
#pragma unroll 1
        for (int step = 0; step < plan.stages_of_tap; ++step, ring.advance()) {
          if (ring.slot() == fresh_thread_index() / kWarpSize % kSlots)
            fill_slot(ring, tile, row, step, kept_phases >> tile.phase_y & 1);
        }
      }
      kept_phases |= plan.keeps_weights << tile.phase_y;
    }
  }

  __device__ __forceinline__ void fill_slot(const Ring<kSlots>& ring, const ConvTile& tile, int row, int step,
                                            bool has_weights) const {
    const int chunk = step * plan.stage_chunks;
    const PhaseTaps &taps_z = plan.z.taps[tile.phase_z], &taps_y = plan.y.taps[tile.phase_y];
    const auto [tap_z, tap_y] = taps_of_row(tile, row);
    const int taps = taps_x(tile, 0).count + (kPaired ? taps_x(tile, 1).count : 0),
              lines = plan.stage_chunks * kParts;
    uint64_t* full = ring.acquire((has_weights ? 0 : taps * tap_bytes()) + plan.stage_line_bytes());

    const int pixel = static_cast<int>(plan.margin) + tile.span * plan.span + tile.start +
                      (taps_z.input_position(plan.z.first_step, tap_z) * plan.y.pitch.value() +
                       taps_y.input_position(plan.y.first_step, tap_y)) *
                          plan.x.pitch.value() +
                      plan.x.first_step - plan.x.reach;
    const char* line =
        launch.packed.input + (int64_t{tile.group * plan.chunks + chunk} * kParts * plan.plane + pixel) * 16;
    char* target = shared.ring + lines_offset(ring.slot());
#pragma unroll 1
    for (int i = 0; i < lines; ++i, line += plan.plane * 16, target += plan.line_bytes())
      copy_bytes(target, line, plan.line_bytes(), full);

    if (has_weights) return;
    const int row_of_taps =
        (((tile.group * plan.channel_tiles.value() + tile.channel_tile) * plan.z.axis.kernel +
          taps_z.kernel_position(tap_z)) *
             plan.y.axis.kernel +
         taps_y.kernel_position(tap_y)) *
        plan.x.axis.kernel;
    target = shared.ring + weights_offset(tile, row * plan.stages_of_tap + step, ring.slot());
#pragma unroll
    for (int phase = 0; phase < kPhases; ++phase) {
#pragma unroll 1
      for (int tap = 0; tap < taps_x(tile, phase).count; ++tap, target += tap_bytes()) {
        const int first = (row_of_taps + taps_x(tile, phase).kernel_position(tap)) * plan.chunks + chunk;
        copy_bytes(target, launch.packed.weight + int64_t{first} * kParts * kChunkOfWeights, tap_bytes(),
                   full);
      }
    }
  }

  __device__ __forceinline__ void consume(Ring<kSlots> ring, int consumer) const {
    const OperandBase base(shared.ring);
    const bool masks_padding = !launch.problem.is_ordinary();  // there stock too multiplies it
    const Care care = care_for(
        read_reports(launch.packed.reports, masks_padding || kParts == 2 ? plan.words_of_reports() : 0),
        masks_padding);
    const auto stages_of = [&](const ConvTile& tile) { return tile.rows_of_taps(plan) * plan.stages_of_tap; };
#pragma unroll 1
    for (uint32_t index = blockIdx.x + consumer * gridDim.x; index < plan.tiles;
         index += kConsumers * gridDim.x) {
      if (index >= gridDim.x) ring.skip(stages_of(ConvTile(plan, index - gridDim.x)));  // the other's
      const ConvTile tile(plan, index);
      const int stages = stages_of(tile);
      Writer(launch, index, shared.of_warp[warp_index()]).load_channels();
      Sums sums = {};
      Turns turns(shared.barriers.turn, consumer, plan.blocks.quotient(index) / kConsumers);
      const auto multiply_by = [&]<int kChunks>() {
        if (care.masks || care.lifts_input) {
          multiply_in_pieces<kChunks, true>(sums, tile, index, stages, base, ring, turns, care.lifts_input);
        } else if constexpr (kParts == 2) {
          multiply_in_pieces<kChunks, false>(sums, tile, index, stages, base, ring, turns, false);
        } else {
          multiply<kChunks>(sums, tile, stages, base, ring, turns);
        }
      };
      if (kParts == 2 && (care.lifts_weights || care.may_overflow)) {
        if constexpr (kParts == 2) multiply_lifted(sums, index, stages, ring, turns, care);
      } else if (kParts == 1 && !kPaired && plan.skips_steps) {
        multiply_tapped_steps(sums, stages, base, ring, turns, tile);
      } else {
        plan.stage_chunks == 2   ? multiply_by.template operator()<2>()
        : plan.stage_chunks == 4 ? multiply_by.template operator()<4>()
                                 : multiply_by.template operator()<8 / kParts>();
      }
      index = fresh(index);
      Writer(launch, index, shared.of_warp[fresh_thread_index() / kWarpSize]).write(sums);
    }
  }

  struct Care {
    bool masks;
    bool lifts_weights;
    bool lifts_input;
    bool may_overflow;  // when lifted
  };

  __device__ __forceinline__ static Care care_for(const Report& report, bool masks_padding) {
    const bool lifts_input = kParts == 2 && report.lifts_input();
    return {masks_padding && (report.of_weights & kNonFinite), kParts == 2 && report.lifts_weights(),
            lifts_input, lifts_input && ((report.of_weights | report.of_input) & kHuge)};
  }

  // `visit(weights, pixels)` issues the products for 32 bytes of K. It is called for all that one phase has
  // in a slot. They are issued in groups, since a group of one leaves the tensor cores idle half the time.
  template <int kChunks, class Visit>
  __device__ __forceinline__ void for_each_step(const ConvTile& tile, int phase, OperandBase base, int stage,
                                                int slot, Visit visit) const {
    const PhaseTaps& taps = taps_x(tile, phase);
    const int weights_apart = kParts * kChunkOfWeights, lines_apart = kParts * plan.line_bytes();
    uint64_t weights = base.plain_descriptor(
        weights_offset(tile, stage, slot) + (kPaired && phase ? taps_x(tile, 0).count * tap_bytes() : 0),
        weights_apart);
    uint64_t pixels =
        base.plain_descriptor(lines_offset(slot) + taps.input_position(plan.x.reach, 0) * 16, lines_apart);
    const int to_next_tap = -16 * taps.input_step;
    int left = taps.count;
    const auto issue = [&]<int kTaps>() {
#pragma unroll 1
      for (; left >= kTaps; left -= kTaps) {
        wgmma_fence();
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
          for (int chunk = 0; chunk < kChunks; chunk += 2)
            visit(moved(weights, chunk * weights_apart), moved(pixels, chunk * lines_apart));
          weights = moved(weights, tap_bytes()), pixels = moved(pixels, to_next_tap);
        }
        wgmma_commit();
      }
    };
    if constexpr (kChunks <= 4 && kParts == 1) issue.template operator()<3>(), issue.template operator()<2>();
    issue.template operator()<1>();
  }

  // One stage's products stay in flight while the next stage's are issued.
  template <int kChunks>
  __device__ __forceinline__ void multiply(Sums& sums, const ConvTile& tile, int stages, OperandBase base,
                                           Ring<kSlots>& ring, Turns& turns) const {
    pin(sums);
    turns.wait();
    int previous = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      ring.wait_until_full();
#pragma unroll
      for (int phase = 0; phase < kPhases; ++phase) {
        auto& own = reinterpret_cast<std::conditional_t<kPaired, HalfOfSums, Sums>*>(sums)[phase];
        for_each_step<kChunks>(tile, phase, base, stage, ring.slot(), [&](uint64_t weights, uint64_t pixels) {
          wgmma<T>(own, weights, pixels, true);
        });
      }
      wgmma_wait<1>();
      if (stage > 0) ring.release(previous);
      previous = ring.slot();
    }
    turns.pass();
    wgmma_wait<0>();
    if (stages > 0) ring.release(previous);
    pin(sums);
  }

  // As `multiply`, for an input whose phases lack some of the taps.
  __device__ __forceinline__ void multiply_tapped_steps(Sums& sums, int stages, OperandBase base,
                                                        Ring<kSlots>& ring, Turns& turns,
                                                        const ConvTile& tile) const {
    pin(sums);
    turns.wait();
    int previous = 0, shift_z = plan.z.reach, shift_y = plan.y.reach, chunk = 0;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      const uint64_t weights = base.plain_descriptor(uniform(weights_offset(tile, stage, ring.slot())),
                                                     kChunkOfWeights),
                     pixels = base.plain_descriptor(uniform(lines_offset(ring.slot())), plan.line_bytes());
      // Lane 8 p + s asks for the stage's pair p of chunks, at every eighth shift from s on.
      const int lane = fresh_thread_index() % kWarpSize;
      const PlaneContent content(plan, chunk + lane / 8 * 2, 0);
      const bool has_row = lane / 8 * 2 < plan.stage_chunks && plan.shifts_z.has(content.phase_z, shift_z) &&
                           plan.shifts_y.has(content.phase_y, shift_y);
      bool is_empty = true;
      ring.wait_until_full();
#pragma unroll 1
      for (int first = 0; first <= plan.x.reach; first += 8) {
        uint32_t steps =
            __ballot_sync(kAllLanes, has_row && plan.shifts_x.has(content.phase_x, first + lane % 8));
        is_empty &= steps == 0;
        const auto issue = [&]<int kCount>() {
#pragma unroll 1
          while (__popc(steps) >= kCount) {
            uint64_t operands[kCount][2];
#pragma unroll
            for (auto& [of_weights, of_pixels] : operands) {
              const unsigned step = __ffs(steps) - 1, own_chunk = step / 8 * 2, shift = first + step % 8;
              of_weights = moved(weights, (plan.x.reach - shift) * tap_bytes() + own_chunk * kChunkOfWeights);
              of_pixels = moved(pixels, 16 * shift + own_chunk * plan.line_bytes());
              steps &= steps - 1;
            }
            wgmma_fence();
#pragma unroll
            for (const auto& [of_weights, of_pixels] : operands) wgmma<T>(sums, of_weights, of_pixels, true);
            wgmma_commit();
          }
        };
        issue.template operator()<4>(), issue.template operator()<3>(), issue.template operator()<1>();
      }
      chunk += plan.stage_chunks;
      if (chunk == plan.chunks) chunk = 0, --shift_y;
      if (shift_y < 0) shift_y = plan.y.reach, --shift_z;
      if (is_empty) wgmma_wait<0>();
      wgmma_wait<1>();
      if (stage > 0) ring.release(previous);
      previous = ring.slot();
    }
    turns.pass();
    wgmma_wait<0>();
    ring.release(previous);
    pin(sums);
  }

  // For each horizontal tap, a bit for each of the tile's outputs: whether the tap is real there.
  __device__ __forceinline__ void list_real_taps(uint32_t* words, uint32_t index, int row) const {
    const ConvTile tile(plan, fresh(index));
    const auto [tap_z, tap_y] = taps_of_row(tile, row);
    const unsigned lane = fresh_thread_index() % kWarpSize;
    __syncwarp();
#pragma unroll 1
    for (int word = 0; word < kWordsOfTap; ++word) {
      const PhaseTaps& taps = taps_x(tile, word * kPhases / kWordsOfTap);
      uint32_t rest = tile.span * plan.span + tile.start + word % (kWordsOfTap / kPhases) * kWarpSize + lane;
      const int step_x = plan.x.first_step + peel(rest, plan.x.pitch);
      const auto is_real = [&](const FlatAxis& flat, int phase, int tap) {
        return is_inside(flat.taps[phase].input_position(flat.first_step + peel(rest, flat.pitch), tap),
                         flat.axis.input);
      };
      const bool is_row_real = is_real(plan.y, tile.phase_y, tap_y) && is_real(plan.z, tile.phase_z, tap_z);
#pragma unroll 1
      for (int tap = 0; tap < taps.count; ++tap) {
        const uint32_t real = __ballot_sync(
            kAllLanes, is_row_real && is_inside(taps.input_position(step_x, tap), plan.x.axis.input));
        if (lane == 0) words[tap * kWordsOfTap + word] = real;
      }
    }
    __syncwarp();
  }

  // By the whole consumer, for wgmma to read.
  __device__ __forceinline__ void lift_lines(int slot) const {
    auto* lines = reinterpret_cast<Vector<float, 4>*>(shared.ring + lines_offset(slot));
#pragma unroll 2
    for (int i = fresh_thread_index() % kWarpgroupSize; i < plan.stage_line_bytes() / 16;
         i += kWarpgroupSize) {
      Vector<float, 4> values = lines[i];
      for (float& value : values.elements) value *= kCarefulLift;
      lines[i] = values;
    }
    ptx::fence_proxy_async(ptx::space_shared);
    sync_consumer(warpgroup_index());
  }

  __device__ __forceinline__ uint32_t* real_taps() const {
    static_assert(kConvRingBytes / (2 * kChunkOfWeights) * kWordsOfTap * 4 <= sizeof(WriterMemory::piece));
    return reinterpret_cast<uint32_t*>(shared.of_warp[warp_index()].piece);
  }

  // Adds `part` to the `piece`-th part of the sums, where its tap is real.
  template <int kWords>
  __device__ __forceinline__ void add_real(Sums& sums, int piece, const float (&part)[kWords * 16], int tap,
                                           float scale) const {
    auto real = Vector<uint32_t, kWords>::load(real_taps() + tap * kWordsOfTap + piece * kWords);
    for (uint32_t& word : real.elements) word >>= fresh_thread_index() % 4u * 2;
    with_constant<kWordsOfTap / kWords>(piece, [&](int constant) {
#pragma unroll
      for (int i = 0; i < kWords * 16; ++i) {
        float& sum = sums[constant * kWords * 16 + i];
        if (real.elements[i / 16] >> (i % 16 / 4 * 8 + i % 2) & 1) sum = fmaf(part[i], scale, sum);
      }
    });
  }

  // As careful.cuh describes, for a lift that must be made or undone in registers.
  __device__ __forceinline__ void multiply_lifted(Sums& sums, uint32_t index, int stages, Ring<kSlots>& ring,
                                                  Turns& turns, const Care& care) const {
    turns.wait();
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, ring.advance()) {
      if (stage % plan.stages_of_tap == 0) list_real_taps(real_taps(), index, stage / plan.stages_of_tap);
      const ConvTile tile(plan, fresh(index));
      ring.wait_until_full();
#pragma unroll 1
      for (int piece = 0; piece < kWordsOfTap; ++piece) {
        const int phase = piece * kPhases / kWordsOfTap, pixel = piece % (kWordsOfTap / kPhases) * kWarpSize;
        const PhaseTaps& taps = taps_x(tile, phase);
#pragma unroll 1
        for (int tap = 0; tap < taps.count; ++tap) {
          const int weights = weights_offset(tile, stage, ring.slot()) +
                              (phase * taps_x(tile, 0).count + tap) * tap_bytes(),
                    pixels =
                        lines_offset(ring.slot()) + (taps.input_position(plan.x.reach, tap) + pixel) * 16;
          float part[kWarpSize / 2] = {};
          add_tap<kArithmetic>(
              part,
              {shared.ring + weights + warp_index() % 4 * 16 * 16, 2 * kChunkOfWeights, care.lifts_weights},
              {shared.ring + pixels, 2 * plan.line_bytes(), care.lifts_input}, plan.stage_chunks / 2);
          add_real<1>(sums, piece, part, tap, 1.0f);
        }
      }
      ring.release(ring.slot());
    }
    turns.pass();
  }

  // Short sums of half a tile, which float32 adds up: each of one stage or, if `kCareful`, of one tap in it.
  // Tensor cores stand idle from one to the next, so what can be is worked out once a tile.
  template <int kChunks, bool kCareful>
  __device__ __forceinline__ void multiply_in_pieces(Sums& sums, const ConvTile& tile, uint32_t index,
                                                     int stages, OperandBase base, Ring<kSlots>& ring,
                                                     Turns& turns, bool lifts_lines) const {
    constexpr int kWeightsApart = kParts * kChunkOfWeights, kTapBytes = kChunks * kWeightsApart;
    const int line = fresh(plan.line_bytes()), to_next_tap = fresh(-16 * taps_x(tile, 0).input_step);
    const int first_stage = fresh(plan.keeps_weights ? plan.first_stages[tile.phase_y] : -1);
    int counts[2], starts[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      counts[half] = fresh(taps_x(tile, half).count);
      starts[half] = fresh(plan.lines_offset + 16 * (taps_x(tile, half).input_position(plan.x.reach, 0) +
                                                     (kPaired ? 0 : half * kConvTileOutputs / 2)));
    }
    turns.wait();
    HalfOfSums part = {};
#pragma unroll 1
    for (int stage = 0, row = 0; stage < stages; ++stage, ring.advance()) {
      if (kCareful && stage == row * plan.stages_of_tap) list_real_taps(real_taps(), index, row++);
      ring.wait_until_full();
      if constexpr (kCareful) {
        if (lifts_lines) lift_lines(ring.slot());
        for (float& sum : part) sum = 0.0f;  // which frees their registers up to here
      }
      int weights_at = (first_stage < 0 ? ring.slot() : first_stage + stage) * plan.stage_weight_bytes;
#pragma unroll(kCareful ? 2 : 1)
      for (int half = 0; half < 2; ++half, weights_at += kPaired * counts[0] * kTapBytes) {
        const int count = half ? counts[1] : counts[0], together = kCareful ? 1 : count;
        const int pixels_at = (half ? starts[1] : starts[0]) + ring.slot() * kParts * kChunks * line;
#pragma unroll 1
        for (int tap = 0; tap < count; tap += together) {
          pin(part);
          const auto for_each_product = [&](auto visit) {
            uint64_t weights = base.plain_descriptor(weights_at + tap * kTapBytes, kWeightsApart);
            uint64_t pixels = base.plain_descriptor(pixels_at + tap * to_next_tap, kParts * line);
            int left = together;
#pragma unroll 1
            do {
              wgmma_fence();
#pragma unroll
              for (int chunk = 0; chunk < kChunks; chunk += 2)
                visit(moved(weights, chunk * kWeightsApart), moved(pixels, chunk * kParts * line),
                      chunk > 0 || left < together);
              wgmma_commit();
              weights = moved(weights, kTapBytes), pixels = moved(pixels, to_next_tap);
            } while (--left > 0);
          };
          if constexpr (kParts == 2) {
            for_each_product([&](uint64_t weights, uint64_t pixels, bool continues) {
              wgmma<T>(part, moved(weights, kChunkOfWeights), pixels, continues);
              wgmma<T>(part, weights, moved(pixels, line), true);
            });
          }
          for_each_product([&](uint64_t weights, uint64_t pixels, bool continues) {
            wgmma<T>(part, weights, pixels, kParts == 2 || continues);
          });
          wgmma_wait<0>();
          pin(part);
          if constexpr (kCareful) {
            add_real<kWordsOfTap / 2>(sums, half, part, tap, lifts_lines ? 1 / kCarefulLift : 1.0f);
          } else {
            with_constant<2>(half, [&](int constant) {
#pragma unroll
              for (int i = 0; i < kConvTileOutputs / 4; ++i)
                sums[constant * kConvTileOutputs / 4 + i] += part[i];
            });
            break;
          }
        }
      }
      ring.release(ring.slot());
    }
    turns.pass();
  }
};

template <Arithmetic kArithmetic, bool kPaired, bool kHasShortcut = false>
__global__ void __launch_bounds__(kThreads, 1) hopper_conv_kernel(const __grid_constant__ ConvLaunch launch) {
  extern __shared__ __align__(1024) char memory[];
  const ConvKernel<kArithmetic, kPaired, kHasShortcut> kernel{launch, launch.plan,
                                                              *reinterpret_cast<Shared*>(memory)};
  run_roles<kSlots>(
      kernel.shared.barriers, kConsumerWarps / kConsumers, [&](auto& ring) { kernel.produce(ring); },
      [&](auto ring, int consumer) { kernel.consume(ring, consumer); });
}

}  // namespace

void launch_conv(const ConvProblem& problem, const ConvPlan& plan, const PackedOperands& packed,
                 const ConvOutlet& outlet, const Execution& execution) {
  const LaunchShape shape{plan.blocks.value(), kThreads, sizeof(Shared)};
  const int phase_bits = problem.is_ordinary() ? 0 : std::countr_zero<unsigned>(plan.stack.value());
  const ConvLaunch arguments{
      as_multiplied(problem, plan.is_stacked), plan, packed, outlet, problem.x, phase_bits};
  dispatch_arithmetic(arithmetic_for(problem.dtype, problem.precision), [&]<Arithmetic kArithmetic>() {
    if (problem.shortcut.exists())
      return launch<hopper_conv_kernel<kArithmetic, false, true>>(execution, shape, arguments);
    dispatch_bool(plan.is_paired, [&]<bool kPaired>() {
      launch<hopper_conv_kernel<kArithmetic, kPaired>>(execution, shape, arguments);
    });
  });
}

}  // namespace fusewright::sm90
