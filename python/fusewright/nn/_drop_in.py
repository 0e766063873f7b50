"""Subclasses that compute exactly what their parents do, with the same arguments and state_dict."""

from torch import Tensor, nn

from fusewright.ops._activation import gelu, silu
from fusewright.ops._conv_transpose import conv_transpose2d
from fusewright.ops._group_norm import group_norm
from fusewright.ops._linear import linear
from fusewright.ops._rnn import rnn_cell


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        return gelu(input, self.approximate)


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if self.inplace else silu(input)  # our operations never write an input


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        # On CUDA the parent's result is always contiguous, and a later `.view` may rely on that.
        x = input.contiguous() if input.is_cuda else input
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


def output_padding_for(conv: nn.ConvTranspose2d, x: Tensor, output_size: list[int] | None) -> list[int]:
    assert not isinstance(conv.padding, str)  # transposed convolutions have no named padding
    return conv._output_padding(
        x, output_size, list(conv.stride), list(conv.padding), list(conv.kernel_size), 2, list(conv.dilation)
    )


class ConvTranspose2d(nn.ConvTranspose2d):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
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
        if input.ndim not in (1, 2) or (hx is not None and hx.ndim != input.ndim):
            return super().forward(input, hx)  # for its error messages
        if hx is None:
            hx = input.new_zeros((*input.shape[:-1], self.hidden_size))
        parameters = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return rnn_cell(input, hx, *parameters, nonlinearity=self.nonlinearity)
