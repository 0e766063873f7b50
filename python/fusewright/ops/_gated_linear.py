"""The gated product of Llama's and T5's feed-forward blocks."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._native import extension
from fusewright._precision import lowered
from fusewright.ops._activation import (
    DEFAULT_SLOPE,
    ActivationName,
    activate,
    checked_activation,
    stock_activation,
)
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._epilogue_backward import gating_backward
from fusewright.ops._linear import Factors, as_rows, evenly_spaced, project, projection, projection_obstacle
from fusewright.ops._operation import (
    BRIEF,
    Form,
    Operation,
    is_brief_under_autocast,
    needs_gradient,
    new_with_width,
)
from fusewright.ops._profile import Product


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Of two new gradients, in place where autograd would add them so."""
    if first is None or second is None:
        return first if second is None else second
    return first + second if torch.is_grad_enabled() else first.add_(second)


class _GatedTraining(Operation):
    """Also returns the two products, which backward needs."""

    name = "gated_linear_training"

    def stock(
        self,
        x: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        gate_bias: Tensor | None,
        up_bias: Tensor | None,
        activation: str | None,
    ) -> Results:
        gate = F.linear(x, gate_weight, gate_bias)
        activated, up = stock_activation(gate, activation), F.linear(x, up_weight, up_bias)
        return (activated * up, gate, up)[: self.result_count]

    def obstacle(self, x: Tensor, gate_weight: Tensor, up_weight: Tensor, *rest: Any) -> str | None:
        return projection_obstacle(x, gate_weight, rest[0]) or projection_obstacle(x, up_weight, rest[1])

    def is_brief(self, x: Tensor, gate_weight: Tensor, *rest: Any) -> bool:
        return extension.is_brief(x, gate_weight)

    def fake(self, x: Tensor, gate_weight: Tensor, *rest: Any) -> Results:
        return tuple(new_with_width(x, gate_weight.shape[0]) for _ in range(self.result_count))

    def products(self, x: Tensor, *parameters: Any) -> Iterable[Product]:
        return [projection(x.shape, parameters[i], parameters[2 + i]) for i in range(2)]

    def training_form(self, x: Tensor, *rest: Any) -> Form | None:
        """Where only one product needs a gradient, stock may save less than both."""
        if needs_gradient(x, rest[0], rest[2]) and needs_gradient(x, rest[1], rest[3]):
            return _gated_training, (evenly_spaced(x), *rest)
        return None

    def in_steps(self, x: Tensor, *rest: Any) -> Results:
        gate_weight, up_weight, gate_bias, up_bias, activation = rest
        gate = project(x, gate_weight, gate_bias)
        activated, up = activate(gate, activation), project(x, up_weight, up_bias)
        return (activated * up, gate, up)[: self.result_count]

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        x, weights = args[0], args[1:3]
        tensors = x if needs[1] or needs[2] else None, *(weights if needs[0] else (None, None)), *results[1:]
        return tensors, ([Factors.of(x, weight) for weight in weights], args[5])

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        up, gate, (x, *weights), (factors, activation) = saved.pop(), saved.pop(), saved, facts
        grad = torch.zeros_like(gate) if grads[0] is None else grads[0]
        *grad_products, gate_sums, up_sums = gating_backward(
            as_rows(grad), as_rows(gate), as_rows(up), activation, needs[3] or needs[4]
        )
        del gate, up

        grad_x, grad_weights, grad_biases = None, [], []
        for i, direct in enumerate(grads[1:]):
            grad_product, grad_bias = grad_products.pop(0), (gate_sums, up_sums)[i]
            if direct is not None:  # only a second derivative comes this way
                grad_product = grad_product + as_rows(direct)
                grad_bias = grad_product.sum(0)
            through_product, grad_weight = factors[i].gradients(
                x, weights[i], grad_product, (needs[0], needs[1 + i])
            )
            grad_x = _sum(grad_x, through_product)
            grad_weights.append(grad_weight)
            grad_biases.append(grad_bias if needs[3 + i] else None)
        return grad_x, *grad_weights, *grad_biases


class _Gated(_GatedTraining):
    name = "gated_linear"


_gated, _gated_training = _Gated(), _GatedTraining()


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: ActivationName | None = "silu",
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(x @ gate_weight.T + gate_bias) * (x @ up_weight.T + up_bias)`"""
    activation = checked_activation(activation, negative_slope)
    tensors = x, gate_weight, up_weight, gate_bias, up_bias
    if is_brief_under_autocast(x, gate_weight):
        return _gated.on_stock(BRIEF, (*tensors, activation))[0]
    return _gated(*lowered(*tensors), activation)[0]
