"""A registered activation is computed for it only while nothing could make it another function."""

import copy
import pickle

import fusewright as fw
import pytest
import torch
from swap_models import Swish, operations
from torch import nn

SHARED_BETA = torch.ones(())


class Buffered(Swish):
    def __init__(self):
        nn.Module.__init__(self)
        self.register_buffer("beta", torch.ones(()))


class Global(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(SHARED_BETA * x)


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = {"beta": 1.0}

    def forward(self, x):
        return x * torch.sigmoid(self.config["beta"] * x)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * torch.sigmoid(x)


class Defaulting(nn.Module):
    scale = 1.0

    def forward(self, x):
        return self.scale * x * torch.sigmoid(getattr(self, "beta", 1.0) * x) * (1 if self.training else 2)


for kind in (Buffered, Global, Configured, Counting, Defaulting):
    fw.register_activation(kind, "silu")


@pytest.mark.parametrize("build", [Buffered, lambda: Swish(torch.ones(())), Global, Configured, Counting])
def test_state_that_could_change_unseen_is_left_alone(build):
    model = nn.Sequential(nn.Linear(16, 16), build())
    kind, attributes = type(model[1]), set(vars(model[1]))
    report = fw.swap(model)
    assert "state" in report.left["1"]
    assert not report.fused
    assert (type(model[1]), set(vars(model[1]))) == (kind, attributes)


CHANGES = {
    "attribute": (Swish, lambda module: setattr(module, "beta", 1.702)),
    "tensor": (Swish, lambda module: setattr(module, "beta", torch.tensor(1.702))),
    "new_attribute": (Defaulting, lambda module: setattr(module, "beta", 1.702)),
    "new_buffer": (Defaulting, lambda module: module.register_buffer("beta", torch.tensor(1.702))),
    "shadowed": (Defaulting, lambda module: setattr(module, "scale", 2.0)),
    "mode": (Defaulting, nn.Module.eval),
}


@pytest.mark.parametrize("duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_counts(change, duplicate, device):
    kind, alter = CHANGES[change]
    model = nn.Sequential(nn.Linear(16, 16), kind(), kind()).to(device)
    stock, x = copy.deepcopy(model), torch.randn(5, 16, device=device)
    assert fw.swap(model).fused
    assert operations(duplicate(model), x) == ["linear", "activation"]
    for module in (*model[1:], *stock[1:]):
        alter(module)
    torch.testing.assert_close(duplicate(model)(x), stock(x))


def test_a_compiled_model_sees_a_later_change(device):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(16, 16), Swish()).to(device)
    stock, x = copy.deepcopy(model), torch.randn(5, 16, device=device)
    fw.swap(model)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for beta in (1.0, 1.702):
        model[1].beta = stock[1].beta = beta
        torch.testing.assert_close(compiled(x), stock(x))


def test_a_buffer_loaded_into_a_model_that_the_first_release_swapped(device):
    """That release took such a module, so its pickles may hold one."""
    model = nn.Sequential(nn.Linear(16, 16), Swish()).to(device)
    fw.swap(model)
    del model[1].beta
    model[1].register_buffer("beta", torch.ones((), device=device))
    loaded, x = pickle.loads(pickle.dumps(model)), torch.randn(5, 16, device=device)
    loaded[1].beta.fill_(1.702)
    h = nn.functional.linear(x, *model[0].parameters())
    torch.testing.assert_close(loaded(x), h * torch.sigmoid(1.702 * h))
