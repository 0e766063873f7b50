"""Puts an operation's results into autograd's graph."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling

from fusewright._observers import are_saves_hooked

Results = tuple[Tensor, ...]
Gradients = Sequence[Tensor | None]


def _is_asked_for(node: Any) -> bool:
    task = torch._C._current_graph_task_id()
    try:
        return node.metadata.get(__name__) == task or torch._C._will_engine_execute_node(node)
    except RuntimeError:  # which is how torch says that it is a leaf among `autograd.grad`'s inputs
        # Raising takes as long as a launch, and a loop uses a weight many times.
        node.metadata[__name__] = task
        return True


def _asked_for(ctx: Any, needs: Sequence[bool]) -> Sequence[bool]:
    """`needs_input_grad` is fixed in forward, but `autograd.grad` and `backward(inputs=…)` may want less."""
    if is_dynamo_compiling() or torch.autograd._is_checkpoint_valid() or sum(needs) == 1:
        return needs
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [need and _is_asked_for(next(nodes)) for need in needs]


class _Node(torch.autograd.Function):
    """Its results are computed first, so that a call can still go to stock before anything is saved."""

    @staticmethod
    def forward(ctx: Any, operation: Any, results: Results, *args: Any) -> Results:
        tensors, ctx.facts = operation.saved(args, results, ctx.needs_input_grad[2:])
        ctx.operation = operation
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        count, inputs = ctx.operation.tensor_count, ctx.needs_input_grad
        if all(grad is None for grad in grads):
            return (None,) * len(inputs)
        needs = _asked_for(ctx, inputs[2 : 2 + count])
        saved = list(ctx.saved_tensors)
        if not is_dynamo_compiling():
            ctx.maybe_clear_saved_tensors()
        found = ctx.operation.backward(saved, ctx.facts, needs, grads)
        return None, None, *found, *(None,) * (len(inputs) - 2 - count)


# Without the wrapper for torch.func, whose transforms never come here.
attach: Callable[..., Results] = super(torch.autograd.Function, _Node).apply
"""Takes the operation, its results and its arguments."""


def differentiate(
    function: Callable[..., Results], tensors: Sequence[Any], needs: Sequence[bool], grads: Gradients
) -> Gradients:
    """Runs stock's `function(*tensors)` again, and then stock's own backward."""
    if not any(needs):
        return [None] * len(needs)
    create_graph = torch.is_grad_enabled()
    with (
        torch._C._SetExcludeDispatchKeyGuard(
            torch.DispatchKey.AutogradFunctionality, False
        ),  # in an operator
        torch.enable_grad(),
        torch.autocast(tensors[0].device.type, enabled=False),
    ):
        # Stock runs no forward here, so hooks must not hear of this one.
        with saved_tensors_hooks(Tensor.detach, lambda kept: kept) if are_saves_hooked() else nullcontext():
            # Fresh nodes keep the gradients apart when one tensor is passed as two arguments.
            inputs = [
                (tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_())
                if need
                else tensor
                for tensor, need in zip(tensors, needs, strict=True)
            ]
            results = function(*inputs)
        pairs = [
            pair for pair in zip(results, grads, strict=True) if pair[1] is not None and pair[0].requires_grad
        ]
        if not pairs:
            return [None] * len(needs)
        outputs, given = zip(*pairs, strict=True)
        leaves = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
        found = iter(
            torch.autograd.grad(outputs, leaves, given, create_graph=create_graph, allow_unused=True)
        )
    return [next(found) if need else None for need in needs]
