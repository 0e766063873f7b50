// Why the library cannot run on a machine, and what to do about it.
#pragma once

#include "runtime/error.h"

namespace fusewright {

// Versions are as CUDA gives them, 1000 * major + 10 * minor, and 0 if there is no driver.
[[noreturn]] inline void fail_for_driver(int driver, int runtime) {
  if (driver == 0) fail(StatusCode::kUnsupportedDevice, "no NVIDIA driver was found: install one");
  fail(StatusCode::kUnsupportedDevice, "the NVIDIA driver supports CUDA ", driver / 1000, ".",
       driver % 1000 / 10, ", but this build needs CUDA ", runtime / 1000, ": update the driver",
       driver / 1000 == 12 ? ", or install the +cu12 build" : "");
}

[[noreturn]] inline void fail_for_card(int major, int minor, const char* built_for) {
  if (major < 8)
    fail(StatusCode::kUnsupportedDevice, "the GPU is sm_", major, minor,
         ", but the kernels need sm_80 or later");
  fail(StatusCode::kUnsupportedDevice, "the GPU is sm_", major, minor, ", but this build has code only for ",
       built_for,
       ": install a wheel, or build from source on this machine; to run compute_ code, update the driver");
}

}  // namespace fusewright
