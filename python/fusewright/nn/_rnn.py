"""`nn.RNN` on the persistent kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from fusewright import _routing, _watching
from fusewright._observers import REAL_TYPES, are_saves_hooked
from fusewright._precision import lowered
from fusewright.nn._drop_in import is_stocks
from fusewright.ops._operation import needs_gradient
from fusewright.ops._rnn_layer import rnn_layer


class RNN(nn.RNN):
    def forward(self, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        is_packed = isinstance(input, PackedSequence)
        data = input.data if is_packed else input
        if is_stocks(self, RNN, "rnn") or self._needs_stocks_graph(data):
            return nn.RNN.forward(self, input, hx)
        # By name, because a parametrization computes its weight when it is read.
        tensors = data, hx, *[getattr(self, name) for name in self._flat_weights_names]
        if _routing.declines("rnn", tensors):
            return super().forward(input, hx)

        # Whatever type autocast has, stock runs cuDNN's recurrences in float16.
        is_cudnn = is_compiling() or torch.backends.cudnn.enabled
        x, hidden, *weights = lowered(*tensors, dtype=torch.float16 if is_cudnn else None)
        assert x is not None
        if is_packed:
            batch = _packed_batch(input, hx)
        elif x.ndim == 2:
            x, hidden, batch = (
                x.unsqueeze(1),
                None if hidden is None else hidden.unsqueeze(min(hidden.ndim, 1)),
                1,
            )
        elif x.ndim == 3:
            x = x.transpose(0, 1) if self.batch_first else x
            batch = x.shape[1]
        if not self._fits(x, hidden, weights[0], 2 if is_packed else 3) or (
            hidden is not None and hidden.shape[1] != batch
        ):
            return super().forward(input, hx)  # for its error messages
        batch_sizes = input.batch_sizes if is_packed else None
        layers = self._layers(weights, batch_sizes, batch)
        may_leave = not (is_compiling() or needs_gradient(*tensors)) and type(x) in REAL_TYPES
        if may_leave and (reason := rnn_layer.stock_advantage((x, None, *layers[0]))):
            _watching.admit_stock("rnn", reason)
            return super().forward(input, hx)

        if is_packed:
            hidden = None if hidden is None else self.permute_hidden(hidden, input.sorted_indices)
            output, hidden = self._run_layers(x, hidden, layers)
            return PackedSequence(output, *input[1:]), self.permute_hidden(hidden, input.unsorted_indices)
        output, hidden = self._run_layers(x, hidden, layers)
        if input.ndim == 2:
            return output.squeeze(1), hidden.squeeze(1)
        if self.batch_first:  # as on stock, it is no view, unless it was saved
            output = (
                output.transpose(0, 1) if output.requires_grad or is_compiling() else output.transpose_(0, 1)
            )
        return output, hidden

    def _needs_stocks_graph(self, x: Tensor) -> bool:
        """No kernel of ours can save what cuDNN does. In eval mode, cuDNN has no gradient to agree with."""
        if are_saves_hooked() and (self.training or not torch.cudnn_is_acceptable(x)):
            _watching.admit_stock_graph("rnn")
            return True
        return False

    def _fits(self, x: Tensor, hidden: Tensor | None, weight: Any, ndim: int) -> bool:
        if x.ndim != ndim or x.shape[0] == 0 or x.shape[-1] != self.input_size or x.dtype != weight.dtype:
            return False
        states = self.num_layers * (1 + self.bidirectional)
        return hidden is None or (hidden.ndim == 3 and hidden.shape[::2] == (states, self.hidden_size))

    def _layers(self, weights: list[Any], batch_sizes: Tensor | None, batch: int) -> list[tuple[Any, ...]]:
        """The operator's arguments for each, from its weights on."""
        remaining = iter(weights)
        present: tuple[bool, ...] = (True, True, self.bias, self.bias)
        present += present if self.bidirectional else (False,) * 4
        options = "tanh" if self.mode == "RNN_TANH" else "relu", True, batch_sizes, batch
        return [
            (*[next(remaining) if exists else None for exists in present], *options)
            for _ in range(self.num_layers)
        ]

    def _run_layers(
        self, x: Tensor, hidden: Tensor | None, layers: list[tuple[Any, ...]]
    ) -> tuple[Tensor, Tensor]:
        first_states = (
            (hidden,) * self.num_layers
            if hidden is None or self.num_layers == 1
            else hidden.split(1 + self.bidirectional)
        )
        last_states = []
        for layer, first in enumerate(first_states):
            if layer > 0 and self.dropout > 0:
                x = F.dropout(x, self.dropout, self.training)
            x, last = rnn_layer(x, first, *layers[layer])
            last_states.append(last)
        if x.requires_grad and not is_compiling() and not torch.cudnn_is_acceptable(x):
            x = x.clone()  # only cuDNN saves its output, so the caller may write to it
        return x, last_states[0] if self.num_layers == 1 else torch.cat(last_states)


def _packed_batch(sequence: PackedSequence, hidden: Tensor | None) -> int:
    """From a shape if there is one, since a trace cannot read `batch_sizes`."""
    if sequence.sorted_indices is not None:
        return sequence.sorted_indices.shape[0]
    if hidden is not None and hidden.ndim == 3 and is_compiling():
        return hidden.shape[1]
    return int(sequence.batch_sizes[0])
