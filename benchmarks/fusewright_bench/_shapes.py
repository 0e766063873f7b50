"""Seeded random rows for `bench --sweep`, from tiny to ten times a headline row's work or memory."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusewright_bench import _builders as build
from fusewright_bench._builders import Draw, Workload, spelled

_FEWEST_OUTPUTS = 512  # for the accuracy rule's ratios to mean something


class _Dice(random.Random):
    is_extreme = False
    """Whether to draw from the odd corners of a family, which few models have."""

    def size(self, low: int, high: int, multiple: int = 8) -> int:
        """Spread evenly over the orders of magnitude. One in five is left odd."""
        size = round(math.exp(self.uniform(math.log(low), math.log(high))))
        return size if size < multiple or self.random() < 0.2 else size // multiple * multiple


def _activation(dice: _Dice) -> Workload | None:
    shape = dice.size(1, 20_000), dice.size(8, 20_000)
    if not _FEWEST_OUTPUTS <= math.prod(shape) <= 40_000_000:
        return None
    functions: dict[str, Callable[..., Any]] = {
        "gelu": lambda ops, x: ops.gelu(x),
        "tanh gelu": lambda ops, x: ops.gelu(x, "tanh"),
        "silu": lambda ops, x: ops.silu(x),
        "silu of a transpose": lambda ops, x: ops.silu(x.T),
        "gated halves": lambda ops, x: ops.gated_activation(*x.chunk(2, -1)),
    }
    name = dice.choice(list(functions))
    stored = shape[0], shape[1] * (2 if "halves" in name else 1)
    return Workload("activation", f"{name} {spelled(shape)}", lambda draw: (draw(*stored),), functions[name])


def _product(dice: _Dice) -> Workload | None:
    m, k, n = dice.size(1, 32_768), dice.size(16, 16_384), dice.size(16, 16_384)
    count = dice.size(2, 64) if m * k * n < 1e8 and dice.random() < 0.3 else 1
    if dice.is_extreme:
        sides = [dice.size(1, 64), dice.size(1, 2048), dice.size(2048, 2_000_000)]
        m, k, n = dice.sample(sides, 3)
        if dice.random() < 0.3:
            count, m, k, n = dice.size(500, 1_000_000), *(dice.size(1, 128, 4) for _ in range(3))
    if m * n * count < _FEWEST_OUTPUTS or count * m * k * n > 86e9 or count * (m * k + k * n + m * n) > 150e6:
        return None
    kind = "matmul" if count > 1 else dice.choice(["linear", "linear", "gated", "matmul", "matmul"])
    if kind == "linear":
        row = build.linear("product", m, k, n, dice.choice(["gelu", "gelu_tanh", "silu"]))
    elif kind == "gated":
        row = build.swiglu("product", m, k, n)
    else:
        layout, batch = dice.choice(["nn", "nt", "tn", "tt"]), (count,) * (count > 1)

        def inputs(draw: Draw) -> tuple[Tensor, ...]:
            a = draw(*batch, m, k) if layout[0] == "n" else draw(*batch, k, m).mT
            return a, (draw(*batch, k, n) if layout[1] == "n" else draw(*batch, n, k).mT) * k**-0.5

        row = Workload(
            "product",
            f"matmul {spelled((*batch, m, k))} -> {n}, {layout}",
            inputs,
            lambda ops, a, b: ops.matmul(a, b),
        )
    return replace(row, matmul_tf32=dice.random() < 0.15)


def _norm(dice: _Dice) -> Workload | None:
    groups, axes = dice.choice([1, 4, 8, 16, 32, 32, 32]), dice.choice([0, 1, 2, 2, 2, 2, 3])
    side = dice.size(2, (1, 16_000, 512, 64)[axes] + 1, 4)
    shape = dice.size(1, 256, 2), groups * dice.size(1, 64, 2), *(side,) * axes
    if not _FEWEST_OUTPUTS <= math.prod(shape) <= 330e6 or math.prod(shape[1:]) < 4 * groups:
        return None
    activation, is_last = dice.choice([None, "silu", "silu"]), axes == 2 and dice.random() < 0.4

    def inputs(draw: Draw) -> tuple[Tensor, ...]:
        x = draw(*shape)
        return (
            x.contiguous(memory_format=torch.channels_last) if is_last else x,
            draw(shape[1]),
            draw(shape[1]),
        )

    description = f"group_norm {spelled(shape)}, {groups} groups, {activation}" + ", channels_last" * is_last
    return Workload(
        "group_norm",
        description,
        inputs,
        lambda ops, x, *rest: ops.group_norm(x, groups, *rest, activation=activation),
    )


def _convolution(dice: _Dice) -> Workload | None:
    kernel, *geometry = dice.choice(
        [(4, 2, 1, 0), (4, 2, 0, 0), (2, 2, 0, 0), (3, 2, 1, 1), (3, 1, 1, 0), (5, 2, 2, 1), (8, 4, 2, 0)]
    )
    side, channels, outputs, groups = dice.size(4, 256, 4), dice.size(4, 512), dice.size(3, 512), 1
    if dice.is_extreme:
        side, channels, outputs = dice.size(1, 512, 4), dice.size(1, 2048), dice.size(1, 1024)
        if dice.random() < 0.5:
            kernel = dice.size(1, 31, 32)
            geometry = [dice.size(1, min(kernel, 8)), dice.randrange(kernel + 1) // 3, 0]
        if dice.random() < 0.35:
            groups, width = dice.size(2, 512, 4), dice.size(1, 32, 4)
            channels, outputs = groups * width, groups * dice.choice([width, dice.size(1, 32, 4)])
    shape = dice.size(1, 128, 2), channels, side, side
    extent = (side - 1) * geometry[0] + kernel - 2 * geometry[1]
    weights, size = channels * outputs // groups * kernel**2, shape[0] * outputs * extent**2
    if (
        size < _FEWEST_OUTPUTS
        or max(size, math.prod(shape), 4 * weights) > 350e6
        or shape[0] * side**2 * weights > 43e9
    ):
        return None
    geometry += [groups] * (groups > 1)
    row = build.convt("convolution", shape, outputs, kernel, *geometry)
    if outputs % 8 == 0 and dice.random() < 0.4:

        def run(ops: ModuleType, *args: Tensor) -> Any:
            return ops.conv_transpose2d_group_norm(*args, *geometry, num_groups=8, activation="silu")

        row = replace(row, description=f"{row.description}, 8 groups, SiLU", run=run)
    if dice.random() < 0.3:
        row = build.in_channels_last(row)
    return replace(row, convolution_tf32=dice.random() < 0.8)


def _any_convolution(dice: _Dice) -> Workload | None:
    """Of the other kinds than `_convolution`'s."""
    op = dice.choice(
        ["conv1d", "conv2d", "conv2d", "conv2d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose3d"]
    )
    axes, is_transposed = int(op[-2]), "transpose" in op
    kernel, stride = dice.choice(
        [(3, 1), (3, 1), (3, 1), (1, 1), (1, 1), (3, 2), (1, 2), (2, 2), (4, 2), (5, 1), (7, 2)]
    )
    channels, outputs, groups, dilation = dice.size(3, 1024), dice.size(3, 1024), 1, 1
    if dice.is_extreme or axes == 1:
        kernel = dice.size(1, (31, 16, 7)[axes - 1], 32)
        stride, dilation = dice.choice([(1, 1), (1, dice.size(1, 9)), (dice.size(1, kernel, 32), 1)])
    if dice.is_extreme and dice.random() < 0.5:
        groups, width = dice.size(2, 1024, 4), dice.choice([1, dice.size(1, 32, 4)])
        channels = outputs = groups * width
    side, padding = dice.size(4, (65_536, 512, 128)[axes - 1], 4), (kernel - 1) * dilation // 2
    shape = dice.size(1, 256, 2), channels, *(side,) * axes
    pixels = shape[0] * (side * stride if is_transposed else -(-side // stride)) ** axes
    weights = channels * outputs // groups * kernel**axes
    products = weights * min(pixels, shape[0] * side**axes)
    if (
        side < 2 * stride
        or pixels * outputs < 2 * _FEWEST_OUTPUTS
        or max(pixels * outputs, math.prod(shape), 4 * weights) > 350e6
        or products > 86e9
    ):
        return None
    row = build.conv(
        "convolution",
        op,
        shape,
        outputs,
        kernel,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )
    row = build.in_channels_last(row) if axes > 1 and dice.random() < 0.3 else row
    return replace(row, convolution_tf32=dice.random() < 0.8, tunes_cudnn=False)


def _recurrence(dice: _Dice) -> Workload | None:
    steps, batch, features, hidden = (
        dice.size(2, 512),
        dice.size(128, 4096, 4) if dice.is_extreme else dice.size(1, 512, 4),
        dice.size(8, 4096),
        dice.size(16, 4096),
    )
    if batch * hidden < _FEWEST_OUTPUTS:
        return None
    if dice.random() < 0.4:
        return replace(
            build.rnn_step(batch, features, hidden, max(dice.size(8, 4096), _FEWEST_OUTPUTS // batch)),
            name="recurrence",
        )
    kind, gates = dice.choice([("RNN", 1), ("LSTM", 4), ("GRU", 3)])
    size = gates * steps * batch * (features + hidden)
    if size * hidden > 86e9 or size > 150e6:
        return None
    return build.rnn("recurrence", steps, batch, features, hidden, kind)


def _attention(dice: _Dice) -> Workload | None:
    queries, width = (
        dice.size(1, 64) if dice.is_extreme else dice.size(32, 8192),
        dice.choice([32, 64, 64, 128, dice.size(2, 32) * 4]),
    )
    keys = queries if dice.random() < 0.6 else dice.size(8, 8192)
    shape = dice.size(1, 512), dice.size(1, 32), queries, width
    if not _FEWEST_OUTPUTS <= math.prod(shape) <= 50e6 or math.prod(shape) * keys > min(10e9, 50e6 * queries):
        return None
    kind = dice.choice(["plain", "plain", "causal", "masked"])
    return build.attention("attention", shape, keys, causal=kind == "causal", masks=kind == "masked")


def random_rows(count: int, seed: int) -> Iterator[Workload]:
    """A row's name is its family."""
    families = _activation, _product, _norm, _product, _convolution, _recurrence, _any_convolution, _attention
    for index in range(count):
        dice = _Dice(f"{seed} {index}")
        dice.is_extreme = dice.random() < 0.3
        while (row := families[index % len(families)](dice)) is None:
            pass
        dtype = dice.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
        dtype = torch.float32 if row.name == "attention" else dtype  # in the others it is stock's
        yield replace(row, dtype=dtype, trains=dice.random() < 0.15)
