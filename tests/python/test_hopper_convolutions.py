"""Hopper's convolutions that take only some layers: in place, or with the x axis stacked."""

import fusewright as fw
import pytest
import torch
import torch.nn.functional as F
from fusewright import _accuracy
from fusewright._accuracy import in_float64, tf32_flags
from fusewright._steering import forced_candidate, listed_candidates
from fusewright.ops._conv import CONVOLUTIONS
from support import NON_FINITE, randn, unit_for, verify, with_gaps
from test_conv import GEOMETRY

pytestmark = [pytest.mark.gpu, pytest.mark.simulable, pytest.mark.usefixtures("hopper")]

# name: (function, input shape, output channels, kernel, keyword arguments)
DIRECT = {
    "same": ("conv2d", (2, 24, 13, 24), 72, (3, 3), {"padding": 1}),
    "many_tiles": ("conv2d", (9, 8, 20, 56), 8, (3, 3), {"padding": 1}),
    "valid": ("conv2d", (2, 19, 11, 16), 20, (3, 3), {}),
    "padded_past_the_taps": ("conv2d", (2, 16, 5, 8), 36, (2, 3), {"padding": (3, 11)}),
    "tall": ("conv2d", (2, 16, 17, 8), 12, (5, 3), {"dilation": (2, 1), "padding": (4, 1)}),
    "grouped": ("conv2d", (2, 32, 6, 16), 40, (3, 3), {"padding": 1, "groups": 2}),
    "signal": ("conv1d", (2, 16, 504), 20, (3,), {"padding": 1}),
    "volume": ("conv3d", (2, 16, 4, 5, 8), 24, (3, 3, 3), {"padding": 1, "dilation": (2, 1, 1)}),
    "halved": ("conv2d", (2, 24, 19, 40), 136, (3, 3), {"stride": 2, "padding": 1}),
    "halved_oddly": (
        "conv2d",
        (2, 16, 9, 16),
        40,
        (2, 3),
        {"stride": (1, 2), "padding": (0, 3), "dilation": (3, 1)},
    ),
    "halved_volume": ("conv3d", (2, 16, 7, 6, 16), 24, (3, 3, 3), {"stride": 2, "padding": 1}),
    "transposed": ("conv_transpose2d", (2, 16, 9, 16), 40, (3, 3), {}),
    "cropped": ("conv_transpose2d", (2, 16, 9, 24), 16, (3, 3), {"padding": (1, 4)}),
    "transposed_volume": ("conv_transpose3d", (1, 16, 3, 6, 8), 36, (2, 3, 3), {"padding": (0, 1, 1)}),
}
STACKED = {
    "stem": ("conv2d", (2, 3, 21, 26), 72, (7, 7), {"stride": 2, "padding": 3}),
    "grey": ("conv2d", (3, 1, 9, 30), 20, (3, 11), {"dilation": 2, "padding": (1, 25)}),
    "patches": ("conv2d", (2, 8, 8, 45), 40, (4, 9), {"stride": (4, 9), "groups": 2}),
    "scan": ("conv3d", (2, 2, 5, 6, 7), 24, (3, 3, 3), {"padding": 1}),
    "vocoder": ("conv_transpose1d", (3, 24, 101), 20, (16,), {"stride": 8, "padding": 4}),
    "uneven": (
        "conv_transpose1d",
        (2, 16, 30),
        18,
        (24,),
        {"stride": 8, "padding": 13, "output_padding": 7, "groups": 2},
    ),
    "magnifier": ("conv_transpose2d", (2, 16, 5, 7), 20, (3, 8), {"stride": (2, 8), "output_padding": 1}),
}
LAYERS = DIRECT | STACKED


@pytest.fixture
def dtype(arithmetic):
    return arithmetic


def layer(name, dtype):
    op, shape, out_channels, kernel, options = LAYERS[name]
    if name in STACKED and "transpose" in op and dtype != torch.float32:
        pytest.skip("only float32 stacks its phases")
    if name == "stem" and dtype == torch.float32 and not unit_for(op, dtype):
        options = options | {"stride": (1, 2)}  # split float32 cannot skip the taps that a phase lacks
    groups = options.get("groups", 1)
    channels = (shape[1], out_channels // groups) if "transpose" in op else (out_channels, shape[1] // groups)
    weight = randn(*channels, *kernel, dtype=dtype, scale=(3 * shape[1] / groups) ** -0.5)
    return op, [randn(*shape, dtype=dtype), weight, randn(out_channels, dtype=dtype)], options


def route_of(name):
    return "conv_sm90_direct" if name in DIRECT else "conv_sm90_stacked"


def with_each_tile(name, call):
    """Contexts in which `call()` takes the layer's route."""
    with listed_candidates() as candidates, fw.strict():
        call()
    numbers = [candidate.number for candidate in candidates if candidate.route == route_of(name)]
    assert numbers
    return map(forced_candidate, numbers)


def verify_each_tile(name, *args, **options):
    op = LAYERS[name][0]
    for tile in with_each_tile(name, lambda: getattr(fw, op)(*args, **options)):
        with tile:
            assert verify(op, *args, **options, reference_device="cpu") == route_of(name)


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, dtype):
    _, args, options = layer(name, dtype)
    verify_each_tile(name, *args, **options, activation="gelu")


