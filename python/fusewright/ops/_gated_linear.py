"""The gated product of Llama's and T5's feed-forward blocks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._native import extension
from fusewright._precision import lowered, matmul_allows_tf32
from fusewright._speed import product_advantage
from fusewright.ops._activation import CODES, ActivationName, check_activation, stock_activation
from fusewright.ops._epilogue_backward import gating_backward
from fusewright.ops._linear import as_rows, evenly_spaced, projection_obstacle, weight_gradients
from fusewright.ops._operation import Gradients, Operation, Results, needs_gradient, new_with_width

_ARGUMENTS = (
    "(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor? gate_bias, Tensor? up_bias, str? activation)"
)


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


class _GatedTraining(Operation):
    """Also returns the two products, which backward needs."""

    name = "gated_linear_training"
    schema = _ARGUMENTS + " -> (Tensor, Tensor, Tensor)"

    def stock(
        self,
        x: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        gate_bias: Tensor | None,
        up_bias: Tensor | None,
        activation: str | None,
    ) -> Results:
        gate, up = F.linear(x, gate_weight, gate_bias), F.linear(x, up_weight, up_bias)
        return (stock_activation(gate, activation) * up, gate, up)[: self._result_count]

    def obstacle(self, x: Tensor, gate_weight: Tensor, up_weight: Tensor, *rest: Any) -> str | None:
        return projection_obstacle(x, gate_weight, rest[0]) or projection_obstacle(x, up_weight, rest[1])

    def stock_advantage(self, x: Tensor, gate_weight: Tensor, *rest: Any) -> str | None:
        return product_advantage(x, gate_weight, "gate")

    def allocate(self, x: Tensor, gate_weight: Tensor, *rest: Any) -> Results:
        return tuple(new_with_width(x, gate_weight.shape[0]) for _ in range(self._result_count))

    def launch(self, output: Tensor, *args: Any) -> None:
        gate, up, x, *parameters, activation = args
        extension.gated_linear(
            output, gate, up, evenly_spaced(x), *parameters, CODES[activation], matmul_allows_tf32()
        )

    def saved(self, args: Sequence[Any], results: Results) -> Sequence[Tensor | None]:
        return (*args[:5], *results[1:])

    def backward(
        self, saved: Sequence[Any], options: Sequence[Any], needs: Sequence[bool], grads: Gradients
    ) -> Gradients:
        # A program that was exported for inference has not kept the two products.
        gate, up = saved[5:] or _gated_training(*saved, *options)[1:]
        grad = torch.zeros_like(gate) if grads[0] is None else grads[0]
        found = gating_backward(as_rows(grad), as_rows(gate), as_rows(up), *options, needs[3] or needs[4])

        grad_x, grad_weights, grad_biases = None, [], []
        for i, direct in enumerate((*grads, None, None)[1:3]):
            grad_product, grad_bias = found[i], found[2 + i]
            if direct is not None:  # only a second derivative comes this way
                grad_product = grad_product + as_rows(direct)
                grad_bias = grad_product.sum(0)
            through_product, grad_weight = weight_gradients(
                saved[0], saved[1 + i], grad_product, (needs[0], needs[1 + i])
            )
            grad_x = _sum(grad_x, through_product)
            grad_weights.append(grad_weight)
            grad_biases.append(grad_bias if needs[3 + i] else None)
        return grad_x, *grad_weights, *grad_biases


class _Gated(_GatedTraining):
    name = "gated_linear"
    schema = _ARGUMENTS + " -> Tensor"

    def launch(self, output: Tensor, *args: Any) -> None:
        super().launch(output, None, None, *args)


_gated, _gated_training = _Gated(), _GatedTraining()


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: ActivationName | None = "silu",
) -> Tensor:
    """`activation(x @ gate_weight.T + gate_bias) * (x @ up_weight.T + up_bias)`"""
    check_activation(activation)
    tensors = lowered(x, gate_weight, up_weight, gate_bias, up_bias)
    return (_gated_training if needs_gradient(*tensors) else _gated)(*tensors, activation)[0]
