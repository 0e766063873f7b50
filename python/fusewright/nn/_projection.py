"""An LSTM with `proj_size`, as one without.

Its state is h = m @ weight_hr.T, where m is what a plain LSTM's would be. So m recurs through
`weight_hh @ weight_hr`, and all steps are projected at once afterwards. A given first state is no
projection. It joins the first step's input instead, as further features whose weight is `weight_hh`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from fusewright import _watching
from fusewright._precision import matmul_allows_tf32, recurrence_allows_tf32
from fusewright.ops._autograd import Results
from fusewright.ops._gated_rnn import gated_rnn
from fusewright.ops._matmul import matmul

_FEWEST_STEPS = 16  # that repay the products before and after
_MOST_UNITS = 1024  # that stay on chip. Beyond them each step would read the larger weight.


def obstacle(module: nn.RNNBase, input: Any, hidden: Tensor | None) -> str | None:
    is_packed = isinstance(input, PackedSequence)
    if is_compiling() or (is_packed and module.bidirectional and hidden is not None):
        return "with proj_size, no kernel takes a trace, or first states for packed rows in both directions"
    if matmul_allows_tf32() and not recurrence_allows_tf32():
        return "the products of proj_size would follow another precision flag than stock's"
    steps = len(
        input.batch_sizes if is_packed else input.movedim(int(module.batch_first and input.ndim == 3), 0)
    )
    if (steps < _FEWEST_STEPS or module.hidden_size > _MOST_UNITS) and not _watching.watchers.strict_depth:
        return "with proj_size, cuDNN is expected to be about as fast, or faster"
    return None


def stand_ins(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The plain layer's arguments from its weights on, for the planner."""
    plain = [*arguments[:4], *arguments[5:9]]
    for first, weight_hr in ((0, arguments[4]), (4, arguments[9])):
        if weight_hr is not None:
            plain[first + 1] = weight_hr.new_empty(plain[first].shape[0], weight_hr.shape[1])
    return *plain, *arguments[10:]


def projected_lstm(x: Tensor, hidden: Tensor | None, cell: Tensor | None, *arguments: Any) -> Results:
    """As `gated_rnn`, with `weight_hr` after each direction's weights."""
    directions = [list(own) for own in (arguments[:5], arguments[5:10]) if own[0] is not None]
    if hidden is not None and cell is not None and len(directions) == 2:  # their first steps differ
        (output, *states), (reversed_output, *others) = (
            projected_lstm(own, hidden[i, None], cell[i, None], *directions[i], *(None,) * 5, *arguments[10:])
            for i, own in enumerate((x, x.flip(0)))
        )
        return torch.cat((output, reversed_output.flip(0)), -1), *map(
            torch.cat, zip(states, others, strict=True)
        )
    with torch.autocast(x.device.type, enabled=False):  # all has been cast
        if hidden is not None:
            rows = x.flatten(0, -2)
            features = nn.functional.pad(hidden[0], (0, 0, 0, len(rows) - hidden.shape[1]))
            x = torch.cat((rows, features), 1).unflatten(0, x.shape[:-1])
            directions[0][0] = torch.cat(directions[0][:2], 1)
        plain = [each for ih, hh, *biases, hr in directions for each in (ih, matmul(hh, hr), *biases)]
        output, last, last_cell = gated_rnn(x, None, cell, *[*plain, *(None,) * 4][:8], *arguments[10:])
        pairs = zip(output.tensor_split(len(directions), -1), last, directions, strict=True)
        outputs, lasts = zip(
            *[(matmul(all_steps, own[4].T), matmul(one, own[4].T)) for all_steps, one, own in pairs],
            strict=True,
        )
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1), torch.stack(lasts), last_cell
