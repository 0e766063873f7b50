"""Finds what users have attached to a module or its class, which we must not bypass.

These are often added long after construction, so they are asked about on every call.
"""

from typing import Any

from torch import nn
from torch.nn.modules import module as module_internals


def own_forward(kind: type[nn.Module]) -> Any:
    """The class's `forward`, or None if that comes from another module than the class that has it."""
    owner = next(base for base in kind.__mro__ if "forward" in vars(base))
    namespace = getattr(kind.forward, "__globals__", {})
    return kind.forward if namespace.get("__name__") == owner.__module__ else None


_STOCK_FORWARDS: dict[type, Any] = {
    kind: own_forward(kind)
    for kind in (
        *(nn.Linear, nn.GroupNorm, nn.Sequential),
        *(nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell),
        *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
        *(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
        *(nn.GELU, nn.SiLU, nn.ReLU, nn.LeakyReLU, nn.Tanh, nn.Sigmoid, nn.Identity),
    )
}


GLOBAL_HOOKS = (
    module_internals._global_forward_hooks,
    module_internals._global_forward_pre_hooks,
    module_internals._global_backward_hooks,
    module_internals._global_backward_pre_hooks,
)


def is_patched(kind: type[nn.Module]) -> bool:
    """Whether one of torch's classes has been given another `forward`, as some LoRA loaders do."""
    return kind.forward is not _STOCK_FORWARDS[kind]


def stock_helper(kind: type[nn.Module], name: str) -> Any:
    """A method that `forward` calls, or None unless it is torch's own."""
    namespace = getattr(getattr(kind, name), "__globals__", {})
    return getattr(kind, name) if str(namespace.get("__name__")).startswith("torch.nn.modules.") else None


def has_stock_helper(module: nn.Module, name: str) -> bool:
    """Tiling extensions replace a convolution's."""
    return name not in module.__dict__ and stock_helper(type(module), name) is not None


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling it does more than run the `forward` of its class."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or module_internals._global_forward_hooks
        or module_internals._global_forward_pre_hooks
        or module_internals._global_backward_hooks
        or module_internals._global_backward_pre_hooks
    )
