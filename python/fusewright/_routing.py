"""Decides whether a call may run on our kernels. Whether that is faster is the planner's business."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling, is_dynamo_compiling

from fusewright._native import extension
from fusewright._observers import (
    DISPATCH_MODE,
    REAL_TYPES,
    are_saves_hooked,
    dispatch_mode_count,
    observer,
)
from fusewright._watching import admit_stock, admit_stock_graph, watchers

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
PLAIN_TYPES = (*REAL_TYPES, FakeTensor, FunctionalTensor)
_MAX_DIMENSIONS = 8

_IS_ROCM = torch.version.hip is not None
_has_storage = torch._C._has_storage

EMULATED_DEVICES: tuple[str, ...] = ()
"""Tests name the CPU here, and let stock stand in for the kernels."""


class _Capabilities(dict[int, tuple[int, int]]):
    def __missing__(self, index: int) -> tuple[int, int]:
        return self.setdefault(index, torch.cuda.get_device_capability(index))


capabilities = _Capabilities()
"""By device index."""

Verdict = tuple[str | None, bool, bool]
"""Why stock must take the call, if it must; whether a compiler or fake tensors are meant to see it instead
of the GPU; and whether it needs a gradient."""


def inspect_tensors(tensors: Sequence[Any]) -> Verdict:
    is_traced, requires_grad = is_dynamo_compiling(), False
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in REAL_TYPES:
            if type(tensor) not in PLAIN_TYPES:
                return f"an argument is a {type(tensor).__name__}", False, False
            is_traced = True
        if not tensor.is_cuda and tensor.device.type not in EMULATED_DEVICES:
            return "a tensor is not on a CUDA device", False, False
        if tensor.dtype not in KERNEL_DTYPES:
            return f"a tensor is {tensor.dtype}", False, False
        if tensor.is_nested or not (tensor.layout is torch.strided if is_traced else _has_storage(tensor)):
            return "a tensor is sparse, nested or batched", False, False
        if tensor.ndim > _MAX_DIMENSIONS:
            return f"a tensor has more than {_MAX_DIMENSIONS} dimensions", False, False
        requires_grad = requires_grad or tensor.requires_grad
    if _IS_ROCM:
        return "this build of torch is for ROCm", False, False
    if not is_traced and capabilities[tensors[0].get_device()][0] < 8:
        return "the GPU is older than sm_80", False, False
    return None, is_traced, requires_grad and torch.is_grad_enabled()


def inspect(tensors: tuple[Any, ...]) -> Verdict:
    """Every door asks here whether a call is ours."""
    requires_grad = None if is_dynamo_compiling() else extension.let_pass(tensors)
    if requires_grad is not None and capabilities[tensors[0].get_device()][0] >= 8:
        return None, False, requires_grad and torch.is_grad_enabled()
    if reason := observer():
        return reason, False, False
    verdict = inspect_tensors(tensors)
    if verdict[0]:
        return verdict
    if verdict[1]:
        return ("ONNX has only stock operations", False, False) if torch.onnx.is_in_onnx_export() else verdict
    # Real tensors under a tracer's mode would leave a gap in its graph.
    return (DISPATCH_MODE, False, False) if dispatch_mode_count() else verdict


def skips_routing(x: Tensor) -> bool:
    """For a plain product: whether it is not float32, and so bound for stock, and nobody is watching.

    Models make hundreds of these, so they should cost no more than before, and a compiler should see them.
    """
    if x.dtype is torch.float32 and not torch.is_autocast_enabled():
        return False
    return not watchers.strict_depth and not (watchers.recorders and not is_compiling())


def declines(op: str, tensors: Sequence[Tensor | None]) -> bool:
    """For a caller that has a stock spelling of its own: whether the call goes there."""
    if reason := inspect(tuple(tensors))[0]:
        admit_stock(op, reason)
    return reason is not None


def declines_hooked(op: str) -> bool:
    """For a caller whose stock spelling saves other tensors than our operation's does."""
    if is_hooked := are_saves_hooked():
        admit_stock_graph(op)
    return is_hooked
