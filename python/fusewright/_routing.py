"""Decides whether a call runs on our kernels or on stock PyTorch, and lets users see and limit that."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, strided
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from fusewright._native import extension

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
REAL_TYPES = (Tensor, torch.nn.Parameter)
PLAIN_TYPES = (*REAL_TYPES, FakeTensor, FunctionalTensor)
_MAX_DIMENSIONS = 8

_are_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing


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
        extension.set_names_routes(True)
        watchers.recorders += (calls,)
    try:
        yield calls
    finally:
        with watchers.lock:
            watchers.recorders = tuple(other for other in watchers.recorders if other is not calls)
            extension.set_names_routes(bool(watchers.recorders))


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
    if watchers.recorders and not is_compiling():
        note(op, "stock", reason)


def inspect(tensors: Sequence[Tensor | None]) -> tuple[str | None, bool, bool]:
    """Three facts that a compiler's trace knows too, from one pass because every eager call pays for it.

    They are why no kernel takes these tensors; whether a compiler, fake tensors or a mode are meant to see
    the call instead of the GPU; and whether any tensor requires a gradient.
    """
    if _are_transforms_active():
        return "a torch.func transform is active", False, False
    is_traced, requires_grad = is_compiling() or _dispatch_modes() > 0, False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in REAL_TYPES:
            if type(tensor) not in PLAIN_TYPES:
                return f"an argument is a {type(tensor).__name__}", False, False
            is_traced = True
        if not tensor.is_cuda:
            return "a tensor is not on a CUDA device", False, False
        if tensor.dtype not in KERNEL_DTYPES:
            return f"a tensor is {tensor.dtype}", False, False
        if tensor.layout is not strided or tensor.is_nested:
            return "a tensor is sparse or nested", False, False
        if tensor.ndim > _MAX_DIMENSIONS:
            return f"a tensor has more than {_MAX_DIMENSIONS} dimensions", False, False
        requires_grad = requires_grad or tensor.requires_grad
    if is_traced and torch.onnx.is_in_onnx_export():
        return "ONNX has only stock operations", False, False
    return None, is_traced, requires_grad


class _Capabilities(dict[int, tuple[int, int]]):
    def __missing__(self, index: int) -> tuple[int, int]:
        return self.setdefault(index, torch.cuda.get_device_capability(index))


capabilities = _Capabilities()
"""By device index."""


def runtime_obstacle(tensor: Tensor) -> str | None:
    """Why no kernel can run now on the device of `tensor`."""
    if capabilities[tensor.get_device()] < (8, 0):
        return "the GPU is older than sm_80"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd is active"
    if _is_jit_tracing():
        return "torch.jit is tracing"
    return None


def is_plain_inference(*tensors: Any) -> bool:
    """Whether a call may just launch: nothing objects, traces, records or differentiates."""
    reason, is_traced, requires_grad = inspect(tensors)
    if reason or is_traced or watchers.recorders or (requires_grad and torch.is_grad_enabled()):
        return False
    return runtime_obstacle(tensors[0]) is None


def declines(op: str, tensors: Sequence[Tensor | None]) -> bool:
    """For a module that has a stock `forward` of its own: whether the call goes there."""
    reason, is_traced, _ = inspect(tensors)
    if reason is None and not is_traced:
        assert tensors[0] is not None
        reason = runtime_obstacle(tensors[0])
    if reason is not None:
        admit_stock(op, reason)
    return reason is not None
