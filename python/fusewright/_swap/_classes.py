"""Subclasses of other people's classes, made at run time, and the way back."""

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fusewright._swap._bytecode import depends_on_own_class
from fusewright._swap._decorators import innermost, rewrapped
from fusewright.nn._patches import is_intercepted


class Derivation(NamedTuple):
    """What a derived class has as `_fusewright`."""

    kind: type[nn.Module]
    """That class itself, which tells it from its own subclasses."""
    original: type[nn.Module]
    forward: Any
    """The original's, when the class was derived."""
    code: Any
    """That function's. A notebook's reloader gives a function new code in place."""
    role: str
    sites: tuple[str, ...]


def derivation_of(kind: type) -> Derivation | None:
    derivation: Derivation | None = getattr(kind, "_fusewright", None)
    return derivation if derivation is not None and derivation.kind is kind else None


def is_untouched(module: nn.Module, derivation: Derivation) -> bool:
    forward = derivation.original.forward
    return (
        forward is derivation.forward and forward.__code__ is derivation.code and not is_intercepted(module)
    )


def obstacle_to_deriving(kind: type[nn.Module]) -> str | None:
    if type(kind) not in (type, abc.ABCMeta):
        return "its class has a metaclass"
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return "its class has its own way to be pickled"
    if kind.__basicsize__ != nn.Module.__basicsize__:
        return "its class has __slots__ or a built-in base"
    if depends_on_own_class(kind):
        return "its class uses type(self), which a subclass would change"
    return None


def subclass(original: type[nn.Module], namespace: dict[str, Any]) -> Any:
    """It has the same name, because libraries look classes up by that."""
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    # The base is set afterwards, so that no `__init_subclass__` enters the class in a registry.
    metaclass: Any = type(original)
    kind = metaclass(original.__name__, (nn.Module,), names | namespace)
    kind.__bases__ = (original,)
    return kind


def derive(
    original: type[nn.Module],
    role: str,
    bodies: dict[str, Callable[..., Any]],
    sites: tuple[str, ...] = (),
    **attributes: Any,
) -> type[nn.Module]:
    """Each of `bodies` takes the place of a method, within its decorators."""
    kind = subclass(original, {**attributes, "__reduce_ex__": _reduce})
    for name, body in bodies.items():
        setattr(kind, name, _while_valid(kind, original, name, body))
    kind._fusewright = Derivation(kind, original, original.forward, original.forward.__code__, role, sites)
    return kind  # type: ignore[no-any-return]


def _while_valid(kind: type, original: type, name: str, body: Callable[..., Any]) -> Callable[..., Any]:
    """The original's method runs once it is patched or reloaded, or if ours was kept past an `unswap`."""
    replaced = inspect.getattr_static(original, name)
    inner = innermost(replaced)
    code = inner.__code__

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if getattr(original, name) is replaced and inner.__code__ is code and isinstance(self, kind):
            return ours(self, *args, **kwargs)
        return getattr(original, name)(self, *args, **kwargs)

    method.__code__ = method.__code__.replace()  # Dynamo limits the variants of each code object
    ours = rewrapped(replaced, body, method)
    return functools.update_wrapper(method, replaced, updated=())


def _reduce(module: nn.Module, protocol: int) -> Any:
    from fusewright._swap import restore

    reduced = object.__reduce_ex__(module, max(protocol, 2))
    if (derivation := derivation_of(type(module))) is None:
        return reduced
    return restore, (derivation.original, derivation.role, derivation.sites), *reduced[2:]


def with_base_replaced(kind: type, old: type, new: type) -> type:
    """For the classes that parametrizations and FSDP put on top of a module's own."""
    if kind is old:
        return new
    if not issubclass(kind, old):
        return kind
    bases = tuple(with_base_replaced(base, old, new) for base in kind.__bases__)
    return type(kind.__name__, bases, dict(vars(kind)))
