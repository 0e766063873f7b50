import copy

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy
from support import ACTIVATIONS, DEVICE, at_offset, randn, verify, verify_gradients, with_gaps
from torch import nn

pytestmark = [pytest.mark.gpu, pytest.mark.simulable]


@pytest.mark.parametrize("shape", [(2, 320, 7), (2, 6, 15, 17), (1, 3, 6, 40, 44)], ids=str)
@pytest.mark.parametrize("activation", [None, "silu", "tanh"])
def test_values_and_gradients(activation, shape, dtype):
    x, parameters = randn(*shape, dtype=dtype), randn(2, shape[1], dtype=dtype)
    verify("instance_norm", x, *parameters, activation=activation)
    with fw.strict():  # few channels' gradients are too few for a ratio of errors
        verify_gradients("instance_norm", x, *parameters[: 2 * (shape[1] > 300)], activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_float32_parameters_beside_16_bit_input(activation):
    x, parameters = randn(2, 320, 24, dtype=torch.bfloat16), randn(2, 320)
    verify("instance_norm", x, *parameters, activation=activation)
    with fw.strict():
        verify_gradients("instance_norm", x, *parameters, activation=activation)


@pytest.mark.parametrize(
    "lay_out", [with_gaps, lambda t: at_offset(t, 1), lambda t: t.to(memory_format=torch.channels_last)]
)
def test_any_layout_gives_stocks(lay_out):
    x = lay_out(randn(2, 8, 9, 10))
    verify("instance_norm", x)
    assert fw.instance_norm(x).stride() == nn.functional.instance_norm(x).stride()


def test_a_large_mean_does_not_cancel_the_variance():
    x = 100 + randn(2, 4, 64, 64, scale=0.01)
    verify("instance_norm", x)
    with fw.strict():
        verify_gradients("instance_norm", x)


def test_a_single_pixel_is_refused():
    for x in (randn(3, 4), randn(3, 4, 1, 1)):
        with pytest.raises(ValueError, match="more than 1 spatial element"):
            fw.instance_norm(x)


@pytest.mark.parametrize("momentum", [0.1, 1.0, None])
@pytest.mark.parametrize("shape", [(3, 6, 5, 7), (6, 5, 7)], ids=["batch", "unbatched"])
def test_running_statistics_are_stocks(shape, momentum):
    stock = nn.Sequential(nn.InstanceNorm2d(6, 1e-3, momentum, True, True), nn.SiLU()).to(DEVICE)
    fw.swap(ours := copy.deepcopy(stock))
    for is_training in (True, True, False):
        x = randn(*shape, scale=3) + 2
        with fw.record() as calls, _accuracy.poisoned_memory():
            output = ours.train(is_training)(x)
        assert any(call.route.startswith("group_norm") for call in calls) == is_training
        torch.testing.assert_close(output, stock.train(is_training)(x))
        torch.testing.assert_close(ours.state_dict(), stock.state_dict())
