"""All kinds of convolution but the transposed 2-D one, which test_conv_transpose.py has."""

import copy

import fusewright as fw
import pytest
import torch
import torch.nn.functional as F
from fusewright import _accuracy, _reference
from fusewright._accuracy import in_float64, tf32_flags
from fusewright._steering import tf32_at_any_size
from fusewright._swap import _leaves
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
from torch import nn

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
    "atrous": ("conv2d", (2, 16, 15, 14), 24, (3, 3), {"dilation": (4, 2), "padding": (4, 1)}),
    "volume": ("conv3d", (2, 16, 5, 6, 7), 24, (3, 3, 3), {"padding": 1}),
    "halved_volume": ("conv3d", (2, 16, 7, 8, 9), 24, (3, 3, 3), {"stride": 2, "padding": 1}),
    "odd_volume": (
        "conv3d",
        (2, 18, 9, 6, 7),
        20,
        (2, 3, 1),
        {"stride": (2, 1, 3), "dilation": (3, 1, 1), "padding": (2, 0, 1), "groups": 2},
    ),
    "depthwise_volume": ("conv3d", (2, 12, 5, 6, 7), 12, (3, 3, 3), {"padding": 1, "groups": 12}),
    "doubled_volume": ("conv_transpose3d", (2, 24, 3, 4, 5), 16, (2, 2, 2), {"stride": 2}),
    "k3_volume": (
        "conv_transpose3d",
        (2, 16, 3, 4, 5),
        24,
        (3, 3, 3),
        {"stride": 2, "padding": 1, "output_padding": 1},
    ),
    "sparse_volume": (
        "conv_transpose3d",
        (2, 16, 4, 3, 5),
        16,
        (2, 3, 4),
        {"stride": (3, 1, 2), "dilation": (1, 2, 1)},
    ),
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
GEOMETRY = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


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
    if x.ndim > 3 and (
        DEVICE == "cuda" or (x.ndim == 4 and name != "dilated")
    ):  # the CPU's rules differ for those
        assert output.stride() == getattr(_reference, op)(lay_out(x), weight, **options).stride()


