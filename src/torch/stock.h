// torch's own operators, for programs without Python. Its C interface passes no Scalar, hence some detours.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "torch/library_call.h"

namespace fusewright::operators::stock {

using Array = torch::stable::Tensor;
using Optional = std::optional<Array>;
using Arrays = std::vector<Array>;
using Integers = std::vector<int64_t>;

// Each argument has the C++ type that stands for its type in the schema.
template <int kResults = 1, class... Arguments>
Arrays call_all(const char* name, const char* overload, const Arguments&... arguments) {
  StableIValue stack[std::max<int>(sizeof...(arguments), kResults)] = {
      torch::stable::detail::from(arguments)...};
  check(torch_call_dispatcher(name, overload, stack, TORCH_ABI_VERSION), name);
  Arrays results;
  for (int i = 0; i < kResults; ++i) results.push_back(torch::stable::detail::to<Array>(stack[i]));
  return results;
}

template <class... Arguments>
Array call(const char* name, const char* overload, const Arguments&... arguments) {
  return call_all(name, overload, arguments...)[0];
}

inline Array of(Handle tensor) {
  Handle own = nullptr;
  check(aoti_torch_new_tensor_handle(tensor, &own), "sharing a tensor");
  return Array(own);
}

inline Optional if_any(Handle tensor) { return tensor ? Optional(of(tensor)) : std::nullopt; }

inline Integers of(const PerAxis& list) {
  return {list.values, list.values + std::min<std::size_t>(list.count, kMaxConvAxes)};
}

inline std::optional<std::string> of(ActivationFunction activation) {
  if (activation == Activation::kNone) return std::nullopt;
  const std::string name(kActivationNames[static_cast<int>(activation.kind) - 1]);
  if (activation != Activation::kLeakyRelu) return name;
  char slope[32];
  return name + "(" +
         std::string(slope, std::to_chars(slope, std::end(slope), activation.negative_slope).ptr) + ")";
}

inline Array linear(const Array& x, Handle weight, Handle bias) {
  return call("aten::linear", "", x, of(weight), if_any(bias));
}

inline Array scaled(const Array& x, double scale) {
  if (scale == 1) return x;
  Handle factor = nullptr;
  check(aoti_torch_scalar_to_tensor_float64(scale, &factor), "making a scalar");
  return call("aten::mul", "Tensor", x, Array(factor));
}

inline Array activate(const Array& x, ActivationFunction activation) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kGelu || activation == Activation::kGeluTanh)
    return call("aten::gelu", "", x, std::string(activation == Activation::kGelu ? "none" : "tanh"));
  if (activation == Activation::kLeakyRelu)
    return call("aten::where", "self", call("aten::signbit", "", x), scaled(x, activation.negative_slope), x);
  return call(("aten::" + *of(activation)).c_str(), "", x);
}

inline Array as_type(const Array& x, torch::headeronly::ScalarType type) {
  return call("aten::to", "dtype", x, type, false, false, std::nullopt);
}

}  // namespace fusewright::operators::stock
