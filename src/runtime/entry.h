// The boundary of the library: struct sizes, the plan's lookup, the workspace check, and exceptions turned
// into a Status.
#pragma once

#include <cstdio>
#include <exception>

#include "runtime/execution.h"
#include "runtime/signature.h"
#include "runtime/tensor.h"

namespace fusewright {

template <class Body>
Status to_status(const char* operation, Body body) noexcept {
  Status status;
  const auto report = [&](StatusCode code, const char* message) {
    status.code = code;
    std::snprintf(status.message, sizeof(status.message), "%s: %s", operation, message);
  };
  try {
    body();
  } catch (const Error& error) {
    report(error.code, error.what());
  } catch (const std::exception& error) {
    report(StatusCode::kInternalError, error.what());
  }
  return status;
}

template <class... Structs>
void require_own_layout(const Structs&... given) {
  (require(given.struct_size == sizeof(Structs), "struct_size is ", given.struct_size,
           ", but this library's is ", sizeof(Structs), ": recompile against this library's headers"),
   ...);
}

// The card that a call is planned for.
inline Device device_of(const Context& context) {
  const Device* card = hooks_of(context).card;
  Device device = card ? *card : current_device();
  if (context.kernels == KernelSet::kPortable) device.dependent_launch = device.hopper = false;
  return device;
}

// The two public functions of an operation. `describe` validates the arguments and states the problem. The
// problem's `enqueue` overload plans and launches it, and its `stock_of` overload estimates PyTorch's way.
template <class Args, class Problem>
struct Entry {
  const char* name;
  Problem (*describe)(const Args&);
  std::size_t tensors_offset;  // a struct has its options, its tensors, and slopes, which no plan depends on

  Status query(const Args& args, const Context& context, Plan& plan) const noexcept {
    return to_status(name, [&] {
      require_own_layout(args, context, plan);
      const auto& prepared = look_up(args, context, checked_device(args, context));
      plan = {sizeof(Plan), prepared->workspace_bytes, prepared->route, prepared->stock_advantage, prepared};
      if (hooks_of(context).list) list(describe(args), context, *prepared);
    });
  }

  Status run(const Args& args, const Context& context) const noexcept {
    return to_status(name, [&] {
      require_own_layout(args, context);
      const Problem problem = describe(args);
      const Device device = device_of(context);
      if (context.plan) require_own_layout(*context.plan);
      const Prepared* prepared =
          context.plan ? context.plan->prepared.get() : look_up(args, context, device).get();
      require(!context.plan || (prepared && prepared->signature == signature(args, context, device)),
              "the plan was made for other shapes, strides, alignments or options, or for another device");
      const std::size_t needed = prepared->workspace_bytes,
                        given = context.workspace ? context.workspace_bytes : 0;
      if (given < needed)
        fail(StatusCode::kWorkspaceTooSmall, "the workspace has ", given, " bytes, but ", needed,
             " are needed");
      require(needed == 0 || is_aligned(context.workspace, kWorkspaceAlignment),
              "the workspace must be aligned to ", kWorkspaceAlignment, " bytes");
      if (hooks_of(context).card) return;
      Execution execution = Execution::live(device, context, *prepared);
      enqueue(problem, execution);
    });
  }

 private:
  // Bad arguments are named even where there is no GPU.
  Device checked_device(const Args& args, const Context& context) const {
    try {
      return device_of(context);
    } catch (const Error&) {
      describe(args);
      throw;
    }
  }

  const std::string& signature(const Args& args, const Context& context, const Device& device) const {
    return signature_of(name, args, tensors_offset, device, hooks_of(context).candidate);
  }

  const std::shared_ptr<const Prepared>& look_up(const Args& args, const Context& context,
                                                 const Device& device) const {
    const std::string& key = signature(args, context, device);
    auto& entry = cached(key);
    if (entry) return entry;
    const Problem problem = describe(args);
    Prepared prepared = prepare([&](Execution& rehearsal) { enqueue(problem, rehearsal); },
                                stock_of(problem, device), device, hooks_of(context).candidate);
    prepared.signature = key;
    return entry = std::make_shared<const Prepared>(std::move(prepared));
  }

  static void list(const Problem& problem, const Context& context, const Prepared& chosen) {
    const auto tell = hooks_of(context).list;
    if (chosen.stock) tell(0, "stock", chosen.stock->estimate, name_of);
    for (const auto& [number, prepared] :
         prepare_all([&](Execution& rehearsal) { enqueue(problem, rehearsal); }, device_of(context)))
      tell(number, prepared.route, prepared.estimate, name_of);
  }
};

template <class Args, class Problem>
Entry(const char*, Problem (*)(const Args&), std::size_t) -> Entry<Args, Problem>;

}  // namespace fusewright
