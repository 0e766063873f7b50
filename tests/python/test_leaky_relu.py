"""Its slope reaches every operation that takes an activation, forward and backward."""

import inspect

import fusewright as fw
import pytest
import torch
import torch.nn.functional as F
from fusewright import _accuracy, _reference
from support import OPERATIONS, randn, sample_call, verify_gradients

TAKERS = [op for op in OPERATIONS if "activation" in inspect.signature(getattr(fw, op)).parameters]


@pytest.mark.gpu
@pytest.mark.simulable
@pytest.mark.parametrize("slope", [0.2, -1.5])
@pytest.mark.parametrize("op", TAKERS)
def test_slopes(op, slope, monkeypatch):
    monkeypatch.setitem(_reference.ACTIVATIONS, "leaky_relu", lambda x: F.leaky_relu(x, slope))
    args, kwargs = sample_call(op, batch=2)
    kwargs |= {
        name: "leaky_relu"
        for name in ("activation", "pre_activation")
        if name == "activation" or name in kwargs
    }

    def ours(*args, **kwargs):
        return getattr(fw, op)(*args, **kwargs, negative_slope=slope)

    wide = _accuracy.in_float64((args, kwargs))
    with fw.strict(), _accuracy.tf32_flags(matmul=False, convolution=False):
        stock = getattr(_reference, op)
        _accuracy.assert_accurate(ours(*args, **kwargs), stock(*args, **kwargs), stock(*wide[0], **wide[1]))
        verify_gradients(op, *args, **kwargs, function=ours)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_follows_its_slope(dynamic, device):
    torch.compiler.reset()
    x, weight = randn(4, 8, device=device), randn(8, 8, device=device)

    @torch.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    def layer(slope):
        return fw.linear(x, weight, activation="leaky_relu", negative_slope=slope)

    for slope in (0.1, 0.2, 0.3):
        torch.testing.assert_close(layer(slope), F.leaky_relu(F.linear(x, weight), slope))


def test_a_swapped_model_follows_a_new_slope(device):
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LeakyReLU(0.2)).to(device),
        randn(4, 8, device=device),
    )
    assert fw.swap(model).fused
    for model[1].negative_slope in (0.2, 0.5):
        torch.testing.assert_close(model(x), model[1](model[0](x)))
