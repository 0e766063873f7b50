"""The public functions in plain stock PyTorch, as users would write them.

`check`, `bench` and the tests compare with these. They share no code with the operations on purpose.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": lambda x: F.gelu(x),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "leaky_relu": lambda x: F.leaky_relu(x),
}

silu = F.silu
matmul = torch.matmul
attention = F.scaled_dot_product_attention


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


def gated_activation(gate: Tensor, up: Tensor, *, activation: str | None = "silu") -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    scale: float = 1.0,
) -> Tensor:
    output = ACTIVATIONS[activation](F.linear(x, weight, bias))
    return output if scale == 1.0 else output * scale


def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
) -> Tensor:
    return ACTIVATIONS[activation](F.linear(x, gate_weight, gate_bias)) * F.linear(x, up_weight, up_bias)


def group_norm(
    x: Tensor, *args: Any, pre_activation: str | None = None, activation: str | None = None, **kwargs: Any
) -> Tensor:
    return ACTIVATIONS[activation](F.group_norm(ACTIVATIONS[pre_activation](x), *args, **kwargs))


def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    return ACTIVATIONS[activation](F.instance_norm(x, weight=weight, bias=bias, eps=eps))


def _activated(name: str) -> Callable[..., Tensor]:
    def function(*args: Any, activation: str | None = None, **kwargs: Any) -> Tensor:
        return ACTIVATIONS[activation](getattr(F, name)(*args, **kwargs))

    return function


conv1d, conv2d, conv3d = (_activated(f"conv{axes}d") for axes in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    _activated(f"conv_transpose{axes}d") for axes in (1, 2, 3)
)


def conv_transpose2d_group_norm(
    *args: Any,
    num_groups: int,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    pre_activation: str | None = None,
    activation: str | None = None,
    **kwargs: Any,
) -> Tensor:
    x = F.conv_transpose2d(*args, **kwargs)
    return group_norm(
        x, num_groups, norm_weight, norm_bias, eps, pre_activation=pre_activation, activation=activation
    )


def rnn_cell(
    x: Tensor,
    hidden: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    nonlinearity: str = "tanh",
) -> Tensor:
    return ACTIVATIONS[nonlinearity](F.linear(x, weight_ih, bias_ih) + F.linear(hidden, weight_hh, bias_hh))


def vanilla_rnn(x: Tensor, hidden: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    if x.ndim == 2:
        hidden = torch.tanh(F.linear(torch.cat((x, hidden), dim=1), *parameters[:2]))
        return F.linear(hidden, *parameters[2:]), hidden
    outputs = []
    for step in x:
        output, hidden = vanilla_rnn(step, hidden, *parameters)
        outputs.append(output)
    return torch.stack(outputs), hidden
