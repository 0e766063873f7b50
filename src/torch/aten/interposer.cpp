// Puts our operators in the place of aten's kernels, and hands on what they decline.
//
// The stable ABI passes no Scalar, and a detour through Python would slow every call that we decline. So this
// one file uses ordinary ATen, and is compiled for each release of torch that a build is given.
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cmath>
#include <cstdlib>
#include <list>
#include <mutex>

#include "torch/operator.h"

namespace fusewright::operators {
namespace {

// As _precision.py, but torch's own code can also forbid TF32 for one thread.
class AtenCaller final : public Caller {
 public:
  bool is_set(Flag flag) override {
    const at::Context& flags = at::globalContext();
    const auto allows_tf32 = [&](at::Float32Op family) {
      static const char* const kOverride = std::getenv("NVIDIA_TF32_OVERRIDE");
      static const bool kIsBanned = kOverride && std::string_view(kOverride) == "0";
      return !kIsBanned && !at::NoTF32Guard::should_disable_tf32() &&
             flags.float32Precision(at::Float32Backend::CUDA, family) == at::Float32Precision::TF32;
    };
    switch (flag) {
      case Flag::kMatmulTf32: return allows_tf32(at::Float32Op::MATMUL);
      case Flag::kConvolutionTf32: return allows_tf32(at::Float32Op::CONV);
      case Flag::kCudnnDisabled: return !flags.userEnabledCuDNN();
      case Flag::kDeterministic: return flags.deterministicAlgorithms() || flags.deterministicCuDNN();
      default: return false;
    }
  }
};

bool is_plain(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) {
    if (tensor.has_names()) return false;
  }
  return tensor.has_storage() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         !tensor.unsafeGetTensorImpl()->is_python_dispatch();
}

// A Scalar that we cannot take becomes a value that the operator will refuse.
bool read(Kind kind, c10::IValue& given, Value& value) {
  switch (kind) {
    case Kind::kTensor:
    case Kind::kOptionalTensor:
      if (given.isNone() || !given.toTensor().defined()) return value.tensor = nullptr, kind != Kind::kTensor;
      return value.tensor = reinterpret_cast<Handle>(&given.toTensor()), is_plain(given.toTensor());
    case Kind::kInteger: return value.integer = given.toInt(), true;
    case Kind::kReal:
      return value.real = given.isDouble() ? given.toDouble() : given.isInt() ? given.toInt() : NAN, true;
    case Kind::kOptionalReal:
      return value.optional_real = {!given.isNone(), given.isNone() ? 0 : given.toDouble()}, true;
    case Kind::kFlag: return value.flag = given.toBool(), true;
    case Kind::kPerAxis: {
      const auto list = given.toListRef();
      return value.per_axis = PerAxis::of(list.size(), [&](std::size_t i) { return list[i].toInt(); }), true;
    }
    case Kind::kNeeds:
      value.needs = {};
      for (std::size_t i = 0; i < given.toListRef().size(); ++i)
        value.needs.bits |= given.toListRef()[i].toBool() << i;
      return true;
    default: return true;
  }
}

std::atomic<bool> is_enabled;
std::atomic<uint64_t> unsupported_devices;  // the library says so slowly, by an exception

// Whether it has put the results in the arguments' place.
bool run_ours(const Operator& op, c10::Stack& stack) {
  // torch.jit.trace records not `convolution`, but the call that stock's kernel makes.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) return false;
  const auto given = stack.end() - op.kinds.size();
  Value arguments[kMostArguments];
  for (std::size_t i = 0; i < op.kinds.size(); ++i) {
    if (!read(op.kinds[i], given[i], arguments[i])) return false;
  }
  const uint64_t device = uint64_t{1} << (given->toTensor().get_device() & 63);
  if (unsupported_devices & device) return false;

  AtenCaller caller;
  const Relay through = relay;
  const Outcome outcome =
      through ? through(op, arguments, caller) : run(op, arguments, Routing::kFastest, caller);
  TORCH_CHECK(outcome.kind != Outcome::Kind::kFailed, "fusewright: ", outcome.message);
  if (outcome.kind == Outcome::Kind::kUnsupported) unsupported_devices |= device;
  if (outcome.kind != Outcome::Kind::kAccepted) return false;

  stack.erase(given, stack.end());
  for (const Handle result : std::span(outcome.results, outcome.result_count)) {
    stack.emplace_back(result ? std::move(*reinterpret_cast<at::Tensor*>(result)) : at::Tensor());
    if (result) release(result);
  }
  return true;
}

void replacement(const c10::OperatorHandle& target, c10::DispatchKeySet keys, c10::Stack* stack);

// Our place among the kernels of one operator. Other libraries may have theirs beneath and above it.
class Seat {
 public:
  Seat(const Operator& op, c10::OperatorHandle target, c10::DispatchKey key)
      : op(op), target(target), key_(key) {}

