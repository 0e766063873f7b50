// Facts about a Tensor, and the checks that every operation makes on its arguments.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

#include "fusewright/core.h"
#include "math/activation_function.h"
#include "runtime/error.h"

namespace fusewright {

// No tensor may hold or span more elements than this, so products of a few extents cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 46;

FUSEWRIGHT_HOST_DEVICE constexpr int element_bytes(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Elements in the widest memory access.
FUSEWRIGHT_HOST_DEVICE constexpr int vector_width(DType dtype) { return 16 / element_bytes(dtype); }

FUSEWRIGHT_HOST_DEVICE inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

FUSEWRIGHT_HOST_DEVICE inline void* advance(const void* pointer, DType dtype, int64_t elements) {
  return reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(pointer) + elements * element_bytes(dtype));
}

// A bias or a norm's weight, as kernels read it.
struct ChannelVector {
  const void* data = nullptr;  // null if there is none
  int64_t stride = 0;
  DType dtype = DType::kFloat32;
};

inline bool is_present(const Tensor& tensor) { return tensor.rank != -1; }

inline std::span<const int64_t> shape(const Tensor& tensor) {
  return {tensor.sizes, static_cast<std::size_t>(tensor.rank)};
}

// From 1 on. A missing axis has size 1, as in broadcasting.
inline int64_t size_from_end(const Tensor& tensor, int position) {
  return position <= tensor.rank ? tensor.sizes[tensor.rank - position] : 1;
}

inline ChannelVector channel_vector(const Tensor& tensor) {
  return is_present(tensor) ? ChannelVector{tensor.data, tensor.strides[0], tensor.dtype} : ChannelVector{};
}

int64_t element_count(const Tensor& tensor);
bool is_contiguous(const Tensor& tensor);
bool is_channels_last(const Tensor& tensor);
bool same_strides(const Tensor& a, const Tensor& b);

// A tensor argument under the name that messages give it. Constructing one checks that the tensor is well
// formed; the other checks chain, and pass for an optional argument that was left out.
class Argument {
 public:
  static Argument required(const char* name, const Tensor& tensor);
  static Argument optional(const char* name, const Tensor& tensor);

  const Argument& has_rank(int rank) const { return has_rank(rank, rank); }
  const Argument& has_rank(int lowest, int highest) const;
  const Argument& has_shape(std::span<const int64_t> sizes) const;
  const Argument& has_shape(std::initializer_list<int64_t> sizes) const {
    return has_shape({sizes.begin(), sizes.size()});
  }
  const Argument& has_type_of(const Argument& other) const;
  const Argument& has_float32_or_type_of(const Argument& other) const;
  const Argument& is_writable() const;

 private:
  Argument(const char* name, const Tensor& tensor) : name_(name), tensor_(tensor) {}

  const char* name_;
  const Tensor& tensor_;
};

ActivationFunction checked_activation(Activation activation, float negative_slope = kDefaultNegativeSlope);
void check_precision(Precision precision);

}  // namespace fusewright
