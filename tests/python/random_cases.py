"""Hypothesis strategies for calls of every operation. A case holds no tensor, so it prints and replays."""

import math
from dataclasses import dataclass
from functools import partialmethod

import torch
from hypothesis import strategies as st
from support import ACTIVATIONS, at_offset, with_gaps

LAYOUTS = {
    "dense": lambda t: t,
    "offset_1": lambda t: at_offset(t, 1),
    "offset_3": lambda t: at_offset(t, 3),
    "gaps": with_gaps,
    "transposed": lambda t: t.mT.contiguous().mT if t.ndim > 1 else t,
    "channels_last": lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1) if t.ndim > 2 else t,
    "padded_rows": lambda t: torch.nn.functional.pad(t, (0, 8), value=torch.nan)[..., :-8],
    "broadcast": lambda t: t[:1].expand(t.shape),
}
VALUES = {
    "normal": lambda t: t,
    "positive": torch.abs,
    "half_zeros": torch.relu,
    "shifted": lambda t: t / 4 + 3,
    "large": lambda t: 8 * t,
    "small": lambda t: t / 32,
}


@dataclass(frozen=True)
class Operand:
    shape: tuple[int, ...]
    layout: str
    values: str
    scale: float

    def make(self, dtype, device, non_finite=None):
        tensor = (VALUES[self.values](torch.randn(self.shape, device=device)) * self.scale).to(dtype)
        if non_finite is not None and tensor.numel():
            tensor.view(-1)[torch.randint(tensor.numel(), ()).item()] = non_finite
        return LAYOUTS[self.layout](tensor)


@dataclass(frozen=True)
class Case:
    op: str
    args: tuple
    kwargs: dict
    dtype: torch.dtype
    tf32: bool
    is_portable: bool
    candidate: int
    """Zero for the planners' own choice."""
    grad_layout: str | None
    """None for a case without gradients."""
    non_finite: float | None
    """One element of the first operand."""
    seed: int


