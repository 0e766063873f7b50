"""The accuracy rule of docs/accuracy.md, as `check`, `bench` and the tests apply it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

UNITS = {torch.float32: 2.0**-21, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-8}
TF32_UNIT = 2.0**-10
PER_ELEMENT_UNIT = 2.0**-20
FEW_OUTPUTS = 300


class AccuracyError(AssertionError):
    """A result breaks the rule."""


@dataclass(frozen=True)
class Errors:
    """Relative errors in norm against float64."""

    ours: float
    stock: float


def _describe(mask: Tensor, ours: Tensor, reference: Tensor) -> str:
    places = mask.nonzero()
    first = tuple(places[0].tolist())
    box = f"{places.amin(0).tolist()}..{places.amax(0).tolist()}"
    return (
        f"{len(places)} of {mask.numel()} elements, within {box}; "
        f"at {list(first)} ours is {ours[first].item():.9g} and the reference {reference[first].item():.9g}"
    )


def _finite_errors(ours: Tensor, stock: Tensor, reference: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Checks the shape, the type and the non-finite values; returns the errors and the sizes of the rest."""
    if ours.shape != reference.shape or ours.dtype != stock.dtype:
        raise AccuracyError(
            f"ours is {ours.dtype} {tuple(ours.shape)}, not {stock.dtype} {tuple(reference.shape)}"
        )
    rounded = reference.to(ours.dtype)
    finite = rounded.isfinite()
    wrong = torch.where(finite, ~ours.isfinite(), (ours != rounded) & ~(ours.isnan() & rounded.isnan()))
    if wrong.any():
        raise AccuracyError("NaN or infinity is missing or misplaced in " + _describe(wrong, ours, reference))
    # Where stock overflows and the reference does not, stock's error excuses nothing.
    return (
        (ours - reference).abs_().masked_fill_(~finite, 0),
        (stock - reference).abs_().masked_fill_(~(finite & stock.isfinite()), 0),
        reference.abs().masked_fill_(~finite, 0),
    )


def assert_accurate(
    ours: Tensor,
    stock: Tensor,
    reference: Tensor,
    *,
    unit: float | None = None,
    magnitude: Tensor | None = None,
    outputs: float | None = None,
) -> Errors:
    """Raises `AccuracyError` unless `ours` is about as close to the float64 `reference` as `stock` is.

    `magnitude`, the sum of the magnitudes of each result's terms, sets the scale when there are so few
    results that a ratio of errors would be chance. `outputs` is their number, if fewer count than there are.
    """
    our_error, stock_error, size = _finite_errors(ours, stock, reference)
    if ours.numel() == 0:
        return Errors(0.0, 0.0)
    unit = unit or UNITS[ours.dtype]
    if magnitude is not None and min(ours.numel(), outputs or FEW_OUTPUTS) < FEW_OUTPUTS:
        size = torch.maximum(size, magnitude.nan_to_num(0.0, 0.0))

    worst_allowed = max(3 * stock_error.max().item(), 4 * unit * size.max().item())
    if our_error.max() > worst_allowed:
        where = _describe(our_error > worst_allowed, ours, reference)
        raise AccuracyError(f"the error exceeds {worst_allowed:.3g} in {where}")
    our_norm, stock_norm, norm = (torch.linalg.vector_norm(t).item() for t in (our_error, stock_error, size))
    errors = Errors(our_norm / (norm or 1.0), stock_norm / (norm or 1.0))
    if our_norm > max(2 * stock_norm, unit * norm):
        raise AccuracyError(
            f"the relative error in norm is {errors.ours:.3g}, and stock's {errors.stock:.3g}"
        )
    return errors


def assert_accurate_per_element(ours: Tensor, stock: Tensor, reference: Tensor, magnitude: Tensor) -> None:
    """The further rule for float32 products, where `magnitude` is `|A| @ |B|`."""
    our_error, stock_error, _ = _finite_errors(ours, stock, reference)
    if ours.numel() == 0:
        return
    our_ratio, stock_ratio = (
        (error / magnitude).nan_to_num_(0.0, torch.inf) for error in (our_error, stock_error)
    )
    allowed = max(2 * stock_ratio.max().item(), PER_ELEMENT_UNIT)
    if our_ratio.max() > allowed:
        where = _describe(our_ratio > allowed, ours, reference)
        raise AccuracyError(
            f"the error reaches {our_ratio.max():.3g} of |A| @ |B|, not {allowed:.3g}, in {where}"
        )


def as_tuple(results: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return tree_map_only(Tensor, function, tree)


def in_float64(tree: Any) -> Any:
    return map_tensors(lambda t: t.detach().double().requires_grad_(t.requires_grad), tree)


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Fills new outputs and workspaces with NaN, so that an element that nothing wrote cannot pass."""
    previous = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(previous[0], warn_only=previous[1])


@contextmanager
def tf32_flags(*, matmul: bool, convolution: bool) -> Iterator[None]:
    flags: Any = torch.backends.cuda.matmul, torch.backends.cudnn
    previous = [flag.allow_tf32 for flag in flags]
    flags[0].allow_tf32, flags[1].allow_tf32 = matmul, convolution
    try:
        yield
    finally:
        flags[0].allow_tf32, flags[1].allow_tf32 = previous
