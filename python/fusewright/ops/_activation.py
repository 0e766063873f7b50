"""The activations: their names, their stock spellings, and the elementwise operations."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._native import launcher
from fusewright.ops._operation import Operation, Results

ActivationName = Literal["gelu", "gelu_tanh", "silu", "relu", "tanh", "sigmoid"]

# The values of the C++ enum Activation.
CODES: dict[str | None, int] = {
    None: 0,
    "gelu": 1,
    "gelu_tanh": 2,
    "silu": 3,
    "relu": 4,
    "tanh": 5,
    "sigmoid": 6,
}

_activate = launcher("activate")


def check_activation(name: str | None, argument: str = "activation") -> None:
    if not (name is None or (isinstance(name, str) and name in CODES)):
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, CODES))}, but is {name!r}")


def stock_activation(x: Tensor, name: str | None) -> Tensor:
    if name is None:
        return x
    if name in ("gelu", "gelu_tanh"):
        return F.gelu(x, approximate="none" if name == "gelu" else "tanh")
    if name == "silu":
        return F.silu(x)
    result: Tensor = getattr(torch, name)(x)
    return result


class _Elementwise(Operation):
    schema = "(Tensor x, str activation) -> Tensor"
    decomposes = True

    def stock(self, x: Tensor, activation: str) -> Results:
        return (stock_activation(x, activation),)

    def allocate(self, x: Tensor, activation: str) -> Results:
        return (torch.empty_like(x),)

    def launch(self, output: Tensor, x: Tensor, activation: str) -> None:
        _activate(output, x, CODES[activation])


class _Gelu(_Elementwise):
    name = "gelu"


class _Silu(_Elementwise):
    name = "silu"


_gelu, _silu = _Gelu(), _Silu()


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`torch.nn.functional.gelu`: the erf form, or the tanh form with `approximate="tanh"`."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', but is {approximate!r}")
    return _gelu(x, "gelu" if approximate == "none" else "gelu_tanh")[0]


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`"""
    return _silu(x, "silu")[0]
