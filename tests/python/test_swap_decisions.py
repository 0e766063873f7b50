"""`swap` decides once how a site runs. Whatever the decision rests on must end it."""

import fusewright as fw
import pytest
import torch
import torch.nn.functional as F
from fusewright._swap import _decisions, _leaves
from support import on_an_h100
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.nn.utils import parametrize


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1.0

    def forward(self, x):
        return self.gain * F.silu(x)


fw.register_activation(Scaled, "silu")


@pytest.fixture(autouse=True)
def _on_a_described_card(monkeypatch):
    monkeypatch.setattr(_leaves, "suits_kernels", lambda weight: weight.dtype != torch.float64)
    with on_an_h100():
        yield


def swapped(activation):
    model = nn.Sequential(nn.Linear(8, 8, device="meta"), activation)
    fw.swap(model)
    return model


def fused_activation(model):
    fused = _decisions.fuse_chain(*model)
    return fused and fused.args[0].name


def test_layers_that_are_alike_share_one_decision(monkeypatch):
    first, second = swapped(nn.GELU()), swapped(nn.GELU())
    assert fused_activation(first) == "gelu"
    monkeypatch.setattr(_decisions, "_if_ready", lambda *args: pytest.fail("it was decided again"))
    assert fused_activation(first) == fused_activation(second) == "gelu"


CHANGES = {
    "forward hook": lambda model, _: model[0].register_forward_hook(print),
    "pre-hook": lambda model, _: model[1].register_forward_pre_hook(print),
    "backward hook": lambda model, _: model[0].register_full_backward_hook(print),
    "backward pre-hook": lambda model, _: model[1].register_full_backward_pre_hook(print),
    "own forward": lambda model, _: setattr(model[1], "forward", torch.sin),
    "patched class": lambda model, patch: patch.setattr(nn.Linear, "forward", print),
    "patched activation": lambda model, patch: patch.setattr(Scaled, "forward", lambda self, x: x),
    "reloaded code": lambda model, patch: patch.setattr(
        Scaled.forward, "__code__", (lambda self, x: x).__code__
    ),
    "patched function": lambda model, patch: patch.setattr(F, "linear", print),
    "setting": lambda model, _: setattr(model[1], "gain", 2.0),
    "float64": lambda model, _: model.double(),
    "parametrization": lambda model, _: parametrize.register_parametrization(model[0], "weight", nn.Tanh()),
    "another module": lambda model, _: model.__setitem__(1, Scaled()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_ends_a_decision(change, monkeypatch):
    model = swapped(Scaled())
    assert fused_activation(model) == fused_activation(model) == "silu"
    CHANGES[change](model, monkeypatch)
    assert fused_activation(model) is None


@pytest.mark.parametrize(
    "context", [save_on_cpu, lambda: nn.modules.module.register_module_forward_hook(print)]
)
def test_a_context_suspends_a_decision(context):
    model = swapped(nn.ReLU())
    assert fused_activation(model) == "relu"
    with context():
        assert fused_activation(model) is None
    assert fused_activation(model) == "relu"


def test_a_setting_of_torchs_own_activation_is_followed():
    model = swapped(nn.GELU())
    assert fused_activation(model) == "gelu"
    model[1].approximate = "tanh"
    assert fused_activation(model) == "gelu_tanh"


def test_an_activation_that_was_excluded_is_not_fused_for_its_like():
    assert fused_activation(swapped(nn.Tanh())) == "tanh"
    model = nn.Sequential(nn.Linear(8, 8, device="meta"), nn.Tanh())
    fw.swap(model, exclude=[model[1]])
    assert fused_activation(model) is None


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_ends_a_perceptrons_one_decision(change, monkeypatch):
    model = nn.Sequential(nn.Linear(8, 8), Scaled(), nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU()).to("meta")
    fw.swap(model)
    assert _decisions._perceptron_for(tuple(model)).weighted == (0, 2, 3)
    CHANGES[change](model, monkeypatch)
    assert _decisions._perceptron_for(tuple(model)) is None
