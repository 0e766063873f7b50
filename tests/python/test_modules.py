import copy
import pickle
from contextlib import nullcontext

import fusewright as fw
import pytest
import torch
import torch.nn.functional as F
from fusewright._accuracy import tf32_flags
from torch import nn


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    with tf32_flags(matmul=False, convolution=False):
        yield request.param


DROP_INS = [
    ("GELU", ("tanh",), [(4, 9)]),
    ("SiLU", (), [(4, 9)]),
    ("Linear", (9, 5), [(2, 4, 9)]),
    ("Linear", (9, 5, False), [(9,)]),
    ("GroupNorm", (2, 6), [(3, 6, 4, 5)]),
    ("GroupNorm", (2, 6, 1e-3, False), [(3, 6, 4)]),
    ("ConvTranspose2d", (6, 16, 3, 2, 1, 1), [(2, 6, 4, 5)]),
    ("ConvTranspose2d", (6, 4, (3, 2), 1, 0, 0, 2, False, 2), [(6, 4, 5)]),
    ("ConvTranspose1d", (6, 16, 4, 2, 1), [(2, 6, 9)]),
    ("Conv1d", (6, 16, 4, 1, "same", 1, 2, True, "circular"), [(6, 9)]),
    ("Conv2d", (6, 16, 3, 2, 1, 1, 1, True, "reflect"), [(2, 6, 4, 5)]),
    ("InstanceNorm1d", (6,), [(6, 9)]),
    ("InstanceNorm3d", (6, 1e-3, 0.1, True), [(2, 6, 3, 4, 5)]),
    ("RNNCell", (7, 5), [(3, 7), (3, 5)]),
    ("RNNCell", (7, 5, False, "relu"), [(3, 7)]),
    ("RNNCell", (7, 5), [(7,), (5,)]),
]


@pytest.mark.parametrize(("name", "arguments", "shapes"), DROP_INS)
def test_drop_ins_match_their_parents(name, arguments, shapes, device):
    def build(namespace):
        torch.manual_seed(1)
        return getattr(namespace, name)(*arguments).to(device)

    ours, stock = build(fw.nn), build(nn)
    assert isinstance(ours, type(stock))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    inputs = [x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    with fw.record() as calls, fw.strict() if device == "cuda" and name.startswith("Conv") else nullcontext():
        output = ours(*inputs)
    assert (calls[0].route == "stock") == (device == "cpu")
    torch.testing.assert_close(output, stock(*inputs), check_stride=True)


def test_output_size(device):
    x = torch.randn(2, 8, 5, 5, device=device)
    conv = fw.nn.ConvTranspose2d(8, 8, 3, 2, 1, device=device)
    torch.testing.assert_close(conv(x, output_size=(10, 9)), nn.ConvTranspose2d.forward(conv, x, (10, 9)))
    block = fw.nn.ConvTranspose2dGroupNorm(8, 8, 3, 2, 1, num_groups=2, device=device)
    assert block(x, output_size=(10, 9)).shape == (2, 8, 10, 9)


@pytest.mark.parametrize("on_class", [False, True])
@pytest.mark.parametrize(
    ("name", "arguments", "helper"),
    [("Conv2d", (4, 4, 3), "_conv_forward"), ("InstanceNorm2d", (4,), "_apply_instance_norm")],
)
def test_a_replaced_helper_is_called(name, arguments, helper, on_class, device, monkeypatch):
    module, x = getattr(fw.nn, name)(*arguments).to(device), torch.randn(2, 4, 5, 5, device=device)
    monkeypatch.setattr(getattr(nn, name) if on_class else module, helper, lambda *args: x + 1)
    assert torch.equal(module(x), x + 1)


def test_silu_in_place(device):
    x = torch.randn(9, device=device)
    expected = F.silu(x)
    assert fw.nn.SiLU(inplace=True)(x) is x
    assert torch.equal(x, expected)


def vanilla_by_children(module, x):
    hidden, outputs = x.new_zeros(x.shape[1], 5), []
    for step in x:
        hidden = torch.tanh(module.i2h(torch.cat((step, hidden), 1)))
        outputs.append(module.h2o(hidden))
    return torch.stack(outputs), hidden


# name: (constructor, input shape, the same through the children)
FUSED = {
    "linear": (
        lambda: fw.nn.LinearActivation(9, 5, activation="silu", scale=2),
        (4, 9),
        lambda m, x: F.silu(m.linear(x)) * 2,
    ),
    "norm": (
        lambda: fw.nn.GroupNormActivation(2, 6, pre_activation="tanh", activation="silu"),
        (3, 6, 4, 5),
        lambda m, x: F.silu(m.norm(x.tanh())),
    ),
    "conv": (
        lambda: fw.nn.ConvTranspose2dGroupNorm(6, 16, 4, 2, num_groups=2, pre_activation="gelu"),
        (3, 6, 4, 5),
        lambda m, x: m.norm(F.gelu(m.conv(x))),
    ),
    "i2h": (lambda: fw.nn.VanillaRNN(7, 5, 3), (4, 2, 7), vanilla_by_children),
}


def add_hook(child):
    child.register_forward_hook(lambda module, args, output: output.square())


def replace_forward(child):
    original = child.forward
    child.forward = lambda x: original(x).square()


def add_subclass(child):
    parent = type(child)
    child.__class__ = type(
        "Adapted", (parent,), {"forward": lambda self, x: parent.forward(self, x).square()}
    )


@pytest.mark.parametrize("alter", [None, add_hook, replace_forward, add_subclass])
@pytest.mark.parametrize("child", FUSED)
def test_fused_modules_never_bypass_their_children(child, alter, device):
    build, shape, by_children = FUSED[child]
    module, x = build().to(device), torch.randn(shape, device=device)
    if alter:
        alter(getattr(module, child))
    with fw.record() as calls, torch.no_grad():
        output = module(x)
    assert alter or len(calls) == 1
    torch.testing.assert_close(output, by_children(module, x))


@pytest.mark.parametrize("child", FUSED)
def test_fused_modules_copy_and_pickle_under_their_public_names(child):
    build, shape, _ = FUSED[child]
    module, x = build(), torch.randn(shape)
    stored = pickle.dumps(module)
    assert b"fusewright.nn._" not in stored
    for twin in (pickle.loads(stored), copy.deepcopy(module)):
        torch.testing.assert_close(twin(x), module(x), rtol=0, atol=0)
