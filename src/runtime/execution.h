// One call on its way to the GPU.
//
// An operation's `enqueue` first runs as a rehearsal, which launches nothing, but makes its choices and adds
// up its workspace. Each live run then follows those choices. One routine thus both sizes and carves the
// workspace, and every refusal comes before the first launch.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "math/integer.h"
#include "planner/prepared.h"
#include "runtime/device.h"
#include "runtime/test_hooks.h"

namespace fusewright {

inline constexpr int kWorkspaceAlignment = 256;

class Execution {
 public:
  static Execution rehearsal(const Device& device, Prepared& notes) {
    Execution execution(device, nullptr, kWorkspaceAlignment, notes);
    execution.notes_ = &notes;
    return execution;
  }
  static Execution live(Device device, const Context& context, const Prepared& prepared) {
    if (prepared.forced) device.steering.forced = &*prepared.forced;
    Execution execution(device, context.stream, reinterpret_cast<std::uintptr_t>(context.workspace),
                        prepared);
    execution.counters_ = hooks_of(context).counters;
    return execution;
  }

  const Device& device() const { return device_; }
  CUstream_st* stream() const { return stream_; }
  RedoCounters* counters() const { return counters_; }  // in device memory; null except in tests
  bool is_live() const { return !notes_; }
  std::size_t workspace_bytes() const { return peak_; }
  const char* route() const { return route_ ? route_ : "empty"; }

  // For a call whose live runs may enqueue other things than its rehearsal.
  void choose_on_each_run() {
    if (notes_) notes_->is_abridged = true;
  }

  // Where work that is too large is cut in two. The first part is a power of two, so that its own parts are
  // equal. If they are also aligned alike, a rehearsal needs only one, and stays quick at any size.
  static int64_t first_part(int64_t count) {
    return static_cast<int64_t>(std::bit_floor<uint64_t>(count - 1));
  }
  bool needs_second_part(int64_t count) {
    choose_on_each_run();
    return is_live() || count != 2 * first_part(count) || count < 16;
  }

  // Calls `carry_out` with the plan of the Choice that `choose` returns, or returned in the rehearsal. Its
  // estimate covers all that is enqueued meanwhile.
  template <class Choose, class CarryOut>
  void follow(Choose choose, CarryOut carry_out) {
    const auto plan = recall([&] {
      auto choice = choose();
      expect([&] { return choice.value().estimate; });
      return choice.value().plan;
    });
    ++depth_;
    carry_out(plan);
    --depth_;
  }

  // What `make` returns, or returned in the rehearsal.
  template <class Make>
  std::invoke_result_t<Make> recall(Make make) {
    using Result = std::invoke_result_t<Make>;
    if (notes_) return std::any_cast<Result>(notes_->plans.emplace_back(make()));
    return prepared_->is_abridged ? make() : std::any_cast<Result>(prepared_->plans.at(next_plan_++));
  }

  // Adds what `estimate` returns, for work that offers no choice.
  template <class MakeEstimate>
  void expect(MakeEstimate estimate) {
    if (notes_ && depth_ == 0) notes_->estimate += estimate();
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
  Execution(const Device& device, CUstream_st* stream, std::uintptr_t base, const Prepared& prepared)
      : device_(device), stream_(stream), base_(base), prepared_(&prepared) {}

  Device device_;
  CUstream_st* stream_;
  std::uintptr_t base_;  // in a rehearsal, an aligned address that is never read
  const Prepared* prepared_;
  Prepared* notes_ = nullptr;  // the same, in a rehearsal
  std::size_t next_plan_ = 0;
  int depth_ = 0;
  std::size_t used_ = 0;
  std::size_t peak_ = 0;
  const char* route_ = nullptr;
  RedoCounters* counters_ = nullptr;
};

}  // namespace fusewright
