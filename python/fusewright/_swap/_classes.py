"""Subclasses of other people's classes, made at run time, and the way back."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fusewright.nn._patches import is_intercepted


class Derivation(NamedTuple):
    """What a derived class has as `_fusewright`."""

    kind: type[nn.Module]
    """That class itself, which tells it from its own subclasses."""
    original: type[nn.Module]
    forward: Any
    """The original's, when the class was derived."""
    role: str
    sites: tuple[str, ...]


def derivation_of(kind: type) -> Derivation | None:
    derivation: Derivation | None = getattr(kind, "_fusewright", None)
    return derivation if derivation is not None and derivation.kind is kind else None


def is_untouched(module: nn.Module, derivation: Derivation) -> bool:
    return derivation.original.forward is derivation.forward and not is_intercepted(module)


def obstacle_to_deriving(kind: type[nn.Module]) -> str | None:
    if type(kind) not in (type, abc.ABCMeta):
        return "its class has a metaclass"
    if kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__:
        return "its class has its own way to be pickled"
    return None


def derive(
    original: type[nn.Module],
    role: str,
    methods: dict[str, Callable[..., Any]],
    sites: tuple[str, ...] = (),
    **attributes: Any,
) -> type[nn.Module]:
    """A subclass with the same name, because libraries look classes up by that."""
    namespace: dict[str, Any] = {
        name: _unless_patched(original, name, method) for name, method in methods.items()
    }
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {**names, **attributes, "__reduce_ex__": _reduce}
    # The base is set afterwards, so that no `__init_subclass__` enters the class in a registry.
    metaclass: Any = type(original)
    kind = metaclass(original.__name__, (nn.Module,), namespace)
    kind.__bases__ = (original,)
    kind._fusewright = Derivation(kind, original, original.forward, role, sites)
    return kind  # type: ignore[no-any-return]


def _unless_patched(original: type, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    replaced = getattr(original, name)

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if getattr(original, name) is replaced:
            return ours(self, *args, **kwargs)
        return getattr(original, name)(self, *args, **kwargs)

    method.__code__ = method.__code__.replace()  # Dynamo limits the variants of each code object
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
