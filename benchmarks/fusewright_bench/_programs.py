"""The rows of `bench --models` that no library has: programs whose time is the host's, and a U-Net."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Step = Callable[[], object]
_LOOP = 20


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.activation, self.down = (
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = input + self.down(self.activation(self.up(self.norm(input))))
        return output


def mlp(ends: int, width: int, activation: type[nn.Module]) -> nn.Module:
    layers = [
        module for inputs in (ends, width, width) for module in (nn.Linear(inputs, width), activation())
    ]
    return nn.Sequential(*layers, nn.Linear(width, ends))


def _trained(model: nn.Module, loss: Callable[[], Tensor]) -> Step:
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-5)

    def step() -> None:
        loss().backward()
        optimiser.step()
        optimiser.zero_grad()

    return step


def fit(model: nn.Module, x: Tensor) -> Step:
    return _trained(model, lambda: nn.functional.mse_loss(model(x), x))


def fit_laplacian(model: nn.Module, x: Tensor) -> Step:
    def loss() -> Tensor:
        points = x.detach().requires_grad_()
        (slopes,) = torch.autograd.grad(model(points)[:, 0].sum(), points, create_graph=True)
        curvatures = (
            torch.autograd.grad(slopes[:, i].sum(), points, create_graph=True)[0][:, i] for i in range(2)
        )
        return torch.add(*curvatures).square().mean()

    return _trained(model, loss)


def _integrate(model: nn.Module, state: Any) -> Any:
    for _ in range(_LOOP):
        state = state + 0.01 * model(state)
    return state


def solve(model: nn.Module, x: Tensor) -> Step:
    return torch.no_grad()(lambda: _integrate(model, x))


def fit_solution(model: nn.Module, x: Tensor) -> Step:
    return _trained(model, lambda: _integrate(model, x).square().mean())


def solve_under_autocast(model: nn.Module, x: Tensor) -> Step:
    return torch.autocast("cuda", torch.bfloat16)(solve(model, x))  # type: ignore[no-any-return]


def run_compiled(model: Any, x: Tensor) -> Step:
    compiled = torch.compile(model)
    return torch.no_grad()(lambda: compiled(x))


class VolumeUNet(nn.Module):
    """Two levels, with the blocks of nnU-Net."""

    def __init__(self) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
            layers: list[nn.Module] = []
            for channels, step in ((inputs, stride), (outputs, 1)):
                norm = nn.InstanceNorm3d(outputs, affine=True)
                layers += nn.Conv3d(channels, outputs, 3, step, 1), norm, nn.LeakyReLU(inplace=True)
            return nn.Sequential(*layers)

        self.top, self.bottom, self.merge = block(1, 32), block(32, 64, 2), block(64, 32)
        self.up, self.head = nn.ConvTranspose3d(64, 32, 2, 2), nn.Conv3d(32, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.top(x)
        output: Tensor = self.head(self.merge(torch.cat((self.up(self.bottom(skip)), skip), 1)))
        return output


def fit_classes(model: nn.Module, x: Tensor) -> Step:
    optimiser, labels = (
        torch.optim.SGD(model.train().parameters(), 1e-4),
        torch.arange(len(x), device=x.device),
    )

    def step() -> None:
        nn.functional.cross_entropy(model(x), labels).backward()
        optimiser.step()
        optimiser.zero_grad()

    return step
