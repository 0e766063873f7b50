"""Finds the places in a method where one call's result goes to the next and nowhere else, and fuses them.

    h = self.fc(x)          if (fused := self._fuse_chain(self.fc, self.act)) is not None:
    h = self.act(h)    ->       h = fused(x)
                            else:
                                <the two statements as they were>

The proof is in the syntax, so it holds for every input and on every path through the method, where a trace
would show one path and freeze the attributes that chose it. What `self.fc` and `self.act` are is asked on
each call.
"""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fusewright._chains import LONGEST_CHAIN
from fusewright._swap._source import Source

_REFLECTION = frozenset(("locals", "vars", "eval", "exec", "_getframe", "currentframe", "__class__"))
"""A method that uses these, or `type(self)`, could tell that it or its class has changed."""
_OWN_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Step:
    path: tuple[str, ...]
    """A dotted name that starts at `self` or at a global."""
    options: tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class Site:
    """Steps that are called one on the other or, if gated, `steps[1](steps[0](x)) * steps[2](x)`."""

    steps: tuple[Step, ...]
    is_gated: bool = False

    def __str__(self) -> str:
        """Pickles store this."""
        names = [".".join(step.path).removeprefix("self.") for step in self.steps]
        return f"{names[1]}({names[0]}) * {names[2]}" if self.is_gated else " -> ".join(names)


@dataclass(frozen=True)
class _Match:
    site: Site
    calls: list[ast.Call]
    input: ast.expr


def _reads(node: ast.AST) -> list[ast.Name]:
    names = [n for n in ast.walk(node) if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Store)]
    return names + [
        n.target for n in ast.walk(node) if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)
    ]


