#include "runtime/device.h"

#include <array>
#include <cstdlib>
#include <mutex>
#include <string_view>

#include "runtime/driver.h"
#include "runtime/unsupported.h"

namespace fusewright {
namespace {

// Built like every portable kernel, so its attributes tell which code the driver picked for this card.
__global__ void probe_kernel() {}

void check_available(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  if (error == cudaErrorNoDevice)
    fail(StatusCode::kUnsupportedDevice, "no GPU is visible: check CUDA_VISIBLE_DEVICES");
  if (int driver = 0; error == cudaErrorInsufficientDriver && cudaDriverGetVersion(&driver) == cudaSuccess)
    fail_for_driver(driver, CUDART_VERSION);
  check_cuda(error);
}

bool allows_dependent_launch() {
  const char* setting = std::getenv("FUSEWRIGHT_DEPENDENT_LAUNCH");
  return !setting || std::string_view(setting) != "0";
}

Device describe(int ordinal) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, ordinal));
    return value;
  };
  cudaFuncAttributes probe;
  const cudaError_t error = cudaFuncGetAttributes(&probe, probe_kernel);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction ||
      error == cudaErrorUnsupportedPtxVersion || error == cudaErrorJitCompilationDisabled) {
    cudaGetLastError();
    fail_for_card(attribute(cudaDevAttrComputeCapabilityMajor), attribute(cudaDevAttrComputeCapabilityMinor),
                  architectures());
  }
  check_available(error);
  // Code compiled for sm_80 has no dependency wait, even when the driver recompiles it for a newer card.
  const bool built_for_sm90 = probe.ptxVersion >= 90;
  return {
      .ordinal = ordinal,
      .capability =
          10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor),
      .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
      .shared_bytes_per_block = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .dependent_launch = built_for_sm90 && allows_dependent_launch(),
      .hopper = FUSEWRIGHT_HOPPER && built_for_sm90 && attribute(cudaDevAttrComputeCapabilityMajor) == 9,
  };
}

}  // namespace

Device current_device() {
  // Not std::call_once: an exception through it aborts a process whose libgcc is static, as in the wheels.
  static std::mutex describing;
  static std::array<std::atomic<bool>, kMaxDevices> described;
  static std::array<Device, kMaxDevices> devices;

  int ordinal = 0;
  check_available(cudaGetDevice(&ordinal));
  if (ordinal >= kMaxDevices) {
    fail(StatusCode::kUnsupportedDevice, "only the first ", kMaxDevices, " GPUs can be used");
  }
  if (!described[ordinal]) {
    const std::lock_guard lock(describing);
    if (!described[ordinal]) devices[ordinal] = describe(ordinal), described[ordinal] = true;
  }

  return devices[ordinal];
}

std::optional<uint64_t> current_context() {
  static const auto get_id = driver_function<PFN_cuCtxGetId_v12000>("cuCtxGetId");
  unsigned long long id = 0;
  return get_id(nullptr, &id) == CUDA_SUCCESS ? std::optional<uint64_t>(id) : std::nullopt;
}

}  // namespace fusewright
