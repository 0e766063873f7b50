"""Which modules and functions compute one of our activations."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from fusewright._swap._classes import derivation_of, is_untouched
from fusewright.nn._children import STOCK_CLASSES
from fusewright.nn._drop_in import GELU, SWAP_MARK, SiLU
from fusewright.nn._patches import is_intercepted, is_patched
from fusewright.ops._activation import DEFAULT_SLOPE, ActivationName, checked_activation, leaky_relu_named

# By their paths, so that their libraries need not be imported.
_OF_LIBRARIES: dict[str, ActivationName] = {
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.PytorchGELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "transformers.activations.FastGELUActivation": "gelu_tanh",
    "transformers.activations.AccurateGELUActivation": "gelu_tanh",
    "transformers.activations.SiLUActivation": "silu",
    "timm.layers.activations.GELU": "gelu",
    "timm.layers.activations.GELUTanh": "gelu_tanh",
    "timm.layers.activations.Swish": "silu",
    "timm.layers.activations.Sigmoid": "sigmoid",
    "timm.layers.activations.Tanh": "tanh",
    "timm.layers.activations_me.SwishMe": "silu",
}
_REGISTERED: dict[type, ActivationName] = {}

FUSED_ONLY: dict[type[nn.Module], ActivationName] = {
    nn.ReLU: "relu",
    nn.Tanh: "tanh",
    nn.Sigmoid: "sigmoid",
    nn.LeakyReLU: "leaky_relu",
}
"""On their own, these gain nothing, and keep their classes."""

_FUNCTIONS: tuple[tuple[Any, ActivationName], ...] = (
    (F.gelu, "gelu"),
    (F.silu, "silu"),
    (F.relu, "relu"),
    (torch.relu, "relu"),
    (F.tanh, "tanh"),
    (torch.tanh, "tanh"),
    (F.sigmoid, "sigmoid"),
    (torch.sigmoid, "sigmoid"),
)


def register_activation(cls: type[nn.Module], name: ActivationName) -> None:
    """Tells `swap` that modules of exactly this class compute the activation `name`.

    `swap` tries each such module on a range of values. It leaves one alone whose results differ, or that has
    tensors or other state that could change unseen. Once an attribute that it reads changes, it runs itself.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_activation: cls must be a subclass of nn.Module, but is {cls!r}")
    checked_activation(name, argument="name")
    if name is None:
        raise ValueError("register_activation: name must be an activation, but is None")
    _REGISTERED[cls] = name


def claimed_activation(kind: type) -> ActivationName | None:
    return _REGISTERED.get(kind) or _OF_LIBRARIES.get(f"{kind.__module__}.{kind.__qualname__}")


class Activation(NamedTuple):
    name: ActivationName
    in_place: bool = False
    widens: bool = False
    """Whether it is spelled with operations that autocast runs in float32."""
    in_place_name: ActivationName | None = None
    """If its in-place form saves less."""

    @property
    def final_name(self) -> ActivationName:
        """As the last step of a run."""
        return self.in_place_name or self.name


def _leaky_relu(negative_slope: Any = DEFAULT_SLOPE, inplace: bool = False) -> Activation | None:
    if not isinstance(negative_slope, (int, float)) or (
        inplace and negative_slope < 0
    ):  # stock has no gradient then
        return None
    in_place_name = leaky_relu_named(negative_slope, in_place=True) if inplace else None
    return Activation(leaky_relu_named(negative_slope), inplace, in_place_name=in_place_name)


_BY_CLASS: dict[type, ActivationName] = {**FUSED_ONLY, SiLU: "silu"}
_OF_TORCH = {kind: (Activation(name), Activation(name, in_place=True)) for kind, name in _BY_CLASS.items()}
_STOCK_CLASSES = STOCK_CLASSES | {kind: kind for kind in FUSED_ONLY}
_GELUS = {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}


def _of_function(function: Any) -> Activation | None:
    options = {}
    if isinstance(function, functools.partial) and not function.args:
        function, options = function.func, function.keywords
    if function is F.leaky_relu and set(options) <= {"negative_slope", "inplace"}:
        return _leaky_relu(**options)
    for known, name in _FUNCTIONS:
        if function is known:
            if not options:
                return Activation(name)
            if name == "gelu" and list(options) == ["approximate"]:
                return _GELUS.get(options["approximate"])
            if (function is F.relu or function is F.silu) and list(options) == ["inplace"]:
                return Activation(name, options["inplace"])
    return None


def activation_of(step: Any) -> Activation | None:
    """What a module that `swap` has taken, or a function, computes if nothing intercepts the call."""
    if not isinstance(step, nn.Module):
        return _of_function(step)
    if SWAP_MARK not in step.__dict__:
        return None
    kind: Any = type(step)
    if kind is GELU:
        return _GELUS.get(str(step.approximate))
    in_place = "inplace" in step.__dict__ and bool(step.inplace)
    if kind is nn.LeakyReLU:
        return _leaky_relu(step.negative_slope, in_place)
    if kind in _OF_TORCH:
        return _OF_TORCH[kind][1 if in_place else 0]
    derivation, mark = derivation_of(kind), getattr(step, SWAP_MARK)
    if derivation is None or derivation.role != "activation":
        return None
    finding = mark.get("finding")
    if finding is None or not finding.holds_for(step):
        return None
    return Activation(mark["activation"], in_place or finding.in_place, finding.widens)


def stock_class_of(kind: type) -> type[nn.Module] | None:
    """For a class that a run may have: the one whose `forward` the run replaces."""
    derivation = derivation_of(kind)
    return (
        _STOCK_CLASSES.get(kind) if derivation is None or derivation.role == "parent" else derivation.original
    )


def is_ready(step: Any) -> bool:
    """Whether a step that `swap` has taken may be computed without calling it."""
    kind = type(step)
    if kind in _STOCK_CLASSES:
        return not (is_patched(_STOCK_CLASSES[kind]) or is_intercepted(step))
    if not isinstance(step, nn.Module):
        return True
    derivation = derivation_of(kind)
    return derivation is not None and is_untouched(step, derivation)


def in_stock_type(result: torch.Tensor, activation: Activation) -> torch.Tensor:
    return result.float() if activation.widens and torch.is_autocast_enabled() else result
