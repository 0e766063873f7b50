"""The classes of shapes on which stock PyTorch is the faster route. docs/performance.md has the figures."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusewright._precision import matmul_allows_tf32
from fusewright._routing import capabilities, watchers

_SMALL_WORK = 140_000_000
"""Below this many multiply-adds, latency decides, and one launch of ours wins."""
_FEW_ROWS = 32
_HOPPER = (9, 0)
_FAST_TF32_CARDS = ((8, 0), _HOPPER)
"""By their datasheets, three TF32 products beat plain float32 only on these."""


def skips_routing(x: Tensor) -> bool:
    """For a plain product: whether it is 16-bit, and so bound for stock, and nobody is watching.

    Models make hundreds of these, so they should cost no more than before, and a compiler should see them.
    """
    dtype = x.dtype
    is_half = dtype is torch.bfloat16 or dtype is torch.float16 or torch.is_autocast_enabled("cuda")
    return is_half and not watchers.strict_depth and not (watchers.recorders and not is_compiling())


def product_advantage(rows: Tensor, columns: int, *, is_fused: bool) -> str | None:
    """For `rows @ matrix`, where the matrix has `columns` columns; `is_fused` if an activation follows."""
    is_half = rows.dtype != torch.float32
    if is_half and not is_fused:
        return "cuBLAS is as fast on a plain 16-bit product"
    if rows.numel() * columns < _SMALL_WORK:
        return None

    card, depth = capabilities[rows.get_device()], rows.shape[-1]
    count = rows.numel() // depth
    if is_half:
        if count > _FEW_ROWS and (card != _HOPPER or count * columns < 2_000_000):
            return "cuBLAS has better tiles for a 16-bit product of this size"
    elif matmul_allows_tf32():
        is_deep = depth >= 16 * max(count, columns)
        if card != _HOPPER or (rows.stride(-1) == 1 and min(count, columns) < 2048 and not is_deep):
            return "cuBLAS is faster on a TF32 product of this size and layout"
    elif count > _FEW_ROWS and card not in _FAST_TF32_CARDS:
        return "this card's tensor cores are too slow for split float32"
    return None
