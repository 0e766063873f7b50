// Instructions that compute a register from registers. The approximate ones are exact here.
#include <algorithm>
#include <cfenv>
#include <cfloat>

#include "machine.h"
#include "types.h"

namespace simulator {
namespace {

// The first operand becomes `function` of the kCount after it.
template <int kCount, class Function>
Actions of_words(const Statement& statement, Function function) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return on_each_lane(
        [function, result = statement.slot(0), given = std::array{statement.slot(kIndex + 1)...}](
            Warp& warp, int lane) { warp[result][lane] = function(warp[given[kIndex]][lane]...); });
  }(std::make_integer_sequence<int, kCount>());
}

template <int kCount, class Function>
Actions of_integers(const Statement& statement, Type type, Function function) {
  return of_words<kCount>(statement, [=](auto... words) { return function(type.integer(words)...); });
}

template <int kCount, class Function>
Actions of_reals(const Statement& statement, Type type, Function function) {
  const auto flushed = [flushes = statement.has("ftz")](double value) {
    return flushes && std::abs(value) < FLT_MIN ? 0 * value : value;
  };
  return of_words<kCount>(statement, [=](auto... words) {
    const auto at = [&](int shift) {
      return type.word(flushed(function(flushed(type.real(words >> shift))...)));
    };
    return type.is_pair ? at(0) | at(16) << 16 : at(0);
  });
}

// Which of less, equal, greater and unordered make it true, from the lowest bit on.
int outcomes_of(const Statement& statement) {
  constexpr std::string_view kNames[] = {"",    "lt",  "eq",  "le",  "gt",  "ne",  "ge", "num",
                                         "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"};
  const auto found = std::ranges::find(kNames, statement.words[1]);
  if (found == std::end(kNames) || statement.operands.size() != 3 || statement.operands[0].slots.size() != 1)
    throw Fault("this comparison is not simulated: " + statement.text);
  return found - kNames;
}

Actions decode_comparison(const Statement& statement, Type type) {
  const auto holds = [outcomes = outcomes_of(statement)](auto a, auto b) -> uint64_t {
    return outcomes >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
  };
  if (!type.is_float()) return of_integers<2>(statement, type, holds);
  return of_words<2>(statement, [=](uint64_t a, uint64_t b) {
    const auto at = [&](int shift) { return holds(type.real(a >> shift), type.real(b >> shift)); };
    return type.is_pair ? 0xffff * (at(0) | at(16) << 16) : at(0);
  });
}

Actions decode_conversion(const Statement& statement, Type to, Type from) {
  if (statement.has("tf32")) return of_words<1>(statement, rounded_to_tf32);
  if (statement.has("rz") || statement.has("rm") || statement.has("rp") ||
      (from.is_float() && !to.is_float()))
    return {};
  if (!to.is_float()) return of_integers<1>(statement, from, [=](Wide value) { return to.integer(value); });
  const double highest = statement.has("satfinite") ? 65504 : INFINITY;
  const auto convert = [=, saturates = statement.has("sat")](uint64_t word) {
    const double value = from.is_float() ? from.real(word) : static_cast<double>(from.integer(word));
    return to.word(saturates ? std::fmin(std::fmax(value, 0), 1) : std::clamp(value, -highest, highest));
  };
  if (!to.is_pair) return of_words<1>(statement, convert);
  return of_words<2>(statement,
                     [=](uint64_t high, uint64_t low) { return convert(high) << 16 | convert(low); });
}

// It may also pack a list of parts, or unpack into one.
Actions decode_move(const Statement& statement, Type type) {
  const auto &results = statement.operands[0].slots, &given = statement.operands[1].slots;
  const Type part{Type::kUnsigned, type.bits / static_cast<int>(std::max(results.size(), given.size()))};
  return on_each_lane([=, offset = statement.operands[1].offset](Warp& warp, int lane) {
    uint64_t whole = given.size() == 1 ? warp[given[0]][lane] + offset : part.integer(warp[given[0]][lane]);
    for (std::size_t i = 1; i < given.size(); ++i)
      whole |= part.integer(warp[given[i]][lane]) << i * part.bits;
    for (std::size_t i = 0; i < results.size(); ++i) warp[results[i]][lane] = whole >> i * part.bits;
  });
}

Actions decode_fma(const Statement& statement, Type type) {
  const Actions nearest = of_reals<3>(statement, type, [=](double a, double b, double c) {
    return type.bits == 32 ? std::fmaf(a, b, c) : std::fma(a, b, c);
  });
  if (!statement.has("rm")) return statement.has("rn") ? nearest : Actions{};
  return {[action = nearest[0]](Warp& warp) {
    std::fesetround(FE_DOWNWARD), action(warp), std::fesetround(FE_TONEAREST);
    return true;
  }};
}

