"""`linear` with its epilogue."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._native import extension
from fusewright._precision import lowered
from fusewright._routing import skips_routing
from fusewright.ops._activation import (
    DEFAULT_SLOPE,
    ActivationName,
    activate,
    checked_activation,
    saves_output,
    stock_activation,
)
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._epilogue_backward import bias_gradient, epilogue_gradients
from fusewright.ops._matmul import is_column_major, left_gradient, product, right_gradient
from fusewright.ops._operation import BRIEF, Form, Operation, is_brief_under_autocast, new_with_width
from fusewright.ops._profile import Product


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1.0 else x * scale


def as_rows(x: Tensor) -> Tensor:
    """`x` as a matrix, which is a view wherever its strides allow."""
    # Batched gradients have no `flatten`.
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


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


def projection(shape: Sequence[int], weight: Tensor, bias: Tensor | None) -> Product:
    """The product in `F.linear` of an input of that shape."""
    return Product((math.prod(shape[:-1]), *shape[-1:]), weight.shape[::-1], bias is not None)


class Factors(NamedTuple):
    """What the gradients of `x @ weight.T` need to know of a factor that was not saved."""

    shape: torch.Size
    is_weight_by_columns: bool

    @classmethod
    def of(cls, x: Tensor, weight: Tensor) -> "Factors":
        return cls(x.shape, is_column_major(weight))

    def gradients(self, x: Any, weight: Any, grad: Tensor, needs: Sequence[bool]) -> Gradients:
        """Those of `x` and `weight`, given that of the product as a matrix."""
        return (
            product(grad, weight).view(self.shape) if needs[0] else None,
            right_gradient(grad, as_rows(x), self.is_weight_by_columns) if needs[1] else None,
        )


class _Addmm(Operation):
    """`linear` with a bias and matrices, in the form in which stock saves it."""

    name = "linear"
    body = "addmm"

    def stock(self, a: Tensor, b: Tensor, bias: Tensor) -> Results:
        return (torch.addmm(bias, a, b),)

    def is_brief(self, a: Tensor, b: Tensor, bias: Tensor) -> bool:
        return extension.is_brief(a, b)

    def products(self, a: Tensor, b: Tensor, bias: Tensor) -> Iterable[Product]:
        return [Product(a.shape, b.shape, has_bias=True)]

    def saves_as_stock(self, *args: Any) -> bool:
        return True

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        a, b, _ = args
        return (a if needs[1] else None, b if needs[0] else None), (is_column_major(a), is_column_major(b))

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        (a, b), (grad,) = saved, grads
        return (
            left_gradient(grad, b, facts[0]) if needs[0] else None,
            right_gradient(a, grad, facts[1]) if needs[1] else None,
            bias_gradient(grad) if needs[2] else None,
        )


class _Linear(Operation):
    name = "linear"

    def stock(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, scale: float
    ) -> Results:
        pre_activation = F.linear(x, weight, bias)
        return (scaled(stock_activation(pre_activation, activation), scale), pre_activation)[
            : self.result_count
        ]

    def obstacle(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> str | None:
        return projection_obstacle(x, weight, bias)

    def is_brief(self, x: Tensor, weight: Tensor, *rest: Any) -> bool:
        return extension.is_brief(x, weight)

    def fake(self, x: Tensor, weight: Tensor, *rest: Any) -> Results:
        return tuple(new_with_width(x, weight.shape[0]) for _ in range(self.result_count))

    def products(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Iterable[Product]:
        return [projection(x.shape, weight, bias)]

    def training_form(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, scale: float
    ) -> Form:
        suffices = activation is None or (saves_output(activation) and scale == 1.0)
        return self if suffices else _linear_training, (evenly_spaced(x), weight, bias, activation, scale)

    def in_steps(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, scale: float
    ) -> Results:
        if bias is None and x.ndim > 1:
            pre_activation = product(x, weight.t())
        elif bias is not None and x.ndim == 2:
            (pre_activation,) = _addmm(x, weight.t(), bias)
        elif bias is not None and x.is_contiguous() and bias.is_contiguous():
            pre_activation = _addmm(as_rows(x), weight.t(), bias)[0].view(*x.shape[:-1], weight.shape[0])
        else:  # here stock's way depends on its version and on the environment
            return super().in_steps(x, weight, bias, activation, scale)
        return (scaled(activate(pre_activation, activation), scale), pre_activation)[: self.result_count]

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        x, weight, _, activation, scale = args
        kept = None if activation is None else results[-1]
        facts = Factors.of(x, weight), activation, scale
        return (x if needs[1] else None, weight if needs[0] else None, kept), facts

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        kept, (x, weight), (factors, activation, scale) = saved.pop(), saved, facts
        grad, grad_pre_activation = (*grads, None)[:2]
        grad_bias = None
        if grad is not None:
            kept, is_output = None if kept is None else as_rows(kept), self.result_count == 1
            grad, grad_bias = epilogue_gradients(as_rows(grad), kept, activation, scale, is_output, needs[2])
        del kept
        if grad_pre_activation is not None:  # only a second derivative comes this way
            grad = as_rows(grad_pre_activation) if grad is None else grad + as_rows(grad_pre_activation)
            grad_bias = grad.sum(0) if needs[2] else None
        return *factors.gradients(x, weight, grad, needs), grad_bias


class _LinearTraining(_Linear):
    """Also returns the pre-activation, which backward needs."""

    name = "linear_training"


_addmm, _linear, _linear_training = _Addmm(), _Linear(), _LinearTraining()


def project(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
    """`linear` as a step of another operation, whose operands are already lowered."""
    return _linear(x, weight, bias, activation, 1.0)[0]


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
    scale: float = 1.0,
) -> Tensor:
    """`activation(x @ weight.T + bias) * scale`, with everything after the product done in its epilogue.

    `weight` is (out_features, in_features), and may be a transposed view.
    """
    if not isinstance(scale, (int, float)):
        raise TypeError(f"linear: scale must be a number, but is a {type(scale).__name__}")
    if activation is None and scale == 1.0 and skips_routing(x):
        return F.linear(x, weight, bias)
    activation = checked_activation(activation, negative_slope)
    if is_brief_under_autocast(x, weight):
        return _linear.on_stock(BRIEF, (x, weight, bias, activation, scale))[0]
    return _linear(*lowered(x, weight, bias), activation, float(scale))[0]