@pytest.mark.parametrize("arrange", [with_gaps, lambda t: t.contiguous(memory_format=torch.channels_last)])
def test_a_stem_in_other_layouts(arrange, dtype):
    _, (x, weight, bias), options = layer("stem", dtype)
    verify_each_tile("stem", arrange(x), arrange(weight), bias, **options)


@pytest.mark.parametrize("width", [12, 21])
def test_rows_that_are_part_of_wider_ones(width, dtype):
    _, (x, *parameters), options = layer("same", dtype)
    x[..., width:] = x[:, 17:] = torch.nan
    verify_each_tile("same", x[:, :17, :, :width], parameters[0][:, :17], **options)


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("argument", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize(
    "name", ["valid", "halved_volume", "transposed", "transposed_volume", "patches", "vocoder", "magnifier"]
)
def test_non_finite_values_stay_in_place(name, argument, value, dtype):
    _, args, options = layer(name, dtype)
    args[argument].view(-1)[-1 if value > 0 else 0] = value
    verify_each_tile(name, *args, **options)


@pytest.mark.parametrize(
    ("of_input", "of_weight"), [(1e-41, 1e30), (1e30, 1e-40), (5e37, 1e-30), (1e-19, 1e-17)]
)
def test_values_too_small_or_large_to_split(of_input, of_weight):
    _, (x, weight, _), options = layer("valid", torch.float32)
    with tf32_flags(matmul=False, convolution=False):
        verify_each_tile("valid", x * of_input, weight * of_weight, **options)


@pytest.mark.parametrize(
    "name",
    [
        "same",
        "many_tiles",
        "valid",
        "grouped",
        "volume",
        "halved",
        "halved_oddly",
        "transposed",
        "scan",
        "vocoder",
    ],
)
def test_with_a_norm(name, dtype):
    op, args, options = layer(name, dtype)
    geometry = [options.get(*each) for each in GEOMETRY.items()]

    def ours():
        return CONVOLUTIONS[op].convolve_and_normalize(
            (*args, *geometry), args[2], None, 4, 1e-5, "gelu", "silu"
        )

    def stock(x, weight, bias):
        return F.silu(F.group_norm(F.gelu(getattr(F, op)(x, weight, bias, **options)), 4, bias))

    for tile in with_each_tile(name, ours):
        with tile, fw.strict(), _accuracy.poisoned_memory():
            found = ours()
        _accuracy.assert_accurate(found, stock(*args), stock(*in_float64(args)), unit=unit_for(op, dtype))


@pytest.mark.parametrize("name", ["same", "grouped", "volume", "halved", "scan"])
def test_with_a_batch_norm_and_a_residual(name, dtype):
    op, (x, weight, bias), options = layer(name, dtype)
    geometry = [options.get(*each) for each in GEOMETRY.items()]
    norm = torch.randn_like(bias), torch.rand_like(bias) + 0.1, torch.randn_like(bias), torch.randn_like(bias)
    args = x, weight, bias, torch.randn_like(getattr(F, op)(x, weight, **options)), *norm

    def ours():
        return CONVOLUTIONS[op].convolve_with_shortcut((*args[:3], *geometry), args[3:], 1e-3, "relu")

    def stock(x, weight, bias, residual, *norm):
        return (F.batch_norm(getattr(F, op)(x, weight, bias, **options), *norm, eps=1e-3) + residual).relu()

    for tile in with_each_tile(name, ours):
        with tile, fw.strict(), _accuracy.poisoned_memory():
            found = ours()
        _accuracy.assert_accurate(found, stock(*args), stock(*in_float64(args)), unit=unit_for(op, dtype))


@pytest.mark.parametrize("trains_weight", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_gradients_of_a_transposed_layer_on_every_route(trains_weight, dtype):
    x, weight = randn(2, 24, 6, 8, dtype=dtype), randn(24, 16, 3, 3, dtype=dtype, scale=0.1)
    options = {"stride": 2, "padding": 1, "output_padding": 1}

    def differentiate(module, x, given):
        leaves = [t.detach().requires_grad_() for t in (x, given)[: 1 + trains_weight]]
        output = module.conv_transpose2d(*[*leaves, given][:2], **options)
        return torch.autograd.grad(
            output, leaves, torch.arange(output.numel()).sin().half().to(output).view_as(output)
        )

    with listed_candidates() as candidates, fw.strict():
        differentiate(fw, x, weight)
    assert sum(any("kDirect" in name for name, *_ in c.terms) for c in candidates) > 0
    expected = differentiate(F, x, weight), differentiate(F, x.double(), weight.double())
    for number in {candidate.number for candidate in candidates}:
        with forced_candidate(number), fw.strict(), _accuracy.poisoned_memory():
            ours = differentiate(fw, x, weight)
        for results in zip(ours, *expected, strict=True):
            _accuracy.assert_accurate(*results, unit=unit_for("conv", dtype))
