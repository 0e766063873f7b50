"""One recurrent layer over a whole sequence, in one or both directions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright._native import extension
from fusewright._precision import matmul_allows_tf32, recurrence_allows_tf32
from fusewright.ops._activation import CODES, stock_activation
from fusewright.ops._operation import Gradients, Operation, Results, stock_gradients, wanted

_TENSORS = (
    "Tensor x, Tensor? hidden, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
    "Tensor? weight_ih_reverse, Tensor? weight_hh_reverse, Tensor? bias_ih_reverse, Tensor? bias_hh_reverse"
)
_OPTIONS = "str nonlinearity, bool follows_cudnn_flags, Tensor? batch_sizes, SymInt batch"
_TENSOR_COUNT = 10


def _native_layer(x: Tensor, hidden: Tensor | None, *rest: Any) -> extension.Layer:
    *weights, nonlinearity, follows_cudnn_flags, batch_sizes, _ = rest
    tf32 = recurrence_allows_tf32() if follows_cudnn_flags else matmul_allows_tf32()
    sizes = () if batch_sizes is None else batch_sizes.tolist()
    return extension.Layer(x, hidden, weights, CODES[nonlinearity], sizes, tf32)


class _Layer(Operation):
    """The states of all steps, and the last of each direction. `x` is (T, B, I), or packed rows."""

    name = "rnn"
    schema = f"({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor)"

    def stock(self, x: Tensor, hidden: Tensor | None, *rest: Any) -> Results:
        # Step by step, because cuDNN has no second derivative.
        *weights, nonlinearity, _, batch_sizes, batch = rest
        outputs, last_states = [], []
        for direction in range(1 if weights[5] is None else 2):
            weight_ih, weight_hh, bias_ih, bias_hh = weights[4 * direction : 4 * direction + 4]
            # As a matrix, because torch 2.10 cannot trace the gradient of a 3-D `linear` here.
            projected = F.linear(x.flatten(0, -2), weight_ih, bias_ih).unflatten(0, x.shape[:-1])
            steps = projected.unbind(0) if batch_sizes is None else projected.split(batch_sizes.tolist())
            state = x.new_zeros(batch, weight_hh.shape[0]) if hidden is None else hidden[direction]
            order, states = slice(None, None, -1 if direction else 1), []
            for step in steps[order]:
                active = step.shape[0]
                states.append(
                    stock_activation(step + F.linear(state[:active], weight_hh, bias_hh), nonlinearity)
                )
                state = torch.cat((states[-1], state[active:]))
            outputs.append((torch.stack if batch_sizes is None else torch.cat)(states[order]))
            last_states.append(state)
        return torch.cat(outputs, -1), torch.stack(last_states)

    def allocate(self, x: Tensor, *rest: Any) -> Results:
        width, directions = rest[2].shape[0], 1 if rest[6] is None else 2
        return x.new_empty(*x.shape[:-1], directions * width), x.new_empty(directions, rest[-1], width)

    def launch(self, output: Tensor, last_hidden: Tensor, *args: Any) -> None:
        extension.rnn(output, last_hidden, _native_layer(*args))

    def saved(self, args: Sequence[Any], results: Results) -> Sequence[Tensor | None]:
        return *args[:_TENSOR_COUNT], results[0]

    def backward(
        self, saved: Sequence[Any], options: Sequence[Any], needs: Sequence[bool], grads: Gradients
    ) -> Gradients:
        *tensors, output = saved
        return wanted(_backward(output.detach(), *grads, *tensors, *options, list(needs)), needs)


class _Backward(Operation):
    name = "rnn_backward"
    schema = (
        f"(Tensor output, Tensor? grad_output, Tensor? grad_last_hidden, {_TENSORS}, {_OPTIONS}, "
        f"bool[] needs) -> ({', '.join(['Tensor'] * _TENSOR_COUNT)})"
    )

    def stock(self, output: Tensor, *args: Any) -> Results:
        grads, tensors, (*options, needs) = args[:2], args[2 : 2 + _TENSOR_COUNT], args[2 + _TENSOR_COUNT :]
        return stock_gradients(rnn_layer.stock, grads, tensors, options, needs)

    def allocate(self, output: Tensor, *args: Any) -> Results:
        return tuple(
            output.new_empty(*tensor.shape) if need else output.new_empty(0)
            for tensor, need in zip(args[2 : 2 + _TENSOR_COUNT], args[-1], strict=True)
        )

    def launch(self, *args: Any) -> None:
        grad_x, grad_hidden, *grad_weights = wanted(args[:_TENSOR_COUNT], args[-1])
        output, grad_output, grad_last_hidden, *layer = args[_TENSOR_COUNT:-1]
        extension.rnn_backward(
            grad_x, grad_hidden, grad_weights, output, grad_output, grad_last_hidden, _native_layer(*layer)
        )


rnn_layer, _backward = _Layer(), _Backward()
