"""Programs in which the graph pass must find a fusion, and those that it must leave as they are."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Spelling(NamedTuple):
    function: Callable
    shapes: tuple
    """Of its arguments. None stands for the batch."""
    calls: tuple
    """What the pass makes of it with no compiler, as `describe` gives them."""


SPELLINGS = {}

STEP = (None, 24), (None, 40), (40, 64), (40,), (48, 40), (48,)
LAYER = (None, 3, 24), (40, 24), (40,)
ROWS = (None, 24), (40, 24), (40,)
GATED = (None, 3, 24), (40, 24), (40, 24)
BLOCK = (None, 6, 5, 5), (6, 16, 3, 3), (16,), (16,), (16,)
IMAGES = (None, 16, 5, 5), (16,), (16,)
VALUES = ((None, 77),)


def spelling(shapes, *calls):
    def note(function):
        SPELLINGS[function.__name__] = Spelling(function, shapes, calls)
        return function

    return note


@spelling(STEP, "vanilla_rnn")
def step(x, h, w1, b1, w2, b2):
    return F.linear(torch.tanh(F.linear(torch.cat((x, h), dim=1), w1, b1)), w2, b2)


@spelling(STEP, "vanilla_rnn")
def step_with_state(x, h, w1, b1, w2, b2):
    h = (torch.cat([x, h], -1) @ w1.T + b1).tanh_()
    penalty = h.abs().sum(1)
    return b2 + h @ w2.t(), h, penalty


@spelling(STEP, "vanilla_rnn", "vanilla_rnn")
def two_steps(x, h, w1, b1, w2, b2):
    outputs = []
    for each in (x, x.cos()):
        h = F.tanh(torch.addmm(b1, torch.concat((each, h), 1), w1.t()))
        outputs.append(F.linear(h, w2, bias=b2))
    return tuple(outputs)


@spelling(STEP, "linear tanh", "linear")
def step_whose_input_is_kept(x, h, w1, b1, w2, b2):
    joined = torch.cat((x, h), 1)
    return F.linear(torch.tanh(F.linear(joined, w1, b1)), w2, b2), joined


@spelling(LAYER, "linear silu 2.0")
def swish(x, w, b):
    y = F.linear(x, w, b)
    y = y * torch.sigmoid(y)
    return y * 2.0


@spelling(LAYER, "linear silu 0.5")
def swish_swapped(x, w, b):
    y = b + x @ w.transpose(0, 1)
    return y.sigmoid().mul(y) / 2


@spelling(LAYER, "linear silu 3.0")
def swish_in_place(x, w, b):
    y = F.linear(x, w)
    y += b
    F.silu(y, inplace=True)
    y.mul_(3)
    return y


SCALE = 1.5


@spelling(LAYER, "linear silu 1.5")
def swish_with_a_global(x, w, b):
    return SCALE * F.silu(torch.ops.aten.linear.default(x, w, b))


@spelling(LAYER, "linear", "silu")
def swish_whose_product_is_kept(x, w, b):
    y = F.linear(x, w, b)
    return y * torch.sigmoid(y) * 2.0, y


@spelling(LAYER, "linear")
def swish_whose_gate_is_kept(x, w, b):
    y = F.linear(x, w, b)
    gate = torch.sigmoid(y)
    return y * gate, gate


@spelling(LAYER, "linear", "gated_activation sigmoid")
def quick_gelu(x, w, b):
    y = F.linear(x, w, b)
    return y * torch.sigmoid(1.702 * y)


@spelling(LAYER, "linear sigmoid")
def gate_written_over_its_product(x, w, b):
    y = F.linear(x, w, b)
    return y * y.sigmoid_()


@spelling(LAYER, "linear", "gelu")
def input_written_in_between(x, w, b):
    x = x.cos()
    y = F.linear(x, w.detach(), b)
    x.zero_()
    return F.gelu(y), x


@spelling(LAYER, "linear", "gelu")
def gradients_switched_off_in_between(x, w, b):
    with torch.enable_grad():
        y = F.linear(x, w, b)
    with torch.no_grad():
        y = F.gelu(y)
    return y + x.sum() + w.sum() + b


@spelling(LAYER, "linear gelu_tanh")
def gpt2_layer(x, w, b):
    y = torch.addmm(b, x.view(-1, x.size(-1)), w.t().contiguous()).view(*x.shape[:-1], 40)
    return tanh_gelu(y)


@spelling(ROWS)
def scaled_product(x, w, b):
    return torch.addmm(b, x, w.t(), alpha=2).relu()


@spelling(LAYER, "linear gelu")
def checkpointed(x, w, b):
    return checkpoint(lambda x: F.gelu(F.linear(x, w, b)), x, use_reentrant=False)


@spelling(GATED, "gated_linear silu")
def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@spelling(GATED, "gated_linear gelu_tanh")
def geglu_reversed(x, gate, up):
    return F.linear(x, up) * F.gelu(F.linear(x, gate), approximate="tanh")


@spelling(VALUES, "gelu tanh")
def tanh_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@spelling(VALUES, "gelu tanh")
def tanh_gelu_by_operators(x):
    return (torch.tanh((x**3 * 0.044715 + x) * (2 / math.pi) ** 0.5) + 1) * x / 2


@spelling(VALUES, "gelu tanh")
def tanh_gelu_factored(x):
    return x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))


@spelling(VALUES, "gelu")
def erf_gelu(x):
    return x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))


@spelling(VALUES)
def gelu_with_another_constant(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.04471 * x**3)))


@spelling(VALUES)
def gelu_with_another_power(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * x**2)))


@spelling(VALUES)
def silu_written_over_its_input(x):
    y = x.cos()
    view = y[0]
    F.silu(y, inplace=True)
    return view.clone()


@spelling(((None, 80),), "gated_activation silu")
def halves(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@spelling(BLOCK, "conv_transpose2d_group_norm gelu")
def block(x, w, b, gamma, beta):
    return F.group_norm(F.gelu(F.conv_transpose2d(x, w, b, stride=2)), 8, gamma, beta)


@spelling(BLOCK, "conv_transpose2d_group_norm relu silu")
def block_in_channels_last(x, w, b, gamma, beta):
    y = torch.conv_transpose2d(x.contiguous(memory_format=torch.channels_last), w, b, (2, 1), 1).relu_()
    return F.silu(torch.group_norm(y, 4, gamma, beta, 1e-3), True)


@spelling(BLOCK, "conv_transpose2d", "group_norm gelu")
def block_with_a_skip(x, w, b, gamma, beta):
    y = F.conv_transpose2d(x, w, b, stride=2)
    return F.group_norm(F.gelu(y), 8, gamma, beta) + y


@spelling(((None, 6, 9), (6, 16, 4), (16,)), "conv_transpose1d_group_norm tanh")
def signal_block(x, w, gamma):
    return F.group_norm(F.conv_transpose1d(x, w, None, 2, 1).tanh(), 4, gamma)


@spelling(((None, 6, 4, 5, 5), (16, 6, 3, 3, 3), (16,)), "conv3d leaky_relu_(0.2)")
def volume_block(x, w, b):
    return F.leaky_relu(F.conv3d(x, w, b, padding=1), 0.2, True)


@spelling(LAYER, "linear leaky_relu(0.01) 2.0")
def leaky_layer(x, w, b):
    return 2 * F.leaky_relu(F.linear(x, w, b))


@spelling(IMAGES, "instance_norm relu")
def instance_norm(x, gamma, beta):
    return F.instance_norm(x, weight=gamma, bias=beta).relu_()


@spelling(IMAGES, "group_norm silu")
def norm(x, gamma, beta):
    y = F.group_norm(x, 4, weight=gamma, bias=beta)
    return y * y.sigmoid()


@spelling(((None, 24), (None, 40)), "matmul")
def transposed_product(a, b):
    return torch.matmul(a.T, b)


@spelling(((None, 24), (None, 40)), "matmul")
def transposed_product_by_operator(a, b):
    return a.t() @ b


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.i2h, self.h2o, self.tanh = nn.Linear(64, 40), nn.Linear(40, 48), nn.Tanh()
        self.hidden = None

    def forward(self, x, h):
        self.hidden = self.tanh(self.i2h(torch.cat((x, h.to(x.device)), dim=1)))
        return self.h2o(self.hidden)


class Swish(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.factor = nn.Linear(24, 40), 2.0

    def forward(self, x):
        x = self.linear(x)
        return x * torch.sigmoid(x) * self.factor


def upsampling():
    return nn.Sequential(nn.ConvTranspose2d(6, 16, 3, 2), nn.GELU(), nn.GroupNorm(8, 16))


MODULES = {
    "Recurrent": Spelling(Recurrent, STEP[:2], ("vanilla_rnn",)),
    "Swish": Spelling(Swish, LAYER[:1], ("linear silu 2.0",)),
    "upsampling": Spelling(upsampling, BLOCK[:1], ("conv_transpose2d_group_norm gelu",)),
}
