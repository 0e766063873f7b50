"""Single Elman steps, and `vanilla_rnn`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from fusewright._native import extension
from fusewright._precision import lowered, matmul_allows_tf32
from fusewright._routing import is_plain_inference
from fusewright._speed import step_advantage
from fusewright.ops._activation import CODES
from fusewright.ops._epilogue_backward import epilogue_gradients
from fusewright.ops._linear import linear, weight_gradients
from fusewright.ops._operation import (
    Gradients,
    Operation,
    Results,
    differentiate,
    new_with_width,
    trains_on_gpu,
)
from fusewright.ops._rnn_layer import rnn_layer


def _new_state(x: Tensor, hidden: Tensor) -> Tensor:
    return x.new_empty(*hidden.shape or (0,))  # a scalar is left for the library to refuse


class _Cell(Operation):
    name = "rnn_cell"
    schema = (
        "(Tensor x, Tensor hidden, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
        "str nonlinearity) -> Tensor"
    )

    def stock(self, *args: Any) -> Results:
        *tensors, nonlinearity = args
        return ((torch.rnn_tanh_cell if nonlinearity == "tanh" else torch.rnn_relu_cell)(*tensors),)

    def stock_advantage(
        self, x: Tensor, hidden: Tensor, _: Tensor, weight_hh: Tensor, *rest: Any
    ) -> str | None:
        return step_advantage(hidden, weight_hh)

    def allocate(self, x: Tensor, hidden: Tensor, *rest: Any) -> Results:
        return (_new_state(x, hidden),)

    def launch(self, *args: Any) -> None:
        extension.rnn_cell(*args[:-1], CODES[args[-1]], matmul_allows_tf32())

    def saved(self, args: Sequence[Any], results: Results) -> Sequence[Tensor | None]:
        return *args[:4], results[0]

    def backward(
        self, saved: Sequence[Any], options: Sequence[Any], needs: Sequence[bool], grads: Gradients
    ) -> Gradients:
        (x, hidden, weight_ih, weight_hh, state), (grad,) = saved, grads
        assert grad is not None
        grad, grad_bias = epilogue_gradients(grad, state, options[0], 1.0, True, needs[4] or needs[5])
        grad_x, grad_ih = weight_gradients(x, weight_ih, grad, needs[0:3:2])
        grad_hidden, grad_hh = weight_gradients(hidden, weight_hh, grad, needs[1:4:2])
        return grad_x, grad_hidden, grad_ih, grad_hh, *(grad_bias if need else None for need in needs[4:])


def _recur_then_read_out(
    x: Tensor, hidden: Tensor, i2h_weight: Tensor, i2h_bias: Tensor | None, *h2o: Any
) -> Results:
    """The training form of `vanilla_rnn`, which keeps the states."""
    if x.ndim == 2:  # one product, so that the weight's gradient need not be joined from two
        states = last = linear(torch.cat((x, hidden), 1), i2h_weight, i2h_bias, activation="tanh")
    else:
        weights = i2h_weight.split((x.shape[-1], hidden.shape[1]), 1)
        options = "tanh", False, None, x.shape[1]
        states, last = rnn_layer(x, hidden.unsqueeze(0), *weights, i2h_bias, *(None,) * 5, *options)
        last = last.squeeze(0)
    return linear(states, *h2o), last


class _Vanilla(Operation):
    name = "vanilla_rnn"
    schema = (
        "(Tensor x, Tensor hidden, Tensor i2h_weight, Tensor? i2h_bias, Tensor h2o_weight, Tensor? h2o_bias)"
        " -> (Tensor, Tensor)"
    )

    def stock(
        self,
        x: Tensor,
        hidden: Tensor,
        i2h_weight: Tensor,
        i2h_bias: Tensor | None,
        h2o_weight: Tensor,
        h2o_bias: Tensor | None,
    ) -> Results:
        states = []
        for step in x.unbind(0) if x.ndim == 3 else (x,):
            hidden = torch.tanh(F.linear(torch.cat((step, hidden), dim=1), i2h_weight, i2h_bias))
            states.append(hidden)
        return F.linear(torch.stack(states) if x.ndim == 3 else hidden, h2o_weight, h2o_bias), hidden

    def stock_advantage(self, x: Tensor, hidden: Tensor, i2h_weight: Tensor, *rest: Any) -> str | None:
        return step_advantage(hidden, i2h_weight)

    def allocate(
        self, x: Tensor, hidden: Tensor, i2h_weight: Tensor, i2h_bias: Any, h2o_weight: Tensor, h2o_bias: Any
    ) -> Results:
        return new_with_width(x, h2o_weight.shape[0]), _new_state(x, hidden)

    def launch(self, *args: Any) -> None:
        extension.vanilla_rnn(*args, matmul_allows_tf32())

    def backward(
        self, saved: Sequence[Any], options: Sequence[Any], needs: Sequence[bool], grads: Gradients
    ) -> Gradients:
        """Only a program that was exported for inference comes this way."""
        return differentiate(_recur_then_read_out, saved, options, needs, grads)


_cell, _vanilla = _Cell(), _Vanilla()


def rnn_cell(
    x: Tensor,
    hidden: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
) -> Tensor:
    """The new hidden state of `torch.nn.RNNCell`, for a batch (B, I) or a single input (I,)."""
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"rnn_cell: nonlinearity must be 'tanh' or 'relu', but is {nonlinearity!r}")
    if x.ndim == 1 and hidden.ndim == 1:
        parameters = weight_ih, weight_hh, bias_ih, bias_hh
        return rnn_cell(x.unsqueeze(0), hidden.unsqueeze(0), *parameters, nonlinearity=nonlinearity).squeeze(
            0
        )
    return _cell(*lowered(x, hidden, weight_ih, weight_hh, bias_ih, bias_hh), nonlinearity)[0]


def vanilla_rnn(
    x: Tensor,
    hidden: Tensor,
    i2h_weight: Tensor,
    i2h_bias: Tensor | None,
    h2o_weight: Tensor,
    h2o_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns `(output, hidden)` after one step of `x` (B, I), or after each step of a sequence (T, B, I).

        hidden = tanh(cat(x, hidden) @ i2h_weight.T + i2h_bias)
        output = hidden @ h2o_weight.T + h2o_bias

    For a sequence, `output` is (T, B, O) and `hidden` is the last state.
    """
    if not (x.ndim == 2 or (x.ndim == 3 and x.shape[0] > 0)) or h2o_weight.ndim != 2:
        raise RuntimeError(
            "vanilla_rnn: x must be (B, I) or (T, B, I) with T > 0, and h2o_weight a matrix, "
            f"but their shapes are {tuple(x.shape)} and {tuple(h2o_weight.shape)}"
        )
    tensors: Any = lowered(x, hidden, i2h_weight, i2h_bias, h2o_weight, h2o_bias)
    if x.ndim == 2 and hidden.ndim == 2 and is_plain_inference(*tensors) and not _vanilla.rival(tensors):
        # The general path would add a fifth to the cost of so short a call.
        (batch, width), like = hidden.shape, tensors[0]
        output, new_hidden = like.new_empty(x.shape[0], h2o_weight.shape[0]), like.new_empty(batch, width)
        extension.vanilla_rnn(output, new_hidden, *tensors, matmul_allows_tf32())
        return output, new_hidden
    # Shapes that do not fit are left for the library to name.
    trains = (
        trains_on_gpu(*tensors)
        and hidden.ndim == 2
        and (hidden.shape[0], tensors[1].dtype) == (x.shape[-2], tensors[0].dtype)
        and i2h_weight.shape == (hidden.shape[1], x.shape[-1] + hidden.shape[1])
        and (is_compiling() or not _vanilla.rival(tensors))
    )
    output, hidden = (_recur_then_read_out if trains else _vanilla)(*tensors)
    return output, hidden
