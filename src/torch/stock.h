// torch's own operators, for programs without Python.
//
// Its C interface passes no Scalar, and before torch 2.14 leaks each string that it passes. Hence some
// detours.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <numbers>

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

// One of our operators that has one result, if it takes the call.
inline Optional on_kernels(const char* name, Routing routing, std::initializer_list<Value> arguments) {
  Caller caller;
  const Outcome outcome = run(*find(name), arguments.begin(), routing, caller);
  if (outcome.kind >= Outcome::Kind::kRefused) throw std::runtime_error(outcome.message);
  return outcome.kind == Outcome::Kind::kAccepted ? Optional(Array(outcome.results[0])) : std::nullopt;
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

inline Array as_type(const Array& x, torch::headeronly::ScalarType type) {
  return call("aten::to", "dtype", x, type, false, false, std::nullopt);
}

// aten::gelu takes a string.
inline Array gelu(const Array& given, Activation form) {
  using enum torch::headeronly::ScalarType;
  if (const Optional output =
          on_kernels("activation", Routing::kKernels,
                     {{.tensor = given.get()}, {.tensor = nullptr}, {.activation = form}}))
    return *output;
  const auto type = given.scalar_type();
  if (type != Half && type != BFloat16 && type != Float && type != Double)
    throw std::runtime_error("gelu takes only floating-point tensors");

  const auto times = [](const Array& a, const Array& b) { return call("aten::mul", "Tensor", a, b); };
  const Array x = as_type(given, type == Double ? Double : Float);
  if (form == Activation::kGelu) return as_type(times(x, call("aten::special_ndtr", "", x)), type);
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  const Array cubic = torch::stable::subtract(x, times(x, times(x, x)), -0.044715);
  const Array twice_u = scaled(cubic, 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
  return as_type(times(x, call("aten::sigmoid", "", twice_u)), type);
}

inline Array activate(const Array& x, ActivationFunction activation) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kGelu || activation == Activation::kGeluTanh) return gelu(x, activation.kind);
  if (activation == Activation::kLeakyRelu)
    return call("aten::where", "self", call("aten::signbit", "", x), scaled(x, activation.negative_slope), x);
  const std::string name(kActivationNames[static_cast<int>(activation.kind) - 1]);
  return call(("aten::" + name).c_str(), "", x);
}

}  // namespace fusewright::operators::stock
