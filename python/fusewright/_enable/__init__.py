"""The process-wide switch: aten's CUDA kernels are replaced, and `torch.compile` gets the graph pass."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fusewright._compile import _inductor
from fusewright._enable import _native_seats, _python_seats

DISPATCH_KEY = "CUDA"
"""Tests without a GPU name another, before the first switch."""

_lock = threading.Lock()
_scopes: dict[object, bool] = {}
"""What each open `enabled` found, oldest first."""


def _interpose(enables: bool) -> None:
    (_native_seats.find() or _python_seats.interpose)(DISPATCH_KEY, enables)
    _inductor.switch(enables)


def _switch(enables: bool) -> None:
    if enables != _inductor.is_enabled and torch.version.hip is None:
        # Dynamo must not trace this. Telling it so would import it, which takes seconds.
        (torch.compiler.disable(_interpose) if "torch._dynamo" in sys.modules else _interpose)(enables)


def enable() -> None:
    """Runs torch's own CUDA operators on our kernels where those are faster, in every thread.

    `torch.compile` then also uses our fused operators.
    """
    with _lock:
        _switch(True)


def disable() -> None:
    """Undoes `enable`."""
    with _lock:
        _switch(False)


@contextmanager
def enabled() -> Iterator[None]:
    """`enable` for a block. It then restores what was there."""
    scope = object()
    with _lock:
        before = _inductor.is_enabled
        _switch(True)
        _scopes[scope] = before
    try:
        yield
    finally:
        with _lock:
            later = list(_scopes)[list(_scopes).index(scope) + 1 :]
            before = _scopes.pop(scope)
            if later:  # another thread's block goes on, and takes the duty over
                _scopes[later[0]] = before
            else:
                _switch(before)
