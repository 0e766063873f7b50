"""`bench --models`: whole models, swapped and not."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
Each pair is swapped / stock. call: wall milliseconds. GPU: those in which it was busy. MB: peak memory.
error: relative, in norm, against float64. to stock: the share of our layers' calls that stock PyTorch ran."""

Pair = tuple[float, float]
"""Swapped, then stock."""


@dataclass
class ModelRow:
    name: str
    description: str
    wrong: str | None = None
    stock_share: float | None = None
    errors: Pair | None = None
    call_ms: Pair | None = None
    gpu_ms: Pair | None = None
    compiled_ms: Pair | None = None
    peak_mb: Pair | None = None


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


@torch.no_grad()
def _errors(swapped: nn.Module, stock: nn.Module, inputs: dict[str, Tensor]) -> Pair:
    """Of the first sample, or of all in a small model, which has few outputs."""
    count = None if "input" in inputs else 1

    def output(model: nn.Module, given: dict[str, Tensor]) -> Any:
        was_training = model.training
        result = tree_leaves(model.eval()(**given))[0][:count]
        model.train(was_training)
        return result

    wide = {name: x[:count].double() if x.is_floating_point() else x[:count] for name, x in inputs.items()}
    reference = output(copy.deepcopy(stock).double(), wide)
    errors = _accuracy.assert_accurate(output(swapped, inputs), output(stock, inputs), reference)
    return errors.ours, errors.stock


def _call_ms(functions: Sequence[Callable[[], object]], rounds: int = 25) -> Pair:
    ours, stock = call_times(functions, [()], rounds)
    return ours / 1000, stock / 1000


def measure(model: Model, *, compiles: bool) -> ModelRow:
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    stock, inputs = model.instantiate()
    swapped = copy.deepcopy(stock)
    fw.swap(swapped)
    row = ModelRow(model.name, model.description)
    try:
        row.errors = _errors(swapped, stock, inputs)
    except _accuracy.AccuracyError as error:
        row.wrong = str(error)
        return row

    ours, theirs = (_task(model.task, m, inputs) for m in (swapped, stock))
    with fw.record() as calls:
        ours()
    row.stock_share = sum(call.route == "stock" for call in calls) / len(calls)
    row.call_ms = _call_ms((ours, theirs), 7 if model.task in ("train", "generate") else 25)
    row.peak_mb = peak_megabytes(ours), peak_megabytes(theirs)
    if model.task == "forward":
        row.gpu_ms = busy_time(ours) / 1000, busy_time(theirs) / 1000
    if model.task == "forward" and compiles:
        torch.compiler.reset()
        row.compiled_ms = _call_ms([_task(model.task, torch.compile(m), inputs) for m in (swapped, stock)])
    return row


def format_table(rows: Sequence[ModelRow]) -> str:
    def both(pair: Pair | None, spec: str = ".1f") -> str:
        return "-" if pair is None else " / ".join(format(value, spec) for value in pair)

    def timed(title: str, pair: Pair | None) -> dict[str, str]:
        return {
            title: both(pair, ".3g"),
            f"{title} speedup": number(pair[1] / pair[0] if pair else None, ".2f", "x"),
        }

    has_compiled = any(row.compiled_ms for row in rows)
    body = [
        {
            "model": row.name,
            **timed("call", row.call_ms),
            **timed("GPU", row.gpu_ms),
            **(timed("compiled", row.compiled_ms) if has_compiled else {}),
            "MB": both(row.peak_mb, ".0f"),
            "error": both(row.errors, ".1e"),
            "to stock": number(row.stock_share, ".0%"),
        }
        for row in rows
    ]
    return "\n".join(
        [*aligned(body), "", *(f"{r.name} is wrong: {r.wrong}" for r in rows if r.wrong), _LEGEND]
    )
