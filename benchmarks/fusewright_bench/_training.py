"""The programs of `bench --values`, whose values are those that training makes."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import fusewright as fw
import torch
import torch.nn.functional as F
from fusewright import _accuracy
from torch import Tensor, nn

from fusewright_bench._timing import Replay, busy_time, flushed_gpu_times

_STEPS = 200


@dataclass
class Finding:
    name: str
    description: str
    figures: dict[str, float]
    wrong: str | None = None

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {value:.2f}" for name, value in self.figures.items())
        return f"{self.name}: {f'WRONG {self.wrong}' if self.wrong else figures}"


class Program(NamedTuple):
    name: str
    description: str
    run: Callable[[], dict[str, float]]


def _products_of_each_step(*, memorises: bool) -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Trains on stock, and yields the operands of all the products of a step."""
    layers = [nn.Linear(*sizes, device="cuda") for sizes in ((784, 2048), (2048, 2048), (2048, 10))]
    optimiser = torch.optim.Adam([p for layer in layers for p in layer.parameters()], 1e-2)
    x, teacher = torch.randn(2048, 784, device="cuda"), torch.randn(784, 10, device="cuda")
    labels = torch.randint(10, (2048,), device="cuda")
    for _ in range(_STEPS):
        if not memorises:
            labels = (x.normal_() @ teacher).argmax(1)
        inputs, outputs = [x], [layers[0](x)]
        for layer in layers[1:]:
            inputs.append(outputs[-1].relu())
            outputs.append(layer(inputs[-1]))
        loss = F.cross_entropy(outputs[-1], labels)
        grads = torch.autograd.grad(loss, outputs, retain_graph=True)
        weights = [layer.weight for layer in layers]
        yield [
            *((each, weight.T) for each, weight in zip(inputs, weights, strict=True)),
            *zip(grads[1:], weights[1:], strict=True),
            *((grad.T, each) for grad, each in zip(grads, inputs, strict=True)),
        ]
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def _relu_network(*, memorises: bool) -> dict[str, float]:
    def products(matmul: Callable[..., Tensor], *operands: Tensor) -> list[Tensor]:
        return list(map(matmul, operands[::2], operands[1::2]))

    held: list[Tensor] = []
    speedups = []
    for step, pairs in enumerate(_products_of_each_step(memorises=memorises)):
        operands = [tensor.detach() for pair in pairs for tensor in pair]
        if not held:
            held = [torch.empty_like(tensor).normal_() for tensor in operands]
            replays = [Replay(partial(products, matmul), [held]) for matmul in (fw.matmul, torch.matmul)]
        torch._foreach_copy_(held, operands)
        ours, stock = flushed_gpu_times(replays, rounds=3)
        speedups.append(stock / ours)
        for a, b in zip(held[::2], held[1::2], strict=True) if step % 20 == 19 else ():
            wide = a.double() @ b.double(), a.double().abs() @ b.double().abs()
            _accuracy.assert_accurate_per_element(fw.matmul(a, b), a @ b, *wide)
    return {"first speed-up": speedups[0], "median": statistics.median(speedups), "worst": min(speedups)}


def _overflowing_step() -> dict[str, float]:
    layers: list[nn.Module] = []
    for width in (256, 128, 64):
        layers += [nn.ConvTranspose2d(width, width // 2, 4, 2, 1), nn.GroupNorm(8, width // 2), nn.SiLU()]
    model = nn.Sequential(*layers, nn.ConvTranspose2d(32, 32, 3, 2, 1, 1)).cuda()
    fw.swap(model)
    x = torch.randn(32, 256, 8, 8, device="cuda")

    def step(scale: float) -> None:
        with torch.autocast("cuda", torch.float16):
            loss = scale * model(x).float().square().mean()
        overflows = not torch.autograd.grad(loss, list(model.parameters()))[0].isfinite().all()
        if overflows != (scale > 1e6):
            raise _accuracy.AccuracyError(
                f"a loss scale of {scale:g} {'does' if overflows else 'must'} overflow"
            )

    # Some of the first gradient overflows under the second scale, and all of it under the third.
    scales = {"clean": 2.0**16, "overflowing": 2.0**40, "wholly overflowing": 2.0**60}
    step(scales["clean"])
    times = {name: min(busy_time(partial(step, scale)) for _ in range(2)) for name, scale in scales.items()}
    return {"clean ms": times["clean"] / 1000} | {
        f"{name} over clean": time / times["clean"] for name, time in times.items() if name != "clean"
    }


_NETWORK = f"the products of {_STEPS} steps of a ReLU MLP 784-2048-2048-10, batch 2048, Adam at 1e-2"

PROGRAMS = (
    Program("relu_fresh", f"{_NETWORK}, on fresh batches", partial(_relu_network, memorises=False)),
    Program("relu_memorising", f"{_NETWORK}, on one batch", partial(_relu_network, memorises=True)),
    Program("overflow", "a swapped image generator's step under float16 autocast", _overflowing_step),
)


def measure(program: Program) -> Finding:
    torch.manual_seed(0)
    try:
        with _accuracy.tf32_flags(matmul=False, convolution=True):
            return Finding(program.name, program.description, program.run())
    except _accuracy.AccuracyError as error:
        return Finding(program.name, program.description, {}, str(error))
