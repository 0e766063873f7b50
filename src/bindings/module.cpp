// The extension module: the operators, build facts and test switches.
#include <pybind11/stl.h>

#include "screen.h"

PYBIND11_MODULE(_C, module) {
  using namespace fusewright;
  bindings::Torch::get();
  bindings::define_operators(module);
  using bindings::Screen;
  using Objects = std::vector<pybind11::object>;
  pybind11::class_<Screen>(module, "Screen")
      .def(pybind11::init<Objects, Objects, std::vector<Screen::Entry>>())
      .def("let_pass", &Screen::let_pass);
  module.def("version", version);
  module.def("cuda_version", cuda_version);
  module.def("architectures", architectures);
  module.def("device_problem", [] { return std::string(check_device().message); });
  module.def("set_names_routes", [](bool names) { bindings::names_routes = names; });
  module.def("last_route", [] { return bindings::last_route; });
  module.def("set_redo_counters", [](std::uintptr_t address) {
    bindings::redo_counters = reinterpret_cast<RedoCounters*>(address);
  });
  module.def("set_shuffle", [](uint32_t seed) { return bindings::shuffle.exchange(seed); });
  module.def("set_portable", [](bool portable) {
    return bindings::kernel_set.exchange(portable ? KernelSet::kPortable : KernelSet::kFastest) ==
           KernelSet::kPortable;
  });
}
