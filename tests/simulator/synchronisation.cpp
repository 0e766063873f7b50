// Barriers, mbarriers, and the exchanges within a warp.
#include <algorithm>
#include <numeric>

#include "machine.h"
#include "types.h"

namespace simulator {
namespace {

struct Mbarrier {
  int64_t bytes : 22;
  int64_t pending : 20;
  int64_t expected : 20;
  uint64_t parity : 1;

  static Mbarrier& at(const Warp& warp, uint32_t address) {
    return *reinterpret_cast<Mbarrier*>(warp.shared(address, 8, 8));
  }

  void change(int arrivals, int more_bytes) {
    pending -= arrivals, bytes += more_bytes;
    if (pending < 0) throw Fault("an mbarrier has too many arrivals, or was never set up");
    if (pending == 0 && bytes == 0) pending = expected, parity ^= 1;
  }
};

Actions decode_mbarrier(const Statement& statement) {
  const Operand& place = statement.operands[!statement.has("init")];
  const auto of_lane = [place](Warp& warp, int lane) -> Mbarrier& {
    return Mbarrier::at(warp, warp[place.slots[0]][lane] + place.offset);
  };
  const Slot last = statement.operands.back().slots[0];
  if (statement.has("init")) {
    return on_each_lane([=](Warp& warp, int lane) {
      const int count = warp[last][lane];
      of_lane(warp, lane) = {0, count, count, 0};
    });
  }
  if (statement.has("arrive")) {
    const bool expects = statement.has("expect_tx"), counts = !expects && statement.operands.size() > 2;
    return on_each_lane([=](Warp& warp, int lane) {
      of_lane(warp, lane).change(counts ? warp[last][lane] : 1, expects ? warp[last][lane] : 0);
    });
  }
  if (!statement.has("parity")) return {};
  return {[=, result = statement.slot(0), waits = statement.has("try_wait")](Warp& warp) {
    bool are_all_done = true;
    warp.for_each_lane([&](int lane) {
      are_all_done &= warp[result][lane] = of_lane(warp, lane).parity != (warp[last][lane] & 1);
    });
    return are_all_done || !waits;
  }};
}

void arrive(Warp& warp, Barrier& barrier, Lanes& tickets) {
  barrier.arrived += std::popcount(warp.active);
  warp.for_each_lane([&](int lane) { tickets[lane] = barrier.generation; });
}

void open_if_full(Barrier& barrier, int expected) {
  if (barrier.arrived >= expected)
    barrier = {barrier.arrived - expected, barrier.generation + 1, false, barrier.votes};
}

bool has_opened(const Warp& warp, Barrier& barrier, const Lanes& tickets, int expected) {
  open_if_full(barrier, expected);
  bool is_open = true;
  warp.for_each_lane([&](int lane) { is_open &= tickets[lane] != barrier.generation; });
  return is_open;
}

Actions decode_cluster_barrier(const Statement& statement) {
  const auto threads = [](const Cluster& cluster) {
    return std::accumulate(cluster.blocks.begin(), cluster.blocks.end(), 0,
                           [](int sum, const Block& block) { return sum + block.live_threads; });
  };
  return {[=, arrives = statement.has("arrive")](Warp& warp) {
    Cluster& cluster = *warp.block->cluster;
    if (!arrives) return has_opened(warp, cluster.barrier, warp.cluster_tickets, threads(cluster));
    arrive(warp, cluster.barrier, warp.cluster_tickets), open_if_full(cluster.barrier, threads(cluster));
    return true;
  }};
}

// bar.sync name[, threads] and bar.red.or result, name[, threads], vote
Actions decode_block_barrier(const Statement& statement) {
  const bool votes = statement.has("red");
  if (votes ? !statement.has("or") : !statement.has("sync")) return {};
  const Slot first = statement.slot(0), name = statement.slot(votes),
             last = statement.operands.back().slots[0];
  const Slot count = statement.operands.size() > 1u + 2 * votes ? statement.slot(1 + votes) : -1;
  const auto barrier_of = [=](Warp& warp) -> Barrier& {
    return warp.block->barriers[warp[name][std::countr_zero(warp.active)] % 16];
  };
  return {[=](Warp& warp) {
            if (votes) warp.for_each_lane([&](int lane) { barrier_of(warp).votes |= warp[last][lane] & 1; });
            return arrive(warp, barrier_of(warp), warp.tickets), true;
          },
          [=](Warp& warp) {
            const int expected =
                count < 0 ? warp.block->live_threads : warp[count][std::countr_zero(warp.active)];
            if (!has_opened(warp, barrier_of(warp), warp.tickets, expected)) return false;
            if (votes) warp.for_each_lane([&](int lane) { warp[first][lane] = barrier_of(warp).verdict; });
            return true;
          }};
}

Actions decode_warp_barrier() {
  return {[](Warp& warp) { return arrive(warp, warp.barrier, warp.tickets), true; },
          [](Warp& warp) { return has_opened(warp, warp.barrier, warp.tickets, std::popcount(warp.live)); }};
}

// The first operand becomes `function(warp, the second's lanes, lane, members)`. The last names the members.
template <class Function>
Actions exchange(const Statement& statement, Function function) {
  return {[function, result = statement.slot(0), source = statement.slot(1),
           mask = statement.operands.back().slots[0]](Warp& warp) {
    uint32_t members = 0;
    warp.for_each_lane([&](int lane) { members |= warp[mask][lane]; });
    if (members & warp.live & ~warp.active) return false;
    const Lanes given = warp[source];
    warp.for_each_lane(
        [&](int lane) { warp[result][lane] = function(warp, given, lane, warp[mask][lane] & warp.active); });
    return true;
  }};
}

// nvcc names a second result, which nothing reads.
Actions decode_shuffle(const Statement& statement) {
  const bool is_butterfly = statement.has("bfly");
  if (!is_butterfly && !statement.has("idx")) return {};
  return exchange(statement, [=, other = statement.slot(2), bounds = statement.slot(3)](
                                 Warp& warp, const Lanes& given, int lane, uint32_t) {
    const int named = warp[other][lane] % kWarpSize, segment = warp[bounds][lane] >> 8 & 31,
              highest = (lane & segment) | (warp[bounds][lane] & 31 & ~segment);
    const int source = is_butterfly ? lane ^ named : (lane & segment) | (named & ~segment);
    return given[source <= highest ? source : lane];
  });
}

// A vote or a reduction.
Actions decode_fold(const Statement& statement) {
  const Type type = statement.has("vote") ? Type{Type::kUnsigned, 1} : types_in(statement.words).at(0);
  std::function<Wide(Wide, Wide)> fold;
  if (statement.has("any") || statement.has("or") || statement.has("ballot")) fold = std::bit_or();
  if (statement.has("all")) fold = std::bit_and();
  if (statement.has("add")) fold = std::plus();
  if (statement.has("max")) fold = [](Wide a, Wide b) { return std::max(a, b); };
  if (!fold) return {};
  return exchange(statement,
                  [=, is_ballot = statement.has("ballot")](Warp&, const Lanes& given, int, uint32_t members) {
                    std::optional<Wide> result;
                    for (; members; members &= members - 1) {
                      const int lane = std::countr_zero(members);
                      const Wide own = type.integer(given[lane]) << is_ballot * lane;
                      result = result ? fold(*result, own) : own;
                    }
                    return result.value();
                  });
}

// Hints, and waits for what has happened at once.
bool has_no_effect(const Statement& statement) {
  constexpr std::string_view kNames[] = {"createpolicy", "fence", "griddepcontrol", "prefetch", "setmaxnreg"};
  return std::ranges::count(kNames, statement.words[0]) > 0 ||
         (statement.has("wgmma") && !statement.has("mma_async")) ||
         (statement.has("bulk") && (statement.has("commit_group") || statement.has("wait_group")));
}

}  // namespace

void complete_bytes(const Warp& warp, uint32_t mbarrier, int bytes) {
  Mbarrier::at(warp, mbarrier).change(0, -bytes);
}

Actions decode_synchronisation(const Statement& statement) {
  const std::string& name = statement.words[0];
  if (has_no_effect(statement)) return {[](Warp&) { return true; }};
  if (name == "mbarrier") return decode_mbarrier(statement);
  if (name == "shfl") return decode_shuffle(statement);
  if (name == "vote" || name == "redux") return decode_fold(statement);
  if (name != "bar" && name != "barrier") return {};
  if (statement.has("warp")) return decode_warp_barrier();
  return statement.has("cluster") ? decode_cluster_barrier(statement) : decode_block_barrier(statement);
}

}  // namespace simulator
