// Between torch's Python tensors and the handles of its C interface. This module links no part of torch.
#pragma once

#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <memory>

#include "torch/operator.h"

namespace fusewright::python {

namespace py = pybind11;
using operators::Handle;

// Takes a new reference, as the C API returns it.
inline py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline bool is_true(PyObject* result) { return py::bool_(checked(result)); }

inline py::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

using Shared = std::unique_ptr<AtenTensorOpaque, decltype([](Handle tensor) { operators::release(tensor); })>;

// torch converts from 2.14. In the four releases before, a tensor's object starts with what a handle points
// to, and a C++ function wraps that.
class Tensors {
 public:
  // Looked up when this module is imported, and never released.
  static const Tensors& get() {
    static const Tensors& tensors = *new Tensors(py::module_::import("torch"));
    return tensors;
  }

  Shared share(py::handle tensor) const {
    Handle handle = nullptr;
    if (from_object_ ? from_object_(tensor.ptr(), &handle)
                     : new_handle_(reinterpret_cast<Handle>(tensor.ptr() + 1), &handle))
      throw std::runtime_error("a tensor could not be read");
    return Shared(handle);
  }

  py::object wrap(Handle tensor) const {
    if (!to_object_) return checked(wrap_(tensor));
    PyObject* object = nullptr;
    if (to_object_(tensor, nullptr, &object)) throw std::runtime_error("a tensor could not be returned");
    return checked(object);
  }

  bool has_plain_type(py::handle object) const {
    const py::handle type = py::type::handle_of(object);
    return type.is(tensor_) || type.is(parameter_);
  }

  // Not sparse, nested or batched.
  bool has_strided_memory(py::handle tensor) const {
    PyObject* address = PyObject_CallOneArg(data_ptr_.ptr(), tensor.ptr());
    address ? Py_DECREF(address) : PyErr_Clear();
    return address && !is_nested(tensor);
  }

  bool is_nested(py::handle tensor) const {
    return is_true(PyObject_GetAttr(tensor.ptr(), is_nested_.ptr()));
  }

  // torch negates some tensors lazily, and keeps no memory for some zeros.
  bool is_lazy(py::handle tensor) const {
    return is_true(PyObject_CallOneArg(is_neg_.ptr(), tensor.ptr())) ||
           is_true(PyObject_CallOneArg(is_zero_.ptr(), tensor.ptr()));
  }

  bool requires_grad(py::handle tensor) const {
    return is_true(PyObject_GetAttr(tensor.ptr(), requires_grad_.ptr()));
  }
  bool is_grad_enabled() const { return is_true(PyObject_CallNoArgs(is_grad_enabled_.ptr())); }
  bool is_autocast_enabled() const { return is_true(PyObject_CallNoArgs(is_autocast_enabled_.ptr())); }

 private:
  explicit Tensors(const py::module_& torch)
      : tensor_(torch.attr("Tensor")),
        parameter_(torch.attr("nn").attr("Parameter")),
        data_ptr_(tensor_.attr("data_ptr")),
        is_neg_(tensor_.attr("is_neg")),
        is_zero_(tensor_.attr("_is_zerotensor")),
        is_grad_enabled_(torch.attr("is_grad_enabled")),
        is_autocast_enabled_(torch.attr("is_autocast_enabled")) {
    void* library =
        dlopen(torch.attr("_C").attr("__file__").cast<std::string>().c_str(), RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [&]<class Function>(Function& function, const char* name) {
      return (function = reinterpret_cast<Function>(dlsym(library, name))) != nullptr;
    };
    if (find(from_object_, "torch_tensor_from_pyobject") && find(to_object_, "torch_tensor_to_pyobject"))
      return;
    if (!find(new_handle_, "aoti_torch_new_tensor_handle") ||
        !find(wrap_, "_Z16THPVariable_WrapRKN2at10TensorBaseE"))
      throw py::import_error("this build of torch has no way to pass tensors to C");
  }

  py::object tensor_, parameter_, data_ptr_, is_neg_, is_zero_, is_grad_enabled_, is_autocast_enabled_;
  py::object is_nested_ = interned("is_nested");
  py::object requires_grad_ = interned("requires_grad");
  int32_t (*from_object_)(void*, Handle*) = nullptr;
  int32_t (*to_object_)(Handle, void*, PyObject**) = nullptr;
  int32_t (*new_handle_)(Handle, Handle*) = nullptr;
  PyObject* (*wrap_)(Handle) = nullptr;
};

}  // namespace fusewright::python
