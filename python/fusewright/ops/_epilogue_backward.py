"""The gradient of a product's epilogue: the activation's derivative and the bias gradient in one pass."""

from typing import Any

from torch import Tensor

from fusewright.ops._activation import recomputed_activation, stock_times_slope
from fusewright.ops._autograd import Results
from fusewright.ops._operation import Form, Gradient, Operation


class _EpilogueBackward(Gradient):
    name = "epilogue_backward"

    def stock(
        self,
        grad: Tensor,
        kept: Tensor | None,
        activation: str | None,
        scale: float,
        is_output: bool,
        sums_columns: bool,
    ) -> Results:
        if scale != 1.0 or kept is None or activation is None:  # the result is never the argument itself
            grad = grad * scale
        if kept is not None:
            grad = stock_times_slope(grad, kept, activation, is_output)
        return grad, grad.sum(0) if sums_columns else grad.new_empty(0)

    def fake(self, grad: Tensor, *rest: Any) -> Results:
        return grad.new_empty(*grad.shape), grad.new_empty(grad.shape[1] if rest[-1] else 0)

    def training_form(self, *args: Any) -> Form | None:
        """Where the slope is constant, stock does not save the gradient."""
        return None if args[2] is None or "relu" in args[2] else (self, args)


class _BiasBackward(Operation):
    name = "bias_backward"

    def stock(self, grad: Tensor) -> Results:
        return (grad.sum(0),)

    def fake(self, grad: Tensor) -> Results:
        return (grad.new_empty(grad.shape[1]),)


class _GatingBackward(Gradient):
    """The gradients of `gate` and `up` in `activation(gate) * up`, then their column sums."""

    name = "gating_backward"

    def stock(
        self, grad: Tensor, gate: Tensor, up: Tensor, activation: str | None, sums_columns: bool
    ) -> Results:
        grad_gate = stock_times_slope(grad * up, gate, activation)
        grads = grad_gate, grad * recomputed_activation(gate, activation)
        return *grads, *(matrix.sum(0) if sums_columns else grad.new_empty(0) for matrix in grads)

    def fake(self, grad: Tensor, *rest: Any) -> Results:
        sums = (grad.shape[1] if rest[-1] else 0,)
        return tuple(grad.new_empty(*shape) for shape in (grad.shape, grad.shape, sums, sums))


_epilogue_backward, _bias_backward = _EpilogueBackward(), _BiasBackward()
gating_backward = _GatingBackward()


def bias_gradient(grad: Tensor | None) -> Tensor:
    return _bias_backward(grad)[0]


def epilogue_gradients(
    grad: Tensor, kept: Tensor | None, activation: str | None, scale: float, is_output: bool, needs_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the pre-activation and the bias. All are matrices, but the bias.

    `kept` is the pre-activation or, with `is_output`, the activation's result.
    """
    if activation is None and scale == 1.0:
        return grad, bias_gradient(grad) if needs_bias else None
    grad, grad_bias = _epilogue_backward(grad, kept, activation, scale, is_output, needs_bias)
    return grad, grad_bias if needs_bias else None
