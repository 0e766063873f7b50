// The types that every operation shares. Plain C++17: no CUDA header and no nvcc is needed.
//
// Each operation has an argument struct, a `query` overload that plans it and reports its workspace, and a
// call that enqueues it. Calls run on the current CUDA device. They never allocate device memory,
// synchronise, throw or write to an input, and they may be captured in a CUDA graph or made from several
// threads at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>

#define FUSEWRIGHT_API __attribute__((visibility("default")))

struct CUstream_st;  // cudaStream_t points to this

namespace fusewright {

enum class DType : std::int32_t { kFloat32, kFloat16, kBFloat16 };

// kLeakyRelu takes the `negative_slope` with which an argument struct ends.
enum class Activation : std::int32_t { kNone, kGelu, kGeluTanh, kSilu, kRelu, kTanh, kSigmoid, kLeakyRelu };

inline constexpr float kDefaultNegativeSlope = 0.01f;

// How float32 operands may be multiplied. It has no effect on 16-bit operands.
enum class Precision : std::int32_t {
  kFloat32,  // float32's accuracy
  kTf32,     // operands may be rounded to 11 significant bits
};

inline constexpr int kMaxRank = 8;

// A view of device memory. Strides count elements and are not negative.
// A default-constructed Tensor stands for an optional argument that is left out.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int32_t rank = -1;
  std::int64_t sizes[kMaxRank] = {};
  std::int64_t strides[kMaxRank] = {};
};

// A row-major view of `data`.
inline Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> sizes) {
  Tensor tensor;
  tensor.data = const_cast<void*>(data);
  tensor.dtype = dtype;
  tensor.rank = static_cast<std::int32_t>(sizes.size());
  if (tensor.rank > kMaxRank) return tensor;  // every call refuses this rank
  std::uint64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.sizes[axis] = sizes.begin()[axis];
    tensor.strides[axis] = static_cast<std::int64_t>(stride);
    stride *= static_cast<std::uint64_t>(tensor.sizes[axis]);
  }
  return tensor;
}

enum class StatusCode : std::int32_t {
  kOk,
  kInvalidArgument,
  kWorkspaceTooSmall,
  kUnsupportedDevice,  // no GPU, no driver, or no code in this build for the card
  kCudaError,
  kInternalError,
};

struct [[nodiscard]] Status {
  StatusCode code = StatusCode::kOk;
  char message[380] = {};

  bool ok() const { return code == StatusCode::kOk; }
};

enum class KernelSet : std::int32_t {
  kFastest,   // whatever suits the card
  kPortable,  // only the code that every card from sm_80 runs
};

struct Plan;

// Where a call runs. Like every argument struct it starts with its own size, so that a library with
// another layout refuses it.
struct Context {
  std::size_t struct_size = sizeof(Context);
  CUstream_st* stream = nullptr;
  KernelSet kernels = KernelSet::kFastest;
  // Device memory aligned to 256 bytes, with any contents. It is in use until the call has run.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  void* reserved = nullptr;    // must stay null
  const Plan* plan = nullptr;  // optional: the call's, from `query`. Otherwise it is looked up or made.
};

struct Prepared;

// What a call with the same arguments on the same device will do. Addresses may differ, if not in alignment.
// It may be kept, copied and shared among threads.
struct Plan {
  std::size_t struct_size = sizeof(Plan);
  std::size_t workspace_bytes = 0;
  const char* route = "";            // the main kernel's name, for people: names may change between releases
  const char* stock_advantage = "";  // if PyTorch's own operations are expected to be faster, why
  std::shared_ptr<const Prepared> prepared;
};

// The library's version, such as "0.1.0".
FUSEWRIGHT_API const char* version();

// The CUDA toolkit that built the library, such as "13.0".
FUSEWRIGHT_API const char* cuda_version();

// The GPU architectures that the library holds code for, such as "sm_80 sm_90a compute_80".
FUSEWRIGHT_API const char* architectures();

// Whether the library can run on the current device, and if not, why.
FUSEWRIGHT_API Status check_device();

}  // namespace fusewright
