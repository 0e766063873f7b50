"""The compiled extension, and how its operators are called."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

if torch.__version__ < (2, 10):  # type: ignore[operator]  # TorchVersion compares with tuples
    raise ImportError(
        f"fusewright needs torch 2.10 or later, but torch {torch.__version__} is installed: "
        "run `pip install --upgrade torch`"
    )

try:
    import fusewright._C as extension
except ImportError as error:
    raise ImportError(
        f"fusewright's compiled extension did not load ({error}). Install a wheel built for this Python, "
        "or run `pip install .` in the source tree; the sources alone cannot be imported."
    ) from error

__all__ = ["extension", "portable_kernels", "redo_counters", "shuffled_plans"]


@contextmanager
def portable_kernels() -> Iterator[None]:
    """Runs only the code that every card from sm_80 runs, so that a Hopper card can test it."""
    previous = extension.set_portable(True)
    try:
        yield
    finally:
        extension.set_portable(previous)


@contextmanager
def shuffled_plans(seed: int) -> Iterator[None]:
    """Unless `seed` is 0, planners favour kernels at random, so that small inputs reach them all."""
    previous = extension.set_shuffle(seed)
    try:
        yield
    finally:
        extension.set_shuffle(previous)


@contextmanager
def redo_counters() -> Iterator[Tensor]:
    """Counts Hopper's float32 tiles on the current GPU: all, those redone, and single sums redone."""
    counters = torch.zeros(3, dtype=torch.int64, device="cuda")
    extension.set_redo_counters(counters.data_ptr())
    try:
        yield counters
    finally:
        extension.set_redo_counters(0)
        torch.cuda.synchronize()
