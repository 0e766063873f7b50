"""Decides whether a call runs on our kernels or on stock PyTorch, and lets users see and limit that."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
REAL_TYPES = (Tensor, torch.nn.Parameter)
PLAIN_TYPES = (*REAL_TYPES, FakeTensor, FunctionalTensor)
_MAX_DIMENSIONS = 8


@dataclass(frozen=True)
class Call:
    """One call that `record` saw."""

    op: str
    """The operation, such as "linear"."""
    route: str
    """The name of the main kernel, or "stock"."""
    reason: str
    """Why the call went to stock PyTorch; empty if it did not."""


class _Watchers:
    """Process-wide, because backward runs on a thread of its own."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.recorders: tuple[list[Call], ...] = ()
        self.strict_depth = 0


watchers = _Watchers()


@contextmanager
def record() -> Iterator[list[Call]]:
    """Yields a list that collects a `Call` for each operation that runs, in any thread, until the exit."""
    calls: list[Call] = []
    with watchers.lock:
        watchers.recorders += (calls,)
    try:
        yield calls
    finally:
        with watchers.lock:
            watchers.recorders = tuple(other for other in watchers.recorders if other is not calls)


@contextmanager
def strict() -> Iterator[None]:
    """Runs every operation, in any thread, on our kernels, and raises `RuntimeError` where there is none."""
    with watchers.lock:
        watchers.strict_depth += 1
    try:
        yield
    finally:
        with watchers.lock:
            watchers.strict_depth -= 1


def note(op: str, route: str, reason: str = "") -> None:
    for calls in watchers.recorders:
        calls.append(Call(op, route, reason))


def admit_stock(op: str, reason: str) -> None:
    """Every use of stock PyTorch in place of a kernel passes through here first."""
    if watchers.strict_depth:
        raise RuntimeError(f"{op} has no kernel for this call ({reason}), and fusewright.strict() is active")
    if watchers.recorders and not torch.compiler.is_compiling():
        note(op, "stock", reason)


def tensor_obstacle(tensors: Sequence[Tensor | None]) -> str | None:
    """Why no kernel takes these tensors, from facts that a compiler's trace knows too."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform is active"
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in PLAIN_TYPES:
            return f"an argument is a {type(tensor).__name__}"
        if not tensor.is_cuda:
            return "a tensor is not on a CUDA device"
        if tensor.dtype not in KERNEL_DTYPES:
            return f"a tensor is {tensor.dtype}"
        if tensor.layout != torch.strided or tensor.is_nested:
            return "a tensor is sparse or nested"
        if tensor.ndim > _MAX_DIMENSIONS:
            return f"a tensor has more than {_MAX_DIMENSIONS} dimensions"
    return None


_capabilities: dict[int, tuple[int, int]] = {}


def capability(tensor: Tensor) -> tuple[int, int]:
    index = tensor.get_device()
    if index not in _capabilities:
        _capabilities[index] = torch.cuda.get_device_capability(index)
    return _capabilities[index]


def runtime_obstacle(tensor: Tensor) -> str | None:
    """Why no kernel can run now on the device of `tensor`."""
    if capability(tensor) < (8, 0):
        return "the GPU is older than sm_80"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd is active"
    if torch._C._get_tracing_state() is not None:
        return "torch.jit is tracing"
    return None


def is_traced(tensors: Sequence[Tensor | None]) -> bool:
    """Whether something other than the GPU is meant to see this call: a compiler, fake tensors or a mode."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    for tensor in tensors:  # noqa: SIM110  # a generator would double this function's time
        if tensor is not None and type(tensor) not in REAL_TYPES:
            return True
    return False
