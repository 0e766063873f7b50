"""Convolution along one to three axes, ordinary or transposed, alone or followed by GroupNorm."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewright._precision import lowered
from fusewright._routing import declines, inspect
from fusewright.ops._activation import DEFAULT_SLOPE, ActivationName, activate, checked_activation
from fusewright.ops._conv_operations import ConvKind, Plain, WithGroupNorm, WithShortcut
from fusewright.ops._group_norm import norm_arguments
from fusewright.ops._instance_norm import instance_norm
from fusewright.ops._operation import needs_gradient, unviewed

PerAxis = int | Sequence[int]
Padding = PerAxis | str
"""A module's `padding` has this type, although no transposed convolution takes a name."""


class Convolution:
    """One kind of convolution. Its methods take the arguments of a transposed one."""

    def __init__(self, axes: int, *, is_transposed: bool) -> None:
        self.name = f"conv_transpose{axes}d" if is_transposed else f"conv{axes}d"
        self.axes, self.is_transposed = axes, is_transposed
        self.kind = kind = ConvKind(self.name, axes, is_transposed)
        self.plain = Plain(kind)
        self.with_shortcut = WithShortcut(kind)
        self.with_group_norm = WithGroupNorm(kind, self.plain)

    def on_each_axis(self, name: str, value: Padding) -> list[Any]:
        values = list(value) if isinstance(value, (tuple, list)) else [value]
        if len(values) not in (1, self.axes) or isinstance(value, str):
            count = ("one integer", "one or two integers", "one or three integers")[self.axes - 1]
            raise RuntimeError(f"{self.name}: {name} must be {count}, but is {value!r}")
        return values * (self.axes // len(values))

    def _named_padding(self, x: Any, weight: Any, name: str, stride: Any, dilation: Any) -> tuple[Any, Any]:
        """The input and its padding. As on stock, an odd zero goes at the end of a copy."""
        if name == "valid":
            return x, 0
        if name != "same":
            raise RuntimeError(f"{self.name}: padding must be integers, 'same' or 'valid', but is {name!r}")
        if any(step != 1 for step in stride):
            raise RuntimeError(f"{self.name}: padding='same' needs a stride of 1, but it is {stride}")
        totals = [(weight.shape[2 + i] - 1) * dilation[i] for i in range(self.axes)]
        if any(total % 2 for total in totals):
            x = F.pad(x, [count for total in reversed(totals) for count in (0, total % 2)])
        return x, [total // 2 for total in totals]

    def _arguments(
        self, x: Any, weight: Any, bias: Any, *given: Any
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """An operator's tensors and geometry. It checks what a trace needs, and the library the rest."""
        stride, padding, output_padding, groups, dilation = given
        rank = self.axes + 2
        if x.ndim not in (rank - 1, rank) or weight.ndim != rank:
            raise RuntimeError(
                f"{self.name}: x must have {rank - 1} or {rank} dimensions and weight {rank}, "
                f"but their shapes are {tuple(x.shape)} and {tuple(weight.shape)}"
            )
        stride, dilation = self.on_each_axis("stride", stride), self.on_each_axis("dilation", dilation)
        x, weight, bias = lowered(x, weight, bias)
        if isinstance(padding, str) and not self.is_transposed:
            x, padding = self._named_padding(x, weight, padding, stride, dilation)
        paddings = self.on_each_axis("padding", padding), self.on_each_axis("output_padding", output_padding)
        return (x, weight, bias), (stride, *paddings, groups, dilation)

    def convolve(
        self, *arguments: Any, activation: str | None = None, negative_slope: float = DEFAULT_SLOPE
    ) -> Tensor:
        activation = checked_activation(activation, negative_slope)
        x, padding = arguments[0], arguments[4]
        is_batched = x.ndim != self.axes + 1
        if (isinstance(padding, str) or not is_batched) and declines(self.name, arguments[:3]):
            return self.plain.stock(*arguments, activation)[0]
        tensors, geometry = self._arguments(*arguments)
        if is_batched:
            return self.plain(*tensors, *geometry, activation)[0]
        batch = tensors[0].unsqueeze(0), *tensors[1:]
        if needs_gradient(*tensors):  # stock saves the activation's tensor without the batch
            return activate(self.plain(*batch, *geometry, None)[0].squeeze(0), activation)
        (output,) = self.plain(*batch, *geometry, activation)
        return unviewed(output, output.shape[1:])

    def convolve_with_shortcut(
        self, arguments: Sequence[Any], others: Sequence[Any], eps: float, activation: Any
    ) -> Tensor:
        """Of a batch. `others` are a residual, and a BatchNorm's mean, variance, weight and bias."""
        tensors, geometry = self._arguments(*arguments)
        return self.with_shortcut(*tensors, *others, *geometry, float(eps), activation)[0]

    def convolve_and_normalize(self, arguments: Sequence[Any], *norm: Any) -> Tensor:
        """Of a batch. `norm` is a GroupNorm's weight, bias, groups and eps, and its two activations."""
        tensors, geometry = self._arguments(*arguments)
        parameters, options = norm_arguments(arguments[0], *norm)
        return self.with_group_norm(*tensors, *parameters, *geometry, *options)[0]

    def convolve_and_normalize_instances(
        self, arguments: Sequence[Any], weight: Any, bias: Any, eps: float, activation: Any
    ) -> Tensor:
        """Of a batch. Without gradients, the convolution may gather the InstanceNorm's moments."""
        tensors, geometry = self._arguments(*arguments)
        x, kernel = tensors[:2]
        is_fusable = (
            x.is_contiguous() and kernel.is_contiguous() and not needs_gradient(*tensors, weight, bias)
        )
        sizes = self.kind.output_sizes(x, kernel, geometry) if is_fusable else []
        if (
            is_fusable
            and any(size > 1 for size in sizes[2:])
            and inspect((*tensors, weight, bias))[0] is None
        ):
            options = sizes[1], float(eps), None, activation, False
            return self.with_group_norm(*tensors, weight, bias, *geometry, *options)[0]
        return instance_norm(
            self.plain(*tensors, *geometry, None)[0], weight, bias, eps, activation=activation
        )


CONV1D, CONV2D, CONV3D = (Convolution(axes, is_transposed=False) for axes in (1, 2, 3))
TRANSPOSE1D, TRANSPOSE2D, TRANSPOSE3D = (Convolution(axes, is_transposed=True) for axes in (1, 2, 3))
CONVOLUTIONS = {each.name: each for each in (CONV1D, CONV2D, CONV3D, TRANSPOSE1D, TRANSPOSE2D, TRANSPOSE3D)}


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(torch.nn.functional.conv1d(...))`"""
    return CONV1D.convolve(
        x,
        weight,
        bias,
        stride,
        padding,
        0,
        groups,
        dilation,
        activation=activation,
        negative_slope=negative_slope,
    )


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(torch.nn.functional.conv2d(...))`"""
    return CONV2D.convolve(
        x,
        weight,
        bias,
        stride,
        padding,
        0,
        groups,
        dilation,
        activation=activation,
        negative_slope=negative_slope,
    )


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(torch.nn.functional.conv3d(...))`"""
    return CONV3D.convolve(
        x,
        weight,
        bias,
        stride,
        padding,
        0,
        groups,
        dilation,
        activation=activation,
        negative_slope=negative_slope,
    )


def conv_transpose1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(torch.nn.functional.conv_transpose1d(...))`"""
    geometry = stride, padding, output_padding, groups, dilation
    return TRANSPOSE1D.convolve(
        x, weight, bias, *geometry, activation=activation, negative_slope=negative_slope
    )


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(torch.nn.functional.conv_transpose2d(...))`"""
    geometry = stride, padding, output_padding, groups, dilation
    return TRANSPOSE2D.convolve(
        x, weight, bias, *geometry, activation=activation, negative_slope=negative_slope
    )


def conv_transpose3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(torch.nn.functional.conv_transpose3d(...))`"""
    geometry = stride, padding, output_padding, groups, dilation
    return TRANSPOSE3D.convolve(
        x, weight, bias, *geometry, activation=activation, negative_slope=negative_slope
    )


def conv_transpose2d_group_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    num_groups: int,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    pre_activation: ActivationName | None = None,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(group_norm(pre_activation(conv_transpose2d(x))))` for a batch (N, C, H, W).

    `groups` belongs to the convolution and `num_groups` to the norm. channels_last is kept through the norm.
    """
    if x.ndim != 4:
        raise RuntimeError(
            f"conv_transpose2d_group_norm: x must be (N, C, H, W), but has shape {tuple(x.shape)}"
        )
    arguments = x, weight, bias, stride, padding, output_padding, groups, dilation
    return TRANSPOSE2D.convolve_and_normalize(
        arguments, norm_weight, norm_bias, num_groups, eps, pre_activation, activation, negative_slope
    )
