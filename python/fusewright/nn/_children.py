"""Tells a fused module whether it may read a child's weights instead of calling the child."""

from torch import nn
from torch.nn.modules import module as module_internals

from fusewright.nn._drop_in import ConvTranspose2d, GroupNorm, Linear

_PLAIN_TYPES = (Linear, GroupNorm, ConvTranspose2d, nn.Linear, nn.GroupNorm, nn.ConvTranspose2d)


def are_plain(*children: nn.Module) -> bool:
    """False once an adapter, a parametrization, a hook or a replaced `forward` could change what one does.

    These are often added long after construction, so this is asked on every call.
    """
    if (
        module_internals._global_forward_hooks
        or module_internals._global_forward_pre_hooks
        or module_internals._global_backward_hooks
        or module_internals._global_backward_pre_hooks
    ):
        return False
    for child in children:
        if type(child) not in _PLAIN_TYPES or "forward" in child.__dict__:
            return False
        if (
            child._forward_hooks
            or child._forward_pre_hooks
            or child._backward_hooks
            or child._backward_pre_hooks
        ):
            return False
    return True
