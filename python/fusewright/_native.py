"""The compiled extension, and how its operators are called."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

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

__all__ = ["extension", "launcher", "portable_kernels", "redo_counters"]

_library = torch.library.Library("_fusewright", "IMPL")


def launcher(name: str) -> Callable[..., None]:
    """A function that launches operator `name`, with a workspace on the device of its first tensor."""
    # Operations do their own autograd, so torch's fallback for it would only cost time.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    operator = getattr(torch.ops._fusewright, name).default._op

    def launch(first: Tensor, *args: Any) -> None:
        workspace_bytes = operator(None, first, *args)
        if workspace_bytes:
            operator(first.new_empty(workspace_bytes, dtype=torch.uint8), first, *args)

    return launch


@contextmanager
def portable_kernels() -> Iterator[None]:
    """Runs only the code that every card from sm_80 runs, so that a Hopper card can test it."""
    previous = extension.set_portable(True)
    try:
        yield
    finally:
        extension.set_portable(previous)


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
