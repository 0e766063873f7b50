// Runs a kernel's PTX on the CPU, a cluster at a time or, in a cooperative launch, all at once.
//
// A warp runs until it must wait, and warps take their turns in a random order. Shared memory starts as NaN,
// and cp.async lands only when it is waited for. So a missing barrier or wait tends to show in the results.
// Bulk copies and wgmma take effect at once, and fences do nothing: their misuse does not show.
#pragma once

#include <array>
#include <bit>
#include <deque>
#include <functional>

#include "ptx.h"

namespace simulator {

inline constexpr int kWarpSize = 32;
inline constexpr int kRankShift = 24;  // a shared address has its block's rank in the cluster above this bit
inline constexpr uint64_t kGenericShared = uint64_t{0xffff} << 48;  // marks one that was made generic

using Lanes = std::array<uint64_t, kWarpSize>;

struct Barrier {
  int arrived = 0;
  uint64_t generation = 0;
  bool votes = false;
  bool verdict = false;  // of the generation before
};

struct Cluster;

struct Block {
  Cluster* cluster;
  uint32_t rank;
  int live_threads;
  std::vector<uint8_t> shared;
  Barrier barriers[16];
};

struct Cluster {
  std::vector<Block> blocks;
  Barrier barrier;
};

struct Warp {
  Block* block;
  int index;  // in the block
  uint32_t live;
  uint32_t active;  // in the instruction at hand
  bool yields;      // after it, since it may be waiting for another warp's store
  std::vector<Lanes> registers;
  std::array<int, kWarpSize> places;  // in the program
  Barrier barrier;
  Lanes tickets, cluster_tickets;  // the generations of the barriers at which lanes have arrived
  std::deque<std::vector<std::function<void()>>> copies[kWarpSize];  // by group; the last is still open

  Lanes& operator[](Slot slot) { return registers[slot]; }

  template <class Visit>
  void for_each_lane(Visit visit) const {
    const uint32_t lanes = active;
    for (int lane = 0; lanes == ~0u && lane < kWarpSize; ++lane)
      visit(lane);  // which the compiler vectorises
    for (uint32_t rest = lanes == ~0u ? 0 : lanes; rest; rest &= rest - 1) visit(std::countr_zero(rest));
  }

  // Whether all that are alive are here, as an instruction of the whole warp needs.
  bool is_together() const { return active == live; }

  // These check the alignment, and the bounds of shared memory.
  uint8_t* shared(uint32_t address, uint32_t bytes, uint32_t alignment) const;
  uint8_t* generic(uint64_t address, uint32_t bytes, uint32_t alignment) const;
};

// Returns false if the lanes must wait. It is then tried again.
using Action = std::function<bool(Warp&)>;
using Actions = std::vector<Action>;

// Each gives none for another's statement.
Actions decode_arithmetic(const Statement& statement);
Actions decode_memory(const Statement& statement);
Actions decode_synchronisation(const Statement& statement);
Actions decode_tensor_cores(const Statement& statement);

// `body(warp, lane)`, for each active lane.
template <class Body>
Actions on_each_lane(Body body) {
  return {[kept = body](Warp& warp) {
    const std::conditional_t<std::is_trivially_copyable_v<Body>, Body, const Body&> body =
        kept;  // no store reaches a copy
    warp.for_each_lane([&](int lane) { body(warp, lane); });
    return true;
  }};
}

// Tells an mbarrier that so many bytes have landed.
void complete_bytes(const Warp& warp, uint32_t mbarrier, int bytes);

struct Grid {
  unsigned blocks;
  unsigned cluster;
  unsigned threads_x;
  unsigned threads_y;
  std::size_t dynamic_shared_bytes;
  bool is_cooperative = false;
};

class Kernel {
 public:
  explicit Kernel(Program program);

  const Program& program() const { return program_; }
  void launch(const Grid& grid, void** arguments) const;

 private:
  struct Instruction {
    const Statement* statement;
    Action action;  // none for a branch or an exit
  };

  void start(Warp& warp, const Grid& grid, unsigned block, const uint8_t* parameters) const;
  bool advance(Warp& warp) const;
  bool run_group(Warp& warp, uint32_t group, int place, int meeting) const;

  Program program_;
  std::vector<Instruction> code_;
  std::vector<int> first_instructions_;  // of each statement
};

}  // namespace simulator
