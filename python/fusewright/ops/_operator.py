"""Gives `torch.ops.fusewright.<name>` what the stable ABI cannot: gradients, fake tensors and the flags."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from fusewright import _precision
from fusewright._native import extension
from fusewright._observers import REAL_TYPES, operator_observer
from fusewright.ops._autograd import Results
from fusewright.ops._stock_habits import keeps_float32_statistics

if TYPE_CHECKING:
    from fusewright.ops._operation import Operation

_library = torch.library.Library("fusewright", "IMPL")

# In the order of Flag in src/torch/operator.h.
extension.set_flag_readers(
    (
        _precision.matmul_allows_tf32,
        _precision.convolution_allows_tf32,
        _precision.recurrence_allows_tf32,
        lambda: not torch._C._get_cudnn_enabled(),
        lambda: torch.are_deterministic_algorithms_enabled() or torch._C._get_cudnn_deterministic(),
        lambda: _precision.TF32_AT_ANY_SIZE,
        keeps_float32_statistics,
    )
)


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
    def below_autograd(*args: Any) -> Tensor | Results:
        return unwrapped(operation.without_gradient(args))

    name = operation.name
    operator = getattr(torch.ops.fusewright, name).default
    operator._tags = [*operator.tags, torch.Tag.pt2_compliant_tag]  # the stable ABI has tags only from 2.12
    _library.impl(name, at_autograd, "Autograd", with_keyset=True)
    for device in ("CPU", "CUDA"):
        _library.impl(name, below_autograd, device)
    torch.library.register_fake(operator, lambda *args: unwrapped(operation.fake(*args)), lib=_library)
    # Compiled graphs call this. Going through the two kernels above would treble their time on the host.
    operator._op = operation.entry.ahead_of(
        operator._op,
        _disable_dynamo(lambda reason, args: operation.laid_out(operation.declined(reason, args), args)),
    )
    return operator
