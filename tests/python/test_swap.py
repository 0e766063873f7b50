"""What `swap` changes, and all that it keeps."""

import copy
import io
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import fusewright as fw
import pytest
import torch
from fusewright._swap import _walk
from swap_models import Gated, Mlp, Swish, everything, operations
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune


def swapped_and_stock(model, **options):
    stock = copy.deepcopy(model)
    fw.swap(model, **options)
    return model, stock


def types(model):
    return [type(module) for module in model.modules()]


def test_outputs_and_gradients_stay(device):
    model, stock = swapped_and_stock(everything().to(device))
    x = torch.randn(5, 16, device=device)
    torch.testing.assert_close(model(x), stock(x))
    found, expected = (torch.autograd.grad(m(x).square().sum(), list(m.parameters())) for m in (model, stock))
    torch.testing.assert_close(found, expected)
    assert operations(model, x) == [
        *("linear", "linear", "gated_linear", "linear", "linear"),
        *("rnn", "rnn_cell", "linear", "conv_transpose2d_group_norm", "linear"),
    ]


def test_off_the_gpu_every_bit_stays():
    model, stock = swapped_and_stock(everything())
    x = torch.randn(5, 16)
    assert torch.equal(model(x), stock(x))


def test_without_fusion_only_leaves_change(device):
    model = Mlp().to(device)
    assert not fw.swap(model, fuse=False).fused
    assert types(model) == [Mlp, fw.nn.Linear, fw.nn.GELU, fw.nn.Linear]
    assert operations(model, torch.randn(5, 16, device=device)) == ["linear", "gelu", "linear"]


def test_keeps_parameters_keys_ties_modes_and_attributes():
    model = everything()
    model[2].fc1.weight, model[0].fc1.note = model[0].fc1.weight, "mine"
    model[1].eval()

    def facts():
        parameters = [(name, id(p)) for name, p in model.named_parameters(remove_duplicate=False)]
        return (
            parameters,
            list(model.state_dict()),
            [(id(m), m.training) for m in model.modules()],
            repr(model),
        )

    before, classes = facts(), types(model)
    fw.swap(model)
    assert facts() == before
    assert model[0].fc1.note == "mine"
    assert all(map(isinstance, model.modules(), classes))


def test_an_earlier_optimiser_still_trains(device):
    model = everything().to(device)
    stock, x = copy.deepcopy(model), torch.randn(5, 16, device=device)
    optimisers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, stock)]
    fw.swap(model)
    for m, optimiser in [*zip((model, stock), optimisers, strict=True)] * 3:
        optimiser.zero_grad()
        m(x).sum().backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())


def test_is_idempotent_and_unswap_restores_everything():
    model, other = everything(), everything()
    model.append(fw.nn.Linear(4, 4))
    classes, attributes = types(model), [set(vars(m)) for m in model.modules()]
    first, swapped = fw.swap(model), types(model)
    assert (fw.swap(model), types(model)) == (first, swapped)
    assert types(other) == classes[:-1]
    fw.unswap(model)
    assert (types(model), [set(vars(m)) for m in model.modules()]) == (classes, attributes)


def through_torch_save(model):
    torch.save(model, stored := io.BytesIO())
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_copies_stay_swapped_and_can_be_unswapped(duplicate, device):
    model, stock = swapped_and_stock(everything().to(device))
    twin, x = duplicate(model), torch.randn(5, 16, device=device)
    assert types(twin) == types(model)
    assert torch.equal(twin(x), model(x))
    fw.unswap(twin)
    assert types(twin) == types(stock)


def test_a_model_pickled_by_the_first_release_opens(device):
    stored = torch.load(Path(__file__).parent / "data" / "swapped_0.1.pt", device, weights_only=False)
    torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])
    assert operations(stored["model"], stored["x"]) == operations(
        swapped_and_stock(everything().to(device))[0], stored["x"]
    )
    fw.unswap(stored["model"])
    assert types(stored["model"]) == types(everything())


def test_from_the_meta_device(device):
    with torch.device("meta"):
        model = everything()
        report = fw.swap(model)
    stock, x = everything().to(device), torch.randn(5, 16, device=device)
    model.to_empty(device=device).load_state_dict(stock.state_dict())
    torch.testing.assert_close(model(x), stock(x))
    torch.testing.assert_close(model.double()(x.double()), stock.double()(x.double()))
    assert report == fw.swap(everything())


