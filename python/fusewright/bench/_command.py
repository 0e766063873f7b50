"""Arguments, progress and output of `python -m fusewright bench`."""

import argparse
import json
import sys
from dataclasses import asdict
from fnmatch import fnmatchcase

from fusewright import _info
from fusewright._native import extension
from fusewright.bench import _errors, _workloads
from fusewright.bench._measure import measure
from fusewright.bench._table import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "rows", nargs="*", help="names or patterns such as 'linear*' (default: the five headline rows)"
    )
    parser.add_argument("--all", action="store_true", help="run every row")
    parser.add_argument("--list", action="store_true", help="list the rows and stop")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile (minutes per row)")
    parser.add_argument("--errors", action="store_true", help="tabulate float32 products' errors, not times")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def main(options: argparse.Namespace) -> int:
    if options.list:
        for workload in _workloads.ALL:
            print(
                f"{workload.name:<22}{str(workload.dtype).removeprefix('torch.'):<10}{workload.description}"
            )
        return 0

    reason = _info.why_stock()
    if reason:
        _say(f"No kernel can be timed, because {reason}.")
    elif problem := extension.device_problem():
        _say(problem)
        return 1
    if options.errors:
        if reason:
            return 2
        print(_errors.report(as_json=options.json))
        return 0
    if reason:
        _say("The headline rows run at a small size, through stock PyTorch.")
    available = _workloads.SMALL if reason else _workloads.ALL
    patterns = options.rows or (["*"] if options.all else [workload.name for workload in _workloads.HEADLINE])
    for pattern in patterns:
        if not any(fnmatchcase(workload.name, pattern) for workload in available):
            _say(f"No row matches {pattern!r}. The rows are: {', '.join(w.name for w in available)}")
            return 2

    chosen = [w for w in available if any(fnmatchcase(w.name, pattern) for pattern in patterns)]
    rows = []
    for number, workload in enumerate(chosen, start=1):
        _say(f"[{number}/{len(chosen)}] {workload.name}: {workload.description}")
        rows.append(measure(workload, "cpu" if reason else "cuda", compiles=options.compile))

    facts = _info.facts()
    if options.json:
        print(json.dumps({"environment": facts, "rows": [asdict(row) for row in rows]}, indent=2))
    else:
        print(
            "; ".join(f"{name} {facts[name]}" for name in ("gpu", "torch", "fusewright", "built with")),
            end="\n\n",
        )
        print(format_table(rows))
    return 1 if any(row.wrong for row in rows) else 0
