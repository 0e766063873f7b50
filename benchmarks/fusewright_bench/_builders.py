"""What a row of the benchmark is, and how each kind is built."""

import math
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
    tunes_cudnn: bool = False
    needs_hopper: bool = False
    """Other cards then run stock."""
    trains: bool = False
    """Whether a call also takes the gradient of every input."""


def rnn_step(batch: int, features: int, hidden: int, outputs: int) -> Workload:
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


def rnn(
    name: str, steps: int, batch: int, features: int, hidden: int, kind: str = "RNN", **options: Any
) -> Workload:
    @cache
    def module_of(ops: ModuleType) -> Any:
        return getattr(getattr(ops, "nn", torch.nn), kind)(features, hidden, device="meta")

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        x = draw(steps, batch, features)
        layer = getattr(torch.nn, kind)(features, hidden, device=x.device, dtype=x.dtype)  # cuDNN's layout
        return x, *(weight.detach() for weight in layer.parameters())

    def run(ops: ModuleType, x: Tensor, *weights: Tensor) -> Any:
        # Set as attributes, the weights would be copied into a new buffer for cuDNN on every call.
        module = module_of(ops)
        module._parameters.update(zip(module._flat_weights_names, weights, strict=True))
        module._flat_weights, module._flat_weight_refs = list(weights), list(map(weakref.ref, weights))
        module.__dict__["training"] = x.requires_grad
        return module(x)[0]

    return Workload(
        name, f"nn.{kind}: T {steps}, B {batch}, I {features}, H {hidden}", inputs, run, **options
    )


def linear(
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


def swiglu(name: str, m: int, k: int, n: int) -> Workload:
    return Workload(
        name,
        f"gated_linear {m}x{k} -> {n}, silu",
        lambda draw: (draw(m, k), draw(n, k) * k**-0.5, draw(n, k) * k**-0.5),
        lambda ops, *args: ops.gated_linear(*args),
        product=(m, n, k),
        product_count=2,
        dtype=torch.bfloat16,
    )


def gelu(size: int) -> Workload:
    return Workload(
        "gelu",
        f"tanh GELU, {size}x{size}",
        lambda draw: (draw(size, size),),
        lambda ops, x: ops.gelu(x, "tanh"),
    )


def _convolution_inputs(
    shape: tuple[int, ...], out_channels: int, kernel: int, vectors: int, groups: int = 1
) -> Callable[[Draw], tuple[Tensor, ...]]:
    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        weight = draw(shape[1], out_channels // groups, kernel, kernel) * (4 * shape[1]) ** -0.5
        return draw(*shape), weight, *(draw(out_channels) for _ in range(vectors))

    return inputs


def spelled(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def convt(name: str, shape: tuple[int, ...], out_channels: int, kernel: int, *geometry: int) -> Workload:
    return Workload(
        name,
        f"{spelled(shape)} -> {out_channels} channels, kernel {kernel}, stride and paddings {geometry[:3]}"
        + "".join(f", in {groups} groups" for groups in geometry[3:]),
        _convolution_inputs(shape, out_channels, kernel, 1, *geometry[3:]),
        lambda ops, *args: ops.conv_transpose2d(*args, *geometry),
    )


def conv(
    name: str, op: str, shape: tuple[int, ...], out_channels: int, kernel: int, **options: int
) -> Workload:
    """`op` is any kind of convolution."""
    groups, taps = options.get("groups", 1), (kernel,) * (len(shape) - 2)
    first, second = (shape[1], out_channels) if "transpose" in op else (out_channels, shape[1])

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        weight = draw(first, second // groups, *taps) * (shape[1] // groups * math.prod(taps)) ** -0.5
        return draw(*shape), weight, draw(out_channels)

    description = f"{op} {spelled(shape)} -> {out_channels} channels, kernel {kernel}"
    return Workload(
        name,
        description + "".join(f", {option} {value}" for option, value in options.items()),
        inputs,
        lambda ops, *args: getattr(ops, op)(*args, **options),
        tunes_cudnn=True,
    )


def in_channels_last(row: Workload) -> Workload:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        return tuple(
            t.contiguous(memory_format=formats[t.ndim]) if t.ndim > 3 else t for t in row.inputs(draw)
        )

    return replace(row, description=f"{row.description}, channels_last", inputs=inputs)


def convt_gelu_gn(shape: tuple[int, ...], out_channels: int, kernel: int = 4, stride: int = 2) -> Workload:
    def run(ops: ModuleType, x: Tensor, weight: Tensor, bias: Tensor, gain: Tensor, shift: Tensor) -> Any:
        return ops.conv_transpose2d_group_norm(
            x, weight, bias, stride, num_groups=8, norm_weight=gain, norm_bias=shift, pre_activation="gelu"
        )

    description = (
        f"{spelled(shape)} -> {out_channels} channels, kernel {kernel}, stride {stride}, GELU, 8 groups"
    )
    return Workload("convt_gelu_gn", description, _convolution_inputs(shape, out_channels, kernel, 3), run)


def gn_silu(name: str, shape: tuple[int, ...]) -> Iterator[Workload]:
    def inputs(memory_format: torch.memory_format, draw: Draw) -> tuple[Tensor, ...]:
        return draw(*shape).contiguous(memory_format=memory_format), draw(shape[1]), draw(shape[1])

    for suffix, memory_format in (("", torch.contiguous_format), ("_nhwc", torch.channels_last)):
        yield Workload(
            name + suffix,
            f"group_norm {spelled(shape)}, 32 groups, SiLU" + (", channels_last" if suffix else ""),
            partial(inputs, memory_format),
            lambda ops, x, *parameters: ops.group_norm(x, 32, *parameters, activation="silu"),
            dtype=torch.float16,
        )


def matmul_tn(name: str, k: int, m: int, n: int) -> Workload:
    return Workload(
        name,
        f"A.T @ B, A {k}x{m}, B {k}x{n}",
        lambda draw: (draw(k, m), draw(k, n)),
        lambda ops, a, b: ops.matmul(a.T, b),
        product=(m, n, k),
        product_count=3,
    )


def attention(
    name: str, shape: tuple[int, ...], keys: int = 0, *, causal: bool = False, masks: bool = False
) -> Workload:
    """`shape` is the queries'. A mask is for each sample's keys."""
    (batch, heads, queries, width), keys = shape, keys or shape[2]

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        return draw(*shape), *(draw(batch, heads, keys, width) for _ in "KV")

    def run(ops: ModuleType, query: Tensor, key: Tensor, value: Tensor) -> Any:
        mask = (
            torch.where(value.detach()[:, :1, None, :, 0] < 1, 0.0, -math.inf).to(query.dtype)
            if masks
            else None
        )
        return ops.attention(query, key, value, mask, is_causal=causal)

    words = [f"attention {batch}x{heads} heads of {width}", f"{queries} queries", f"{keys} keys"]
    return Workload(
        name, ", ".join(words + ["causal"] * causal + ["masked"] * masks), inputs, run, needs_hopper=True
    )
