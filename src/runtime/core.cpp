#include "fusewright/core.h"

#include "runtime/entry.h"

namespace fusewright {

const char* version() { return FUSEWRIGHT_VERSION; }
const char* cuda_version() { return FUSEWRIGHT_CUDA_VERSION; }
const char* architectures() { return FUSEWRIGHT_ARCHITECTURES; }

Status check_device() {
  return to_status("fusewright", [] { current_device(); });
}

}  // namespace fusewright
