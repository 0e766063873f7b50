// All turns of a recurrence (recurrence.h) in one launch, with the weight in registers.
//
// Lane 4 g + t of a warp holds the t-th 16 bytes of each of its spans, for rows g and g + 8. Every block
// keeps the whole state of its slice of the batch in shared memory, twice, for even and for odd turns.
//
// A turn is all latency, so the warps have two roles. Multipliers wait for the state, and leave their sums in
// shared memory behind a barrier. Cells add up the pieces of their units, advance, and send the new state to
// every block of the cluster. After a second barrier they store and fetch while the multipliers work. Waiting
// for that mail is all that binds the blocks. Clusters share nothing, so they may run in any order and beside
// any other work.
#include "block/cluster.cuh"
#include "block/reduce.cuh"
#include "ops/rnn/turns.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

struct PersistentLaunch {
  Recurrence recurrence;
  PersistentPlan plan;
  bool is_regular;
};

// A warp's tile of the weight.
template <class T, class Cell, int kSpans>
struct WeightTile {
  Chunk upper[kSpans] = {};
  Chunk lower[kSpans] = {};

  static constexpr int kSpanElements = kSpanBytes / sizeof(T);

  // Where K runs over units alone, in torch's order.
  __device__ __forceinline__ static void load_row(Chunk (&chunks)[kSpans], const Direction& direction,
                                                  int width, int row, int first_k) {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int k = first_k + span * kSpanElements, count = row >= 0 ? width - k : 0;
      const auto* source = corner_of<BitsOf<T>>(direction.weight, 0, row, k);
      chunks[span] = !direction.is_dense ? gather(source, direction.weight.k_stride, count)
                     : count > 0         ? *reinterpret_cast<const Chunk*>(source)
                                         : Chunk{};
    }
  }

  // Where it runs over gates too. Words are shifted in one at a time: all the loads at once would spill.
  __device__ __forceinline__ static void gather_row(Chunk (&chunks)[kSpans], const Operand& weight, int width,
                                                    int row, int first_k) {
    constexpr int kOfWord = 4 / sizeof(T), kUnitsOfSpan = kSpanElements / room_for(Cell::kSent);
#pragma unroll 1
    for (int k = first_k; k < first_k + kVectorWidth<T>; k += kOfWord) {
      const GateOfUnit<Cell::kSent, Cell::kUnits> first(k);
      const int count = row >= 0 && first.exists(width) ? width - first.unit : 0;
      const auto* source = corner_of<BitsOf<T>>(weight, 0, row, first.index_in_memory(width));
#pragma unroll
      for (int span = 0; span < kSpans; ++span, source += kUnitsOfSpan * weight.k_stride) {
        uint32_t word = span * kUnitsOfSpan < count ? *source : 0;
        if (kOfWord == 2 && span * kUnitsOfSpan + 1 < count) word |= uint32_t{source[weight.k_stride]} << 16;
        const uint32_t* words = chunks[span].elements;
        chunks[span] = {words[1], words[2], words[3], word};
      }
    }
  }

  __device__ __forceinline__ WeightTile(const Direction& direction, int width, int first_row, int first_span,
                                        bool rounds) {
    const int first_k = first_span * kSpanElements + lane_index() % 4 * kVectorWidth<T>;
    const auto load = [&](Chunk(&chunks)[kSpans], int row_on_chip) {
      const GateOfUnit<Cell::kSums, Cell::kUnits> own(row_on_chip);
      const int row = own.exists(width) ? own.index_in_memory(width) : -1;
      Cell::kSent == 1 ? load_row(chunks, direction, width, row, first_k)
                       : gather_row(chunks, direction.weight, width, row, first_k);
#pragma unroll
      for (int i = 0; i < 4 * kSpans && rounds; ++i)
        chunks[i / 4].elements[i % 4] = sm80::round_to_tf32(chunks[i / 4].elements[i % 4]);
    };
    load(upper, first_row + lane_index() / 4), load(lower, first_row + lane_index() / 4 + 8);
  }

  // All samples are one mma wide. `state` and `sums` are the lane's corners of (sample, unit) matrices.
  __device__ __forceinline__ void multiply_on_tensor_cores(const char* state, float* sums,
                                                           int sums_stride) const {
    constexpr int kChains = kSpans == 4 ? 4 : 2;

    float chains[kChains][4] = {};
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const Chunk samples = *reinterpret_cast<const Chunk*>(state + span * kSpanBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t *above = upper[span].elements + 2 * half, *below = lower[span].elements + 2 * half;
        sm80::mma<T>(chains[(2 * span + half) % kChains], {above[0], below[0], above[1], below[1]},
                     samples.elements + 2 * half);
      }
    }

