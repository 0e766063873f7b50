"""Swaps single modules, by their exact type."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.parametrize import type_before_parametrizations

from fusewright import _routing
from fusewright import nn as ours
from fusewright._observers import are_saves_hooked, observer
from fusewright._precision import lowered
from fusewright._routing import skips_routing
from fusewright._swap import _activations
from fusewright._swap._classes import derivation_of, derive, obstacle_to_deriving, with_base_replaced
from fusewright._swap._examination import examine
from fusewright.nn._children import is_plain
from fusewright.nn._conv import CONV_CLASSES
from fusewright.nn._drop_in import SWAP_MARK, is_left_to_compiler, run_norm
from fusewright.nn._instance_norm import INSTANCE_NORM_CLASSES
from fusewright.nn._patches import own_forward
from fusewright.ops._activation import activate
from fusewright.ops._linear import linear

DROP_INS: dict[type[nn.Module], type[nn.Module]] = {
    kind.__bases__[0]: kind
    for kind in (
        ours.Linear,
        ours.GELU,
        ours.SiLU,
        ours.GroupNorm,
        *INSTANCE_NORM_CLASSES,
        *CONV_CLASSES,
        *(ours.RNN, ours.LSTM, ours.GRU, ours.RNNCell, ours.LSTMCell, ours.GRUCell),
    )
}

_ROLES = {
    "transformers.pytorch_utils.Conv1D": "transposed_linear",
    "timm.layers.linear.Linear": "linear",
    "timm.layers.norm.GroupNorm": "norm",
    "timm.layers.norm.GroupNorm1": "norm",
    "timm.layers.norm_act.GroupNormAct": "norm_then_activation",
    "timm.layers.norm_act.GroupNorm1Act": "norm_then_activation",
}


# Each of these gives None to leave the call to the class's own `forward`.


def _activation(module: Any, x: Tensor) -> Tensor | None:
    activation = None if is_compiling() else _activations.activation_of(module)
    if activation is None or activation.in_place or _routing.declines("activation", (x,)):
        return None
    if _routing.declines_hooked("activation"):
        return None
    return _activations.in_stock_type(activate(x, activation.name), activation)


def _linear(module: Any, x: Tensor) -> Tensor | None:
    return linear(x, module.weight, module.bias)


def transposed_weight(module: Any) -> Any:
    """Autocast caches its copy of a weight, but not of a view."""
    return lowered(module.weight)[0].t()  # type: ignore[union-attr]


def _transposed_linear(module: Any, x: Tensor) -> Tensor | None:
    if skips_routing(x) or _routing.declines("linear", (x, *module._parameters.values())):
        return None
    if not x.is_contiguous() and _routing.declines_hooked("linear"):  # it views what `F.linear` would not
        return None
    return linear(x, transposed_weight(module), module.bias)


def _norm(module: Any, x: Tensor, activation: Any = None) -> Tensor | None:
    is_fast = module._fast_norm if hasattr(module, "_fast_norm") else module.fast_norm  # timm up to 1.0.12
    return None if is_fast or is_left_to_compiler(module) else run_norm(module, x, None, activation)


def suits_kernels(weight: Tensor) -> bool:
    return weight.is_cuda and weight.dtype in _routing.KERNEL_DTYPES


def may_fuse(*weights: Tensor | None) -> bool:
    """Otherwise the children are called, and show, save and compute exactly what they did before."""
    for weight in weights:
        if weight is not None and not (type(weight) in _routing.PLAIN_TYPES and suits_kernels(weight)):
            return False
    return not (observer() or are_saves_hooked())


def _norm_then_activation(module: Any, x: Tensor) -> Any:
    fuses = getattr(module, SWAP_MARK)["fuse"] and may_fuse(*module._parameters.values())
    activation = _activations.activation_of(module.act) if fuses else None
    if activation is not None and is_plain(module.drop, nn.Identity) and _activations.is_ready(module.act):
        return _norm(module, x, activation.final_name)
    normalized = _norm(module, x)
    return None if normalized is None else module.act(module.drop(normalized))


_BODIES: dict[str, Callable[..., Any]] = {
    "activation": _activation,
    "linear": _linear,
    "transposed_linear": _transposed_linear,
    "norm": _norm,
    "norm_then_activation": _norm_then_activation,
}


@functools.cache
def _derived(original: Any, role: str, stock: Callable[..., Any], code: CodeType) -> type[nn.Module]:
    """`code` tells a reloaded `forward` from the old one."""
    body = _BODIES[role]

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = body(self, args[0]) if len(args) == 1 and not kwargs else None
        return stock(self, *args, **kwargs) if result is None else result

    def without_finding(self: nn.Module) -> Any:
        state = original.__getstate__(self)
        return state | {SWAP_MARK: getattr(self, SWAP_MARK) | {"finding": None}}

    def examine_again(self: nn.Module, state: Any) -> None:
        """The class may have changed since the module was pickled."""
        original.__setstate__(self, state)
        mark = state[SWAP_MARK]
        vars(self)[SWAP_MARK] = mark | {"finding": examine(self, original, mark["activation"])}

    pickling = (
        {"__getstate__": without_finding, "__setstate__": examine_again} if role == "activation" else {}
    )
    return derive(original, role, {"forward": forward}, (), **pickling)


def _obstacle(kind: Any) -> str | None:
    if hasattr(kind.forward, "__wrapped__"):
        return "its forward has a decorator"
    if kind.__getstate__ is not nn.Module.__getstate__:
        return "its class has its own way to be pickled"
    return "its forward has been replaced" if own_forward(kind) is None else obstacle_to_deriving(kind)


def leaf_class(original: Any, role: str) -> type[nn.Module] | None:
    return (
        None if _obstacle(original) else _derived(original, role, original.forward, original.forward.__code__)
    )


def role_of(kind: type) -> str | None:
    derivation = derivation_of(kind)
    return None if derivation is None else derivation.role


class Unswappable(Exception):
    """Its message says why."""


def swap_leaf(module: nn.Module, options: dict[str, bool], was_swapped: bool) -> bool:
    """Whether it changed the module's class. A `forward` on one that was swapped may be a wrapper of ours."""
    kind = type(module)
    if isinstance(module, _ConvNd) and "forward" not in vars(kind):  # as under `weight_norm`
        kind = type_before_parametrizations(module)
    mark: dict[str, Any] = {"original": kind, **options}
    if kind in _activations.FUSED_ONLY:
        vars(module)[SWAP_MARK] = mark
        return False
    claimed = None if kind in DROP_INS else _activations.claimed_activation(kind)
    role = "activation" if claimed else _ROLES.get(f"{kind.__module__}.{kind.__qualname__}")
    if role is None and kind not in DROP_INS:
        base = next((base for base in DROP_INS if isinstance(module, base)), None)
        if base is None or isinstance(module, DROP_INS[base]):
            return False
        raise Unswappable(f"it is a subclass of {base.__name__}, and may compute something else")
    if ("forward" in vars(module) and not was_swapped) or (role is None and own_forward(kind) is None):
        raise Unswappable("its forward has been replaced")
    replacement = DROP_INS[kind] if role is None else leaf_class(kind, role)
    if replacement is None:
        raise Unswappable(_obstacle(kind))
    if claimed:
        if (finding := examine(module, kind, claimed)) is None:
            raise Unswappable(f"it has state or children, or its results are not those of {claimed}")
        mark.update(activation=claimed, finding=finding)
    vars(module)[SWAP_MARK], module.__class__ = mark, with_base_replaced(type(module), kind, replacement)
    return True
