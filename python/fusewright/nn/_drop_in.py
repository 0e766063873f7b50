"""Subclasses that compute exactly what their parents do, with the same arguments and state_dict."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from fusewright._speed import skips_routing
from fusewright.nn._patches import is_patched
from fusewright.ops._activation import gelu, silu
from fusewright.ops._conv_transpose import conv_transpose2d
from fusewright.ops._group_norm import group_norm
from fusewright.ops._linear import linear
from fusewright.ops._rnn import rnn_cell


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if is_patched(nn.GELU) else gelu(input, self.approximate)


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        # Our operations never write an input.
        return super().forward(input) if self.inplace or is_patched(nn.SiLU) else silu(input)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if is_patched(nn.Linear):
            return super().forward(input)
        return (F.linear if skips_routing(input) else linear)(input, self.weight, self.bias)


SWAP_MARK = "_fusewright_swap"
"""The attribute in which `swap` leaves a dict on each leaf that it takes. Pickles store it."""


def norm_input(norm: nn.Module, x: Tensor) -> Tensor:
    """On CUDA, stock's result is always contiguous, and a later `.view` may rely on that."""
    return x.contiguous() if x.is_cuda and not keeps_channels_last(norm) else x


def keeps_channels_last(norm: nn.Module) -> bool:
    return SWAP_MARK in norm.__dict__ and bool(getattr(norm, SWAP_MARK)["keep_channels_last"])


def is_left_to_compiler(norm: nn.Module) -> bool:
    """Inductor runs the convolutions around a norm in channels_last, and would copy to and from ours."""
    return is_compiling() and SWAP_MARK in norm.__dict__ and not keeps_channels_last(norm)


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if is_patched(nn.GroupNorm) or is_left_to_compiler(self):
            return super().forward(input)
        return group_norm(norm_input(self, input), self.num_groups, self.weight, self.bias, self.eps)


def output_padding_for(conv: nn.ConvTranspose2d, x: Tensor, output_size: list[int] | None) -> list[int]:
    assert not isinstance(conv.padding, str)  # transposed convolutions have no named padding
    return conv._output_padding(
        x, output_size, list(conv.stride), list(conv.padding), list(conv.kernel_size), 2, list(conv.dilation)
    )


class ConvTranspose2d(nn.ConvTranspose2d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if is_patched(nn.ConvTranspose2d):
            return super().forward(input) if output_size is None else super().forward(input, output_size)
        if self.padding_mode != "zeros" or isinstance(self.padding, str):
            return super().forward(input, output_size)  # for its error message
        output_padding = output_padding_for(self, input, output_size)
        return conv_transpose2d(
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            output_padding,
            self.groups,
            self.dilation,
        )


class RNNCell(nn.RNNCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_patched(nn.RNNCell):
            return super().forward(input, hx)
        if input.ndim not in (1, 2) or (hx is not None and hx.ndim != input.ndim):
            return super().forward(input, hx)  # for its error messages
        if hx is None:
            hx = input.new_zeros((*input.shape[:-1], self.hidden_size))
        parameters = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return rnn_cell(input, hx, *parameters, nonlinearity=self.nonlinearity)