@st.composite
def sizes(draw, largest, smallest=1):
    """Spread over the orders of magnitude, and often at or beside a multiple of a vector or a tile."""
    top = min(2 ** draw(st.sampled_from(range(1, largest.bit_length() + 1))), largest)
    size = draw(st.sampled_from(range(top // 2, top + 1)))
    multiple, beside = draw(st.sampled_from([(8, 0), (1, 0), (64, 0), (8, 0), (1, 0), (32, 1), (32, -1)]))
    return max(size if size < multiple else size // multiple * multiple + beside, smallest)


layouts = st.sampled_from(["dense"] * 8 + ["transposed", "channels_last", *LAYOUTS])
values = st.sampled_from(["normal"] * 3 + list(VALUES))
batches = st.sampled_from([()] * 6 + [(3,), (2, 1), (1, 5), (0,)])


class Builder:
    def __init__(self, draw, trains):
        self.draw, self.trains = draw, trains
        # Where an argument that was computed lies within rounding of zero, ReLU's slope is chance.
        self.activations = [name for name in ACTIVATIONS if "relu" not in str(name) or not trains]

    def size(self, largest, smallest=1):
        return self.draw(sizes(largest, smallest))

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def activation(self):
        return self.pick(*self.activations)

    def data(self, *shape):
        return Operand(shape, self.draw(layouts), self.draw(values), 1.0)

    def weight(self, *shape, terms=1):
        layout = self.draw(layouts.filter(lambda name: name != "broadcast"))
        return Operand(shape, layout, "normal", max(terms, 1) ** -0.5)

    def bias(self, size):
        return self.weight(size) if self.pick(True, True, False) else None

    def affine(self, channels):
        """Stock's backward fails on a bias without a weight."""
        weight = self.bias(channels)
        return weight, None if weight is None and self.trains else self.bias(channels)

    def elementwise(self):
        return self.data(*self.draw(batches), self.size(300), self.size(3000))

    def gelu(self):
        return (self.elementwise(), self.pick("none", "tanh")), {}

    def silu(self):
        return (self.elementwise(),), {}

    def gated_activation(self):
        gate = self.elementwise()
        return (gate, self.data(*gate.shape)), {"activation": self.pick(*ACTIVATIONS)}

    def product(self):
        smallest = self.pick(1, 1, 300)  # so that many are large enough for the persistent kernels
        m, n = (self.size(2000) + smallest - 1 for _ in range(2))
        return m, n, self.size(min(40_000, 20_000_000 // max(m, n))) + self.pick(smallest - 1, 0, -1)

    def matmul(self):
        m, n, k = self.product()
        batch = self.draw(batches)
        return (self.data(*batch, m, k), self.data(*self.pick((), batch), k, n)), {}

    def linear(self):
        m, n, k = self.product()
        args = self.data(*self.draw(batches), m, k), self.weight(n, k, terms=k), self.bias(n)
        return args, {"activation": self.activation(), "scale": self.pick(1.0, 1.0, -0.5)}

    def gated_linear(self):
        m, n, k = self.product()
        weights = self.weight(n, k, terms=k), self.weight(n, k, terms=k)
        return (self.data(m, k), *weights, self.bias(n), self.bias(n)), {"activation": self.activation()}

    def around_norm(self):
        before = self.pick(None, None, "gelu", "gelu_tanh", "silu")
        return {"eps": self.pick(1e-5, 1e-3), "pre_activation": before, "activation": self.activation()}

    def group_norm(self):
        groups, axes = self.size(32), self.pick(2, 2, 1, 0, 3)
        image = [self.size((0, 20_000, 140, 24)[axes]) for _ in range(axes)]
        pixels = torch.Size(image).numel()
        channels = groups * self.size(
            max(min(400, 2_000_000 // (groups * pixels)), 1), 1 if pixels >= 8 else 8
        )
        x = self.data(self.size(max(min(300, 4_000_000 // (channels * pixels)), 1)), channels, *image)
        return (x, groups, *self.affine(channels)), self.around_norm()

    def instance_norm(self):
        image = [self.size(largest, 3) for largest in self.pick((20_000,), (140, 140), (24, 24, 24))]
        channels = self.size(max(min(400, 2_000_000 // math.prod(image)), 1))
        x = self.data(
            self.size(max(min(300, 4_000_000 // (channels * math.prod(image))), 1)), channels, *image
        )
        return (x, *self.affine(channels), self.pick(1e-5, 1e-3)), {"activation": self.activation()}

    def axis(self, largest, is_transposed):
        size, kernel, stride = self.size(largest), self.pick(4, 3, 2, 1, 5), self.pick(2, 2, 1, 3, 4)
        dilation, padding = self.pick(1, 1, 1, 1, 2, 3), self.pick(0, 1, 2)
        reach = (kernel - 1) * dilation
        if not is_transposed:
            return max(size, reach + 1 - 2 * padding), kernel, self.pick(stride, 1), padding, 0, dilation
        padding = min(padding, ((size - 1) * stride + reach) // 2)
        return size, kernel, stride, padding, self.pick(0, 0, max(stride, dilation) - 1), dilation

    def convolution(self, count, is_transposed, multiple=1):
        axes = [self.axis((1500, 48, 14)[count - 1], is_transposed) for _ in range(count)]
        if self.pick(False, False, False, True):  # as Hopper reads in place
            step = 1 if is_transposed else self.pick(1, 2)
            axes = [(size + 8, taps, step, 1, 0, 1) for size, taps, *_ in axes[:-1]]
            axes.append((8 * self.size(12), 3, step, self.pick(1, 1, 0, 2), 0, 1))
        image, kernel, stride, padding, output_padding, dilation = zip(*axes, strict=True)
        groups, inputs = self.pick(1, 1, 1, 1, 2, 5), self.size(160)
        outputs = multiple * self.size(160 // multiple)
        samples = self.size(max(min(200, 400_000 // (groups * max(inputs, outputs) * math.prod(image))), 1))
        if is_transposed:
            weight = self.weight(groups * inputs, outputs, *kernel, terms=inputs * kernel[0])
        else:
            weight = self.weight(groups * outputs, inputs, *kernel, terms=inputs * math.prod(kernel))
        tensors = self.data(samples, groups * inputs, *image), weight, self.bias(groups * outputs)
        rest = (output_padding, groups, dilation) if is_transposed else (dilation, groups)
        return (*tensors, stride, padding, *rest), {"activation": self.activation()}

    conv1d, conv2d = partialmethod(convolution, 1, False), partialmethod(convolution, 2, False)
    conv_transpose1d, conv_transpose2d = (
        partialmethod(convolution, 1, True),
        partialmethod(convolution, 2, True),
    )

    conv3d, conv_transpose3d = partialmethod(convolution, 3, False), partialmethod(convolution, 3, True)

    def conv_transpose2d_group_norm(self):
        groups = self.pick(8, 1, 2, 4)
        args, _ = self.conv_transpose2d(max(2 * groups, 8) * 2)
        weight, bias = self.affine(args[1].shape[1] * args[6])
        return args, {"num_groups": groups, "norm_weight": weight, "norm_bias": bias, **self.around_norm()}

    def rnn_cell(self):
        batch, features, width = self.size(300), self.size(1500), self.size(1500)
        weights = self.weight(width, features, terms=features), self.weight(width, width, terms=width)
        args = (
            self.data(batch, features),
            self.data(batch, width),
            *weights,
            self.bias(width),
            self.bias(width),
        )
        return args, {"nonlinearity": self.pick("tanh", "relu") if not self.trains else "tanh"}

    def vanilla_rnn(self):
        steps = self.pick((), (self.size(12),), (self.size(12),))
        batch, features, width, outputs = self.size(200), self.size(500), self.size(1200), self.size(500)
        i2h = self.weight(width, features + width, terms=2 * (features + width)), self.bias(width)
        h2o = self.weight(outputs, width, terms=width), self.bias(outputs)
        return (self.data(*steps, batch, features), self.data(batch, width), *i2h, *h2o), {}


@st.composite
def cases(draw, op):
    grad_layout = draw(st.none() | layouts)
    args, kwargs = getattr(Builder(draw, grad_layout is not None), op)()
    dtype = draw(st.sampled_from([torch.float32, torch.float32, torch.float16, torch.bfloat16]))
    non_finite = (
        None if grad_layout else draw(st.sampled_from([None] * 7 + [torch.nan, torch.inf, -torch.inf]))
    )
    tf32, is_portable = draw(st.booleans()), draw(st.sampled_from([False, False, True]))
    candidate, seed = draw(st.sampled_from([0] * 128 + list(range(1, 257)))), draw(st.integers(0, 2**31))
    return Case(op, args, kwargs, dtype, tf32, is_portable, candidate, grad_layout, non_finite, seed)
