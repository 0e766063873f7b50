// Recognises the commonest call, of plain tensors with nothing watching, faster than Python can.
//
// It only ever lets a call through. Why another call must go to stock is decided in _routing.py.
#pragma once

#include <optional>
#include <tuple>

#include "torch/python/tensors.h"

namespace fusewright::python {

class Screen {
 public:
  using Entry = std::tuple<py::dict, py::str, py::object>;  // a namespace, a name in it, and its usual value

  // Each of the `alarms` returns something true while something may be watching. The last two have other
  // values while fusewright.strict() or record() is active.
  Screen(std::vector<py::object> alarms, std::vector<Entry> entries, Entry strict, Entry recorded)
      : alarms_(std::move(alarms)),
        entries_(std::move(entries)),
        strict_(std::move(strict)),
        recorded_(std::move(recorded)) {}

  bool is_unobserved() const {
    return std::ranges::all_of(entries_, is_usual) &&
           std::ranges::none_of(
               alarms_, [](const py::object& alarm) { return is_true(PyObject_CallNoArgs(alarm.ptr())); });
  }

  bool is_quiet() const { return !is_recorded() && is_unobserved(); }
  bool is_recorded() const { return !is_usual(recorded_); }
  bool is_strict() const { return !is_usual(strict_); }

  // Whether a tensor requires a gradient, or nothing if the call needs a closer look.
  std::optional<bool> let_pass(const py::tuple& given) const {
    if (!is_unobserved()) return std::nullopt;
    const Tensors& tensors = Tensors::get();
    bool requires_grad = false;
    for (const py::handle tensor : given) {
      if (tensor.is_none()) continue;
      if (!tensors.has_plain_type(tensor) || !tensors.has_strided_memory(tensor) ||
          !operators::suits_kernels(tensors.share(tensor).get(), false))
        return std::nullopt;
      requires_grad = requires_grad || tensors.requires_grad(tensor);
    }
    return requires_grad;
  }

 private:
  static bool is_usual(const Entry& entry) {
    const auto& [names, name, usual] = entry;
    return PyDict_GetItemWithError(names.ptr(), name.ptr()) == usual.ptr();
  }

  std::vector<py::object> alarms_;
  std::vector<Entry> entries_;
  Entry strict_;
  Entry recorded_;
};

}  // namespace fusewright::python
