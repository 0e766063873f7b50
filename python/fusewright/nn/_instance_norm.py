"""Drop-ins for InstanceNorm, by the rules of _drop_in.py."""

import math
from typing import Any

from torch import Tensor, nn

from fusewright._routing import declines, declines_hooked
from fusewright.nn._drop_in import is_left_to_compiler, is_stocks
from fusewright.nn._patches import has_stock_helper
from fusewright.ops._activation import stock_activation
from fusewright.ops._instance_norm import instance_norm, with_statistics


def is_stateless(norm: Any) -> bool:
    """Whether it computes `instance_norm` of any batch with its number of channels."""
    return (
        norm.running_mean is None
        and not norm.track_running_stats
        and has_stock_helper(norm, "_apply_instance_norm")
    )


def _has_kernel(norm: Any, x: Tensor) -> bool:
    """Stock has the warnings and errors for an odd shape, and applies running statistics as a BatchNorm."""
    axes = norm._get_no_batch_dim() - 1
    return (
        (norm.training or not norm.track_running_stats)
        and x.ndim in (axes + 1, axes + 2)
        and x.shape[-axes - 1] == norm.num_features
        and x.is_contiguous()
        and x.numel() > 0
        and has_stock_helper(norm, "_apply_instance_norm")
        and not is_left_to_compiler(norm)
    )


def _track(norm: Any, mean: Tensor, inverse_deviation: Tensor, pixels: int) -> None:
    variance = (inverse_deviation.pow(-2) - norm.eps).clamp_min(0) * (pixels / (pixels - 1))
    for running, of_samples in ((norm.running_mean, mean), (norm.running_var, variance)):
        running.copy_(running.float().lerp(of_samples.mean(0), norm.momentum or 0.0))


def run_instance_norm(stock: Any, norm: Any, x: Tensor, activation: Any = None) -> Tensor:
    """A module of the class `stock`, and an activation after it."""
    tracks = norm.running_mean is not None
    if not _has_kernel(norm, x) or (
        tracks and (declines("instance_norm", (x, norm.running_mean)) or declines_hooked("instance_norm"))
    ):
        return stock_activation(stock.forward(norm, x), activation)
    is_batched = x.ndim > norm._get_no_batch_dim()
    batch, after = (x, activation) if is_batched else (x.unsqueeze(0), None)
    if tracks:
        output, mean, inverse = with_statistics(batch, norm.weight, norm.bias, float(norm.eps), after)
        _track(norm, mean.detach(), inverse.detach(), math.prod(batch.shape[2:]))
    else:
        output = instance_norm(batch, norm.weight, norm.bias, norm.eps, activation=after)
    return output if is_batched else stock_activation(output.squeeze(0), activation)


def _forward(ours: Any, norm: Any, x: Tensor) -> Tensor:
    if is_stocks(norm, ours, "instance_norm"):
        output: Tensor = ours.__base__.forward(norm, x)
        return output
    return run_instance_norm(ours.__base__, norm, x)


class InstanceNorm1d(nn.InstanceNorm1d):
    def forward(self, input: Tensor) -> Tensor:
        return _forward(InstanceNorm1d, self, input)


class InstanceNorm2d(nn.InstanceNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        return _forward(InstanceNorm2d, self, input)


class InstanceNorm3d(nn.InstanceNorm3d):
    def forward(self, input: Tensor) -> Tensor:
        return _forward(InstanceNorm3d, self, input)


INSTANCE_NORM_CLASSES = InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
