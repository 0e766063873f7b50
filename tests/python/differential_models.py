"""The models of the differential test. Each is a pair of twins: one through a door of ours, one on stock.

Their matrices are square, so that tensors saved in the wrong order still fit, and give wrong gradients.
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import fusewright as fw
import torch
import torch.nn.functional as F
from fusewright import _reference
from swap_models import Gated, Mlp, Swish
from torch import nn

WIDTH = 16


class Subject(NamedTuple):
    twins: Callable[[], tuple[nn.Module, nn.Module]]
    """Ours, then stock's. The test gives them the same state."""
    shape: tuple[int, ...]
    """Of the one input."""
    door: Callable = nullcontext
    """A context for all that our twin does."""
    needs_float32_on_hopper: bool = False
    """For a kernel to run."""


def swapped(build, shape, **options):
    def twins():
        stock = build()
        fw.swap(ours := copy.deepcopy(stock), **options)
        return ours, stock

    return Subject(twins, shape)


def enabled(build, shape):
    return Subject(lambda: (build(), build()), shape, fw.enabled)


def of_layers(build, shape):
    """`build` takes `fw.nn` or `torch.nn`."""
    return Subject(lambda: (build(fw.nn), build(nn)), shape)


def _stock_function(op):
    """Looked up as a program would, so that a patch counts."""
    if op == "rnn_cell":
        return lambda *tensors, nonlinearity: getattr(torch, f"rnn_{nonlinearity}_cell")(*tensors)
    return torch.matmul if op == "matmul" else getattr(_reference, op)


class Function(nn.Module):
    """One public function, with parameters for its other tensors."""

    def __init__(self, is_ours, op, arguments, options):
        super().__init__()
        self.is_ours, self.op, self.arguments, self.options = is_ours, op, arguments, options
        shapes = [shape for shape in (*arguments, *options.values()) if isinstance(shape, list)]
        self.tensors = nn.ParameterList(torch.randn(shape) / 3 for shape in shapes)

    def forward(self, x):
        tensors = iter(self.tensors)
        args = [next(tensors) if isinstance(value, list) else value for value in self.arguments]
        options = {
            name: next(tensors) if isinstance(value, list) else value for name, value in self.options.items()
        }
        results = (getattr(fw, self.op) if self.is_ours else _stock_function(self.op))(x, *args, **options)
        return results[0] + results[1] if self.op == "vanilla_rnn" else results


def function(op, shape, *arguments, **options):
    """A list among the arguments is a parameter's shape."""
    return Subject(
        lambda: tuple(Function(is_ours, op, arguments, options) for is_ours in (True, False)), shape
    )


class Children(nn.Module):
    """What a fused module computes, by calling stock children of the same names."""

    def __init__(self, **children):
        super().__init__()
        self._modules.update(children)

    def forward(self, x):
        for child in self._modules.values():
            x = child(x)
        return x


def fused(build, shape, **children):
    return Subject(lambda: (build(), Children(**copy.deepcopy(children))), shape)


