"""`nn.RNN`, `nn.LSTM` and `nn.GRU` on the persistent kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from fusewright import _routing, _watching
from fusewright._observers import REAL_TYPES, are_saves_hooked
from fusewright._precision import lowered
from fusewright.nn import _projection
from fusewright.nn._drop_in import is_stocks
from fusewright.ops._gated_rnn import gated_rnn
from fusewright.ops._operation import Operation, needs_gradient
from fusewright.ops._rnn_layer import rnn_layer

States = Sequence[Any]
"""The hidden state and, but for `nn.RNN`, the cell state. Each may be None."""

_OPERATIONS: dict[str, tuple[Operation, Any]] = {
    "RNN_TANH": (rnn_layer, "tanh"),
    "RNN_RELU": (rnn_layer, "relu"),
    "LSTM": (gated_rnn, True),
    "GRU": (gated_rnn, False),
}
"""For each mode, with the option that selects it."""


class RNN(nn.RNN):
    def forward(self, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        results = None if is_stocks(self, RNN, "rnn") else _run(self, input, (hx,))
        return nn.RNN.forward(self, input, hx) if results is None else (results[0], results[1])


class LSTM(nn.LSTM):
    def forward(
        self, input: Any, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        states = lstm_states(hx)
        results = None if is_stocks(self, LSTM, "gated_rnn") or not states else _run(self, input, states)
        return nn.LSTM.forward(self, input, hx) if results is None else (results[0], (results[1], results[2]))


class GRU(nn.GRU):
    def forward(self, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        results = None if is_stocks(self, GRU, "gated_rnn") else _run(self, input, (hx, None))
        return nn.GRU.forward(self, input, hx) if results is None else (results[0], results[1])


def lstm_states(hx: Any) -> States:
    """Empty if they are not a pair, which stock is left to judge."""
    if hx is None:
        return None, None
    is_pair = isinstance(hx, (tuple, list)) and len(hx) == 2 and all(isinstance(t, Tensor) for t in hx)
    return tuple(hx) if is_pair else ()


def _run(module: nn.RNNBase, input: Any, states: States) -> tuple[Any, ...] | None:
    """The output and the last states, or None to leave the call to stock, as for its error messages."""
    operation, option = _OPERATIONS[module.mode]
    is_packed = isinstance(input, PackedSequence)
    data = input.data if is_packed else input
    if _needs_stocks_graph(module, data):
        _watching.admit_stock_graph(operation.name)
        return None
    if module.proj_size and (reason := _projection.obstacle(module, input, states[0])):
        _watching.admit_stock(operation.name, reason)
        return None
    # By name, because a parametrization computes its weight when it is read.
    tensors = data, *states, *[getattr(module, name) for name in module._flat_weights_names]
    if _routing.declines(operation.name, tensors):
        return None

    # Whatever type autocast has, stock runs cuDNN's recurrences in float16.
    is_cudnn = is_compiling() or torch.backends.cudnn.enabled
    cast: Any = lowered(*tensors, dtype=torch.float16 if is_cudnn else None)
    x, states, weights = cast[0], cast[1 : 1 + len(states)], cast[1 + len(states) :]
    if x.ndim not in ((2,) if is_packed else (2, 3)):
        return None
    if is_packed:
        batch = _packed_batch(input, states[0])
    elif x.ndim == 2:
        x, states, batch = (
            x.unsqueeze(1),
            [s if s is None else s.unsqueeze(min(s.ndim, 1)) for s in states],
            1,
        )
    else:
        x = x.transpose(0, 1) if module.batch_first else x
        batch = x.shape[1]
    if not _fits(module, x, states, weights[0], batch):
        return None

    layers = _layers(module, weights, (option, True, input.batch_sizes if is_packed else None, batch))
    # cuDNN has no gradient in eval mode. It has no second derivative either, which `RNN` promises.
    may_leave = not needs_gradient(*tensors) or (module.training and operation is gated_rnn)
    if may_leave and not is_compiling() and type(x) in REAL_TYPES:
        first = _projection.stand_ins(layers[0]) if module.proj_size else layers[0]
        reason = operation.stock_advantage((x, *(None,) * len(states), *first))
        if reason:
            _watching.admit_stock(operation.name, reason)
            return None

    if is_packed:
        output, *last = _run_layers(module, x, _permuted(states, input.sorted_indices), layers)
        return PackedSequence(output, *input[1:]), *_permuted(last, input.unsorted_indices)
    output, *last = _run_layers(module, x, states, layers)
    if input.ndim == 2:
        return output.squeeze(1), *(state.squeeze(1) for state in last)
    if module.batch_first:  # as on stock, it is no view, unless it was saved
        output = output.transpose(0, 1) if output.requires_grad or is_compiling() else output.transpose_(0, 1)
    return output, *last


def _needs_stocks_graph(module: nn.RNNBase, x: Tensor) -> bool:
    """No kernel of ours can save what cuDNN does. In eval mode, cuDNN has no gradient to agree with."""
    return are_saves_hooked() and (module.training or not torch.cudnn_is_acceptable(x))


def _fits(module: nn.RNNBase, x: Tensor, states: States, weight: Tensor, batch: int) -> bool:
    if x.shape[0] == 0 or x.shape[-1] != module.input_size or x.dtype != weight.dtype:
        return False
    count, widths = (
        module.num_layers * (1 + module.bidirectional),
        (module.proj_size or module.hidden_size, module.hidden_size),
    )
    return all(
        state is None or state.shape == (count, batch, width)
        for state, width in zip(states, widths, strict=False)
    )


def _layers(module: nn.RNNBase, weights: Sequence[Any], options: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The operator's arguments for each, from its weights on. With `proj_size`, a direction has a fifth."""
    remaining = iter(weights)
    present: tuple[bool, ...] = (True, True, module.bias, module.bias, *(True,) * (module.proj_size > 0))
    present += present if module.bidirectional else (False,) * len(present)
    return [
        (*[next(remaining) if exists else None for exists in present], *options)
        for _ in range(module.num_layers)
    ]


def _run_layers(
    module: nn.RNNBase, x: Tensor, states: States, layers: list[tuple[Any, ...]]
) -> tuple[Tensor, ...]:
    count = len(layers)
    operation: Any = _projection.projected_lstm if module.proj_size else _OPERATIONS[module.mode][0]
    firsts = [(s,) * count if s is None or count == 1 else s.split(1 + module.bidirectional) for s in states]
    lasts = []
    for layer, arguments in enumerate(layers):
        if layer > 0 and module.dropout > 0:
            x = F.dropout(x, module.dropout, module.training)
        x, *last = operation(x, *[first[layer] for first in firsts], *arguments)
        lasts.append(last if module.mode == "LSTM" else last[:1])
    if x.requires_grad and not is_compiling() and not torch.cudnn_is_acceptable(x):
        x = x.clone()  # only cuDNN saves its output, so the caller may write to it
    return x, *(lasts[0] if count == 1 else [torch.cat(each) for each in zip(*lasts, strict=True)])


def _permuted(states: States, order: Tensor | None) -> States:
    return [state if state is None or order is None else state.index_select(1, order) for state in states]


def _packed_batch(sequence: PackedSequence, hidden: Tensor | None) -> int:
    """From a shape if there is one, since a trace cannot read `batch_sizes`."""
    if sequence.sorted_indices is not None:
        return sequence.sorted_indices.shape[0]
    if hidden is not None and hidden.ndim == 3 and is_compiling():
        return hidden.shape[1]
    return int(sequence.batch_sizes[0])
