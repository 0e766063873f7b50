#include "harness.h"

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

static std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> registered;
  return registered;
}

bool register_test(const char* name, void (*body)()) { return tests().emplace(name, body).second; }

void fail_test(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: failed: %s\n", file, line, condition);
  std::exit(1);
}

std::mt19937_64& random_bits() {
  static std::mt19937_64 generator(0);
  return generator;
}

std::int64_t random_size(std::int64_t limit) {
  return std::llround(std::pow(limit, std::uniform_real_distribution<>()(random_bits())));
}

int main(int count, char** arguments) {
  if (count > 1) {
    tests().at(arguments[1])();
    return 0;
  }
  for (const auto& test : tests()) std::puts(test.first.c_str());
}
