// The boundary of the library: struct sizes, the workspace check, and exceptions turned into a Status.
#pragma once

#include <cstdio>
#include <exception>

#include "runtime/execution.h"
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

// The two public functions of an operation. `describe` validates the arguments and states the problem;
// the problem's `enqueue` overload plans and launches it.
template <class Args, class Problem>
struct Entry {
  const char* name;
  Problem (*describe)(const Args&);

  Status query(const Args& args, const Context& context, Plan& plan) const noexcept {
    return to_status(name, [&] {
      require_own_layout(args, context, plan);
      const Execution rehearsal = rehearse(describe(args), context);
      plan.workspace_bytes = rehearsal.workspace_bytes();
      plan.route = rehearsal.route();
    });
  }

  Status run(const Args& args, const Context& context) const noexcept {
    std::size_t needed = 0, given = 0;
    Status status = to_status(name, [&] {
      require_own_layout(args, context);
      const Problem problem = describe(args);
      const Execution rehearsal = rehearse(problem, context);
      needed = rehearsal.workspace_bytes(), given = context.workspace ? context.workspace_bytes : 0;
      if (given < needed) return;
      require(needed == 0 || is_aligned(context.workspace, kWorkspaceAlignment),
              "the workspace must be aligned to ", kWorkspaceAlignment, " bytes");
      Execution execution = Execution::live(rehearsal.device(), context);
      enqueue(problem, execution);
    });
    if (given < needed) {  // without an exception, so that a caller can afford to try with no workspace first
      status.code = StatusCode::kWorkspaceTooSmall;
      std::snprintf(status.message, sizeof(status.message),
                    "%s: the workspace has %zu bytes, but %zu are needed", name, given, needed);
    }
    return status;
  }

 private:
  static Execution rehearse(const Problem& problem, const Context& context) {
    Device device = current_device(context.kernels);
    device.shuffle = hooks_of(context).shuffle;
    Execution rehearsal = Execution::rehearsal(device);
    enqueue(problem, rehearsal);
    return rehearsal;
  }
};

template <class Args, class Problem>
Entry(const char*, Problem (*)(const Args&)) -> Entry<Args, Problem>;

}  // namespace fusewright
