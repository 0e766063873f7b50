"""Small models for the tests of `swap`. They are in a module of their own, so that pickles can name them."""

import fusewright as fw
import torch
import torch.nn.functional as F
from torch import nn


def operations(model, *args, **kwargs):
    with fw.record() as calls, torch.no_grad():
        model(*args, **kwargs)
    return [call.op for call in calls]


class Mlp(nn.Module):
    def __init__(self, act=None):
        super().__init__()
        self.fc1, self.act, self.fc2 = nn.Linear(16, 32), act or nn.GELU(), nn.Linear(32, 16)

    def forward(self, x):
        x = self.fc1(x)
        x = self.act(x)
        return self.fc2(x)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.act = nn.Linear(16, 16), nn.Linear(16, 16), nn.SiLU()

    def forward(self, x):
        return self.act(self.gate(x)) * self.up(x)


class Swish(nn.Module):
    def __init__(self, beta=1.0):
        super().__init__()
        self.beta = beta

    def forward(self, x):
        return x * torch.sigmoid(self.beta * x)


fw.register_activation(Swish, "silu")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.cell, self.out = nn.RNN(16, 16), nn.RNNCell(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return F.gelu(self.out(self.cell(self.rnn(x)[0])), approximate="tanh")


def everything():
    """Takes (N, 16). It has every kind of leaf and of fusion."""
    image = (
        nn.Unflatten(1, (4, 2, 2)),
        nn.ConvTranspose2d(4, 8, 2, 2),
        nn.GELU(),
        nn.GroupNorm(2, 8),
        nn.Flatten(),
    )
    return nn.Sequential(
        Mlp(), Gated(), Mlp(Swish()), Recurrent(), nn.Sequential(*image), nn.Linear(128, 4), nn.Tanh()
    )
