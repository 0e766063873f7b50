"""The classes of shapes on which stock PyTorch is the faster route. docs/performance.md has the figures."""

import torch
from torch import Tensor


def product_advantage(rows: Tensor, columns: int, *, is_fused: bool) -> str | None:
    """For `rows @ matrix`, where the matrix has `columns` columns; `is_fused` if an activation follows."""
    if rows.dtype != torch.float32 and not is_fused:
        return "cuBLAS is as fast on a plain 16-bit product"
    return None
