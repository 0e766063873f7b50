"""The way of one call: to stock, to a compiler's trace, or to a kernel, with or without a gradient."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.compiler import is_dynamo_compiling

from fusewright import _routing, _watching
from fusewright._native import extension
from fusewright._observers import are_saves_hooked
from fusewright.ops._autograd import Gradients, Results, attach, differentiate
from fusewright.ops._operator import register
from fusewright.ops._profile import Product, shown_to_profiler

BRIEF = "so brief a call waits for the host, where stock's gradients and casts cost less"

Form = tuple["Operation", Sequence[Any]]
"""An operation and its arguments."""


class Operation:
    """The Python side of an operator in src/torch, which validates, routes, allocates and launches. A
    subclass says what it computes (`stock`), how to trace it (`fake`) and how to differentiate it. Its
    arguments are tensors first, then options; its results are always a tuple.

    An eager call enters the operator's body directly. Traces see `torch.ops.fusewright.<name>`.

    For backward, an operation saves no more than `stock` would, and nothing that the caller can still write
    to and `stock` would not save (`training_form`). Under saved-tensor hooks it saves exactly what `stock`
    would, in that order and form (`saves_as_stock`). Where it cannot, it runs `in_steps`.
    """

    name: str
    body: ClassVar[str | None] = None
    """Set if torch has no such operator. Traces then see stock operations, which a compiler can fuse."""

    def __init__(self) -> None:
        self.entry = entry = extension.EagerEntry(self.body or self.name)
        self._at_once, self._fastest, self._on_kernels, self._ask = (
            entry.at_once,
            entry.fastest,
            entry.on_kernels,
            entry.ask,
        )
        parsed = torch._C.parse_schema(self.name + entry.schema)
        kinds = ["Tensor" in str(argument.type) for argument in parsed.arguments]
        self.tensor_count = [*kinds, False].index(False)
        self.result_count = len(parsed.returns)
        if self.body is None:
            self._operator = register(self)

    def stock(self, *args: Any, **kwargs: Any) -> Results:
        """The operation in stock PyTorch, as users would spell it. This defines it."""
        raise NotImplementedError

    def fake(self, *args: Any, **kwargs: Any) -> Results:
        """Uninitialised results, laid out as the operator's."""
        raise NotImplementedError

    def obstacle(self, *args: Any, **kwargs: Any) -> str | None:
        """Why no kernel takes arguments that stock does. A trace must know before the operator runs."""
        return None

    def is_brief(self, *args: Any, **kwargs: Any) -> bool:
        """Whether the GPU's work is too little to repay a gradient that Python records."""
        return False

    def products(self, *args: Any, **kwargs: Any) -> Iterable[Product]:
        """Those that a profiler would count in `stock`."""
        return ()

    def training_form(self, *args: Any, **kwargs: Any) -> Form | None:
        """What runs when a gradient is needed. Its results start with this operation's."""
        return None

    def saves_as_stock(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def in_steps(self, *args: Any, **kwargs: Any) -> Results:
        """`stock`, with our operations for those of its steps that have one."""
        _watching.admit_stock_graph(self.name)
        return self.stock(*args)

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        """The tensors that `backward` takes, and whatever else it must know."""
        raise NotImplementedError

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        """The gradient of each tensor argument that `needs` names.

        What it pops from `saved` is freed as early as stock, whose nodes are smaller, would free it.
        """
        raise NotImplementedError

    def __call__(self, *args: Any) -> Results:
        outcome = None if is_dynamo_compiling() else self._at_once(*args)
        if outcome is not None:
            return self.declined(outcome, args) if isinstance(outcome, str) else outcome
        reason, is_traced, trains = _routing.inspect(args[: self.tensor_count])
        if reason := reason or self.obstacle(*args):
            return self.on_stock(reason, args)
        if is_traced:
            return self.stock(*args) if self.body else self._through_operator(args)
        if not trains:
            outcome = self.launch(args, self._fastest)
            return self.declined(outcome, args) if isinstance(outcome, str) else outcome
        if reason := self.rival(args):
            return self.declined(reason, args)
        return self.with_gradient(args, is_traced=False)

    def rival(self, args: Sequence[Any]) -> str | None:
        """Why stock is the faster route for a call with a gradient."""
        return BRIEF if self.is_brief(*args) else self.stock_advantage(args)

    def stock_advantage(self, args: Sequence[Any]) -> str | None:
        """Why the planner prefers stock. Under `strict` it never does."""
        outcome = self._ask(*args)
        return outcome if isinstance(outcome, str) else None

    def on_stock(self, reason: str, args: Sequence[Any]) -> Results:
        _watching.admit_stock(self.name, reason)
        return self.stock(*args)

    def declined(self, reason: str, args: Sequence[Any]) -> Results:
        """For a call that stock runs faster, or that has no room here."""
        return self.on_stock(reason, args)

    def launch(self, args: Sequence[Any], enter: Callable[..., Results | str]) -> Results | str:
        """The results, or why stock must give them."""
        if profiler._is_profiler_enabled and not (enter is self._fastest and self.stock_advantage(args)):
            with shown_to_profiler(self.products(*args)):
                outcome = enter(*args)
        else:
            outcome = enter(*args)
        if _watching.watchers.recorders and not isinstance(outcome, str):
            _watching.note(self.name, extension.last_route())
        return outcome

    def without_gradient(self, args: Sequence[Any]) -> Results:
        """The operator below autograd. Stock runs from here, since in C++ its errors lose their types."""
        if reason := _routing.inspect_tensors(args[: self.tensor_count])[0]:
            return self.laid_out(self.on_stock(reason, args), args)
        outcome = self.launch(args, self._fastest)
        return self.laid_out(self.declined(outcome, args), args) if isinstance(outcome, str) else outcome

    def with_gradient(self, args: Sequence[Any], *, is_traced: bool) -> Results:
        if is_hooked := are_saves_hooked():
            form = (self, args) if self.saves_as_stock(*args) else None
        else:
            form = self.training_form(*args)
        if form is None:
            return self.in_steps(*args)
        operation, own_args = form
        if is_traced:
            with torch._C._AutoDispatchBelowAutograd():
                results = operation._through_operator(own_args)
        elif isinstance(outcome := operation.launch(own_args, operation._on_kernels), str):
            return self.on_stock(outcome, args)
        else:
            results = outcome
        if is_hooked:
            with torch._C.DisableTorchFunction():  # as within stock's calls, no default device reaches hooks
                results = attach(operation, results, *own_args)
        else:
            results = attach(operation, results, *own_args)
        return results if operation is self else results[: self.result_count]

    def laid_out(self, results: Results, args: Sequence[Any]) -> Results:
        """A trace has already relied on the strides that `fake` gives."""
        return tuple(
            result if result.stride() == template.stride() else template.copy_(result)
            for template, result in zip(self.fake(*args), results, strict=True)
        )

    def _through_operator(self, args: Sequence[Any]) -> Results:
        results = self._operator(*args)
        return (results,) if self.result_count == 1 else tuple(results)


class Gradient(Operation):
    """A step of backward. Its own gradient, a second derivative, comes from running `stock` again."""

    def training_form(self, *args: Any) -> Form | None:
        return self, args

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        return args[: self.tensor_count], args[self.tensor_count :]

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        _watching.admit_stock(f"{self.name}_backward", "this gradient is computed by stock operations")
        return differentiate(lambda *tensors: self.stock(*tensors, *facts), saved, needs, grads)


def wanted(results: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """An operator returns an empty tensor for a gradient that is not needed; this puts None there."""
    return [result if need else None for result, need in zip(results, needs, strict=True)]


def or_empty(gradients: Gradients, like: Tensor) -> Results:
    """The other way round."""
    return tuple(like.new_empty(0) if gradient is None else gradient for gradient in gradients)


def is_brief_under_autocast(x: Tensor, weight: Tensor) -> bool:
    """Asked before anything is cast."""
    return torch.is_autocast_enabled() and not is_dynamo_compiling() and extension.is_brief(x, weight)


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def unviewed(result: Tensor, shape: Sequence[int]) -> Tensor:
    """A result that nothing has saved, in another shape. Autograd would limit writes to a view."""
    return torch.ops.aten._unsafe_view(result, shape)  # type: ignore[no-any-return]


def new_with_width(x: Tensor, width: int) -> Tensor:
    """An empty tensor like `x`, but for its last size."""
    return x.new_empty(*x.shape[:-1], width)
