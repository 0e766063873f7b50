"""`bench --values`: each family on each kind of values, beside eager PyTorch on the same values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import fusewright as fw
import torch
from fusewright import _accuracy
from torch import Tensor

from fusewright_bench import _builders as build
from fusewright_bench._builders import Workload
from fusewright_bench._kinds import NON_FINITE, NORMAL, STRUCTURED, WIDE, WIDE_MATRICES, Kind
from fusewright_bench._measure import Measurement
from fusewright_bench._table import aligned
from fusewright_bench._timing import ROTATION_BYTES, Replay, flushed_gpu_times

_MOST_COPIES = 8


class Subject(NamedTuple):
    family: str
    workload: Workload
    kinds: dict[str, Kind]

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def description(self) -> str:
        return self.workload.description


@dataclass
class Column:
    """A subject's microseconds for each kind: ours, then eager's."""

    family: str
    name: str
    description: str
    routes: list[str] = field(default_factory=list)
    gpu_us: dict[str, list[float]] = field(default_factory=dict)
    wrong: dict[str, str] = field(default_factory=dict)


def _product(name: str, m: int, k: int, n: int, *, tf32: bool = False) -> Subject:
    workload = Workload(
        name,
        f"matmul {m}x{k} by {k}x{n}" + ", TF32" * tf32,
        lambda draw: (draw(m, k), draw(k, n)),
        lambda ops, a, b: ops.matmul(a, b),
        matmul_tf32=tf32,
    )
    return Subject("products", workload, NORMAL | STRUCTURED | WIDE | WIDE_MATRICES | NON_FINITE)


def _layer(family: str, name: str, workload: Workload, precision: str = "") -> Subject:
    if precision == "fp16":
        workload = replace(workload, dtype=torch.float16)
    workload = replace(workload, name=f"{name}_{precision}".strip("_"), convolution_tf32=precision != "exact")
    return Subject(family, workload, NORMAL | (WIDE if workload.dtype == torch.float32 else {}) | NON_FINITE)


_CONVOLUTIONS = {
    "k4s2": build.convt("", (32, 256, 32, 32), 128, 4, 2, 1),
    "k3s2": build.convt("", (16, 64, 32, 32), 64, 3, 2, 1, 1),
    "small": build.convt("", (4, 32, 16, 16), 32, 4, 2, 1),
    "ordinary": build.conv("", "conv2d", (16, 64, 64, 64), 64, 3, padding=1),
}
_ATTENTION = {
    "attention": build.attention("", (16, 12, 256, 64)),
    "attention_causal": build.attention("", (2, 12, 1024, 64), causal=True),
}
_OTHERS = {
    "linear_bf16": build.linear("", 4096, 1024, 2048, "gelu", dtype=torch.bfloat16),
    "gelu": build.gelu(2000),
    "gn_silu": next(build.gn_silu("", (16, 640, 32, 32))),
    "train_gn_silu": replace(next(build.gn_silu("", (2, 320, 64, 64))), trains=True),
    "convt_gelu_gn": build.convt_gelu_gn((128, 32, 32, 32), 64),
    "rnn_cell": build.rnn_step(8, 1024, 256, 128),
    "rnn_seq": build.rnn("", 64, 8, 256, 256),
    "lstm": build.rnn("", 64, 8, 256, 256, "LSTM"),
}

SUBJECTS = (
    _product("matmul_256", 256, 256, 256),
    _product("matmul_thin", 128, 1024, 512),
    _product("matmul_1024", 1024, 1024, 1024),
    _product("matmul_2048", 2048, 2048, 2048),
    _product("matmul_4096", 4096, 4096, 4096),
    _product("matmul_tall", 16384, 4096, 128),
    _product("matmul_tf32", 4096, 4096, 4096, tf32=True),
    *(
        _layer(family, prefix + name, replace(workload, trains=bool(prefix)), precision)
        for family, prefix in (("convolution", ""), ("convolution with gradients", "train_"))
        for name, workload in _CONVOLUTIONS.items()
        for precision in ("fp16", "tf32", "exact")
    ),
    *(
        _layer("attention", prefix + name, replace(workload, trains=bool(prefix)))
        for prefix in ("", "train_")
        for name, workload in _ATTENTION.items()
    ),
    *(_layer("others", name, workload) for name, workload in _OTHERS.items()),
)


def _inputs(measurement: Measurement, kind: Kind) -> list[Tensor]:
    """The data is the first input or, with gradients, the output's. The weight is the second, if any."""
    inputs = list(measurement.inputs())
    data = -1 if measurement.workload.trains else 0
    changed = kind(inputs[data], inputs[:2][-1].clone())
    for tensor, values in zip((inputs[data], *inputs[1:2]), changed, strict=False):
        tensor.copy_(values)  # which keeps its layout
    return inputs


