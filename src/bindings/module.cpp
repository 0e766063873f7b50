// The extension module: build facts and test switches. Importing it also registers operators.cpp with torch.
#include <pybind11/pybind11.h>

#include <string>

#include "state.h"

PYBIND11_MODULE(_C, module) {
  using namespace fusewright;
  module.def("version", version);
  module.def("cuda_version", cuda_version);
  module.def("architectures", architectures);
  module.def("device_problem", [] { return std::string(check_device().message); });
  module.def("set_names_routes", [](bool names) { bindings::names_routes = names; });
  module.def("last_route", [] { return bindings::last_route; });
  module.def("set_redo_counters",
             [](std::uintptr_t address) { bindings::redo_counters = reinterpret_cast<void*>(address); });
  module.def("set_portable", [](bool portable) {
    return bindings::kernel_set.exchange(portable ? KernelSet::kPortable : KernelSet::kFastest) ==
           KernelSet::kPortable;
  });
}
