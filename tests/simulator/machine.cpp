#include "machine.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <random>

namespace simulator {

uint8_t* Warp::shared(uint32_t address, uint32_t bytes, uint32_t alignment) const {
  const uint32_t rank = address >> kRankShift, offset = address % (1 << kRankShift);
  std::vector<Block>& blocks = block->cluster->blocks;
  if (rank >= blocks.size() || offset < kReservedSharedBytes || offset + bytes > blocks[rank].shared.size())
    throw Fault("shared address " + std::to_string(address) + " is out of bounds");
  if (offset % alignment != 0) throw Fault("a shared address is misaligned");
  return blocks[rank].shared.data() + offset;
}

uint8_t* Warp::generic(uint64_t address, uint32_t bytes, uint32_t alignment) const {
  if (address >= kGenericShared) return shared(address, bytes, alignment);
  if (address % alignment != 0) throw Fault("a global address is misaligned");
  return reinterpret_cast<uint8_t*>(address);
}

Kernel::Kernel(Program program) : program_(std::move(program)) {
  for (const Statement& statement : program_.statements) {
    first_instructions_.push_back(code_.size());
    Actions actions;
    if (statement.has("bra") || statement.has("ret") || statement.has("exit")) actions = {nullptr};
    for (const auto decode :
         {decode_synchronisation, decode_tensor_cores, decode_memory, decode_arithmetic}) {
      if (actions.empty()) actions = decode(statement);
    }
    if (actions.empty()) throw Fault("this is not simulated: " + statement.text);
    for (Action& action : actions) code_.push_back({&statement, std::move(action)});
  }
}

void Kernel::start(Warp& warp, const Grid& grid, unsigned block, const uint8_t* parameters) const {
  const unsigned first = warp.index * kWarpSize, threads = grid.threads_x * grid.threads_y;
  warp.live = ~0u >> (kWarpSize - std::min<unsigned>(threads - first, kWarpSize));
  warp.places.fill(0), warp.barrier = {};
  for (auto& groups : warp.copies) groups.assign(1, {});
  warp.registers.resize(std::max(warp.registers.size(), program_.slots.size()));
  for (const auto& [slot, number] : program_.numbers) warp[slot].fill(number);
  for (const Variable& each : program_.parameters)
    warp[each.slot].fill(reinterpret_cast<uint64_t>(parameters + each.offset));
  for (const Variable& each : program_.shared)
    warp[each.slot].fill(warp.block->rank << kRankShift | each.offset);

  const auto set = [&](const char* name, auto of_thread) {
    const auto found = program_.slots.find(name);
    for (int lane = 0; found != program_.slots.end() && lane < kWarpSize; ++lane)
      warp[found->second][lane] = of_thread(first + lane);
  };
  set("%tid.x", [&](unsigned thread) { return thread % grid.threads_x; });
  set("%tid.y", [&](unsigned thread) { return thread / grid.threads_x; });
  const std::pair<const char*, unsigned> of_all[] = {{"%ntid.x", grid.threads_x},
                                                     {"%ntid.y", grid.threads_y},
                                                     {"%ctaid.x", block},
                                                     {"%nctaid.x", grid.blocks},
                                                     {"%clusterid.x", block / grid.cluster},
                                                     {"%nclusterid.x", grid.blocks / grid.cluster},
                                                     {"%cluster_ctarank", block % grid.cluster},
                                                     {"%cluster_nctarank", grid.cluster}};
  for (const auto& each : of_all) set(each.first, [&](unsigned) { return each.second; });
}

// Until the lanes part, wait, exit or reach `meeting`, where others are. Returns whether they moved.
bool Kernel::run_group(Warp& warp, uint32_t group, int place, int meeting) const {
  const auto leave = [&](uint32_t lanes, int at) {
    for (; lanes; lanes &= lanes - 1) warp.places[std::countr_zero(lanes)] = at;
  };
  for (bool has_moved = false;; has_moved = true, ++place) {
    if (place == meeting) return leave(group, place), true;
    const auto& [statement, action] = code_[place];
    if (warp.yields) return leave(group, place), true;
    warp.active = group;
    if (statement->guard >= 0) {
      warp.for_each_lane([&](int lane) {
        warp.active ^= uint32_t{(warp[statement->guard][lane] & 1) == statement->is_guard_negated} << lane;
      });
      if (!warp.active) continue;
    }
    if (action) {
      try {
        if (!action(warp)) return leave(group, place), has_moved;
      } catch (const Fault& fault) {
        throw Fault(fault.what() + (" in warp " + std::to_string(warp.index)) + " at " + statement->text);
      }
      continue;
    }
    leave(group, place + 1);
    if (statement->target >= 0) return leave(warp.active, first_instructions_[statement->target]), true;
    warp.live &= ~warp.active, warp.block->live_threads -= std::popcount(warp.active);
    return true;
  }
}

// The lanes that are furthest behind go first, so that they catch up. Returns whether any moved.
bool Kernel::advance(Warp& warp) const {
  bool has_moved = warp.yields = false;
  for (uint32_t waiting = 0; !warp.yields && (warp.active = warp.live & ~waiting);) {
    int place = INT_MAX, meeting = INT_MAX;
    uint32_t group = 0;
    warp.for_each_lane([&](int lane) { place = std::min(place, warp.places[lane]); });
    warp.active = warp.live;
    warp.for_each_lane([&](int lane) {
      group |= uint32_t{warp.places[lane] == place} << lane;
      if (warp.places[lane] > place) meeting = std::min(meeting, warp.places[lane]);
    });
    const bool moves = run_group(warp, group, place, meeting);
    waiting = moves ? 0 : waiting | group, has_moved |= moves;
  }
  return has_moved;
}

void Kernel::launch(const Grid& grid, void** arguments) const {
  alignas(128) uint8_t parameters[4096];
  for (const Variable& each : program_.parameters)
    std::memcpy(parameters + each.offset, *arguments++, each.bytes);
  const int threads = grid.threads_x * grid.threads_y, warps_of_block = (threads + kWarpSize - 1) / kWarpSize;
  thread_local std::vector<Warp> warps;  // their registers take long to allocate
  thread_local std::minstd_rand dice;
  const unsigned at_once = grid.is_cooperative ? grid.blocks : grid.cluster;
  warps.resize(std::max<std::size_t>(warps.size(), at_once * warps_of_block));

  for (unsigned first = 0; first < grid.blocks; first += at_once) {
    std::vector<Cluster> clusters(at_once / grid.cluster);
    for (Cluster& cluster : clusters) {
      for (unsigned rank = 0; rank < grid.cluster; ++rank)
        cluster.blocks.push_back(
            {&cluster, rank, threads,
             std::vector<uint8_t>(program_.dynamic_shared_offset + grid.dynamic_shared_bytes, 0xff)});
    }
    std::vector<Warp*> running;
    for (unsigned i = 0; i < at_once * warps_of_block; ++i) {
      Warp& warp = *running.emplace_back(&warps[i]);
      const unsigned block = i / warps_of_block;
      warp.block = &clusters[block / grid.cluster].blocks[block % grid.cluster],
      warp.index = i % warps_of_block;
      start(warp, grid, first + block, parameters);
    }
    while (!running.empty()) {
      std::ranges::shuffle(running, dice);
      if (std::ranges::count_if(running, [&](Warp* warp) { return advance(*warp); }) == 0) {
        const Warp& stuck = *running[0];
        throw Fault("block " + std::to_string(first + stuck.block->rank) + " waits for ever at " +
                    code_[stuck.places[std::countr_zero(stuck.live)]].statement->text);
      }
      std::erase_if(running, [](const Warp* warp) { return !warp->live; });
    }
  }
}

}  // namespace simulator
