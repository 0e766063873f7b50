// The library on at::Tensor. It is all in this header, so it works with the libtorch that you build against.
//
// Calls run on the tensors' device and torch's current stream, take their workspace from torch's allocator,
// and throw c10::Error. They record nothing for autograd, so they refuse a tensor that needs a gradient.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/DeviceGuard.h>
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>)
#include <c10/cuda/CUDAStream.h>
#define FUSEWRIGHT_TORCH_STREAM(device) c10::cuda::getCurrentCUDAStream(device.index()).stream()
#else
#define FUSEWRIGHT_TORCH_STREAM(device) nullptr  // a libtorch without CUDA has no tensor to run on
#endif

#include "fusewright/fusewright.h"

namespace fusewright::aten {

// Serves any operation: fill its argument struct by `view`, and `run` it.
class Call {
 public:
  explicit Call(c10::Device device) : device_(device) {
    TORCH_CHECK(device.is_cuda() && device.has_index(), "fusewright: a tensor is on ", device,
                ", not on a CUDA device");
  }

  // An undefined tensor is an argument that is left out. The view does not keep the tensor alive.
  Tensor view(const at::Tensor& tensor) const {
    if (!tensor.defined()) return {};
    TORCH_CHECK(tensor.device() == device_, "fusewright: a tensor is on ", tensor.device(), ", not on ",
                device_);
    TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_neg() && !tensor._is_zerotensor() &&
                    tensor.dim() <= kMaxRank,
                "fusewright: a tensor is sparse, lazily negated or zeroed, or has more than ", kMaxRank,
                " dimensions");
    TORCH_CHECK(!(tensor.requires_grad() && at::GradMode::is_enabled()),
                "fusewright: a tensor needs a gradient; detach it, or call from an autograd::Function");
    Tensor result{tensor.data_ptr(), dtype_of(tensor.scalar_type()), static_cast<std::int32_t>(tensor.dim())};
    for (int axis = 0; axis < result.rank; ++axis)
      result.sizes[axis] = tensor.size(axis), result.strides[axis] = tensor.stride(axis);
    return result;
  }

  template <class Args>
  void run(Status (*operation)(const Args&, const Context&), const Args& args) const {
    const c10::DeviceGuard guard(device_);
    Context context;
    context.stream = FUSEWRIGHT_TORCH_STREAM(device_);
    Plan plan;
    check(query(args, context, plan));
    const at::Tensor workspace =
        at::empty({static_cast<std::int64_t>(plan.workspace_bytes)}, at::dtype(at::kByte).device(device_));
    context.workspace = workspace.data_ptr(), context.workspace_bytes = plan.workspace_bytes;
    check(operation(args, context));
  }

 private:
  static DType dtype_of(at::ScalarType type) {
    TORCH_CHECK(type == at::kFloat || type == at::kHalf || type == at::kBFloat16, "fusewright: a tensor is ",
                type, ", not float32, float16 or bfloat16");
    return type == at::kFloat ? DType::kFloat32 : type == at::kHalf ? DType::kFloat16 : DType::kBFloat16;
  }

  static void check(const Status& status) { TORCH_CHECK(status.ok(), "fusewright: ", status.message); }

  c10::Device device_;
};

#undef FUSEWRIGHT_TORCH_STREAM

// The commonest operations, with their results allocated.

inline at::Tensor activate(const at::Tensor& input, Activation activation) {
  const Call call(input.device());
  at::Tensor output = at::empty_like(input);
  ActivationArgs args;
  args.activation = activation, args.input = call.view(input), args.output = call.view(output);
  call.run(fusewright::activate, args);
  return output;
}

inline at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias = {},
                         Activation activation = Activation::kNone,
                         Precision precision = Precision::kFloat32) {
  const Call call(input.device());
  TORCH_CHECK(input.dim() > 0 && weight.dim() == 2, "fusewright: linear takes (..., K) and (N, K), not ",
              input.sizes(), " and ", weight.sizes());
  auto sizes = input.sizes().vec();
  sizes.back() = weight.size(0);
  at::Tensor output = at::empty(sizes, input.options());
  LinearArgs args;
  args.precision = precision, args.activation = activation;
  args.input = call.view(input), args.weight = call.view(weight), args.bias = call.view(bias),
  args.output = call.view(output);
  call.run(fusewright::linear, args);
  return output;
}

// A channels-last input gives a channels-last result.
inline at::Tensor group_norm(const at::Tensor& input, std::int64_t num_groups, const at::Tensor& weight = {},
                             const at::Tensor& bias = {}, float eps = 1e-5f,
                             Activation activation = Activation::kNone) {
  const Call call(input.device());
  const at::Tensor dense = input.contiguous(input.suggest_memory_format());
  at::Tensor output = at::empty_like(dense);
  GroupNormArgs args;
  args.num_groups = num_groups, args.eps = eps, args.activation = activation;
  args.input = call.view(dense), args.weight = call.view(weight), args.bias = call.view(bias),
  args.output = call.view(output);
  call.run(fusewright::group_norm, args);
  return output;
}

}  // namespace fusewright::aten
