"""Follows torch's own switches for precision: the TF32 flags and autocast."""

import torch
from torch import Tensor

from fusewright._routing import KERNEL_DTYPES, PLAIN_TYPES

# The getter behind the `fp32_precision` attributes. It also reflects `allow_tf32` and
# `set_float32_matmul_precision`, and unlike their getters it does not raise when the spellings are mixed.
_fp32_precision = torch._C._get_fp32_precision_getter


def matmul_allows_tf32() -> bool:
    return _fp32_precision("cuda", "matmul") == "tf32"


def convolution_allows_tf32() -> bool:
    return _fp32_precision("cuda", "conv") == "tf32"


def recurrence_allows_tf32() -> bool:
    """For `nn.RNN`, which without cuDNN is a series of products."""
    return _fp32_precision("cuda", "rnn") == "tf32" if torch._C._get_cudnn_enabled() else matmul_allows_tf32()


def is_autocast(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda") and tensor.is_cuda


def lowered(*tensors: Tensor | None, dtype: torch.dtype | None = None) -> tuple[Tensor | None, ...]:
    """The operands of a product as CUDA autocast would cast them, or cast to `dtype` instead."""
    if not torch.is_autocast_enabled("cuda"):
        return tensors
    dtype = dtype or torch.get_autocast_dtype("cuda")
    return tuple(
        tensor.to(dtype)
        if tensor is not None
        and type(tensor) in PLAIN_TYPES
        and tensor.is_cuda
        and tensor.dtype in KERNEL_DTYPES
        else tensor
        for tensor in tensors
    )
