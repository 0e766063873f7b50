"""Which ways of writing a `forward` are shown to be fusable. Each must also keep its results."""

import copy
import importlib.util

import fusewright as fw
import pytest
import torch
from swap_models import operations

HEADER = """
import torch
import torch.nn.functional as F
from torch import nn

class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm, self.act = nn.Linear(8, 8), nn.Linear(8, 8), nn.GroupNorm(2, 8), nn.SiLU()
        self.function, self.flag = F.gelu, True

    def forward(self, x):
        return x + 1

class Model(Base):
    __scale = 3

    def forward(self, x, *args, shift=0.5, **kwargs):
"""

CHAIN, GATED = ("a -> act",), ("act(a) * b",)
BODIES = {
    "nested": ("return self.b(self.act(self.a(x)))", CHAIN),
    "one_variable": ("x = self.a(x)|x = self.act(x)|return x + shift", CHAIN),
    "new_variables": ("x = self.a(x)|y = self.act(x)|return y + y", CHAIN),
    "into_a_call": ("h = self.a(x * 2)|return self.b(self.act(h))", CHAIN),
    "residual": ("return x + self.act(self.a(x))", CHAIN),
    "function_attribute": ("return self.function(self.a(x))", ("a -> function",)),
    "global_function": ("return torch.tanh(self.a(x))", ("a -> torch.tanh",)),
    "options": ("return F.gelu(self.a(4 * x), approximate='tanh')", ("a -> F.gelu",)),
    "both_sides_of_a_norm": ("return self.act(self.norm(self.function(x)))", ("function -> norm -> act",)),
    "gated": ("return self.act(self.a(x)) * self.b(x)", GATED),
    "gated_reversed": ("return self.b(x) * self.act(self.a(x))", GATED),
    "gated_in_steps": ("g = self.a(x)|x = self.b(x)|x = self.act(g) * x|return x", GATED),
    "loop": ("for _ in range(3):|    x = self.a(x)|    x = self.act(x)|return x", CHAIN),
    "branches": (
        "if self.flag:|    x = self.a(x)|else:|    x = self.a(x) * 2|x = self.act(x)|return x",
        CHAIN,
    ),
    "super_and_private_name": ("return super().forward(self.act(self.a(x))) * self.__scale", CHAIN),
    "gate_on_another_input": ("return self.act(self.a(x)) * self.b(-x)", CHAIN),
    "input_changes_between": ("g = self.act(self.a(x))|x = x + 1|return g * self.b(x)", CHAIN),
    "read_again": ("h = self.a(x)|y = self.act(h)|return y + h", ()),
    "read_twice_at_once": ("h = self.a(x)|return self.act(h) + h", ()),
    "read_in_the_next_round": (
        "h = x|for _ in range(3):|    x = x + h|    h = self.a(x)|    x = self.act(h)|return x",
        (),
    ),
    "added_to_later": ("h = self.a(x)|y = self.act(h)|h += 1|return y", ()),
    "closure": ("f = lambda: h|h = self.a(x)|y = self.act(h)|return y + f()", ()),
    "locals": ("h = self.a(x)|y = self.act(h)|return y + locals()['h']", ()),
    "stored": ("self.kept = self.a(x)|return self.act(self.kept)", ()),
    "something_between": ("x = self.a(x)|x = x * 2|return self.act(x)", ()),
    "changed_in_place": ("x = self.a(x)|x.mul_(2)|return self.act(x)", ()),
    "other_function": ("return F.softplus(self.a(x))", ()),
    "unknown_option": ("return F.gelu(self.a(x), approximate=kwargs.get('form', 'tanh'))", ()),
    "shadowed_global": ("F = torch|return F.tanh(self.a(x))", ()),
    "own_type": ("return self.act(self.a(x)) * (type(self) is Model)", ()),
    "handler": ("try:|    x = self.a(x)|    x = self.act(x)|finally:|    x = x + 1|return x", ()),
}


