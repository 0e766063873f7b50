"""GroupNorm with an activation before or after it.

It trains in one of two forms. Where an activation's argument or a float32 copy need not be kept, there is
room for exact statistics (`_Training`). Otherwise it keeps just what stock does (`_AsStock`).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright import _routing
from fusewright._observers import REAL_TYPES, are_saves_hooked, observer
from fusewright._precision import is_autocast
from fusewright.ops._activation import (
    DEFAULT_SLOPE,
    ActivationName,
    activate,
    checked_activation,
    recomputed_activation,
    saves_input,
    stock_activation,
    stock_times_slope,
)
from fusewright.ops._autograd import Gradients, Results, differentiate
from fusewright.ops._operation import Form, Gradient, Operation, needs_gradient, or_empty, wanted
from fusewright.ops._stock_habits import memory_format_of, statistics_dtype, stock_format, stock_saves_a_copy
from fusewright.ops._stock_norm import (
    as_float32,
    composed,
    in_format_of,
    is_widened,
    stock_group_norm,
)

_SAVED_VALUES = 4  # kGroupNormSavedValues


def norm_arguments(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    pre_activation: str | None,
    activation: str | None,
    negative_slope: float = DEFAULT_SLOPE,
) -> tuple[Sequence[Tensor | None], tuple[Any, ...]]:
    """The parameters and the operator's options. Under autocast a norm runs in float32, as stock's does."""
    pre_activation = checked_activation(pre_activation, negative_slope, "pre_activation")
    activation = checked_activation(activation, negative_slope)
    if num_groups <= 0:
        raise RuntimeError(f"group_norm: num_groups must be positive, but is {num_groups}")
    float32_output = is_autocast(x) and x.dtype != torch.float64 and not observer()
    parameters = as_float32(weight, bias) if float32_output else (weight, bias)
    return parameters, (num_groups, float(eps), pre_activation, activation, float32_output)


def _has_room(x: Tensor, num_groups: int) -> bool:
    """Whether two bytes for each element pay for exact statistics and a copy of the bias."""
    return x.ndim >= 2 and x.numel() >= 2 * (_SAVED_VALUES * x.shape[0] * num_groups + x.shape[1])


class _GroupNorm(Operation):
    name = "group_norm"

    def stock(self, x: Tensor, *rest: Any) -> Results:
        return (stock_group_norm(x, *rest),)

    def fake(self, x: Tensor, *rest: Any) -> Results:
        dtype = torch.float32 if rest[-1] else x.dtype
        return (torch.empty_like(x, dtype=dtype, memory_format=memory_format_of(x)),)

    def training_form(self, x: Tensor, weight: Any, bias: Any, *options: Any) -> Form | None:
        num_groups, eps, before, after, float32_output = options
        keeps_before = saves_input(before) and x.requires_grad
        spares_a_tensor = keeps_before or saves_input(after) or is_widened(x, weight, bias, float32_output)
        if spares_a_tensor and not _has_room(x, num_groups):
            return None
        if not keeps_before:
            x, before = activate(x, before), None
        if not spares_a_tensor:
            return _as_stock, (x, weight, bias, num_groups, eps, None, after, False)
        # Stock does not save the bias, so its owner may still write to it.
        return _training, (
            x,
            weight,
            None if bias is None else bias.clone(),
            num_groups,
            eps,
            before,
            after,
            float32_output,
        )

    def in_steps(self, x: Tensor, *rest: Any) -> Results:
        return (composed(activate, _norm_as_stock, x, *rest),)


class _Training(_GroupNorm):
    """Also returns the statistics for backward, which are the library's `Moments`."""

    name = "group_norm_training"

    def stock(self, x: Tensor, *rest: Any) -> Results:
        return *super().stock(x, *rest), self._stock_statistics(x, *rest)

    def _stock_statistics(self, x: Tensor, weight: Any, bias: Any, num_groups: int, *options: Any) -> Tensor:
        """Backward may run on our kernels even if forward did not."""
        groups = (
            recomputed_activation(x.detach(), options[1]).flatten(1).unflatten(1, (num_groups, -1)).float()
        )
        mean = groups.mean(2)
        deviations = groups - mean.unsqueeze(2)
        return torch.stack((torch.ones_like(mean), mean, deviations.mean(2), deviations.square().mean(2)), 2)

    def fake(self, x: Tensor, *rest: Any) -> Results:
        return *super().fake(x, *rest), x.new_empty(*x.shape[:1], rest[2], _SAVED_VALUES, dtype=torch.float32)

    def training_form(self, x: Tensor, weight: Any, bias: Any, *options: Any) -> Form:
        return self, (x, weight, None if bias is None else bias.clone(), *options)

    def in_steps(self, x: Tensor, *rest: Any) -> Results:
        return *super().in_steps(x, *rest), self._stock_statistics(x, *rest)

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        return (*args[:3], results[1]), args[3:]

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        if grads[0] is None:
            return None, None, None
        return wanted(_backward(grads[0], *saved[:3], saved[3].detach(), *facts, list(needs)), needs)


