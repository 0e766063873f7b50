"""Switches with which tests and the fitter steer and watch the planner. They hold for the whole process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright import _precision, _routing
from fusewright._native import extension


@contextmanager
def _switched(switch: Callable[[Any], object], value: object) -> Iterator[None]:
    previous = switch(value)
    try:
        yield
    finally:
        switch(previous)


def portable_kernels() -> AbstractContextManager[None]:
    """Runs only the code that every card from sm_80 runs, so that a Hopper card can test it."""
    return _switched(extension.set_portable, True)


def forced_candidate(number: int) -> AbstractContextManager[None]:
    """Each call takes its candidate of that number, or its best for 0. Numbers go round its routes."""
    return _switched(extension.set_candidate, number)


def host_time_weighed(is_weighed: bool) -> AbstractContextManager[None]:
    """If it is not, even the briefest call with a gradient runs on our kernels."""
    return _switched(extension.set_weighs_host_time, is_weighed)


@contextmanager
def tf32_at_any_size(holds: bool = True) -> Iterator[None]:
    """Even a small convolution then takes the TF32 that the flags allow."""
    previous, _precision.TF32_AT_ANY_SIZE = _precision.TF32_AT_ANY_SIZE, holds
    try:
        yield
    finally:
        _precision.TF32_AT_ANY_SIZE = previous


def vetted_memory(vet: Callable[[Tensor], Tensor | None] | None) -> AbstractContextManager[None]:
    """`vet` takes each tensor that an operator allocates, and gives the one to use, or None for no room."""
    return _switched(extension.set_vetter, vet)


class Candidate(NamedTuple):
    number: int
    """0 for stock."""
    route: str
    microseconds: float
    terms: Sequence[tuple[str, float, Sequence[float]]]
    """Each has a class of costs, a count, and the amounts that its figures are multiplied by."""


@contextmanager
def listed_candidates() -> Iterator[list[Candidate]]:
    found: list[Candidate] = []
    with _switched(extension.set_listener, lambda *fields: found.append(Candidate(*fields))):
        yield found


@contextmanager
def described_card(capability: int, multiprocessors: int, shared_bytes: int) -> Iterator[None]:
    """Calls on meta tensors are planned for such a card, and launch nothing."""
    previous, _routing.EMULATED_DEVICES = _routing.EMULATED_DEVICES, ("meta",)
    _routing.capabilities[-1] = divmod(capability, 10)
    try:
        with _switched(extension.set_card, extension.Card(capability, multiprocessors, shared_bytes)):
            yield
    finally:
        _routing.EMULATED_DEVICES = previous


@contextmanager
def simulated_card() -> Iterator[None]:
    """Calls on the CPU's tensors take the kernels' route. The library must be the one in tests/simulator."""
    previous, _routing.EMULATED_DEVICES = _routing.EMULATED_DEVICES, ("cpu",)
    _routing.capabilities[-1] = 9, 0
    try:
        with _switched(extension.set_simulated, True):
            yield
    finally:
        _routing.EMULATED_DEVICES = previous


@contextmanager
def redo_counters(device: str = "cuda") -> Iterator[Tensor]:
    """Counts Hopper's float32 tiles on the current GPU: all, those redone, and single sums redone."""
    counters = torch.zeros(3, dtype=torch.int64, device=device)
    try:
        with _switched(extension.set_redo_counters, counters.data_ptr()):
            yield counters
    finally:
        counters.cpu()  # which waits for the kernels
