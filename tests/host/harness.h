// `host_tests` lists its tests, and `host_tests NAME` runs one.
#pragma once

#include <cstdint>
#include <random>

bool register_test(const char* name, void (*body)());
[[noreturn]] void fail_test(const char* file, int line, const char* condition);

#define TEST(name)                                                  \
  static void name();                                               \
  static const bool name##_registered = register_test(#name, name); \
  static void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : fail_test(__FILE__, __LINE__, #__VA_ARGS__))

// From 1 to `limit`, spread evenly over the orders of magnitude.
std::int64_t random_size(std::int64_t limit);
std::mt19937_64& random_bits();