class _AsStock(_GroupNorm):
    """Also returns stock's mean and inverse deviation. Any activation has its slope in its result."""

    name = "native_group_norm"

    def stock(self, x: Tensor, weight: Any, bias: Any, num_groups: int, eps: float, *options: Any) -> Results:
        sizes = x.shape[0], x.shape[1], math.prod(x.shape[2:]), num_groups
        weight, bias = (None if p is None else p.contiguous() for p in (weight, bias))
        output, *statistics = torch.native_group_norm(x.contiguous(), weight, bias, *sizes, eps)
        output = stock_activation(in_format_of(x, output), options[1])
        return output, *(tensor.detach().to(statistics_dtype(x)) for tensor in statistics)

    def fake(self, x: Tensor, *rest: Any) -> Results:
        mean = x.new_empty(*x.shape[:1], rest[2], dtype=statistics_dtype(x))
        return *super().fake(x, *rest), mean, torch.empty_like(mean)

    def saves_as_stock(self, *args: Any) -> bool:
        return True

    def training_form(self, *args: Any) -> Form:
        return self, args

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        x, weight, _, num_groups, eps, _, activation, _ = args
        return (x, weight, *results[1:], None if activation is None else results[0]), (
            num_groups,
            eps,
            activation,
        )

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        (x, weight, mean, inverse_deviation), (num_groups, eps, activation) = saved[:4], facts
        if grads[0] is None:
            return None, None, None
        grad = stock_times_slope(grads[0], saved.pop(), activation, is_output=True)
        statistics = mean.detach().contiguous(), inverse_deviation.detach().contiguous()
        options = num_groups, eps, None, None, False, list(needs)
        return wanted(_backward_as_stock(grad, x, weight, None, *statistics, *options), needs)


class NormBackward(Gradient):
    name = "group_norm_backward"

    def norm(self, *args: Any) -> Any:
        return torch.ops.aten.group_norm(*args)

    def stock(self, grad: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Results:
        *options, needs = rest[-6:]

        def forward(*tensors: Any) -> Results:
            return (composed(recomputed_activation, self.norm, *tensors, *options),)

        lacks_bias = bias is None and needs[2]  # it is saved only before an activation
        *found, grad_bias = differentiate(
            forward, (x, weight, bias), (*needs[:2], needs[2] and not lacks_bias), (grad,)
        )
        return or_empty((*found, grad.sum((0, *range(2, grad.ndim))) if lacks_bias else grad_bias), x)

    def fake(self, grad: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Results:
        needs = rest[-1]
        return (
            torch.empty_like(x, memory_format=memory_format_of(x)) if needs[0] else x.new_empty(0),
            weight.new_empty(weight.shape[0]) if needs[1] else x.new_empty(0),
            (x if bias is None else bias).new_empty(x.shape[1]) if needs[2] else x.new_empty(0),
        )


class _BackwardAsStock(NormBackward):
    name = "native_group_norm_backward"


def _norm_as_stock(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    if type(x) in REAL_TYPES and stock_saves_a_copy(x):
        x = x.contiguous(memory_format=stock_format(x))
    return _as_stock(x, weight, bias, num_groups, eps, None, None, False)[0]


normalize, _training, _as_stock = _GroupNorm(), _Training(), _AsStock()
_backward, _backward_as_stock = NormBackward(), _BackwardAsStock()


def _is_shielded_on_stock(x: Tensor, weight: Any, bias: Any, *options: Any) -> bool:
    """Whether stock saves a copy of `x`, so that the caller may still write to it."""
    if options[2] is not None or (x.is_contiguous() and not is_widened(x, weight, bias, options[-1])):
        return False
    reason, is_traced, _ = _routing.inspect((x, weight, bias))
    if reason or is_traced or are_saves_hooked():
        return False
    return is_widened(x, weight, bias, options[-1]) or stock_saves_a_copy(x)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    pre_activation: ActivationName | None = None,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(group_norm(pre_activation(x)))`. A channels_last input gives a channels_last result."""
    parameters, options = norm_arguments(
        x, weight, bias, num_groups, eps, pre_activation, activation, negative_slope
    )
    if needs_gradient(x, weight, bias) and _is_shielded_on_stock(x, *parameters, *options):
        x = x.clone(memory_format=memory_format_of(x))
    return normalize(x, *parameters, *options)[0]
