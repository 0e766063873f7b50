"""Finds what watches or transforms torch's calls. While anything does, the stock spelling must run.

Our eager calls go around the dispatcher, so none of these would see them.
"""

from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling

from fusewright._constant import constant
from fusewright._native import extension
from fusewright._watching import watchers

_are_transforms_active = torch._C._are_functorch_transforms_active
_is_jit_tracing = torch._C._is_tracing
_has_function_modes = torch._C._is_torch_function_mode_enabled
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
dispatch_mode_count = torch._C._len_torch_dispatch_stack

DISPATCH_MODE = "a dispatch mode is active"

# What the stock spellings of our operations, and torch's modules, look up when they run.
_IN_FUNCTIONAL = (
    *("linear", "group_norm", "instance_norm", "batch_norm", "gelu", "silu", "relu", "leaky_relu"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
)
_IN_TORCH = ("matmul", "addmm", "group_norm", "relu", "tanh", "sigmoid")


def _genuine(owner: ModuleType, name: str) -> Any:
    """None if it was replaced before we were imported."""
    function = getattr(owner, name)
    is_genuine = isinstance(function, BuiltinFunctionType) or getattr(function, "__globals__", None) is vars(
        F
    )
    return function if is_genuine and function.__name__ == name else None


_FUNCTIONS = tuple(
    (owner, name, _genuine(owner, name))
    for owner, names in ((F, _IN_FUNCTIONAL), (torch, _IN_TORCH))
    for name in names
)

REAL_TYPES = (torch.Tensor, torch.nn.Parameter)

# While all these are as usual, eager calls take a short cut.
extension.set_screen(
    (_has_function_modes, _are_transforms_active, _is_jit_tracing, dispatch_mode_count),
    (
        *((vars(owner), name, genuine) for owner, name, genuine in _FUNCTIONS),
        (vars(forward_ad), "_current_level", -1),
        (vars(profiler), "_is_profiler_enabled", False),
        (vars(torch.version), "hip", None),
    ),
    (vars(watchers), "strict_depth", 0),
    (vars(watchers), "recorders", ()),
)


@constant
def _patch() -> str | None:
    for owner, name, genuine in _FUNCTIONS:
        function = getattr(owner, name)
        # One of ours would call itself, and a patch from before our import may have been undone.
        if function is genuine or str(getattr(function, "__module__", "")).startswith("fusewright"):
            continue
        if genuine is not None or _genuine(owner, name) is None:
            return f"{owner.__name__}.{name} has been replaced"
    return None


def _traced_patch() -> str | None:
    """Dynamo guards on the functions that it sees used, and so asks again once one has been replaced."""
    for owner, names in ((F, _IN_FUNCTIONAL), (torch, _IN_TORCH)):
        for name in names:
            callable(getattr(owner, name))
    return _patch()


def _has_foreign_function_mode() -> bool:
    """torch's own are how it exports, and how it keeps a default device."""
    for mode in torch.overrides._get_current_function_mode_stack():
        if not type(mode).__module__.startswith("torch."):
            return True
    return False


def _has_foreign_dispatch_mode() -> bool:
    """torch's private ones are how it traces, and how it checks a compiled graph."""
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    return not all(mode.is_infra_mode() or type(mode).__module__.startswith("torch._") for mode in modes)


def operator_observer() -> str | None:
    """Those that lie within the dispatcher, and so also concern a call of one of our operators."""
    if _are_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode autograd is active"
    if is_dynamo_compiling():  # it runs the frame eagerly under the rest
        return None
    if _is_jit_tracing():
        return "torch.jit is tracing"
    if dispatch_mode_count():
        if torch.onnx.is_in_onnx_export():
            return "ONNX has only stock operations"
        if _has_foreign_dispatch_mode():
            return DISPATCH_MODE
    return None


def observer() -> str | None:
    """What would miss a call that ran on our kernels."""
    if not is_dynamo_compiling() and extension.is_unobserved():
        return None
    # The Dynamo of torch 2.10 cannot trace the quick check.
    if (is_dynamo_compiling() or _has_function_modes()) and _has_foreign_function_mode():
        return "a function mode is active"
    return (_traced_patch() if is_dynamo_compiling() else _patch()) or operator_observer()


def are_saves_hooked() -> bool:
    """Whether what autograd saves now goes to hooks, as in a checkpoint.

    A checkpoint pairs the tensors of its two passes by their order alone, and either pass may run on stock.
    So both must save just what stock does.
    """
    return not is_dynamo_compiling() and _saved_tensor_hooks(False) is not None and torch.is_grad_enabled()
