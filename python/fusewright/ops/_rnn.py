"""Single Elman steps, and `vanilla_rnn`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._native import extension
from fusewright._observers import are_saves_hooked
from fusewright._precision import lowered
from fusewright.ops._activation import activate
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._epilogue_backward import epilogue_gradients
from fusewright.ops._linear import Factors, project, projection
from fusewright.ops._operation import (
    BRIEF,
    Form,
    Operation,
    is_brief_under_autocast,
    needs_gradient,
    new_with_width,
)
from fusewright.ops._profile import Product
from fusewright.ops._rnn_layer import rnn_layer


class _Cell(Operation):
    name = "rnn_cell"

    def stock(self, *args: Any) -> Results:
        *tensors, nonlinearity = args
        return ((torch.rnn_tanh_cell if nonlinearity == "tanh" else torch.rnn_relu_cell)(*tensors),)

    def is_brief(self, x: Tensor, hidden: Tensor, weight_ih: Tensor, weight_hh: Tensor, *rest: Any) -> bool:
        return extension.is_brief(x, weight_ih) and extension.is_brief(hidden, weight_hh)

    def fake(self, x: Tensor, hidden: Tensor, *rest: Any) -> Results:
        return (x.new_empty(hidden.shape),)

    def products(self, x: Tensor, hidden: Tensor, *rest: Any) -> Iterable[Product]:
        return projection(hidden.shape, rest[1], rest[3]), projection(x.shape, rest[0], rest[2])

    def training_form(self, *args: Any) -> Form:
        return self, args

    def in_steps(self, x: Tensor, hidden: Tensor, *rest: Any) -> Results:
        weight_ih, weight_hh, bias_ih, bias_hh, nonlinearity = rest
        if x.ndim != 2 or hidden.shape != (x.shape[0], *weight_ih.shape[:1]):  # the sum would broadcast
            return super().in_steps(x, hidden, *rest)
        return (activate(project(hidden, weight_hh, bias_hh) + project(x, weight_ih, bias_ih), nonlinearity),)

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        # Each factor is needed for the gradient of the other.
        factors = [tensor if needs[i ^ 2] else None for i, tensor in enumerate(args[:4])]
        return (*factors, results[0]), (Factors.of(*args[0:3:2]), Factors.of(*args[1:4:2]), args[-1])

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        (of_input, of_state, nonlinearity), (grad,) = facts, grads
        assert grad is not None
        grad, grad_bias = epilogue_gradients(grad, saved.pop(), nonlinearity, 1.0, True, needs[4] or needs[5])
        x, hidden, weight_ih, weight_hh = saved
        grad_x, grad_ih = of_input.gradients(x, weight_ih, grad, needs[0:3:2])
        grad_hidden, grad_hh = of_state.gradients(hidden, weight_hh, grad, needs[1:4:2])
        return grad_x, grad_hidden, grad_ih, grad_hh, *(grad_bias if need else None for need in needs[4:])


Layer = Callable[[Tensor], Tensor]


def step_by_step(x: Tensor, hidden: Tensor, i2h: Layer, h2o: Layer) -> tuple[Tensor, Tensor]:
    """`vanilla_rnn` on any two linear layers."""
    outputs = []
    for step in x.unbind(0) if x.ndim == 3 else (x,):
        hidden = torch.tanh(i2h(torch.cat((step, hidden), dim=1)))
        outputs.append(h2o(hidden))
    return torch.stack(outputs) if x.ndim == 3 else outputs[0], hidden


class _Vanilla(Operation):
    name = "vanilla_rnn"

    def stock(self, x: Tensor, hidden: Tensor, *parameters: Any) -> Results:
        i2h, h2o = parameters[:2], parameters[2:]
        return step_by_step(x, hidden, lambda rows: F.linear(rows, *i2h), lambda rows: F.linear(rows, *h2o))

    def fake(
        self, x: Tensor, hidden: Tensor, i2h_weight: Tensor, i2h_bias: Any, h2o_weight: Tensor, h2o_bias: Any
    ) -> Results:
        return new_with_width(x, h2o_weight.shape[0]), x.new_empty(hidden.shape)

    def products(self, x: Tensor, hidden: Tensor, *parameters: Any) -> Iterable[Product]:
        layers = parameters[:2], parameters[2:]
        return [projection((*x.shape[:-1], *weight.shape[1:]), weight, bias) for weight, bias in layers]

    def training_form(self, x: Tensor, hidden: Tensor, i2h_weight: Tensor, *rest: Any) -> Form | None:
        """Only arguments that do not fit stay whole, for the library to name."""
        fits = (
            hidden.ndim == 2
            and (hidden.shape[0], hidden.dtype) == (x.shape[-2], x.dtype)
            and i2h_weight.shape == (hidden.shape[1], x.shape[-1] + hidden.shape[1])
        )
        return None if fits else (self, (x, hidden, i2h_weight, *rest))

    def in_steps(self, x: Tensor, hidden: Tensor, *parameters: Any) -> Results:
        (weight, bias), h2o = parameters[:2], parameters[2:]
        if are_saves_hooked():
            return step_by_step(
                x, hidden, lambda rows: project(rows, weight, bias), lambda rows: project(rows, *h2o)
            )
        if x.ndim == 2:  # one product, so that the weight's gradient need not be joined from two
            hidden = project(torch.cat((x, hidden), 1), weight, bias, "tanh")
            return project(hidden, *h2o), hidden
        if weight.requires_grad:  # stock saves joined copies, so the caller may still write to these
            x, hidden = x.clone(), hidden.clone()
        weights, options = weight.split((x.shape[-1], hidden.shape[1]), 1), ("tanh", False, None, x.shape[1])
        states, last = rnn_layer(x, hidden.unsqueeze(0), *weights, bias, *(None,) * 5, *options)
        return project(states, *h2o), last.squeeze(0)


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
        batch = x.unsqueeze(0), hidden.unsqueeze(0), weight_ih, weight_hh, bias_ih, bias_hh
        return rnn_cell(*batch, nonlinearity=nonlinearity).squeeze(0)
    tensors = x, hidden, weight_ih, weight_hh, bias_ih, bias_hh
    if is_brief_under_autocast(x, weight_ih) and is_brief_under_autocast(hidden, weight_hh):
        return _cell.on_stock(BRIEF, (*tensors, nonlinearity))[0]
    return _cell(*lowered(*tensors), nonlinearity)[0]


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
    if torch.is_autocast_enabled() and needs_gradient(x):
        # As by stock's `cat`, so that the gradient is no view of the joined one.
        x = x.to(torch.promote_types(x.dtype, hidden.dtype))
    output, hidden = _vanilla(*lowered(x, hidden, i2h_weight, i2h_bias, h2o_weight, h2o_bias))
    return output, hidden
