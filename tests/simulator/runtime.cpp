// As much of the CUDA runtime and driver as the library calls. Its card is an H100 with few SMs, so that
// small inputs make persistent kernels go round. A launch has ended when it returns.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "machine.h"
#include "tensor_map.h"

namespace simulator {
namespace {

constexpr int kMultiprocessors = 16, kSharedBytes = 227 << 10;

struct Function {
  std::string name;
  std::unique_ptr<Kernel> kernel;
  std::size_t shared_limit = 48 << 10;
};

std::map<const void*, Function>& functions() {
  static std::map<const void*, Function> registered;
  return registered;
}

thread_local std::string last_fault;

// Turns a fault in `body(function)` into CUDA's way of failing.
template <class Body>
cudaError_t with_function(const void* stub, Body body) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  Function& function = functions().at(stub);
  try {
    if (!function.kernel) function.kernel = std::make_unique<Kernel>(load_program(PTX_FOLDER, function.name));
    body(function);
    return cudaSuccess;
  } catch (const Fault& fault) {
    const std::unique_ptr<char, decltype(&free)> name(
        abi::__cxa_demangle(function.name.c_str(), nullptr, nullptr, nullptr), free);
    last_fault = std::string(fault.what()).substr(0, 160) + ", in " + name.get();
    return cudaErrorLaunchFailure;
  }
}

CUresult get_context_id(CUcontext, unsigned long long* id) { return *id = 0, CUDA_SUCCESS; }

CUresult encode_tiled(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* data,
                      const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                      CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));
  TensorMap& map = *new (encoded) TensorMap{.data = static_cast<uint8_t*>(data),
                                            .strides = {type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2u : 4u},
                                            .swizzle_bytes = 16 << swizzle,
                                            .rounds_to_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32};
  std::copy_n(sizes, rank, map.sizes), std::copy_n(strides, rank - 1, map.strides + 1);
  for (cuuint32_t axis = 0; axis < rank; ++axis)
    map.box[axis] = box[axis] / steps[axis], map.steps[axis] = steps[axis];
  const bool is_valid =
      reinterpret_cast<uintptr_t>(data) % 16 == 0 &&
      std::all_of(strides, strides + rank - 1, [](uint64_t bytes) { return bytes % 16 == 0; }) &&
      std::count(sizes, sizes + rank, 0) == 0 && *std::max_element(box, box + rank) <= 256;
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace
}  // namespace simulator

using namespace simulator;

extern "C" {

// torch takes the CPU's tensors from here. The library expects them to be aligned as the GPU's are.
__attribute__((visibility("default"))) int posix_memalign(void** memory, std::size_t alignment,
                                                          std::size_t bytes) noexcept {
  *memory = memalign(std::max<std::size_t>(alignment, 512), bytes);
  return *memory ? 0 : ENOMEM;
}

// What nvcc's own code calls. No kernel is launched through its stub.
void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, const char* stub, char*, const char* name, ...) {
  functions()[stub].name = name;
}
void __cudaPopCallConfiguration() { std::abort(); }
void __cudaGetKernel() { std::abort(); }
void __cudaLaunchKernel() { std::abort(); }

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return last_fault.c_str(); }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const std::map<cudaDeviceAttr, int> values = {{cudaDevAttrComputeCapabilityMajor, 9},
                                                {cudaDevAttrComputeCapabilityMinor, 0},
                                                {cudaDevAttrMultiProcessorCount, kMultiprocessors},
                                                {cudaDevAttrMaxSharedMemoryPerBlockOptin, kSharedBytes}};
  return *value = values.at(attribute), cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  const std::map<std::string_view, void*> entries = {
      {"cuCtxGetId", reinterpret_cast<void*>(get_context_id)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode_tiled)}};
  return *function = entries.at(name), cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* stub) {
  return with_function(stub, [&](const Function& function) {
    *attributes = {.sharedSizeBytes = function.kernel->program().static_shared_bytes, .ptxVersion = 90};
  });
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute, int dynamic_shared_bytes) {
  return with_function(stub, [&](Function& function) { function.shared_limit = dynamic_shared_bytes; });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** arguments) {
  Grid grid{config->gridDim.x, 1, config->blockDim.x, config->blockDim.y, config->dynamicSmemBytes};
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension)
      grid.cluster = config->attrs[i].val.clusterDim.x;
    grid.is_cooperative |= config->attrs[i].id == cudaLaunchAttributeCooperative;
  }
  const char* const of_stream = std::getenv("SIMULATED_SMS_OF_STREAM");  // as in a green context
  if (grid.is_cooperative &&
      static_cast<int>(grid.blocks) > (of_stream ? std::atoi(of_stream) : kMultiprocessors))
    return cudaErrorCooperativeLaunchTooLarge;
  return with_function(stub, [&](const Function& function) {
    const int threads = grid.threads_x * grid.threads_y;
    if (grid.blocks == 0 || grid.blocks % grid.cluster != 0 || threads == 0 ||
        threads > function.kernel->program().most_threads ||
        grid.dynamic_shared_bytes > function.shared_limit)
      throw Fault("the launch has an invalid shape");
    function.kernel->launch(grid, arguments);
  });
}

}  // extern "C"
