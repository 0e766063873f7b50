"""The classes of shapes on which stock PyTorch is the faster route. docs/performance.md lists them.

The thresholds are fitted to a sweep on an H200. Each function gives its reason, or None for our kernels.
"""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fusewright._precision import convolution_allows_tf32, matmul_allows_tf32, recurrence_allows_tf32
from fusewright._routing import capabilities, watchers

Epilogue = Literal["none", "activation", "gate"]

_TINY_WORK = 250_000
_SMALL_WORK = 100_000_000
"""Below this many multiply-adds, latency decides, and one launch of ours wins."""
_FEW_ROWS = 32
_HOPPER = (9, 0)
_FAST_TF32_CARDS = ((8, 0), _HOPPER)
"""By their datasheets, three TF32 products beat plain float32 only on these."""


def skips_routing(x: Tensor) -> bool:
    """For a plain product: whether it is not float32, and so bound for stock, and nobody is watching.

    Models make hundreds of these, so they should cost no more than before, and a compiler should see them.
    """
    if x.dtype is torch.float32 and not torch.is_autocast_enabled("cuda"):
        return False
    return not watchers.strict_depth and not (watchers.recorders and not is_compiling())


def product_advantage(rows: Tensor, matrix: Tensor, epilogue: Epilogue) -> str | None:
    """For `rows @ matrix.T`."""
    is_half = rows.dtype is not torch.float32
    if is_half and epilogue == "none":
        return "cuBLAS is as fast on a plain 16-bit product"
    depth, columns = rows.shape[-1], matrix.shape[-2]
    if (work := rows.numel() * columns) < _TINY_WORK:
        return None
    count = rows.numel() // depth
    if work >= _SMALL_WORK and count > _FEW_ROWS:
        card = capabilities[rows.get_device()]
        if card != _HOPPER and (is_half or card not in _FAST_TF32_CARDS or matmul_allows_tf32()):
            return "our portable kernels are not expected to beat cuBLAS on this product"
    if depth % (8 if is_half else 4) and rows.stride(-1) == 1:
        is_thin = count <= _FEW_ROWS and depth * columns > 1_000_000
        if is_thin or (count * columns > 2400 if is_half else count > _FEW_ROWS and work < _SMALL_WORK):
            return "cuBLAS is faster on these unaligned rows"
    if is_half:
        return _half_advantage(count, columns, depth, epilogue)
    if work >= _SMALL_WORK // 4 and matmul_allows_tf32():
        is_large = min(count, columns) >= (2048 if rows.stride(-1) == 1 else 1024) and depth >= 768
        if not is_large and depth < 128 * max(count, columns):
            return "cuBLAS is faster on a TF32 product of this size and layout"

    outputs = count * columns
    if (depth < 96 and outputs > 50_000) or (
        epilogue == "none" and depth < 340 and outputs > 200_000 and work < 10**9
    ):
        return "splitting float32 does not pay on so short a sum"
    if (
        epilogue == "none"
        and work < _SMALL_WORK
        and count <= 160
        and (matrix.stride(-1) != 1 or rows.stride(-1) != 1)
    ):
        return "cuBLAS is faster on a thin product in this layout"
    return None


def _half_advantage(count: int, columns: int, depth: int, epilogue: Epilogue) -> str | None:
    outputs = count * columns
    if columns % 8 and depth < 512 and outputs > 500_000:
        return "cuBLAS is faster on these unaligned rows"
    if outputs * depth < _SMALL_WORK:
        is_ahead = count > _FEW_ROWS or depth * columns < 8_000_000
    elif epilogue == "gate":
        is_ahead = depth <= 1280 or (depth % 64 == 0 and outputs >= 8_000_000)
    else:
        is_ahead = depth <= 1024 and outputs >= (3_000_000 if depth > 512 else 800_000)
    return None if is_ahead else "cuBLAS has better tiles for a 16-bit product of this size"


def step_advantage(x: Tensor, hidden: Tensor, *, trains: bool) -> str | None:
    """For one step of a recurrence."""
    if x.ndim != 2 or hidden.ndim != 2:
        return None
    (batch, width), features, is_half = hidden.shape, x.shape[1], x.dtype is not torch.float32
    if (width | features) % (8 if is_half else 4) and width > (512 if is_half else 2048):
        return "cuBLAS is faster on these unaligned rows"
    if (is_half and trains) or (batch > _FEW_ROWS and (is_half or matmul_allows_tf32())):
        return "cuBLAS is faster on the products of this step"
    return None


def sequence_advantage(x: Tensor, batch: int, width: int) -> str | None:
    """For `nn.RNN` in inference."""
    is_half = x.dtype is not torch.float32
    if not torch._C._get_cudnn_enabled() or not (is_half or recurrence_allows_tf32()):
        return None
    if width <= (64 if is_half else 128) and batch >= 8 and x.dtype is not torch.bfloat16:
        return "cuDNN is faster on so narrow a recurrence"
    if width > 512 and batch * width > (16_000 if is_half else 64_000):
        return "cuDNN is faster where the weights do not stay on chip"
    return None


def _tiles(x: Tensor, weight: Tensor, stride: Sequence[int]) -> float:
    """Of 256 outputs by 64 channels."""
    pixels = x.shape[0] * x.shape[2] * x.shape[3] * stride[0] * stride[1]
    return pixels / 256 * math.ceil(weight.shape[1] / 64)


def convolution_advantage(
    x: Tensor, weight: Tensor, stride: Sequence[int], groups: int, *, normalizes: bool
) -> str | None:
    inputs, outputs, height, width = weight.shape
    if groups != 1 or min(stride) < 1:
        return None
    depth, is_half = inputs * height * width / (stride[0] * stride[1]), x.dtype is not torch.float32
    is_channels_last = x.stride(1) == 1
    if is_half and (normalizes or not is_channels_last) and outputs > 4:
        return None
    if depth >= 270 and _tiles(x, weight, stride) < 48:
        return "cuDNN splits the long sums of so small a convolution"
    if (depth >= 340 and inputs > 10 * outputs and outputs <= 32) or (
        depth >= 128 and outputs <= 8 and is_channels_last
    ):
        return "cuDNN is faster with so few output channels"
    if depth >= 360 and is_channels_last and not normalizes and (is_half or convolution_allows_tf32()):
        return "cuDNN is faster on a deep channels_last convolution"
    return None


def convolution_backward_advantage(
    x: Tensor, weight: Tensor, stride: Sequence[int], groups: int
) -> str | None:
    inputs, outputs, height, width = weight.shape
    if groups != 1 or torch.are_deterministic_algorithms_enabled() or torch._C._get_cudnn_deterministic():
        return None
    is_even = height % stride[0] == 0 and width % stride[1] == 0 and min(stride) > 1
    if is_even and _tiles(x, weight, stride) > 128 and inputs <= 8 * outputs:
        return None
    return "cuDNN is faster on the gradients of this convolution"
