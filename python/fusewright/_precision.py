"""Follows torch's own switches for precision: the TF32 flags and autocast."""

import functools
import os

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusewright._observers import REAL_TYPES, observer
from fusewright._routing import KERNEL_DTYPES, PLAIN_TYPES

# The getter behind the `fp32_precision` attributes. It also reflects `allow_tf32` and
# `set_float32_matmul_precision`, and unlike their getters it does not raise when the spellings are mixed.
_fp32_precision = torch._C._get_fp32_precision_getter
_einsum = torch._C._VariableFunctions.einsum  # type: ignore[attr-defined]

TF32_AT_ANY_SIZE = False
"""Set by _steering.py."""


@functools.cache
def _is_tf32_banned() -> bool:
    """cuBLAS and cuDNN read this once too, and obey it whatever torch asks of them."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def matmul_allows_tf32() -> bool:
    return _fp32_precision("cuda", "matmul") == "tf32" and not _is_tf32_banned()


def _cudnn_allows_tf32(family: str) -> bool:
    """Without cuDNN, stock convolves and recurs by products."""
    if not torch._C._get_cudnn_enabled():
        return matmul_allows_tf32()
    return _fp32_precision("cuda", family) == "tf32" and not _is_tf32_banned()


def convolution_allows_tf32() -> bool:
    """For one that cuDNN can take."""
    return _cudnn_allows_tf32("conv")


def recurrence_allows_tf32() -> bool:
    """For `nn.RNN`."""
    return _cudnn_allows_tf32("rnn")


def is_autocast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled() and tensor.is_cuda


def _autocast(tensor: Tensor) -> Tensor:
    """Through autocast's own cache, so that all uses of a weight share one copy, stock's and ours."""
    dtype = torch.get_autocast_dtype("cuda")
    is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf
    if is_dynamo_compiling() or not is_weight or type(tensor) not in REAL_TYPES or dtype is torch.float32:
        return tensor.to(dtype)
    view: Tensor = _einsum("...", (tensor,))  # the one operator that autocast lowers and that only views
    return view if view._base is None else view._base


def lowered(*tensors: Tensor | None, dtype: torch.dtype | None = None) -> tuple[Tensor | None, ...]:
    """The operands of a product as CUDA autocast would cast them, or cast to `dtype` instead.

    For an observer they stay as they are, since the stock spelling will cast them.
    """
    if not torch.is_autocast_enabled() or observer():
        return tensors
    return tuple(
        (_autocast(tensor) if dtype is None else tensor.to(dtype))
        if tensor is not None
        and type(tensor) in PLAIN_TYPES
        and tensor.is_cuda
        and tensor.dtype in KERNEL_DTYPES
        else tensor
        for tensor in tensors
    )
