"""InstanceNorm with an activation after it, on the kernels of GroupNorm."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops._activation import DEFAULT_SLOPE, ActivationName, checked_activation, stock_activation
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._group_norm import NormBackward
from fusewright.ops._operation import Form, Operation, wanted


class _InstanceNorm(Operation):
    name = "instance_norm"

    def stock(self, x: Tensor, weight: Any, bias: Any, eps: float, activation: str | None) -> Results:
        return (stock_activation(F.instance_norm(x, weight=weight, bias=bias, eps=eps), activation),)

    def fake(self, x: Tensor, *rest: Any) -> Results:
        return (x.new_empty(x.shape),)

    def obstacle(self, x: Tensor, *rest: Any) -> str | None:
        return "it has no channels" if x.ndim > 1 and x.shape[1] == 0 else None

    def training_form(self, x: Tensor, weight: Any, bias: Any, eps: float, activation: str | None) -> Form:
        # Stock saves only copies of the weight and of a strided input, so their owners may write to them.
        if activation is None or bias is None:
            weight = None if weight is None else weight.clone()
        elif weight is not None and (weight.shape, weight.dtype) == (bias.shape, bias.dtype):
            weight, bias = torch.stack((weight, bias))  # in one block of memory, as stock's is
        else:
            weight, bias = None if weight is None else weight.clone(), bias.clone()
        return with_statistics, (x.contiguous(), weight, bias, eps, activation)


class _WithStatistics(_InstanceNorm):
    """Also returns each channel's mean and inverse deviation."""

    name = "instance_norm_training"

    def stock(self, x: Tensor, weight: Any, bias: Any, eps: float, activation: str | None) -> Results:
        output = super().stock(x, weight, bias, eps, activation)
        variance, mean = torch.var_mean(x.detach().flatten(2).float(), 2, correction=0)
        return *output, mean, (variance + eps).rsqrt()

    def fake(self, x: Tensor, *rest: Any) -> Results:
        mean = x.new_empty(x.shape[:2], dtype=torch.float32)
        return *super().fake(x), mean, torch.empty_like(mean)

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        x, weight, bias, eps, activation = args
        # Without an activation backward does not read the bias, but its gradient takes its type.
        kept = None if activation is None else bias
        return (x, weight, kept, *results[1:]), (eps, activation, None if bias is None else bias.dtype)

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        (x, weight, bias, *statistics), (eps, activation, bias_type) = saved, facts
        if grads[0] is None:
            return None, None, None
        if bias is None and needs[2] and bias_type != x.dtype:
            bias = x.new_zeros(x.shape[1], dtype=bias_type)
        options = x.shape[1], eps, None, activation, False, list(needs)
        found = _backward(grads[0], x, weight, bias, *map(Tensor.detach, statistics), *options)
        return wanted(found, needs)


class _Backward(NormBackward):
    """Unlike GroupNorm's on stock, its second derivative can be batched."""

    name = "instance_norm_backward"

    def norm(self, *args: Any) -> Any:
        x, _, weight, bias, eps = args
        return torch.ops.aten.instance_norm(
            x, weight, bias, None, None, True, 0.0, eps, torch._C._get_cudnn_enabled()
        )


_instance_norm, with_statistics, _backward = _InstanceNorm(), _WithStatistics(), _Backward()


def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: ActivationName | None = None,
    negative_slope: float = DEFAULT_SLOPE,
) -> Tensor:
    """`activation(torch.nn.functional.instance_norm(x, weight=weight, bias=bias, eps=eps))`"""
    activation = checked_activation(activation, negative_slope)
    return _instance_norm(x, weight, bias, float(eps), activation)[0]
