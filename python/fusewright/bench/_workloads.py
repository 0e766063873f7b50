"""The rows of the benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Draw = Callable[..., Tensor]
"""Takes a shape and gives normal random values, on the row's device and in its type."""


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    inputs: Callable[[Draw], tuple[Tensor, ...]]
    run: Callable[..., Any]
    """Takes the module that has the functions (fusewright, or its stock twin), then the inputs."""
    other_peers: dict[str, Callable[..., Any]] = field(default_factory=dict)
    product: tuple[int, int, int] | None = None
    """M, N and K of the 16-bit products that bound it from below, if they do so more than its bytes."""
    product_count: int = 1
    dtype: torch.dtype = torch.float32
    matmul_tf32: bool = False
    convolution_tf32: bool = True
    trains: bool = False
    """Whether a call also takes the gradient of every input."""


def _rnn_cell(batch: int, features: int, hidden: int, outputs: int) -> Workload:
    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        i2h = draw(hidden, features + hidden) * (features + hidden) ** -0.5, draw(hidden)
        return (
            draw(batch, features),
            draw(batch, hidden),
            *i2h,
            draw(outputs, hidden) * hidden**-0.5,
            draw(outputs),
        )

    description = f"vanilla_rnn, one step: B {batch}, I {features}, H {hidden}, O {outputs}"
    return Workload("rnn_cell", description, inputs, lambda ops, *args: ops.vanilla_rnn(*args))


def _linear(
    name: str, m: int, k: int, n: int, activation: str, scale: float = 1.0, **options: Any
) -> Workload:
    def run(ops: ModuleType, *args: Tensor) -> Any:
        return ops.linear(*args, activation=activation, scale=scale)

    def cublaslt(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True)

    return Workload(
        name,
        f"linear {m}x{k} -> {n}, {activation}" + (f", scale {scale:g}" if scale != 1.0 else ""),
        lambda draw: (draw(m, k), draw(n, k) * k**-0.5, draw(n)),
        run,
        {"cublaslt": cublaslt} if activation == "gelu_tanh" else {},
        **options,
    )


def _swiglu(name: str, m: int, k: int, n: int) -> Workload:
    return Workload(
        name,
        f"gated_linear {m}x{k} -> {n}, silu",
        lambda draw: (draw(m, k), draw(n, k) * k**-0.5, draw(n, k) * k**-0.5),
        lambda ops, *args: ops.gated_linear(*args),
        product=(m, n, k),
        product_count=2,
        dtype=torch.bfloat16,
    )


def _gelu(size: int) -> Workload:
    return Workload(
        "gelu",
        f"tanh GELU, {size}x{size}",
        lambda draw: (draw(size, size),),
        lambda ops, x: ops.gelu(x, "tanh"),
    )


def _convt_gelu_gn(batch: int, in_channels: int, size: int, out_channels: int) -> Workload:
    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        weight = draw(in_channels, out_channels, 4, 4) * (4 * in_channels) ** -0.5
        return draw(batch, in_channels, size, size), weight, *(draw(out_channels) for _ in range(3))

    def run(ops: ModuleType, x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor, shift: Tensor) -> Any:
        return ops.conv_transpose2d_group_norm(
            x, weight, bias, 2, num_groups=8, norm_weight=gain, norm_bias=shift, pre_activation="gelu"
        )

    description = (
        f"{batch}x{in_channels}x{size}x{size} -> {out_channels} channels, kernel 4, stride 2, GELU, 8 groups"
    )
    return Workload("convt_gelu_gn", description, inputs, run)


def _matmul_tn(name: str, k: int, m: int, n: int) -> Workload:
    return Workload(
        name,
        f"A.T @ B, A {k}x{m}, B {k}x{n}",
        lambda draw: (draw(k, m), draw(k, n)),
        lambda ops, a, b: ops.matmul(a.T, b),
        product=(m, n, k),
        product_count=3,
    )


_linear_swish = partial(_linear, "linear_swish", activation="silu", scale=2.0)

HEADLINE = (
    _rnn_cell(8, 1024, 256, 128),
    _linear_swish(128, 1024, 512),
    _gelu(2000),
    _convt_gelu_gn(128, 32, 32, 64),
    _matmul_tn("matmul_tn", 4096, 1024, 2048),
)

SMALL = (
    _rnn_cell(8, 128, 64, 32),
    _linear_swish(32, 128, 64),
    _gelu(200),
    _convt_gelu_gn(2, 8, 8, 16),
    _matmul_tn("matmul_tn", 256, 64, 128),
)
"""The headline rows at a size for a machine without a GPU."""

_swish, _matmul = HEADLINE[1], HEADLINE[4]
_mlp = partial(_linear, m=8192, k=768, n=3072, activation="gelu_tanh", product=(8192, 3072, 768))

PRODUCTS = (
    _matmul_tn("matmul_tn_large", 8192, 2048, 4096),
    replace(_matmul, name="matmul_tn_tf32", matmul_tf32=True, product_count=1),
    replace(_swish, name="linear_swish_bf16", dtype=torch.bfloat16),
    _linear("linear_swish_large", 128, 32768, 32768, "silu", 2.0),
    _mlp("linear_gelu_fp32", product_count=3),
    _mlp("linear_gelu_bf16", dtype=torch.bfloat16),
    _linear("linear_decode_bf16", 16, 4096, 14336, "gelu_tanh", dtype=torch.bfloat16),
    _swiglu("swiglu_bf16", 4096, 2048, 8192),
    replace(_matmul, name="train_matmul_tn", trains=True, product_count=9),
    replace(_swish, name="train_linear_swish", trains=True),
)

ALL = (*HEADLINE, *PRODUCTS)
