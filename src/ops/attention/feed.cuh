// The order in which a block of a pass (plan.h) takes its units and their tiles, and its producer.
//
// Packed tiles are copied by one thread. Otherwise the producer's four warps split 16 rows each, in issue
// slots that the consumers leave idle. Every unit then splits the tiles that it sees, and the last of a
// family, which must see all, also writes their summaries.
#pragma once

#include "ops/attention/rows.cuh"

namespace fusewright::sm90 {

struct PassLaunch {
  AttentionPanel panel;
  PassPlan plan;
};

// A block's units, one after the other.
struct UnitWalk {
  const PassLaunch& launch;
  const AttentionSide& own;
  int job = blockIdx.x;
  bool is_second = false;  // of a pair

  struct Unit {
    int family;
    int member;
    int first_tile;
  };

  __device__ __forceinline__ bool exists() const { return job < launch.plan.jobs; }

  __device__ __forceinline__ Unit unit() const {
    uint32_t family = job;
    const int place = peel(family, launch.plan.jobs_of_head), member = peel(family, own.members);
    return {static_cast<int>(family), member,
            (is_second ? launch.plan.units_of_head - 1 - place : place) * kTilesOfUnit};
  }

  __device__ __forceinline__ void advance() {
    const bool is_middle = 2 * unit().first_tile / kTilesOfUnit + 1 == launch.plan.units_of_head;
    is_second = launch.plan.is_paired && !is_second && !is_middle;
    if (!is_second) job += gridDim.x;
  }
};

template <AttentionPass kPass, int kWidth>
struct PassFeed {
  using Tile = AttentionTile<kWidth>;
  using Unit = UnitWalk::Unit;
  static constexpr bool kOwnsQueries = owns_queries(kPass);

  const PassLaunch& launch;
  const AttentionPanel& panel = launch.panel;
  const AttentionSide &own_side = kOwnsQueries ? panel.queries : panel.keys,
                      &other_side = kOwnsQueries ? panel.keys : panel.queries;

  __device__ __forceinline__ bool is_redone(const UnitWalk& walk) const {
    return kPass != AttentionPass::kOutput && walk.exists() && panel.is_redone[walk.unit().family];
  }

  // Calls `visit(member, tile, is_last_of_member)`.
  template <class Visit>
  __device__ __forceinline__ void for_each_tile(const Unit& unit, Visit visit) const {
    const auto [first, end] =
        visible_tiles(panel, kPass, unit.first_tile, unit.first_tile + kTilesOfUnit - 1);
#pragma unroll 1
    for (int member = 0; member < (kOwnsQueries ? 1 : panel.problem.members); ++member) {
#pragma unroll 1
      for (int tile = first; tile < end; ++tile) visit(member, tile, tile + 1 == end);
    }
  }

  // Brings a tile's rows of the first kOperands to L2. A whole warpgroup calls it.
  template <int kOperands>
  __device__ __forceinline__ void prefetch(const AttentionSide& side, int family, int member,
                                           int tile) const {
    const int thread = fresh_thread_index() % kWarpgroupSize, row = tile * kTileRows + thread / 2;
    for (int i = 0; i < kOperands; ++i) {
      const Matrices& operand = side.operands[i];
#pragma unroll
      for (int first = 0; first < kWidth; first += 64) {
        const int column = first + thread % 2 * 32;
        if (row < side.rows && column < operand.columns)
          asm volatile("prefetch.global.L2 [%0];" ::"l"(panel.row_of(operand, side, family, member, row) +
                                                        column * operand.column_stride));
      }
    }
  }

  __device__ __forceinline__ WarpRows<kWidth> load(const AttentionSide& side, int operand, int family,
                                                   int member, int tile) const {
    const Matrices& matrices = side.operands[operand];
    return WarpRows<kWidth>::load(matrices, panel.row_of(matrices, side, family, member, tile * kTileRows),
                                  side.rows - tile * kTileRows);
  }

  template <int kSlots>
  __device__ __forceinline__ void copy_tiles(Ring<kSlots>& ring, Tile (&slots)[kSlots]) const {
#pragma unroll 1
    for (UnitWalk walk{launch, own_side}; walk.exists(); walk.advance()) {
      const Unit unit = walk.unit();
      if (is_redone(walk)) continue;
      for_each_tile(unit, [&](int member, int tile, bool) {
        const Tile* source = reinterpret_cast<const Tile*>(other_side.packed) +
                             other_side.first_tile(unit.family, member) + tile;
        copy_bytes(&slots[ring.slot()], source, sizeof(Tile), ring.acquire(sizeof(Tile)));
        ring.advance();
      });
    }
  }

  template <int kSlots>
  __device__ __forceinline__ void split_tiles(Ring<kSlots>& ring, Tile (&slots)[kSlots]) const {
#pragma unroll 1
    for (UnitWalk walk{launch, own_side}; walk.exists();) {
      const Unit unit = walk.unit();
      const bool is_judged = unit.member == 0 && unit.first_tile + kTilesOfUnit >= own_side.tiles.value();
      walk.advance();
      for_each_tile(unit, [&](int, int tile, bool is_last) __attribute__((always_inline)) {
        const WarpRows<kWidth> keys = load(other_side, 0, fresh(unit.family), 0, tile),
                               values = load(other_side, 1, fresh(unit.family), 0, tile);
        if (!is_last || walk.exists())
          prefetch<2>(other_side, is_last ? walk.unit().family : unit.family, 0, is_last ? 0 : tile + 1);
        ring.wait_until_empty();
        Tile& slot = slots[ring.slot()];
        const Summary summary{
            {write_operand(slot, 0, keys, is_judged), write_operand(slot, 1, values, is_judged)}};
        ring.publish();
        ring.advance();
        if (is_judged)
          write_summary(other_side, other_side.first_tile(fresh(unit.family), 0) + tile, summary);
      });
    }
  }
};

}  // namespace fusewright::sm90
