"""The rows of the benchmark."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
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


def _rnn(name: str, steps: int, batch: int, features: int, hidden: int, **options: Any) -> Workload:
    @cache
    def module_of(ops: ModuleType) -> Any:
        return getattr(ops, "nn", torch.nn).RNN(features, hidden, device="meta")

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        x = draw(steps, batch, features)
        layer = torch.nn.RNN(features, hidden, device=x.device, dtype=x.dtype)  # in cuDNN's own layout
        return x, *(weight.detach() for weight in layer.parameters())

    def run(ops: ModuleType, x: Tensor, *weights: Tensor) -> Any:
        # Set as attributes, the weights would be copied into a new buffer for cuDNN on every call.
        module = module_of(ops)
        module._parameters.update(zip(module._flat_weights_names, weights, strict=True))
        module._flat_weights, module._flat_weight_refs = list(weights), list(map(weakref.ref, weights))
        module.__dict__["training"] = x.requires_grad
        return module(x)[0]

    return Workload(name, f"nn.RNN: T {steps}, B {batch}, I {features}, H {hidden}", inputs, run, **options)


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


def _convolution_inputs(
    shape: tuple[int, ...], out_channels: int, kernel: int, vectors: int
) -> Callable[[Draw], tuple[Tensor, ...]]:
    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        weight = draw(shape[1], out_channels, kernel, kernel) * (4 * shape[1]) ** -0.5
        return draw(*shape), weight, *(draw(out_channels) for _ in range(vectors))

    return inputs


def _spelled(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _convt(name: str, shape: tuple[int, ...], out_channels: int, kernel: int, *geometry: int) -> Workload:
    return Workload(
        name,
        f"{_spelled(shape)} -> {out_channels} channels, kernel {kernel}, stride and paddings {geometry}",
        _convolution_inputs(shape, out_channels, kernel, 1),
        lambda ops, *args: ops.conv_transpose2d(*args, *geometry),
    )


def _convt_gelu_gn(shape: tuple[int, ...], out_channels: int, kernel: int = 4, stride: int = 2) -> Workload:
    def run(ops: ModuleType, x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor, shift: Tensor) -> Any:
        return ops.conv_transpose2d_group_norm(
            x, weight, bias, stride, num_groups=8, norm_weight=gain, norm_bias=shift, pre_activation="gelu"
        )

    description = (
        f"{_spelled(shape)} -> {out_channels} channels, kernel {kernel}, stride {stride}, GELU, 8 groups"
    )
    return Workload("convt_gelu_gn", description, _convolution_inputs(shape, out_channels, kernel, 3), run)


def _gn_silu(name: str, shape: tuple[int, ...]) -> Iterator[Workload]:
    def inputs(memory_format: torch.memory_format, draw: Draw) -> tuple[Tensor, ...]:
        return draw(*shape).contiguous(memory_format=memory_format), draw(shape[1]), draw(shape[1])

    for suffix, memory_format in (("", torch.contiguous_format), ("_nhwc", torch.channels_last)):
        yield Workload(
            name + suffix,
            f"group_norm {_spelled(shape)}, 32 groups, SiLU" + (", channels_last" if suffix else ""),
            partial(inputs, memory_format),
            lambda ops, x, *parameters: ops.group_norm(x, 32, *parameters, activation="silu"),
            dtype=torch.float16,
        )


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
    _convt_gelu_gn((128, 32, 32, 32), 64),
    _matmul_tn("matmul_tn", 4096, 1024, 2048),
)

SMALL = (
    _rnn_cell(8, 128, 64, 32),
    _linear_swish(32, 128, 64),
    _gelu(200),
    _convt_gelu_gn((2, 8, 8, 8), 16),
    _matmul_tn("matmul_tn", 256, 64, 128),
)
"""The headline rows at a size for a machine without a GPU."""

_step, _swish, _activation, _block, _matmul = HEADLINE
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

NORMS_AND_CONVOLUTIONS = (
    replace(_activation, name="gelu_bf16", dtype=torch.bfloat16),
    Workload(
        "gated_activation_bf16",
        "silu(gate) * up, the halves of 4096x8192",
        lambda draw: (draw(4096, 8192),),
        lambda ops, x: ops.gated_activation(*x.chunk(2, -1)),
        dtype=torch.bfloat16,
    ),
    *_gn_silu("gn_silu_small", (2, 320, 64, 64)),
    *_gn_silu("gn_silu_batch", (16, 640, 32, 32)),
    *_gn_silu("gn_silu_vae", (1, 128, 512, 512)),
    _convt("convt_dcgan", (128, 256, 8, 8), 128, 4, 2, 1),
    _convt("convt_k3s2", (32, 64, 128, 128), 64, 3, 2, 1, 1),
    replace(_block, name="convt_gelu_gn_bf16", dtype=torch.bfloat16),
    replace(_block, name="convt_gelu_gn_exact", convolution_tf32=False),
    replace(_convt_gelu_gn((128, 64, 256, 256), 64, 3, 1), name="convt_gelu_gn_large"),
    replace(_block, name="train_convt_gelu_gn", trains=True),
)

RECURRENCES = (
    replace(_step, name="rnn_cell_bf16", dtype=torch.bfloat16),
    replace(_rnn_cell(256, 16384, 16384, 8192), name="rnn_cell_large"),
    _rnn("rnn_seq_fp32", 256, 8, 1024, 256),
    _rnn("rnn_seq_fp16", 256, 8, 1024, 256, dtype=torch.float16),
    _rnn("rnn_wide_fp32", 1024, 64, 256, 512),
    _rnn("rnn_wide_fp16", 1024, 64, 256, 512, dtype=torch.float16),
    _rnn("train_rnn_seq", 256, 8, 1024, 256, trains=True),
)

ALL = (*HEADLINE, *PRODUCTS, *NORMS_AND_CONVOLUTIONS, *RECURRENCES)
