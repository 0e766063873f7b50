"""One layer of an LSTM or a GRU over a whole sequence, in one or both directions."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright import _watching
from fusewright.ops import _sequences
from fusewright.ops._activation import stock_times_slope
from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._linear import as_rows
from fusewright.ops._operation import Form, Operation, new_with_width, wanted
from fusewright.ops._profile import Product
from fusewright.ops._sequences import by_direction, joined, projections, replace_rows, steps_of

_TENSOR_COUNT = 11
_SAVED_VALUES = 5


def _lstm_step(projected: Tensor, recurred: Tensor, _: Tensor, cell: Tensor) -> tuple[Results, Results]:
    """The new states, and what the kernels save."""
    i, f, g, o = (projected + recurred).tensor_split(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return (o * new_cell.tanh(), new_cell), (i, f, g, o, cell)


def _gru_step(projected: Tensor, recurred: Tensor, hidden: Tensor) -> tuple[Results, Results]:
    of_input, of_state = projected.tensor_split(3, 1), recurred.tensor_split(3, 1)
    r, z = (of_input[0] + of_state[0]).sigmoid(), (of_input[1] + of_state[1]).sigmoid()
    n = (of_input[2] + r * of_state[2]).tanh()
    return (n + z * (hidden - n),), (r, z, n, of_state[2], hidden)


_through_sigmoid, _through_tanh = (
    partial(stock_times_slope, activation=name, is_output=True) for name in ("sigmoid", "tanh")
)


def _values(kept: Sequence[Tensor]) -> list[Any]:
    """Those that were saved, and then their own gradients, which only a second derivative has."""
    values = [value for rows in kept for value in rows.tensor_split(_SAVED_VALUES, 1)]
    return [*values, *(0,) * (2 * _SAVED_VALUES - len(values))]


def _lstm_step_back(kept: Sequence[Tensor], grads: list[Tensor]) -> tuple[Tensor, Tensor, Results]:
    i, f, g, o, cell, of_i, of_f, of_g, of_o, of_cell = _values(kept)
    squashed = (f * cell + i * g).tanh()
    of_new = grads[1] + _through_tanh(grads[0] * o, squashed)
    of_gates = (
        _through_sigmoid(of_i + of_new * g, i),
        _through_sigmoid(of_f + of_new * cell, f),
        _through_tanh(of_g + of_new * i, g),
        _through_sigmoid(of_o + grads[0] * squashed, o),
    )
    of_sums = torch.cat(of_gates, 1)
    return of_sums, of_sums, (i.new_zeros(()), of_cell + of_new * f)


def _gru_step_back(kept: Sequence[Tensor], grads: list[Tensor]) -> tuple[Tensor, Tensor, Results]:
    r, z, n, recurred, hidden, of_r, of_z, of_n, of_recurred, of_hidden = _values(kept)
    through_z = grads[0] * z
    of_new = _through_tanh(of_n + grads[0] - through_z, n)
    of_gates = (
        _through_sigmoid(of_r + of_new * recurred, r),
        _through_sigmoid(of_z + grads[0] * (hidden - n), z),
    )
    of_input, of_state = (torch.cat((*of_gates, last), 1) for last in (of_new, of_recurred + of_new * r))
    return of_input, of_state, (of_hidden + through_z,)


def _gradients(output: Tensor, kept: Sequence[Tensor], *args: Any) -> Results:
    grads, (*tensors, is_lstm, _, batch_sizes, batch, needs) = args[:3], args[3:]
    step = _lstm_step_back if is_lstm else _gru_step_back
    return _sequences.stock_gradients(
        step, kept, output, grads[: 2 + is_lstm], tensors, batch_sizes, batch, needs
    )


def _in_steps(x: Tensor, hidden: Any, cell: Any, *rest: Any, saves: bool) -> Results:
    """Not by cuDNN, which has no second derivative."""
    *weights, is_lstm, _, batch_sizes, batch = rest
    step: Any = _lstm_step if is_lstm else _gru_step
    outputs, last_states, saved = [], [], []
    for direction, (weight_ih, weight_hh, bias_ih, bias_hh) in enumerate(by_direction(weights)):
        projected = F.linear(as_rows(x), weight_ih, bias_ih).unflatten(0, x.shape[:-1])
        states = [
            x.new_zeros(batch, weight_hh.shape[1]) if first is None else first[direction]
            for first in (hidden, cell)[: 1 + is_lstm]
        ]
        hiddens, kept = [], []
        for rows in steps_of(projected, batch_sizes, direction):
            active = [state[: rows.shape[0]] for state in states]
            new_states, values = step(rows, F.linear(active[0], weight_hh, bias_hh), *active)
            states = list(map(replace_rows, states, new_states))
            hiddens.append(new_states[0])
            kept += [torch.cat(values, 1)] if saves else []
        outputs.append(joined(hiddens, batch_sizes, direction))
        saved += [joined(kept, batch_sizes, direction)] if saves else []
        last_states.append(states)
    last = [torch.stack(of_directions) for of_directions in zip(*last_states, strict=True)]
    results = torch.cat(outputs, -1), last[0], last[1] if is_lstm else x.new_empty(0)
    return (*results, torch.cat(saved, -1)) if saves else results


class _Layer(Operation):
    """The hidden states of all steps, and each direction's last hidden and cell state."""

    name = "gated_rnn"

    def stock(self, *args: Any) -> Results:
        return _in_steps(*args, saves=False)

    def fake(self, x: Tensor, hidden: Any, cell: Any, *rest: Any) -> Results:
        *weights, is_lstm, _, _, batch = rest
        directions, width = len(by_direction(weights)), weights[1].shape[1]
        last = x.new_empty(directions, batch, width)
        return new_with_width(x, directions * width), last, x.new_empty(last.shape if is_lstm else 0)

    def products(self, x: Tensor, hidden: Any, cell: Any, *rest: Any) -> Iterable[Product]:
        return projections(x, rest[:8])

    def rival(self, args: Sequence[Any]) -> None:
        """The modules ask first, since stock is fast only on their weights' one buffer."""

    def training_form(self, *args: Any) -> Form:
        return _training, args


