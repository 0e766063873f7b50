"""What every operation shares: routing, autograd, and the custom op that compilers and exporters see."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusewright import _routing
from fusewright._native import extension

Results = tuple[Tensor, ...]
Gradients = Sequence[Tensor | None]


class Operation:
    """A subclass says what it computes (`stock`), what its results look like (`allocate`) and how to fill
    them (`launch`). Its arguments are tensors first, then options; its results are always a tuple.

    An eager call routes and launches directly, through an `autograd.Function` only if a gradient is needed.
    Traces see the custom op `fusewright::<name>`, which does the same when it runs, because Dynamo can follow
    neither the extension nor a read of the precision flags.
    """

    name: ClassVar[str]
    schema: ClassVar[str]
    """Public: exported programs store it. New arguments go last, with defaults."""
    decomposes: ClassVar[bool] = False
    """Whether traces see stock operations instead, which a compiler can fuse with their neighbours."""

    def __init__(self) -> None:
        parsed = torch._C.parse_schema(self.name + self.schema)
        kinds = ["Tensor" in str(argument.type) for argument in parsed.arguments]
        self._tensor_count = [*kinds, False].index(False)
        self._result_count = len(parsed.returns)
        # Each call that is skipped is a twentieth of a small kernel's cost on the host.
        self._has_obstacles = type(self).obstacle is not Operation.obstacle
        self._has_rivals = type(self).stock_advantage is not Operation.stock_advantage
        if not self.decomposes:
            self._custom_op = self._register()

    def stock(self, *args: Any, **kwargs: Any) -> Results:
        """The operation in stock PyTorch. This defines it."""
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

    def saved(self, args: Sequence[Any], results: Results) -> Sequence[Tensor | None]:
        """The tensors that `backward` needs."""
        return args[: self._tensor_count]

    def backward(
        self, saved: Sequence[Any], options: Sequence[Any], needs: Sequence[bool], grads: Gradients
    ) -> Gradients:
        """The gradient of each tensor argument. By default, `stock` is run again and differentiated."""
        _routing.admit_stock(f"{self.name}_backward", "this gradient is computed by stock operations")
        return differentiate(self.stock, saved, options, needs, grads)

    def __call__(self, *args: Any) -> Results:
        reason, is_traced, requires_grad = _routing.inspect(args[: self._tensor_count])
        if reason is None and self._has_obstacles:
            reason = self.obstacle(*args)
        if reason is None and is_traced:
            if self.decomposes:
                return self.stock(*args)
            traced = self._custom_op(*args)
            return (traced,) if self._result_count == 1 else tuple(traced)
        if (
            reason := reason
            or _routing.runtime_obstacle(args[0])
            or (self.rival(args) if self._has_rivals else None)
        ):
            return self._on_stock(reason, args)
        if requires_grad and torch.is_grad_enabled():
            results: Results = _with_gradient(self, *args)
            return results
        return self._on_kernels(args)

    def rival(self, args: Sequence[Any]) -> str | None:
        """`stock_advantage`, unless `strict` is active."""
        return None if _routing.watchers.strict_depth else self.stock_advantage(*args)

    def _on_stock(self, reason: str, args: Sequence[Any]) -> Results:
        _routing.admit_stock(self.name, reason)
        return self.stock(*args)

    def _on_kernels(self, args: Sequence[Any]) -> Results:
        results = self.allocate(*args)
        self.launch(*results, *args)
        if _routing.watchers.recorders:
            _routing.note(self.name, extension.last_route())
        return results

    def _save(self, ctx: Any, args: Sequence[Any], results: Results) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self.saved(args, results))
        ctx.options = args[self._tensor_count :]

    def _differentiate(self, ctx: Any, needs: Sequence[bool], grads: Gradients) -> tuple[Tensor | None, ...]:
        if all(grad is None for grad in grads):
            return (None,) * len(needs)
        found = self.backward(ctx.saved_tensors, ctx.options, needs[: self._tensor_count], grads)
        return (*found, *(None,) * len(ctx.options))

    def _register(self) -> Any:
        def unwrapped(results: Results) -> Tensor | Results:
            return results[0] if self._result_count == 1 else results

        def run(*args: Any) -> Tensor | Results:
            obstacle, _, _ = _routing.inspect(args[: self._tensor_count])
            reason = (
                obstacle or self.obstacle(*args) or _routing.runtime_obstacle(args[0]) or self.rival(args)
            )
            if reason is None:
                return unwrapped(self._on_kernels(args))
            # The trace has already relied on the strides that `allocate` gives.
            return unwrapped(tuple(map(_laid_out_as, self.allocate(*args), self._on_stock(reason, args))))

        def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            self._save(ctx, inputs, (output,) if self._result_count == 1 else output)

        operator = torch.library.custom_op(
            f"fusewright::{self.name}", run, mutates_args=(), schema=self.schema
        )
        operator.register_fake(lambda *args: unwrapped(self.allocate(*args)))
        operator.register_autograd(
            lambda ctx, *grads: self._differentiate(ctx, ctx.needs_input_grad, grads), setup_context=save
        )
        return getattr(torch.ops.fusewright, self.name).default


def differentiate(
    function: Callable[..., Results],
    tensors: Sequence[Any],
    options: Sequence[Any],
    needs: Sequence[bool],
    grads: Gradients,
) -> Gradients:
    """Runs `function(*tensors, *options)` and returns the gradients of the tensors that `needs` names."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        # Fresh nodes keep the gradients apart when one tensor is passed as two arguments.
        inputs = [
            (
                tensor.view_as(tensor)
                if create_graph and tensor.requires_grad
                else tensor.detach().requires_grad_()
            )
            if need
            else tensor
            for tensor, need in zip(tensors, needs, strict=True)
        ]
        results = function(*inputs, *options)
        used = [i for i, grad in enumerate(grads) if grad is not None and results[i].requires_grad]
        if not used:
            return [None] * len(needs)
        leaves = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
        grads_used: list[Any] = [grads[i] for i in used]
        found = iter(
            torch.autograd.grad(
                [results[i] for i in used], leaves, grads_used, create_graph=create_graph, allow_unused=True
            )
        )
    return [next(found) if need else None for need in needs]


