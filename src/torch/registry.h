// Makes an operator of a struct. Its fields are the arguments of its `kSchema`, and it has
//
//   describe(call)   to fill in the library's arguments and name the results;
//   stock()          optionally, the same in torch's own operators.
//
// A schema is public, since exported programs store it. New arguments go last, with defaults.
#pragma once

#include <algorithm>

#include "torch/stock.h"

namespace fusewright::operators {

using StockBody = stock::Arrays (*)(const Value* arguments);

const Operator& add(const char* name, const char* schema, void (*describe)(const Value*, LibraryCall&));

// Also as `torch.ops.fusewright.<name>`.
void publish(const Operator& op, void (*boxed)(StableIValue*, uint64_t, uint64_t));

void run_boxed(const Operator& op, StockBody stock, StableIValue* stack);

template <class Body>
Body body_of(const Value* arguments) {
  constexpr std::string_view kSchema = Body::kSchema;
  constexpr std::size_t kCount = std::ranges::count(kSchema.substr(0, kSchema.find(')')), ',') + 1;
  static_assert(kCount <= kMostArguments);
  return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return Body{arguments[kIndex]...};
  }(std::make_index_sequence<kCount>());
}

// For eager calls alone. Traces see stock operations in its place, which a compiler can fuse.
template <class Body>
const Operator& define_private(const char* name) {
  return add(name, Body::kSchema,
             [](const Value* arguments, LibraryCall& call) { body_of<Body>(arguments).describe(call); });
}

template <class Body>
const Operator& define(const char* name) {
  static const Operator& op = define_private<Body>(name);
  publish(op, [](StableIValue* stack, uint64_t, uint64_t) {
    StockBody stock = nullptr;
    if constexpr (requires { &Body::stock; })
      stock = [](const Value* arguments) { return body_of<Body>(arguments).stock(); };
    run_boxed(op, stock, stack);
  });
  return op;
}

}  // namespace fusewright::operators
