"""`bench --spellings`: the headline workloads as people write them, compiled, beside our direct calls."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import fusewright as fw
import torch
import torch.nn.functional as F
from fusewright import _accuracy
from torch import Tensor

from fusewright_bench._builders import Workload
from fusewright_bench._measure import Measurement
from fusewright_bench._table import aligned, number
from fusewright_bench._timing import ROTATION_BYTES, Replay, gpu_times


def _step(x: Tensor, h: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> tuple[Tensor, Tensor]:
    h = torch.tanh(F.linear(torch.cat((x, h), dim=1), w1, b1))
    return F.linear(h, w2, b2), h


def _swish(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    y = F.linear(x, w, b)
    y = y * torch.sigmoid(y)
    return y * 2.0


def _gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def _block(x: Tensor, w: Tensor, b: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    return F.group_norm(F.gelu(F.conv_transpose2d(x, w, b, stride=2)), 8, gamma, beta)


def _product(a: Tensor, b: Tensor) -> Tensor:
    return torch.matmul(a.T, b)


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "rnn_cell": _step,
    "linear_swish": _swish,
    "gelu": _gelu,
    "convt_gelu_gn": _block,
    "matmul_tn": _product,
}


@dataclass
class SpellingRow:
    name: str
    wrong: str | None = None
    gpu_us: dict[str, float] = field(default_factory=dict)
    operations: dict[str, list[str]] = field(default_factory=dict)
    """Those that ran on our kernels."""


def measure(workload: Workload) -> SpellingRow:
    torch.compiler.reset()
    row, measurement, spelling = (
        SpellingRow(workload.name),
        Measurement(workload, "cuda"),
        _SPELLINGS[workload.name],
    )
    ways = {
        "direct": (measurement.ours, False),
        "eager": (spelling, False),
        "enable": (spelling, True),
        "compile + enable": (torch.compile(spelling), True),
        "backend": (torch.compile(spelling, backend="fusewright"), False),
    }
    try:
        input_sets = [measurement.inputs() for _ in range(math.ceil(ROTATION_BYTES / measurement.verify()))]
        expected = _accuracy.as_tuple(spelling(*input_sets[0])), measurement.reference(input_sets[0])
        replays = {}
        for name, (function, is_enabled) in ways.items():
            with fw.enabled() if is_enabled else nullcontext():
                replays[name] = Replay(function, input_sets)
                with fw.record() as calls:
                    found = _accuracy.as_tuple(function(*input_sets[0]))
            row.operations[name] = [call.op for call in calls if call.route != "stock"]
            for results in zip(found, *expected, strict=True):
                _accuracy.assert_accurate(*results, unit=measurement.unit(workload.name))
    except _accuracy.AccuracyError as error:
        row.wrong = str(error)
        return row
    row.gpu_us = gpu_times(replays)
    return row


def format_table(rows: Sequence[SpellingRow]) -> str:
    ways = dict.fromkeys(way for row in rows for way in row.gpu_us)
    body = [{"row": row.name, **{way: number(row.gpu_us.get(way)) for way in ways}} for row in rows]
    faults = (f"{row.name} is wrong: {row.wrong}" for row in rows if row.wrong)
    return "\n".join(
        [*aligned(body), "", *faults, "GPU microseconds, the median of CUDA-graph replays with a cold L2."]
    )
