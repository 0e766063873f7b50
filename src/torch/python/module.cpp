// The extension module: the way into the operators, build facts and test switches.
#include "planner/stock.h"
#include "torch/python/conv_layer.h"
#include "torch/python/guard.h"

namespace fusewright::python {
namespace {

using operators::Routing;

void define_entry(py::module_& module) {
  // As closures, which Python calls faster than methods.
  const auto routed = [](Routing routing) {
    return [routing](EagerEntry entry) {
      return py::cpp_function([=](const py::args& given) { return entry.run(given, routing); });
    };
  };
  py::class_<EagerEntry>(module, "EagerEntry")
      .def(py::init<std::string>())
      .def_property_readonly("schema", &EagerEntry::schema)
      .def_property_readonly(
          "at_once",
          [](EagerEntry entry) {
            return py::cpp_function([=](const py::args& given) { return entry.at_once(given); });
          })
      .def("as_conv_layer",
           [](EagerEntry entry, py::object drop_in, std::vector<ConvLayer::Method> methods) {
             return py::cpp_function(ConvLayer(entry, std::move(drop_in), std::move(methods)));
           })
      .def("estimate", &EagerEntry::estimate)
      .def("below_autograd", &EagerEntry::below_autograd)
      .def_property_readonly("fastest", routed(Routing::kFastest))
      .def_property_readonly("on_kernels", routed(Routing::kKernels))
      .def_property_readonly("ask", routed(Routing::kAskOnly))
      .def("ahead_of", [](EagerEntry entry, py::object dispatch, py::object on_stock) {
        return py::cpp_function([=](const py::args& given, const py::kwargs& named) -> py::object {
          py::object results = named.empty() ? entry.at_once(given) : py::none();
          if (results.is_none()) return checked(PyObject_Call(dispatch.ptr(), given.ptr(), named.ptr()));
          if (py::isinstance<py::str>(results)) results = on_stock(results, given);
          return py::len(results) == 1 ? results[py::int_(0)] : results;
        });
      });
}

void define_guard(py::module_& module) {
  py::class_<Guard::Step>(module, "Step")
      .def(py::init<py::object, decltype(Guard::Step::settings), py::object, bool>());
  module.def("guard", [](std::vector<Guard::Step> steps, std::vector<py::dict> global_hooks,
                         py::object are_saves_hooked) {
    return py::cpp_function(
        [guard = Guard(std::move(steps), std::move(global_hooks), std::move(are_saves_hooked))](
            const py::tuple& given) { return guard.holds_for(given); });
  });
}

// Each returns the value before.
void define_switches(py::module_& module) {
  const auto define = [&]<class T>(const char* name, T State::* field) {
    module.def(name, [field](T value) { return std::exchange(State::get().*field, value); });
  };
  define("set_candidate", &State::candidate), define("set_listener", &State::listener);
  define("set_vetter", &State::vetter), define("set_weighs_host_time", &State::weighs_host_time);
  define("set_card", &State::card), define("set_simulated", &State::is_simulated);
  py::class_<Device>(module, "Card").def(py::init([](int capability, int multiprocessors, int shared_bytes) {
    return Device{0, capability, multiprocessors, shared_bytes, capability >= 90, capability == 90};
  }));
  module.def("set_redo_counters", [](std::uintptr_t address) {
    return reinterpret_cast<std::uintptr_t>(
        std::exchange(State::get().counters, reinterpret_cast<RedoCounters*>(address)));
  });
  module.def("set_portable", [](bool portable) {
    return std::exchange(State::get().kernels, portable ? KernelSet::kPortable : KernelSet::kFastest) ==
           KernelSet::kPortable;
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  Tensors::get();
  define_entry(module);
  define_guard(module);
  define_switches(module);
  module.def("set_screen", [](std::vector<py::object> alarms, std::vector<Screen::Entry> entries,
                              Screen::Entry strict, Screen::Entry recorded) {
    State::get().screen.emplace(std::move(alarms), std::move(entries), std::move(strict),
                                std::move(recorded));
  });
  module.def("set_flag_readers",
             [](std::vector<py::object> readers) { State::get().flag_readers = std::move(readers); });
  module.def("set_noter", [](py::object noter) { State::get().noter = std::move(noter); });
  module.def("set_watched", [](bool is_watched) { operators::relay = is_watched ? relay : nullptr; });
  module.def("replaced_operators", [] {
    py::list names;
    for (const operators::Operator* op : operators::replacements()) names.append(op->name);
    return names;
  });
  module.def("is_unobserved", [] { return State::get().screen->is_unobserved(); });
  module.def("let_pass", [](const py::tuple& tensors) { return State::get().screen->let_pass(tensors); });
  module.def("is_brief", is_brief);
  module.def("stock_operands", stock_operands);
  module.def("last_route", [] { return last_route; });
  module.attr("LEAST_EXPECTED_GAIN") = kLeastExpectedGain;
  module.def("version", version);
  module.def("cuda_version", cuda_version);
  module.def("architectures", architectures);
  module.def("device_problem", [] { return std::string(check_device().message); });
}

}  // namespace fusewright::python
