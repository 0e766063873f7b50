"""Checks and times one row."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import fusewright as fw
import torch
from fusewright import _accuracy, _reference
from torch import Tensor

from fusewright_bench._builders import Draw, Workload
from fusewright_bench._timing import ROTATION_BYTES, Replay, call_times, gpu_times, peak_megabytes


@dataclass
class Row:
    """Times are microseconds. A row that is wrong has none."""

    name: str
    description: str
    dtype: str
    routes: list[str] = field(default_factory=list)
    wrong: str | None = None
    error: float | None = None
    stock_error: float | None = None
    gpu_us: float | None = None
    peer_gpu_us: dict[str, float] = field(default_factory=dict)
    floor_us: float | None = None
    call_us: float | None = None
    stock_call_us: float | None = None
    peak_mb: float | None = None
    stock_peak_mb: float | None = None


def _with_gradients(forward: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """The last input is the gradient of the first output."""

    def step(*inputs: Tensor) -> tuple[Tensor, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:-1]]
        output = _accuracy.as_tuple(forward(*leaves))[0]
        return output.detach(), *torch.autograd.grad(output, leaves, inputs[-1])

    return step


def _floor(workload: Workload, traffic: int) -> dict[str, Replay]:
    """Bare operations of which the fastest bounds the row: 16-bit products, or a copy of as many bytes."""
    if workload.product:
        m, n, k = workload.product
        draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        copies = math.ceil(ROTATION_BYTES / (2 * (m * k + n * k + m * n)))
        return {"product": Replay(torch.mm, [(draw(m, k), draw(n, k).T) for _ in range(copies)])}
    sources = [
        (torch.randn(traffic // 8, device="cuda"),) for _ in range(math.ceil(ROTATION_BYTES / traffic))
    ]
    return {"memcpy": Replay(torch.clone, sources), "copy kernel": Replay(torch.neg, sources)}


def is_recurrent_layer(op: str) -> bool:
    return op.startswith("gated_rnn") or op in ("rnn", "rnn_backward")


class Measurement:
    def __init__(self, workload: Workload, device: str) -> None:
        self.workload = workload
        self.draw: Draw = lambda *shape: torch.randn(shape, device=device, dtype=workload.dtype)
        has_kernels = device == "cuda" and (
            not workload.needs_hopper or torch.cuda.get_device_capability() == (9, 0)
        )
        self.on_kernels = fw.strict if has_kernels else nullcontext
        self.wrap: Callable[..., Any] = _with_gradients if workload.trains else lambda forward: forward
        self.ours = self.wrap(partial(workload.run, fw))
        self.stock = self.wrap(partial(workload.run, _reference))
        self.row = Row(workload.name, workload.description, str(workload.dtype).removeprefix("torch."))

    def inputs(self) -> tuple[Tensor, ...]:
        inputs = self.workload.inputs(self.draw)
        if not self.workload.trains:
            return inputs
        return *inputs, self.draw(*_accuracy.as_tuple(self.workload.run(_reference, *inputs))[0].shape)

    def reference(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        with (
            warnings.catch_warnings(),
            torch.backends.cudnn.flags(torch.backends.cudnn.enabled, benchmark=False),
        ):
            warnings.filterwarnings(
                "ignore", "RNN module weights"
            )  # the float64 copies are not in one buffer
            return _accuracy.as_tuple(self.stock(*_accuracy.in_float64(inputs)))

    def unit(self, op: str) -> float | None:
        workload = self.workload
        is_tf32 = (
            workload.convolution_tf32 if "conv" in op or is_recurrent_layer(op) else workload.matmul_tf32
        )
        return _accuracy.TF32_UNIT if is_tf32 and workload.dtype == torch.float32 else None

    def verify(self) -> int:
        """Fills in the errors, and returns the bytes of one call's operands and results."""
        inputs = self.inputs()
        with self.on_kernels(), fw.record() as calls, _accuracy.poisoned_memory():
            ours = _accuracy.as_tuple(self.ours(*inputs))
        self.row.routes = list(dict.fromkeys(call.route for call in calls))
        stock, reference = _accuracy.as_tuple(self.stock(*inputs)), self.reference(inputs)
        errors = [
            _accuracy.assert_accurate(*results, unit=self.unit(calls[0].op))
            for results in zip(ours, stock, reference, strict=True)
        ]
        self.row.error, self.row.stock_error = max(e.ours for e in errors), max(e.stock for e in errors)
        return sum(tensor.nbytes for tensor in (*inputs, *ours))

    def time_on_gpu(self, input_sets: list[tuple[Tensor, ...]], traffic: int, compiles: bool) -> None:
        workload = self.workload
        peers = {"eager": self.stock, **workload.other_peers}
        if compiles:
            torch.compiler.reset()
            forward = partial(workload.run, _reference)
            peers["compile"] = self.wrap(
                torch.compile(forward, mode="max-autotune-no-cudagraphs", dynamic=False)
            )
        with self.on_kernels():
            ours = Replay(self.ours, input_sets)
        floors = _floor(workload, traffic)
        times = gpu_times(
            {"ours": ours, **{name: Replay(peer, input_sets) for name, peer in peers.items()}, **floors}
        )
        self.row.gpu_us = times["ours"]
        self.row.peer_gpu_us = {name: times[name] for name in peers}
        self.row.floor_us = min(times[name] for name in floors) * workload.product_count


def measure(workload: Workload, device: str, *, compiles: bool) -> Row:
    torch.cuda.empty_cache()  # graphs cannot use what earlier rows left there
    measurement = Measurement(workload, device)
    row = measurement.row
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=workload.tunes_cudnn),
        _accuracy.tf32_flags(matmul=workload.matmul_tf32, convolution=workload.convolution_tf32),
    ):
        try:
            traffic = measurement.verify()
        except _accuracy.AccuracyError as error:
            row.wrong = str(error)
            return row
        copies = math.ceil(ROTATION_BYTES / traffic) if device == "cuda" else 1
        input_sets = [measurement.inputs() for _ in range(copies)]
        if device == "cuda":
            measurement.time_on_gpu(input_sets, traffic, compiles)
        with measurement.on_kernels():
            row.call_us, row.stock_call_us = call_times((measurement.ours, measurement.stock), input_sets)
        if device == "cuda":
            with measurement.on_kernels():
                row.peak_mb = peak_megabytes(partial(measurement.ours, *input_sets[0]))
            row.stock_peak_mb = peak_megabytes(partial(measurement.stock, *input_sets[0]))
    return row
