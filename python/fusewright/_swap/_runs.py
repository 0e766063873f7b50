"""Which neighbouring modules make one operation, and how it is called."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusewright._native import stock_operands
from fusewright._swap._activations import Activation, activation_of, in_stock_type
from fusewright._swap._leaves import role_of, transposed_weight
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

Steps = tuple[Any, ...]


class Run(NamedTuple):
    """It holds no module, so that it serves all that are alike."""

    length: int
    compute: Callable[[Steps, Tensor], Tensor]
    weighted: tuple[int, ...]
    """The places of the steps that may have parameters."""


def is_linear(step: Any) -> bool:
    return type(step) is Linear or role_of(type(step)) in ("linear", "transposed_linear")


def _weight(layer: Any) -> Any:
    return layer.weight if isinstance(layer, nn.Linear) else transposed_weight(layer)


def _geometry(conv: Any) -> tuple[Any, Any, Any, Any, Any, Any, Any]:
    return conv.weight, conv.bias, conv.stride, conv.padding, conv.output_padding, conv.groups, conv.dilation


def _run_linear(activation: Activation, steps: Steps, x: Tensor) -> Tensor:
    layer = steps[0]
    if not is_dynamo_compiling() and type(layer) is Linear and (operands := stock_operands(layer, x, True)):
        output = stock_activation(F.linear(x, *operands), activation.name)
    else:
        output = linear(x, _weight(layer), layer.bias, activation=activation.name)
    return in_stock_type(output, activation)


def _run_gated(activation: Activation, steps: Steps, x: Tensor) -> Tensor:
    gate, _, up = steps
    product = gated_linear(x, _weight(gate), _weight(up), gate.bias, up.bias, activation=activation.name)
    return in_stock_type(product, activation)


def _run_conv(activation: Activation, steps: Steps, x: Tensor) -> Tensor:
    return in_stock_type(conv_transpose2d(x, *_geometry(steps[0]), activation=activation.name), activation)


def _run_norm(has_conv: bool, before: Any, after: Any, steps: Steps, x: Tensor) -> Tensor:
    conv, norm = steps[0] if has_conv else None, steps[int(has_conv) + int(before is not None)]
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
    if is_linear(steps[0]):
        after = activation_of(steps[1]) if len(steps) > 1 else None
        return None if after is None else Run(2, partial(_run_linear, after), (0,))

    def activation_at(i: int) -> Activation | None:
        return activation_of(steps[i]) if i < len(steps) else None

    conv = steps[0] if type(steps[0]) is ConvTranspose2d and steps[0].padding_mode == "zeros" else None
    before = activation_at(0 if conv is None else 1)
    if conv is None and before is not None and before.in_place:  # the caller may see what it writes
        return None
    at = (conv is not None) + (before is not None)
    if at == len(steps) or type(steps[at]) is not GroupNorm or is_left_to_compiler(steps[at]):
        return None if conv is None or before is None else Run(2, partial(_run_conv, before), (0,))
    after = activation_at(at + 1)
    if at == 0 and after is None:
        return None
    names = None if before is None else before.name, None if after is None else after.name
    return Run(
        at + 1 + (after is not None),
        partial(_run_norm, conv is not None, *names),
        (at,) if conv is None else (0, at),
    )


def gated_run(steps: Sequence[Any]) -> Run | None:
    """For `step(gate(x)) * up(x)`."""
    gate, step, up = steps
    activation = activation_of(step)
    if activation is None or not is_linear(gate) or type(up) is not type(gate):
        return None
    return Run(3, partial(_run_gated, activation), (0, 2))
