"""Modules on fusewright's kernels: drop-in subclasses of torch.nn's, and fused blocks."""

from fusewright.nn._conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from fusewright.nn._drop_in import GELU, GroupNorm, Linear, RNNCell, SiLU
from fusewright.nn._fused import ConvTranspose2dGroupNorm, GroupNormActivation, LinearActivation, VanillaRNN
from fusewright.nn._gated_cells import GRUCell, LSTMCell
from fusewright.nn._instance_norm import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from fusewright.nn._rnn import GRU, LSTM, RNN

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose2dGroupNorm",
    "ConvTranspose3d",
    "GRUCell",
    "GroupNorm",
    "GroupNormActivation",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LSTMCell",
    "Linear",
    "LinearActivation",
    "RNNCell",
    "SiLU",
    "VanillaRNN",
]

# Pickles name a class by its module. Giving the public one leaves the files behind it free to move.
for _name in __all__:
    globals()[_name].__module__ = __name__
