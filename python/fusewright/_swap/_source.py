"""From a function to its syntax tree, and from a changed tree to a function."""

import __future__

import ast
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType

from fusewright._swap._decorators import copy_of


@functools.lru_cache(maxsize=4)
def _parse(text: str) -> ast.Module:
    return ast.parse(text)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


@dataclass(frozen=True)
class Source:
    function: FunctionType
    definition: ast.FunctionDef
    surroundings: list[ast.stmt]
    """Top-level statements, one of which holds the definition. They are compiled, but never run."""

    def _compile(self) -> CodeType | None:
        running = self.function.__code__
        flags = running.co_flags & __future__.annotations.compiler_flag
        module = compile(
            ast.Module(self.surroundings, []), running.co_filename, "exec", flags, dont_inherit=True
        )
        place = running.co_name, running.co_firstlineno
        return next((code for code in _nested(module) if (code.co_name, code.co_firstlineno) == place), None)

    def with_body(self, body: list[ast.stmt]) -> FunctionType:
        """It shares the function's globals, closure and line numbers."""
        kept, self.definition.body = self.definition.body, body
        try:
            ast.fix_missing_locations(self.definition)
            code = self._compile()
        finally:
            self.definition.body = kept
        assert code is not None
        return copy_of(self.function, code, self.function.__closure__)


def source_of(function: FunctionType) -> Source | None:
    """None unless the file is there, and compiles to the very code that is running."""
    return _source_of(function, function.__code__)


@functools.cache
def _source_of(function: FunctionType, code: CodeType) -> Source | None:
    linecache.checkcache(code.co_filename)  # it may have been reloaded
    try:
        statements = _parse("".join(linecache.getlines(code.co_filename, function.__globals__))).body
    except (SyntaxError, ValueError):
        return None
    for holder in (
        statement for statement in statements if code.co_firstlineno <= (statement.end_lineno or 0)
    ):
        for node in ast.walk(holder):
            if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
                continue
            if (node.decorator_list[0] if node.decorator_list else node).lineno != code.co_firstlineno:
                continue
            # A file's imports change how calls compile, but a notebook compiles each statement alone.
            in_file = [
                s for s in statements if s is holder or not isinstance(s, (ast.ClassDef, ast.FunctionDef))
            ]
            for source in (Source(function, node, in_file), Source(function, node, [holder])):
                try:
                    if source._compile() == code:
                        return source
                except SyntaxError:
                    continue
        break
    return None
