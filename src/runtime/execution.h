// One call on its way to the GPU.
//
// An operation's `enqueue` runs twice: first as a rehearsal, which launches nothing and only adds up the
// workspace, then for real. One routine thus both sizes and carves the workspace, and every refusal comes
// before the first launch.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "math/integer.h"
#include "runtime/device.h"
#include "runtime/test_hooks.h"

namespace fusewright {

inline constexpr int kWorkspaceAlignment = 256;

class Execution {
 public:
  static Execution rehearsal(const Device& device) { return {device, nullptr, kWorkspaceAlignment, false}; }
  static Execution live(const Device& device, const Context& context) {
    Execution execution(device, context.stream, reinterpret_cast<std::uintptr_t>(context.workspace), true);
    execution.counters_ = hooks_of(context).counters;
    return execution;
  }

  const Device& device() const { return device_; }
  CUstream_st* stream() const { return stream_; }
  RedoCounters* counters() const { return counters_; }  // in device memory; null except in tests
  bool is_live() const { return live_; }
  std::size_t workspace_bytes() const { return peak_; }
  const char* route() const { return route_ ? route_ : "empty"; }

  // Where work that is too large is cut in two. The first part is a power of two, so that its own parts are
  // equal. If they are also aligned alike, a rehearsal needs only one, and stays quick at any size.
  static int64_t first_part(int64_t count) {
    return static_cast<int64_t>(std::bit_floor<uint64_t>(count - 1));
  }
  bool needs_second_part(int64_t count) const {
    return live_ || count != 2 * first_part(count) || count < 16;
  }

  // The first name given stands for the whole call.
  void name_route(const char* route) {
    if (!route_) route_ = route;
  }

  // For a main kernel that comes after others.
  void rename_route(const char* route) { route_ = route; }

  // Workspace that is given back when the Scratch goes out of scope. Later kernels of the call may then
  // reuse it, because each waits for the one before.
  class Scratch {
   public:
    explicit Scratch(Execution& execution) : execution_(execution), mark_(execution.used_) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { execution_.used_ = mark_; }

    void* take_bytes(int64_t bytes) {
      const std::uintptr_t address = execution_.base_ + execution_.used_;
      execution_.used_ += round_up(bytes, kWorkspaceAlignment);
      execution_.peak_ = std::max(execution_.peak_, execution_.used_);
      return reinterpret_cast<void*>(address);
    }

    template <class T>
    T* take(int64_t count) {
      return static_cast<T*>(take_bytes(count * sizeof(T)));
    }

   private:
    Execution& execution_;
    std::size_t mark_;
  };

 private:
  Execution(const Device& device, CUstream_st* stream, std::uintptr_t base, bool live)
      : device_(device), stream_(stream), base_(base), live_(live) {}

  Device device_;
  CUstream_st* stream_;
  std::uintptr_t base_;  // in a rehearsal, an aligned address that is never read
  bool live_;
  std::size_t used_ = 0;
  std::size_t peak_ = 0;
  const char* route_ = nullptr;
  RedoCounters* counters_ = nullptr;
};

}  // namespace fusewright
