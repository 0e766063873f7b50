"""The classes of shapes on which stock PyTorch is the faster route. docs/performance.md lists them.

The thresholds are fitted to sweeps on Hopper. Each function gives its reason, or None for our kernels.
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

PLAIN_HALF_PRODUCT = "cuBLAS is as fast on a plain 16-bit product"
_THIN = "cuBLAS is faster on so thin a product"
_UNALIGNED = "cuBLAS is faster on these unaligned rows"

_TINY_WORK = 1_000_000
"""Below this many multiply-adds, a launch is all the cost."""
_SMALL_WORK = 100_000_000
"""Below this many, latency decides, whichever the card."""
_FEW_ROWS = 32
_HOPPER = (9, 0)
_FAST_TF32_CARDS = ((8, 0), _HOPPER)
"""By their datasheets, three TF32 products beat plain float32 only on these."""


def skips_routing(x: Tensor) -> bool:
    """For a plain product: whether it is not float32, and so bound for stock, and nobody is watching.

    Models make hundreds of these, so they should cost no more than before, and a compiler should see them.
    """
    if x.dtype is torch.float32 and not torch.is_autocast_enabled():
        return False
    return not watchers.strict_depth and not (watchers.recorders and not is_compiling())


def product_advantage(rows: Tensor, matrix: Tensor, epilogue: Epilogue) -> str | None:
    """For `rows @ matrix.T`."""
    is_half = rows.dtype is not torch.float32
    if is_half and epilogue == "none":
        return PLAIN_HALF_PRODUCT
    depth, columns = rows.shape[-1], matrix.shape[-2]
    if (work := rows.numel() * columns) < _TINY_WORK:
        return None
    count = rows.numel() // depth
    if work >= _SMALL_WORK and count > _FEW_ROWS:
        card = capabilities[rows.get_device()]
        if card != _HOPPER and (is_half or card not in _FAST_TF32_CARDS or matmul_allows_tf32()):
            return "our portable kernels are not expected to beat cuBLAS on this product"
    if epilogue == "activation" and count > 14_000 and columns <= _FEW_ROWS and work < 2 * _SMALL_WORK:
        return _THIN
    if not is_half and not matmul_allows_tf32():
        is_transposed = epilogue == "none" and rows.stride(-1) != 1
        return _transposed_float32_advantage(count, columns, depth) if is_transposed else None
    if epilogue == "none":
        return _plain_tf32_advantage(count, columns, depth, is_k_major=rows.stride(-1) == 1)
    return _fusion_advantage(count, columns, depth, rows.element_size(), is_gated=epilogue == "gate")


def _transposed_float32_advantage(count: int, columns: int, depth: int) -> str | None:
    outputs = count * columns
    if depth <= 48:
        return _UNALIGNED if columns % 4 and outputs > 200_000 else None
    return _THIN if 4 < min(count, columns) <= _FEW_ROWS and outputs > 45_000 else None


def _plain_tf32_advantage(count: int, columns: int, depth: int, *, is_k_major: bool) -> str | None:
    is_large = min(count, columns) >= (2048 if is_k_major else 1024) and depth >= 768
    return None if is_large or count < 4 else "cuBLAS is faster on a plain TF32 product of this size"


def _fusion_advantage(count: int, columns: int, depth: int, size: int, *, is_gated: bool) -> str | None:
    """cuBLAS has more tiles to choose from, which outweighs a saved pass once the product is long enough."""
    if depth * size % 16 or columns * size % 16:
        is_behind = size == 2 and depth % 8 and 4 < count <= 96 and depth * columns > 6_000_000
        return _UNALIGNED if is_behind else None
    outputs = count * columns
    if outputs >= 8_000_000 and (size == 4 or (is_gated and depth % 64 == 0)):
        return None
    product_microseconds = depth * size * max(outputs / 7e8, (count + columns) / 4e6)
    pass_microseconds = 2 + outputs * size / 1.75e6
    most_passes = 10 if count <= _FEW_ROWS else 3 if is_gated else min(0.4 + outputs / 4e6, 2.6)
    if size == 4:
        most_passes = max(most_passes, 5 if is_gated else 1.5)
    if product_microseconds > most_passes * pass_microseconds:
        return "cuBLAS has better tiles for so long a product"
    return None


def step_advantage(hidden: Tensor, weight: Tensor) -> str | None:
    """For one step of a recurrence. `weight` is the one that multiplies the state."""
    if hidden.ndim != 2 or hidden.shape[0] <= 128 or hidden.shape[1] <= 800 or weight.ndim != 2:
        return None
    is_aligned = all(tensor.shape[1] * hidden.element_size() % 16 == 0 for tensor in (hidden, weight))
    if is_aligned and (hidden.dtype is not torch.float32 or matmul_allows_tf32()):
        return "cuBLAS is faster on the products of so large a step"
    return None


def sequence_advantage(x: Tensor, batch: int, width: int) -> str | None:
    """For `nn.RNN` in inference."""
    is_half = x.dtype is not torch.float32
    if not torch._C._get_cudnn_enabled() or not (is_half or recurrence_allows_tf32()):
        return None
    if width <= 128 and batch > (200 if width % 4 else 1000) and x.dtype is not torch.bfloat16:
        return "cuDNN is faster on a large batch of so narrow a recurrence"
    if is_half and width > 800 and width % 8 == 0 and batch >= 20:
        return "cuDNN is faster where the weights do not stay on chip"
    return None


def _suits_cudnns_tensor_cores(x: Tensor) -> bool:
    return x.dtype is not torch.float32 or convolution_allows_tf32()


def _is_cudnns_best_layout(x: Tensor) -> bool:
    """Whether its tensor cores can take `x` with no pass to transpose it."""
    return x.stride(1) == 1 and _suits_cudnns_tensor_cores(x)


def portable_convolution_advantage(x: Tensor, weight: Tensor, groups: int) -> str | None:
    """Off Hopper, only a small convolution or one in full float32 on an A100 is a clear win."""
    card = capabilities[x.get_device()]
    if card == _HOPPER or groups != 1 or x.numel() * math.prod(weight.shape[1:]) < _SMALL_WORK:
        return None
    if card in _FAST_TF32_CARDS and not _suits_cudnns_tensor_cores(x):
        return None
    return "our portable kernels are not expected to beat cuDNN on this convolution"


def convolution_advantage(x: Tensor, weight: Tensor, stride: Sequence[int], groups: int) -> str | None:
    """For one without a norm."""
    if reason := portable_convolution_advantage(x, weight, groups):
        return reason
    if groups != 1 or not _is_cudnns_best_layout(x):
        return None
    inputs, outputs, height, width = weight.shape
    if inputs * height * width >= 360 * stride[0] * stride[1] and outputs > 32:
        return "cuDNN is faster on a deep channels_last convolution"
    if outputs <= 16 and inputs <= 96 and x.numel() > 15_000 * inputs:
        return "cuDNN is faster on large channels_last images of so few channels"
    return None


def convolution_backward_advantage(
    x: Tensor, weight: Tensor, stride: Sequence[int], groups: int
) -> str | None:
    if groups != 1 or torch.are_deterministic_algorithms_enabled() or torch._C._get_cudnn_deterministic():
        return None
    if capabilities[x.get_device()] != _HOPPER:
        return "our portable kernels are not expected to beat cuDNN on these gradients"
    inputs, outputs, height, width = weight.shape
    is_wide = inputs >= 128 and inputs * outputs >= 16_000 and x.numel() >= 2000 * inputs
    if is_wide and height * width >= 3 * stride[0] * stride[1] and _suits_cudnns_tensor_cores(x):
        return "cuDNN is faster on the gradients of so wide a convolution"
    if max(stride) == 1 and outputs > 32 and _is_cudnns_best_layout(x):
        return "cuDNN is faster on channels_last gradients with stride 1"
    return convolution_advantage(x, weight, stride, groups)
