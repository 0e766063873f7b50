// The list of operators, and the way to them from torch's dispatcher.
#include "torch/registry.h"

#include <cstdio>
#include <list>

namespace fusewright::operators {
namespace {

using torch::stable::detail::StableLibrary;
using torch::stable::detail::to;

std::list<Operator>& all_operators() {
  static std::list<Operator> operators;
  return operators;
}

std::vector<Kind> kinds_in(std::string_view schema) {
  using enum Kind;
  constexpr std::pair<std::string_view, Kind> kKinds[] = {
      {"Tensor", kTensor},      {"Tensor?", kOptionalTensor},
      {"str", kActivation},     {"str?", kOptionalActivation},
      {"SymInt", kInteger},     {"float", kReal},
      {"bool", kFlag},          {"SymInt[]", kPerAxis},
      {"bool[]", kNeeds},       {"SymInt[]?", kUnread},
      {"float?", kOptionalReal}};
  std::vector<Kind> kinds;
  for (std::size_t start = 0; start < schema.find(')'); start = schema.find(',', start)) {
    start = schema.find_first_not_of("(, ", start);
    const std::string_view type = schema.substr(start, schema.find(' ', start) - start);
    kinds.push_back(
        std::ranges::find_if(kKinds, [&](const auto& entry) { return entry.first == type; })->second);
  }
  return kinds;
}

// Before torch 2.14, to<std::string> leaks a copy.
std::string take_string(StringHandle handle) {
  const char* characters = nullptr;
  std::size_t length = 0;
  check(torch_string_c_str(handle, &characters), "reading a string");
  check(torch_string_length(handle, &length), "reading a string");
  std::string text(characters, length);
  check(torch_delete_string(handle), "freeing a string");
  return text;
}

// Takes over all that the stack holds, even if an argument is bad.
struct Unboxed {
  Value values[kMostArguments];
  stock::Arrays tensors;
  std::string fault;

  Value unbox(Kind kind, StableIValue boxed) {
    const auto tensor = [&](const stock::Optional& given) {
      return Value{.tensor = given && given->defined() ? tensors.emplace_back(*given).get() : nullptr};
    };
    const auto activation = [&](std::optional<StringHandle> given) {
      const std::string name = given ? take_string(*given) : "";
      const ActivationFunction found = activation_named(name);
      if (given && found == Activation::kNone) fault = "there is no activation '" + name + "'";
      return Value{.activation = found};
    };
    switch (kind) {
      case Kind::kTensor: return tensor(to<stock::Array>(boxed));
      case Kind::kOptionalTensor: return tensor(to<stock::Optional>(boxed));
      case Kind::kActivation: return activation(to<StringHandle>(boxed));
      case Kind::kOptionalActivation: return activation(to<std::optional<StringHandle>>(boxed));
      case Kind::kInteger: return {.integer = to<int64_t>(boxed)};
      case Kind::kReal: return {.real = to<double>(boxed)};
      case Kind::kOptionalReal: {
        const auto real = to<std::optional<double>>(boxed);
        return {.optional_real = {real.has_value(), real.value_or(0)}};
      }
      case Kind::kFlag: return {.flag = to<bool>(boxed)};
      case Kind::kPerAxis: {
        const auto list = to<stock::Integers>(boxed);
        return {.per_axis = PerAxis::of(list.size(), [&](std::size_t i) { return list[i]; })};
      }
      case Kind::kUnread: return {};
      case Kind::kNeeds: break;
    }
    uint32_t bits = 0, bit = 1;
    for (const bool need : to<std::vector<bool>>(boxed)) bits |= need * bit, bit *= 2;
    return {.needs = {bits}};
  }
};

std::vector<Owned> results_of(const Operator& op, StockBody stock, const Value* arguments) {
  using enum Outcome::Kind;
  Caller caller;
  const Outcome outcome = run(op, arguments, stock ? Routing::kFastest : Routing::kKernels, caller);
  std::vector<Owned> results(outcome.results, outcome.results + outcome.result_count);
  if (outcome.kind == kAccepted) return results;
  if (outcome.kind >= kRefused) throw std::runtime_error(outcome.message);
  if (!stock)
    throw std::runtime_error(std::string(op.name) + ": " + outcome.route + outcome.message +
                             ", and stock's way needs `import fusewright`");
  for (const stock::Array& result : stock(arguments))
    results.emplace_back(to<Handle>(torch::stable::detail::from(result)));
  LibraryCall call(caller, Routing::kFastest);
  op.describe(arguments, call);
  call.lay_out_as_results(results);
  return results;
}

__attribute__((noinline)) bool try_boxed(const Operator& op, StockBody stock, StableIValue* stack,
                                         std::span<char> message) noexcept {
  try {
    Unboxed arguments;
    for (std::size_t i = 0; i < op.kinds.size(); ++i)
      arguments.values[i] = arguments.unbox(op.kinds[i], stack[i]);
    if (!arguments.fault.empty()) throw std::runtime_error(op.name + (": " + arguments.fault));
    for (Owned& result : results_of(op, stock, arguments.values))
      *stack++ = torch::stable::detail::from(result.release());
    return true;
  } catch (const std::exception& error) {
    std::snprintf(message.data(), message.size(), "%s", error.what());
    return false;
  }
}

}  // namespace

const Operator& add(const char* name, const char* schema, void (*describe)(const Value*, LibraryCall&)) {
  return all_operators().emplace_back(Operator{name, schema, kinds_in(schema), describe});
}

const Operator* find(std::string_view name) {
  const auto found = std::ranges::find(all_operators(), name, &Operator::name);
  return found == all_operators().end() ? nullptr : &*found;
}

std::vector<const Operator*> replacements() {
  std::vector<const Operator*> found;
  for (const Operator& op : all_operators()) {
    if (std::string_view(op.name).starts_with("aten::")) found.push_back(&op);
  }
  return found;
}

std::atomic<Relay> relay;

void publish(const Operator& op, void (*boxed)(StableIValue*, uint64_t, uint64_t)) {
  static StableLibrary schemas(StableLibrary::Kind::DEF, "fusewright", nullptr, __FILE__, __LINE__),
      kernels(StableLibrary::Kind::IMPL, "fusewright", "CompositeExplicitAutograd", __FILE__, __LINE__);
  schemas.def((std::string(op.name) + op.schema).c_str());
  kernels.impl(op.name, boxed);
}

// torch throws its own error, through frames that have nothing to clean up: a wheel has another C++ runtime.
void run_boxed(const Operator& op, StockBody stock, StableIValue* stack) {
  char message[512];
  if (!try_boxed(op, stock, stack, message)) aoti_torch_check(false, op.name, __FILE__, __LINE__, message);
}

}  // namespace fusewright::operators
