"""The two clocks: GPU time with a cold L2, and wall time per eager call."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

ROTATION_BYTES = 200_000_000
_ROUNDS = 7
_ROUND_MICROSECONDS = 5000

InputSets = Sequence[Sequence[Tensor]]


class Replay:
    """A CUDA graph of one call on each input set. The outputs stay alive, so each call writes new memory."""

    def __init__(self, function: Callable[..., Any], input_sets: InputSets) -> None:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):  # libraries load, tune and allocate on first use
                function(*input_sets[0])
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=stream):
            self._outputs = [function(*inputs) for inputs in input_sets]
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


def call_times(functions: Sequence[Callable[..., Any]], input_sets: InputSets) -> list[float]:
    """Wall microseconds per call, issued back to back: the median of bursts, in which they take turns."""

    def burst(function: Callable[..., Any], calls: int) -> float:
        start = time.perf_counter()
        for i in range(calls):
            function(*input_sets[i % len(input_sets)])
        if input_sets[0][0].is_cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    def calls_per_burst(function: Callable[..., Any]) -> int:
        burst(function, 2)
        return max(2, min(500, round(2 * _ROUND_MICROSECONDS / burst(function, 3))))

    counts = [calls_per_burst(function) for function in functions]
    rounds = [list(map(burst, functions, counts)) for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
