"""Fits the planner's figures to timings, and writes them to src/planner/costs.inc.

    python tools/fit_costs.py                  # from the timings in benchmarks/timings
    python tools/fit_costs.py --measure 300    # first replaces those, in 300 seconds on the card at hand

Rebuild afterwards. The fit is least squares on the logarithms of the times of whole calls.
"""

import argparse
import json
import lzma
import re
from pathlib import Path

import numpy as np
import time_candidates
from scipy import sparse
from scipy.optimize import least_squares

ROOT = Path(__file__).parents[1]
COSTS = ROOT / "src" / "planner" / "costs.inc"
TIMINGS = ROOT / "benchmarks" / "timings" / "candidates.jsonl.xz"
FIGURES = [
    "startup",
    "meeting",
    "block",
    "step",
    "products",
    "bytes",
    "awkward_bytes",
    "outputs",
    "ragged",
    "activations",
    "overlap",
]
LATENCY, THROUGHPUT, OVERLAP = slice(2, 4), slice(4, 10), 10
BYTES = FIGURES.index("bytes")
MOST_OVERLAP = 8
FORGIVEN = 0.7
CAUTION = 3.0  # how much more it weighs to overestimate cuDNN's convolutions, whose times scatter widely
NEGLIGIBLE = 0.01  # the share of an estimate that a figure must reach somewhere
INERTIA = 0.01  # holds figures that the timings cannot tell apart


def read_costs():
    rows = re.findall(r"^COST\((\w+), (.*)\)$", COSTS.read_text(), re.MULTILINE)
    return [name for name, _ in rows], np.array(
        [[float(word) for word in figures.split(",")] for _, figures in rows]
    )


def write_costs(names, figures, heading):
    lines = [
        f"// Written by tools/fit_costs.py from timings on an {heading['name']}. estimate.cpp has the units.",
        f"// {', '.join(FIGURES)}",
        f"#define TIMED_CAPABILITY {heading['card'][0]}",
        *(
            f"COST({name}, {', '.join(f'{figure:.3g}' for figure in row)})"
            for name, row in zip(names, figures, strict=True)
        ),
    ]
    COSTS.write_text("\n".join(lines) + "\n")


def read_timings():
    with lzma.open(TIMINGS, "rt") as lines:
        heading, *calls = map(json.loads, lines)
    return heading, calls


def observations(heading, calls):
    """A call's number, terms, microseconds and a weight. Stock's terms are asked anew, so they may change."""
    for number, call in enumerate(calls):
        best = min((candidate["microseconds"] for candidate in call["candidates"]), default=call["stock"])
        for candidate in call["candidates"]:  # one that is far behind needs no close estimate
            yield (
                number,
                candidate["terms"],
                candidate["microseconds"],
                max(best / candidate["microseconds"], 0.2),
            )
        if call["stock"]:
            listed = time_candidates.candidates_of(call, heading["card"])
            yield from (
                (number, c.terms, call["stock"], min(1, 1.5 * best / call["stock"]))
                for c in listed
                if c.route == "stock" and c.terms
            )


class Model:
    """The formula of src/planner/estimate.cpp, for many sums of terms at once."""

    def __init__(self, names, sums):
        terms = [
            (row, names.index(name), count, amounts)
            for row, own in enumerate(sums)
            for name, count, amounts in own
        ]
        self.rows, self.classes, self.counts, self.amounts = (
            np.array(column) for column in zip(*terms, strict=True)
        )
        self.memory, self.size = names.index("kMemory"), len(sums)

    def times_and_slopes(self, figures):
        own = figures[self.classes]
        parts, power = own[:, :OVERLAP] * self.amounts[:, :OVERLAP], own[:, OVERLAP:]
        of_memory = self.amounts[:, OVERLAP] * figures[self.memory, BYTES]
        limits = np.stack([parts[:, LATENCY].sum(1), parts[:, THROUGHPUT].sum(1), of_memory], 1) + 1e-12
        soft = (limits**power).sum(1, keepdims=True) ** (1 / power)
        times = np.bincount(self.rows, self.counts * (parts[:, :2].sum(1) + soft[:, 0]), self.size)

        shares = limits / soft
        slopes = self.amounts.copy()  # by each figure of the term's class, and then by the memory's
        slopes[:, 2:] *= np.repeat(shares ** (power - 1), (2, 6, 1), 1)
        by_power = soft / power * (shares**power * np.log(shares)).sum(1, keepdims=True)
        values = np.hstack([slopes[:, :OVERLAP], by_power, slopes[:, OVERLAP:]]) * self.counts[:, None]
        columns = self.classes[:, None] * len(FIGURES) + np.arange(len(FIGURES) + 1)
        columns[:, -1] = self.memory * len(FIGURES) + BYTES
        places = np.repeat(self.rows, columns.shape[1]), columns.ravel()
        return times, sparse.csr_array((values.ravel(), places), (self.size, figures.size))


