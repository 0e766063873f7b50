"""Gives a parent a class whose `forward` runs neighbouring children as one operation."""

import functools
import inspect
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from fusewright._chains import LONGEST_CHAIN
from fusewright._swap import _decisions, _runs
from fusewright._swap._activations import activation_of
from fusewright._swap._classes import derive, obstacle_to_deriving
from fusewright._swap._decorators import innermost
from fusewright._swap._leaves import Unswappable
from fusewright._swap._rewrite import Rewriter, Site, Step
from fusewright._swap._source import source_of
from fusewright.nn._drop_in import SWAP_MARK
from fusewright.nn._patches import is_patched

_HELPERS = {
    "_fusewright_chain": staticmethod(_decisions.fuse_chain),
    "_fusewright_gated": staticmethod(_decisions.fuse_gated),
    "_fusewright_partial": staticmethod(functools.partial),
}
_trees_lock = threading.Lock()  # compiling changes a shared syntax tree for a moment


def _is_sequence(kind: type[nn.Module]) -> bool:
    return kind.forward is nn.Sequential.forward and not is_patched(nn.Sequential)


class _Method(NamedTuple):
    name: str
    outermost: Any
    body: Any
    """Within its decorators."""
    code: CodeType
    """So that a cache tells a reloaded function from the old one."""


def _method(kind: type[nn.Module], name: str) -> _Method | None:
    found = inspect.getattr_static(kind, name, None)
    return (
        _Method(name, found, body := innermost(found), body.__code__)
        if isinstance(found, FunctionType)
        else None
    )


def _methods(kind: type[nn.Module]) -> tuple[_Method, ...]:
    """`forward`, and the methods that it names."""
    if (forward := _method(kind, "forward")) is None:
        return ()
    others = (_method(kind, name) for name in forward.code.co_names if not hasattr(nn.Module, name))
    return forward, *filter(None, others)


@functools.cache
def _candidates(method: _Method) -> tuple[Site, ...] | None:
    sites: dict[Site, None] = {}
    with _trees_lock:
        if (source := source_of(method.body)) is None:
            return None
        Rewriter(source, lambda site: bool(sites.setdefault(site)))
    return tuple(sites)


@functools.cache
def _derived(kind: Any, methods: tuple[_Method, ...], wanted: frozenset[str]) -> Any:
    rewritten: dict[str, Any] = {}
    sites: list[Site] = []
    for method in methods:
        with _trees_lock:
            source = source_of(method.body)
            if source and (rewriter := Rewriter(source, lambda site: str(site) in wanted)).sites:
                rewritten[method.name] = source.with_body(rewriter.body)
                sites += rewriter.sites
    used = tuple(dict.fromkeys(map(str, sites)))
    if used and frozenset(used) != wanted:  # so that copies, which know only what was used, share the class
        return _derived(kind, methods, frozenset(used))
    return derive(kind, "parent", rewritten, used, **_HELPERS) if used else None


@functools.cache
def _derived_sequence(kind: Any) -> type[nn.Module]:
    return derive(kind, "parent", {"forward": _decisions.run_sequence})


def parent_class(kind: Any, sites: frozenset[str]) -> type[nn.Module] | None:
    if obstacle_to_deriving(kind):
        return None
    return _derived_sequence(kind) if _is_sequence(kind) else _derived(kind, _methods(kind), sites)


def _resolve(step: Step, parent: nn.Module, method: FunctionType) -> Any:
    """Without running any property."""
    root, *names = step.path
    value = parent if root == "self" else method.__globals__.get(root)
    for name in names:
        if isinstance(value, nn.Module):
            value = value._modules.get(name, vars(value).get(name))
        else:
            value = vars(value).get(name) if isinstance(value, ModuleType) else None
    return functools.partial(value, **dict(step.options)) if step.options and callable(value) else value


def _fits(site: Site, parent: nn.Module, method: FunctionType) -> bool:
    steps = [_resolve(step, parent, method) for step in site.steps]
    run = _runs.gated_run(steps) if site.is_gated else _runs.longest_run(steps)
    return run is not None and run.length == len(steps)


def _runs_of_sequence(sequence: nn.Module) -> Iterator[str]:
    names, steps, start = list(sequence._modules), list(sequence._modules.values()), 0
    while start < len(steps):
        run = _runs.longest_run(steps[start : start + LONGEST_CHAIN])
        if run is not None:
            yield " -> ".join(names[start : start + run.length])
        start += 1 if run is None else run.length


def _sites_in_methods(parent: nn.Module) -> Iterator[str]:
    taken = {
        name: child
        for name, child in parent._modules.items()
        if child is not None and SWAP_MARK in vars(child)
    }
    heads = {name for name, child in taken.items() if activation_of(child) is None}
    for method in _methods(type(parent)) if heads else ():
        if heads.isdisjoint(method.code.co_names):
            inner = getattr(inspect.unwrap(method.body), "__code__", method.code)
            if len(taken) > len(heads) and not heads.isdisjoint(inner.co_names):
                raise Unswappable(f"only its children were swapped: its {method.name} is wrapped")
            continue
        if (candidates := _candidates(method)) is None:
            raise Unswappable(
                f"only its children were swapped: the source of its {method.name} is not at hand"
            )
        yield from (str(site) for site in candidates if _fits(site, parent, method.body))


def fuse_children(parent: nn.Module, was_swapped: bool) -> tuple[str, ...]:
    """Describes what it fused."""
    kind = type(parent)
    sites = tuple(_runs_of_sequence(parent) if _is_sequence(kind) else _sites_in_methods(parent))
    if not sites:
        return ()
    is_replaced = "forward" in vars(parent) and not was_swapped
    obstacle = "its forward has been replaced" if is_replaced else obstacle_to_deriving(kind)
    if obstacle:
        raise Unswappable(f"only its children were swapped: {obstacle}")
    derived: Any = parent_class(kind, frozenset(sites))
    parent.__class__ = derived
    return derived._fusewright.sites or sites
