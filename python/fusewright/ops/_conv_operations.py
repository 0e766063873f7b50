"""The operations of each kind of convolution: plain, followed by GroupNorm, and backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops._activation import (
    activate,
    saves_input,
    saves_output,
    stock_activation,
    stock_times_slope,
)
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._group_norm import normalize
from fusewright.ops._operation import Form, Gradient, Operation, wanted
from fusewright.ops._stock_habits import memory_format_of
from fusewright.ops._stock_norm import stock_group_norm

_GEOMETRY_COUNT = 5
"""A geometry is a stride, a padding, an output padding, groups and a dilation."""


class ConvKind(NamedTuple):
    name: str
    """In `torch.nn.functional`."""
    axes: int
    is_transposed: bool

    def stock(self, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
        stride, padding, _, groups, dilation = geometry
        options = geometry if self.is_transposed else (stride, padding, dilation, groups)
        output: Tensor = getattr(F, self.name)(x, weight, bias, *options)
        return output

    def output_sizes(self, x: Tensor, weight: Tensor, geometry: Sequence[Any]) -> list[int]:
        stride, padding, output_padding, groups, dilation = geometry
        sizes = [x.shape[0], weight.shape[1] * groups if self.is_transposed else weight.shape[0]]
        for i in range(self.axes):
            size, span = x.shape[2 + i], (weight.shape[2 + i] - 1) * dilation[i] + 1
            if self.is_transposed:
                sizes.append((size - 1) * stride[i] + span + output_padding[i] - 2 * padding[i])
            else:
                sizes.append((size + 2 * padding[i] - span) // torch.sym_max(stride[i], 1) + 1)
        return sizes

    def empty_output(self, x: Tensor, weight: Tensor, geometry: Sequence[Any], dtype: torch.dtype) -> Tensor:
        # A size below zero is left for the operator, which knows the argument that is at fault.
        shape = [torch.sym_max(size, 0) for size in self.output_sizes(x, weight, geometry)]
        memory_format = _output_format(x, weight, geometry[0], geometry[2])
        return torch.empty(*shape, dtype=dtype, device=x.device, memory_format=memory_format)


def _output_format(x: Tensor, weight: Tensor, stride: Any, output_padding: Any) -> torch.memory_format:
    """Where stock does not use cuDNN it uses products, which give a contiguous result."""
    uses_cudnn = torch._C._get_cudnn_enabled() and all(
        extra < step for extra, step in zip(output_padding, stride, strict=True)
    )
    formats = (memory_format_of(x), memory_format_of(weight)) if uses_cudnn else ()
    return next((each for each in formats if each is not torch.contiguous_format), torch.contiguous_format)


class Backward(Gradient):
    def __init__(self, kind: ConvKind) -> None:
        self.name, self._kind = f"{kind.name}_backward", kind
        super().__init__()

    def stock(self, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Results:
        stride, padding, output_padding, groups, dilation, needs = options
        geometry = stride, padding, dilation, self._kind.is_transposed, output_padding, groups
        found = torch.ops.aten.convolution_backward(grad, x, weight, grad.shape[1:2], *geometry, needs)
        return tuple(
            gradient if need else x.new_empty(0) for gradient, need in zip(found, needs, strict=True)
        )

    def fake(self, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Results:
        needs = options[-1]
        return (
            torch.empty_like(x) if needs[0] else x.new_empty(0),
            torch.empty_like(weight) if needs[1] else x.new_empty(0),
            x.new_empty(grad.shape[1] if needs[2] else 0),
        )


class Plain(Operation):
    def __init__(self, kind: ConvKind) -> None:
        self.name, self._kind, self.gradients = kind.name, kind, Backward(kind)
        super().__init__()

    def stock(self, *args: Any) -> Results:
        return (stock_activation(self._kind.stock(*args[:-1]), args[-1]),)

    def fake(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Results:
        return (self._kind.empty_output(x, weight, options[:_GEOMETRY_COUNT], x.dtype),)

    def obstacle(self, x: Tensor, weight: Tensor, *rest: Any) -> str | None:
        return "the input has no channels" if not self._kind.is_transposed and weight.shape[1] == 0 else None

    def saves_as_stock(self, *args: Any) -> bool:
        return args[-1] is None

    def training_form(self, *args: Any) -> Form | None:
        return None if saves_input(args[-1]) else (self, args)

    def in_steps(self, *args: Any) -> Results:
        return (activate(self(*args[:-1], None)[0], args[-1]),)

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        return (*args[:2], None if args[-1] is None else results[0]), args[3:]

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        *geometry, activation = facts
        grad = stock_times_slope(grads[0], saved.pop(), activation, is_output=True)
        return wanted(self.gradients(grad, *saved, *geometry, list(needs)), needs)


class WithShortcut(Operation):
    """Followed by a BatchNorm of inference, a residual and an activation. It has no backward of its own."""

    def __init__(self, kind: ConvKind) -> None:
        self.name, self._kind = f"{kind.name}_shortcut", kind
        super().__init__()

    def stock(self, x: Tensor, weight: Tensor, bias: Any, residual: Any, *rest: Any) -> Results:
        norm, geometry, (eps, activation) = rest[:4], rest[4:-2], rest[-2:]
        output = self._kind.stock(x, weight, bias, *geometry)
        if norm[0] is not None:
            output = F.batch_norm(output, norm[0], norm[1], norm[2], norm[3], eps=eps)
        return (stock_activation(output if residual is None else output + residual, activation),)

    def fake(self, x: Tensor, weight: Tensor, *rest: Any) -> Results:
        return (self._kind.empty_output(x, weight, rest[6:-2], x.dtype),)


class WithGroupNorm(Operation):
    def __init__(self, kind: ConvKind, plain: Plain) -> None:
        self.name, self._kind, self._plain = f"{kind.name}_group_norm", kind, plain
        super().__init__()

    def stock(self, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Results:
        convolved = self._kind.stock(x, weight, bias, *rest[2 : 2 + _GEOMETRY_COUNT])
        return (stock_group_norm(convolved, *rest[:2], *rest[2 + _GEOMETRY_COUNT :]),)

    def fake(self, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Results:
        dtype = torch.float32 if rest[-1] else x.dtype
        return (self._kind.empty_output(x, weight, rest[2 : 2 + _GEOMETRY_COUNT], dtype),)

    def declined(self, reason: str, args: Sequence[Any]) -> Results:
        """Each step may still be ours."""
        return self.in_steps(*args)

    def in_steps(self, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Results:
        parameters, geometry = rest[:2], rest[2 : 2 + _GEOMETRY_COUNT]
        num_groups, eps, pre_activation, *options = rest[2 + _GEOMETRY_COUNT :]
        in_epilogue = saves_output(pre_activation)  # the others are recomputed by the norm
        (convolved,) = self._plain(x, weight, bias, *geometry, pre_activation if in_epilogue else None)
        return normalize(
            convolved, *parameters, num_groups, eps, None if in_epilogue else pre_activation, *options
        )