class Output(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


class Unrolled(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        hidden = None
        for step in x:
            hidden = self.cell(step, hidden)
        return hidden


class Reversed(Gated):
    def forward(self, x):
        return self.up(x) * self.act(self.gate(x))


class Permuted(nn.Module):
    """Hands its layer an input that no view makes a matrix of."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.transpose(0, 1))


class LowRank(nn.Module):
    """A LoRA adapter on a frozen layer."""

    def __init__(self):
        super().__init__()
        self.base, self.down, self.up = (
            linear().requires_grad_(False),
            nn.Linear(WIDTH, 2, False),
            nn.Linear(2, WIDTH, False),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Products(nn.Module):
    """Those that no layer makes."""

    def __init__(self):
        super().__init__()
        self.weight, self.shift = (
            nn.Parameter(torch.randn(WIDTH, WIDTH) / 4),
            nn.Parameter(torch.randn(WIDTH, 1)),
        )

    def forward(self, x):
        mixed = (x @ x.mT / 10).tanh()
        weight = torch.addmm(self.shift, self.weight, self.weight.T, beta=0.5, alpha=-0.5)
        return torch.einsum("bij,jk->bik", mixed, weight)


class SelfAttention(nn.Module):
    """Two heads, read in place from one projection. Stock has no fused kernel for 5 channels of values."""

    def __init__(self, is_ours=False, values=WIDTH, **options):
        super().__init__()
        self.is_ours, self.values, self.options = is_ours, values, options
        self.projection = nn.Linear(WIDTH, 6 * WIDTH)

    def forward(self, x):
        query, key, value = self.projection(x).view(*x.shape[:2], 3, 2, WIDTH).permute(2, 0, 3, 1, 4).unbind()
        attend = fw.attention if self.is_ours else F.scaled_dot_product_attention
        return attend(query, key, value.narrow(3, 0, self.values), **self.options)


def attention(**options):
    return Subject(
        lambda: tuple(SelfAttention(is_ours, **options) for is_ours in (True, False)),
        TOKENS,
        needs_float32_on_hopper=True,
    )


def linear(bias=True):
    return nn.Linear(WIDTH, WIDTH, bias)


def conv(layers=nn):
    return layers.ConvTranspose2d(8, 8, 3, 1, 1)


def norm(layers=nn):
    return layers.GroupNorm(2, 8)


def instance_norm(layers=nn):
    return layers.InstanceNorm2d(8, affine=True)


def vocoder():
    upsampling = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(4, 4, 4, 2, 1))
    return Sequential(upsampling, nn.ConvTranspose1d(4, 4, 3), nn.GELU(), nn.GroupNorm(2, 4))


def conv1d(width=WIDTH):
    from transformers.pytorch_utils import Conv1D

    return Conv1D(width, width)


MATRIX, VECTOR, SEQUENCE, IMAGES, KERNEL = [WIDTH, WIDTH], [WIDTH], (4, 4, WIDTH), (3, 8, 6, 6), [8, 8, 3, 3]
ROWS, STEPS, TOKENS = tuple(MATRIX), (3, WIDTH, WIDTH), (2, 32, WIDTH)
Sequential = nn.Sequential

SUBJECTS = {
    "enable_mlp": enabled(Mlp, SEQUENCE),
    "enable_lora": enabled(lambda: Sequential(LowRank(), nn.GELU(), conv1d()), SEQUENCE),
    "enable_products": enabled(Products, STEPS),
    "enable_conv_block": enabled(lambda: Sequential(conv(), nn.GELU(), norm()), IMAGES),
    "enable_and_swap": swapped(lambda: Sequential(Mlp(), Products()), STEPS)._replace(door=fw.enabled),
    "swap_linear": swapped(linear, ROWS),
    "swap_unbiased_gelu": swapped(lambda: Sequential(linear(False), nn.GELU()), ROWS),
    "swap_mlp": swapped(Mlp, SEQUENCE),
    "swap_unfused": swapped(Mlp, SEQUENCE, fuse=False),
    "swap_relu_tanh": swapped(lambda: Sequential(linear(), nn.ReLU(True), linear(), nn.Tanh()), ROWS),
    "swap_registered": swapped(lambda: Sequential(linear(), Swish(), Swish()), ROWS),
    "swap_gated": swapped(Gated, SEQUENCE),
    "swap_reversed_gate": swapped(Reversed, ROWS),
    "swap_permuted": swapped(lambda: Sequential(Permuted(linear()), Permuted(linear(False))), SEQUENCE),
    "swap_lora": swapped(lambda: Sequential(LowRank(), nn.GELU(), LowRank()), SEQUENCE),
    "swap_conv1d": swapped(lambda: Sequential(linear(), conv1d(), nn.GELU(), conv1d()), SEQUENCE),
    "swap_norm": swapped(norm, IMAGES),
    "swap_flat_norm": swapped(lambda: Sequential(nn.GroupNorm(4, WIDTH), nn.SiLU()), ROWS),
    "swap_norm_silu": swapped(lambda: Sequential(norm(), nn.SiLU(), conv()), IMAGES),
    "swap_norm_relu": swapped(lambda: Sequential(norm(), nn.ReLU(), conv(), nn.Tanh()), IMAGES),
    "swap_conv_block": swapped(lambda: Sequential(conv(), nn.GELU(), norm()), IMAGES),
    "swap_conv_relu_block": swapped(lambda: Sequential(conv(), nn.ReLU(), norm(), nn.SiLU()), IMAGES),
    "swap_instance_norm": swapped(
        lambda: Sequential(instance_norm(), conv(), instance_norm(), nn.ReLU()), IMAGES
    ),
    "swap_tracked_norm": swapped(
        lambda: Sequential(nn.InstanceNorm1d(4, track_running_stats=True), nn.SiLU()), SEQUENCE
    ),
    "swap_leaky": swapped(
        lambda: Sequential(linear(), nn.LeakyReLU(0.2, True), linear(), nn.LeakyReLU(0.3)), ROWS
    ),
    "swap_discriminator": swapped(
        lambda: Sequential(
            nn.Conv2d(8, 8, 3, 1, 1),
            nn.LeakyReLU(0.2, True),
            nn.Conv2d(8, 8, 3, 1, 1),
            nn.LeakyReLU(0.1, True),
            norm(),
            nn.LeakyReLU(0.3, True),
        ),
        IMAGES,
    ),
    "swap_vocoder": swapped(vocoder, SEQUENCE),
    "swap_cell": swapped(lambda: Unrolled(nn.RNNCell(WIDTH, WIDTH)), STEPS),
    "swap_rnn": swapped(lambda: Output(nn.RNN(WIDTH, WIDTH, 2, bidirectional=True)), STEPS),
    "swap_gru_cell": swapped(lambda: Unrolled(nn.GRUCell(WIDTH, WIDTH)), STEPS),
    "swap_lstm": swapped(lambda: Output(nn.LSTM(WIDTH, WIDTH, 2, bidirectional=True)), STEPS),
    "swap_gru": swapped(lambda: Output(nn.GRU(WIDTH, WIDTH)), STEPS),
    "nn_drop_ins": of_layers(
        lambda n: Sequential(conv(n), n.GELU("tanh"), norm(n), n.SiLU(), n.Linear(6, 6)), IMAGES
    ),
    "nn_convolutions": of_layers(
        lambda n: Sequential(
            n.Conv2d(8, 8, 3, 1, 1, padding_mode="reflect"),
            instance_norm(n),
            n.Conv2d(8, 8, 2, padding="same"),
        ),
        IMAGES,
    ),
    "nn_one_step": of_layers(lambda n: Output(n.RNN(WIDTH, WIDTH, batch_first=True)), (WIDTH, 1, WIDTH)),
    "nn_linear": fused(
        lambda: fw.nn.LinearActivation(WIDTH, WIDTH, activation="silu"), ROWS, linear=linear(), act=nn.SiLU()
    ),
    "nn_norm": fused(
        lambda: fw.nn.GroupNormActivation(2, 8, pre_activation="tanh", activation="gelu"),
        IMAGES,
        before=nn.Tanh(),
        norm=norm(),
        after=nn.GELU(),
    ),
    "nn_conv": fused(
        lambda: fw.nn.ConvTranspose2dGroupNorm(8, 8, 3, 1, 1, num_groups=2, pre_activation="silu"),
        IMAGES,
        conv=conv(),
        before=nn.SiLU(),
        norm=norm(),
    ),
    "gelu": function("gelu", ROWS),
    "gated_activation": function("gated_activation", ROWS, MATRIX),
    "gated_sigmoid": function("gated_activation", ROWS, MATRIX, activation="sigmoid"),
    "gated_broadcast": function("gated_activation", ROWS, VECTOR),
    "matmul": function("matmul", ROWS, MATRIX),
    "matmul_folded": function("matmul", SEQUENCE, MATRIX),
    "matmul_batched": function("matmul", (2, *STEPS), [3, *MATRIX]),
    "matmul_of_a_batch": function("matmul", ROWS, [3, *MATRIX]),
    "matmul_single_batch": function("matmul", (1, *ROWS), [3, *MATRIX]),
    "matmul_vector": function("matmul", ROWS, VECTOR),
    "linear_scaled": function("linear", SEQUENCE, MATRIX, VECTOR, activation="tanh", scale=2.0),
    "linear_one_row": function("linear", (WIDTH,), MATRIX, VECTOR, activation="gelu"),
    "gated_linear": function("gated_linear", ROWS, MATRIX, MATRIX, VECTOR, None, activation="sigmoid"),
    "group_norm": function("group_norm", IMAGES, 2, [8], [8], pre_activation="gelu", activation="tanh"),
    "group_norm_bare": function("group_norm", IMAGES, 4),
    "conv_unbatched": function("conv_transpose2d", IMAGES[1:], KERNEL, [8], 1, 1, activation="silu"),
    "instance_norm": function("instance_norm", IMAGES, [8], [8], activation="gelu"),
    "conv_ordinary": function("conv2d", IMAGES, KERNEL, [8], 1, 1, activation="tanh"),
    "conv_signal": function("conv1d", SEQUENCE[1:], [4, 4, 3], None, 1, "same", activation="gelu"),
    "conv_norm": function(
        "conv_transpose2d_group_norm", IMAGES, KERNEL, None, 2, num_groups=2, norm_weight=[8], norm_bias=[8]
    ),
    "rnn_cell": function("rnn_cell", ROWS, MATRIX, MATRIX, MATRIX, VECTOR, None, nonlinearity="relu"),
    "vanilla_step": function("vanilla_rnn", ROWS, MATRIX, [WIDTH, 2 * WIDTH], VECTOR, MATRIX, VECTOR),
    "vanilla_sequence": function("vanilla_rnn", STEPS, MATRIX, [WIDTH, 2 * WIDTH], VECTOR, MATRIX, VECTOR),
    "attention_fused": attention(is_causal=True),
    "attention_plain": attention(values=5, scale=0.5),
    "enable_attention": enabled(lambda: SelfAttention(is_causal=True), TOKENS)._replace(
        needs_float32_on_hopper=True
    ),
}
