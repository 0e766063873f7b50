// Tells whether modules are still as they were when `swap` decided how to run them. It holds none of them, so
// one decision serves all layers of a kind.
#pragma once

#include "torch/python/host_bound.h"

namespace fusewright::python {

class Guard {
 public:
  struct Step {
    py::object identity;                                   // a module's class, or a function
    std::vector<std::pair<py::str, py::object>> settings;  // None stands for a missing one
    py::object stock_class;                                // None unless the module will go uncalled
    bool has_weight;
  };

  // All of `global_hooks` must stay empty, and `are_saves_hooked` false.
  Guard(std::vector<Step> steps, std::vector<py::dict> global_hooks, py::object are_saves_hooked)
      : steps_(std::move(steps)),
        global_hooks_(std::move(global_hooks)),
        are_saves_hooked_(std::move(are_saves_hooked)) {
    for (const Step& step : steps_) {
      const py::object forward = py::getattr(step.stock_class, forward_, py::none());
      forwards_.emplace_back(forward, py::getattr(forward, code_, py::none()));
      fuses_ |= !step.stock_class.is_none();
    }
  }

  bool holds_for(const py::tuple& given) const {
    if (given.size() != steps_.size()) return false;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      const py::handle object = PyTuple_GET_ITEM(given.ptr(), i);
      if (!is_alike(steps_[i], object) || (!steps_[i].stock_class.is_none() && !may_go_uncalled(i, object)))
        return false;
    }
    return !fuses_ ||
           (std::ranges::all_of(global_hooks_, &py::dict::empty) && State::get().screen->is_unobserved() &&
            !is_true(PyObject_CallNoArgs(are_saves_hooked_.ptr())));
  }

 private:
  static bool is_alike(const Step& step, py::handle object) {
    if (!step.identity.is(py::type::handle_of(object))) return step.identity.is(object);
    return std::ranges::all_of(step.settings, [&](const auto& setting) {
      const py::object now = py::getattr(object, setting.first, py::none());
      return now.is(setting.second) ||
             (py::type::handle_of(now).is(py::type::handle_of(setting.second)) && now.equal(setting.second));
    });
  }

  bool may_go_uncalled(std::size_t i, py::handle module) const {
    const auto& [forward, code] = forwards_[i];
    if (!py::getattr(steps_[i].stock_class, forward_).is(forward) ||
        !py::getattr(forward, code_, py::none()).is(code))
      return false;
    const py::object attributes = checked(PyObject_GenericGetDict(module.ptr(), nullptr));
    const auto find = [&](const py::object& name) {
      return PyDict_GetItemWithError(attributes.ptr(), name.ptr());
    };
    if (find(forward_) || std::ranges::any_of(hooks_, [&](const py::object& name) {
          return !find(name) || PyObject_Size(find(name)) != 0;
        }))
      return false;
    if (!steps_[i].has_weight) return true;
    const py::object weight = parameter(attributes, Parameter::kWeight);
    const Tensors& tensors = Tensors::get();
    return weight && (weight.is_none() ||
                      (tensors.has_plain_type(weight) &&
                       operators::suits_kernels(tensors.share(weight).get(), State::get().card.has_value())));
  }

  std::vector<Step> steps_;
  std::vector<std::pair<py::object, py::object>> forwards_;  // of each stock class, with its code
  std::vector<py::dict> global_hooks_;
  py::object are_saves_hooked_;
  bool fuses_ = false;
  py::object forward_ = interned("forward"), code_ = interned("__code__");
  py::object hooks_[4] = {interned("_forward_hooks"), interned("_forward_pre_hooks"),
                          interned("_backward_hooks"), interned("_backward_pre_hooks")};
};

}  // namespace fusewright::python
