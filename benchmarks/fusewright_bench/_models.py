"""`bench --models`: whole models, through each door and on stock."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import fusewright as fw
import torch
from fusewright import _accuracy
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fusewright_bench._table import aligned, number
from fusewright_bench._timing import busy_time, call_times, peak_megabytes
from fusewright_bench._zoo import Model

_LEGEND = """\
call: wall milliseconds. speedup: the peer's call over it. GPU: the milliseconds in which it was busy.
MB: peak memory. error: relative, in norm, against float64. to stock: the share of our calls that it ran."""


@dataclass(frozen=True)
class Way:
    """To run a model."""

    name: str
    peer: str = "stock"
    is_swapped: bool = False
    is_enabled: bool = False
    allows_tf32: bool = False
    backend: str | None = None

    @contextmanager
    def setting(self) -> Iterator[None]:
        with (
            _accuracy.tf32_flags(matmul=self.allows_tf32, convolution=True),
            fw.enabled() if self.is_enabled else nullcontext(),
        ):
            yield


WAYS = (
    Way("stock"),
    Way("enable", is_enabled=True),
    Way("swap", is_swapped=True),
    Way("swap + enable", is_swapped=True, is_enabled=True),
    Way("TF32", allows_tf32=True),
    Way("TF32 + enable", "TF32", is_enabled=True, allows_tf32=True),
    Way("compile", backend="inductor"),
    Way("compile + enable", "compile", is_enabled=True, backend="inductor"),
    Way("compile + swap", "compile", is_swapped=True, backend="inductor"),
    Way("backend", backend="fusewright"),
)


@dataclass
class Figures:
    peer: str
    error: float
    stock_share: float | None = None
    call_ms: float | None = None
    gpu_ms: float | None = None
    peak_mb: float | None = None


@dataclass
class ModelRow:
    name: str
    description: str
    wrong: str | None = None
    ways: dict[str, Figures] = field(default_factory=dict)

    def speedup(self, way: str) -> float | None:
        own, peer = self.ways[way].call_ms, self.ways[self.ways[way].peer].call_ms
        return peer / own if own and peer else None


def _task(task: Any, model: Any, inputs: dict[str, Tensor]) -> Callable[[], object]:
    if callable(task):
        return task(model, *inputs.values())  # type: ignore[no-any-return]
    if task == "forward":
        return torch.no_grad()(lambda: model(**inputs))
    if task == "generate":
        mask = torch.ones_like(inputs["input_ids"])
        return lambda: model.generate(
            **inputs, attention_mask=mask, min_new_tokens=8, max_new_tokens=8, pad_token_id=0
        )
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def ways_for(model: Model, *, compiles: bool) -> list[Way]:
    is_whole = not callable(model.task)
    has_tf32, has_compiled = (
        is_whole and model.dtype is torch.float32,
        compiles and model.task in ("forward", "train"),
    )
    return [way for way in WAYS if (has_tf32 or not way.allows_tf32) and (has_compiled or not way.backend)]


class Measurement:
    """Making one checks each way's output, and compiles what is to be compiled."""

    def __init__(self, model: Model, ways: Sequence[Way]) -> None:
        torch.cuda.empty_cache()
        torch.compiler.reset()
        torch.manual_seed(0)
        self.model, self.ways, self.row = model, ways, ModelRow(model.name, model.description)
        stock, self.inputs = model.instantiate()
        fw.swap(swapped := copy.deepcopy(stock))
        self.steps: list[Callable[[], object]] = []
        reference = self._reference(stock)
        outputs: dict[bool, Tensor] = {}
        for way in ways:
            eager = swapped if way.is_swapped else stock
            chosen: Any = torch.compile(eager, backend=way.backend, dynamic=False) if way.backend else eager
            with way.setting():
                output = self._output(chosen if model.task == "forward" else eager, self.inputs)
            expected = outputs.setdefault(way.allows_tf32, output)  # stock's comes first
            try:
                unit = _accuracy.TF32_UNIT if way.allows_tf32 else None
                error = _accuracy.assert_accurate(output, expected, reference, unit=unit).ours
            except _accuracy.AccuracyError as fault:
                self.row.wrong = f"{way.name}: {fault}"
                return
            self.row.ways[way.name] = Figures(way.peer, error)
            self.steps.append(_task(model.task, chosen, self.inputs))
        for way, step in zip(ways, self.steps, strict=True):
            with way.setting():
                step()
                with fw.record() as calls:
                    step()
            if calls:
                self.row.ways[way.name].stock_share = sum(call.route == "stock" for call in calls) / len(
                    calls
                )

    def _samples(self, x: Tensor) -> Tensor:
        """The first, or all in a small model, which has few outputs."""
        return x if "input" in self.inputs else x[:1]

    @torch.no_grad()
    def _output(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        result = self._samples(tree_leaves(model.eval()(**inputs))[0]).clone()
        model.train(self.model.task == "train")
        return result

    def _reference(self, stock: nn.Module) -> Tensor:
        few = {name: self._samples(x) for name, x in self.inputs.items()}
        wide = {name: x.double() if x.is_floating_point() else x for name, x in few.items()}
        return self._output(copy.deepcopy(stock).double(), wide)

    def timed(self) -> ModelRow:
        if self.row.wrong:
            return self.row
        rounds = 25 if callable(self.model.task) else 9 if self.model.task == "forward" else 5
        times = call_times(self.steps, [()], rounds, [way.setting for way in self.ways])
        for way, step, microseconds in zip(self.ways, self.steps, times, strict=True):
            figures = self.row.ways[way.name]
            with way.setting():
                figures.call_ms, figures.peak_mb = microseconds / 1000, peak_megabytes(step)
                if self.model.task == "forward":
                    figures.gpu_ms = busy_time(step) / 1000
        return self.row


def measure(model: Model, *, compiles: bool) -> ModelRow:
    return Measurement(model, ways_for(model, compiles=compiles)).timed()


def format_table(rows: Sequence[ModelRow]) -> str:
    body = [
        {
            "model": row.name,
            "way": name,
            "call": number(figures.call_ms, ".3g"),
            "speedup": number(row.speedup(name), ".2f", "x"),
            "peer": figures.peer,
            "GPU": number(figures.gpu_ms, ".3g"),
            "MB": number(figures.peak_mb, ".0f"),
            "error": number(figures.error, ".1e"),
            "to stock": number(figures.stock_share, ".0%"),
        }
        for row in rows
        for name, figures in row.ways.items()
    ]
    return "\n".join(
        [*aligned(body), "", *(f"{r.name} is wrong: {r.wrong}" for r in rows if r.wrong), _LEGEND]
    )
