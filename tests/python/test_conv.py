"""Ordinary convolutions, and those along one axis. test_conv_transpose.py has the transposed 2-D kind."""

import fusewright as fw
import pytest
import torch
import torch.nn.functional as F
from fusewright import _accuracy, _reference
from fusewright._accuracy import in_float64, tf32_flags
from fusewright.ops._conv import CONVOLUTIONS
from support import (
    DEVICE,
    NON_FINITE,
    at_offset,
    gradients,
    on_route,
    randn,
    unit_for,
    verify,
    verify_gradients,
    with_gaps,
)

pytestmark = [pytest.mark.gpu, pytest.mark.simulable]

# name: (function, input shape, output channels, kernel, keyword arguments)
LAYERS = {
    "k3": ("conv2d", (3, 24, 13, 15), 40, (3, 3), {"padding": 1}),
    "k3s2": ("conv2d", (2, 32, 18, 19), 72, (3, 3), {"stride": 2, "padding": 1}),
    "k4s2": ("conv2d", (2, 16, 17, 16), 24, (4, 4), {"stride": 2}),
    "pointwise": ("conv2d", (2, 40, 9, 9), 24, (1, 1), {}),
    "shortcut": ("conv2d", (2, 24, 14, 13), 24, (1, 1), {"stride": 2}),
    "stem": ("conv2d", (2, 3, 23, 22), 16, (7, 7), {"stride": 2, "padding": 3}),
    "patches": ("conv2d", (3, 3, 32, 34), 40, (16, 16), {"stride": 16}),
    "to_rgb": ("conv2d", (2, 24, 12, 12), 3, (3, 3), {"padding": 1}),
    "dilated": (
        "conv2d",
        (2, 18, 13, 17),
        21,
        (3, 2),
        {"stride": (2, 1), "dilation": (2, 4), "padding": (3, 1)},
    ),
    "padded_past_the_taps": ("conv2d", (2, 16, 5, 6), 20, (2, 3), {"padding": 4}),
    "grouped": ("conv2d", (2, 36, 9, 11), 45, (3, 4), {"groups": 3}),
    "depthwise": ("conv2d", (2, 36, 9, 11), 36, (3, 3), {"padding": 1, "groups": 36}),
    "same": ("conv2d", (2, 16, 9, 11), 16, (3, 4), {"padding": "same", "dilation": (2, 1)}),
    "valid": ("conv2d", (4, 16, 9, 11), 16, (3, 3), {"padding": "valid"}),
    "audio": ("conv1d", (2, 24, 150), 24, (7,), {"dilation": 3, "padding": 9}),
    "strided_audio": ("conv1d", (3, 16, 201), 32, (10,), {"stride": 5}),
    "vocoder": ("conv_transpose1d", (2, 32, 40), 16, (16,), {"stride": 8, "padding": 4}),
    "odd_vocoder": (
        "conv_transpose1d",
        (2, 20, 33),
        18,
        (5,),
        {"stride": 3, "output_padding": 2, "groups": 2},
    ),
}