def weighing_of(numbers, weights):
    """An error that all of a call's candidates share changes no choice, so most of their mean is forgiven."""
    members = sparse.csr_array((np.ones(len(numbers)), (np.arange(len(numbers)), numbers)))
    means = (
        members
        @ sparse.diags_array(1 / (members.T @ weights**2))
        @ members.T
        @ sparse.diags_array(weights**2)
    )
    return sparse.diags_array(weights) @ (sparse.eye_array(len(numbers)) - FORGIVEN * means)


def fit(names, start, observed, evaluations=60):
    """Returns the figures, and the logarithm of each estimate over its time. Unmeasured figures stay."""
    numbers, sums, measured, weights = zip(*observed, strict=True)
    model, measured, weighing = (
        Model(names, sums),
        np.array(measured),
        weighing_of(numbers, np.array(weights)),
    )

    scatters = np.array([terms[0][0].startswith("kCudnn") for terms in sums])

    def errors_and_slopes(figures):
        times, slopes = model.times_and_slopes(figures.reshape(start.shape))
        factors = np.where(scatters & (times > measured), CAUTION, 1)
        return factors * np.log(times / measured), sparse.diags_array(factors / times) @ slopes

    # The unknowns are logarithms, so that figures stay positive. An overlap's is that of its excess over 1.
    floor = np.tile(np.arange(len(FIGURES)) == OVERLAP, len(names)) * 1.0
    is_kernel = np.repeat(np.bincount(model.classes, model.amounts[:, 2], len(names)) > 0, len(FIGURES))
    additive = np.where(floor, 1, start.ravel())
    reach = abs(errors_and_slopes(additive)[1]).max(0).toarray().ravel()
    is_free = (reach > 0) & (is_kernel | (floor == 0))
    least = np.where(floor, 0.05, NEGLIGIBLE / np.where(is_free, reach, 1))[is_free]
    highest = np.where(floor, np.log(MOST_OVERLAP - 1), np.inf)[is_free]
    first = np.minimum(np.log(np.maximum((start.ravel() - floor)[is_free], least)), highest)

    def figures_of(unknowns):
        figures = start.flatten()
        figures[is_free] = floor[is_free] + np.exp(unknowns)
        return figures

    def residuals(unknowns):
        return np.concatenate(
            [weighing @ errors_and_slopes(figures_of(unknowns))[0], INERTIA * (unknowns - first)]
        )

    def slopes(unknowns):
        of_errors = errors_and_slopes(figures_of(unknowns))[1][:, is_free] @ sparse.diags_array(
            np.exp(unknowns)
        )
        return sparse.vstack([weighing @ of_errors, INERTIA * sparse.eye_array(len(first))])

    found = least_squares(
        residuals,
        first,
        slopes,
        (-np.inf, highest),
        loss="soft_l1",
        f_scale=0.07,
        max_nfev=evaluations,
        x_scale="jac",
        tr_options={"maxiter": 60},
    )
    figures = figures_of(np.where(found.x > np.log(1.5 * least), found.x, -np.inf)).reshape(start.shape)
    return figures, np.log(model.times_and_slopes(figures)[0] / measured)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--measure", type=float, metavar="SECONDS")
    if seconds := parser.parse_args().measure:
        calls = time_candidates.random_calls(1_000_000, time_candidates.card_at_hand())
        records = [
            json.dumps(record, separators=(",", ":")) + "\n"
            for record in time_candidates.timings(calls, seconds)
        ]
        TIMINGS.write_bytes(lzma.compress("".join(records).encode()))
    (names, start), (heading, calls) = read_costs(), read_timings()
    figures, errors = fit(names, start, list(observations(heading, calls)))
    write_costs(names, figures, heading)
    half, most = np.quantile(abs(errors), (0.5, 0.9))
    print(
        f"Of {len(errors)} timings, half are estimated within {half:.0%} and nine in ten within {most:.0%}."
    )


if __name__ == "__main__":
    main()
