#include "runtime/tensor.h"

#include <algorithm>

namespace fusewright {
namespace {

struct Shape {
  std::span<const int64_t> sizes;
};

std::ostream& operator<<(std::ostream& stream, Shape shape) {
  stream << '(';
  for (std::size_t axis = 0; axis < shape.sizes.size(); ++axis)
    stream << (axis ? ", " : "") << shape.sizes[axis];
  return stream << ')';
}

// Whether the axes, taken innermost first in the given order, fill memory without gaps.
template <class AxisAt>
bool is_dense(const Tensor& tensor, AxisAt axis_at) {
  if (element_count(tensor) == 0) return true;
  int64_t expected = 1;
  for (int position = 0; position < tensor.rank; ++position) {
    const int axis = axis_at(position);
    if (tensor.sizes[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.sizes[axis];
  }
  return true;
}

void check_well_formed(const char* name, const Tensor& tensor) {
  require(tensor.rank >= 0 && tensor.rank <= kMaxRank, name, " has ", tensor.rank,
          " dimensions; the limit is ", kMaxRank);
  require(tensor.dtype >= DType::kFloat32 && tensor.dtype <= DType::kBFloat16, name, " has an unknown type");
  double count = 1, span = 0;  // doubles cannot overflow here, and are exact up to the limit
  for (int axis = 0; axis < tensor.rank; ++axis) {
    require(tensor.sizes[axis] >= 0 && tensor.strides[axis] >= 0, name, " has a negative size or stride");
    const auto size = static_cast<double>(std::max<int64_t>(tensor.sizes[axis], 1));
    count *= size;
    span += (size - 1) * static_cast<double>(tensor.strides[axis]);
  }
  require(count <= kMaxElements && span <= kMaxElements, name, " of shape ", tensor,
          " is too large: the limit is 2^46 elements");
  require(tensor.data != nullptr || element_count(tensor) == 0, name, " has no data");
  require(is_aligned(tensor.data, element_bytes(tensor.dtype)), name, " is not aligned to its element size");
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << (dtype == DType::kFloat32 ? "float32" : dtype == DType::kFloat16 ? "float16" : "bfloat16");
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  return stream << Shape{shape(tensor)};
}

int64_t element_count(const Tensor& tensor) {
  int64_t count = 1;
  for (const int64_t size : shape(tensor)) count *= size;
  return count;
}

bool is_contiguous(const Tensor& tensor) {
  return is_dense(tensor, [&](int position) { return tensor.rank - 1 - position; });
}

bool is_channels_last(const Tensor& tensor) {
  return tensor.rank >= 2 && is_dense(tensor, [&](int position) {
           return position == 0 ? 1 : position == tensor.rank - 1 ? 0 : tensor.rank - position;
         });
}

bool same_strides(const Tensor& a, const Tensor& b) {
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.sizes[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

Argument Argument::required(const char* name, const Tensor& tensor) {
  require(is_present(tensor), name, " is missing");
  return optional(name, tensor);
}

Argument Argument::optional(const char* name, const Tensor& tensor) {
  if (is_present(tensor)) check_well_formed(name, tensor);
  return {name, tensor};
}

const Argument& Argument::has_rank(int lowest, int highest) const {
  if (!is_present(tensor_) || (tensor_.rank >= lowest && tensor_.rank <= highest)) return *this;
  const std::string range =
      std::to_string(lowest) + (lowest == highest ? "" : " to " + std::to_string(highest));
  fail(StatusCode::kInvalidArgument, name_, " must have ", range, " dimensions, but has shape ", tensor_);
}

const Argument& Argument::has_shape(std::span<const int64_t> sizes) const {
  require(!is_present(tensor_) || std::ranges::equal(shape(tensor_), sizes), name_, " must have shape ",
          Shape{sizes}, ", but has shape ", tensor_);
  return *this;
}

const Argument& Argument::has_type_of(const Argument& other) const {
  require(!is_present(tensor_) || tensor_.dtype == other.tensor_.dtype, name_, " is ", tensor_.dtype,
          ", but ", other.name_, " is ", other.tensor_.dtype);
  return *this;
}

const Argument& Argument::has_float32_or_type_of(const Argument& other) const {
  return tensor_.dtype == DType::kFloat32 ? *this : has_type_of(other);
}

const Argument& Argument::is_writable() const {
  if (!is_present(tensor_) || element_count(tensor_) == 0) return *this;
  for (int axis = 0; axis < tensor_.rank; ++axis) {
    require(tensor_.sizes[axis] == 1 || tensor_.strides[axis] != 0, name_,
            " is written, so it cannot have a stride of 0");
  }
  return *this;
}

ActivationFunction checked_activation(Activation activation, float negative_slope) {
  require(activation >= Activation::kNone && activation <= Activation::kLeakyRelu, "unknown activation ",
          static_cast<int>(activation));
  return {activation, negative_slope};
}

void check_precision(Precision precision) {
  require(precision == Precision::kFloat32 || precision == Precision::kTf32, "unknown precision ",
          static_cast<int>(precision));
}

}  // namespace fusewright
