"""`bench --sweep`: shapes that nobody tuned for, on the default route, beside eager PyTorch."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import fusewright as fw
import torch
from fusewright import _accuracy

from fusewright_bench._builders import Workload
from fusewright_bench._measure import Measurement, is_recurrent_layer
from fusewright_bench._table import aligned
from fusewright_bench._timing import ROTATION_BYTES, Replay, flushed_gpu_times

_MOST_COPIES = 16
_SLOWER = 0.95
_PLAIN_FAMILY = "plain 16-bit product"


@dataclass
class Sample:
    family: str
    description: str
    routes: list[str]
    uses_stock: bool
    """For anything but a plain 16-bit product, which is never ours, not even in a gradient."""
    wrong: str | None = None
    gpu_us: float = math.nan
    eager_gpu_us: float = math.nan

    @property
    def speedup(self) -> float:
        return self.eager_gpu_us / self.gpu_us


def measure(workload: Workload) -> Sample:
    measurement = Measurement(workload, "cuda")
    is_half = workload.dtype != torch.float32
    family = _PLAIN_FAMILY if is_half and workload.description.startswith("matmul") else workload.name
    with _accuracy.tf32_flags(matmul=workload.matmul_tf32, convolution=workload.convolution_tf32):
        inputs = measurement.inputs()
        with fw.record() as calls:
            ours = _accuracy.as_tuple(measurement.ours(*inputs))
        unit = measurement.unit(calls[0].op)
        notes = [
            workload.description,
            "tf32" if unit else measurement.row.dtype,
            *["with gradients"] * workload.trains,
        ]
        routes = list(dict.fromkeys(call.route for call in calls))
        uses_stock = any(call.reason and _PLAIN_FAMILY not in call.reason for call in calls)
        sample = Sample(family, ", ".join(notes), routes, uses_stock)
        try:
            stock = _accuracy.as_tuple(measurement.stock(*inputs))[0]
            _accuracy.assert_accurate(ours[0], stock, measurement.reference(inputs)[0], unit=unit)
        except _accuracy.AccuracyError as error:
            sample.wrong = str(error)
            return sample
        traffic = sum(tensor.nbytes for tensor in (*inputs, *ours))
        copies = min(
            math.ceil(ROTATION_BYTES / traffic), 2 if is_recurrent_layer(calls[0].op) else _MOST_COPIES
        )
        input_sets = [inputs, *(measurement.inputs() for _ in range(copies - 1))]
        replays = [Replay(function, input_sets) for function in (measurement.ours, measurement.stock)]
        sample.gpu_us, sample.eager_gpu_us = flushed_gpu_times(replays)
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 4:
        torch.cuda.empty_cache()
    return sample


def format_summary(samples: Sequence[Sample]) -> str:
    timed = [sample for sample in samples if not sample.wrong]
    body = []
    for family in sorted({sample.family for sample in timed}):
        own = [sample for sample in timed if sample.family == family]
        worst = min(own, key=lambda sample: sample.speedup)
        share = 1 if family == _PLAIN_FAMILY else statistics.fmean(sample.uses_stock for sample in own)
        body.append(
            {
                "family": family,
                "shapes": str(len(own)),
                "geometric mean": f"{statistics.geometric_mean(s.speedup for s in own):.2f}x",
                "to stock": f"{share:.0%}",
                "worst": f"{worst.speedup:.2f}x",
                "worst case": worst.description,
            }
        )
    to_stock = [sample.uses_stock for sample in timed if sample.family != _PLAIN_FAMILY]
    slow = sorted((sample for sample in timed if sample.speedup < _SLOWER), key=lambda sample: sample.speedup)
    return "\n".join(
        [
            *(aligned(body) if body else []),
            "",
            f"Plain 16-bit products aside, {sum(to_stock)} of {len(to_stock)} shapes use stock.",
            f"{len(slow)} of {len(timed)} shapes are below {_SLOWER}x of eager in GPU time.",
            *(
                f"  {s.speedup:.2f}x  {s.gpu_us:.1f} us  {s.description}  [{', '.join(s.routes)}]"
                for s in slow
            ),
            *(f"WRONG {sample.description}: {sample.wrong}" for sample in samples if sample.wrong),
        ]
    )
