"""Lets users see and limit which calls run on our kernels."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.compiler import is_compiling

from fusewright._native import extension


@dataclass(frozen=True)
class Call:
    """One call that `record` saw."""

    op: str
    """The operation, such as "linear", or "aten::addmm" for one that `enable` has replaced."""
    route: str
    """The name of the main kernel, or "stock"."""
    reason: str
    """Why the call went to stock PyTorch; empty if it did not."""


class _Watchers:
    """Process-wide, because backward runs on a thread of its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.recorders: tuple[list[Call], ...] = ()
        self.strict_depth = 0

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._lock:
            yield
            extension.set_watched(bool(self.recorders or self.strict_depth))


watchers = _Watchers()


@contextmanager
def record() -> Iterator[list[Call]]:
    """Yields a list that collects a `Call` for each operation that runs, in any thread, until the exit."""
    calls: list[Call] = []
    with watchers.changing():
        watchers.recorders += (calls,)
    try:
        yield calls
    finally:
        with watchers.changing():
            watchers.recorders = tuple(other for other in watchers.recorders if other is not calls)


@contextmanager
def strict() -> Iterator[None]:
    """Runs every operation, in any thread, on our kernels, and raises `RuntimeError` where there is none."""
    with watchers.changing():
        watchers.strict_depth += 1
    try:
        yield
    finally:
        with watchers.changing():
            watchers.strict_depth -= 1


def note(op: str, route: str, reason: str = "") -> None:
    for calls in watchers.recorders:
        calls.append(Call(op, route, reason))


def note_aten(overload: str, route: str, reason: str = "") -> None:
    """For a call of an operator that `enable` has replaced."""
    note(overload.partition(".")[0], route, reason)


extension.set_noter(note_aten)


def admit_stock(op: str, reason: str) -> None:
    """For a call that goes to stock PyTorch although a kernel was asked for."""
    if watchers.strict_depth:
        raise RuntimeError(f"{op} has no kernel for this call ({reason}), and fusewright.strict() is active")
    _note_stock(op, reason)


def admit_stock_graph(op: str) -> None:
    """For one that needs stock's own autograd graph. `strict` allows it, so that two passes still agree."""
    _note_stock(op, "autograd must save what stock saves")


def _note_stock(op: str, reason: str) -> None:
    if watchers.recorders and not is_compiling():
        note(op, "stock", reason)
