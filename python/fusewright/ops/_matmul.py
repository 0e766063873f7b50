"""The plain product, and the gradients that every product shares."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright._native import extension
from fusewright._precision import lowered, matmul_allows_tf32
from fusewright._speed import product_advantage
from fusewright.ops._operation import Gradients, Operation, Results


class _Matmul(Operation):
    """Both operands have at least two dimensions."""

    name = "matmul"
    schema = "(Tensor a, Tensor b) -> Tensor"

    def stock(self, a: Tensor, b: Tensor) -> Results:
        return (torch.matmul(a, b),)

    def stock_advantage(self, a: Tensor, b: Tensor) -> str | None:
        return product_advantage(a, b.mT, "none")

    def allocate(self, a: Tensor, b: Tensor) -> Results:
        batch = a.shape[:-2]
        if b.ndim > 2:
            try:
                batch = torch.broadcast_shapes(batch, b.shape[:-2])
            except RuntimeError:
                raise RuntimeError(
                    f"matmul: the batches of a {tuple(a.shape)} and b {tuple(b.shape)} do not broadcast"
                ) from None
        return (a.new_empty(*batch, a.shape[-2], b.shape[-1]),)

    def launch(self, output: Tensor, a: Tensor, b: Tensor) -> None:
        extension.matmul(output, a, b, matmul_allows_tf32())

    def backward(
        self, saved: Sequence[Any], options: Sequence[Any], needs: Sequence[bool], grads: Gradients
    ) -> Gradients:
        (a, b), (grad,) = saved, grads
        assert grad is not None
        return (
            right_gradient(b.mT, grad.mT, a.mT).mT if needs[0] else None,
            right_gradient(a, grad, b) if needs[1] else None,
        )


_matmul = _Matmul()


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices or batches of them, without autocast."""
    return _matmul(a, b)[0]


def right_gradient(a: Tensor, grad: Tensor, b: Tensor) -> Tensor:
    """The gradient of `b` in `a @ b`, in the memory order of `b`, so that autograd need not copy it."""
    if b.ndim == 2 and a.ndim > 2:  # one long sum, instead of a product per matrix and a sum of those
        a, grad = a.flatten(0, -2), grad.flatten(0, -2)
    is_transposed = b.stride(-2) < b.stride(-1)
    gradient = product(grad.mT, a).mT if is_transposed else product(a.mT, grad)
    return gradient.sum_to_size(b.shape)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`. Transposed and other strided operands are read in place."""
    if a.ndim == 0 or b.ndim == 0:
        raise RuntimeError(
            f"matmul: a {tuple(a.shape)} and b {tuple(b.shape)} need at least one dimension each"
        )
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    return _matmul(*lowered(a, b))[0]
