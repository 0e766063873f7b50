"""Transposed 2-D convolution, alone or followed by GroupNorm."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._precision import lowered
from fusewright._routing import declines
from fusewright.ops._activation import (
    SLOPE_FROM_INPUT,
    SLOPE_FROM_OUTPUT,
    ActivationName,
    activate,
    check_activation,
    stock_activation,
    stock_times_slope,
)
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._group_norm import norm_arguments, normalize
from fusewright.ops._operation import Form, Gradient, Operation, needs_gradient, unviewed, wanted
from fusewright.ops._stock_habits import memory_format_of
from fusewright.ops._stock_norm import stock_group_norm

Pair = int | Sequence[int]
Padding = Pair | str
"""A module's `padding` has this type, although no transposed convolution takes a name."""


_GEOMETRY_COUNT = 5


def _pair(name: str, value: Padding) -> list[int]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(values) not in (1, 2) or isinstance(value, str):
        raise RuntimeError(f"conv_transpose2d: {name} must be one or two integers, but is {value!r}")
    return [values[0], values[-1]]  # type: ignore[list-item]


def _geometry(
    x: Tensor,
    weight: Tensor,
    stride: Pair,
    padding: Padding,
    output_padding: Pair,
    groups: int,
    dilation: Pair,
) -> tuple[Any, ...]:
    """Checks what the output's shape depends on; the library checks the rest."""
    if x.ndim not in (3, 4) or weight.ndim != 4:
        raise RuntimeError(
            f"conv_transpose2d: x must have 3 or 4 dimensions and weight 4, "
            f"but their shapes are {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    pairs = _pair("stride", stride), _pair("padding", padding), _pair("output_padding", output_padding)
    return *pairs, groups, _pair("dilation", dilation)


def _stock_uses_cudnn(geometry: Sequence[Any]) -> bool:
    """Otherwise it uses products, which follow their own flag and give a contiguous result."""
    stride, _, output_padding, _, _ = geometry
    return output_padding[0] < stride[0] and output_padding[1] < stride[1] and torch._C._get_cudnn_enabled()


def _output_format(x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> torch.memory_format:
    if not _stock_uses_cudnn(geometry):
        return torch.contiguous_format
    is_channels_last = torch.channels_last in (memory_format_of(x), memory_format_of(weight))
    return torch.channels_last if is_channels_last else torch.contiguous_format


def _fake_output(x: Tensor, weight: Tensor, geometry: Sequence[Any], dtype: torch.dtype) -> Results:
    stride, padding, output_padding, groups, dilation = geometry
    extents = [
        (x.shape[2 + i] - 1) * stride[i]
        - 2 * padding[i]
        + (weight.shape[2 + i] - 1) * dilation[i]
        + output_padding[i]
        + 1
        for i in range(2)
    ]
    # A size below zero is left for the operator, which knows the argument that is at fault.
    shape = [torch.sym_max(size, 0) for size in (x.shape[0], weight.shape[1] * groups, *extents)]
    memory_format = _output_format(x, weight, geometry)
    return (torch.empty(*shape, dtype=dtype, device=x.device, memory_format=memory_format),)


class _Conv(Operation):
    name = "conv_transpose2d"

    def stock(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Results:
        *geometry, activation = options
        return (stock_activation(F.conv_transpose2d(x, weight, bias, *geometry), activation),)

    def fake(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Results:
        return _fake_output(x, weight, options[:_GEOMETRY_COUNT], x.dtype)

    def saves_as_stock(self, *args: Any) -> bool:
        return args[-1] is None

    def training_form(self, *args: Any) -> Form | None:
        return None if args[-1] in SLOPE_FROM_INPUT else (self, args)

    def in_steps(self, *args: Any) -> Results:
        return (activate(self(*args[:-1], None)[0], args[-1]),)

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        return (*args[:2], None if args[-1] is None else results[0]), args[3:]

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        *geometry, activation = facts
        grad = stock_times_slope(grads[0], saved.pop(), activation, is_output=True)
        return wanted(_backward(grad, *saved, *geometry, list(needs)), needs)


class _Backward(Gradient):
    name = "conv_transpose2d_backward"

    def stock(self, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Results:
        stride, padding, output_padding, groups, dilation, needs = options
        found = torch.ops.aten.convolution_backward(
            grad, x, weight, grad.shape[1:2], stride, padding, dilation, True, output_padding, groups, needs
        )
        return tuple(
            gradient if need else x.new_empty(0) for gradient, need in zip(found, needs, strict=True)
        )

    def fake(self, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Results:
        needs = options[-1]
        return (
            torch.empty_like(x) if needs[0] else x.new_empty(0),
            torch.empty_like(weight) if needs[1] else x.new_empty(0),
            x.new_empty(grad.shape[1] if needs[2] else 0),
        )


class _ConvGroupNorm(Operation):
    name = "conv_transpose2d_group_norm"

    def stock(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm_weight: Tensor | None,
        norm_bias: Tensor | None,
        *options: Any,
    ) -> Results:
        convolved = F.conv_transpose2d(x, weight, bias, *options[:_GEOMETRY_COUNT])
        return (stock_group_norm(convolved, norm_weight, norm_bias, *options[_GEOMETRY_COUNT:]),)

    def fake(self, x: Tensor, weight: Tensor, *rest: Any) -> Results:
        return _fake_output(x, weight, rest[3 : 3 + _GEOMETRY_COUNT], torch.float32 if rest[-1] else x.dtype)

    def declined(self, reason: str, args: Sequence[Any]) -> Results:
        """Each step may still be ours."""
        return self.in_steps(*args)

    def in_steps(self, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Results:
        parameters, geometry = rest[:2], rest[2 : 2 + _GEOMETRY_COUNT]
        num_groups, eps, pre_activation, *options = rest[2 + _GEOMETRY_COUNT :]
        in_epilogue = pre_activation in SLOPE_FROM_OUTPUT  # the others are recomputed by the norm
        (convolved,) = _conv(x, weight, bias, *geometry, pre_activation if in_epilogue else None)
        return normalize(
            convolved, *parameters, num_groups, eps, None if in_epilogue else pre_activation, *options
        )


_conv, _backward, _conv_group_norm = _Conv(), _Backward(), _ConvGroupNorm()


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
    *,
    activation: ActivationName | None = None,
) -> Tensor:
    """`activation(torch.nn.functional.conv_transpose2d(...))`"""
    check_activation(activation)
    geometry = _geometry(x, weight, stride, padding, output_padding, groups, dilation)
    tensors: Any = lowered(x, weight, bias)
    if x.ndim == 4:
        return _conv(*tensors, *geometry, activation)[0]
    if declines("conv_transpose2d", tensors):
        return _conv.stock(*tensors, *geometry, activation)[0]
    batch = tensors[0].unsqueeze(0), *tensors[1:]
    if needs_gradient(*tensors):  # stock saves the activation's tensor without the batch
        return activate(_conv(*batch, *geometry, None)[0].squeeze(0), activation)
    (output,) = _conv(*batch, *geometry, activation)
    return unviewed(output, output.shape[1:])


def conv_transpose2d_group_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    output_padding: Pair = 0,
    groups: int = 1,
    dilation: Pair = 1,
    *,
    num_groups: int,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    pre_activation: ActivationName | None = None,
    activation: ActivationName | None = None,
) -> Tensor:
    """`activation(group_norm(pre_activation(conv_transpose2d(x))))` for a batch (N, C, H, W).

    `groups` belongs to the convolution and `num_groups` to the norm. channels_last is kept through the norm.
    """
    if x.ndim != 4:
        raise RuntimeError(
            f"conv_transpose2d_group_norm: x must be (N, C, H, W), but has shape {tuple(x.shape)}"
        )
    geometry = _geometry(x, weight, stride, padding, output_padding, groups, dilation)
    parameters, options = norm_arguments(
        x, norm_weight, norm_bias, num_groups, eps, pre_activation, activation
    )
    return _conv_group_norm(*lowered(x, weight, bias), *parameters, *geometry, *options)[0]