def layer(name, dtype=torch.float32):
    op, shape, out_channels, kernel, options = LAYERS[name]
    groups = options.get("groups", 1)
    channels = (shape[1], out_channels // groups) if "transpose" in op else (out_channels, shape[1] // groups)
    weight = randn(*channels, *kernel, dtype=dtype, scale=(shape[1] / groups) ** -0.5)
    return op, [randn(*shape, dtype=dtype), weight, randn(out_channels, dtype=dtype)], options


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.fixture(params=["float32", "tf32", "float16", "bfloat16"])
def dtype(request):
    with tf32_flags(matmul=False, convolution=request.param == "tf32"):
        yield getattr(torch, request.param, torch.float32)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("name", LAYERS)
def test_layers_and_their_gradients(name, dtype):
    op, (x, weight, bias), options = layer(name, dtype)
    for lay_out in (torch.clone, channels_last):
        verify(op, lay_out(x), weight, bias, **options, activation="gelu")
        with fw.strict():
            verify_gradients(op, lay_out(x), weight, **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("lay_out", [torch.clone, channels_last])
@pytest.mark.parametrize("name", LAYERS)
def test_strides_and_the_biass_gradient(name, lay_out):
    op, (x, weight, bias), options = layer(name)
    with fw.strict():
        output = getattr(fw, op)(lay_out(x), weight, bias.requires_grad_(), **options)
        output.backward(grad := torch.randint_like(output, -2, 3))  # whose sums are exact
    assert torch.equal(bias.grad, grad.sum((0, *range(2, x.ndim))))
    if x.ndim > 3 and name != "dilated":  # the CPU's dilated kernel has a rule of its own
        assert output.stride() == getattr(_reference, op)(lay_out(x), weight, **options).stride()


@pytest.mark.parametrize("route", ["conv_sm80.*", "conv_sm90"])
@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("argument", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize("name", ["k3", "k3s2"])
def test_non_finite_values_stay_in_place(name, argument, value, route):
    op, args, options = layer(name, torch.float16)
    args[argument][-1, -1, -1, -1] = value
    if route == "conv_sm90" and DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with on_route(route, lambda: fw.conv2d(*args, **options)):
        verify(op, *args, **options, reference_device="cpu")


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("place", [(1, 2, 4, 5), (0, 0, 0, 0)], ids=["inside", "corner"])
@pytest.mark.parametrize("name", ["k3", "k3s2"])
def test_a_non_finite_gradient_stays_in_place(name, place):
    _, (x, weight, _), options = layer(name)
    grad = torch.randn_like(F.conv2d(x, weight, **options))
    grad[place] = torch.inf
    with fw.strict():
        ours, _ = gradients(fw.conv2d, (x, weight), options, [grad])
    reference, _ = gradients(F.conv2d, (x.double().cpu(), weight.double().cpu()), options, [grad.cpu()])
    assert all(torch.equal(a.isfinite().cpu(), b.isfinite()) for a, b in zip(ours, reference, strict=True))


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize(("scale_x", "scale_weight"), [(1e-38, 1e30), (1e30, 1e-38), (1e36, 1e-30)])
def test_values_too_small_or_large_to_split(scale_x, scale_weight):
    op, (x, weight, _), options = layer("k3")
    with tf32_flags(matmul=False, convolution=False):
        verify(op, x * scale_x, weight * scale_weight, **options)


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("scatter", [lambda t: at_offset(t, 1), with_gaps], ids=["offset", "gaps"])
@pytest.mark.parametrize("name", ["k3s2", "depthwise", "audio", "vocoder"])
def test_every_argument_misaligned(name, scatter):
    op, args, options = layer(name, torch.bfloat16)
    verify(op, *map(scatter, args), **options)


@pytest.mark.parametrize("name", ["k3", "audio", "vocoder"])
def test_unbatched_and_empty_input(name):
    op, (x, *parameters), options = layer(name)
    verify(op, x[0], *parameters, **options, activation="silu")
    with fw.strict():
        found, _ = gradients(getattr(fw, op), (x[:0], *parameters), options)
    assert [(t.shape, t.any().item()) for t in found] == [(t.shape, False) for t in (x[:0], *parameters)]


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("name", ["k3", "k3s2", "audio", "vocoder"])
def test_with_a_norm(name, dtype):
    op, (x, weight, bias), options = layer(name, dtype)
    geometry = [
        options.get(*each)
        for each in (("stride", 1), ("padding", 0), ("output_padding", 0), ("groups", 1), ("dilation", 1))
    ]

    def stock(x, weight, bias):
        return F.silu(F.group_norm(F.gelu(getattr(F, op)(x, weight, bias, **options)), 4, bias))

    with fw.strict(), _accuracy.poisoned_memory():
        ours = CONVOLUTIONS[op].convolve_and_normalize(
            (x, weight, bias, *geometry), bias, None, 4, 1e-5, "gelu", "silu"
        )
    args = x, weight, bias
    _accuracy.assert_accurate(ours, stock(*args), stock(*in_float64(args)), unit=unit_for(op, dtype))


def test_a_depthwise_layer_keeps_float32_where_stock_does():
    x, weight = randn(2, 4, 20, 20), randn(4 * 64, 1, 7, 7)
    with tf32_flags(matmul=True, convolution=True), fw.strict():
        ours = fw.conv2d(x, weight, groups=4)
    stock, reference = (F.conv2d(*args, groups=4) for args in ((x, weight), in_float64((x, weight))))
    assert _accuracy.assert_accurate(ours, stock, reference).ours < 1e-6


@pytest.mark.parametrize("name", ["k3s2", "audio"])
def test_ordinary_convolutions_are_stocks_by_default(name):
    """Also where the flags would keep a transposed one from stock."""
    op, args, options = layer(name)
    for flags in ({"enabled": True}, {"enabled": False}, {"enabled": True, "deterministic": True}):
        with torch.backends.cudnn.flags(**flags), fw.enabled(), fw.record() as calls:
            gradients(getattr(fw, op), args, options)
        assert {call.route for call in calls} == {"stock"}


@pytest.mark.parametrize("name", ["k3s2", "audio", "vocoder"])
def test_through_the_switch(name):
    op, args, options = layer(name)
    with fw.enabled(), fw.strict(), fw.record() as calls:
        ours, grads = gradients(getattr(F, op), args[:2], options)
    assert [call.op for call in calls if call.route != "stock"] == [
        "aten::convolution",
        "aten::convolution_backward",
    ]
    stock, reference = (
        gradients(getattr(F, op), each, options, grads)[0] for each in (args[:2], in_float64(args[:2]))
    )
    for results in zip(ours, stock, reference, strict=True):
        _accuracy.assert_accurate(*results, unit=unit_for(op, torch.float32))
