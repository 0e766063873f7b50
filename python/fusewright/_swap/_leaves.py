"""Swaps single modules, by their exact type."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from fusewright import _routing
from fusewright import nn as ours
from fusewright._speed import skips_routing
from fusewright._swap import _activations
from fusewright._swap._classes import derivation_of, derive, obstacle_to_deriving
from fusewright.nn._children import is_plain
from fusewright.nn._drop_in import SWAP_MARK, is_left_to_compiler, norm_input
from fusewright.nn._patches import own_forward
from fusewright.ops._activation import activate
from fusewright.ops._group_norm import group_norm
from fusewright.ops._linear import linear

DROP_INS: dict[type[nn.Module], type[nn.Module]] = {
    kind.__bases__[0]: kind
    for kind in (
        ours.Linear,
        ours.GELU,
        ours.SiLU,
        ours.GroupNorm,
        ours.ConvTranspose2d,
        ours.RNN,
        ours.RNNCell,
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
    return _activations.in_stock_type(activate(x, activation.name), activation)


def _linear(module: Any, x: Tensor) -> Tensor | None:
    return linear(x, module.weight, module.bias)


def _transposed_linear(module: Any, x: Tensor) -> Tensor | None:
    if skips_routing(x):
        return None
    weight, bias = module.weight, module.bias
    return None if _routing.declines("linear", (x, weight, bias)) else linear(x, weight.t(), bias)


def _norm(module: Any, x: Tensor, activation: Any = None) -> Tensor | None:
    weight, bias = module.weight, module.bias
    if module._fast_norm or is_left_to_compiler(module) or _routing.declines("group_norm", (x, weight, bias)):
        return None
    return group_norm(
        norm_input(module, x), module.num_groups, weight, bias, module.eps, activation=activation
    )


def _norm_then_activation(module: Any, x: Tensor) -> Any:
    activation = _activations.activation_of(module.act) if getattr(module, SWAP_MARK)["fuse"] else None
    if activation is not None and is_plain(module.drop, nn.Identity) and _activations.is_ready(module.act):
        return _norm(module, x, activation.name)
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
def _derived(original: Any, role: str, stock: Callable[..., Any]) -> type[nn.Module]:
    body = _BODIES[role]

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = body(self, args[0]) if len(args) == 1 and not kwargs else None
        return stock(self, *args, **kwargs) if result is None else result

    return derive(original, role, {"forward": forward})


def leaf_class(original: Any, role: str) -> type[nn.Module] | None:
    stock = own_forward(original)
    return None if stock is None or obstacle_to_deriving(original) else _derived(original, role, stock)


def role_of(kind: type) -> str | None:
    derivation = derivation_of(kind)
    return None if derivation is None else derivation.role


class Unswappable(Exception):
    """Its message says why."""


def swap_leaf(module: nn.Module, options: dict[str, bool]) -> bool:
    """Whether it changed the module's class."""
    kind = type(module)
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
    if "forward" in vars(module) or own_forward(kind) is None:
        raise Unswappable("its forward has been replaced")
    if claimed:
        if (found := _activations.examine(module, claimed)) is None:
            raise Unswappable(f"it has parameters or children, or its results are not those of {claimed}")
        mark.update(found)
    replacement = DROP_INS[kind] if role is None else leaf_class(kind, role)
    if replacement is None:
        raise Unswappable(obstacle_to_deriving(kind))
    vars(module)[SWAP_MARK], module.__class__ = mark, replacement
    return True