Actions decode_real(const Statement& statement, Type type) {
  const std::string& name = statement.words[0];
  const auto unary = [&](auto function) { return of_reals<1>(statement, type, function); };
  const auto binary = [&](auto function) { return of_reals<2>(statement, type, function); };
  if (name == "fma") return decode_fma(statement, type);
  if (statement.has("rz") || statement.has("rm") || statement.has("rp") || statement.has("sat")) return {};
  if (name == "add") return binary(std::plus());
  if (name == "sub") return binary(std::minus());
  if (name == "mul") return binary(std::multiplies());
  if (name == "div") return binary(std::divides());
  if (name == "copysign") return binary([](double sign, double size) { return std::copysign(size, sign); });
  if (name == "min" || name == "max") {
    return binary([is_min = name == "min", keeps_nan = statement.has("NaN")](double a, double b) {
      return keeps_nan && std::isunordered(a, b) ? NAN : is_min ? std::fmin(a, b) : std::fmax(a, b);
    });
  }
  if (name == "neg") return unary(std::negate());
  if (name == "abs") return unary([](double a) { return std::abs(a); });
  if (name == "rcp") return unary([](double a) { return 1 / a; });
  if (name == "sqrt") return unary([](double a) { return std::sqrt(a); });
  if (name == "rsqrt") return unary([](double a) { return 1 / std::sqrt(a); });
  if (name == "ex2") return unary([](double a) { return std::exp2(a); });
  if (name == "lg2") return unary([](double a) { return std::log2(a); });
  if (name == "tanh") return unary([](double a) { return std::tanh(a); });
  return {};
}

uint64_t permuted_bytes(uint64_t low, uint64_t high, uint64_t selectors) {
  const uint64_t bytes = high << 32 | static_cast<uint32_t>(low);
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const uint64_t byte = bytes >> 8 * (selectors & 7) & 0xff;
    result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return result;
}

Actions decode_bits(const Statement& statement, Type type) {
  const std::string& name = statement.words[0];
  const auto unary = [&](auto function) { return of_integers<1>(statement, type, function); };
  if (name == "not") return of_words<1>(statement, std::bit_not());
  if (name == "and") return of_words<2>(statement, std::bit_and());
  if (name == "or") return of_words<2>(statement, std::bit_or());
  if (name == "xor") return of_words<2>(statement, std::bit_xor());
  if (name == "prmt" && statement.words.size() == 2) return of_words<3>(statement, permuted_bytes);
  if (name == "shl" || name == "shr") {
    return of_words<2>(statement, [=, is_left = name == "shl"](uint64_t word, uint32_t count) {
      return is_left ? type.integer(word) << std::min(count, 64u)
                     : type.integer(word) >> std::min(count, 64u);
    });
  }
  if (name == "bfi") {
    return of_words<4>(statement, [](uint64_t field, uint64_t word, uint8_t first, uint8_t count) {
      const Wide mask = ((Wide{1} << count) - 1) << first;
      return (word & ~mask) | (Wide{field} << first & mask);
    });
  }
  if (name == "popc") return unary([](uint64_t word) { return std::popcount(word); });
  if (name == "clz") return unary([=](uint64_t word) { return type.bits - std::bit_width(word); });
  if (name == "bfind" && statement.has("shiftamt") && type.kind == Type::kUnsigned)
    return unary([=](uint64_t word) -> int { return word ? type.bits - std::bit_width(word) : -1; });
  if (name != "brev") return {};
  return unary([=](uint64_t word) {
    uint64_t reversed = 0;
    for (int bit = 0; bit < type.bits; ++bit) reversed = 2 * reversed + (word >> bit & 1);
    return reversed;
  });
}

Actions decode_integer(const Statement& statement, Type type) {
  const std::string& name = statement.words[0];
  const auto binary = [&](auto function) { return of_integers<2>(statement, type, function); };
  const int dropped = statement.has("hi") ? type.bits : 0;
  if (name == "add") return of_words<2>(statement, std::plus());
  if (name == "sub") return of_words<2>(statement, std::minus());
  if (name == "neg") return of_words<1>(statement, std::negate());
  if (name == "abs") return of_integers<1>(statement, type, [](Wide a) { return std::max(a, -a); });
  if (name == "mul") return binary([=](Wide a, Wide b) { return a * b >> dropped; });
  if (name == "mad") {
    return of_words<3>(statement, [=](uint64_t a, uint64_t b, uint64_t c) {
      return (type.integer(a) * type.integer(b) >> dropped) + c;
    });
  }
  if (name == "div") return binary([](Wide a, Wide b) { return b ? a / b : -1; });
  if (name == "rem") return binary([](Wide a, Wide b) { return b ? a % b : -1; });
  if (name == "min") return binary([](Wide a, Wide b) { return std::min(a, b); });
  if (name == "max") return binary([](Wide a, Wide b) { return std::max(a, b); });
  return decode_bits(statement, type);
}

}  // namespace

Actions decode_arithmetic(const Statement& statement) {
  const std::string& name = statement.words[0];
  const std::vector<Type> types = types_in(statement.words);
  if (types.empty()) return {};
  if (name == "mov") return decode_move(statement, types[0]);
  if (name == "cvt") return decode_conversion(statement, types[0], types.at(1));
  if (name == "setp" || (name == "set" && types.back().is_pair))
    return decode_comparison(statement, types.back());
  if (name == "selp")
    return of_words<3>(statement,
                       [](uint64_t a, uint64_t b, uint64_t is_first) { return is_first & 1 ? a : b; });
  return types[0].is_float() ? decode_real(statement, types[0]) : decode_integer(statement, types[0]);
}

}  // namespace simulator
