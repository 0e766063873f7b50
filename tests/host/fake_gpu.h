// Stands in for the CUDA side of the library: a described card, and launchers that only count.
#pragma once

#include "runtime/device.h"
#include "runtime/tensor.h"

namespace fusewright {

inline constexpr Device kA100{.capability = 80, .multiprocessors = 108, .shared_bytes_per_block = 163 << 10};
inline constexpr Device kRtx3050{.capability = 86, .multiprocessors = 20, .shared_bytes_per_block = 99 << 10};
inline constexpr Device kRtx5090{
    .capability = 120, .multiprocessors = 170, .shared_bytes_per_block = 99 << 10, .dependent_launch = true};
inline constexpr Device kH100{.capability = 90,
                              .multiprocessors = 132,
                              .shared_bytes_per_block = 227 << 10,
                              .dependent_launch = true,
                              .hopper = true};
inline constexpr Device kDevices[] = {kA100, kRtx3050, kRtx5090, kH100};

inline Device fake_device = kH100;
inline int fake_launches = 0;

// An aligned address that is never read. Each call gives another.
inline Tensor fake_tensor(std::initializer_list<int64_t> sizes, DType dtype = DType::kFloat32) {
  static std::uintptr_t address = 0;
  return contiguous(reinterpret_cast<void*>(address += 256), dtype, sizes);
}

}  // namespace fusewright
