// Runs a library call on torch's tensors, device and stream.
//
// Tensors are read through DLPack's C exchange table, which torch publishes from 2.10. So this module links
// no part of torch, and a call skips the dispatcher, which takes as long as a launch.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "fusewright/fusewright.h"
#include "state.h"

namespace fusewright::bindings {

namespace py = pybind11;

using TorchTensor = py::handle;  // or None

// What is needed of torch. It is looked up when this module is imported, and never released.
struct Torch {
  const DLPackExchangeAPI* exchange;
  py::handle is_neg;
  py::handle is_zero;
  py::handle uint8;
  py::handle exchange_device;  // these two are None in a build without CUDA
  py::handle restore_device;

  static const Torch& get() {
    static const Torch torch = [] {
      const py::module_ module = py::module_::import("torch");
      const py::object tensor = module.attr("Tensor"), internals = module.attr("_C");
      const auto* header =
          py::capsule(tensor.attr("__dlpack_c_exchange_api__")).get_pointer<DLPackExchangeAPIHeader>();
      while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
      const auto* exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
      if (!exchange || !exchange->dltensor_from_py_object_no_sync)
        throw py::import_error("this torch has no DLPack 1 exchange table: upgrade fusewright");
      const auto keep = [](const py::object& owner, const char* name) {
        return py::getattr(owner, name, py::none()).release();
      };
      return Torch{exchange,
                   keep(tensor, "is_neg"),
                   keep(tensor, "_is_zerotensor"),
                   keep(module, "uint8"),
                   keep(internals, "_cuda_exchangeDevice"),
                   keep(internals, "_cuda_maybeExchangeDevice")};
    }();
    return torch;
  }
};

inline std::optional<DType> dtype_of(DLDataType type) {
  if (type.code == kDLFloat && type.bits == 32) return DType::kFloat32;
  if (type.code == kDLFloat && type.bits == 16) return DType::kFloat16;
  if (type.code == kDLBfloat && type.bits == 16) return DType::kBFloat16;
  return std::nullopt;
}

class LibraryCall {
 public:
  // The call runs on the device of `anchor`.
  LibraryCall(const char* operation, TorchTensor anchor)
      : operation_(operation), anchor_(anchor), device_(read(anchor).device.device_id) {}

  Tensor view(const char* name, TorchTensor tensor) {
    if (tensor.is_none()) return {};
    const DLTensor given = read(tensor);
    if (given.device.device_type != kDLCUDA || given.device.device_id != device_)
      refuse(name, "is not on cuda:" + std::to_string(device_) + "; all tensors must be on the same device");
    if (given.ndim > kMaxRank) refuse(name, "has more than " + std::to_string(kMaxRank) + " dimensions");

    // torch negates some tensors lazily, and keeps no memory for some zeros.
    if (call(torch_.is_neg, tensor).is(py::handle(Py_True)) ||
        call(torch_.is_zero, tensor).is(py::handle(Py_True)))
      return view_of(name, read(copies_.emplace_back(tensor.attr("clone")())));
    return view_of(name, given);
  }

  template <class Args>
  void run(Status (*operation)(const Args&, const Context&), const Args& args) const {
    const OnDevice on_device(device_);
    TestHooks hooks{redo_counters, shuffle};
    Context context{.stream = current_stream(), .kernels = kernel_set, .reserved = &hooks};
    const auto attempt = [&] {
      const py::gil_scoped_release released;  // a launch blocks while the GPU's queue is full
      return operation(args, context);
    };
    const Status status = attempt();
    const bool lacks_workspace = status.code == StatusCode::kWorkspaceTooSmall;
    if (!lacks_workspace) check(status);
    if (!lacks_workspace && !names_routes) return;

    Plan plan;
    check(query(args, context, plan));
    last_route = plan.route;
    if (!lacks_workspace) return;
    const py::object workspace =
        anchor_.attr("new_empty")(plan.workspace_bytes, py::arg("dtype") = torch_.uint8);
    context.workspace = read(workspace).data, context.workspace_bytes = plan.workspace_bytes;
    check(attempt());
  }

 private:
  class OnDevice {
   public:
    explicit OnDevice(int device)
        : device_(device), previous_(call(Torch::get().exchange_device, py::int_(device)).cast<int>()) {}
    OnDevice(const OnDevice&) = delete;
    ~OnDevice() {
      if (previous_ == device_) return;
      const py::int_ previous(previous_);
      Py_XDECREF(PyObject_CallOneArg(Torch::get().restore_device.ptr(), previous.ptr()));
    }

   private:
    int device_;
    int previous_;
  };

  // Without the tuple that pybind11 builds for a call.
  static py::object call(py::handle function, py::handle argument) {
    PyObject* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }

  DLTensor read(TorchTensor tensor) const {
    DLTensor result;
    if (torch_.exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &result) != 0)
      throw py::error_already_set();
    return result;
  }

  Tensor view_of(const char* name, const DLTensor& given) const {
    const std::optional<DType> dtype = dtype_of(given.dtype);
    if (!dtype) refuse(name, "must be float32, float16 or bfloat16");
    Tensor view{static_cast<char*>(given.data) + given.byte_offset, *dtype, given.ndim};
    std::copy_n(given.shape, given.ndim, view.sizes);
    std::copy_n(given.strides, given.ndim, view.strides);
    return view;
  }

  CUstream_st* current_stream() const {
    void* stream = nullptr;
    if (torch_.exchange->current_work_stream(kDLCUDA, device_, &stream) != 0) throw py::error_already_set();
    return static_cast<CUstream_st*>(stream);
  }

  [[noreturn]] void refuse(const char* name, const std::string& reason) const {
    throw std::runtime_error(std::string(operation_) + ": " + name + " " + reason);
  }

  static void check(const Status& status) {
    if (!status.ok()) throw std::runtime_error(status.message);
  }

  const Torch& torch_ = Torch::get();
  const char* operation_;
  TorchTensor anchor_;
  int device_;
  std::vector<py::object> copies_;
};

void define_operators(py::module_& module);

}  // namespace fusewright::bindings