class Doubled(nn.Module):
    """Exposes its layer's weight, as a LoRA wrapper does."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    weight = property(lambda self: self.layer.weight)
    bias = property(lambda self: self.layer.bias)

    def forward(self, x):
        return 2 * self.layer(x)


def replace_forward(parent, name):
    child = getattr(parent, name)
    child.forward = lambda x, old=child.forward: 2 * old(x)


ALTERATIONS = {
    "hook": lambda parent, name: getattr(parent, name).register_forward_hook(lambda m, args, y: 2 * y),
    "pre_hook": lambda parent, name: getattr(parent, name).register_forward_pre_hook(
        lambda m, args: 2 * args[0]
    ),
    "backward_hook": lambda parent, name: getattr(parent, name).register_full_backward_hook(
        lambda m, g, _: (2 * g[0],)
    ),
    "forward": replace_forward,
    "wrapper": lambda parent, name: setattr(parent, name, Doubled(getattr(parent, name))),
    "weight_norm": lambda parent, name: parametrizations.weight_norm(
        getattr(parent, name)
    ).parametrizations.weight.original0.data.mul_(2),
    "pruning": lambda parent, name: prune.l1_unstructured(getattr(parent, name), "weight", 0.5),
}
PLACES = {
    "mlp_linear": (Mlp, "fc1"),
    "mlp_activation": (Mlp, "act"),
    "registered_activation": (lambda: Mlp(Swish()), "act"),
    "gate": (Gated, "gate"),
    "up": (Gated, "up"),
    "sequence_linear": (lambda: nn.Sequential(nn.Linear(16, 16), nn.ReLU()), "0"),
    "sequence_activation": (lambda: nn.Sequential(nn.Linear(16, 16), nn.ReLU()), "1"),
    "norm": (lambda: nn.Sequential(nn.GroupNorm(2, 16), nn.SiLU()), "0"),
}


@pytest.mark.parametrize("is_early", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("place", "alteration"),
    [
        (p, a)
        for p in PLACES
        for a in ALTERATIONS
        if "activation" not in p or a not in ("weight_norm", "pruning")
    ],
)
def test_an_altered_child_is_never_bypassed(place, alteration, is_early, device):
    build, name = PLACES[place]
    model = build().to(device)
    stock, x = copy.deepcopy(model), torch.randn(5, 16, device=device, requires_grad=True)

    def results(m):
        y = m(x)
        return y, *torch.autograd.grad(y.square().sum(), x)

    unaltered = results(stock)
    if not is_early:
        fw.swap(model)
    for m in (model, stock):
        ALTERATIONS[alteration](m, name)
    if is_early:
        fw.swap(model)
    torch.testing.assert_close(results(model), results(stock))
    assert not torch.allclose(results(stock)[1], unaltered[1], rtol=0, atol=0)


@pytest.mark.parametrize("is_early", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    "kind",
    [
        nn.Linear,
        nn.GELU,
        nn.SiLU,
        nn.Tanh,
        nn.GroupNorm,
        nn.ConvTranspose2d,
        nn.RNNCell,
        nn.Sequential,
        Mlp,
        Swish,
    ],
)
def test_a_patched_class_is_never_bypassed(kind, is_early, device, monkeypatch):
    model = everything().to(device)
    stock, x, old = copy.deepcopy(model), torch.randn(5, 16, device=device), kind.forward
    if not is_early:
        fw.swap(model)
    monkeypatch.setattr(kind, "forward", lambda self, *args: old(self, *args) + 0.25)
    if is_early:
        fw.swap(model)
    torch.testing.assert_close(model(x), stock(x))


def test_a_global_hook_sees_every_child(device):
    model, seen = Mlp().to(device), []
    fw.swap(model)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(torch.randn(5, 16, device=device))
    assert seen == [*model.children(), model]


def test_later_changes_to_children_count(device):
    model, stock = swapped_and_stock(everything().to(device))
    for m in (model, stock):
        m[0].act.approximate, m[1].act = "tanh", nn.Softplus()
        m.insert(6, nn.Hardtanh(-0.1, 0.1))
    x = 5 * torch.randn(5, 16, device=device)
    torch.testing.assert_close(model(x), stock(x))
    torch.testing.assert_close(model[:2](x), stock[:2](x))


def test_unswap_keeps_a_later_parametrization():
    model = Mlp()
    fw.swap(model)
    parametrizations.weight_norm(model.fc1)
    assert "fc1" in fw.swap(model).swapped
    x = torch.randn(5, 16)
    y = model(x)
    fw.unswap(model)
    assert torch.equal(model(x), y)
    assert type(parametrize.remove_parametrizations(model.fc1, "weight")) is nn.Linear


def test_an_in_place_activation_still_writes_its_input(device):
    model, stock = swapped_and_stock(
        nn.Sequential(nn.SiLU(inplace=True), nn.GroupNorm(2, 16), nn.ReLU(inplace=True)).to(device)
    )
    inputs = torch.randn(5, 16, device=device).repeat(2, 1, 1)
    torch.testing.assert_close(model(inputs[0]), stock(inputs[1]))
    assert torch.equal(*inputs)


@pytest.mark.parametrize("form", ["name", "pattern", "module", "class", "bare"])
def test_exclude(form):
    model = everything()
    exclude = {"name": ["1"], "pattern": ["[1]"], "module": [model[1]], "class": [Gated], "bare": model[1]}[
        form
    ]
    report = fw.swap(model, exclude=exclude)
    assert types(model[1]) == types(Gated())
    assert report.left == {"1": "it is excluded"}


def test_an_excluded_activation_is_not_fused():
    assert not fw.swap(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), exclude=[nn.ReLU]).fused


@pytest.mark.parametrize(
    ("exclude", "error"), [(["fc3"], ValueError), ([nn.ReLU()], ValueError), ([3], TypeError)]
)
def test_a_bad_exclusion_changes_nothing(exclude, error):
    model = Mlp()
    with pytest.raises(error, match="exclude"):
        fw.swap(model, exclude=exclude)
    assert types(model) == types(Mlp())


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        fw.swap(lambda x: x)
    with pytest.raises(TypeError, match="cls must be"):
        fw.register_activation(Swish(), "silu")
    with pytest.raises(ValueError, match="name must be"):
        fw.register_activation(Swish, "swish")


def test_the_report_says_what_was_left_and_why():
    class Scaled(nn.Linear):
        pass

    model = nn.ModuleDict(
        {"mlps": nn.ModuleList([Mlp(), Mlp()]), "quick": Mlp(Swish(1.702)), "mine": Scaled(2, 2)}
    )
    model["encoder"] = nn.TransformerEncoderLayer(8, 2, 16)
    report = fw.swap(model)
    assert type(model["quick"].act) is Swish
    assert list(report.bypassing) == ["encoder", "encoder.self_attn"]
    for line in (
        "mlps.*.fc1 (2): Linear",
        "mlps.* (2): fc1 -> act",
        "encoder: linear1 -> activation",
        "quick.act: it has state or children, or its results are not those of silu",
        "mine: it is a subclass of Linear",
    ):
        assert line in str(report)
    assert "No kernel for: LayerNorm (2), MultiheadAttention (1)" in str(report)
    assert str(fw.swap(nn.Embedding(1, 1))).splitlines() == [
        "Nothing was swapped: the model has no layer that fusewright replaces.",
        "No kernel for: Embedding (1)",
    ]


@pytest.mark.parametrize("was_swapped", [False, True])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_swap_that_fails_changes_nothing(error, was_swapped, monkeypatch):
    def fail_late(parent, was_swapped):
        if parent is model[4]:
            raise error
        return fuse_children(parent, was_swapped)

    def state():
        return [(type(module), dict(vars(module))) for module in model.modules()]

    model, fuse_children = everything(), _walk.fuse_children
    if was_swapped:
        fw.swap(model, keep_channels_last=True)
    before = state()
    monkeypatch.setattr(_walk, "fuse_children", fail_late)
    with pytest.raises(error):
        fw.swap(model)
    assert state() == before


@pytest.mark.parametrize("afterwards", [fw.unswap, fw.swap, partial(fw.swap, fuse=False)])
def test_a_forward_that_someone_kept_still_works(afterwards, device):
    """As `m.forward = torch.compile(m.forward)` and accelerate's hooks do."""
    model, stock = swapped_and_stock(everything().to(device))
    x = torch.randn(5, 16, device=device)
    for module in model.modules():
        module.forward = partial(module.forward)
    report = afterwards(model)
    torch.testing.assert_close(model(x), stock(x))
    assert bool(operations(model, x)) == (afterwards is not fw.unswap)
    assert report is None or not report.left


def test_no_optional_library_is_imported():
    program = (
        "import sys, torch, fusewright as fw; fw.swap(torch.nn.TransformerEncoderLayer(8, 2));"
        "assert not {'transformers', 'diffusers', 'timm', 'peft'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    "steps", [slice(1, 2), slice(1, 3), slice(0, 3)], ids=["norm", "activated", "convolved"]
)
def test_memory_format(steps, keep):
    layers = [nn.ConvTranspose2d(8, 8, 2, 2), nn.GroupNorm(2, 8), nn.SiLU()][steps]
    model, stock = swapped_and_stock(nn.Sequential(*layers).cuda(), keep_channels_last=keep)
    x = torch.randn(2, 8, 5, 6, device="cuda").to(memory_format=torch.channels_last)
    assert (
        model(x).stride() == (stock(x).to(memory_format=torch.channels_last) if keep else stock(x)).stride()
    )