#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float sum = chains[0][i] + chains[1][i];
      if constexpr (kChains == 4) sum += chains[2][i] + chains[3][i];
      sums[i % 2 * sums_stride + i / 2 * 8] = sum;
    }
  }

  // Plain float32 is right for any value, and as fast as tensor cores on a sample or two.
  __device__ __forceinline__ void multiply_exactly(const char* state, float* sums) const {
    float chains[2][2] = {};
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const auto values = Vector<float, 4>::load(reinterpret_cast<const float*>(state + span * kSpanBytes));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        chains[0][i % 2] =
            fmaf(__uint_as_float(upper[span].elements[i]), values.elements[i], chains[0][i % 2]);
        chains[1][i % 2] =
            fmaf(__uint_as_float(lower[span].elements[i]), values.elements[i], chains[1][i % 2]);
      }
    }
    *sums = warp_sum_each<2, 2>({chains[0][0] + chains[0][1], chains[1][0] + chains[1][1]});
  }
};

// What both roles know of their block.
template <class T>
struct Block {
  __device__ __forceinline__ Block(const PersistentLaunch& launch, char* memory)
      : recurrence(launch.recurrence),
        plan(launch.plan),
        memory(memory),
        mailboxes(reinterpret_cast<Mailbox*>(memory + uniform(plan.mailbox_offset()))),
        cluster(uniform(plan.cluster.value())),
        which(blockIdx.x) {
    const int rank = peel(which, plan.cluster), tiles = ceil_div(plan.all_rows, kTileRows);
    first_sample = peel(which, plan.slices) * plan.samples,
    samples = min(plan.samples, recurrence.batch - first_sample);
    first_row = plan.cluster.quotient(rank * tiles) * kTileRows;
    end_row = min(static_cast<int>(plan.cluster.quotient((rank + 1) * tiles)) * kTileRows, plan.all_rows);
  }

  __device__ __forceinline__ const Direction& direction() const { return recurrence.directions[which]; }
  __device__ __forceinline__ int mail_bytes() const { return samples * plan.depth * sizeof(T); }
  __device__ __forceinline__ int buffer_bytes() const { return kSliceSamples * plan.state_stride(); }
  __device__ __forceinline__ int piece_stride() const { return kSliceSamples * plan.sums_stride(); }
  __device__ __forceinline__ float* sums() const {
    return reinterpret_cast<float*>(memory + plan.sums_offset());
  }

  const Recurrence& recurrence;
  const PersistentPlan& plan;
  char* memory;
  Mailbox* mailboxes;
  int cluster;
  uint32_t which;  // direction
  int first_sample;
  int samples;
  int first_row;
  int end_row;
};

template <class T, class Cell, bool kOnTensorCores, int kSpans>
__device__ __forceinline__ void run_multiplier(const Block<T>& block) {
  const PersistentPlan& plan = block.plan;
  uint32_t piece = uniform_warp_index() - plan.cell_warps();
  const int row = peel(piece, plan.row_tiles) * kTileRows, group = lane_index() / 4,
            member = lane_index() % 4;
  const WeightTile<T, Cell, kSpans> weights(block.direction(), block.recurrence.width, block.first_row + row,
                                            piece * kSpans, kOnTensorCores && kIsFloat<T>);
  const int state_stride = fresh(plan.state_stride()), sums_stride = fresh(plan.sums_stride());
  const int state_offset =
      fresh(piece * kSpans * kSpanBytes + member * 16 + (kOnTensorCores ? group * state_stride : 0));
  float* sums = block.sums() + fresh(piece * block.piece_stride() + row + group +
                                     (kOnTensorCores ? 2 * member * sums_stride : member / 2 * 8));
  const int mail_bytes = block.cluster > 1 && threadIdx.x == blockDim.x - 1 ? block.mail_bytes() : 0;
#pragma unroll 1
  for (uint32_t turn = 0; turn < block.recurrence.steps; ++turn) {
    const char* state = block.memory + fresh(state_offset + turn % 2 * kSliceSamples * state_stride);
    meet_at_barrier<kStateSent>();
    if (block.cluster > 1) block.mailboxes[turn % 2].wait_for_delivery(turn / 2);
    if constexpr (kOnTensorCores) {
      weights.multiply_on_tensor_cores(state, sums, sums_stride);
    } else {
#pragma unroll 1
      for (int sample = 0; sample < block.samples; ++sample)
        weights.multiply_exactly(state + sample * state_stride, sums + sample * sums_stride);
    }
    meet_at_barrier<kSumsReady>();
    if (mail_bytes > 0) block.mailboxes[turn % 2].expect(mail_bytes);
  }
}

