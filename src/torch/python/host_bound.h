// Layers that cannot gain must cost nothing, so these decline in less time than Python takes to find a
// weight.
#pragma once

#include "torch/python/caller.h"

namespace fusewright::python {

inline bool is_plain(py::handle tensor) {
  const Tensors& tensors = Tensors::get();
  return tensors.has_plain_type(tensor) && tensors.has_strided_memory(tensor);
}

// As operators::is_brief. `weight` may be None.
inline bool is_brief(py::handle x, py::handle weight) {
  const State& state = State::get();
  const Tensors& tensors = Tensors::get();
  if (!state.weighs_host_time || state.screen->is_strict() || !is_plain(x) ||
      !(weight.is_none() || is_plain(weight)))
    return false;
  return operators::is_brief(tensors.share(x).get(),
                             weight.is_none() ? nullptr : tensors.share(weight).get());
}

// The weight and bias of a linear layer whose call on `x` goes to stock with nothing to note, or else None.
inline py::object stock_operands(py::handle layer, py::handle x, bool is_fused) {
  static const py::handle parameters_name = PyUnicode_InternFromString("_parameters"),
                          names[] = {PyUnicode_InternFromString("weight"),
                                     PyUnicode_InternFromString("bias")};
  const Tensors& tensors = Tensors::get();
  const Screen& screen = *State::get().screen;
  if (screen.is_strict() || screen.is_recorded() || !tensors.has_plain_type(x)) return py::none();
  const py::object attributes = checked(PyObject_GenericGetDict(layer.ptr(), nullptr));
  PyObject* parameters = PyDict_GetItem(attributes.ptr(), parameters_name.ptr());
  if (!parameters || !PyDict_CheckExact(parameters)) return py::none();
  py::object operands[2];
  for (int i = 0; i < 2; ++i) {
    operands[i] = py::reinterpret_borrow<py::object>(PyDict_GetItem(parameters, names[i].ptr()));
    if (!operands[i] || PyDict_GetItem(attributes.ptr(), names[i].ptr())) return py::none();
  }
  const auto& [weight, bias] = operands;
  if (!tensors.has_plain_type(weight)) return py::none();

  const bool is_autocast = tensors.is_autocast_enabled();
  const bool is_plain_half = !is_fused && (is_autocast || !operators::is_float32(tensors.share(x).get()));
  const auto trains = [&] {
    return tensors.is_grad_enabled() && (tensors.requires_grad(weight) || tensors.requires_grad(x));
  };
  if (is_plain_half || ((is_autocast || trains()) && is_brief(x, weight)))
    return py::make_tuple(weight, bias);
  return py::none();
}

}  // namespace fusewright::python