class _Training(_Layer):
    name = "gated_rnn_training"

    def stock(self, *args: Any) -> Results:
        return _in_steps(*args, saves=True)

    def fake(self, x: Tensor, *args: Any) -> Results:
        results = super().fake(x, *args)
        return *results, new_with_width(x, _SAVED_VALUES * results[0].shape[-1])

    def saved(self, args: Sequence[Any], results: Results, needs: Sequence[bool]) -> tuple[Gradients, Any]:
        is_packed = args[-2] is not None
        factors, shapes = _sequences.saved_factors(args[:_TENSOR_COUNT], needs, is_packed)
        multiplies_output = (needs[4] or needs[8]) and (is_packed or len(args[0]) > 1)
        output = results[0] if multiplies_output else None
        return (*factors, output, results[3]), (shapes, args[_TENSOR_COUNT:])

    def backward(self, saved: list[Any], facts: Any, needs: Sequence[bool], grads: Gradients) -> Gradients:
        (*factors, output, values), (shapes, options) = saved, facts
        if output is None:  # a stand-in that the kernels can read in place
            output = values.narrow(-1, 0, values.shape[-1] // _SAVED_VALUES)
        given = *grads[:2], grads[2] if options[0] else None
        args = *given, *_sequences.with_stand_ins(factors, shapes, values), *options, list(needs)
        if grads[3] is None:
            return wanted(_backward(output, values, *args), needs)
        _watching.admit_stock(_backward.name, "a second derivative is computed by stock operations")
        return wanted(_gradients(output, (values, grads[3]), *args), needs)


class _Backward(Operation):
    name = "gated_rnn_backward"

    def stock(self, output: Tensor, saved: Tensor, *args: Any) -> Results:
        return _gradients(output, (saved,), *args)

    def fake(self, output: Tensor, saved: Tensor, *args: Any) -> Results:
        return _sequences.fake_gradients(args[3 : 3 + _TENSOR_COUNT], args[-1], output)


gated_rnn, _training, _backward = _Layer(), _Training(), _Backward()
