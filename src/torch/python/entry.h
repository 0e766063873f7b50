// Enters an operator's body from Python without the dispatcher, which takes as long as a launch.
#pragma once

#include "torch/python/caller.h"

namespace fusewright::python {

// Each call gives a tuple of the results, or a string that says why stock must take it.
class EagerEntry {
 public:
  explicit EagerEntry(const std::string& name) : op_(operators::find(name)) {
    if (!op_) throw py::key_error(name);
  }

  const char* schema() const { return op_->schema; }

  // For any arguments. None unless they are plain and need no gradient, and nothing watches or is amiss.
  // If it `asks`, a call that needs a gradient may still be declined.
  py::object at_once(const py::args& given, bool asks = false) const;

  // The same for a kernel in torch's dispatcher, which autograd and all observers have passed.
  py::object below_autograd(const py::args& given) const;

  // These take what _routing.py has inspected.
  py::object run(const py::args& given, operators::Routing routing) const;

  // The microseconds that a call on meta tensors would take: on its route, and on stock.
  std::pair<double, double> estimate(const py::args& given) const;

 private:
  const operators::Operator* op_;
};

// An operators::Relay that follows `strict` and the switches of tests, and tells `record`.
operators::Outcome relay(const operators::Operator& op, const operators::Value* arguments,
                         operators::Caller& flags) noexcept;

}  // namespace fusewright::python
