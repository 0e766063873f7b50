import fusewright as fw
import pytest
import torch
from fusewright import _accuracy, _reference
from support import (
    ACTIVATIONS,
    NON_FINITE,
    at_offset,
    gradients,
    randn,
    run,
    verify,
    verify_gradients,
    with_gaps,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel_set")]

SHAPES = [
    ((40, 24), 4),
    ((2, 8, 5, 7), 2),
    ((2, 8, 3, 5, 7), 4),
    ((3, 12, 9, 9), 4),
    ((2, 320, 16, 16), 32),
    ((2, 80, 33, 31), 2),
    ((4, 16, 1000), 16),
    ((1, 32, 200, 200), 4),
    ((1, 6, 301, 303), 1),
    ((3000, 8, 2, 2), 4),
    ((2, 2056, 3, 3), 2),
    ((64, 64, 66, 66), 8),
    ((2, 1200, 30, 30), 3),
    ((2, 320, 64, 64), 32),
    ((1, 128, 160, 160), 32),
    ((5, 700), 1),
    ((3000, 512, 1, 1), 32),
    ((3, 80_000), 2),
    ((2, 1_200_000), 2),
    ((0, 8, 4, 4), 2),
]


@pytest.fixture(params=[False, True], ids=["contiguous", "channels_last"])
def lay_out(request):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if request.param else {}
    return lambda x: x.contiguous(memory_format=formats.get(x.ndim, torch.contiguous_format))


@pytest.mark.parametrize(("shape", "groups"), SHAPES, ids=str)
def test_shapes(shape, groups, lay_out, dtype):
    x = lay_out(randn(*shape, dtype=dtype) + 0.5)
    verify("group_norm", x, groups, randn(shape[1], dtype=dtype), randn(shape[1], dtype=dtype))
    assert x.numel() == 0 or fw.group_norm(x, groups).stride() == x.stride()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("position", ["pre_activation", "activation"])
def test_activations(position, activation, lay_out, dtype):
    verify("group_norm", lay_out(randn(3, 24, 10, 12, dtype=dtype)), 3, eps=1e-6, **{position: activation})


def test_one_value_a_group_gives_the_bias(dtype):
    weight, bias = randn(8, dtype=dtype), randn(8, dtype=dtype)
    assert torch.equal(run("group_norm", randn(50, 8, dtype=dtype), 8, weight, bias)[0], bias.expand(50, 8))


@pytest.mark.parametrize("shape", [(2, 8, 64, 64), (1, 8, 500, 500)], ids=str)
def test_variance_does_not_cancel(shape, lay_out):
    x = lay_out(100 + 0.01 * randn(*shape))
    verify("group_norm", x, 2)
    assert (fw.group_norm(x, 2) - _reference.group_norm(x.double(), 2)).abs().max() < 1e-5


def test_an_outlier_first_does_not_spoil_the_mean(lay_out):
    x = randn(2, 8, 300, 300)
    x[:, :, 0, 0] = 1e4
    verify("group_norm", lay_out(x), 2)


@pytest.mark.parametrize("value", NON_FINITE)
def test_non_finite_values_stay_in_their_group(value, lay_out, dtype):
    x = randn(3, 12, 9, 9, dtype=dtype)
    x[1, 5, -1, -1] = value
    verify("group_norm", lay_out(x), 4)


@pytest.mark.parametrize(
    "scatter", [lambda t: at_offset(t, 1), lambda t: at_offset(t, 3), with_gaps], ids=["1", "3", "gaps"]
)
def test_every_argument_misaligned(scatter, dtype):
    x, weight, bias = (scatter(randn(*shape, dtype=dtype)) for shape in ((3, 16, 8, 8), (16,), (16,)))
    verify("group_norm", x, 4, weight, bias)
    verify("group_norm", x, 4, None, bias)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_float32_parameters_beside_16_bit_input(dtype, lay_out):
    x, weight, bias = lay_out(randn(3, 16, 8, 8, dtype=dtype)), randn(16), randn(16)
    stock = _reference.group_norm(x.float(), 4, weight, bias).to(dtype)
    reference = _reference.group_norm(x.double(), 4, weight.double(), bias.double())
    _accuracy.assert_accurate(run("group_norm", x, 4, weight, bias)[0], stock, reference)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 320, 5, 7), 32),
        ((2, 320, 3, 5, 7), 8),
        ((300, 320), 4),
        ((40_001, 320), 32),
        ((1, 320, 96, 96), 1),
    ],
    ids=str,
)
def test_gradients(shape, groups, lay_out, dtype):
    args = lay_out(randn(*shape, dtype=dtype)), groups, randn(320, dtype=dtype), randn(320, dtype=dtype)
    with fw.strict():
        verify_gradients("group_norm", *args, pre_activation="gelu", activation="silu")


@pytest.mark.parametrize(("shape", "groups"), SHAPES, ids=str)
def test_input_gradients(shape, groups, lay_out, dtype):
    with fw.strict():
        verify_gradients(
            "group_norm", lay_out(randn(*shape, dtype=dtype) + 0.5), groups, activation="gelu_tanh"
        )


@pytest.mark.parametrize("shape", [(2, 320, 16, 16), (500, 320)], ids=str)
def test_gradients_do_not_cancel(shape, lay_out):
    with fw.strict():
        verify_gradients("group_norm", lay_out(100 + 0.01 * randn(*shape)), 2, randn(320), randn(320))


@pytest.mark.parametrize("trained", range(3), ids=["input", "weight", "bias"])
@pytest.mark.parametrize("shape", [(3, 320, 6, 6), (50, 320)], ids=str)
def test_one_gradient_alone(shape, trained, lay_out):
    args = [lay_out(randn(*shape)), randn(320), randn(320)]

    def of_one(module):
        def function(tensor):
            x, weight, bias = (*args[:trained], tensor, *args[trained + 1 :])
            return module.group_norm(x, 8, weight, bias)

        return function

    ours, grads = gradients(of_one(fw), (args[trained],), {})
    torch.testing.assert_close(ours, gradients(of_one(_reference), (args[trained],), {}, grads)[0])


def test_huge_groups(lay_out):
    verify("group_norm", lay_out(randn(1, 32, 256, 256, 72)), 4)


@pytest.mark.usefixtures("much_memory")
def test_more_than_2_31_elements(lay_out):
    pattern = randn(1, 8, 1, 1024, dtype=torch.float16)
    with fw.strict():
        output = fw.group_norm(lay_out(pattern.expand(1, 8, 2**18 + 1, 1024)), 2)
    stock, reference = _reference.group_norm(pattern, 2), _reference.group_norm(pattern.double(), 2)
    for row in (0, 2**17, -1):
        _accuracy.assert_accurate(output[:, :, row].unsqueeze(2), stock, reference)


def test_the_gradients_with_a_bias_but_no_weight():
    """Stock's backward fails on this."""
    x, bias, grad = randn(4, 32, 9, 9), randn(32), randn(4, 32, 9, 9)
    alone, _ = gradients(fw.group_norm, (x, 4, None, bias), {}, [grad])
    with_ones, _ = gradients(fw.group_norm, (x, 4, torch.ones_like(bias), bias), {}, [grad])
    assert all(map(torch.equal, alone, with_ones[::2]))
