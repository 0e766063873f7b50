#include "torch/python/entry.h"

namespace fusewright::python {
namespace {

using operators::Kind;
using operators::Outcome;
using operators::Routing;
using operators::Value;

bool read_integer(py::handle given, int64_t& value) {
  value = PyLong_AsLongLong(given.ptr());
  return value != -1 || !PyErr_Occurred();
}

// A call's arguments. `admit(tensor)` gives the tensor to use for one, or a null object.
class Arguments {
 public:
  template <class Admit>
  bool read(const operators::Operator& op, const py::args& given, Admit admit) {
    if (given.size() != op.kinds.size()) return false;
    for (std::size_t i = 0; i < op.kinds.size(); ++i) {
      const py::handle argument = PyTuple_GET_ITEM(given.ptr(), i);
      const Kind kind = op.kinds[i];
      if (kind == Kind::kOptionalTensor && argument.is_none()) {
        values_[i].tensor = nullptr;
      } else if (kind == Kind::kTensor || kind == Kind::kOptionalTensor) {
        const py::object tensor = admit(argument);
        if (!tensor) return false;
        tensors_[i] = Tensors::get().share(tensor), values_[i].tensor = tensors_[i].get();
      } else if (!read_option(kind, argument, values_[i])) {
        return false;
      }
    }
    return true;
  }

  const Value* values() const { return values_; }

 private:
  static bool read_option(Kind kind, py::handle given, Value& value) {
    PyObject* object = given.ptr();
    const bool is_list = PyList_Check(object) || PyTuple_Check(object);
    switch (kind) {
      case Kind::kOptionalActivation:
        if (given.is_none()) return value.activation = Activation::kNone, true;
        [[fallthrough]];
      case Kind::kActivation: {
        const char* name = PyUnicode_AsUTF8(object);
        return name && (value.activation = operators::activation_named(name)) != Activation::kNone;
      }
      case Kind::kInteger: return read_integer(given, value.integer);
      case Kind::kReal: return (value.real = PyFloat_AsDouble(object)) != -1 || !PyErr_Occurred();
      case Kind::kOptionalReal:
        value.optional_real = {!given.is_none(), given.is_none() ? 0 : PyFloat_AsDouble(object)};
        return !PyErr_Occurred();
      case Kind::kFlag: return value.flag = object == Py_True, PyBool_Check(object);
      case Kind::kPerAxis:
        if (!is_list) return false;
        value.per_axis = operators::PerAxis::of(PySequence_Fast_GET_SIZE(object), [&](std::size_t i) {
          return PyErr_Occurred() ? 0 : PyLong_AsLongLong(PySequence_Fast_GET_ITEM(object, i));
        });
        return !PyErr_Occurred();
      case Kind::kUnread: return true;
      default:
        if (!is_list || py::len(given) > operators::kMostResults) return false;
        value.needs = {};
        for (std::size_t i = 0; i < py::len(given); ++i)
          value.needs.bits |= (PySequence_Fast_GET_ITEM(object, i) == Py_True) << i;
        return true;
    }
  }