def _target(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return statement.targets[0].id if isinstance(statement.targets[0], ast.Name) else None
    return None


def _last_statements(block: list[ast.stmt]) -> Iterator[ast.stmt]:
    if block and isinstance(block[-1], ast.If):
        yield from (*_last_statements(block[-1].body), *_last_statements(block[-1].orelse))
    else:
        yield from block[-1:]


class _Substitute(ast.NodeTransformer):
    def __init__(self, values: dict[str, ast.expr]) -> None:
        self.values = values

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.values.pop(node.id, node)


class Rewriter(ast.NodeTransformer):
    """`body` is the method's, with each site fused that `accepts` takes; `sites` lists those."""

    def __init__(self, source: Source, accepts: Callable[[Site], bool]) -> None:
        code, definition = source.function.__code__, source.definition
        self._accepts = accepts
        self._reads = _reads(definition)
        self._loops = 0
        self._temporaries = set(code.co_varnames) - set(code.co_cellvars)
        self._locals = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._self = code.co_varnames[0] if code.co_argcount else ""
        self.sites: list[Site] = []
        stored = {
            n.id for n in ast.walk(definition) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
        }
        reflects = not _REFLECTION.isdisjoint(code.co_names) or f"type({self._self})" in ast.unparse(
            definition
        )
        is_opaque = not self._self or self._self in stored or reflects
        self.body = definition.body if is_opaque else self._block(copy.deepcopy(definition.body))

    def _path(self, node: ast.expr) -> tuple[str, ...] | None:
        if isinstance(node, ast.Attribute):
            start = self._path(node.value)
            return None if start is None else (*start, node.attr)
        if isinstance(node, ast.Name) and node.id == self._self:
            return ("self",)
        return (node.id,) if isinstance(node, ast.Name) and node.id not in (*self._locals, "self") else None

    def _step(self, node: ast.expr) -> Step | None:
        if not isinstance(node, ast.Call) or len(node.args) != 1 or isinstance(node.args[0], ast.Starred):
            return None
        options = [
            (k.arg, k.value.value) for k in node.keywords if k.arg and isinstance(k.value, ast.Constant)
        ]
        path = self._path(node.func)
        return Step(path, tuple(options)) if path and len(options) == len(node.keywords) else None

    def _chain(self, node: ast.expr) -> list[tuple[Step, ast.Call]]:
        """The calls nested in `node`, innermost first."""
        step = self._step(node)
        return [*self._chain(node.args[0]), (step, node)] if step and isinstance(node, ast.Call) else []

    def _matches(self, node: ast.expr) -> Iterator[_Match]:
        """Those that compute exactly `node`."""
        chain = self._chain(node)[-LONGEST_CHAIN:]
        for start in range(len(chain) - 1):
            steps, calls = zip(*chain[start:], strict=True)
            yield _Match(Site(steps), list(calls), calls[0].args[0])
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
            return
        for gate, up in ((node.left, node.right), (node.right, node.left)):
            chain = self._chain(gate)[-2:] + self._chain(up)[-1:]
            if len(chain) == 3:
                steps, calls = zip(*chain, strict=True)
                first, second = calls[0].args[0], calls[2].args[0]
                if isinstance(first, ast.Name) and isinstance(second, ast.Name) and first.id == second.id:
                    yield _Match(Site(steps, is_gated=True), list(calls), first)

    def _test_and_call(self, match: _Match) -> tuple[ast.expr, ast.expr]:
        self.sites.append(match.site)
        variable, helper = f"_fused_{len(self.sites)}", "gated" if match.site.is_gated else "chain"
        steps = ", ".join(
            f"{self._self}._fusewright_partial({', '.join(map(ast.unparse, (call.func, *call.keywords)))})"
            if call.keywords
            else ast.unparse(call.func)
            for call in match.calls
        )
        test = ast.parse(
            f"({variable} := {self._self}._fusewright_{helper}({steps})) is not None", mode="eval"
        ).body
        call = ast.Call(ast.Name(variable, ast.Load()), [], [])
        for node in (*ast.walk(test), *ast.walk(call)):
            ast.copy_location(node, match.calls[0])
        call.args.append(self.visit(copy.deepcopy(match.input)))
        return test, call

    def visit(self, node: ast.AST) -> ast.expr:
        """Fuses the sites that lie within one expression."""
        if isinstance(node, ast.expr):
            for match in self._matches(node):
                if self._accepts(match.site):
                    return ast.copy_location(ast.IfExp(*self._test_and_call(match), node), node)
        return node if isinstance(node, _OWN_SCOPES) else self.generic_visit(node)  # type: ignore[return-value]

    def _outlives(self, variable: str, statement: ast.stmt) -> bool:
        """Whether the value that `statement` reads may be read again."""
        if isinstance(statement, ast.Return) or _target(statement) == variable:
            return False
        places = [(read.lineno, read.col_offset) for read in self._reads if read.id == variable]
        return (
            len(places) > 1
            if self._loops
            else max(places) >= (statement.end_lineno, statement.end_col_offset)
        )

    def _merged(self, window: list[ast.stmt]) -> tuple[ast.Assign | ast.Return, list[ast.expr]] | None:
        """The last statement with the others' values for their variables, if nothing else reads those."""
        pending: dict[str, ast.expr] = {}
        values: list[ast.expr] = []
        window = copy.deepcopy(window)
        for i, statement in enumerate(window):
            if not isinstance(statement, (ast.Assign, ast.Return)) or statement.value is None:
                return None
            reads, name = Counter(read.id for read in _reads(statement)), _target(statement)
            if any(reads[variable] > 1 for variable in pending) or any(
                isinstance(n, _OWN_SCOPES) for n in ast.walk(statement)
            ):
                return None
            if any(reads[variable] and self._outlives(variable, statement) for variable in pending):
                return None
            statement.value = _Substitute(pending).visit(statement.value)
            if i == len(window) - 1:
                return None if pending else (statement, values)
            if name is None or name not in self._temporaries or name in pending:
                return None
            pending[name] = statement.value
            values.append(statement.value)
        return None

    def _find_across(self, window: list[ast.stmt]) -> tuple[ast.stmt, ast.AST, _Match] | None:
        """A site that takes in all the statements, and is the first thing that the last one computes."""
        if (merged := self._merged(window)) is None:
            return None
        statement, values = merged
        holder: ast.AST = statement
        node = statement.value
        while node is not None:
            for match in self._matches(node):
                if all(value is node or value in match.calls for value in values) and self._accepts(
                    match.site
                ):
                    return statement, holder, match
            if not (isinstance(node, ast.Call) and node.args and self._path(node.func)):
                break
            holder, node = node, node.args[0]
        return None

    def _across(self, window: list[ast.stmt]) -> ast.stmt | None:
        if (found := self._find_across(window)) is None:
            return None
        statement, holder, match = found
        test, call = self._test_and_call(match)
        if isinstance(holder, ast.Call):
            holder.args[0] = call
        elif isinstance(holder, (ast.Assign, ast.Return)):
            holder.value = call
        return ast.copy_location(ast.If(test, [self._statement(statement)], window), window[0])

    def _statement(self, statement: ast.stmt) -> ast.stmt:
        """A `try` is left alone, since its handlers could read a temporary."""
        if isinstance(statement, (ast.If, ast.For, ast.While, ast.With)):
            self._loops += isinstance(statement, (ast.For, ast.While))
            statement.body = self._block(statement.body)
            self._loops -= isinstance(statement, (ast.For, ast.While))
            if not isinstance(statement, ast.With):
                statement.orelse = self._block(statement.orelse)
        elif (
            isinstance(statement, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Return, ast.Expr))
            and statement.value
        ):
            statement.value = self.visit(statement.value)
        return statement

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block = []
        while statements:
            for length in range(min(LONGEST_CHAIN, len(statements)), 1, -1):
                if fused := self._across(statements[:length]):
                    block.append(fused)
                    statements = statements[length:]
                    break
            else:
                first, *statements = statements
                # What follows an `if` may as well end each of its branches.
                ends = _last_statements([first]) if isinstance(first, ast.If) and statements else ()
                if isinstance(first, ast.If) and any(self._find_across([end, statements[0]]) for end in ends):
                    follower, *statements = statements
                    first.body, first.orelse = (
                        [*first.body, follower],
                        [*first.orelse, copy.deepcopy(follower)],
                    )
                block.append(self._statement(first))
        return block
