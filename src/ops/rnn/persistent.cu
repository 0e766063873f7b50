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
#include "ops/rnn/cells.cuh"
#include "runtime/launch.cuh"

namespace fusewright {
namespace {

constexpr int kSumsReady = 1, kStateSent = 2;  // barriers

struct PersistentLaunch {
  Recurrence recurrence;
  PersistentPlan plan;
  bool is_regular;
};

// A warp's tile of the weight.
template <class T, int kSpans>
struct WeightTile {
  Chunk upper[kSpans];
  Chunk lower[kSpans];

  __device__ __forceinline__ WeightTile(const Direction& direction, int width, int first_row, int first_span,
                                        bool rounds) {
    const Operand& weight = direction.weight;
    const auto load = [&](Chunk(&chunks)[kSpans], int row) {
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const int k = ((first_span + span) * 4 + lane_index() % 4) * kVectorWidth<T>,
                  count = row < width ? width - k : 0;
        const auto* source = corner_of<BitsOf<T>>(weight, 0, row, k);
        chunks[span] = !direction.is_dense ? gather(source, weight.k_stride, count)
                       : count > 0         ? *reinterpret_cast<const Chunk*>(source)
                                           : Chunk{};
      }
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
    const int rank = peel(which, plan.cluster), tiles = ceil_div(recurrence.width, kTileRows);
    first_sample = peel(which, plan.slices) * plan.samples,
    samples = min(plan.samples, recurrence.batch - first_sample);
    first_row = plan.cluster.quotient(rank * tiles) * kTileRows;
    end_row = min(static_cast<int>(plan.cluster.quotient((rank + 1) * tiles)) * kTileRows, recurrence.width);
  }

  __device__ __forceinline__ const Direction& direction() const { return recurrence.directions[which]; }
  __device__ __forceinline__ int mail_bytes() const {
    return samples * recurrence.padded_width() * sizeof(T);
  }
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

template <class T, bool kOnTensorCores, int kSpans>
__device__ __forceinline__ void run_multiplier(const Block<T>& block) {
  const PersistentPlan& plan = block.plan;
  uint32_t piece = uniform_warp_index() - plan.cell_warps();
  const int row = peel(piece, plan.row_tiles) * kTileRows, group = lane_index() / 4,
            member = lane_index() % 4;
  const WeightTile<T, kSpans> weights(block.direction(), block.recurrence.width, block.first_row + row,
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

template <class T, bool kBackward, bool kRegular, bool kRoundsToTf32>
__device__ __forceinline__ void run_cell(const Block<T>& block) {
  using Cell = CellOf<kBackward, T, kRegular>;
  using Message = Vector<T, kCellUnits>;
  struct Fetched {
    typename Cell::Inputs inputs;
    TimeStep time;
  };
  static_assert(sizeof(Fetched) <= kFetchedBytes);
  const PersistentPlan& plan = block.plan;
  uint32_t sample = threadIdx.x;
  const int row = peel(sample, plan.rows() / kCellUnits) * kCellUnits, unit = block.first_row + row;
  const bool exists = sample < block.samples && unit < block.end_row;
  Cell cell{{block.recurrence, block.direction(), block.first_sample + static_cast<int>(sample), unit}};
  cell.place.steps = uniform(cell.place.steps), cell.place.is_tanh = uniform(cell.place.is_tanh);
  const int piece_stride = fresh(block.piece_stride()), cells = fresh(plan.cells());
  const float *sums = block.sums() + fresh(sample * plan.sums_stride() + row),
              *sums_end = sums + fresh(plan.pieces * piece_stride);
  const int state_offset = fresh(sample * plan.state_stride() + unit * sizeof(T));
  Fetched* ring = reinterpret_cast<Fetched*>(block.memory + fresh(plan.fetched_offset())) + threadIdx.x;
  const auto fetch = [&](uint32_t turn) {
    Fetched& slot = ring[turn % kTurnsAhead * cells];
    const TimeStep time = cell.place.time_step(turn - Cell::kLag);
    if (!kRegular) slot.time = time;
    if (time.is_active) cell.fetch(slot.inputs, time.step);
    sm80::commit_copies();
  };

  Fetched now{};
  TimeStep before{};
  const auto take = [&](uint32_t turn) {
    sm80::wait_for_copies<kTurnsAhead - 1>();
    const Fetched& slot = ring[turn % kTurnsAhead * cells];
    before = now.time, now = {slot.inputs, kRegular ? cell.place.time_step(turn - Cell::kLag) : slot.time};
  };
  if (exists) {
#pragma unroll 1
    for (int turn = 0; turn < kTurnsAhead; ++turn) fetch(turn);
    cell.start();
    take(0);
  }
#pragma unroll 1
  for (uint32_t turn = 0; turn <= cell.place.steps; ++turn) {
    Message* place =
        reinterpret_cast<Message*>(block.memory + fresh(state_offset + turn % 2 * block.buffer_bytes()));
    Mailbox& mailbox = block.mailboxes[turn % 2];
    const bool publishes = turn < cell.place.steps;
    if (turn > 0) meet_at_barrier<kSumsReady>();
    Units values = {};
    if (exists) {
      const float* piece = sums;
#pragma unroll 1
      do {
        Vector<float, kCellUnits> parts[kPiecesAtOnce];
#pragma unroll
        for (auto& part : parts) part = part.load(piece), piece += piece_stride;
#pragma unroll
        for (int i = 0; i < kCellUnits; ++i)
          values[i] +=
              (parts[0].elements[i] + parts[1].elements[i]) + (parts[2].elements[i] + parts[3].elements[i]);
      } while (piece < sums_end);
      cell.advance(values, now.inputs, now.time, before);

      Units state;
#pragma unroll
      for (int i = 0; i < kCellUnits; ++i) {
        state[i] = i < cell.place.count ? values[i] : 0.0f;
        if (kRoundsToTf32) state[i] = __uint_as_float(sm80::round_to_tf32(__float_as_uint(state[i])));
      }
      const Message message = Message::from_floats(state);
      const auto send = [&](auto... ranks) { (mailbox.send(place, ranks, message), ...); };
      if (block.cluster == 1) *place = message;
      if (block.cluster > 4 && publishes) send(7, 6, 5, 4);
      if (block.cluster > 2 && publishes) send(3, 2);
      if (block.cluster > 1 && publishes) send(1, 0);
    }
    __syncwarp();
    if (publishes) meet_at_barrier<kStateSent>();
    if (exists) {
      cell.write(values, now.inputs, now.time, before);
      fetch(turn + kTurnsAhead);
      take(turn + 1);
    }
    __syncwarp();
  }
  if (exists) cell.finish();
}

template <class T, bool kBackward, bool kOnTensorCores, int kSpans>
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
    run_multiplier<T, kOnTensorCores, kSpans>(block);
  } else if (launch.is_regular) {
    run_cell<T, kBackward, true, kOnTensorCores && kIsFloat<T>>(block);
  } else {
    run_cell<T, kBackward, false, kOnTensorCores && kIsFloat<T>>(block);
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
    dispatch_bool(recurrence.is_backward, [&]<bool kBackward>() {
      dispatch_bool(plan.uses_tensor_cores, [&]<bool kAsked>() {
        dispatch_among<2, 4, kMostSpans>(plan.spans, [&]<int kSpans>() {
          launch<persistent_rnn_kernel<T, kBackward, kAsked || !kIsFloat<T>, kSpans>>(
              execution, shape, PersistentLaunch{recurrence, plan, recurrence.is_regular()});
        });
      });
    });
  });
}

}  // namespace fusewright
