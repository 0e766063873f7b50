"""Registers an operation as `torch.ops.fusewright.<name>`, for compilers and exported programs."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from fusewright._observers import REAL_TYPES, operator_observer
from fusewright.ops._autograd import Results

if TYPE_CHECKING:
    from fusewright.ops._operation import Operation

_library = torch.library.Library("fusewright", "DEF")


def register(operation: "Operation") -> Any:
    def unwrapped(results: Results) -> Tensor | Results:
        return results[0] if operation.result_count == 1 else results

    def at_autograd(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        """Modes and transforms come after this, so here they can still be given stock's operators."""
        if reason := operator_observer():
            return unwrapped(operation.laid_out(operation.on_stock(reason, args), args))
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            with torch._C._AutoDispatchBelowAutograd():
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *args)
        if all(type(arg) in REAL_TYPES for arg in args if isinstance(arg, Tensor)):
            return unwrapped(operation(*args))
        return unwrapped(operation.with_gradient(args, is_traced=True))

    @_disable_dynamo
    def on_any_device(*args: Any) -> Tensor | Results:
        return unwrapped(operation.without_gradient(args))

    name = operation.name
    _library.define(name + operation.schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.fusewright, name).default
    _library.impl(name, at_autograd, "Autograd", with_keyset=True)
    _library.impl(name, on_any_device, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, lambda *args: unwrapped(operation.allocate(*args)), lib=_library)
    return operator