template <class T, RnnKind kKind, bool kBackward, bool kRegular, bool kRoundsToTf32>
__device__ __forceinline__ void run_cell(const Block<T>& block) {
  using Cell = CellOf<kKind, kBackward, T, kRegular>;
  constexpr int kRowsOfUnit = room_for(Cell::kSums), kRows = kRowsOfUnit * Cell::kUnits;
  static_assert(sizeof(Fetched<Cell>) <= fetched_bytes(kKind, kBackward));
  const PersistentPlan& plan = block.plan;
  uint32_t sample = threadIdx.x;
  const int row = peel(sample, plan.rows() / kRows) * kRows, unit = (block.first_row + row) / kRowsOfUnit;
  const bool exists = sample < block.samples && block.first_row + row < block.end_row;
  Cell cell{{{block.recurrence, block.direction(), block.first_sample + static_cast<int>(sample), unit}}};
  const int piece_stride = fresh(block.piece_stride()), cells = fresh(plan.cells());
  const float *sums = block.sums() + fresh(sample * plan.sums_stride() + row),
              *sums_end = sums + fresh(plan.pieces * piece_stride);
  const int state_offset = fresh(sample * plan.state_stride() + unit * room_for(Cell::kSent) * sizeof(T));
  auto* ring = reinterpret_cast<Fetched<Cell>*>(block.memory + fresh(plan.fetched_offset())) + threadIdx.x;
  const auto send_to_cluster = [&](const auto& values, uint32_t turn) {
    char* place = block.memory + state_offset + turn % 2 * block.buffer_bytes();
    const int cluster = (turn < cell.place.steps) * block.cluster;
    for_each_message<T, kRoundsToTf32>(values, cell.place.count,
                                       [&]<class Message>(const Message& message, int offset) {
                                         auto* target = reinterpret_cast<Message*>(place + offset);
                                         const auto send = [&](auto... ranks) {
                                           (block.mailboxes[turn % 2].send(target, ranks, message), ...);
                                         };
                                         if (cluster == 1) *target = message;
                                         if (cluster > 4) send(7, 6, 5, 4);
                                         if (cluster > 2) send(3, 2);
                                         if (cluster > 1) send(1, 0);
                                       });
  };
  run_turns<kRegular, kIsFloat<T> && !kRoundsToTf32>(
      cell, exists, ring, cells,
      [&](auto& totals, uint32_t) { add_pieces(totals, sums, sums_end, piece_stride); }, send_to_cluster,
      [](uint32_t) {});
}

template <class T, RnnKind kKind, bool kBackward, bool kOnTensorCores>
__global__ void __launch_bounds__(kMostMultipliers* kWarpSize + kMostCells, 1)
    persistent_rnn_kernel(const __grid_constant__ PersistentLaunch launch) {
  extern __shared__ __align__(16) char memory[];
  const Block<T> block(launch, memory);
  // Zeros pad the state, and stand for the first turn's sums and for pieces that do not exist.
#pragma unroll 1
  for (int at = threadIdx.x * 16; at < launch.plan.fetched_offset(); at += blockDim.x * 16)
    *reinterpret_cast<Chunk*>(memory + at) = {};
  if (block.cluster > 1) {
    block.mailboxes->template open</*kAfterWrites=*/true>(block.mail_bytes(), 2);
    block.mailboxes->wait_until_all_are_open();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (uniform_warp_index() >= launch.plan.cell_warps()) {
    using Cell = CellOf<kKind, kBackward, T, true>;
    if (launch.plan.spans == kMostSpans) return run_multiplier<T, Cell, kOnTensorCores, kMostSpans>(block);
    if constexpr (fewest_spans(kKind) == 2) {
      if (launch.plan.spans == 2) return run_multiplier<T, Cell, kOnTensorCores, 2>(block);
    }
    run_multiplier<T, Cell, kOnTensorCores, 4>(block);
  } else if (launch.is_regular) {
    run_cell<T, kKind, kBackward, true, kOnTensorCores && kIsFloat<T>>(block);
  } else {
    run_cell<T, kKind, kBackward, false, kOnTensorCores && kIsFloat<T>>(block);
  }
}

}  // namespace

void launch_persistent(const Recurrence& recurrence, const PersistentPlan& plan, const Execution& execution) {
  const int cluster = plan.cluster.value();
  const int64_t blocks = int64_t{cluster} * plan.slices.value() * recurrence.direction_count;
  const LaunchShape shape{
      blocks, dim3(plan.warps() * kWarpSize),
      std::max(plan.shared_bytes(), bytes_that_spread(blocks, cluster, execution.device())), cluster};
  dispatch_type(recurrence.dtype, [&]<class T>() {
    dispatch_kind(recurrence.kind, [&]<RnnKind kKind>() {
      dispatch_bool(recurrence.is_backward, [&]<bool kBackward>() {
        dispatch_bool(plan.uses_tensor_cores, [&]<bool kAsked>() {
          launch<persistent_rnn_kernel<T, kKind, kBackward, kAsked || !kIsFloat<T>>>(
              execution, shape, PersistentLaunch{recurrence, plan, recurrence.is_regular()});
        });
      });
    });
  });
}

}  // namespace fusewright
