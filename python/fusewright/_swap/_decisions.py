"""Parents ask here on every call whether to fuse. An answer stands while a guard in C++ sees no change."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from fusewright._chains import LONGEST_CHAIN
from fusewright._native import extension
from fusewright._observers import are_saves_hooked
from fusewright._routing import skips_routing
from fusewright._swap._activations import is_ready, stock_class_of
from fusewright._swap._leaves import may_fuse
from fusewright._swap._runs import Run, Steps, gated_run, is_linear, longest_run, perceptron_run
from fusewright.nn._drop_in import SWAP_MARK, Linear
from fusewright.nn._patches import GLOBAL_HOOKS

_SETTINGS = ("approximate", "inplace", "negative_slope")
"""What finding a run reads, beside the attributes that a library's activation was seen to read."""
_MOST_VARIANTS = 4

Fused = Callable[[Tensor], Tensor]


def _expectation(step: Any, is_fused: bool, has_weight: bool) -> extension.Step:
    if not isinstance(step, nn.Module):
        return extension.Step(step, [], None, False)
    stock_class, mark = stock_class_of(type(step)), vars(step).get(SWAP_MARK)
    if stock_class is None:  # no run has such a step
        return extension.Step(type(step), [], None, False)
    settings = {name: vars(step)[name] for name in _SETTINGS if name in vars(step)} | {
        SWAP_MARK: mark and dict(mark)
    }
    if mark and mark.get("finding"):
        settings |= {name: getattr(step, name, None) for name, _ in mark["finding"].settings}
    return extension.Step(type(step), list(settings.items()), stock_class if is_fused else None, has_weight)


def _if_ready(run: Run | None, steps: Steps) -> Run | None:
    if run is None:
        return None
    for step in steps[: run.length]:
        if not is_ready(step):
            return None
    return run if may_fuse(*[steps[i].weight for i in run.weighted]) else None


class _Decisions:
    def __init__(self, find: Callable[[Steps], Run | None]) -> None:
        self._find = find
        self._known: dict[tuple[type, ...], list[tuple[Callable[[Steps], bool], Run | None]]] = {}

    def run_for(self, steps: Steps) -> Run | None:
        """The run that starts `steps`, if it may take their place now."""
        for holds_for, run in self._known.get(tuple(map(type, steps)), ()):
            if holds_for(steps):
                return run
        found = self._find(steps)
        run = _if_ready(found, steps)
        variants = self._known.setdefault(tuple(map(type, steps)), [])
        if (
            run is found
            and len(variants) < _MOST_VARIANTS
            and not any(isinstance(step, partial) for step in steps)
        ):
            length, weighted = (0, ()) if run is None else (run.length, run.weighted)
            expected = [_expectation(step, i < length, i in weighted) for i, step in enumerate(steps)]
            if (holds_for := extension.guard(expected, GLOBAL_HOOKS, are_saves_hooked))(steps):
                variants.append((holds_for, run))
        return run


_chain_for, _gated_for = _Decisions(longest_run).run_for, _Decisions(gated_run).run_for
_perceptron_for = _Decisions(perceptron_run).run_for


def _traced(find: Callable[[Steps], Run | None], steps: Steps) -> Run | None:
    """A compiler keeps guards of its own.

    It fuses around a 16-bit product nearly as well, and calling us costs it more than we save. That is asked
    first, because all else that a trace reads becomes a guard on each of its calls.
    """
    weight = steps[0]._parameters.get("weight") if is_linear(steps[0]) else None
    return None if weight is not None and skips_routing(weight) else _if_ready(find(steps), steps)


def fuse_chain(*steps: Any) -> Fused | None:
    run = _traced(longest_run, steps) if is_compiling() else _chain_for(steps)
    return partial(run.compute, steps) if run is not None and run.length == len(steps) else None


def fuse_gated(*steps: Any) -> Fused | None:
    run = _traced(gated_run, steps) if is_compiling() else _gated_for(steps)
    if run is None:
        return None
    first, second = steps[0].weight, steps[2].weight  # a product could also broadcast, or promote its types
    return (
        partial(run.compute, steps) if first.shape == second.shape and first.dtype == second.dtype else None
    )


def run_sequence(sequence: nn.Sequential, input: Any) -> Any:
    steps, start, is_traced = tuple(sequence), 0, is_compiling()
    may_be_whole = not is_traced and len(steps) > 2 and type(steps[0]) is type(steps[2]) is Linear
    if may_be_whole and (run := _perceptron_for(steps)):
        return run.compute(steps, input)
    while start < len(steps):
        window = steps[start : start + LONGEST_CHAIN]
        run = None if len(window) == 1 else _traced(longest_run, window) if is_traced else _chain_for(window)
        if run is None:
            input, start = window[0](input), start + 1
        else:
            input, start = run.compute(window, input), start + run.length
    return input
