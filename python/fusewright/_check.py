"""`python -m fusewright check`: every kernel against float64, on the user's own card."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

import fusewright as fw
from fusewright import _accuracy, _info, _reference
from fusewright._native import extension
from fusewright._steering import portable_kernels, tf32_at_any_size
from fusewright.ops._gated_rnn import gated_rnn

ARITHMETICS = (torch.float32, False), (torch.float32, True), (torch.float16, False), (torch.bfloat16, False)
"""A type, and whether TF32 is allowed."""


@dataclass(frozen=True)
class Case:
    op: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    has_backward: bool = False

    def kernel_sets(self) -> tuple[bool, ...]:
        """Whether each that has a kernel for it is the portable one."""
        return (False,) if "attention" in str(self.op) else (False, True)


def _product_cases(draw: Callable[..., Tensor]) -> Iterator[Case]:
    sizes = (
        (2, 300, 1000),
        (2, 2400, 1000),
        (4, 1200, 1000),
        (130, 200, 1000),
        (128, 512, 1024),
        (128, 9000, 1000),
        (72, 72, 40000),
        (1500, 1400, 1000),
        (2048, 4096, 1536),
        (1001, 1403, 131),
        (3, 4, 200000),
    )
    for m, n, k in sizes:
        for a in (draw(m, k), draw(k, m).T):
            for b in (draw(k, n), draw(n, k).T):
                yield Case("matmul", (a, b * k**-0.5))
    for activation in _reference.ACTIVATIONS:
        parameters = draw(520, 256) / 16, draw(520)
        yield Case(
            "linear",
            (draw(400, 256), *parameters),
            {"activation": activation, "scale": 2.0},
            "relu" not in str(activation),
        )


def _gated_cases(draw: Callable[..., Tensor]) -> Iterator[Case]:
    for m, k, n in ((40, 200, 400), (1500, 256, 1400), (2048, 1536, 2048), (4096, 2048, 2048)):
        yield Case(
            "gated_linear",
            (draw(m, k), draw(n, k) / 16, draw(n, k) / 16, draw(n), draw(n)),
            has_backward=True,
        )


def _norm_and_convolution_cases(draw: Callable[..., Tensor]) -> Iterator[Case]:
    for shape in ((4, 32, 16, 16), (2, 12, 15, 17), (8, 64, 64, 64), (1, 16, 512, 512)):
        for memory_format in (torch.contiguous_format, torch.channels_last):
            x = draw(*shape).contiguous(memory_format=memory_format)
            yield Case("group_norm", (x, 4, draw(shape[1]), draw(shape[1])), {"activation": "silu"})
            yield Case("group_norm", (x, 4), {"pre_activation": "gelu"}, has_backward=True)
    for in_channels, out_channels, kernel in ((32, 64, 4), (24, 40, 3), (160, 16, 4), (5, 8, 3)):
        args = (
            draw(4, in_channels, 15, 17),
            draw(in_channels, out_channels, kernel, kernel) / 8,
            draw(out_channels),
            2,
            1,
        )
        yield Case("conv_transpose2d", args)
        yield Case("conv_transpose2d", (*args[:2], None, *args[3:]), has_backward=True)
        yield Case("conv_transpose2d_group_norm", args, {"num_groups": 4, "pre_activation": "gelu"})
        x, weight = args[:2]
        yield Case("conv2d", (x, weight.transpose(0, 1), None, kernel - 2, 1), has_backward=True)
        yield Case("conv_transpose1d", (x.flatten(2), weight.flatten(2), None, 4), has_backward=True)
        volume, cubes = draw(2, in_channels, 5, 6, 7), draw(in_channels, out_channels, 3, 3, 3) / 8
        yield Case("conv3d", (volume, cubes.transpose(0, 1), None, 1, 1), has_backward=True)
        yield Case("conv_transpose3d", (volume, cubes, None, 2), has_backward=True)
        yield Case("instance_norm", (x,), {"activation": "silu"}, has_backward=True)


def gated_layer_case(draw: Callable[..., Tensor], steps: int, batch: int, width: int, gates: int) -> Case:
    """An LSTM has four gates, and a GRU three."""
    is_lstm, rows = gates == 4, gates * width
    states = draw(1, batch, width), draw(1, batch, width) if is_lstm else None
    weights = draw(rows, 32) / 8, draw(rows, width) * width**-0.5, draw(rows), draw(rows), *(None,) * 4
    args = draw(steps, batch, 32), *states, *weights, is_lstm, True, None, batch
    return Case("gated_rnn", args, has_backward=True)


def _attention_cases(draw: Callable[..., Tensor]) -> Iterator[Case]:
    """The large values are too much for float16 parts, and are done again in float64."""
    for width, size in product((24, 64, 128), (1.0, 1e12)):
        query, (key, value) = draw(2, 4, 150, width), draw(2, 2, 4, 200, width)
        yield Case("attention", (query, key, value * size), {"is_causal": width == 64}, has_backward=True)


def cases(dtype: torch.dtype) -> Iterator[Case]:
    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype)

    for x in (draw(1000, 1001), draw(500, 512)[:, :256], draw(300, 301)[:, 1:], draw(5001)[1:]):
        yield Case("gelu", (x,))
        yield Case("gelu", (x, "tanh"))
        yield Case("silu", (x,), has_backward=True)
        yield Case("gated_activation", (x, torch.randn_like(x)), has_backward=True)
    yield from _product_cases(draw)
    yield from _gated_cases(draw)
    if dtype is torch.float32 and torch.cuda.get_device_capability() == (9, 0):
        yield from _attention_cases(draw)
    yield from _norm_and_convolution_cases(draw)
    depthwise = draw(4, 40, 15, 17), draw(40, 1, 3, 3), None, 2, 1, 0, 40
    yield Case("conv_transpose2d", depthwise, has_backward=True)
    for width in (32, 96, 200, 400, 900):
        weights = draw(width, 32 + width) * width**-0.5, None, draw(64, width) / 16, None
        yield Case("vanilla_rnn", (draw(9, 12, 32), draw(12, width), *weights), has_backward=True)
        yield from (gated_layer_case(draw, steps, 8, width, gates) for steps in (1, 9) for gates in (3, 4))
    for batch in (8, 200):
        hidden = draw(batch, 256)
        yield Case(
            "rnn_cell",
            (draw(batch, 96), hidden, draw(256, 96) / 16, draw(256, 256) / 16, draw(256), draw(256)),
        )
        for x in (draw(batch, 96), draw(3, batch, 96)):
            yield Case(
                "vanilla_rnn", (x, hidden, draw(256, 352) / 16, draw(256), draw(64, 256) / 16, draw(64))
            )


def ours_and_stock(op: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (gated_rnn, gated_rnn.stock) if op == "gated_rnn" else (getattr(fw, op), getattr(_reference, op))


def results_of(function: Callable[..., Any], case: Case, args: tuple[Any, ...]) -> tuple[Tensor, ...]:
    if not case.has_backward:
        return _accuracy.as_tuple(function(*args, **case.kwargs))
    args = _accuracy.map_tensors(lambda t: t.detach().requires_grad_(), args)
    leaves = [arg for arg in args if isinstance(arg, Tensor)]
    output = _accuracy.as_tuple(function(*args, **case.kwargs))[0]
    grad = torch.randn(
        output.shape, device=output.device, generator=torch.Generator(output.device).manual_seed(0)
    )
    return output.detach(), *torch.autograd.grad(output, leaves, grad.bfloat16().to(output.dtype))


def _verify(case: Case, unit: float | None, passed: dict[str, int]) -> None:
    function, stock = ours_and_stock(case.op)
    with fw.strict(), fw.record() as calls, _accuracy.poisoned_memory():
        ours = results_of(function, case, case.args)
    wide = _accuracy.in_float64(case.args)
    magnitude = wide[0].abs() @ wide[1].abs() if case.op == "matmul" else None
    for results in zip(ours, results_of(stock, case, case.args), results_of(stock, case, wide), strict=True):
        _accuracy.assert_accurate(*results, unit=unit, magnitude=magnitude)
    for call in calls:
        passed[call.route] = passed.get(call.route, 0) + 1


def main() -> int:
    if reason := _info.why_stock() or extension.device_problem():
        print(f"No kernel was checked: {reason}.")
        return 2
    print(f"Checking fusewright {fw.__version__} on {_info.card()}", flush=True)
    torch.manual_seed(0)
    passed: dict[str, int] = {}
    failures = 0
    for dtype, tf32 in ARITHMETICS:
        for case in cases(dtype):
            for is_portable in case.kernel_sets():
                try:
                    with (
                        portable_kernels() if is_portable else nullcontext(),
                        _accuracy.tf32_flags(matmul=tf32, convolution=tf32),
                        tf32_at_any_size(),
                    ):
                        _verify(case, _accuracy.TF32_UNIT if tf32 else None, passed)
                except _accuracy.AccuracyError as error:
                    failures += 1
                    shapes = [(tuple(t.shape), t.stride()) for t in case.args[:2] if isinstance(t, Tensor)]
                    print(
                        f"WRONG {case.op} {shapes} {case.kwargs} {dtype} {tf32=} {is_portable=}: {error}",
                        flush=True,
                    )
    for route, count in sorted(passed.items()):
        print(f"  {route:<34}{count:>4} calls right")
    print(f"{failures} wrong results." if failures else "Every result is right.")
    return 1 if failures else 0
