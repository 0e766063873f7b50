"""Runs neighbouring modules as one operation. Parents ask here on every call whether they may."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from fusewright._native import stock_operands
from fusewright._routing import skips_routing
from fusewright._swap._activations import Activation, activation_of, in_stock_type, is_ready
from fusewright._swap._leaves import may_fuse, role_of, transposed_weight, weight_of
from fusewright.nn._drop_in import (
    ConvTranspose2d,
    GroupNorm,
    Linear,
    in_norms_format,
    is_left_to_compiler,
    run_norm,
)
from fusewright.ops._activation import stock_activation
from fusewright.ops._conv_transpose import conv_transpose2d, conv_transpose2d_group_norm
from fusewright.ops._gated_linear import gated_linear
from fusewright.ops._linear import linear

LONGEST_RUN = 4

Fused = Callable[[Tensor], Tensor]


Run = tuple[int, Fused, tuple[Any, ...]]
"""How many steps it takes, what computes them, and those of them that may have parameters."""


def _is_linear(step: Any) -> bool:
    return type(step) is Linear or role_of(type(step)) in ("linear", "transposed_linear")


def _weight(layer: Any) -> Any:
    return weight_of(layer) if isinstance(layer, nn.Linear) else transposed_weight(layer)


def _geometry(conv: Any) -> tuple[Any, Any, Any, Any, Any, Any, Any]:
    return conv.weight, conv.bias, conv.stride, conv.padding, conv.output_padding, conv.groups, conv.dilation


def _run_linear(layer: Any, activation: Activation, x: Tensor) -> Tensor:
    if not is_dynamo_compiling() and type(layer) is Linear and (operands := stock_operands(layer, x, True)):
        return in_stock_type(stock_activation(F.linear(x, *operands), activation.name), activation)
    return in_stock_type(linear(x, _weight(layer), layer.bias, activation=activation.name), activation)


def _run_gated(gate: Any, activation: Activation, up: Any, x: Tensor) -> Tensor:
    product = gated_linear(x, _weight(gate), _weight(up), gate.bias, up.bias, activation=activation.name)
    return in_stock_type(product, activation)


def _run_conv(conv: Any, activation: Activation, x: Tensor) -> Tensor:
    return in_stock_type(conv_transpose2d(x, *_geometry(conv), activation=activation.name), activation)


def _run_norm(conv: Any, before: Any, norm: Any, after: Any, x: Tensor) -> Tensor:
    if conv is not None and x.ndim == 4:
        output = conv_transpose2d_group_norm(
            x,
            *_geometry(conv),
            num_groups=norm.num_groups,
            norm_weight=norm.weight,
            norm_bias=norm.bias,
            eps=norm.eps,
            pre_activation=before,
            activation=after,
        )
        return in_norms_format(norm, output)
    return run_norm(norm, x if conv is None else conv(x), before, after)


def longest_run(steps: Sequence[Any]) -> Run | None:
    """Of those that start `steps`, by their types alone."""
    if _is_linear(steps[0]):
        after = activation_of(steps[1]) if len(steps) > 1 else None
        return None if after is None else (2, partial(_run_linear, steps[0], after), (steps[0],))

    def activation_at(i: int) -> Activation | None:
        return activation_of(steps[i]) if i < len(steps) else None

    conv = steps[0] if type(steps[0]) is ConvTranspose2d and steps[0].padding_mode == "zeros" else None
    before = activation_at(0 if conv is None else 1)
    if conv is None and before is not None and before.in_place:  # the caller may see what it writes
        return None
    at = (conv is not None) + (before is not None)
    if at == len(steps) or type(steps[at]) is not GroupNorm or is_left_to_compiler(steps[at]):
        return None if conv is None or before is None else (2, partial(_run_conv, conv, before), (conv,))
    norm, after = steps[at], activation_at(at + 1)
    if at == 0 and after is None:
        return None
    compute = partial(
        _run_norm, conv, None if before is None else before.name, norm, None if after is None else after.name
    )
    return (at + 1 + (after is not None), compute, (norm,) if conv is None else (conv, norm))


def gated_run(gate: Any, step: Any, up: Any) -> Run | None:
    """For `step(gate(x)) * up(x)`."""
    activation = activation_of(step)
    if activation is None or not (_is_linear(gate) and _is_linear(up)):
        return None
    return (3, partial(_run_gated, gate, activation, up), (gate, up))


def _is_left_to_compiler(first: Any) -> bool:
    """A compiler fuses around a 16-bit product nearly as well, and calling us costs it more than we save.

    This is asked first, because all else that a trace reads becomes a guard on each of its calls.
    """
    if not (is_compiling() and _is_linear(first)):
        return False
    weight = first._parameters.get("weight")
    return weight is not None and skips_routing(weight)


def _may_run(run: Run, steps: Sequence[Any]) -> bool:
    length, _, weighted = run
    for step in steps[:length]:
        if not is_ready(step):
            return False
    return may_fuse(*map(weight_of, weighted))


def fuse_chain(*steps: Any) -> Fused | None:
    run = None if _is_left_to_compiler(steps[0]) else longest_run(steps)
    return run[1] if run is not None and run[0] == len(steps) and _may_run(run, steps) else None


def fuse_gated(gate: Any, step: Any, up: Any) -> Fused | None:
    run = None if _is_left_to_compiler(gate) else gated_run(gate, step, up)
    if run is None or not _may_run(run, (gate, step, up)):
        return None
    # A product could also broadcast, or promote its types.
    first, second = weight_of(gate), weight_of(up)
    return (
        run[1]
        if type(gate) is type(up) and first.shape == second.shape and first.dtype == second.dtype
        else None
    )


def run_sequence(sequence: nn.Sequential, input: Any) -> Any:
    steps, start = list(sequence), 0
    while start < len(steps):
        window = steps[start : start + LONGEST_RUN]
        run = None if _is_left_to_compiler(window[0]) else longest_run(window)
        if run is not None and _may_run(run, window):
            length, compute, _ = run
            input, start = compute(input), start + length
        else:
            input, start = window[0](input), start + 1
    return input
