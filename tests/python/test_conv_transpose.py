import random

import fusewright as fw
import pytest
import torch
from fusewright import _reference
from fusewright._accuracy import assert_accurate, in_float64, tf32_flags
from fusewright._steering import forced_candidate
from support import (
    ACTIVATIONS,
    NON_FINITE,
    at_offset,
    gradients,
    randn,
    unit_for,
    verify,
    verify_gradients,
    with_gaps,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel_set")]

# name: (input shape, output channels, kernel, keyword arguments)
LAYERS = {
    "k4s2": ((5, 32, 16, 16), 64, (4, 4), {"stride": 2}),
    "dcgan": ((8, 256, 8, 8), 128, (4, 4), {"stride": 2, "padding": 1}),
    "dcgan_first": ((16, 100, 1, 1), 200, (4, 4), {}),
    "to_rgb": ((2, 64, 20, 20), 3, (4, 4), {"stride": 2, "padding": 1}),
    "k3s2": ((3, 64, 17, 19), 64, (3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "k3s1": ((2, 24, 30, 33), 40, (3, 3), {}),
    "padded_past_the_taps": ((2, 16, 5, 6), 20, (4, 4), {"stride": 2, "output_padding": (0, 1)}),
    "sam": ((1, 256, 12, 12), 64, (2, 2), {"stride": 2}),
    "demucs": ((2, 48, 20, 9), 24, (8, 1), {"stride": (4, 1)}),
    "dilated": (
        (2, 18, 9, 11),
        21,
        (3, 2),
        {"stride": (2, 3), "dilation": (2, 4), "padding": (3, 1), "output_padding": (1, 3)},
    ),
    "grouped": ((2, 36, 9, 11), 45, (3, 4), {"stride": 2, "groups": 3}),
    "depthwise": ((2, 24, 9, 11), 48, (4, 4), {"stride": 2, "padding": 1, "groups": 24}),
    "one_output_a_group": ((2, 22, 9, 11), 22, (4, 3), {"stride": 2, "padding": 1, "groups": 22}),
    "three_inputs_to_one": ((2, 21, 9, 11), 7, (3, 3), {"stride": (1, 3), "dilation": 2, "groups": 7}),
    "stride_over_kernel": ((2, 16, 5, 6), 16, (2, 2), {"stride": 3}),
    "stride_far_over_kernel": ((2, 16, 5, 6), 16, (1, 1), {"stride": 9}),
    "cropped_to_one_row": ((40, 16, 2, 6), 16, (3, 4), {"stride": 2, "padding": (2, 1)}),
    "empty": ((0, 16, 5, 6), 16, (3, 3), {"stride": 2}),
}


def layer(shape, out_channels, kernel, options, dtype=torch.float32):
    groups = options.get("groups", 1)
    weight = randn(shape[1], out_channels // groups, *kernel, dtype=dtype, scale=(shape[1] / groups) ** -0.5)
    return [randn(*shape, dtype=dtype), weight, randn(out_channels, dtype=dtype)], options


def channels_last(x):
    return x.to(memory_format=torch.channels_last)


@pytest.mark.parametrize("lay_out", [torch.clone, channels_last])
@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, lay_out, dtype):
    (x, weight, bias), options = layer(*LAYERS[name], dtype)
    args = lay_out(x), weight, bias
    verify("conv_transpose2d", *args, **options)
    if x.numel() and x.shape[2:] != (1, 1):
        assert (
            fw.conv_transpose2d(*args, **options).stride()
            == _reference.conv_transpose2d(*args, **options).stride()
        )


@pytest.mark.parametrize("name", LAYERS)
def test_float32_accuracy_when_tf32_is_off(name):
    args, options = layer(*LAYERS[name])
    with tf32_flags(matmul=False, convolution=False):
        verify("conv_transpose2d", *args, **options)


@pytest.mark.parametrize("seed", range(30))
def test_random_geometry(seed):
    draw = random.Random(seed).randint
    groups = draw(1, 2)
    stride, dilation, kernel = ((draw(1, top), draw(1, top)) for top in (4, 3 if seed % 2 else 1, 6))
    output_padding = tuple(draw(0, max(pair) - 1) for pair in zip(stride, dilation, strict=True))
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": (draw(0, 2), draw(0, 2)),
        "output_padding": output_padding,
        "groups": groups,
    }
    args, _ = layer(
        (draw(1, 4), groups * draw(1, 40), draw(5, 12), draw(5, 12)), groups * draw(4, 70), kernel, options
    )
    with tf32_flags(matmul=False, convolution=False):
        verify("conv_transpose2d", *args, **options)


def test_a_channels_last_weight_sets_the_format():
    (x, weight, _), options = layer(*LAYERS["k3s2"])
    verify("conv_transpose2d", x, channels_last(weight), **options)
    assert fw.conv_transpose2d(x, channels_last(weight), **options).is_contiguous(
        memory_format=torch.channels_last
    )


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_unbatched_with_activations(activation, dtype):
    (x, weight, bias), options = layer(*LAYERS["k4s2"], dtype)
    verify("conv_transpose2d", x[0], weight, bias, **options, activation=activation)


@pytest.mark.parametrize("name", ["k4s2", "depthwise"])
@pytest.mark.parametrize(
    "scatter", [lambda t: at_offset(t, 1), lambda t: at_offset(t, 3), with_gaps], ids=["1", "3", "gaps"]
)
def test_every_argument_misaligned(scatter, name, dtype):
    (x, weight, bias), options = layer(*LAYERS[name], dtype)
    verify("conv_transpose2d", scatter(x), scatter(weight), scatter(bias), **options)
    verify("conv_transpose2d", scatter(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), weight, bias, **options)


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("argument", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize("name", ["k4s2", "k3s2", "grouped"])
def test_non_finite_values_stay_in_place(name, argument, value, dtype):
    args, options = layer(*LAYERS[name], dtype)
    args[argument][-1, -1, -1, -1] = value
    # On the CPU, because cuDNN multiplies its own padding.
    verify("conv_transpose2d", *args, **options, reference_device="cpu")


@pytest.mark.parametrize("lay_out", [torch.clone, channels_last])
@pytest.mark.parametrize(
    "activations", [{"pre_activation": "gelu"}, {"activation": "silu"}], ids=["before", "after"]
)
@pytest.mark.parametrize("name", ["k4s2", "dcgan", "k3s2", "k3s1", "depthwise", "empty"])
def test_with_group_norm(name, activations, lay_out, dtype):
    (x, weight, bias), options = layer(*LAYERS[name], dtype)
    norm = {"num_groups": 8, "norm_weight": torch.randn_like(bias), "norm_bias": torch.randn_like(bias)}
    verify("conv_transpose2d_group_norm", lay_out(x), weight, bias, **options, **norm, **activations)


@pytest.mark.parametrize("tf32", [False, True])
def test_a_large_bias_does_not_cancel_the_variance(tf32):
    (x, weight, bias), options = layer(*LAYERS["k4s2"])
    with tf32_flags(matmul=False, convolution=tf32):
        verify(
            "conv_transpose2d_group_norm",
            x,
            weight,
            torch.full_like(bias, 300),
            **options,
            num_groups=8,
            pre_activation="gelu",
        )


@pytest.mark.parametrize("lay_out", [torch.clone, channels_last])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients(name, lay_out, dtype):
    (x, weight, bias), options = layer(*LAYERS[name], dtype)
    with fw.strict():
        verify_gradients("conv_transpose2d", lay_out(x), weight, **options)

    # Whole numbers, because there are too few biases for a ratio of errors.
    for learns_weight in (False, True):
        leaves = weight.requires_grad_(learns_weight), bias.requires_grad_()
        with fw.strict():
            output = fw.conv_transpose2d(lay_out(x), *leaves, **options)
            output.backward(grad := torch.randint_like(output, -2, 3))
        assert torch.equal(bias.grad, grad.double().sum((0, 2, 3)).to(dtype))
        bias.grad = None


@pytest.mark.parametrize("name", LAYERS)
def test_float32_gradients_when_tf32_is_off(name):
    (x, weight, _), options = layer(*LAYERS[name])
    with tf32_flags(matmul=False, convolution=False), fw.strict():
        verify_gradients("conv_transpose2d", at_offset(x, 1), with_gaps(weight), **options, activation="silu")


@pytest.mark.parametrize(("scale_x", "scale_weight"), [(1e-38, 1e30), (1e30, 1e-38), (1e36, 1e-30)])
def test_values_too_small_or_large_to_split(scale_x, scale_weight):
    (x, weight, _), options = layer(*LAYERS["k3s1"])
    with tf32_flags(matmul=False, convolution=False):
        verify("conv_transpose2d", x[:1, :, :8] * scale_x, weight * scale_weight, **options)


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("name", ["k4s2", "k3s1", "demucs", "stride_over_kernel"])
def test_with_group_norm_on_larger_images(name, tf32):
    (samples, channels, *_), *rest = LAYERS[name]
    args, options = layer((samples, channels, 37, 41), *rest)
    with tf32_flags(matmul=False, convolution=tf32):
        verify(
            "conv_transpose2d_group_norm",
            *args,
            **options,
            num_groups=4,
            pre_activation="gelu",
            activation="tanh",
        )


@pytest.mark.parametrize("value", NON_FINITE)
def test_a_non_finite_gradient_stays_in_place(value):
    (x, weight, _), options = layer(*LAYERS["k3s2"])
    grad = torch.randn_like(_reference.conv_transpose2d(x, weight, **options))
    grad[1, 2, 7, 8] = value
    ours, reference = (
        gradients(module.conv_transpose2d, (x.to(device), weight.to(device)), options, [grad.to(device)])[0]
        for module, device in ((fw, "cuda"), (_reference, "cpu"))
    )
    assert all(torch.equal(a.isfinite().cpu(), b.isfinite()) for a, b in zip(ours, reference, strict=True))


@pytest.mark.parametrize("tf32", [False, True])
def test_a_weight_far_larger_than_the_input(tf32):
    args, options = layer((12, 1024, 8, 8), 500, (5, 5), {"stride": 2})
    with tf32_flags(matmul=False, convolution=tf32):
        verify("conv_transpose2d", *args, **options)


def peak_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = function()
    return result, torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("channels", [3, 64])
def test_inference_allocates_little_beside_its_output(channels, tf32):
    args, options = layer((1500 // channels, channels, 200, 200), 32, (3, 3), {"padding": 1})
    with tf32_flags(matmul=False, convolution=tf32):
        output, peak = peak_bytes(lambda: fw.conv_transpose2d_group_norm(*args, **options, num_groups=8))
        assert peak - output.nbytes <= 1.25 * args[0].nbytes + 32e6
        last = args[0][-1:], *args[1:]
        expected = (
            _reference.conv_transpose2d_group_norm(*each, **options, num_groups=8)
            for each in (last, in_float64(last))
        )
        assert_accurate(output[-1:], *expected, unit=unit_for("conv", torch.float32))


@forced_candidate(0)
def test_a_training_step_allocates_less_than_stock():
    args, options = layer((32, 32, 32, 32), 64, (4, 4), {"stride": 2})
    options = {**options, "num_groups": 8, "pre_activation": "gelu"}
    ours, stock = (
        peak_bytes(lambda m=module: gradients(m.conv_transpose2d_group_norm, args, options))[1]
        for module in (fw, _reference)
    )
    assert ours < stock


@pytest.mark.usefixtures("much_memory")
def test_more_than_2_31_outputs():
    args, options = layer((1, 8, 512, 512), 64, (2, 2), {"stride": 2}, torch.float16)
    x, weight, bias = (torch.randint_like(tensor, -4, 5) for tensor in args)  # whose sums are exact
    with fw.strict():
        output = fw.conv_transpose2d(x.expand(33, -1, -1, -1), weight, bias, **options)
        assert torch.equal(output[-1], fw.conv_transpose2d(x, weight, bias, **options)[0])
    verify("conv_transpose2d", x, weight, bias, **options)


@pytest.mark.usefixtures("much_memory")
def test_more_than_2_31_threads_of_the_direct_kernel():
    """A thread has one output here, so the last sample's are found by 64-bit divisions."""
    images = torch.randint(-4, 5, (3, 1, 1023, 1021), device="cuda").half()  # whose sums are exact
    weight = torch.randint(-4, 5, (1, 1, 2, 2), device="cuda").half().mT  # no product reads this layout
    with fw.strict(), fw.record() as calls:
        output = fw.conv_transpose2d(images.repeat(173, 1, 1, 1), weight, stride=2)
    assert calls[0].route == "conv_per_output"
    assert output[:-3].numel() > 2**31
    expected = torch.conv_transpose2d(images.double(), weight.double(), stride=2).half()
    assert all(torch.equal(part, expected) for part in output.split(3))
