"""Subclasses that compute exactly what their parents do, with the same arguments and state_dict.

They name their parent's `forward`, and not `super`: someone may have kept a bound one of ours, to call after
`unswap` has given its module the parent's class back.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from fusewright._native import stock_operands
from fusewright._observers import observer
from fusewright._routing import inspect
from fusewright._watching import admit_stock
from fusewright.nn._patches import is_patched
from fusewright.ops._activation import gelu, silu, stock_activation
from fusewright.ops._group_norm import group_norm
from fusewright.ops._linear import linear
from fusewright.ops._rnn import rnn_cell
from fusewright.ops._stock_habits import stock_format, stock_saves_a_copy


def is_stocks(module: nn.Module, ours: Any, op: str | None = None) -> bool:
    """Whether the parent's `forward` takes a call. Give `op` if that differs from the function's spelling."""
    if is_patched(ours.__base__) or not isinstance(module, ours):
        return True
    if op is not None and (reason := observer()):
        admit_stock(op, reason)
        return True
    return False


class GELU(nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        if is_stocks(self, GELU):
            return nn.GELU.forward(self, input)
        return gelu(input, self.approximate)  # type: ignore[arg-type]  # torch's attribute is any string


class SiLU(nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        # Our operations never write an input.
        return nn.SiLU.forward(self, input) if self.inplace or is_stocks(self, SiLU) else silu(input)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if is_patched(nn.Linear) or not isinstance(self, Linear):  # `is_stocks`, for one call less
            return nn.Linear.forward(self, input)
        if (
            not is_dynamo_compiling()
            and type(self) is Linear
            and (operands := stock_operands(self, input, False))
        ):
            return F.linear(input, *operands)
        return linear(input, self.weight, self.bias)


SWAP_MARK = "_fusewright_swap"
"""The attribute in which `swap` leaves a dict on each leaf that it takes. Pickles store it."""


def keeps_channels_last(norm: nn.Module) -> bool:
    return SWAP_MARK in norm.__dict__ and bool(getattr(norm, SWAP_MARK)["keep_channels_last"])


def is_left_to_compiler(layer: nn.Module) -> bool:
    """Inductor runs norms and 2-D convolutions in channels_last, and would copy to and from ours."""
    return is_compiling() and SWAP_MARK in layer.__dict__ and not keeps_channels_last(layer)


def in_norms_format(norm: nn.Module, x: Tensor) -> Tensor:
    """Laid out as stock's result would be, since a later `.view` may rely on that."""
    return (
        x if x.is_contiguous() or keeps_channels_last(norm) else x.contiguous(memory_format=stock_format(x))
    )


def run_norm(norm: Any, x: Tensor, before: Any = None, after: Any = None) -> Tensor:
    """A norm module between two activations."""
    weight, bias = norm.weight, norm.bias
    arguments = norm.num_groups, weight, bias, norm.eps
    if x.is_contiguous() or keeps_channels_last(norm):
        return group_norm(x, *arguments, pre_activation=before, activation=after)
    reason, is_traced, trains = inspect((x, weight, bias))
    if reason or is_traced:  # stock lays its result out for itself
        if reason:
            admit_stock("group_norm", reason)
        return stock_activation(F.group_norm(stock_activation(x, before), *arguments), after)
    if not trains or (before is None and stock_saves_a_copy(x)):
        x = in_norms_format(norm, x)
    return in_norms_format(norm, group_norm(x, *arguments, pre_activation=before, activation=after))


class GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        if is_stocks(self, GroupNorm) or is_left_to_compiler(self):
            return nn.GroupNorm.forward(self, input)
        return run_norm(self, input)


class RNNCell(nn.RNNCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        if is_stocks(self, RNNCell, "rnn_cell"):
            return nn.RNNCell.forward(self, input, hx)
        if input.ndim not in (1, 2) or (hx is not None and hx.ndim != input.ndim):
            return super().forward(input, hx)  # for its error messages
        if hx is None:
            hx = input.new_zeros((*input.shape[:-1], self.hidden_size))
        parameters = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        return rnn_cell(input, hx, *parameters, nonlinearity=self.nonlinearity)
