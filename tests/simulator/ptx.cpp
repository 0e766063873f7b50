#include "ptx.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace simulator {
namespace {

constexpr std::string_view kSpace = " \t\n";

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  for (std::size_t end = 0, start; (start = text.find_first_not_of(separators, end)) != text.npos;) {
    end = text.find_first_of(separators, start);
    parts.emplace_back(text.substr(start, end - start));
  }
  return parts;
}

uint32_t round_up(uint32_t value, uint32_t multiple) { return (value + multiple - 1) / multiple * multiple; }

class Parser {
 public:
  // `preamble` has the variables that are declared outside the kernel.
  Program parse(std::string_view preamble, std::string_view entry) {
    const std::size_t open = entry.find('('), close = entry.find(')'), body = entry.find('{');
    uint32_t parameter_bytes = 0;
    for (const std::string& parameter : split(entry.substr(open + 1, close - open - 1), ",\n"))
      program_.parameters.push_back(declare(parameter, parameter_bytes));
    if (const auto words = split(entry.substr(close + 1, body - close - 1), " ,\n"); words.size() > 3)
      program_.most_threads = std::stoi(words[1]) * std::stoi(words[2]) * std::stoi(words[3]);

    std::string code;
    for (const std::string& line : split(entry.substr(body), "\n"))
      code += line.substr(0, line.find("//")) + ' ';
    for (const std::string& statement : split(code, ";")) read_statement(statement);
    declare_outer_variables(preamble);
    resolve_branches();
    return std::move(program_);
  }

 private:
  Slot slot_of(const std::string& name) {
    const auto [entry, is_new] = program_.slots.try_emplace(name, program_.slots.size());
    if (is_new && (std::isdigit(name[0]) || name[0] == '-')) {
      const bool is_float = name.starts_with("0f") || name.starts_with("0F") || name.starts_with("0d");
      program_.numbers.emplace_back(entry->second,
                                    std::stoull(name.substr(2 * is_float), nullptr, 16 * is_float));
    }
    return entry->second;
  }

  // Such as `.shared .align 8 .b8 name[64]`. It is put at `end`, which moves on.
  Variable declare(std::string_view text, uint32_t& end) {
    const auto words = split(text, " \t[];");
    const auto align = std::ranges::find(words, ".align");
    const auto name = std::find_if(align == words.end() ? words.begin() : align + 2, words.end(),
                                   [](const std::string& word) { return word[0] != '.'; });
    const uint32_t element = std::stoi(name[-1].substr(2)) / 8;
    const uint32_t bytes =
        text.find("[]") != text.npos ? 0 : element * (name + 1 == words.end() ? 1 : std::stoi(name[1]));
    const uint32_t offset = round_up(end, align == words.end() ? element : std::stoi(align[1]));
    end = offset + bytes;
    return {slot_of(*name), offset, bytes};
  }

  void declare_outer_variables(std::string_view preamble) {
    for (const std::string_view kind : {".shared", ".extern .shared"}) {
      program_.static_shared_bytes = shared_end_ - kReservedSharedBytes;
      for (const std::string& line : split(preamble, "\n")) {
        const std::size_t name = line.rfind(' ') + 1;
        if (line.starts_with(kind) &&
            program_.slots.contains(line.substr(name, line.find_first_of("[;") - name)))
          program_.shared.push_back(declare(line, shared_end_));
      }
    }
    program_.dynamic_shared_offset = shared_end_;
  }

  void read_statement(std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t{}"), text.size()));
    const std::size_t end = std::min(text.find_first_of(" \t.:"), text.size());
    if (text.substr(end).starts_with(':')) {
      labels_.emplace(text.substr(0, end), program_.statements.size());
      return read_statement(text.substr(end + 1));
    }
    if (text.starts_with(".shared")) program_.shared.push_back(declare(text, shared_end_));
    if (text.empty() || text.starts_with('.')) return;

    Statement& statement = program_.statements.emplace_back(Statement{std::string(text)});
    const auto next_word = [&] {
      const std::string word = split(text, kSpace)[0];
      text.remove_prefix(text.find(word) + word.size());
      return word;
    };
    if (text.starts_with('@')) {
      statement.is_guard_negated = text[1] == '!';
      statement.guard = slot_of(next_word().substr(1 + statement.is_guard_negated));
    }
    statement.words = split(next_word(), ".");
    if (statement.words[0] == "bra")
      return void(branches_.emplace_back(next_word(), program_.statements.size() - 1));
    for (std::size_t start; (start = text.find_first_not_of(" \t,")) != text.npos;) {
      text.remove_prefix(start);
      const std::size_t length = std::min(text.find(text[0] == '['   ? ']'
                                                    : text[0] == '{' ? '}'
                                                                     : ','),
                                          text.size());
      statement.operands.push_back(read_operand(text.substr(0, length)));
      text.remove_prefix(std::min(length + 1, text.size()));
    }
  }

  Operand read_operand(std::string_view text) {
    Operand operand;
    const std::size_t plus = text.find('+');
    if (plus != text.npos) operand.offset = std::stoll(std::string(text.substr(plus + 1)));
    if (text.starts_with('!')) throw Fault("a negated operand is not simulated");
    for (const std::string& name : split(text.substr(0, plus), "[{}|, \t"))
      operand.slots.push_back(slot_of(name));
    return operand;
  }

  // Inline assembly repeats its labels, and means the nearest.
  void resolve_branches() {
    for (const auto& [label, place] : branches_) {
      const auto [first, last] = labels_.equal_range(label);
      const auto distance = [&](const auto& entry) { return std::abs(entry.second - place); };
      program_.statements[place].target = std::ranges::min_element(first, last, {}, distance)->second;
    }
  }

  Program program_;
  uint32_t shared_end_ = kReservedSharedBytes;
  std::multimap<std::string, int> labels_;
  std::vector<std::pair<std::string, int>> branches_;
};

std::vector<std::string> read_files(const std::string& folder) {
  std::vector<std::string> files;
  for (const auto& file : std::filesystem::recursive_directory_iterator(folder)) {
    if (file.path().extension() != ".ptx") continue;
    std::string text = (std::ostringstream() << std::ifstream(file.path()).rdbuf()).str();
    if (text.find(".target sm_90a") != text.npos) files.push_back(std::move(text));
  }
  return files;
}

}  // namespace

bool Statement::has(std::string_view word) const { return std::ranges::find(words, word) != words.end(); }

Program load_program(const std::string& folder, const std::string& name) {
  static const std::vector<std::string> kFiles = read_files(folder);
  for (const std::string_view file : kFiles) {
    const std::size_t start = file.find(".entry " + name + "(");
    if (start == file.npos) continue;
    const std::size_t end = file.rfind('}', file.find(".entry ", start + 1));
    return Parser().parse(file.substr(0, file.find(".entry ")), file.substr(start, end - start));
  }
  throw Fault("there is no PTX for it in " + folder);
}

}  // namespace simulator
