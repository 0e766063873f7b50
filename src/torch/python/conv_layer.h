// A convolution module's commonest call, on our kernels or on stock's, in one step from Python. Models make
// dozens of these and wait for the host.
#pragma once

#include "torch/python/entry.h"
#include "torch/python/host_bound.h"

namespace fusewright::python {

class ConvLayer {
 public:
  using Method = std::tuple<py::object, py::str, py::object>;  // a class, a name, and what torch has there

  ConvLayer(EagerEntry entry, py::object drop_in, std::vector<Method> methods)
      : entry_(entry), drop_in_(std::move(drop_in)), methods_(std::move(methods)) {}

  // None if the call needs a closer look.
  py::object operator()(py::handle layer, py::handle x) const {
    if (!drop_in_.is(py::type::handle_of(layer)) || Tensors::get().is_autocast_enabled()) return py::none();
    const py::object attributes = checked(PyObject_GenericGetDict(layer.ptr(), nullptr));
    const auto find = [&](py::handle name) -> py::handle {
      return PyDict_GetItemWithError(attributes.ptr(), name.ptr());
    };
    for (const auto& [owner, name, genuine] : methods_) {
      if (!py::getattr(owner, name).is(genuine) || find(name)) return py::none();
    }
    const py::object weight = parameter(attributes, Parameter::kWeight),
                     bias = parameter(attributes, Parameter::kBias);
    py::handle settings[std::extent_v<decltype(names_)>];
    std::ranges::transform(names_, settings, find);
    const auto [stride, padding, dilation, transposed, output_padding, groups, mode] = settings;
    if (!weight || !bias || std::ranges::any_of(settings, std::logical_not()) || !mode.equal(zeros_))
      return py::none();

    const py::object outcome = entry_.at_once(
        py::make_tuple(x, weight, bias, stride, padding, output_padding, groups, dilation, py::none()), true);
    if (py::isinstance<py::str>(outcome))
      return stock_(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups);
    return outcome.is_none() ? outcome : outcome[py::int_(0)];
  }

 private:
  EagerEntry entry_;
  py::object drop_in_;
  std::vector<Method> methods_;
  py::object stock_ = py::module_::import("torch").attr("_C").attr("_VariableFunctions").attr("convolution");
  py::object zeros_ = interned("zeros");
  py::object names_[7] = {interned("stride"),      interned("padding"),        interned("dilation"),
                          interned("transposed"),  interned("output_padding"), interned("groups"),
                          interned("padding_mode")};
};

}  // namespace fusewright::python
