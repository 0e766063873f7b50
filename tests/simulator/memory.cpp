// Loads, stores, atomics and the asynchronous copies. Global memory is the process's own.
#include <algorithm>
#include <cstring>

#include "machine.h"
#include "tensor_map.h"
#include "types.h"

namespace simulator {
namespace {

struct Address {
  Slot base;
  int64_t offset;
  bool is_shared;

  Address(const Operand& operand, bool is_shared)
      : base(operand.slots[0]), offset(operand.offset), is_shared(is_shared) {}

  uint64_t of(Warp& warp, int lane) const { return warp[base][lane] + offset; }

  uint8_t* at(Warp& warp, int lane, uint32_t bytes, uint32_t alignment = 0) const {
    alignment = alignment ? alignment : bytes;
    return is_shared ? warp.shared(of(warp, lane), bytes, alignment)
                     : warp.generic(of(warp, lane), bytes, alignment);
  }
};

bool names_shared(const Statement& statement) {
  return std::ranges::any_of(statement.words,
                             [](const std::string& word) { return word.starts_with("shared"); });
}

uint64_t read(const uint8_t* source, Type type) {
  const auto as = [&]<class Word>(Word word) -> uint64_t {
    return std::memcpy(&word, source, sizeof(word)), word;
  };
  return type.integer(type.bits == 32   ? as(uint32_t{})
                      : type.bits == 64 ? as(uint64_t{})
                      : type.bits == 16 ? as(uint16_t{})
                                        : *source);
}

Actions decode_load(const Statement& statement, Type type) {
  const Address address(statement.operands[1], names_shared(statement));
  return on_each_lane(
      [=, results = statement.operands[0].slots, polls = statement.has("relaxed")](Warp& warp, int lane) {
        warp.yields = polls;
        const uint8_t* source = address.at(warp, lane, results.size() * type.bits / 8);
        for (const Slot result : results) warp[result][lane] = read(source, type), source += type.bits / 8;
      });
}

Actions decode_store(const Statement& statement, Type type) {
  const Address address(statement.operands[0], names_shared(statement));
  const auto mbarrier =
      statement.has("async") ? std::optional(Address(statement.operands[2], true)) : std::nullopt;
  return on_each_lane([=, values = statement.operands[1].slots](Warp& warp, int lane) {
    const int bytes = type.bits / 8;
    uint8_t* target = address.at(warp, lane, values.size() * bytes);
    for (const Slot value : values) std::memcpy(target, &warp[value][lane], bytes), target += bytes;
    if (mbarrier) complete_bytes(warp, mbarrier->of(warp, lane), values.size() * bytes);
  });
}

Actions decode_atomic(const Statement& statement, Type type) {
  std::function<Wide(Wide, Wide, Wide)> update;
  if (statement.has("add") && !type.is_float())
    update = [](Wide old, Wide given, Wide) { return old + given; };
  if (statement.has("min")) update = [](Wide old, Wide given, Wide) { return std::min(old, given); };
  if (statement.has("exch")) update = [](Wide, Wide given, Wide) { return given; };
  if (statement.has("cas"))
    update = [](Wide old, Wide expected, Wide given) { return old == expected ? given : old; };
  if (!update) return {};
  const Address address(statement.operands[1], names_shared(statement));
  return on_each_lane([=, result = statement.slot(0), first = statement.slot(2),
                       last = statement.operands.back().slots[0]](Warp& warp, int lane) {
    uint8_t* place = address.at(warp, lane, type.bits / 8);
    const uint64_t old = read(place, type), next = update(type.integer(old), type.integer(warp[first][lane]),
                                                          type.integer(warp[last][lane]));
    std::memcpy(place, &next, type.bits / 8), warp[result][lane] = old;
  });
}

// Lane 8 m + r has the address of row r of matrix m.
Actions decode_matrices(const Statement& statement, bool is_load) {
  const Address address(statement.operands[is_load], true);
  return {
      [=, matrices = statement.operands[!is_load].slots, transposes = statement.has("trans")](Warp& warp) {
        if (!warp.is_together()) return false;
        uint16_t* rows[kWarpSize];
        for (std::size_t i = 0; i < 8 * matrices.size(); ++i)
          rows[i] = reinterpret_cast<uint16_t*>(address.at(warp, i, 16));
        for (std::size_t matrix = 0; matrix < matrices.size(); ++matrix) {
          warp.for_each_lane([&](int lane) {
            const auto element = [&](int half) -> uint16_t& {
              const int row = lane / 4, column = lane % 4 * 2 + half;
              return transposes ? rows[8 * matrix + column][row] : rows[8 * matrix + row][column];
            };
            uint64_t& word = warp[matrices[matrix]][lane];
            is_load ? void(word = element(0) | uint64_t{element(1)} << 16)
                    : void((element(0) = word, element(1) = word >> 16));
          });
        }
        return true;
      }};
}

Actions decode_copy(const Statement& statement) {
  if (statement.has("commit_group"))
    return on_each_lane([](Warp& warp, int lane) { warp.copies[lane].emplace_back(); });
  if (statement.has("wait_group")) {
    return on_each_lane([pending = statement.slot(0)](Warp& warp, int lane) {
      for (auto& groups = warp.copies[lane]; groups.size() > warp[pending][lane] + 1; groups.pop_front()) {
        for (const auto& land : groups.front()) land();
      }
    });
  }
  const Address to(statement.operands[0], true), from(statement.operands[1], false);
  const bool is_partial = statement.operands.size() - statement.has("L2::cache_hint") > 3;
  return on_each_lane(
      [=, size = statement.slot(2), part = statement.slot(2 + is_partial)](Warp& warp, int lane) {
        const uint32_t bytes = warp[size][lane], given = warp[part][lane];
        std::array<uint8_t, 16> values{};
        if (given > 0) std::memcpy(values.data(), from.at(warp, lane, bytes), given);
        warp.copies[lane].back().push_back(
            [=, target = to.at(warp, lane, bytes)] { std::memcpy(target, values.data(), bytes); });
      });
}

// Returns the box's bytes. What lies outside the tensor is read as zero, and is not written.
uint32_t copy_box(Warp& warp, const TensorMap& map, const std::vector<int>& corner, uint32_t start,
                  bool is_load) {
  const uint32_t bytes = map.strides[0];
  uint32_t count = 1;
  for (std::size_t axis = 0; axis < corner.size(); ++axis) count *= map.box[axis];
  warp.shared(start, count * bytes, 128);
  for (uint32_t index = 0; index < count; ++index) {
    uint8_t *global = map.data,
            *shared = warp.shared(swizzled(start + index * bytes, map.swizzle_bytes), bytes, bytes);
    bool is_inside = true;
    for (uint32_t axis = 0, rest = index; axis < corner.size(); rest /= map.box[axis++]) {
      const uint32_t position = corner[axis] + rest % map.box[axis] * map.steps[axis];
      is_inside &= position < map.sizes[axis], global += position * map.strides[axis];
    }
    uint32_t word = 0;
    if (is_inside) is_load ? std::memcpy(&word, global, bytes) : std::memcpy(global, shared, bytes);
    if (map.rounds_to_tf32) word = rounded_to_tf32(word);
    if (is_load) std::memcpy(shared, &word, bytes);
  }
  return count * bytes;
}

Actions decode_bulk_copy(const Statement& statement) {
  const bool is_load = !statement.has("bulk_group"), is_box = statement.has("tensor");
  const bool multicasts = statement.has("multicast::cluster");
  const Address shared(statement.operands[!is_load], true), global(statement.operands[is_load], false);
  return on_each_lane([=, operands = statement.operands](Warp& warp, int lane) {
    const auto copy = [&](uint32_t start) -> uint32_t {
      if (is_box) {
        std::vector<int> corner;
        for (std::size_t i = 1; i < operands[is_load].slots.size(); ++i)
          corner.push_back(warp[operands[is_load].slots[i]][lane]);
        return copy_box(warp, *reinterpret_cast<TensorMap*>(global.at(warp, lane, 64)), corner, start,
                        is_load);
      }
      const uint32_t bytes = warp[operands[2].slots[0]][lane];
      if (bytes % 16 != 0) throw Fault("a bulk copy is not of whole 16 bytes");
      uint8_t *near = warp.shared(start, bytes, 16), *far = global.at(warp, lane, bytes, 16);
      is_load ? std::memcpy(near, far, bytes) : std::memcpy(far, near, bytes);
      return bytes;
    };
    if (!is_load) return void(copy(shared.of(warp, lane)));
    const uint32_t start = shared.of(warp, lane),
                   mbarrier = Address(operands[3 - is_box], true).of(warp, lane);
    if (!multicasts) return complete_bytes(warp, mbarrier, copy(start));
    for (uint16_t ranks = warp[operands[4 - is_box].slots[0]][lane]; ranks; ranks &= ranks - 1) {
      const auto in_block = [&](uint32_t address) {
        return address % (1 << kRankShift) | std::countr_zero(ranks) << kRankShift;
      };
      complete_bytes(warp, in_block(mbarrier), copy(in_block(start)));
    }
  });
}

Actions decode_address(const Statement& statement) {
  const Slot result = statement.slot(0), given = statement.slot(1);
  if (statement.has("mapa")) {
    return on_each_lane([=, rank = statement.slot(2)](Warp& warp, int lane) {
      warp[result][lane] = (warp[given][lane] & ~(uint64_t{0xff} << kRankShift)) | (warp[rank][lane] & 0xff)
                                                                                       << kRankShift;
    });
  }
  const uint64_t mark = names_shared(statement) ? kGenericShared : 0;
  return on_each_lane([=](Warp& warp, int lane) { warp[result][lane] = warp[given][lane] ^ mark; });
}

}  // namespace

Actions decode_memory(const Statement& statement) {
  const std::string& name = statement.words[0];
  if (name == "ld") return decode_load(statement, types_in(statement.words).at(0));
  if (name == "st") return decode_store(statement, types_in(statement.words).at(0));
  if (name == "atom") return decode_atomic(statement, types_in(statement.words).at(0));
  if (name == "ldmatrix" || name == "stmatrix") return decode_matrices(statement, name == "ldmatrix");
  if (name == "cp") return statement.has("bulk") ? decode_bulk_copy(statement) : decode_copy(statement);
  if (name == "cvta" || name == "mapa") return decode_address(statement);
  return {};
}

}  // namespace simulator