  void take() {
    const std::lock_guard lock(mutex_);
    if (!registration_) sit_on_top();
  }

  // A library above may hand calls on to us, so beneath one we stay.
  void leave() {
    const std::lock_guard lock(mutex_);
    if (target.getComputedKernelForDispatchKey(key_).debug() == own_name_) registration_.reset();
  }

  void hand_on(c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto kernel = (std::lock_guard(mutex_), beneath_);
    try {
      return kernel->callBoxed(target, keys, stack);
    } catch (const c10::Error& error) {
      if (!error.msg().ends_with("has been invalidated " + kernel->debug())) throw;
    }
    // The library beneath has gone, and torch shows only the topmost kernel.
    if (const std::lock_guard lock(mutex_); beneath_ == kernel) registration_.reset(), sit_on_top();
    hand_on(keys, stack);
  }

  const Operator& op;
  const c10::OperatorHandle target;

 private:
  // The kernel has no state, so a thread that reads the dispatcher's table meanwhile can use any mixture of
  // its fields and stock's.
  void sit_on_top() {
    struct : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } silence;
    const c10::WarningUtils::WarningHandlerGuard of_overriding(&silence);
    beneath_ = std::make_shared<c10::SafeKernelFunction>(target.getComputedKernelForDispatchKey(key_));
    registration_.emplace(c10::Dispatcher::singleton().registerImpl(
        target.operator_name(), key_, c10::KernelFunction::makeFromBoxedFunction<replacement>(), std::nullopt,
        nullptr, "registered by fusewright.enable()"));
    own_name_ = target.getComputedKernelForDispatchKey(key_).debug();
  }

  c10::DispatchKey key_;
  std::mutex mutex_;
  std::shared_ptr<c10::SafeKernelFunction> beneath_;
  std::optional<c10::RegistrationHandleRAII> registration_;
  std::string own_name_;
};

// They are all made before the first is taken, and outlive every thread.
std::list<Seat>& seats = *new std::list<Seat>;

void replacement(const c10::OperatorHandle& target, c10::DispatchKeySet keys, c10::Stack* stack) {
  Seat& seat = *std::ranges::find(seats, target, &Seat::target);
  if (!is_enabled || !run_ours(seat.op, *stack)) seat.hand_on(keys, stack);
}

}  // namespace

// The first call decides the dispatch key. Calls must not overlap.
extern "C" FUSEWRIGHT_API void fusewright_interpose(const char* key, bool enables) {
  if (seats.empty()) {
    for (const Operator* op : replacements()) {
      const std::string name = op->name;
      const std::size_t dot = std::min(name.find('.'), name.size());
      const std::string overload = name.substr(std::min(dot + 1, name.size()));
      const auto target =
          c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(), overload.c_str());
      // A torch without CUDA lacks some kernels, and a private operator's arguments may change.
      if (target.hasComputedKernelForDispatchKey(c10::parseDispatchKey(key)) &&
          target.schema().arguments().size() == op->kinds.size())
        seats.emplace_back(*op, target, c10::parseDispatchKey(key));
    }
  }
  is_enabled = enables;
  for (Seat& seat : seats) enables ? seat.take() : seat.leave();
}

}  // namespace fusewright::operators
