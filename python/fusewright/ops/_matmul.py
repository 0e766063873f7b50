"""The plain product, and the gradients that every product shares."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright._native import extension
from fusewright._observers import REAL_TYPES
from fusewright._precision import lowered
from fusewright._routing import declines, declines_hooked, skips_routing
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._operation import Form, Operation, unviewed
from fusewright.ops._profile import Product


def _batch_of(a: Tensor, b: Tensor) -> Sequence[int]:
    if b.ndim == 2:
        return a.shape[:-2]
    try:
        return torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # type: ignore[no-any-return]
    except RuntimeError:
        raise RuntimeError(
            f"matmul: the batches of a {tuple(a.shape)} and b {tuple(b.shape)} do not broadcast"
        ) from None


def _folds(batch: Tensor, matrix: Tensor) -> bool:
    """Whether stock takes all the rows of `batch` as one matrix."""
    if matrix.requires_grad or batch.numel() == 0:
        return True
    return all(batch.stride(i - 1) == batch.stride(i) * batch.shape[i] for i in range(1, batch.ndim - 1))


class _Matmul(Operation):
    """Both operands have at least two dimensions."""

    name = "matmul"

    def stock(self, a: Tensor, b: Tensor) -> Results:
        return (a.matmul(b),)  # a patched `torch.matmul` has no say in a gradient

    def is_brief(self, a: Tensor, b: Tensor) -> bool:
        return b.ndim == 2 and extension.is_brief(a, b)

    def fake(self, a: Tensor, b: Tensor) -> Results:
        return (a.new_empty(*_batch_of(a, b), a.shape[-2], b.shape[-1]),)

    def products(self, a: Tensor, b: Tensor) -> Iterable[Product]:
        count = math.prod(_batch_of(a, b))
        if b.ndim == 2:
            return [Product((count * a.shape[-2], a.shape[-1]), b.shape)]
        return [Product((count, *a.shape[-2:]), (count, *b.shape[-2:]))]

    def saves_as_stock(self, a: Tensor, b: Tensor) -> bool:
        """As `mm` or `bmm`."""
        return a.ndim <= 3 and a.shape[:-2] == b.shape[:-2]

    def training_form(self, a: Tensor, b: Tensor) -> Form | None:
        return (self, (a, b)) if self.saves_as_stock(a, b) else None

    def in_steps(self, a: Tensor, b: Tensor) -> Results:
        """The cases of `torch.matmul`, which saves the copies that it makes on the way to `mm` or `bmm`."""
        batch = _batch_of(a, b)
        shape = *batch, a.shape[-2], b.shape[-1]
        if b.ndim == 2 and _folds(a, b):
            return (unviewed(product(a.flatten(0, -2), b), shape),)
        if a.ndim == 2 and a.requires_grad:
            return (product(b.mT, a.mT).mT.contiguous(),)
        if a.ndim == b.ndim == 3:
            if a.shape[0] == 1 and a.requires_grad:
                return self(a.squeeze(0), b)
            if b.shape[0] == 1 and b.requires_grad:
                return self(a, b.squeeze(0))
        a, b = (operand.expand(*batch, -1, -1).flatten(0, -3) for operand in (a, b))
        return (unviewed(product(a, b), shape),)

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        a, b = args
        return (b if needs[0] else None, a if needs[1] else None), (is_column_major(a), is_column_major(b))

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        (b, a), (grad,) = saved, grads
        grad_b = right_gradient(a, grad, facts[1]) if needs[1] else None
        return left_gradient(grad, b, facts[0]) if needs[0] else None, grad_b


_matmul = _Matmul()


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for matrices or batches of them, without autocast."""
    if (
        type(a) not in REAL_TYPES and a.dtype is not torch.float32 and skips_routing(a)
    ):  # a compiler calls cuBLAS in less time than we do
        return a.matmul(b)
    return _matmul(a, b)[0]


def is_column_major(matrix: Tensor) -> bool:
    return matrix.ndim == 2 and matrix.stride() == (1, matrix.shape[0])


def left_gradient(grad: Any, b: Tensor, by_columns: bool) -> Tensor:
    """The gradient of `a` in `a @ b`, in the memory order of `a`, so that autograd need not copy it."""
    return product(b, grad.mT).mT if by_columns else product(grad, b.mT)


def right_gradient(a: Tensor, grad: Any, by_columns: bool) -> Tensor:
    """Likewise that of `b`."""
    return product(grad.mT, a).mT if by_columns else product(a.mT, grad)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`. Transposed and other strided operands are read in place."""
    if declines("matmul", (a, b)) and a.ndim != 0 and b.ndim != 0:
        return torch.matmul(a, b)
    if a.ndim == 0 or b.ndim == 0:
        raise RuntimeError(
            f"matmul: a {tuple(a.shape)} and b {tuple(b.shape)} need at least one dimension each"
        )
    if a.ndim > 1 and b.ndim > 1:
        return _matmul(*lowered(a, b))[0]
    if declines_hooked("matmul"):
        return torch.matmul(a, b)
    a, b = lowered(a, b)  # type: ignore[assignment]
    output = product(a.unsqueeze(0) if a.ndim == 1 else a, b.unsqueeze(1) if b.ndim == 1 else b)
    shape = *output.shape[:-2], *a.shape[-2:-1], *b.shape[-1:][: b.ndim - 1]
    return unviewed(output, shape)
