"""Tries a module that is said to compute one of our activations, and notes what its result depends on."""

from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fusewright._swap._classes import subclass
from fusewright.ops._activation import ActivationName, stock_activation

_WIDENING = ("pow", "exp", "expm1", "reciprocal", "rdiv", "rtruediv", "softplus")
_CONSTANTS = (type(None), bool, int, float, str, BuiltinFunctionType, ModuleType)


class Finding(NamedTuple):
    in_place: bool
    widens: bool
    settings: tuple[tuple[str, Any], ...]
    """The attributes that it read, with None for a missing one. The finding holds while they stay."""

    def holds_for(self, module: nn.Module) -> bool:
        for name, value in self.settings:
            now = getattr(module, name, None)
            if now is not value and not (type(now) is type(value) and now == value):
                return False
        return True


class _Calls(TorchFunctionMode):
    """Refuses any tensor that does not come from the input: its values could change unseen."""

    def __init__(self, x: torch.Tensor) -> None:
        self.names: set[str] = set()
        self._known = [x]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, torch.Tensor) and not any(argument is known for known in self._known):
                raise ValueError("an activation may not keep a tensor")
        self.names.add(func.__name__.strip("_"))
        result = func(*args, **(kwargs or {}))
        self._known += tree_leaves(result)
        return result


def _is_constant(value: object, module: nn.Module) -> bool:
    """Whether it can change only by being replaced."""
    if isinstance(value, partial):
        return _is_constant((value.func, *value.args, *value.keywords.values()), module)
    if isinstance(value, tuple):
        return all(_is_constant(item, module) for item in value)
    if isinstance(value, MethodType):
        return value.__self__ is module
    return value.__closure__ is None if isinstance(value, FunctionType) else isinstance(value, _CONSTANTS)


def _refuse_writing(module: nn.Module, name: str, value: object) -> None:
    raise AttributeError(f"an activation may not set {name}")


def _attributes_read(module: nn.Module, original: type[nn.Module], run: Callable[[], object]) -> set[str]:
    """While `run` runs, the module is an `original` that cannot be written to."""
    names: set[str] = set()

    def note(self: nn.Module, name: str) -> Any:
        names.add(name)
        return original.__getattribute__(self, name)

    kind = type(module)
    module.__class__ = subclass(original, {"__getattribute__": note, "__setattr__": _refuse_writing})
    try:
        run()
    finally:
        object.__setattr__(module, "__class__", kind)
    is_method = (
        name for name in names if callable(getattr(original, name, None)) and name not in vars(module)
    )
    return names - {"__dict__", "__class__", *is_method}


def examine(module: nn.Module, original: type[nn.Module], name: ActivationName) -> Finding | None:
    """None unless `original.forward` computes `name` on this module, and has no state to change that."""
    if module._parameters or module._buffers or module._modules:
        return None
    x = torch.linspace(-6, 6, 193, dtype=torch.float64, device="cpu").sinh()
    calls = _Calls(given := x.clone())

    def compare() -> None:
        with torch.no_grad(), calls:
            result = original.forward(module, given)
        torch.testing.assert_close(result, stock_activation(x, name), rtol=1e-6, atol=1e-9)

    try:
        settings = tuple(
            (key, getattr(module, key, None)) for key in _attributes_read(module, original, compare)
        )
    except Exception:  # whatever it does instead, it is not for us
        return None
    if not _is_constant(settings, module):
        return None
    return Finding(not torch.equal(given, x), not calls.names.isdisjoint(_WIDENING), settings)
