"""`linear` with its epilogue, and that epilogue's gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._native import extension
from fusewright._precision import lowered, matmul_allows_tf32
from fusewright._speed import product_advantage, skips_routing
from fusewright.ops._activation import CODES, ActivationName, check_activation, stock_activation
from fusewright.ops._epilogue_backward import SLOPE_FROM_OUTPUT, epilogue_gradients
from fusewright.ops._matmul import product, right_gradient
from fusewright.ops._operation import Gradients, Operation, Results, needs_gradient, new_with_width

_ARGUMENTS = "(Tensor x, Tensor weight, Tensor? bias, str? activation, float scale)"


def _slope_is_in_output(activation: str | None, scale: float) -> bool:
    return activation in SLOPE_FROM_OUTPUT and scale == 1.0


def _finish(pre_activation: Tensor, activation: str | None, scale: float) -> Tensor:
    output = stock_activation(pre_activation, activation)
    return output if scale == 1.0 else output * scale


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix, which is a view wherever its strides allow."""
    return x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)


def evenly_spaced(x: Tensor) -> Tensor:
    """`x` with one stride between all its rows: one product, even after a copy, beats many thin ones."""
    return x if x.ndim <= 2 or x.is_contiguous() else as_rows(x).view(x.shape)


def projection_obstacle(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """The rare forms of `F.linear` that the kernels do not take."""
    if x.ndim == 0 or weight.ndim != 2:
        return "x is a scalar, or a weight is not a matrix"
    if bias is not None and (bias.ndim != 1 or (bias.shape[0] == 1 and weight.shape[0] != 1)):
        return "a bias is broadcast"
    return None


def weight_gradients(x: Tensor, weight: Tensor, grad: Tensor, needs: Sequence[bool]) -> Gradients:
    """The gradients of `x` and `weight` in `x @ weight.T`, given that of the product as a matrix."""
    return (
        product(grad, weight).view(x.shape) if needs[0] else None,
        right_gradient(as_rows(x), grad, weight.T).T if needs[1] else None,
    )


class _Linear(Operation):
    name = "linear"
    schema = _ARGUMENTS + " -> Tensor"

    def stock(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, scale: float
    ) -> Results:
        return (_finish(F.linear(x, weight, bias), activation, scale),)

    def obstacle(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> str | None:
        return projection_obstacle(x, weight, bias)

    def stock_advantage(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, scale: float
    ) -> str | None:
        return product_advantage(x, weight, "none" if activation is None and scale == 1.0 else "activation")

    def allocate(self, x: Tensor, weight: Tensor, *rest: Any) -> Results:
        return (new_with_width(x, weight.shape[0]),)

    def launch(
        self,
        output: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        activation: str | None,
        scale: float,
        kept: Tensor | None = None,
    ) -> None:
        extension.linear(
            output, kept, evenly_spaced(x), weight, bias, CODES[activation], scale, matmul_allows_tf32()
        )

    def saved(self, args: Sequence[Any], results: Results) -> Sequence[Tensor | None]:
        return (*args[:3], results[0] if _slope_is_in_output(*args[3:]) else None)

    def backward(
        self, saved: Sequence[Any], options: Sequence[Any], needs: Sequence[bool], grads: Gradients
    ) -> Gradients:
        (x, weight, bias, kept), (activation, scale) = saved, options
        grad, grad_pre_activation = (*grads, None)[:2]
        grad_bias = None
        if grad is not None:
            is_output = _slope_is_in_output(activation, scale)
            if kept is None and activation is not None:  # a program that was exported for inference
                kept = _linear(x, weight, bias, None, 1.0)[0]
            kept = None if kept is None else as_rows(kept)
            grad, grad_bias = epilogue_gradients(as_rows(grad), kept, activation, scale, is_output, needs[2])
        if grad_pre_activation is not None:  # only a second derivative comes this way
            grad = as_rows(grad_pre_activation) if grad is None else grad + as_rows(grad_pre_activation)
            grad_bias = grad.sum(0) if needs[2] else None
        assert grad is not None
        return *weight_gradients(x, weight, grad, needs), grad_bias


class _LinearTraining(_Linear):
    """Also returns the pre-activation, which backward needs."""

    name = "linear_training"
    schema = _ARGUMENTS + " -> (Tensor, Tensor)"

    def stock(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, scale: float
    ) -> Results:
        pre_activation = F.linear(x, weight, bias)
        return _finish(pre_activation, activation, scale), pre_activation

    def allocate(self, x: Tensor, weight: Tensor, *rest: Any) -> Results:
        (output,) = super().allocate(x, weight)
        return output, torch.empty_like(output)

    def launch(self, *args: Any) -> None:
        output, pre_activation, x, weight, bias, activation, scale = args
        super().launch(output, x, weight, bias, activation, scale, pre_activation)

    def saved(self, args: Sequence[Any], results: Results) -> Sequence[Tensor | None]:
        return (*args[:3], results[1])


_linear, _linear_training = _Linear(), _LinearTraining()


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationName | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`activation(x @ weight.T + bias) * scale`, with everything after the product done in its epilogue.

    `weight` is (out_features, in_features), and may be a transposed view.
    """
    if not isinstance(scale, (int, float)):
        raise TypeError(f"linear: scale must be a number, but is a {type(scale).__name__}")
    if activation is None and scale == 1.0 and skips_routing(x):
        return F.linear(x, weight, bias)
    check_activation(activation)
    keeps_pre_activation = (
        activation is not None
        and needs_gradient(x, weight, bias)
        and not _slope_is_in_output(activation, scale)
    )
    operation = _linear_training if keeps_pre_activation else _linear
    return operation(*lowered(x, weight, bias), activation, float(scale))[0]