def _verify(measurement: Measurement, inputs: list[Tensor]) -> tuple[list[str], int]:
    """Returns the routes, and the bytes of one call's operands and results."""
    with measurement.on_kernels(), fw.record() as calls, _accuracy.poisoned_memory():
        ours = _accuracy.as_tuple(measurement.ours(*inputs))
    stock = _accuracy.as_tuple(measurement.stock(*inputs))
    with torch.backends.cudnn.flags(enabled=False):  # it multiplies its own padding
        reference = measurement.reference(tuple(inputs))
    unit = measurement.unit(calls[0].op)
    for results in zip(ours, stock, reference, strict=True):
        if results[0].ndim > 1:  # a bias has too few elements for a ratio of errors
            _accuracy.assert_accurate(*results, unit=unit)
    if calls[0].op == "matmul" and unit is None:
        magnitude = inputs[0].double().abs() @ inputs[1].double().abs()
        _accuracy.assert_accurate_per_element(ours[0], stock[0], reference[0], magnitude)
    return list(dict.fromkeys(call.route for call in calls)), sum(t.nbytes for t in (*inputs, *ours))


def measure(subject: Subject) -> Column:
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    workload, column = subject.workload, Column(subject.family, subject.name, subject.description)
    measurement = Measurement(workload, "cuda")
    with _accuracy.tf32_flags(matmul=workload.matmul_tf32, convolution=workload.convolution_tf32):
        for name, kind in subject.kinds.items():
            inputs = _inputs(measurement, kind)
            try:
                column.routes, traffic = _verify(measurement, inputs)
            except _accuracy.AccuracyError as error:
                column.wrong[name] = str(error)
                continue
            copies = min(math.ceil(ROTATION_BYTES / traffic), _MOST_COPIES)
            input_sets = [inputs, *(_inputs(measurement, kind) for _ in range(copies - 1))]
            with measurement.on_kernels():
                ours = Replay(measurement.ours, input_sets)
            column.gpu_us[name] = flushed_gpu_times([ours, Replay(measurement.stock, input_sets)])
    return column


def _format_family(columns: Sequence[Column]) -> list[str]:
    def line(title: str, cell: Callable[[Column], str]) -> dict[str, str]:
        return {columns[0].family: title, **{column.name: cell(column) for column in columns}}

    def speedup(column: Column, kind: str) -> str:
        if kind in column.gpu_us:
            return f"{column.gpu_us[kind][1] / column.gpu_us[kind][0]:.2f}"
        return "WRONG" if kind in column.wrong else "-"

    kinds = dict.fromkeys(kind for column in columns for kind in (*column.gpu_us, *column.wrong))
    body = [line(kind, lambda column, kind=kind: speedup(column, kind)) for kind in kinds]  # type: ignore[misc]
    times = line("our us on normal", lambda column: f"{column.gpu_us.get('normal', [math.nan])[0]:.1f}")
    return [*aligned([*body, times]), ""]


def format_tables(columns: Sequence[Column]) -> list[str]:
    lines = []
    for family in dict.fromkeys(column.family for column in columns):
        lines += _format_family([column for column in columns if column.family == family])
    lines += [f"WRONG {c.name} on {kind}: {fault}" for c in columns for kind, fault in c.wrong.items()]
    return [*lines, "Each figure is eager's GPU time over ours, on the same values."] if columns else []
