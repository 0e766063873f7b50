"""`swap` and its companions.

Pickles of swapped models name `fusewright._swap.restore`, so that path and its arguments must last.
"""

from collections.abc import Iterable

from torch import nn

from fusewright._swap._activations import register_activation
from fusewright._swap._leaves import leaf_class
from fusewright._swap._parents import parent_class
from fusewright._swap._report import SwapReport
from fusewright._swap._walk import swap, unswap

__all__ = ["SwapReport", "register_activation", "restore", "swap", "unswap"]


def restore(original: type[nn.Module], role: str, sites: Iterable[str] = ()) -> nn.Module:
    """An empty module of the class that `swap` derives from `original`, or of that itself if it now can't."""
    kind = parent_class(original, frozenset(sites)) if role == "parent" else leaf_class(original, role)
    return object.__new__(kind or original)
