// Layers that cannot gain must cost nothing, so these decline in less time than Python takes to find a
// weight.
#pragma once

#include "torch/python/caller.h"

namespace fusewright::python {

// As operators::is_brief. `weight` may be None.
inline bool is_brief(py::handle x, py::handle weight) {
  const State& state = State::get();
  const Tensors& tensors = Tensors::get();
  if (!state.weighs_host_time || state.screen->is_strict() || !tensors.has_plain_type(x) ||
      tensors.is_nested(x) || !(weight.is_none() || tensors.has_plain_type(weight)))
    return false;
  return operators::is_brief(tensors.share(x).get(),
                             weight.is_none() ? nullptr : tensors.share(weight).get());
}

enum class Parameter { kWeight, kBias };

// From a module's `__dict__`. A null object unless it is registered, and no attribute hides it.
inline py::object parameter(py::handle attributes, Parameter which) {
  static const py::handle registry = interned("_parameters").release(),
                          names[] = {interned("weight").release(), interned("bias").release()};
  PyObject *parameters = PyDict_GetItemWithError(attributes.ptr(), registry.ptr()),
           *name = names[static_cast<int>(which)].ptr();
  if (!parameters || !PyDict_CheckExact(parameters) || PyDict_GetItemWithError(attributes.ptr(), name))
    return {};
  return py::reinterpret_borrow<py::object>(PyDict_GetItemWithError(parameters, name));
}

// The weight and bias of a linear layer whose call on `x` goes to stock with nothing to note, or else None.
inline py::object stock_operands(py::handle layer, py::handle x, bool is_fused) {
  const Tensors& tensors = Tensors::get();
  const Screen& screen = *State::get().screen;
  if (screen.is_strict() || screen.is_recorded() || !tensors.has_plain_type(x)) return py::none();
  const py::object attributes = checked(PyObject_GenericGetDict(layer.ptr(), nullptr));
  const py::object weight = parameter(attributes, Parameter::kWeight),
                   bias = parameter(attributes, Parameter::kBias);
  if (!weight || !bias || !tensors.has_plain_type(weight)) return py::none();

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
