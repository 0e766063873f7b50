"""GroupNorm as stock PyTorch computes it, lays it out and saves it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd.graph import saved_tensors_hooks

from fusewright._observers import REAL_TYPES, are_saves_hooked
from fusewright._precision import is_autocast
from fusewright.ops._activation import stock_activation


def memory_format_of(x: Tensor) -> torch.memory_format:
    if x.ndim < 4 or x.stride(1) > x.stride(-1):  # spares the common case torch's slow general test
        return torch.contiguous_format
    return suggest_memory_format(x)


def in_format_of(x: Tensor, result: Tensor) -> Tensor:
    """Our norms keep channels_last, also where stock computes them. Under `vmap` there is no such format."""
    memory_format = memory_format_of(x)
    if memory_format is torch.contiguous_format or torch._C._are_functorch_transforms_active():
        return result
    return result.contiguous(memory_format=memory_format)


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


def is_widened(x: Tensor, weight: Tensor | None, bias: Tensor | None, float32_output: bool) -> bool:
    """Whether stock norms a float32 copy. On CUDA it has no norm of 16-bit input with float32 parameters."""
    if x.dtype is torch.float32 or float32_output:
        return x.dtype is not torch.float32
    return (
        x.is_cuda
        and x.element_size() == 2
        and any(p is not None and p.dtype is torch.float32 for p in (weight, bias))
    )


def as_float32(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.float() for tensor in tensors]


def composed(
    activate: Callable[[Tensor, str | None], Tensor],
    norm: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *options: Any,
) -> Tensor:
    """The norm and its activations, one by one. `norm` takes the arguments of `F.group_norm`."""
    num_groups, eps, before, after, float32_output = options
    x = activate(x, before)
    is_left_to_autocast = is_autocast(x) and not float32_output  # so that an observer sees its casts
    if is_left_to_autocast or not is_widened(x, weight, bias, float32_output):
        return activate(norm(x, num_groups, weight, bias, eps), after)
    output = activate(norm(x.float(), num_groups, *as_float32(weight, bias), eps), after)
    return output if float32_output else output.to(x.dtype)


def stock_group_norm(x: Tensor, *rest: Any) -> Tensor:
    return in_format_of(x, composed(stock_activation, F.group_norm, x, *rest))
