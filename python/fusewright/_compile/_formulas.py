"""Recognises an activation in any arrangement of elementwise calls, by multiplying them out."""

import math
from collections.abc import Callable, Hashable, Iterator
from ctypes import c_float
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from fusewright._compile._nodes import name_of, tensor_of
from fusewright._compile._symbols import steady_number
from fusewright.ops._activation import DEFAULT_SLOPE, leaky_relu_named

_MOST_TERMS = 4

Term = tuple[Hashable, ...]
"""A product of factors. Each is the variable, or a function of another formula."""


class _Unrecognised(ArithmeticError):
    pass


class Formula:
    """A sum of terms with coefficients."""

    def __init__(self, terms: dict[Term, float]) -> None:
        if len(terms) > _MOST_TERMS or not all(0 < abs(c_float(c).value) < math.inf for c in terms.values()):
            raise _Unrecognised
        self.terms = terms

    @staticmethod
    def of(value: "Formula | float") -> "Formula":
        return value if isinstance(value, Formula) else Formula({(): value})

    def key(self) -> frozenset[tuple[Term, float]]:
        """Constants are the same if they are in float32."""
        return frozenset((term, c_float(factor).value) for term, factor in self.terms.items())

    def through(self, function: str) -> "Formula":
        return Formula({((function, self.key()),): 1.0})

    def __add__(self, other: "Formula | float") -> "Formula":
        terms = Formula.of(other).terms
        if terms.keys() & self.terms.keys():  # they might cancel, and a program might count on its rounding
            raise _Unrecognised
        return Formula(self.terms | terms)

    def __mul__(self, other: "Formula | float") -> "Formula":
        product = Formula({})
        for term, factor in Formula.of(other).terms.items():
            product += Formula(
                {tuple(sorted(own + term, key=hash)): c * factor for own, c in self.terms.items()}
            )
        return product

    __radd__, __rmul__ = __add__, __mul__


def _gelu(input: Formula, approximate: str = "none") -> Formula:
    if approximate == "none":
        return 0.5 * input * (1 + (input * math.sqrt(0.5)).through("erf"))
    return (
        0.5 * input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * _power(input, 3))).through("tanh"))
    )


def _power(input: Formula, exponent: Any) -> Formula:
    if exponent not in (2, 3):
        raise _Unrecognised
    return input * input if exponent == 2 else input * input * input


ELEMENTWISE: dict[str | None, Callable[..., Any]] = {
    "add": lambda input, other: input + other,
    "sub": lambda input, other: input + other * -1,
    "mul": lambda input, other: input * other,
    "div": lambda input, other: input * (1 / other),
    "neg": lambda input: input * -1,
    "pow": _power,
    "square": lambda input: input * input,
    "erf": lambda input: input.through("erf"),
    "tanh": lambda input: input.through("tanh"),
    "sigmoid": lambda input: input.through("sigmoid"),
    "relu": lambda input, inplace=False: input.through("relu"),
    "leaky_relu": lambda input, negative_slope=DEFAULT_SLOPE, inplace=False: input.through(
        leaky_relu_named(negative_slope)
    ),
    "silu": lambda input, inplace=False: input * input.through("sigmoid"),
    "gelu": _gelu,
}
"""With torch's parameters. A call with others, such as `alpha` or `out`, is not recognised."""

_X = Formula({("x",): 1.0})
_ACTIVATIONS: dict[str | None, Formula] = {
    None: _X,
    "gelu_tanh": _gelu(_X, "tanh"),
    **{name: ELEMENTWISE[name](_X) for name in ("gelu", "silu", "relu", "tanh", "sigmoid")},
}


class Activation(NamedTuple):
    name: str | None
    scale: float
    nodes: list[Node]
    """In the graph's order. The last has the result."""


def _named(formula: Formula) -> tuple[str | None, float] | None:
    functions = [factor[0] for term in formula.terms for factor in term if isinstance(factor, tuple)]
    leaky = {name: _X.through(name) for name in functions if name.startswith("leaky_relu")}
    for name, known in (_ACTIVATIONS | leaky).items():
        if formula.terms.keys() == known.terms.keys():
            scales = [formula.terms[term] / factor for term, factor in known.terms.items()]
            if len({c_float(scale).value for scale in scales}) == 1:
                return name, 1.0 if c_float(scales[0]).value == 1 else scales[0]
    return None


def _formulas_of(source: Node) -> dict[Node, Formula]:
    """Of the nodes that are functions of it alone, and keep its type."""

    def operand(argument: Node) -> Any:
        known = formulas[argument] if argument in formulas else steady_number(argument)
        if known is None:
            raise _Unrecognised
        return known

    formulas, waiting = {source: _X}, set(source.users)
    while waiting:
        waiting.remove(node := min(waiting))
        function, value = ELEMENTWISE.get(name_of(node)), tensor_of(node)
        if function is None or value is None or value.dtype != tensor_of(source).dtype:
            continue
        try:
            formulas[node] = function(*map_arg(node.args, operand), **map_arg(node.kwargs, operand))
        except (ArithmeticError, TypeError):
            continue
        waiting.update(node.users)
    return formulas


def activations_of(source: Node) -> Iterator[Activation]:
    """Those whose intermediates have no other use, the latest first."""
    formulas = _formulas_of(source)
    for result in reversed(list(formulas)[1:]):
        if (named := _named(formulas[result])) is None:
            continue
        nodes = {result}
        for node in reversed(list(formulas)[1:]):
            if not nodes.isdisjoint(node.users):
                nodes.add(node)
        if all(nodes.issuperset(node.users) for node in nodes - {result}):
            yield Activation(*named, sorted(nodes))
