// Runs a library call on torch's tensors, device and stream, through torch's stable ABI.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>

#include "fusewright/fusewright.h"
#include "state.h"

namespace fusewright::bindings {

using TorchTensor = torch::stable::Tensor;
using OptionalTensor = std::optional<TorchTensor>;

class Call {
 public:
  // The call runs on the device of `anchor`.
  Call(const char* operation, const TorchTensor& anchor)
      : operation_(operation), device_(anchor.get_device_index()) {}

  Tensor view(const char* name, const TorchTensor& tensor) const {
    if (!tensor.is_cuda() || tensor.get_device_index() != device_) {
      refuse(name, "is not on cuda:" + std::to_string(device_) + "; all tensors must be on the same device");
    }
    Tensor view{.data = const_cast<void*>(tensor.const_data_ptr()), .dtype = dtype_of(name, tensor)};
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    if (sizes.size() > kMaxRank) refuse(name, "has more than " + std::to_string(kMaxRank) + " dimensions");
    view.rank = static_cast<std::int32_t>(sizes.size());
    std::ranges::copy(sizes, view.sizes);
    std::ranges::copy(strides, view.strides);
    return view;
  }

  Tensor view(const char* name, const OptionalTensor& tensor) const {
    return tensor ? view(name, *tensor) : Tensor{};
  }

  // Launches and returns 0, or, if there is no workspace and one is needed, returns its size. Python then
  // allocates it, because before torch 2.13 an out-of-memory error raised in here would lose its type.
  template <class Args>
  std::int64_t run(Status (*operation)(const Args&, const Context&), const Args& args,
                   const OptionalTensor& workspace) const {
    const torch::stable::accelerator::DeviceGuard guard(device_);
    Context context{.stream = current_stream(), .kernels = kernel_set, .reserved = redo_counters};
    if (workspace) {
      context.workspace = workspace->mutable_data_ptr();
      context.workspace_bytes = workspace->numel();
    }
    const Status status = operation(args, context);
    const bool lacks_workspace = !workspace && status.code == StatusCode::kWorkspaceTooSmall;
    if (!lacks_workspace) check(status);
    if (!lacks_workspace && !names_routes) return 0;

    Plan plan;
    check(query(args, context, plan));
    last_route = plan.route;
    return lacks_workspace ? static_cast<std::int64_t>(plan.workspace_bytes) : 0;
  }

 private:
  [[noreturn]] void refuse(const char* name, const std::string& reason) const {
    throw std::runtime_error(std::string(operation_) + ": " + name + " " + reason);
  }

  static void check(const Status& status) {
    if (!status.ok()) throw std::runtime_error(status.message);
  }

  DType dtype_of(const char* name, const TorchTensor& tensor) const {
    using torch::headeronly::ScalarType;
    switch (tensor.scalar_type()) {
      case ScalarType::Float: return DType::kFloat32;
      case ScalarType::Half: return DType::kFloat16;
      case ScalarType::BFloat16: return DType::kBFloat16;
      default: refuse(name, "must be float32, float16 or bfloat16");
    }
  }

  // The getter lives in libtorch_cuda, which a CPU build of torch lacks, so it cannot be linked.
  CUstream_st* current_stream() const {
    static const auto getter = [] {
      void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
      void* symbol = library ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
      return reinterpret_cast<AOTITorchError (*)(std::int32_t, void**)>(symbol);
    }();
    void* stream = nullptr;
    if (!getter || getter(device_, &stream) != AOTI_TORCH_SUCCESS)
      refuse("torch", "did not give its CUDA stream");
    return static_cast<CUstream_st*>(stream);
  }

  const char* operation_;
  std::int32_t device_;
};

}  // namespace fusewright::bindings
