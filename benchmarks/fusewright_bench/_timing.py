"""The instruments: GPU time with a cold L2, wall time per eager call, and peak memory."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

ROTATION_BYTES = 200_000_000
_ROUNDS = 7
_ROUND_MICROSECONDS = 5000

InputSets = Sequence[Sequence[Tensor]]
Setting = Callable[[], AbstractContextManager[object]]


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # one for all, since cuBLAS keeps a workspace for each


class Replay:
    """A CUDA graph of one call on each input set. The outputs stay alive, so each call writes new memory.

    Graphs that share a `pool` of memory also share that of their outputs.
    """

    def __init__(self, function: Callable[..., Any], input_sets: InputSets, pool: Any = None) -> None:
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            for _ in range(2):  # libraries load, tune and allocate on first use
                function(*input_sets[0])
            self._graph.capture_begin(pool)
            try:
                self._outputs = [function(*inputs) for inputs in input_sets]
            finally:
                self._graph.capture_end()
        if pool is not None:
            self._outputs = []
        torch.cuda.current_stream().wait_stream(stream)
        self._inputs = input_sets

    def times(self, replays: int) -> list[float]:
        """Microseconds per call, for each replay."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        self._graph.replay()  # keeps the GPU busy while the timed replays are queued
        events[0].record()
        for event in events[1:]:
            self._graph.replay()
            event.record()
        events[-1].synchronize()
        return [events[i].elapsed_time(events[i + 1]) * 1000 / len(self._inputs) for i in range(replays)]

    def time_after(self, flush: Callable[[], object]) -> Callable[[], float]:
        """Queues `flush` and one replay. The result waits for its microseconds per call."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        flush()
        start.record()
        self._graph.replay()
        end.record()

        def result() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) * 1000 / len(self._inputs)

        return result

    def replays_per_round(self) -> int:
        return max(1, min(20, round(_ROUND_MICROSECONDS / (self.times(1)[0] * len(self._inputs)))))


def gpu_times(replays: dict[str, Replay]) -> dict[str, float]:
    """The median of each. They take turns, so that a change of clock speed falls on all alike."""
    counts = {name: replay.replays_per_round() for name, replay in replays.items()}
    samples: dict[str, list[float]] = {name: [] for name in replays}
    for _ in range(_ROUNDS):
        for name, replay in replays.items():
            samples[name] += replay.times(counts[name])
    return {name: statistics.median(times) for name, times in samples.items()}


def flushed_gpu_times(replays: Sequence[Replay], rounds: int = _ROUNDS) -> list[float]:
    """As `gpu_times`, for graphs too small to empty L2: a read of other memory comes before each."""
    other = torch.empty(2 * ROTATION_BYTES // 4, device="cuda")
    queued = [[replay.time_after(other.sum) for replay in replays] for _ in range(1 + rounds)]
    return [statistics.median(result() for result in results) for results in zip(*queued[1:], strict=True)]


def busy_time(function: Callable[[], object]) -> float:
    """The microseconds of one call during which the GPU runs something."""
    torch.cuda.synchronize()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
    ) as profile:
        function()
        torch.cuda.synchronize()
    spans = sorted(
        (e.time_range.start, e.time_range.end) for e in profile.events() if e.device_type.name == "CUDA"
    )
    total = last = 0.0
    for start, end in spans:
        total, last = total + max(end - max(start, last), 0), max(last, end)
    return total


def peak_megabytes(function: Callable[[], object]) -> float:
    """The most that one call has allocated at a time, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def call_times(
    functions: Sequence[Callable[..., Any]],
    input_sets: InputSets,
    rounds: int = _ROUNDS,
    settings: Sequence[Setting] = (),
) -> list[float]:
    """Wall microseconds per call, issued back to back: the median of bursts, in which they take turns.

    A function's setting is entered around its bursts. A first call in it is not timed.
    """

    def burst(index: int, calls: int) -> float:
        with settings[index]() if settings else nullcontext():
            function = functions[index]
            if settings:
                function(*input_sets[0])
                torch.cuda.synchronize()
            start = time.perf_counter()
            for i in range(calls):
                function(*input_sets[i % len(input_sets)])
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            return (time.perf_counter() - start) * 1e6 / calls

    def calls_per_burst(index: int) -> int:
        burst(index, 2)
        return max(2, min(500, round(2 * _ROUND_MICROSECONDS / burst(index, 3))))

    counts = [calls_per_burst(index) for index in range(len(functions))]
    found = [[burst(*each) for each in enumerate(counts)] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*found, strict=True)]
