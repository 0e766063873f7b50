"""How the installed torch lays out and saves a GroupNorm."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd.graph import saved_tensors_hooks

from fusewright._observers import REAL_TYPES, are_saves_hooked


def memory_format_of(x: Tensor) -> torch.memory_format:
    # This spares the common case torch's slow general test, which older versions also get wrong without it.
    if x.ndim < 4 or x.stride(1) * x.shape[1] > x.stride(-1):
        return torch.contiguous_format
    return suggest_memory_format(x)


class _Habits(NamedTuple):
    memory_format: torch.memory_format
    """Of the result."""
    saves_a_copy: bool
    """Of an input that is not dense in that format."""
    statistics: torch.dtype


@functools.cache
def _habits(device: torch.device, dtype: torch.dtype, memory_format: torch.memory_format) -> _Habits:
    """These differ between versions and devices, so the installed torch is tried."""
    shape = (1, 2, 2, 2, 4) if memory_format is torch.channels_last_3d else (1, 2, 2, 4)
    saved: list[Tensor] = []
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), lambda _: saved[0]),
    ):
        x = torch.empty(shape, device=device, dtype=dtype, memory_format=memory_format).zero_()[..., ::2]
        output = torch.group_norm(x.requires_grad_(), 1)
    return _Habits(memory_format_of(output), saved[0].data_ptr() != x.data_ptr(), saved[-1].dtype)


def stock_format(x: Tensor) -> torch.memory_format:
    """Of stock's result. This and the next need a real tensor, unless it is contiguous."""
    memory_format = memory_format_of(x)
    if memory_format is torch.contiguous_format:
        return memory_format
    return _habits(x.device, x.dtype, memory_format).memory_format


def stock_saves_a_copy(x: Tensor) -> bool:
    """Rather than `x` itself, for its layout."""
    if x.is_contiguous() or x.is_contiguous(memory_format=stock_format(x)):
        return False
    return _habits(x.device, x.dtype, memory_format_of(x)).saves_a_copy


def statistics_dtype(x: Tensor) -> torch.dtype:
    """Stock's, wherever hooks could compare them."""
    if x.dtype is torch.float32 or type(x) not in REAL_TYPES or not are_saves_hooked():
        return x.dtype
    return _habits(x.device, x.dtype, torch.contiguous_format).statistics


def keeps_float32_statistics() -> bool:
    """The same for the operator, which asks for 16-bit input on the current GPU."""
    return (
        are_saves_hooked()
        and _habits(torch.device("cuda"), torch.float16, torch.contiguous_format).statistics is torch.float32
    )