  Value values_[operators::kMostArguments];
  Shared tensors_[operators::kMostArguments];
};

// A call that is amiss gives None, until Python has had its look.
py::object call(const operators::Operator& op, const Arguments& arguments, Routing routing,
                bool is_inspected) {
  using enum Outcome::Kind;
  PythonCaller caller;
  const Outcome outcome = operators::run(op, arguments.values(), routing, caller);
  Shared tensors[operators::kMostResults];
  for (int i = 0; i < outcome.result_count; ++i) tensors[i].reset(outcome.results[i]);
  if (PyErr_Occurred()) throw py::error_already_set();

  if (outcome.kind == kAccepted) {
    last_route = outcome.route;
    py::tuple results(outcome.result_count);
    for (int i = 0; i < outcome.result_count; ++i)
      PyTuple_SET_ITEM(results.ptr(), i,
                       (tensors[i] ? Tensors::get().wrap(tensors[i].get()) : py::none()).release().ptr());
    return results;
  }
  if (outcome.kind == kNoRoom && State::get().screen->is_strict()) {
    py::set_error(py::module_::import("torch").attr("OutOfMemoryError"),
                  (op.name + std::string(": ") + outcome.route).c_str());
    throw py::error_already_set();
  }
  if (outcome.kind == kSlower || outcome.kind == kNoRoom) return py::str(outcome.route);
  if (!is_inspected && outcome.kind != kFailed) return py::none();
  if (outcome.kind == kUnsuited) return py::str(outcome.route);
  if (outcome.kind == kBadValue) throw py::value_error(outcome.message);
  throw std::runtime_error(outcome.message);
}

Routing default_routing() { return State::get().screen->is_strict() ? Routing::kKernels : Routing::kFastest; }

// Null for a tensor that needs a closer look.
py::object if_plain(py::handle tensor) {
  const Tensors& tensors = Tensors::get();
  const bool passes =
      tensors.has_plain_type(tensor) && tensors.has_strided_memory(tensor) && !tensors.is_lazy(tensor);
  return passes ? py::reinterpret_borrow<py::object>(tensor) : py::object();
}

}  // namespace

Outcome relay(const operators::Operator& op, const Value* arguments, operators::Caller& flags) noexcept {
  const py::gil_scoped_acquire lock;
  PythonCaller caller(&flags);
  const Outcome outcome = operators::run(op, arguments, default_routing(), caller);
  const bool is_ours = outcome.kind == Outcome::Kind::kAccepted;
  PyObject* noted =
      PyErr_Occurred()
          ? nullptr
          : PyObject_CallFunction(State::get().noter.ptr(), "sss", op.name, is_ours ? outcome.route : "stock",
                                  is_ours ? "" : (outcome.route + outcome.message).c_str());
  if (noted) {
    Py_DECREF(noted);
  } else if (PyErr_ExceptionMatches(PyExc_KeyboardInterrupt)) {
    PyErr_Clear(), PyErr_SetInterrupt();  // for the program's next line
  } else {
    PyErr_WriteUnraisable(State::get().noter.ptr());
  }
  return outcome;
}

py::object EagerEntry::at_once(const py::args& given, bool asks) const {
  const Screen& screen = *State::get().screen;
  if (!screen.is_quiet()) return py::none();
  const Tensors& tensors = Tensors::get();
  const bool is_grad_enabled = tensors.is_grad_enabled();
  bool trains = false;
  Arguments arguments;
  const bool is_plain = arguments.read(*op_, given, [&](py::handle tensor) {
    trains |= is_grad_enabled && tensors.has_plain_type(tensor) && tensors.requires_grad(tensor);
    return trains && (!asks || screen.is_strict()) ? py::object() : if_plain(tensor);
  });
  if (is_plain) {
    const py::object outcome = call(*op_, arguments, trains ? Routing::kAskOnly : default_routing(), false);
    return !trains || py::isinstance<py::str>(outcome) ? outcome : py::none();
  }
  PyErr_Clear();
  return py::none();
}

py::object EagerEntry::below_autograd(const py::args& given) const {
  Arguments arguments;
  if (arguments.read(*op_, given, if_plain)) return call(*op_, arguments, default_routing(), false);
  PyErr_Clear();
  return py::none();
}

std::pair<double, double> EagerEntry::estimate(const py::args& given) const {
  Arguments arguments;
  if (!arguments.read(*op_, given, if_plain)) return PyErr_Clear(), std::pair<double, double>{};
  PythonCaller caller;
  const Outcome outcome = operators::run(*op_, arguments.values(), Routing::kAskOnly, caller);
  return {outcome.microseconds, outcome.stock_microseconds};
}

py::object EagerEntry::run(const py::args& given, Routing routing) const {
  const Tensors& tensors = Tensors::get();
  if (State::get().screen->is_strict()) {
    if (routing == Routing::kAskOnly) return py::tuple();
    routing = Routing::kKernels;
  }
  Arguments arguments;
  const bool is_read = arguments.read(*op_, given, [&](py::handle tensor) {
    if (!tensors.has_plain_type(tensor)) return py::object();
    return routing != Routing::kAskOnly && tensors.is_lazy(tensor)
               ? tensor.attr("clone")()
               : py::reinterpret_borrow<py::object>(tensor);
  });
  if (is_read) return call(*op_, arguments, routing, true);
  PyErr_Clear();
  throw py::type_error(std::string(op_->name) + " takes " + op_->schema);
}

}  // namespace fusewright::python
