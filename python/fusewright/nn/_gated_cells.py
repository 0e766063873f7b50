"""`nn.LSTMCell` and `nn.GRUCell`, each as a layer of one step."""

from torch import Tensor, nn
from torch.compiler import is_compiling

from fusewright import _routing, _watching
from fusewright._native import extension
from fusewright._observers import REAL_TYPES
from fusewright._precision import lowered
from fusewright.nn._drop_in import is_stocks
from fusewright.nn._rnn import States, lstm_states
from fusewright.ops._gated_rnn import gated_rnn
from fusewright.ops._operation import BRIEF, is_brief_under_autocast, needs_gradient, unviewed


class LSTMCell(nn.LSTMCell):
    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        states = lstm_states(hx)
        results = None if is_stocks(self, LSTMCell, "gated_rnn") or not states else _step(self, input, states)
        return nn.LSTMCell.forward(self, input, hx) if results is None else (results[0], results[1])


class GRUCell(nn.GRUCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        results = None if is_stocks(self, GRUCell, "gated_rnn") else _step(self, input, (hx, None))
        return nn.GRUCell.forward(self, input, hx) if results is None else results[0]


def _step(cell: nn.RNNCellBase, input: Tensor, states: States) -> list[Tensor] | None:
    """The new states, or None to leave the call to stock, as for its error messages."""
    tensors = input, *states, cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh
    if _routing.declines("gated_rnn", tensors) or _routing.declines_hooked("gated_rnn"):
        return None
    shape = (*input.shape[:-1], cell.hidden_size)
    if input.ndim not in (1, 2) or input.shape[-1] != cell.input_size:
        return None
    if any(state is not None and state.shape != shape for state in states):
        return None
    is_eager = not is_compiling() and type(input) in REAL_TYPES
    if is_eager and (
        is_brief_under_autocast(input, cell.weight_ih)
        or (needs_gradient(*tensors) and extension.is_brief(input, cell.weight_ih))
    ):
        _watching.admit_stock("gated_rnn", BRIEF)
        return None

    cast = lowered(*tensors)
    if len({tensor.dtype for tensor in cast if tensor is not None}) > 1:
        return None
    is_lstm, batch = isinstance(cell, nn.LSTMCell), input.shape[0] if input.ndim == 2 else 1
    steps = [None if rows is None else rows.view(1, batch, rows.shape[-1]) for rows in cast[:3]]
    args = *steps, *cast[3:], *(None,) * 4, is_lstm, False, None, batch
    if is_eager and (reason := gated_rnn.stock_advantage(args)):
        _watching.admit_stock("gated_rnn", reason)
        return None
    return [unviewed(state, shape) for state in gated_rnn(*args)[1 : 2 + is_lstm]]
