"""GroupNorm with an activation before or after it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._prims_common import suggest_memory_format

from fusewright._native import extension
from fusewright._precision import is_autocast
from fusewright.ops._activation import CODES, ActivationName, check_activation, stock_activation
from fusewright.ops._operation import Gradients, Operation, Results, stock_gradients, trains_on_gpu, wanted

_SAVED_VALUES = 4  # kGroupNormSavedValues

NORM_OPTIONS = "SymInt num_groups, float eps, str? pre_activation, str? activation, bool float32_output"


def memory_format_of(x: Tensor) -> torch.memory_format:
    if x.ndim < 4 or x.stride(1) > x.stride(-1):  # spares the common case torch's slow general test
        return torch.contiguous_format
    return suggest_memory_format(x)


def stock_group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    pre_activation: str | None,
    activation: str | None,
    float32_output: bool,
) -> Tensor:
    x = stock_activation(x, pre_activation)
    # On CUDA, stock has no norm with 16-bit input and float32 parameters.
    is_mixed = (
        x.is_cuda
        and x.element_size() == 2
        and any(p is not None and p.dtype == torch.float32 for p in (weight, bias))
    )
    if not (float32_output or is_mixed):
        return stock_activation(F.group_norm(x, num_groups, weight, bias, eps), activation)
    weight, bias = (None if p is None else p.float() for p in (weight, bias))
    output = stock_activation(F.group_norm(x.float(), num_groups, weight, bias, eps), activation)
    return output if float32_output else output.to(x.dtype)


def norm_arguments(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    eps: float,
    pre_activation: str | None,
    activation: str | None,
) -> tuple[tuple[Tensor | None, ...], tuple[Any, ...]]:
    """The parameters and NORM_OPTIONS. Under autocast a norm runs in float32, as stock's does."""
    check_activation(pre_activation, "pre_activation")
    check_activation(activation)
    if num_groups <= 0:
        raise RuntimeError(f"group_norm: num_groups must be positive, but is {num_groups}")
    float32_output = is_autocast(x) and x.dtype != torch.float64
    if float32_output:
        weight, bias = (None if p is None else p.float() for p in (weight, bias))
    return (weight, bias), (num_groups, float(eps), pre_activation, activation, float32_output)


def native_options(options: Sequence[Any]) -> tuple[Any, ...]:
    """NORM_OPTIONS as the library takes them."""
    num_groups, eps, pre_activation, activation, _ = options
    return num_groups, eps, CODES[pre_activation], CODES[activation]


def check_enough_values(output: Tensor, num_groups: int) -> None:
    """Stock refuses a single sample whose groups are single values."""
    if output.numel() == num_groups and output.ndim >= 2 and output.shape[1] == num_groups:
        raise ValueError(
            f"group_norm: expected more than 1 value per group, but the shape is {tuple(output.shape)}"
        )


class _GroupNorm(Operation):
    name = "group_norm"
    schema = f"(Tensor x, Tensor? weight, Tensor? bias, {NORM_OPTIONS}) -> Tensor"

    def stock(self, x: Tensor, *rest: Any) -> Results:
        output = stock_group_norm(x, *rest)
        memory_format = memory_format_of(x)
        return (
            output
            if memory_format == torch.contiguous_format
            else output.contiguous(memory_format=memory_format),
        )

    def allocate(self, x: Tensor, *rest: Any) -> Results:
        dtype = torch.float32 if rest[-1] else x.dtype
        return (torch.empty_like(x, dtype=dtype, memory_format=memory_format_of(x)),)

    def launch(self, output: Tensor, *args: Any) -> None:
        self._launch(output, None, *args)

    def _launch(
        self,
        output: Tensor,
        statistics: Tensor | None,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        *options: Any,
    ) -> None:
        check_enough_values(output, options[0])
        x = x.contiguous(memory_format=memory_format_of(x))
        extension.group_norm(output, statistics, x, weight, bias, *native_options(options))

    def backward(
        self, saved: Sequence[Any], options: Sequence[Any], needs: Sequence[bool], grads: Gradients
    ) -> Gradients:
        # A program that was exported for inference has not kept the statistics.
        statistics = saved[3] if len(saved) > 3 else _training(*saved, *options)[1]
        if grads[0] is None:
            return None, None, None
        return wanted(_backward(grads[0], *saved[:3], statistics.detach(), *options, list(needs)), needs)


class _Training(_GroupNorm):
    """Also returns the statistics for backward. Their meaning is private, and stock leaves them zero."""

    name = "group_norm_training"
    schema = f"(Tensor x, Tensor? weight, Tensor? bias, {NORM_OPTIONS}) -> (Tensor, Tensor)"

    def stock(self, x: Tensor, *rest: Any) -> Results:
        return *super().stock(x, *rest), self._new_statistics(x, rest[2]).zero_()

    def allocate(self, x: Tensor, *rest: Any) -> Results:
        return *super().allocate(x, *rest), self._new_statistics(x, rest[2])

    def _new_statistics(self, x: Tensor, num_groups: int) -> Tensor:
        return x.new_empty(*x.shape[:1], num_groups, _SAVED_VALUES, dtype=torch.float32)

    def launch(self, output: Tensor, *args: Any) -> None:
        if output.numel() == 0:
            args[0].zero_()
        self._launch(output, *args)

    def saved(self, args: Sequence[Any], results: Results) -> Sequence[Tensor | None]:
        return *args[:3], results[1]


class _Backward(Operation):
    name = "group_norm_backward"
    schema = (
        f"(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor statistics, {NORM_OPTIONS}, "
        "bool[] needs) -> (Tensor, Tensor, Tensor)"
    )

    def stock(self, grad: Tensor, *rest: Any) -> Results:
        tensors, (*options, needs) = rest[:3], rest[4:]
        return stock_gradients(_group_norm.stock, (grad,), tensors, options, needs)

    def allocate(self, grad: Tensor, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Results:
        needs = rest[-1]
        return (
            torch.empty_like(x, memory_format=memory_format_of(x)) if needs[0] else x.new_empty(0),
            weight.new_empty(weight.shape[0]) if needs[1] else x.new_empty(0),
            bias.new_empty(bias.shape[0]) if needs[2] else x.new_empty(0),
        )

    def launch(self, *args: Any) -> None:
        results, (grad, x, weight, bias, statistics, *options, needs) = args[:3], args[3:]
        grad, x = (tensor.contiguous(memory_format=memory_format_of(x)) for tensor in (grad, x))
        extension.group_norm_backward(
            grad, *wanted(results, needs), x, weight, bias, statistics, *native_options(options)
        )


_group_norm, _training, _backward = _GroupNorm(), _Training(), _Backward()


def normalize(x: Tensor, parameters: Sequence[Tensor | None], options: Sequence[Any]) -> Tensor:
    """Takes what `norm_arguments` gives."""
    return (_training if trains_on_gpu(x, *parameters) else _group_norm)(x, *parameters, *options)[0]


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    pre_activation: ActivationName | None = None,
    activation: ActivationName | None = None,
) -> Tensor:
    """`activation(group_norm(pre_activation(x)))`. A channels_last input gives a channels_last result."""
    return normalize(x, *norm_arguments(x, weight, bias, num_groups, eps, pre_activation, activation))
