// A kernel's PTX, as far as nvcc writes it for ours: no calls, no local memory and no global variables.
#pragma once

#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace simulator {

// What would be an error or undefined on a GPU, or is not simulated.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

// A place in a warp's register file. Numbers and the addresses of variables have one too.
using Slot = int;

struct Operand {
  std::vector<Slot> slots;  // several for a list, for `a|b`, and for a tensor's address with its coordinates
  int64_t offset = 0;       // of an address
};

struct Statement {
  std::string text;
  std::vector<std::string> words;  // of the opcode
  std::vector<Operand> operands;
  Slot guard = -1;
  bool is_guard_negated = false;
  int target = -1;  // of a branch

  bool has(std::string_view word) const;
  Slot slot(int operand) const { return operands.at(operand).slots.at(0); }
};

struct Variable {
  Slot slot;
  uint32_t offset;
  uint32_t bytes;
};

inline constexpr uint32_t kReservedSharedBytes = 1024;

struct Program {
  std::vector<Statement> statements;
  std::map<std::string, Slot, std::less<>> slots;
  std::vector<std::pair<Slot, uint64_t>> numbers;
  std::vector<Variable> parameters;
  std::vector<Variable> shared;
  uint32_t static_shared_bytes = 0;
  uint32_t dynamic_shared_offset = 0;
  int most_threads = 1024;
};

// Of the kernel with that mangled name, among the files for sm_90a below `folder`.
Program load_program(const std::string& folder, const std::string& name);

}  // namespace simulator
