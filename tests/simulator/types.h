// PTX's types, and their values in a register's 64 bits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <bit>
#include <cmath>
#include <optional>
#include <string_view>
#include <vector>

namespace simulator {

using Wide = __int128;  // holds any signed or unsigned integer

struct Type {
  enum Kind { kUnsigned, kSigned, kFloat, kBFloat };

  Kind kind;
  int bits;  // of one value
  bool is_pair = false;

  static std::optional<Type> named(std::string_view word) {
    if (word == "pred") return Type{kUnsigned, 1};
    if (word == "tf32") return Type{kFloat, 32};
    const std::size_t digits = word.find_first_of("1368");
    const std::string_view letters = word.substr(0, digits);
    if (digits == word.npos ||
        !(letters == "bf" || (digits == 1 && std::string_view("busf").find(letters) != word.npos)))
      return std::nullopt;
    return Type{letters == "bf"  ? kBFloat
                : letters == "f" ? kFloat
                : letters == "s" ? kSigned
                                 : kUnsigned,
                std::atoi(word.data() + digits), word.ends_with("x2")};
  }

  bool is_float() const { return kind >= kFloat; }

  Wide integer(uint64_t word) const {
    const int spare = 64 - bits;
    return kind == kSigned ? Wide{static_cast<int64_t>(word << spare) >> spare}
                           : Wide{word << spare >> spare};
  }

  double real(uint64_t word) const {
    if (bits == 64) return std::bit_cast<double>(word);
    if (bits == 32 || kind == kBFloat)
      return std::bit_cast<float>(static_cast<uint32_t>(word << (32 - bits)));
    const uint32_t sign = (word & 0x8000) << 16, rest = (word & 0x7fff) << 13;
    if (rest >= 0x7c00 << 13) return std::bit_cast<float>(sign | rest | 0x7f800000);
    return std::bit_cast<float>(sign | rest) * 0x1p112;
  }

  // Rounds to the nearest. Like a GPU, it has one NaN.
  uint64_t word(double value) const {
    if (std::isnan(value)) return ~uint64_t{0} >> (65 - bits);
    if (bits == 64) return std::bit_cast<uint64_t>(value);
    if (bits == 32) return std::bit_cast<uint32_t>(static_cast<float>(value));
    return kind == kBFloat ? __nv_bfloat16_raw(__double2bfloat16(value)).x
                           : __half_raw(__double2half(value)).x;
  }
};

inline uint32_t rounded_to_tf32(uint32_t word) {
  return std::isnan(std::bit_cast<float>(word)) ? 0x7fffe000 : (word + 0x1000) & ~0x1fffu;
}

// Those among an opcode's words, in their order.
template <class Words>
std::vector<Type> types_in(const Words& words) {
  std::vector<Type> types;
  for (const auto& word : words) {
    if (const auto type = Type::named(word)) types.push_back(*type);
  }
  return types;
}

}  // namespace simulator
