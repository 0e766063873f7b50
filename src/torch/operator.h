// An operator, as both of its callers see it: torch's dispatcher, and the Python module, which spares eager
// calls that hop. Neither exceptions nor torch's C++ types cross this interface.
#pragma once

#include <atomic>
#include <charconv>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "fusewright/conv.h"
#include "math/activation_function.h"

struct AtenTensorOpaque;

namespace fusewright::operators {

using Handle = AtenTensorOpaque*;  // torch's AtenTensorHandle; null for a tensor that is left out

// A list with an integer for each axis of a convolution. Of a longer one, only the count is whole.
struct PerAxis {
  std::size_t count;
  int64_t values[kMaxConvAxes];

  template <class ValueAt>
  static PerAxis of(std::size_t count, ValueAt value_at) {
    PerAxis list{count};
    for (std::size_t i = 0; i < count && i < kMaxConvAxes; ++i) list.values[i] = value_at(i);
    return list;
  }
};

// A list of bools.
struct Needs {
  uint32_t bits;

  bool operator[](int i) const { return bits >> i & 1; }
};

struct OptionalReal {
  bool exists;
  double value;
};

// The types that the schemas use.
enum class Kind {
  kTensor,
  kOptionalTensor,
  kActivation,
  kOptionalActivation,
  kInteger,
  kReal,
  kOptionalReal,
  kFlag,
  kPerAxis,
  kNeeds,
  kUnread
};

// One argument. It converts to the member that its kind has set.
union Value {
  Handle tensor;
  ActivationFunction activation;
  int64_t integer;
  double real;
  OptionalReal optional_real;
  bool flag;
  PerAxis per_axis;
  Needs needs;

  operator Handle() const { return tensor; }
  operator Activation() const { return activation.kind; }
  operator ActivationFunction() const { return activation; }
  operator int64_t() const { return integer; }
  operator double() const { return real; }
  operator OptionalReal() const { return optional_real; }
  operator bool() const { return flag; }
  operator PerAxis() const { return per_axis; }
  operator Needs() const { return needs; }
};

inline constexpr int kMostArguments = 21, kMostResults = 11;

// In the order of Activation, from its second value on.
inline constexpr std::string_view kActivationNames[] = {"gelu", "gelu_tanh", "silu",      "relu",
                                                        "tanh", "sigmoid",   "leaky_relu"};

// kNone if there is no such activation. A slope is part of the name, as in "leaky_relu(0.2)". "leaky_relu_"
// computes the same, and tells Python that stock's spelling works in place.
inline ActivationFunction activation_named(std::string_view name) {
  for (int i = 0; i < std::ssize(kActivationNames); ++i) {
    if (kActivationNames[i] == name) return Activation(i + 1);
  }
  double slope = 0;
  const bool is_leaky = (name.starts_with("leaky_relu(") || name.starts_with("leaky_relu_(")) &&
                        name.ends_with(')') &&
                        std::from_chars(&name[name.find('(')] + 1, &name.back(), slope).ptr == &name.back();
  return {is_leaky ? Activation::kLeakyRelu : Activation::kNone, static_cast<float>(slope)};
}

template <class Args>
void set_activation(Args& args, ActivationFunction activation) {
  args.activation = activation.kind, args.negative_slope = activation.negative_slope;
}

// What torch's C interface cannot tell. Without Python all are false, which gives the exact route.
enum class Flag {
  kMatmulTf32,
  kConvolutionTf32,
  kRecurrenceTf32,
  kCudnnDisabled,
  kDeterministic,
  kTf32AtAnySize,      // so that tests reach its kernels with small convolutions
  kFloat32Statistics,  // whether GroupNorm must keep its mean so for 16-bit input
};

// What a caller lends to a call.
class Caller {
 public:
  virtual bool is_set(Flag) { return false; }
  // These two enclose all that may block: allocations and launches.
  virtual void pause() {}
  virtual void resume() {}
  // Takes each new tensor, and gives the one to use, or null as if there were no room.
  virtual Handle vet(Handle allocated) { return allocated; }

  Context context;  // for its kernels and hooks
};

enum class Routing {
  kFastest,  // declines a call that stock runs faster
  kKernels,
  kAskOnly,  // as kFastest, but runs nothing. Meta tensors may stand for those of the current device.
};

struct Outcome {
  enum class Kind { kAccepted, kSlower, kNoRoom, kUnsuited, kUnsupported, kRefused, kBadValue, kFailed };

  Kind kind = Kind::kAccepted;
  const char* route = "";   // or, for the next three kinds, why stock must run
  std::string message;      // for the last four kinds
  double microseconds = 0;  // that an asked call is expected to take on its route, and on stock
  double stock_microseconds = 0;
  int result_count = 0;
  Handle results[kMostResults];  // which the caller then owns; aten's operators leave some null
};

class LibraryCall;

struct Operator {
  const char* name;
  const char* schema;
  std::vector<Kind> kinds;
  void (*describe)(const Value* arguments, LibraryCall& call);
};

FUSEWRIGHT_API const Operator* find(std::string_view name);

FUSEWRIGHT_API Outcome run(const Operator& op, const Value* arguments, Routing routing,
                           Caller& caller) noexcept;

// Those that stand in for aten's, whose names and arguments they have.
FUSEWRIGHT_API std::vector<const Operator*> replacements();

// While it is set, calls of aten's operators go through it in place of `run`, so that Python can watch them.
using Relay = Outcome (*)(const Operator& op, const Value* arguments, Caller& flags) noexcept;
FUSEWRIGHT_API extern std::atomic<Relay> relay;

// Whether it is on a CUDA device, and has a type and a rank that the kernels take.
FUSEWRIGHT_API bool suits_kernels(Handle tensor, bool takes_meta);

FUSEWRIGHT_API bool is_float32(Handle tensor);

// Whether stock is done with `x`, times the matrix `weight` if there is one, before Python could record a
// gradient or cast for autocast. Then the host is the limit, and no kernel can gain.
FUSEWRIGHT_API bool is_brief(Handle x, Handle weight);

FUSEWRIGHT_API void release(Handle tensor);

}  // namespace fusewright::operators
