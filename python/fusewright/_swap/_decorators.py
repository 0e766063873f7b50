"""Reaches a method through its decorators, and puts them around another body."""

from contextlib import suppress
from types import CellType, FunctionType
from typing import Any


def _holds(cell: CellType, value: object) -> bool:
    with suppress(ValueError):  # an empty cell
        return cell.cell_contents is value
    return False


def _wrapped_by(function: FunctionType) -> FunctionType | None:
    """Only one that it calls through its closure can be exchanged."""
    inner = getattr(function, "__wrapped__", None)
    is_enclosed = any(_holds(cell, inner) for cell in function.__closure__ or ())
    return inner if is_enclosed and isinstance(inner, FunctionType) else None


def innermost(method: FunctionType) -> FunctionType:
    inner = _wrapped_by(method)
    return method if inner is None else innermost(inner)


def copy_of(function: FunctionType, code: Any, closure: Any) -> FunctionType:
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(copy).update(vars(function))
    return copy


def rewrapped(method: FunctionType, body: Any, successor: Any) -> Any:
    """Copies of the decorators of `method`, around `body`.

    Where they refer to `method`, the copies refer to `successor`: transformers checkpoints a layer only if
    its decorator finds itself as the class's `forward`.
    """

    def copy(function: FunctionType) -> Any:
        if (inner := _wrapped_by(function)) is None:
            return body
        closure = tuple(
            CellType(copy(inner))
            if _holds(cell, inner)
            else CellType(successor)
            if _holds(cell, method)
            else cell
            for cell in function.__closure__ or ()
        )
        return copy_of(function, function.__code__, closure)

    return copy(method)
