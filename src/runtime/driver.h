// The driver's own functions. They are fetched through the runtime, so that loading the library needs no
// driver.
#pragma once

#include <cudaTypedefs.h>

#include "runtime/launch.cuh"

namespace fusewright {

template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  if (!function) fail(StatusCode::kUnsupportedDevice, "the driver has no ", name);
  return reinterpret_cast<Function>(function);
}

}  // namespace fusewright