def stock_gradients(
    function: Callable[..., Results],
    grads: Gradients,
    tensors: Sequence[Any],
    options: Sequence[Any],
    needs: Sequence[bool],
) -> Results:
    """The `stock` of a backward operation, from that of its forward one. It can be differentiated in turn."""

    def of_leaves(*leaves: Tensor) -> list[Tensor]:
        remaining = iter(leaves)
        arguments = (next(remaining) if need else tensor for tensor, need in zip(tensors, needs, strict=True))
        results = function(*arguments, *options)
        return [result for result, grad in zip(results, grads, strict=True) if grad is not None]

    # Unlike autograd, `vjp` also works inside a custom op.
    leaves = [tensor for tensor, need in zip(tensors, needs, strict=True) if need]
    found = iter(torch.func.vjp(of_leaves, *leaves)[1]([grad for grad in grads if grad is not None]))
    return tuple(next(found) if need else tensors[0].new_empty(0) for need in needs)


def wanted(results: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """An operator returns an empty tensor for a gradient that is not needed; this puts None there."""
    return [result if need else None for result, need in zip(results, needs, strict=True)]


def trains_on_gpu(*tensors: Tensor | None) -> bool:
    """Whether to take an operation's training form. Off the GPU, stock's own graph serves."""
    return needs_gradient(*tensors) and _routing.inspect(tensors)[0] is None


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def new_with_width(x: Tensor, width: int) -> Tensor:
    """An empty tensor like `x`, but for its last size. torch parses loose sizes 2 us faster than a tuple."""
    *leading, _ = x.shape
    return x.new_empty(*leading, width)


def _laid_out_as(template: Tensor, result: Tensor) -> Tensor:
    return result if result.stride() == template.stride() else template.copy_(result)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *args: Any) -> Results:
        results = operation._on_kernels(args)
        ctx.operation = operation
        operation._save(ctx, args, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.operation._differentiate(ctx, ctx.needs_input_grad[1:], grads)


_with_gradient: Callable[..., Results] = _Differentiable.apply
