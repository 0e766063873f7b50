// Recognises the commonest call, of plain CUDA tensors with nothing watching, faster than Python can.
//
// It only ever lets a call through. Why another call must go to stock is decided in _routing.py.
#pragma once

#include <optional>
#include <tuple>

#include "call.h"

namespace fusewright::bindings {

class Screen {
 public:
  using Entry = std::tuple<py::dict, py::str, py::object>;  // a namespace, a name in it, and its usual value

  // Each of the `alarms` returns something true while something may be watching.
  Screen(std::vector<py::object> types, std::vector<py::object> alarms, std::vector<Entry> entries)
      : types_(std::move(types)), alarms_(std::move(alarms)), entries_(std::move(entries)) {}

  // Whether a tensor requires a gradient, or nothing if the call needs a closer look.
  std::optional<bool> let_pass(const py::tuple& tensors) const {
    for (const py::object& alarm : alarms_) {
      if (is_true(PyObject_CallNoArgs(alarm.ptr()))) return std::nullopt;
    }
    for (const auto& [names, name, usual] : entries_) {
      if (PyDict_GetItem(names.ptr(), name.ptr()) != usual.ptr()) return std::nullopt;
    }
    bool requires_grad = false;
    for (const TorchTensor tensor : tensors) {
      if (tensor.is_none()) continue;
      if (!is_plain(tensor)) return std::nullopt;
      requires_grad = requires_grad || is_true(PyObject_GetAttr(tensor.ptr(), requires_grad_.ptr()));
    }
    return requires_grad;
  }

 private:
  static bool is_true(PyObject* result) {
    if (!result) throw py::error_already_set();
    return py::bool_(py::reinterpret_steal<py::object>(result));
  }

  bool is_plain(TorchTensor tensor) const {
    const auto is_its_type = [&](const py::object& type) { return type.is(py::type::handle_of(tensor)); };
    if (std::none_of(types_.begin(), types_.end(), is_its_type)) return false;
    DLTensor given;
    if (Torch::get().exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &given) != 0) {
      PyErr_Clear();  // it is sparse, nested or batched
      return false;
    }
    return given.device.device_type == kDLCUDA && given.ndim <= kMaxRank && dtype_of(given.dtype);
  }

  std::vector<py::object> types_;
  std::vector<py::object> alarms_;
  std::vector<Entry> entries_;
  py::object requires_grad_ = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("requires_grad"));
};

}  // namespace fusewright::bindings
