// All turns of a recurrence in one launch, with the weight in the registers of many SMs (grid.h).
//
// Within a block, multipliers and cells hand over at two barriers, as in persistent.cu. Between blocks the
// state travels through L2, and is its own signal: a place in the exchange is marked as empty some turns
// ahead, and multipliers load it, straight into mma's fragments, until no word has that mark. A cell's fence
// in each turn orders its marks before its later states. The launch is cooperative, so either all blocks run
// at once or none does, whatever else the GPU is doing.
#include "block/sm90/instructions.cuh"
#include "ops/rnn/grid.h"
#include "ops/rnn/turns.cuh"

namespace fusewright {
namespace {

constexpr uint32_t kEmpty = ~0u;  // a NaN in every type. One that a state holds is sent as another.
constexpr int kMultiplierThreads = kGridMultipliers * kWarpSize, kSpanOfTile = kTileSamples * kSpanBytes;
constexpr int kMostGridRows = 8 * kTileRows;

struct GridLaunch {
  Recurrence recurrence;
  GridPlan plan;
  char* exchange;
  bool is_regular;
};

struct Shared {
  union {
    Chunk weights[kGridMultipliers][2 * kHeldSpans][kWarpSize];  // on their way to the registers
    float sums[kGridMultipliers][32 * kMostGridRows];            // (sample, row), with padded rows
  };
  char fetched[kTurnsAhead * kMostCells * fetched_bytes(RnnKind::kLstm, true)];
};

// As a branch, this would have the compiler keep each address, and wait for each load.
__device__ __forceinline__ void load_from_l2_if(bool condition, Chunk& chunk, const char* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(chunk.elements[0]), "+r"(chunk.elements[1]), "+r"(chunk.elements[2]), "+r"(chunk.elements[3])
      : "l"(source), "r"(int{condition})
      : "memory");
}

template <int kWords>
__device__ __forceinline__ void store_to_l2(char* target, const uint32_t (&words)[kWords]) {
  if constexpr (kWords == 1) {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(target), "r"(words[0]) : "memory");
  } else if constexpr (kWords == 2) {
    asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else {
    asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

__device__ __forceinline__ bool is_missing(const Chunk& chunk) {
  return max(max(chunk.elements[0], chunk.elements[1]), max(chunk.elements[2], chunk.elements[3])) == kEmpty;
}

// What both roles know of their block.
struct Block {
  __device__ __forceinline__ Block(const GridLaunch& launch, Shared& shared)
      : recurrence(launch.recurrence), plan(launch.plan), shared(shared), which(blockIdx.x) {
    first_row = peel(which, plan.team) * plan.rows();
    exchange = launch.exchange + int64_t{which} * kExchangeTurns * plan.turn_bytes();
    first_sample = peel(which, plan.slices) * plan.samples;
  }

  __device__ __forceinline__ const Direction& direction() const { return recurrence.directions[which]; }

  const Recurrence& recurrence;
  const GridPlan& plan;
  Shared& shared;
  uint32_t which;  // direction
  int first_row;
  int first_sample;
  char* exchange;
};

// A warp's i-th span is span 8 i + warp. Lane 4 g + t has its t-th 16 bytes, for rows g and g + 8 of each
// tile.
template <class T, class Cell>
__device__ __forceinline__ void stage_weights(const Block& block) {
  const Operand& weight = block.direction().weight;
  const int width = block.recurrence.width, spans = kHeldSpans / block.plan.row_tiles;
#pragma unroll 4
  for (int place = 0; place < 2 * kHeldSpans; ++place) {
    const int span = (place / 2 & spans - 1) * kGridMultipliers + warp_index(),
              tile = place / 2 * block.plan.row_tiles / kHeldSpans;
    const GateOfUnit<Cell::kSums, Cell::kUnits> row(block.first_row + tile * kTileRows + place % 2 * 8 +
                                                    lane_index() / 4);
    Vector<BitsOf<T>, kVectorWidth<T>> values;
#pragma unroll
    for (int i = 0; i < kVectorWidth<T>; ++i) {
      const GateOfUnit<Cell::kSent, Cell::kUnits> k((4 * span + lane_index() % 4) * kVectorWidth<T> + i);
      values.elements[i] =
          row.exists(width) && k.exists(width)
              ? *corner_of<BitsOf<T>>(weight, 0, row.index_in_memory(width), k.index_in_memory(width))
              : 0;
      if constexpr (kIsFloat<T>) values.elements[i] = sm80::round_to_tf32(values.elements[i]);
    }
    block.shared.weights[warp_index()][place][lane_index()] = reinterpret_cast<const Chunk&>(values);
  }
}

// A warp's chunks of a turn are numbered through all tiles of samples. It loads a window of them ahead.
template <class T, int kRowTiles>
__device__ __forceinline__ void run_multiplier(const Block& block) {
  constexpr int kSpans = kHeldSpans / kRowTiles, kWindow = kRowTiles == 8 ? 2 : 8,
                kPeriod = kSpans > kWindow ? kSpans : kWindow, kChains = kRowTiles == 1 ? 2 : 1,
                kSumsStride = kRowTiles * kTileRows + 4;
  Chunk weights[kRowTiles][kSpans][2];
#pragma unroll
  for (int i = 0; i < 2 * kHeldSpans; ++i)
    weights[i / 2 / kSpans][i / 2 % kSpans][i % 2] = block.shared.weights[warp_index()][i][lane_index()];
  const int chunks = uniform(block.plan.sample_tiles() * kSpans),
            turn_bytes = uniform(block.plan.turn_bytes());
  float* own_sums = block.shared.sums[warp_index()] + lane_index() % 4 * 2 * kSumsStride + lane_index() / 4;

#pragma unroll 1
  for (uint32_t turn = 0; turn < block.recurrence.steps; ++turn) {
    const char* source =
        block.exchange + uint32_t(fresh(turn % kExchangeTurns * turn_bytes + threadIdx.x * 16));
    int left = chunks;
    Chunk window[kWindow] = {};
    const auto load_if = [&](bool condition, int i) {
      load_from_l2_if(condition, window[i % kWindow], source + i * kGridMultipliers * kSpanOfTile);
    };
    meet_at_barrier<kStateSent>();
#pragma unroll
    for (int i = 0; i < kWindow; ++i) load_if(i < left, i);

    float* sums = own_sums;
#pragma unroll 1
    for (; left > 0; left -= kPeriod, source += kPeriod * kGridMultipliers * kSpanOfTile) {
      float atoms[kRowTiles][kChains][4] = {};
#pragma unroll
      for (int i = 0; i < kPeriod; ++i) {
        if (i % kSpans == 0 && i >= left) break;
        for (bool waits = i % kWindow == 0; waits;) {
          bool misses = false;
#pragma unroll
          for (int j = 0; j < kWindow; ++j) {
            const bool is_late = is_missing(window[j]);
            load_if(is_late, i + j), misses |= is_late;
          }
          waits = __any_sync(kAllLanes, misses);
        }
#pragma unroll
        for (int step = 0; step < 2 * kRowTiles; ++step) {
          const int tile = step % kRowTiles, half = step / kRowTiles;
          const uint32_t *above = weights[tile][i % kSpans][0].elements + 2 * half,
                         *below = weights[tile][i % kSpans][1].elements + 2 * half;
          sm80::mma<T>(atoms[tile][half % kChains], {above[0], below[0], above[1], below[1]},
                       window[i % kWindow].elements + 2 * half);
        }
        load_if(i + kWindow < left, i + kWindow);
        if (i % kSpans < kSpans - 1) continue;
#pragma unroll
        for (int j = 0; j < 4 * kRowTiles; ++j) {
          auto& chains = atoms[j / 4];
          sums[j % 2 * kSumsStride + j / 2 * 8] =
              chains[0][j % 4] + (kChains == 2 ? chains[kChains - 1][j % 4] : -0.0f);
          for (auto& chain : chains) chain[j % 4] = 0.0f;
        }
        sums += kTileSamples * kSumsStride;
      }
    }
    meet_at_barrier<kSumsReady>();
  }
}

template <class T, RnnKind kKind, bool kBackward, bool kRegular>
__device__ __forceinline__ void run_cell(const Block& block) {
  using Cell = CellOf<kKind, kBackward, T, kRegular>;
  constexpr int kRowsOfUnit = room_for(Cell::kSums), kRows = kRowsOfUnit * Cell::kUnits,
                kPieceStride = sizeof(Shared::sums[0]) / sizeof(float);
  const GridPlan& plan = block.plan;
  uint32_t sample = threadIdx.x - kMultiplierThreads;
  auto* ring = reinterpret_cast<Fetched<Cell>*>(block.shared.fetched) + sample;
  const int row = peel(sample, plan.rows() / kRows) * kRows, unit = (block.first_row + row) / kRowsOfUnit;
  const bool exists = sample < plan.samples && block.first_sample + sample < block.recurrence.batch &&
                      block.first_row + row < plan.all_rows;
  Cell cell{{{block.recurrence, block.direction(), block.first_sample + static_cast<int>(sample), unit}}};
  const float* sums = block.shared.sums[0] + fresh(sample * (plan.rows() + 4) + row);
  const int byte = unit * room_for(Cell::kSent) * sizeof(T), turn_bytes = fresh(plan.turn_bytes());
  char* own = block.exchange + (sample / kTileSamples * plan.spans() + byte / kSpanBytes) * kSpanOfTile +
              sample % kTileSamples * kSpanBytes + byte % kSpanBytes;

  // `change` takes each word of the values' messages.
  const auto write = [&](const auto& values, uint32_t turn, auto change) {
    for_each_message<T, kIsFloat<T>>(values, cell.place.count, [&](const auto& message, int offset) {
      uint32_t words[sizeof(message) / 4];
#pragma unroll
      for (int i = 0; i < sizeof(message) / 4; ++i)
        words[i] = change(reinterpret_cast<const uint32_t*>(&message)[i]);
      store_to_l2(own + turn % kExchangeTurns * turn_bytes + offset, words);
    });
  };
  run_turns<kRegular, /*kPrecise=*/false>(
      cell, exists, ring, kMostCells,
      [&](auto& totals, uint32_t turn) {
        if (turn > 0) add_pieces(totals, sums, sums + kGridMultipliers * kPieceStride, kPieceStride);
      },
      [&](const auto& values, uint32_t turn) {
        write(values, turn, [](uint32_t word) { return min(word, kEmpty - 1); });
      },
      [&](uint32_t turn) {
        write(typename Cell::Turn{}.sent, turn + kExchangeTurns / 2, [](uint32_t) { return kEmpty; });
        asm volatile("fence.acq_rel.gpu;" ::: "memory");
      });
}

template <class T, RnnKind kKind, bool kBackward>
__global__ void __launch_bounds__(kMultiplierThreads + kMostCells, 1)
    grid_rnn_kernel(const __grid_constant__ GridLaunch launch) {
  extern __shared__ __align__(16) char memory[];
  const Block block(launch, *reinterpret_cast<Shared*>(memory));
  wait_for_previous_kernel();
  if (sm90::warpgroup_index() < kMultiplierThreads / sm90::kWarpgroupSize) {
    sm90::grow_registers<184>();
    stage_weights<T, CellOf<kKind, kBackward, T, true>>(block);
    switch (launch.plan.row_tiles) {
      case 1: return run_multiplier<T, 1>(block);
      case 2: return run_multiplier<T, 2>(block);
      case 4: return run_multiplier<T, 4>(block);
      default: return run_multiplier<T, 8>(block);
    }
  } else {
    sm90::shrink_registers<136>();
    launch.is_regular ? run_cell<T, kKind, kBackward, true>(block)
                      : run_cell<T, kKind, kBackward, false>(block);
  }
}

constexpr int kMarkingThreads = 256;

// Marks the places that a cell will write, and zeroes the others. A thread has one word.
__global__ void __launch_bounds__(kMarkingThreads)
    exchange_marking_kernel(const __grid_constant__ GridPlan plan, int batch, uint32_t* exchange) {
  const uint32_t index = blockIdx.x * kMarkingThreads + threadIdx.x;
  uint32_t rest = index;
  const int word = peel(rest, kSpanBytes / 4), in_tile = peel(rest, kTileSamples),
            span = peel(rest, plan.spans()),
            sample = peel(rest, plan.sample_tiles()) * kTileSamples + in_tile;
  rest /= kExchangeTurns;
  const bool is_written = span * kSpanBytes + 4 * word < plan.state_bytes && sample < plan.samples &&
                          peel(rest, plan.slices) * plan.samples + sample < batch;
  wait_for_previous_kernel();
  exchange[index] = is_written ? kEmpty : 0;
}

}  // namespace

bool launch_grid(const Recurrence& recurrence, const GridPlan& plan, char* exchange,
                 const Execution& execution) {
  launch<exchange_marking_kernel>(execution,
                                  {plan.exchange_bytes(recurrence) / 4 / kMarkingThreads, kMarkingThreads},
                                  plan, recurrence.batch, reinterpret_cast<uint32_t*>(exchange));
  const LaunchShape shape{plan.teams(recurrence) * plan.team.value(), kMultiplierThreads + kMostCells,
                          sizeof(Shared)};
  bool has_started = false;
  dispatch_type(recurrence.dtype, [&]<class T>() {
    dispatch_kind(recurrence.kind, [&]<RnnKind kKind>() {
      dispatch_bool(recurrence.is_backward, [&]<bool kBackward>() {
        has_started = launch_all_at_once<grid_rnn_kernel<T, kKind, kBackward>>(
            execution, shape, GridLaunch{recurrence, plan, exchange, recurrence.is_regular()});
      });
    });
  });
  return has_started;
}

}  // namespace fusewright
