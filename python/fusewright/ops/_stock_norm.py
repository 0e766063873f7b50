"""GroupNorm as stock PyTorch computes it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._precision import is_autocast
from fusewright.ops._activation import stock_activation
from fusewright.ops._stock_habits import memory_format_of


def in_format_of(x: Tensor, result: Tensor) -> Tensor:
    """Our norms keep channels_last, also where stock computes them. Under `vmap` there is no such format."""
    memory_format = memory_format_of(x)
    if memory_format is torch.contiguous_format or torch._C._are_functorch_transforms_active():
        return result
    return result.contiguous(memory_format=memory_format)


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

    def normalize(value: Tensor, *parameters: Tensor | None) -> Tensor:
        # A copy made after the activation would be kept beside the result that it saves.
        return activate(in_format_of(x, norm(value, num_groups, *parameters, eps)), after)

    activated = activate(x, before)
    is_left_to_autocast = is_autocast(x) and not float32_output  # so that an observer sees its casts
    if is_left_to_autocast or not is_widened(activated, weight, bias, float32_output):
        return normalize(activated, weight, bias)
    output = normalize(activated.float(), *as_float32(weight, bias))
    return output if float32_output else output.to(activated.dtype)


def stock_group_norm(x: Tensor, *rest: Any) -> Tensor:
    return composed(stock_activation, F.group_norm, x, *rest)
