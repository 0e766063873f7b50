"""One Elman layer over a whole sequence, in one or both directions."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.ops import _sequences
from fusewright.ops._activation import stock_activation, stock_times_slope
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._linear import as_rows
from fusewright.ops._operation import Form, Operation, wanted
from fusewright.ops._profile import Product
from fusewright.ops._sequences import by_direction, joined, projections, replace_rows, steps_of

_TENSOR_COUNT = 10


class _Layer(Operation):
    """The states of all steps, and the last of each direction. `x` is (T, B, I), or packed rows."""

    name = "rnn"

    def stock(self, x: Tensor, hidden: Tensor | None, *rest: Any) -> Results:
        # Step by step, because cuDNN has no second derivative.
        *weights, nonlinearity, _, batch_sizes, batch = rest
        outputs, last_states = [], []
        for direction, (weight_ih, weight_hh, bias_ih, bias_hh) in enumerate(by_direction(weights)):
            # As a matrix, because torch 2.10 cannot trace the gradient of a 3-D `linear` here.
            projected = F.linear(as_rows(x), weight_ih, bias_ih).unflatten(0, x.shape[:-1])
            state = x.new_zeros(batch, weight_hh.shape[0]) if hidden is None else hidden[direction]
            states = []
            for step in steps_of(projected, batch_sizes, direction):
                recurred = F.linear(state[: step.shape[0]], weight_hh, bias_hh)
                states.append(stock_activation(step + recurred, nonlinearity))
                state = replace_rows(state, states[-1])
            outputs.append(joined(states, batch_sizes, direction))
            last_states.append(state)
        return torch.cat(outputs, -1), torch.stack(last_states)

    def fake(self, x: Tensor, hidden: Tensor | None, *rest: Any) -> Results:
        *weights, _, _, _, batch = rest
        directions, width = len(by_direction(weights)), weights[0].shape[0]
        return x.new_empty(*x.shape[:-1], directions * width), x.new_empty(directions, batch, width)

    def products(self, x: Tensor, hidden: Tensor | None, *rest: Any) -> Iterable[Product]:
        return projections(x, rest[:8])

    def rival(self, args: Sequence[Any]) -> None:
        """cuDNN has no gradient in eval mode and no second derivative, so training stays with us."""

    def training_form(self, *args: Any) -> Form:
        return self, args

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        factors, shapes = _sequences.saved_factors(args[:_TENSOR_COUNT], needs, args[-2] is not None)
        return (*factors, results[0]), (shapes, args[_TENSOR_COUNT:])

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        (*factors, output), (shapes, options) = saved, facts
        tensors = _sequences.with_stand_ins(factors, shapes, output)
        return wanted(_backward(output, *grads, *tensors, *options, list(needs)), needs)


class _Backward(Operation):
    name = "rnn_backward"

    def stock(self, output: Tensor, grad_output: Any, grad_last: Any, *rest: Any) -> Results:
        *tensors, nonlinearity, _, batch_sizes, batch, needs = rest

        def step(kept: Sequence[Tensor], grads: list[Tensor]) -> tuple[Tensor, Tensor, Results]:
            grad = stock_times_slope(grads[0], kept[0], nonlinearity, is_output=True)
            return grad, grad, (grad.new_zeros(()),)

        grads = grad_output, grad_last
        return _sequences.stock_gradients(step, [output], output, grads, tensors, batch_sizes, batch, needs)

    def fake(self, output: Tensor, *args: Any) -> Results:
        return _sequences.fake_gradients(args[2 : 2 + _TENSOR_COUNT], args[-1], output)


rnn_layer, _backward = _Layer(), _Backward()
