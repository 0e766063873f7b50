"""Shows a profiler the products in a kernel. It counts FLOPs by the names and shapes of aten's operators."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class Product(NamedTuple):
    left: Sequence[int]
    right: Sequence[int]
    """The operands' shapes: two matrices, or two batches of them."""
    has_bias: bool = False


@functools.lru_cache(maxsize=256)
def _of_shape(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta")


def _event(product: Product) -> torch._C._profiler._RecordFunctionFast:
    shapes = [product.right[-1:]] * product.has_bias + [product.left, product.right]
    name = "addmm" if product.has_bias else "mm" if len(product.left) == 2 else "bmm"
    return torch._C._profiler._RecordFunctionFast(f"aten::{name}", [_of_shape(*shape) for shape in shapes])


@contextmanager
def shown_to_profiler(products: Iterable[Product]) -> Iterator[None]:
    """The last one's event holds the launch."""
    with ExitStack() as open_event:
        for product in products:
            open_event.close()
            open_event.enter_context(_event(product))
        yield
