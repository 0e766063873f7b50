"""Blocks that run as one operation. Each holds ordinary children, and calls them once they are altered."""

import torch
from torch import Tensor, nn

from fusewright.nn._children import is_plain
from fusewright.nn._conv import ConvTranspose2d, arguments_of
from fusewright.nn._drop_in import GroupNorm, Linear
from fusewright.ops._activation import DEFAULT_SLOPE, ActivationName, checked_activation, stock_activation
from fusewright.ops._conv import conv_transpose2d_group_norm
from fusewright.ops._group_norm import group_norm
from fusewright.ops._linear import linear, scaled
from fusewright.ops._rnn import step_by_step, vanilla_rnn
from fusewright.ops._stock_norm import in_format_of

_Device = torch.device | str | int | None
_Size = int | tuple[int, int]


class LinearActivation(nn.Module):
    """`activation(linear(x)) * scale`"""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        activation: ActivationName | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        scale: float = 1.0,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.linear = Linear(in_features, out_features, bias, device=device, dtype=dtype)
        self.activation = checked_activation(activation, negative_slope)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        if not is_plain(self.linear, nn.Linear):
            return scaled(stock_activation(self.linear(x), self.activation), self.scale)
        return linear(x, self.linear.weight, self.linear.bias, activation=self.activation, scale=self.scale)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, scale={self.scale}"


class _AroundNorm(nn.Module):
    norm: GroupNorm

    def __init__(
        self, pre_activation: ActivationName | None, activation: ActivationName | None, negative_slope: float
    ) -> None:
        super().__init__()
        self.pre_activation = checked_activation(pre_activation, negative_slope, "pre_activation")
        self.activation = checked_activation(activation, negative_slope)

    def _call_norm(self, x: Tensor) -> Tensor:
        normed = self.norm(stock_activation(x, self.pre_activation))
        return stock_activation(in_format_of(x, normed) if normed.ndim == x.ndim else normed, self.activation)

    def extra_repr(self) -> str:
        return f"pre_activation={self.pre_activation!r}, activation={self.activation!r}"


class GroupNormActivation(_AroundNorm):
    """`activation(norm(pre_activation(x)))`"""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        pre_activation: ActivationName | None = None,
        activation: ActivationName | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(pre_activation, activation, negative_slope)
        self.norm = GroupNorm(num_groups, num_channels, eps, affine, device=device, dtype=dtype)

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        if not is_plain(norm, nn.GroupNorm):
            return self._call_norm(x)
        return group_norm(
            x,
            norm.num_groups,
            norm.weight,
            norm.bias,
            norm.eps,
            pre_activation=self.pre_activation,
            activation=self.activation,
        )


class ConvTranspose2dGroupNorm(_AroundNorm):
    """`activation(norm(pre_activation(conv(x))))`"""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        stride: _Size = 1,
        padding: _Size = 0,
        output_padding: _Size = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: _Size = 1,
        *,
        num_groups: int,
        eps: float = 1e-5,
        affine: bool = True,
        pre_activation: ActivationName | None = None,
        activation: ActivationName | None = None,
        negative_slope: float = DEFAULT_SLOPE,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(pre_activation, activation, negative_slope)
        self.conv = ConvTranspose2d(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            output_padding,
            groups,
            bias,
            dilation,
            device=device,
            dtype=dtype,
        )
        self.norm = GroupNorm(num_groups, out_channels, eps, affine, device=device, dtype=dtype)

    def forward(self, x: Tensor, output_size: list[int] | None = None) -> Tensor:
        conv, norm = self.conv, self.norm
        if not (is_plain(conv, nn.ConvTranspose2d) and is_plain(norm, nn.GroupNorm)):
            return self._call_norm(conv(x) if output_size is None else conv(x, output_size))
        return conv_transpose2d_group_norm(
            *arguments_of(conv, x, output_size),
            num_groups=norm.num_groups,
            norm_weight=norm.weight,
            norm_bias=norm.bias,
            eps=norm.eps,
            pre_activation=self.pre_activation,
            activation=self.activation,
        )


class VanillaRNN(nn.Module):
    """`hidden = tanh(i2h(cat(x, hidden)))`, then `output = h2o(hidden)`, for one step or a sequence."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        output_size: int,
        bias: bool = True,
        *,
        device: _Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.i2h = Linear(input_size + hidden_size, hidden_size, bias, device=device, dtype=dtype)
        self.h2o = Linear(hidden_size, output_size, bias, device=device, dtype=dtype)

    def forward(self, x: Tensor, hidden: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Takes `x` as (B, I) or (T, B, I), and returns `(output, hidden)`. `hidden` defaults to zeros."""
        if hidden is None:
            hidden = x.new_zeros((*x.shape[-2:-1], self.hidden_size))
        i2h, h2o = self.i2h, self.h2o
        if is_plain(i2h, nn.Linear) and is_plain(h2o, nn.Linear):
            return vanilla_rnn(x, hidden, i2h.weight, i2h.bias, h2o.weight, h2o.bias)
        return step_by_step(x, hidden, i2h, h2o)
