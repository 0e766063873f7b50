#pragma once
#include <cstdlib>
#include <string>
inline int knob(const char* name, int fallback) {
  static const bool on = getenv("FW_KNOBS");
  const char* value = on ? getenv((std::string("FW_") + name).c_str()) : nullptr;
  return value ? atoi(value) : fallback;
}