@pytest.mark.parametrize("route", ["conv_sm80.*", "conv_sm90"])
@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("argument", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize("name", ["k3", "k3s2", "atrous", "volume", "halved_volume", "k3_volume"])
def test_non_finite_values_stay_in_place(name, argument, value, route):
    op, args, options = layer(name, torch.float16)
    args[argument].view(-1)[-1] = value
    if route == "conv_sm90" and DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    with on_route(route, lambda: getattr(fw, op)(*args, **options)):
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
@pytest.mark.parametrize("name", ["k3", "k3s2", "audio", "vocoder", "volume", "k3_volume"])
def test_with_a_norm(name, dtype):
    op, (x, weight, bias), options = layer(name, dtype)
    geometry = [options.get(*each) for each in GEOMETRY.items()]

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


@pytest.mark.parametrize("name", ["k3s2", "audio", "vocoder", "volume", "k3_volume"])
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


@pytest.mark.parametrize("name", ["k3", "k4s2", "atrous", "audio", "volume", "doubled_volume", "k3_volume"])
@pytest.mark.parametrize("scale", [1, 1e-38])
def test_exact_float32_on_hoppers_planes(name, scale):
    op, (x, weight, _), options = layer(name)
    if DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    args = x * scale, weight * min(1 / scale, 1e30)
    with (
        tf32_flags(matmul=False, convolution=False),
        on_route("conv_sm90", lambda: getattr(fw, op)(*args, **options)),
    ):
        verify(op, *args, **options)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_swapped_block_gathers_its_instance_norms_moments(in_place, monkeypatch):
    monkeypatch.setattr(_leaves, "suits_kernels", lambda weight: True)
    stock = nn.Sequential(
        nn.Conv3d(16, 24, 3, 1, 1), nn.InstanceNorm3d(24, affine=True), nn.LeakyReLU(0.2, in_place)
    ).to(DEVICE)
    fw.swap(ours := copy.deepcopy(stock))
    x = randn(2, 16, 8, 9, 10)
    with torch.no_grad():
        with fw.strict(), fw.record() as calls, _accuracy.poisoned_memory():
            output = ours(x)
        assert [call.op for call in calls] == ["conv3d_group_norm"]
        _accuracy.assert_accurate(output, stock(x), stock.double()(x.double()), unit=_accuracy.TF32_UNIT)


@pytest.mark.usefixtures("kernel_set")
@pytest.mark.parametrize("lay_out", [torch.clone, channels_last])
@pytest.mark.parametrize("name", ["k3", "k3s2", "grouped", "depthwise", "vocoder", "k3_volume"])
def test_with_a_batch_norm_and_a_residual(name, lay_out, dtype):
    op, (x, weight, bias), options = layer(name, dtype)
    geometry = [options.get(*each) for each in GEOMETRY.items()]
    residual = torch.randn_like(getattr(F, op)(x, weight, **options))
    norm = torch.randn_like(bias), torch.rand_like(bias) + 0.1, torch.randn_like(bias), torch.randn_like(bias)

    def stock(x, weight, bias, residual, *norm):
        return (F.batch_norm(getattr(F, op)(x, weight, bias, **options), *norm, eps=1e-3) + residual).relu()

    args = lay_out(x), weight, bias, residual, *norm
    with fw.strict(), _accuracy.poisoned_memory():
        ours = CONVOLUTIONS[op].convolve_with_shortcut((*args[:3], *geometry), args[3:], 1e-3, "relu")
    _accuracy.assert_accurate(ours, stock(*args), stock(*in_float64(args)), unit=unit_for(op, dtype))


@pytest.mark.parametrize("value", [1.0, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "name",
    [
        "k3",
        "k3s2",
        "k4s2",
        "pointwise",
        "stem",
        "grouped",
        "atrous",
        "audio",
        "vocoder",
        "volume",
        "halved_volume",
        "k3_volume",
    ],
)
def test_the_weights_gradient_on_wgmma(name, dtype, value):
    """Whole numbers, whose sums are exact. An infinity at the edge must stay out of the taps that miss it."""
    op, (x, weight, _), options = layer(name, dtype)
    x, grad = (torch.randint_like(t, -2, 3) for t in (x, getattr(F, op)(x, weight, **options)))
    (grad if "transpose" in op else x).view(-1)[-1] = value

    def differentiate(function, *tensors):
        return torch.autograd.grad(
            function(tensors[0], tensors[1].requires_grad_(), **options), tensors[1], tensors[2]
        )[0]

    if DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    expected = differentiate(getattr(F, op), *(t.double().cpu() for t in (x, weight, grad))).to(dtype)
    with (
        on_route(".*correlation", lambda: differentiate(getattr(fw, op), x, weight, grad)),
        fw.strict(),
        _accuracy.poisoned_memory(),
    ):
        found = differentiate(getattr(fw, op), x, weight, grad)
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("route", "width"), [("conv_sm90_direct", 256), ("conv_sm90", 255), ("conv_sm80.*", 255)]
)
@pytest.mark.usefixtures("much_memory", "hopper")
def test_a_volume_of_more_than_2_31_elements(route, width):
    if DEVICE == "cpu":
        pytest.skip("the simulator would take days")
    pattern, weight = (
        randn(1, 16, 1, 256, width, dtype=torch.float16),
        randn(16, 16, 3, 3, 3, dtype=torch.float16),
    )
    x = pattern.expand(33, 16, 64, 256, width).contiguous()
    with on_route(route, lambda: fw.conv3d(x, weight, padding=1)), fw.strict():
        output = fw.conv3d(x, weight, padding=1)
    assert min(x.numel(), output.numel()) > 2**31
    few = x[:1, :, :3], weight
    stock, reference = (F.conv3d(*args, padding=1)[0] for args in (few, in_float64(few)))
    for sample in (0, -1):
        _accuracy.assert_accurate(output[sample, :, [0, 40, -1]], stock, reference)


@pytest.mark.gpu
@pytest.mark.simulable
@pytest.mark.parametrize("op", ["conv2d", "conv_transpose2d"])
def test_a_small_convolution_keeps_full_precision_though_tf32_is_allowed(op):
    def results(allows_tf32):
        with tf32_flags(matmul=False, convolution=allows_tf32), fw.strict():
            return getattr(fw, op)(*args), *gradients(getattr(fw, op), args, {}, [grad])[0]

    args = randn(2, 8, 6, 6), randn(8, 8, 4, 4)
    grad = torch.randn_like(getattr(_reference, op)(*args))
    assert not torch.equal(results(True)[0], results(False)[0])
    with tf32_at_any_size(False):
        assert all(map(torch.equal, results(True), results(False)))


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
@pytest.mark.parametrize("op", ["conv2d", "conv_transpose2d"])
def test_a_bounded_activation_does_not_magnify_the_error_of_tf32(op, activation):
    args = randn(2, 16, 9, 9, scale=8), randn(16, 16, 3, 3, scale=0.1)
    with tf32_flags(matmul=False, convolution=True), fw.strict():
        ours = getattr(fw, op)(*args, activation=activation)
    with tf32_flags(matmul=False, convolution=False):
        stock, reference = (
            getattr(_reference, op)(*a, activation=activation) for a in (args, in_float64(args))
        )
    _accuracy.assert_accurate(ours, stock, reference)


def hide_weight(layer, _):
    weight = layer.weight.detach() * 2
    del layer.weight
    layer.weight = weight


LAYER_CHANGES = {
    "none": lambda layer, patch: None,
    "stride": lambda layer, patch: patch.setattr(layer, "stride", (2, 1)),
    "mode": lambda layer, patch: patch.setattr(layer, "padding_mode", "reflect"),
    "weight": hide_weight,
    "helper": lambda layer, patch: patch.setattr(layer, "_conv_forward", lambda x, *_: x + 1),
    "helper of all": lambda _, patch: patch.setattr(nn.Conv2d, "_conv_forward", lambda _, x, *rest: x + 1),
    "forward": lambda _, patch: patch.setattr(nn.Conv2d, "forward", lambda _, x: x + 1),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("change", LAYER_CHANGES)
def test_a_layers_short_cut_gives_what_its_recorded_call_does(change, trains, monkeypatch):
    routes = set()
    for channels, kernel, side in ((16, 3, 16), (512, 1, 4)):
        layer = fw.nn.Conv2d(channels, channels, kernel, padding=kernel // 2, bias=kernel > 1, device=DEVICE)
        x = randn(2, channels, side, side)
        with monkeypatch.context() as patch, torch.set_grad_enabled(trains):
            LAYER_CHANGES[change](layer, patch)
            with fw.record() as calls:
                expected = layer(x)
            output = layer(x)
        assert torch.equal(output, expected)
        assert type(output.grad_fn) is type(expected.grad_fn)
        routes |= {call.route == "stock" for call in calls}
    assert change != "none" or routes == {False, True}
