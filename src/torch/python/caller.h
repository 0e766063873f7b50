// What Python lends to a call: torch's flags, the interpreter's lock, and the switches of tests.
#pragma once

#include <pybind11/stl.h>

#include <optional>

#include "runtime/test_hooks.h"
#include "torch/python/screen.h"

namespace fusewright::python {

// Guarded by the interpreter's lock.
struct State {
  static State& get() {
    static State& state = *new State;  // which outlives the interpreter
    return state;
  }

  std::optional<Screen> screen;
  std::vector<py::object> flag_readers;  // in the order of Flag

  py::object noter;  // of the calls that `relay` passes

  KernelSet kernels = KernelSet::kFastest;
  RedoCounters* counters = nullptr;
  uint32_t candidate = 0;
  std::optional<Device> card;
  bool is_simulated = false;
  py::object listener = py::none();
  py::object vetter = py::none();
  bool weighs_host_time = true;
};

inline thread_local const char* last_route = "";

// Keeps an exception that Python raises meanwhile, since none may pass through the operators' library.
class PythonCaller final : public operators::Caller {
 public:
  // `flags` takes the place of Python's readers.
  explicit PythonCaller(Caller* flags = nullptr)
      : flags_(flags), card_(state_.card), vets_(!state_.vetter.is_none()) {
    hooks_ = {state_.counters, state_.candidate, card_ ? &*card_ : nullptr, state_.is_simulated,
              state_.listener.is_none() ? nullptr : tell};
    context.kernels = state_.kernels, context.reserved = &hooks_;
  }

  bool is_set(operators::Flag flag) override {
    if (flags_) return flags_->is_set(flag);
    return guarded(
        [&] { return is_true(PyObject_CallNoArgs(state_.flag_readers[static_cast<int>(flag)].ptr())); });
  }

  void pause() override { thread_ = PyEval_SaveThread(); }
  void resume() override { PyEval_RestoreThread(thread_); }

  Handle vet(Handle allocated) override {
    if (!vets_) return allocated;
    const Shared own(allocated);
    resume();
    const Handle chosen = guarded([&]() -> Handle {
      const py::object tensor = state_.vetter(Tensors::get().wrap(allocated));
      return tensor.is_none() ? nullptr : Tensors::get().share(tensor).release();
    });
    pause();
    return chosen;
  }

 private:
  template <class Body>
  static std::invoke_result_t<Body> guarded(Body body) noexcept {
    try {
      if (!PyErr_Occurred()) return body();
    } catch (py::error_already_set& error) {
      error.restore();
    }
    return {};
  }

  static void tell(uint32_t number, const char* route, const Estimate& estimate,
                   const char* (*name_of)(CostClass)) {
    guarded([&] {
      py::list terms;
      for (const Term& term : estimate.terms)
        terms.append(py::make_tuple(name_of(term.kernel), term.count, term.amounts));
      return State::get().listener(number, route, estimate.microseconds, terms);
    });
  }

  const State& state_ = State::get();
  Caller* flags_;
  std::optional<Device> card_;
  bool vets_;
  TestHooks hooks_;
  PyThreadState* thread_ = nullptr;
};

}  // namespace fusewright::python
