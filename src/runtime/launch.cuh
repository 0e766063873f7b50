// The one way that kernels are launched.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <type_traits>

#include "runtime/error.h"
#include "runtime/execution.h"

namespace fusewright {

inline constexpr int kMaxDevices = 64;

inline void check_cuda(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  fail(StatusCode::kCudaError, "CUDA error: ", cudaGetErrorString(error));
}

// Grids are one-dimensional, because only that dimension takes more than 65,535 blocks.
struct LaunchShape {
  int64_t blocks;
  dim3 threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// The limit belongs to a context, so it is lost with cudaDeviceReset and missing from a second context.
template <auto kKernel>
void raise_shared_memory_limit(const Device& device) {
  static std::atomic<uint64_t> raised_in[kMaxDevices];  // the last such context, plus one
  const std::optional<uint64_t> context = current_context();
  if (context && raised_in[device.ordinal] == *context + 1) return;
  cudaFuncAttributes kernel;
  check_cuda(cudaFuncGetAttributes(&kernel, kKernel));
  check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  device.shared_bytes_per_block - static_cast<int>(kernel.sharedSizeBytes)));
  if (context) raised_in[device.ordinal] = *context + 1;
}

template <auto kKernel, class... Params>
cudaError_t try_launch(const Execution& execution, const LaunchShape& shape, bool is_cooperative,
                       const Params&... params) {
  require(shape.blocks <= INT_MAX, "the problem is too large: it needs ", shape.blocks, " thread blocks");
  if (!execution.is_live()) return cudaSuccess;

  const Device& device = execution.device();
  if (shape.shared_bytes > 0) raise_shared_memory_limit<kKernel>(device);

  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(shape.blocks)),
                            .blockDim = shape.threads,
                            .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                            .stream = execution.stream(),
                            .attrs = attributes,
                            .numAttrs = 0};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (is_cooperative) {
    add(cudaLaunchAttributeCooperative).cooperative = 1;
  } else if (device.dependent_launch) {
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1)
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  return cudaLaunchKernelEx(&config, kKernel, params...);
}

// Does nothing in a rehearsal. The kernel must call wait_for_previous_kernel() before it touches memory.
template <auto kKernel, class... Params>
void launch(const Execution& execution, const LaunchShape& shape, const Params&... params) {
  check_cuda(try_launch<kKernel>(execution, shape, false, params...));
}

// For blocks that wait for each other. Returns false if the stream's share of the card cannot hold them all.
template <auto kKernel, class... Params>
bool launch_all_at_once(const Execution& execution, const LaunchShape& shape, const Params&... params) {
  const cudaError_t error = try_launch<kKernel>(execution, shape, true, params...);
  error == cudaErrorCooperativeLaunchTooLarge ? void(cudaGetLastError()) : check_cuda(error);
  return error == cudaSuccess;
}

// A kernel may start while the one before it in the stream still runs, which hides the launch latency.
// This waits until that kernel's writes are visible, then lets the next one start in the same way.
// For the same reason no kernel marks a pointer __restrict__: loads could then move above the wait.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Calls `body.template operator()<T>()` with the C++ type of `dtype`.
template <class Body>
void dispatch_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32: return body.template operator()<float>();
    case DType::kFloat16: return body.template operator()<__half>();
    case DType::kBFloat16: return body.template operator()<__nv_bfloat16>();
  }
}

// Calls `body.template operator()<kValue>()` with the one of kValues that equals `value`.
template <auto... kValues, class Value, class Body>
void dispatch_among(Value value, Body body) {
  ((value == kValues ? body.template operator()<kValues>() : void()), ...);
}

template <class Body>
void dispatch_bool(bool value, Body body) {
  value ? body.template operator()<true>() : body.template operator()<false>();
}

}  // namespace fusewright
