"""The activations: their names, their stock spellings, and the elementwise operations."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._constant import constant
from fusewright._native import extension
from fusewright._routing import declines
from fusewright._watching import admit_stock_graph
from fusewright.ops._autograd import Gradients, Results, differentiate
from fusewright.ops._operation import Form, Gradient, Operation, needs_gradient, or_empty

ActivationName = Literal["gelu", "gelu_tanh", "silu", "relu", "tanh", "sigmoid", "leaky_relu"]
"""Within the package, and in the operators, a name also holds its slope, as "leaky_relu(0.2)" does."""

DEFAULT_SLOPE = 0.01

_NAMES = (None, *get_args(ActivationName))


def leaky_relu_named(negative_slope: float, *, in_place: bool = False) -> Any:
    """Stock's in-place form saves its result. It may end a fusion, whose intermediate it then writes to."""
    return f"leaky_relu{'_' if in_place else ''}({float(negative_slope)!r})"


@constant
def _slope_in(name: str) -> float | None:
    kind, _, rest = name.partition("(")
    return float(rest[:-1] or DEFAULT_SLOPE) if kind in ("leaky_relu", "leaky_relu_") else None


@constant
def saves_output(name: str | None) -> bool:
    """Whether stock saves the activation's result for backward."""
    return name is not None and name.startswith(("relu", "tanh", "sigmoid", "leaky_relu_"))


def saves_input(name: str | None) -> bool:
    return name is not None and not saves_output(name)


@constant
def _is_known(name: str) -> bool:
    return name in _NAMES or _slope_in(name) is not None


def checked_activation(
    name: str | None, negative_slope: float = DEFAULT_SLOPE, argument: str = "activation"
) -> Any:
    if not (name is None or (isinstance(name, str) and _is_known(name))):
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, _NAMES))}, but is {name!r}")
    return leaky_relu_named(negative_slope) if name == "leaky_relu" else name


def stock_activation(x: Tensor, name: str | None) -> Tensor:
    if name is None:
        return x
    if name in ("gelu", "gelu_tanh"):
        return F.gelu(x, approximate="none" if name == "gelu" else "tanh")
    if name == "silu":
        return F.silu(x)
    if (slope := _slope_in(name)) is not None:
        return F.leaky_relu(x, slope, inplace=saves_output(name))
    result: Tensor = getattr(torch, name)(x)
    return result


def recomputed_activation(x: Tensor, name: str | None) -> Any:
    """For backward, in which a patched function has no say."""
    if name == "gelu_tanh":
        return torch.ops.aten.gelu(x, approximate="tanh")
    if name is not None and (slope := _slope_in(name)) is not None:
        return torch.ops.aten.leaky_relu(x, slope)
    return x if name is None else getattr(torch.ops.aten, name)(x)


def stock_times_slope(grad: Any, kept: Tensor, activation: str | None, is_output: bool = False) -> Any:
    """The gradient of an activation's argument. `kept` is that argument or, with `is_output`, its result."""
    if activation is None:
        return grad
    aten = torch.ops.aten
    if activation in ("gelu", "gelu_tanh"):
        return aten.gelu_backward(grad, kept, approximate="none" if activation == "gelu" else "tanh")
    if activation == "silu":
        if not torch.is_grad_enabled():
            return aten.silu_backward(grad, kept)
        sigmoid = kept.sigmoid()  # that operator has no derivative of its own
        return grad * sigmoid * (1 + kept * (1 - sigmoid))
    if (slope := _slope_in(activation)) is not None:
        return aten.leaky_relu_backward(grad, kept, slope, is_output)
    output = kept if is_output else recomputed_activation(kept, activation)
    if activation == "relu":
        return aten.threshold_backward(grad, output, 0)
    return getattr(aten, f"{activation}_backward")(grad, output)


class _Elementwise(Operation):
    body = "activation"

    def stock(self, x: Tensor, up: Tensor | None, activation: str | None) -> Results:
        output = stock_activation(x, activation)
        return (output if up is None else output * up,)

    def is_brief(self, x: Tensor, *rest: Any) -> bool:
        return extension.is_brief(x, None)

    def saves_as_stock(self, x: Tensor, up: Tensor | None, activation: str | None) -> bool:
        return up is None and saves_input(activation)

    def training_form(self, x: Tensor, up: Tensor | None, activation: str | None) -> Form | None:
        return (self, (x, up, activation)) if saves_input(activation) and x.requires_grad else None

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        return args[:2], args[2]

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        return (*_backward(*grads, *saved, facts), None)[:2]


class _Gelu(_Elementwise):
    name = "gelu"


class _Silu(_Elementwise):
    name = "silu"


class _Gated(_Elementwise):
    name = "gated_activation"

    def obstacle(self, x: Tensor, up: Tensor | None, activation: str | None) -> str | None:
        if up is not None and (up.shape != x.shape or up.dtype != x.dtype):
            return "gate or up is a scalar"
        return None

    def in_steps(self, x: Tensor, up: Tensor, activation: str | None) -> Results:
        return (activate(x, activation) * up,)


class _Named(_Elementwise):
    name = "activation"


class _Backward(Gradient):
    """The gradient of `x`, and that of `up` if there is one."""

    name = "activation_backward"
    body = name

    def stock(self, grad: Tensor, x: Tensor, up: Tensor | None, activation: str | None) -> Results:
        if up is None:
            return (stock_times_slope(grad, x, activation),)
        return stock_times_slope(grad * up, x, activation), grad * recomputed_activation(x, activation)

    def in_steps(self, grad: Tensor, x: Tensor, up: Tensor | None, activation: str | None) -> Results:
        """Stock's own backward, since the order in which it saves the terms of a slope is its compiler's."""
        if up is not None:
            return super().in_steps(grad, x, up, activation)
        admit_stock_graph(self.name)
        return or_empty(
            differentiate(lambda t: (recomputed_activation(t, activation),), (x,), (True,), (grad,)), x
        )


_gelu, _silu, _gated, _named, _backward = _Gelu(), _Silu(), _Gated(), _Named(), _Backward()


def activate(x: Tensor, name: str | None) -> Tensor:
    """Any activation, by name."""
    return x if name is None else _named(x, None, name)[0]


def gelu(x: Tensor, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`torch.nn.functional.gelu`: the erf form, or the tanh form with `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', but is {approximate!r}")
    return _gelu(x, None, "gelu" if approximate == "none" else "gelu_tanh")[0]


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`"""
    return _silu(x, None, "silu")[0]


def gated_activation(
    gate: Tensor,
    up: Tensor,
    *,
    activation: ActivationName | None = "silu",
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(gate) * up`. The halves of one tensor, as `chunk` gives them, are read in place."""
    activation = checked_activation(activation, negative_slope)
    if (gate.shape != up.shape or gate.dtype != up.dtype) and gate.ndim and up.ndim:
        if declines("gated_activation", (gate, up)):
            return _gated.stock(gate, up, activation)[0]
        if needs_gradient(gate, up):  # converted operands may be larger than those that stock saves
            return _gated.in_steps(gate, up, activation)[0]
        dtype = torch.promote_types(gate.dtype, up.dtype)
        gate, up = torch.broadcast_tensors(gate.to(dtype), up.to(dtype))
    return _gated(gate, up, activation)[0]
