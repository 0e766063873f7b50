"""Which neighbouring modules make one operation, and how it is called."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusewright._chains import Kind, longest_chain
from fusewright._native import stock_operands
from fusewright._swap._activations import Activation, activation_of, in_stock_type
from fusewright._swap._leaves import role_of, transposed_weight
from fusewright.nn._conv import CONV_CLASSES, Conv2d, arguments_of, is_as_usual
from fusewright.nn._drop_in import GroupNorm, Linear, in_norms_format, is_left_to_compiler, run_norm
from fusewright.nn._instance_norm import INSTANCE_NORM_CLASSES, is_stateless, run_instance_norm
from fusewright.ops._activation import stock_activation
from fusewright.ops._gated_linear import gated_linear
from fusewright.ops._linear import linear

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


def _run_linear(activation: Activation, steps: Steps, x: Tensor) -> Tensor:
    layer = steps[0]
    if not is_dynamo_compiling() and type(layer) is Linear and (operands := stock_operands(layer, x, True)):
        output = stock_activation(F.linear(x, *operands), activation.final_name)
    else:
        output = linear(x, _weight(layer), layer.bias, activation=activation.final_name)
    return in_stock_type(output, activation)


def _run_gated(activation: Activation, steps: Steps, x: Tensor) -> Tensor:
    gate, _, up = steps
    product = gated_linear(x, _weight(gate), _weight(up), gate.bias, up.bias, activation=activation.name)
    return in_stock_type(product, activation)


def _run_conv(activation: Activation, steps: Steps, x: Tensor) -> Tensor:
    conv = steps[0]
    if is_as_usual(conv):
        output = conv._convolution.convolve(*arguments_of(conv, x), activation=activation.final_name)
    else:
        output = stock_activation(conv(x), activation.final_name)
    return in_stock_type(output, activation)


def _run_instance_norm(has_conv: bool, after: Activation | None, steps: Steps, x: Tensor) -> Tensor:
    conv, norm, name = steps[0], steps[int(has_conv)], after and after.final_name
    is_batch = has_conv and x.ndim == conv._convolution.axes + 2 == norm._get_no_batch_dim() + 1
    if is_batch and is_as_usual(conv) and is_stateless(norm) and conv.out_channels == norm.num_features:
        options = norm.weight, norm.bias, norm.eps, name
        output = conv._convolution.convolve_and_normalize_instances(arguments_of(conv, x), *options)
    else:
        output = run_instance_norm(type(norm).__base__, norm, conv(x) if has_conv else x, name)
    return output if after is None else in_stock_type(output, after)


def _run_norm(has_conv: bool, before: Any, after: Any, steps: Steps, x: Tensor) -> Tensor:
    conv, norm = steps[0] if has_conv else None, steps[int(has_conv) + int(before is not None)]
    if conv is None or x.ndim != conv._convolution.axes + 2 or not is_as_usual(conv):
        return run_norm(norm, x if conv is None else conv(x), before, after)
    options = norm.weight, norm.bias, norm.num_groups, norm.eps, before, after
    return in_norms_format(norm, conv._convolution.convolve_and_normalize(arguments_of(conv, x), *options))


def _kind_of(step: Any) -> Kind | None:
    if is_linear(step):
        return "linear"
    if type(step) in CONV_CLASSES:
        return None if type(step) is Conv2d and is_left_to_compiler(step) else "conv"
    if type(step) in INSTANCE_NORM_CLASSES:
        return None if is_left_to_compiler(step) else "instance_norm"
    if type(step) is GroupNorm:
        return None if is_left_to_compiler(step) else "norm"
    return None if activation_of(step) is None else "activation"


def longest_run(steps: Sequence[Any]) -> Run | None:
    """Of those that start `steps`, by their types alone."""
    chain = longest_chain(_kind_of(step) for step in steps)
    activations: list[Any] = [
        activation_of(steps[i]) if kind == "activation" else None for i, kind in enumerate(chain)
    ]
    if not chain or (chain[0] == "activation" and activations[0].in_place):  # the caller may see its writes
        return None
    has_conv, last = chain[0] == "conv", activations[-1]
    if "instance_norm" in chain:
        return Run(len(chain), partial(_run_instance_norm, has_conv, last), (0, 1) if has_conv else (0,))
    if "norm" not in chain:
        return Run(2, partial(_run_conv if has_conv else _run_linear, last), (0,))
    at = chain.index("norm")
    before = activations[at - 1] if at else None
    if (
        before is not None and before.in_place_name
    ):  # it spares no tensor that would pay for a norm's statistics
        return longest_run(steps[:at])
    compute = partial(_run_norm, has_conv, before and before.name, last and last.final_name)
    return Run(len(chain), compute, (0, at) if has_conv else (at,))


def gated_run(steps: Sequence[Any]) -> Run | None:
    """For `step(gate(x)) * up(x)`."""
    gate, step, up = steps
    activation = activation_of(step)
    if activation is None or not is_linear(gate) or type(up) is not type(gate):
        return None
    return Run(3, partial(_run_gated, activation), (0, 2))


def _run_perceptron(layers: Sequence[tuple[int, Activation | None]], steps: Steps, x: Tensor) -> Tensor:
    for at, activation in layers:
        if operands := stock_operands(steps[at], x, activation is not None):
            x = F.linear(x, *operands)
            x = x if activation is None else stock_activation(x, activation.final_name)
        else:
            x = linear(x, steps[at].weight, steps[at].bias, activation=activation and activation.final_name)
    return x


def perceptron_run(steps: Sequence[Any]) -> Run | None:
    """For linear layers with or without their activations. Such models are small, and wait for the host."""
    layers: list[tuple[int, Activation | None]] = []
    for at, step in enumerate(steps):
        if type(step) is Linear:
            layers.append((at, None))
        elif (
            layers[-1:] == [(at - 1, None)] and (activation := activation_of(step)) and not activation.widens
        ):
            layers[-1] = at - 1, activation
        else:
            return None
    return Run(len(steps), partial(_run_perceptron, layers), tuple(at for at, _ in layers))
