"""Modules on fusewright's kernels: drop-in subclasses of torch.nn's, and fused blocks."""

from fusewright.nn._conv import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from fusewright.nn._drop_in import GELU, GroupNorm, Linear, RNNCell, SiLU
from fusewright.nn._fused import ConvTranspose2dGroupNorm, GroupNormActivation, LinearActivation, VanillaRNN
from fusewright.nn._instance_norm import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from fusewright.nn._rnn import RNN

__all__ = [
    "GELU",
    "RNN",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose2dGroupNorm",
    "GroupNorm",
    "GroupNormActivation",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "Linear",
    "LinearActivation",
    "RNNCell",
    "SiLU",
    "VanillaRNN",
]

# Pickles name a class by its module. Giving the public one leaves the files behind it free to move.
for _name in __all__:
    globals()[_name].__module__ = __name__
