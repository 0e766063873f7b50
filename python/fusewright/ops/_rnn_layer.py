"""One recurrent layer over a whole sequence, in one or both directions."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops._activation import stock_activation, stock_times_slope
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._linear import as_rows, projection
from fusewright.ops._operation import Form, Operation, or_empty, wanted
from fusewright.ops._profile import Product

_TENSOR_COUNT = 10


def _by_direction(weights: Sequence[Any]) -> list[Sequence[Any]]:
    """Two weights and two biases for each direction that the layer has."""
    forward, reverse = weights[:4], weights[4:]
    return [forward] if reverse[0] is None else [forward, reverse]


def _steps(sequence: Tensor, batch_sizes: Tensor | None, direction: int) -> Sequence[Tensor]:
    """In the order in which that direction takes them."""
    steps = sequence.unbind(0) if batch_sizes is None else sequence.split(batch_sizes.tolist())
    return steps[::-1] if direction else steps


def _joined(steps: list[Tensor], batch_sizes: Tensor | None, direction: int) -> Tensor:
    return (torch.stack if batch_sizes is None else torch.cat)(steps[::-1] if direction else steps)


def _replace_rows(state: Tensor, rows: Tensor) -> Tensor:
    """Sequences that have ended, or not yet begun, keep theirs."""
    return rows if rows.shape[0] == state.shape[0] else torch.cat((rows, state[rows.shape[0] :]))


class _Layer(Operation):
    """The states of all steps, and the last of each direction. `x` is (T, B, I), or packed rows."""

    name = "rnn"

    def stock(self, x: Tensor, hidden: Tensor | None, *rest: Any) -> Results:
        # Step by step, because cuDNN has no second derivative.
        *weights, nonlinearity, _, batch_sizes, batch = rest
        outputs, last_states = [], []
        for direction, (weight_ih, weight_hh, bias_ih, bias_hh) in enumerate(_by_direction(weights)):
            # As a matrix, because torch 2.10 cannot trace the gradient of a 3-D `linear` here.
            projected = F.linear(as_rows(x), weight_ih, bias_ih).unflatten(0, x.shape[:-1])
            state = x.new_zeros(batch, weight_hh.shape[0]) if hidden is None else hidden[direction]
            states = []
            for step in _steps(projected, batch_sizes, direction):
                recurred = F.linear(state[: step.shape[0]], weight_hh, bias_hh)
                states.append(stock_activation(step + recurred, nonlinearity))
                state = _replace_rows(state, states[-1])
            outputs.append(_joined(states, batch_sizes, direction))
            last_states.append(state)
        return torch.cat(outputs, -1), torch.stack(last_states)

    def fake(self, x: Tensor, hidden: Tensor | None, *rest: Any) -> Results:
        *weights, _, _, _, batch = rest
        directions, width = len(_by_direction(weights)), weights[0].shape[0]
        return x.new_empty(*x.shape[:-1], directions * width), x.new_empty(directions, batch, width)

    def products(self, x: Tensor, hidden: Tensor | None, *rest: Any) -> Iterable[Product]:
        *weights, _, _, _, _ = rest
        return [
            projection((*x.shape[:-1], *weight.shape[1:]), weight, bias)
            for weight_ih, weight_hh, bias_ih, bias_hh in _by_direction(weights)
            for weight, bias in ((weight_ih, bias_ih), (weight_hh, bias_hh))
        ]

    def rival(self, args: Sequence[Any]) -> None:
        """cuDNN has no gradient in eval mode and no second derivative, so training stays with us."""

    def training_form(self, *args: Any) -> Form:
        return self, args

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        """Only the factors of the products that backward will make, as stock saves without cuDNN."""
        x, batch_sizes = args[0], args[-2]
        recurs = needs[1] or batch_sizes is not None or x.shape[0] > 1
        used = needs[2] or needs[6], needs[3] or needs[7], *(needs[0], recurs, False, False) * 2
        tensors = args[:_TENSOR_COUNT]
        shapes = [None if tensor is None else tensor.shape for tensor in tensors]
        return (*wanted(tensors, used), results[0]), (shapes, args[_TENSOR_COUNT:])

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        (*tensors, output), (shapes, options) = saved, facts
        unused = output.new_empty(1)  # what was not saved gives only its shape
        tensors = [
            unused.expand(shape) if tensor is None and shape is not None else tensor
            for tensor, shape in zip(tensors, shapes, strict=True)
        ]
        return wanted(_backward(output, *grads, *tensors, *options, list(needs)), needs)


def _previous_states(states: Sequence[Tensor], first: Tensor) -> list[Tensor]:
    previous = []
    for state in states:
        previous.append(first[: state.shape[0]])
        first = _replace_rows(first, state)
    return previous


def _through_time(
    states: Sequence[Tensor],
    direct: Sequence[Tensor] | None,
    carried: Tensor,
    weight: Tensor,
    nonlinearity: str,
) -> tuple[list[Tensor], Tensor]:
    """The gradients of each step's pre-activation and of the first state, from that of the last."""
    grads = []
    for i in reversed(range(len(states))):
        grad = carried.narrow(0, 0, states[i].shape[0])
        grad = grad if direct is None else grad + direct[i]
        grads.append(stock_times_slope(grad, states[i], nonlinearity, is_output=True))
        carried = _replace_rows(carried, grads[-1] @ weight)
    return grads[::-1], carried


class _Backward(Operation):
    name = "rnn_backward"

    def stock(
        self, output: Tensor, grad_output: Any, grad_last: Any, x: Tensor, hidden: Any, *rest: Any
    ) -> Results:
        """From the states alone, and in operations that autograd can differentiate in turn."""
        *weights, nonlinearity, _, batch_sizes, batch, needs = rest
        width = weights[1].shape[0]
        zeros = output.new_zeros(batch, width)
        grad_x, grad_hidden, grad_weights = [], [], list[Tensor | None]([None] * len(weights))
        for direction, (weight_ih, weight_hh, _, _) in enumerate(_by_direction(weights)):
            own, units = slice(4 * direction, 4 * direction + 4), (-1, direction * width, width)
            wants = needs[2:][own]
            states = _steps(output.narrow(*units), batch_sizes, direction)
            direct = (
                None if grad_output is None else _steps(grad_output.narrow(*units), batch_sizes, direction)
            )
            last = zeros if grad_last is None else grad_last[direction]
            grads, grad_first = _through_time(states, direct, last, weight_hh, nonlinearity)
            previous = _previous_states(states, zeros if hidden is None else hidden[direction])
            rows = as_rows(_joined(grads, batch_sizes, direction))
            grad_x += [(rows @ weight_ih).view(x.shape)] if needs[0] else []
            grad_hidden.append(grad_first)
            grad_weights[own] = (
                rows.mT @ as_rows(x) if wants[0] else None,
                rows.mT @ as_rows(_joined(previous, batch_sizes, direction)) if wants[1] else None,
                *(rows.sum(0) if want else None for want in wants[2:]),
            )
        of_inputs = (
            sum(grad_x[1:], grad_x[0]) if needs[0] else None,
            torch.stack(grad_hidden) if needs[1] else None,
        )
        return or_empty([*of_inputs, *grad_weights], output)

    def fake(self, output: Tensor, *args: Any) -> Results:
        return tuple(
            output.new_empty(*tensor.shape) if need else output.new_empty(0)
            for tensor, need in zip(args[2 : 2 + _TENSOR_COUNT], args[-1], strict=True)
        )


rnn_layer, _backward = _Layer(), _Backward()
