"""What a class's methods do with `self`, read from their bytecode, which is there even without a source."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from torch import nn

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_NOISE = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL", "NOP")


class _Use(NamedTuple):
    attribute: str
    """Of `self`. `type(self)` counts as `__class__`."""
    part: str | None
    """The attribute of that which is read next; None if it is called, passed or stored instead."""


def _functions(member: object) -> Iterator[FunctionType]:
    if isinstance(member, property):
        yield from (*_functions(member.fget), *_functions(member.fset))
    elif isinstance(member, FunctionType):
        yield member
        yield from _functions(getattr(member, "__wrapped__", None))


@functools.cache
def _uses_in(code: CodeType, own: str) -> frozenset[_Use]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _NOISE]
    uses = {use for inner in code.co_consts if isinstance(inner, CodeType) for use in _uses_in(inner, own)}
    for before, step, after, then in zip([steps[0], *steps], steps, steps[1:], steps[2:], strict=False):
        name = step.argval[-1] if isinstance(step.argval, tuple) and step.argval else step.argval
        if not ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF") or name != own:
            continue
        part = then.argval if then.opname in _ATTRIBUTES else None
        if after.opname in _ATTRIBUTES:
            uses.add(_Use(after.argval, part))
        elif before.argval == "type" and after.opname.startswith("CALL"):
            uses.add(_Use("__class__", part))
    return frozenset(uses)


def _uses_by_method(kind: type) -> dict[str, set[_Use]]:
    """Of the methods that torch's own containers do not have."""
    uses: dict[str, set[_Use]] = {}
    for base in kind.__mro__:
        if base.__module__ in (nn.Module.__module__, nn.Sequential.__module__):
            continue
        for name, member in vars(base).items():
            for code in (function.__code__ for function in _functions(member)):
                if code.co_argcount:
                    uses.setdefault(name, set()).update(_uses_in(code, code.co_varnames[0]))
    return uses


def depends_on_own_class(kind: type) -> bool:
    """As in `super(type(self), self)`. Reading an attribute of the class is harmless: it is inherited."""
    return any(_Use("__class__", None) in uses for uses in _uses_by_method(kind).values())


def bypassed_attributes(kind: type) -> set[str]:
    """Those whose `weight` the class's `forward` reads, and that none of its methods calls or hands on."""
    uses = _uses_by_method(kind)
    reached, pending = set(), ["forward"]
    while pending:
        if (name := pending.pop()) not in reached and name in uses:
            reached.add(name)
            pending += [use.attribute for use in uses[name]]
    read = {use.attribute for name in reached for use in uses[name] if use.part == "weight"}
    later = (use for name, found in uses.items() if name != "__init__" for use in found)
    return read - {use.attribute for use in later if use.part in (None, "forward", "__call__")}
