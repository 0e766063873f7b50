"""Sizes and numbers that Dynamo has left open."""

from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch._guards import CompileContext
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols, statically_known_true

from fusewright._compile._nodes import value_of

_first_values: dict[tuple[int | None, str], float] = {}
"""By frame and node."""


class DependsOnData(Exception):
    """There is no example of a size."""


def example_of(value: Any) -> Any:
    """As in the call that is being compiled, with a meta tensor for a tensor. It adds no guard."""
    if isinstance(value, (SymInt, SymFloat)):
        if value.node.hint is None:
            raise DependsOnData
        return value.node.hint
    if isinstance(value, Tensor):
        layout = example_of(value.shape), example_of(value.stride())
        return torch.empty_strided(*layout, dtype=value.dtype, device="meta")
    return [example_of(item) for item in value] if isinstance(value, (tuple, list)) else value


def are_equal(first: Any, second: Any) -> bool:
    """Whether two shapes agree in every call."""
    return len(first) == len(second) and all(
        statically_known_true(size == other) for size, other in zip(first, second, strict=True)
    )


def insist_on_equal(first: Any, second: Any) -> bool:
    """Whether they agree in this call. If so, a guard makes them agree in all."""
    try:
        return bool(example_of(first) == example_of(second) and first == second)
    except DependsOnData:
        return False


def steady_number(argument: Any) -> float | None:
    """A constant. `dynamic=True` leaves even `math.pi` open, so a float counts until it has changed."""
    value = value_of(argument)
    if not isinstance(value, SymFloat):
        return float(value) if isinstance(value, (int, float)) else None
    if value.node.hint is None or any(symbol.is_integer for symbol in free_symbols(value)):
        return None
    compilation = CompileContext.current_compile_id()
    place = None if compilation is None else compilation.frame_id, argument.name
    number: float = example_of(value)
    return number if _first_values.setdefault(place, number) == number else None


def fix_numbers(node: Node) -> None:
    """Guards on the steady numbers that it takes."""
    for argument in node.all_input_nodes:
        if isinstance(value := value_of(argument), SymFloat):
            float(value)
