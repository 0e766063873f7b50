"""Tells a fused module whether it may read a child's weights instead of calling the child."""

from torch import nn

from fusewright.nn._conv import CONV_CLASSES
from fusewright.nn._drop_in import GELU, GroupNorm, Linear, SiLU
from fusewright.nn._instance_norm import INSTANCE_NORM_CLASSES
from fusewright.nn._patches import is_intercepted, is_patched

STOCK_CLASSES: dict[type, type[nn.Module]] = {
    kind: kind.__bases__[0] for kind in (Linear, GroupNorm, GELU, SiLU, *CONV_CLASSES, *INSTANCE_NORM_CLASSES)
}


def is_plain(child: nn.Module, stock: type[nn.Module]) -> bool:
    """Whether it is a `stock`, or ours, with no adapter, parametrization, hook or patch."""
    kind = type(child)
    return STOCK_CLASSES.get(kind, kind) is stock and not is_patched(stock) and not is_intercepted(child)
