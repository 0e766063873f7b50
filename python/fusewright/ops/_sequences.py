"""What recurrent layers share: their directions and steps, which may be packed, and their gradients' form.

A layer's tensors are its input, its first states, and two weights and two biases for each direction.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewright.ops._autograd import Gradients, Results
from fusewright.ops._linear import as_rows, projection
from fusewright.ops._operation import or_empty, wanted
from fusewright.ops._profile import Product

Step = Callable[[Sequence[Tensor], list[Tensor]], tuple[Tensor, Tensor, Sequence[Tensor]]]
"""From what a step left for backward and its new states' gradients: the gradients of the input's term and of
the state's, and those of the old states that do not pass through the weight."""


def by_direction(weights: Sequence[Any]) -> list[Sequence[Any]]:
    """Two weights and two biases for each direction that the layer has."""
    forward, reverse = weights[:4], weights[4:]
    return [forward] if reverse[0] is None else [forward, reverse]


def steps_of(sequence: Tensor, batch_sizes: Tensor | None, direction: int) -> Sequence[Tensor]:
    """In the order in which that direction takes them."""
    steps = sequence.unbind(0) if batch_sizes is None else sequence.split(batch_sizes.tolist())
    return steps[::-1] if direction else steps


def joined(steps: list[Tensor], batch_sizes: Tensor | None, direction: int) -> Tensor:
    return (torch.stack if batch_sizes is None else torch.cat)(steps[::-1] if direction else steps)


def replace_rows(state: Tensor, rows: Tensor) -> Tensor:
    """Sequences that have ended, or not yet begun, keep theirs."""
    return rows if rows.shape[0] == state.shape[0] else torch.cat((rows, state[rows.shape[0] :]))


def projections(x: Tensor, weights: Sequence[Any]) -> list[Product]:
    return [
        projection((*x.shape[:-1], *weight.shape[1:]), weight, bias)
        for weight_ih, weight_hh, bias_ih, bias_hh in by_direction(weights)
        for weight, bias in ((weight_ih, bias_ih), (weight_hh, bias_hh))
    ]


def saved_factors(tensors: Sequence[Any], needs: Sequence[bool], is_packed: bool) -> tuple[Gradients, Any]:
    """Only those of the products that backward will make, as stock saves without cuDNN; and all shapes."""
    of_weights, recurs = needs[len(tensors) - 8 : len(tensors)], needs[1] or is_packed or len(tensors[0]) > 1
    of_inputs = any(of_weights[0::4]), any(of_weights[1::4]), False
    used = *of_inputs[: len(tensors) - 8], *(needs[0], recurs, False, False) * 2
    return wanted(tensors, used), [None if tensor is None else tensor.shape for tensor in tensors]


def with_stand_ins(factors: Gradients, shapes: Sequence[Any], like: Tensor) -> list[Tensor | None]:
    """What was not saved gives only its shape."""
    unused = like.new_empty(1)
    return [
        unused.expand(shape) if tensor is None and shape is not None else tensor
        for tensor, shape in zip(factors, shapes, strict=True)
    ]


def _previous_states(states: Sequence[Tensor], first: Tensor) -> list[Tensor]:
    previous = []
    for state in states:
        previous.append(first[: state.shape[0]])
        first = replace_rows(first, state)
    return previous


def _through_time(
    step: Step,
    kept: Sequence[Results],
    direct: Sequence[Tensor] | None,
    carried: list[Tensor],
    weight: Tensor,
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The gradients of each step's two terms and of the first states, from those of the last states."""
    of_inputs, of_states = [], []
    for i in reversed(range(len(kept))):
        grads = [grad.narrow(0, 0, kept[i][0].shape[0]) for grad in carried]
        grads[0] = grads[0] if direct is None else grads[0] + direct[i]
        of_input, of_state, (of_hidden, *others) = step(kept[i], grads)
        carried = list(map(replace_rows, carried, (of_hidden + of_state @ weight, *others)))
        of_inputs.append(of_input)
        of_states.append(of_state)
    return of_inputs[::-1], of_states[::-1], carried


def stock_gradients(
    step: Step,
    kept: Sequence[Tensor],
    output: Tensor,
    grads: Gradients,
    tensors: Sequence[Any],
    batch_sizes: Tensor | None,
    batch: int,
    needs: Sequence[bool],
) -> Results:
    """In operations that autograd can differentiate in turn. `step` takes each step's rows of `kept`, and
    `grads` are those of the output and of the last states."""
    (x, hidden), directions = tensors[:2], by_direction(tensors[-8:])
    zeros = output.new_zeros(batch, directions[0][1].shape[1])
    of_x, of_firsts, of_weights = [], [], list[Tensor | None]([None] * 8)

    def own_steps(sequence: Tensor, direction: int) -> Sequence[Tensor]:
        width = sequence.shape[-1] // len(directions)
        return steps_of(sequence.narrow(-1, direction * width, width), batch_sizes, direction)

    for direction, (weight_ih, weight_hh, _, _) in enumerate(directions):
        direct = None if grads[0] is None else own_steps(grads[0], direction)
        lasts = [zeros if grad is None else grad[direction] for grad in grads[1:]]
        rows = list(zip(*(own_steps(sequence, direction) for sequence in kept), strict=True))
        *terms, firsts = _through_time(step, rows, direct, lasts, weight_hh)
        previous = _previous_states(
            own_steps(output, direction), zeros if hidden is None else hidden[direction]
        )
        of_input, states = (as_rows(joined(steps, batch_sizes, direction)) for steps in (terms[0], previous))
        is_shared = terms[0][0] is terms[1][0]  # by all cells but a GRU
        of_state = of_input if is_shared else as_rows(joined(terms[1], batch_sizes, direction))
        del terms
        own = slice(4 * direction, 4 * direction + 4)
        wants = needs[-8:][own]
        of_x += [(of_input @ weight_ih).view(x.shape)] if needs[0] else []
        of_firsts.append(firsts)
        of_weights[own] = (
            of_input.mT @ as_rows(x) if wants[0] else None,
            of_state.mT @ states if wants[1] else None,
            of_input.sum(0) if wants[2] else None,
            of_state.sum(0) if wants[3] else None,
        )
    of_states = [
        torch.stack([firsts[i] for firsts in of_firsts]) if need else None
        for i, need in enumerate(needs[1:-8])
    ]
    return or_empty([sum(of_x[1:], of_x[0]) if needs[0] else None, *of_states, *of_weights], output)


def fake_gradients(tensors: Sequence[Any], needs: Sequence[bool], like: Tensor) -> Results:
    return tuple(like.new_empty(t.shape if need else 0) for t, need in zip(tensors, needs, strict=True))
