"""Fused CUDA kernels for PyTorch: activations, products, norms, convolution, recurrence, attention."""

import typing

from fusewright import _native, nn
from fusewright._enable import disable, enable, enabled
from fusewright._watching import Call, record, strict
from fusewright.ops._activation import ActivationName, gated_activation, gelu, silu
from fusewright.ops._attention import attention
from fusewright.ops._conv import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose2d_group_norm,
    conv_transpose3d,
)
from fusewright.ops._gated_linear import gated_linear
from fusewright.ops._group_norm import group_norm
from fusewright.ops._instance_norm import instance_norm
from fusewright.ops._linear import linear
from fusewright.ops._matmul import matmul
from fusewright.ops._rnn import rnn_cell, vanilla_rnn

if typing.TYPE_CHECKING:
    from fusewright._swap import SwapReport, register_activation, swap, unswap
else:

    def __getattr__(name: str) -> object:
        """`swap` and its companions load on first use, since they would add a quarter to the import."""
        if name not in __all__:
            raise AttributeError(f"module 'fusewright' has no attribute {name!r}")
        from fusewright import _swap

        return getattr(_swap, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__: str = _native.extension.version()

__all__ = [
    "ActivationName",
    "Call",
    "SwapReport",
    "attention",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose2d_group_norm",
    "conv_transpose3d",
    "disable",
    "enable",
    "enabled",
    "gated_activation",
    "gated_linear",
    "gelu",
    "group_norm",
    "instance_norm",
    "linear",
    "matmul",
    "nn",
    "record",
    "register_activation",
    "rnn_cell",
    "silu",
    "strict",
    "swap",
    "unswap",
    "vanilla_rnn",
]