def load(folder, body, header=HEADER):
    path = folder / "model.py"
    path.write_text(header + "".join(f"        {line}\n" for line in body.split("|")))
    spec = importlib.util.spec_from_file_location("model", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Model(), path


@pytest.mark.parametrize("name", BODIES)
def test_forms(name, tmp_path, device):
    body, sites = BODIES[name]
    model = load(tmp_path, body)[0].to(device)
    stock, x = copy.deepcopy(model), torch.randn(5, 8, device=device)
    assert fw.swap(model).fused.get("", ()) == sites
    if sites:
        assert "silu" not in operations(model, x)
    for flag in (True, False):
        model.flag = stock.flag = flag
        torch.testing.assert_close(model(x), stock(x))


def test_a_file_that_has_changed_proves_nothing(tmp_path):
    model, path = load(tmp_path, "return self.act(self.a(x) * 2)")
    path.write_text(path.read_text().replace(" * 2", ""))
    report = fw.swap(model)
    assert not report.fused
    assert "source" in report.left[""]


def decorated(decorator, definitions=""):
    header = HEADER.replace("class Base", f"{definitions}\nclass Base")
    return header.replace(
        "    def forward(self, x, *args", f"    @{decorator}\n    def forward(self, x, *args"
    )


def test_a_decorated_forward_is_fused_within_its_decorator(tmp_path, device):
    model = load(tmp_path, BODIES["nested"][0], decorated("torch.no_grad()"))[0].to(device)
    stock, x = copy.deepcopy(model), torch.randn(5, 8, device=device)
    assert fw.swap(model).fused[""] == CHAIN
    assert operations(model, x) == ["linear", "linear"]
    assert not model(x).requires_grad
    torch.testing.assert_close(model(x), stock(x))


def test_a_decorator_that_hides_the_forward_is_reported(tmp_path):
    definitions = (
        "import functools\n"
        "def boxed(f): return (lambda box: functools.wraps(f)(lambda *args: box[0](*args)))([f])"
    )
    assert (
        "forward is wrapped"
        in fw.swap(load(tmp_path, BODIES["nested"][0], decorated("boxed", definitions))[0]).left[""]
    )


@pytest.mark.parametrize(
    ("member", "reason"),
    [
        ("def train(self, mode=True): return super(self.__class__, self).train(mode)", "type(self)"),
        ("def train(self, mode=True): return super(type(self), self).train(mode)", "type(self)"),
        ("def train(self, mode=True): assert type(self) is Model; return self", "type(self)"),
        ("__slots__ = ('note',)", "__slots__"),
    ],
)
def test_a_class_that_a_subclass_would_change_is_left(member, reason, tmp_path):
    model = load(tmp_path, BODIES["nested"][0], HEADER.replace("__scale = 3", member))[0]
    kind, report = type(model), fw.swap(model)
    assert reason in report.left[""]
    assert list(report.swapped) == ["a", "b", "norm", "act"]
    assert type(model.eval()) is kind


def test_a_forward_that_is_reloaded_in_place_runs_and_fuses_again(tmp_path, device):
    """As by IPython's autoreload."""
    model = load(tmp_path, "return self.act(self.a(x))")[0].to(device)
    stock, x = copy.deepcopy(model), torch.randn(5, 8, device=device)
    fw.swap(model)
    type(stock).forward.__code__ = type(load(tmp_path, "return 2 * self.act(self.b(x))")[0]).forward.__code__
    torch.testing.assert_close(model(x), stock(x))
    assert fw.swap(model).fused[""] == ("b -> act",)
    torch.testing.assert_close(model(x), stock(x))


def test_a_class_that_registers_its_subclasses_hears_of_none(tmp_path):
    header = HEADER.replace("    __scale = 3", "    def __init_subclass__(cls): raise AssertionError")
    assert fw.swap(load(tmp_path, BODIES["nested"][0], header)[0]).fused


def test_a_traceback_shows_the_real_line(tmp_path, device):
    model, path = load(tmp_path, "x = self.a(x)|x = self.act(x)|return x.view(7)")
    fw.swap(model.to(device))
    with pytest.raises(RuntimeError) as caught:
        model(torch.randn(5, 8, device=device))
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (
        path,
        path.read_text().count("\n"),
    )
