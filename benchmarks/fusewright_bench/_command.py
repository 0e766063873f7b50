"""Arguments, progress and output of `python -m fusewright bench`."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fusewright import _info
from fusewright._native import extension

from fusewright_bench import (
    _errors,
    _models,
    _shapes,
    _spellings,
    _sweep,
    _training,
    _values,
    _workloads,
    _zoo,
)
from fusewright_bench._chart import draw_chart
from fusewright_bench._measure import measure
from fusewright_bench._table import format_table

_OF_VALUES: Sequence[Any] = (*_values.SUBJECTS, *_training.PROGRAMS)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "rows", nargs="*", help="names or patterns such as 'linear*' (default: the five headline rows)"
    )
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--all", action="store_true", help="run every row")
    kinds.add_argument("--models", action="store_true", help="time whole models, through each door")
    kinds.add_argument(
        "--spellings", action="store_true", help="time the headline rows as plain PyTorch, compiled"
    )
    kinds.add_argument(
        "--sweep",
        type=_positive,
        nargs="?",
        const=360,
        metavar="N",
        help="time N random shapes (default: 360)",
    )
    kinds.add_argument("--values", action="store_true", help="time zeros, wide ranges, NaNs and infinities")
    kinds.add_argument("--errors", action="store_true", help="tabulate float32 products' errors, not times")
    parser.add_argument("--seed", type=int, default=0, help="for the shapes of --sweep")
    parser.add_argument("--list", action="store_true", help="list the rows, or the models, and stop")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile (minutes per row)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the speed-ups, as .svg or .png")


class _Refusal(Exception):
    """The command cannot be carried out as it was given."""


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _chosen(available: Sequence[Any], patterns: Sequence[str]) -> list[Any]:
    for pattern in patterns:
        if not any(fnmatchcase(row.name, pattern) for row in available):
            raise _Refusal(
                f"No row matches {pattern!r}. The rows are: {', '.join(r.name for r in available)}"
            )
    return [row for row in available if any(fnmatchcase(row.name, pattern) for pattern in patterns)]


def _require(libraries: set[str], extra: str) -> None:
    if missing := sorted(name for name in libraries if find_spec(name) is None):
        raise _Refusal(f"This needs {', '.join(missing)}, which the extra [{extra}] installs.")


def _check_options(options: argparse.Namespace) -> None:
    if (options.sweep or options.errors) and (options.rows or options.chart or options.compile):
        raise _Refusal("--sweep and --errors take no rows, --chart or --compile.")
    if (options.values or options.spellings) and (options.chart or options.compile):
        raise _Refusal("--values and --spellings take no --chart or --compile.")
    if options.chart:
        if options.chart.suffix not in (".svg", ".png") or not options.chart.parent.is_dir():
            raise _Refusal(
                f"--chart takes an .svg or .png file in a folder that exists, not {options.chart}."
            )
        _require({"matplotlib"}, "chart")


def _run(chosen: Sequence[Any], measure_one: Callable[[Any], Any]) -> list[Any]:
    rows = []
    for number, item in enumerate(chosen, start=1):
        _say(f"[{number}/{len(chosen)}] {item.name}: {item.description}")
        rows.append(measure_one(item))
    return rows


def _bench(options: argparse.Namespace) -> int:
    _check_options(options)
    if reason := _info.why_stock():
        if (
            options.errors
            or options.models
            or options.sweep
            or options.values
            or options.spellings
            or options.chart
        ):
            raise _Refusal(f"No kernel can be timed, because {reason}.")
        _say(f"No kernel can be timed, because {reason}. The headline rows run small, through stock PyTorch.")
    elif problem := extension.device_problem():
        _say(problem)
        return 1
    if options.errors:
        print(_errors.report(as_json=options.json))
        return 0

    speedups: dict[str, float] = {}
    if options.sweep:
        rows = _run(list(_shapes.random_rows(options.sweep, options.seed)), _sweep.measure)
        table = _sweep.format_summary(rows)
    elif options.values:
        chosen = _chosen(_OF_VALUES, options.rows or ["*"])
        columns = _run([each for each in chosen if isinstance(each, _values.Subject)], _values.measure)
        findings = _run([each for each in chosen if isinstance(each, _training.Program)], _training.measure)
        table = "\n".join([*_values.format_tables(columns), *map(str, findings)])
        rows = [*columns, *findings]
    elif options.spellings:
        rows = _run(_chosen(_workloads.HEADLINE, options.rows or ["*"]), _spellings.measure)
        table = _spellings.format_table(rows)
    elif options.models:
        models = _chosen(_zoo.MODELS, options.rows or ["*"])
        _require({model.library for model in models}, "models")
        rows = _run(models, lambda model: _models.measure(model, compiles=options.compile))
        table = _models.format_table(rows)
        speedups = {row.name: max(map(row.speedup, ("enable", "swap"))) for row in rows if not row.wrong}
    else:
        patterns = options.rows or (["*"] if options.all else [row.name for row in _workloads.HEADLINE])
        workloads = _chosen(_workloads.SMALL if reason else _workloads.ALL, patterns)
        rows = _run(
            workloads, lambda row: measure(row, "cpu" if reason else "cuda", compiles=options.compile)
        )
        table = format_table(rows)
        speedups = {row.name: row.peer_gpu_us["eager"] / row.gpu_us for row in rows if row.gpu_us}

    facts = _info.facts()
    if options.json:
        print(json.dumps({"environment": facts, "rows": [asdict(row) for row in rows]}, indent=2))
    else:
        print("; ".join(f"{name} {facts[name]}" for name in ("gpu", "torch", "fusewright", "built with")))
        print(f"\n{table}")
    if options.chart and speedups:
        draw_chart(speedups, f"Speed-up over eager PyTorch on {facts['gpu']}", options.chart)
    return 1 if any(row.wrong for row in rows) else 0


def main(options: argparse.Namespace) -> int:
    if options.list and options.values:
        print(*(f"{row.name:<24}{row.description}" for row in _OF_VALUES), sep="\n")
        return 0
    if options.list:
        listed: Sequence[Any] = _zoo.MODELS if options.models else _workloads.ALL
        for row in listed:
            print(f"{row.name:<24}{str(row.dtype).removeprefix('torch.'):<10}{row.description}")
        return 0
    try:
        return _bench(options)
    except _Refusal as refusal:
        _say(str(refusal))
        return 2
