"""The way of one call: to stock, to a compiler's trace, or to a kernel, with or without a gradient."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd import profiler

from fusewright import _routing
from fusewright._native import extension
from fusewright._observers import are_saves_hooked
from fusewright.ops._autograd import Gradients, Results, attach, differentiate
from fusewright.ops._operator import register
from fusewright.ops._profile import Product, shown_to_profiler

NO_ROOM = "there is no memory for the kernel's workspace"

Form = tuple["Operation", Sequence[Any]]
"""An operation and its arguments."""


class Operation:
    """A subclass says what it computes (`stock`), what its results look like (`allocate`) and how to fill
    them (`launch`). Its arguments are tensors first, then options; its results are always a tuple.

    An eager call launches directly. Traces see the operator `fusewright::<name>`, which routes when it runs,
    because Dynamo can follow neither the extension nor a read of the precision flags.

    For backward, an operation saves no more than `stock` would, and nothing that the caller can still write
    to and `stock` would not save (`training_form`). Under saved-tensor hooks it saves exactly what `stock`
    would, in that order and form (`saves_as_stock`). Where it cannot, it runs `in_steps`.
    """

    name: ClassVar[str]
    schema: ClassVar[str]
    """Public: exported programs store it. New arguments go last, with defaults."""
    decomposes: ClassVar[bool] = False
    """Whether it has no operator. Traces then see stock operations, which a compiler can fuse."""

    def __init__(self) -> None:
        parsed = torch._C.parse_schema(self.name + self.schema)
        kinds = ["Tensor" in str(argument.type) for argument in parsed.arguments]
        self.tensor_count = [*kinds, False].index(False)
        self.result_count = len(parsed.returns)
        # Each call that is skipped is a twentieth of a small kernel's cost on the host.
        self._has_obstacles = type(self).obstacle is not Operation.obstacle
        self._has_rivals = type(self).stock_advantage is not Operation.stock_advantage
        if not self.decomposes:
            self._operator = register(self)

    def stock(self, *args: Any, **kwargs: Any) -> Results:
        """The operation in stock PyTorch, as users would spell it. This defines it."""
        raise NotImplementedError

    def allocate(self, *args: Any, **kwargs: Any) -> Results:
        """Uninitialised results. This is also the rule for fake tensors."""
        raise NotImplementedError

    def launch(self, *args: Any, **kwargs: Any) -> None:
        """Takes the results, then the arguments."""
        raise NotImplementedError

    def obstacle(self, *args: Any, **kwargs: Any) -> str | None:
        """Why no kernel takes arguments that stock does."""
        return None

    def stock_advantage(self, *args: Any, **kwargs: Any) -> str | None:
        """Why stock is the faster route. `strict` overrides this."""
        return None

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
        _routing.admit_stock_graph(self.name)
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
        reason, is_traced, trains = _routing.inspect(args[: self.tensor_count])
        if reason is None and self._has_obstacles:
            reason = self.obstacle(*args)
        if reason is None and is_traced:
            return self.stock(*args) if self.decomposes else self._through_operator(args)
        if reason := reason or (self.rival(args) if self._has_rivals else None):
            return self.on_stock(reason, args)
        if trains:
            return self.with_gradient(args, is_traced=False)
        return self.on_kernels(args) or self.on_stock(NO_ROOM, args)

    def rival(self, args: Sequence[Any]) -> str | None:
        """`stock_advantage`, unless `strict` is active."""
        return None if _routing.watchers.strict_depth else self.stock_advantage(*args)

    def on_stock(self, reason: str, args: Sequence[Any]) -> Results:
        _routing.admit_stock(self.name, reason)
        return self.stock(*args)

    def on_kernels(self, args: Sequence[Any]) -> Results | None:
        """None if memory ran out, where stock may need less."""
        try:
            results = self.allocate(*args)
            if profiler._is_profiler_enabled:
                with shown_to_profiler(self.products(*args)):
                    self.launch(*results, *args)
            else:
                self.launch(*results, *args)
        except torch.OutOfMemoryError:
            if _routing.watchers.strict_depth:
                raise
            return None
        if _routing.watchers.recorders:
            _routing.note(self.name, extension.last_route())
        return results

    def without_gradient(self, args: Sequence[Any]) -> Results:
        """The operator's own body, below autograd."""
        reason = _routing.inspect_tensors(args[: self.tensor_count])[0] or self.obstacle(*args)
        reason = reason or self.rival(args)
        results = None if reason else self.on_kernels(args)
        return results or self.laid_out(self.on_stock(reason or NO_ROOM, args), args)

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
        elif not (results := operation.on_kernels(own_args) or ()):
            return self.on_stock(NO_ROOM, args)
        if is_hooked:
            with torch._C.DisableTorchFunction():  # as within stock's calls, no default device reaches hooks
                results = attach(operation, results, *own_args)
        else:
            results = attach(operation, results, *own_args)
        return results if operation is self else results[: self.result_count]

    def laid_out(self, results: Results, args: Sequence[Any]) -> Results:
        """A trace has already relied on the strides that `allocate` gives."""
        return tuple(
            result if result.stride() == template.stride() else template.copy_(result)
            for template, result in zip(self.allocate(*args), results, strict=True)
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
        _routing.admit_stock(f"{self.name}_backward", "this gradient is computed by stock operations")
        return differentiate(lambda *tensors: self.stock(*tensors, *facts), saved, needs, grads)


def wanted(results: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """An operator returns an empty tensor for a gradient that is not needed; this puts None there."""
    return [result if need else None for result, need in zip(results, needs, strict=True)]


def or_empty(gradients: Gradients, like: Tensor) -> Results:
    """The other way round."""
    return tuple(like.new_empty(0) if gradient is None else gradient for gradient in gradients)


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
    """An empty tensor like `x`, but for its last size. torch parses loose sizes 2 us faster than a tuple."""
    *leading, _ = x.shape
    return x.new_empty(*leading, width)
