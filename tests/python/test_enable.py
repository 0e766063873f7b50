"""The switch itself. Without a GPU it replaces the CPU's kernels, and hands every call on."""

import gc
import subprocess
import sys
import threading
import warnings
from contextlib import closing

import fusewright as fw
import pytest
import torch
from fusewright import _enable
from fusewright._native import extension

pytestmark = pytest.mark.usefixtures("seats")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param.upper() != _enable.DISPATCH_KEY:
        pytest.skip("a process replaces one device's kernels")
    return request.param


def tables():
    names = extension.replaced_operators()
    return [
        torch._C._dispatch_dump(name)
        for name in names
        if torch.cuda.is_available() or "attention" not in name
    ]


def is_enabled(device):
    with fw.record() as calls:
        torch.ones(2, 2, device=device) @ torch.ones(2, 2, device=device)
    return bool(calls)


def test_disable_restores_stock_and_nothing_warns(device):
    before = tables()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            fw.enable()
        assert all(now != then for now, then in zip(tables(), before, strict=True))
        assert is_enabled(device)
        for _ in range(2):
            fw.disable()
    assert tables() == before
    assert not is_enabled(device)


def test_enabled_restores_what_was_there(device):
    with pytest.raises(KeyError), fw.enabled():
        raise KeyError
    assert not is_enabled(device)
    with fw.enabled():
        with fw.enabled():
            fw.disable()
        assert is_enabled(device)
        fw.disable()
        with fw.enabled():
            assert is_enabled(device)
        assert not is_enabled(device)
        fw.enable()
    assert not is_enabled(device)


def test_blocks_that_end_out_of_order(device):
    first, second = fw.enabled(), fw.enabled()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_enabled(device)
    second.__exit__(None, None, None)
    assert not is_enabled(device)


def test_enabling_starts_neither_cuda_nor_the_compiler(seats):
    program = f"""
import sys, torch, fusewright as fw
if {seats == "in_python"}:
    fw._enable._native_seats.find = lambda: None
fw.enable()
assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules
"""
    result = subprocess.run(
        [sys.executable, "-W", "error:::torch.library", "-c", program], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x @ x[:3],
        lambda x: x @ x.double(),
        lambda x: torch.addmm(x[:3], x, x),
        lambda x: torch.addmm(x, x, x, alpha=1j),
        lambda x: torch.addmm(x, x, x, beta=1e300),
        lambda x: x[0].clone().addmm_(x, x),
        lambda x: torch.mm(x, x, out=x.double()),
        lambda x: torch.bmm(x.expand(2, 4, 4), x.expand(1, 4, 4)),
        lambda x: torch.bmm(x, x),
        lambda x: torch.native_group_norm(x, None, None, 4, 4, 7, 2, 1e-5),
        lambda x: torch.conv_transpose2d(x[None, None], x[None, None], stride=(1, 1, 1)),
        lambda x: torch.conv_transpose2d(x[None, None], x[None, None], padding=9),
        lambda x: torch.conv_transpose2d(x[None, None], x[None, None], output_padding=1),
    ],
)
def test_errors_are_stocks(call, device):
    def outcome():
        try:
            return call(torch.ones(4, 4, device=device)).tolist()
        except Exception as error:
            return type(error), str(error)

    expected = outcome()
    with fw.enabled(), fw.strict():
        assert outcome() == expected


class OtherLibrary:
    """It replaces `mm` too, and hands its calls on."""

    def __init__(self):
        self.calls, key = 0, _enable.DISPATCH_KEY
        beneath = torch.library.get_kernel("aten::mm", key)

        def mm(keys, a, b):
            self.calls += 1
            return beneath.call_boxed(keys, a, b)

        self.library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.library.impl("mm", mm, key, with_keyset=True, allow_override=True)

    def close(self):
        self.library._destroy()


def multiply(device):
    """In a type that we always hand on."""
    x = torch.ones(4, 4, device=device, dtype=torch.float64)
    assert (x @ x).eq(4).all()


def test_a_library_beneath_gets_what_we_decline_until_it_goes(device):
    before = tables()
    with closing(OtherLibrary()) as other:
        fw.enable()
        multiply(device)
    gc.collect()
    multiply(device)
    assert (other.calls, is_enabled(device)) == (1, True)
    fw.disable()
    assert tables() == before


def test_a_library_above_outlasts_disable(device):
    before = tables()
    fw.enable()
    with closing(OtherLibrary()) as other:
        assert is_enabled(device)
        fw.disable()
        multiply(device)
        assert (is_enabled(device), other.calls) == (False, 3)
    with fw.enabled():
        assert is_enabled(device)
    assert tables() == before


def test_switching_beside_other_threads(device, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1 + sum(thread.is_alive() for thread in threads))
    x = torch.randint(-3, 4, (64, 64), device=device).float()
    expected, stop, faults = x @ x + x[0], threading.Event(), []

    def work():
        try:
            while not stop.is_set():
                assert torch.equal(torch.addmm(x[0], x, x), expected)
        except Exception as error:
            faults.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for turn in range(200):
        with fw.enabled(), fw.record() if turn % 2 else fw.strict():
            pass
    stop.set()
    for thread in threads:
        thread.join()
    with fw.enabled():
        assert not faults


def test_switching_inside_a_compiled_function(device):
    def function(x):
        with fw.enabled():
            y = x @ x
        return y + 1

    x = torch.ones(4, 4, device=device)
    assert torch.compile(function, backend="aot_eager")(x).eq(5).all()
    assert not is_enabled(device)


def test_data_loader_workers(device):
    def collate(rows):
        return torch.stack(rows) @ torch.ones(4, 4)

    fw.enable()
    loader = torch.utils.data.DataLoader(
        torch.ones(8, 4), 4, num_workers=1, collate_fn=collate, multiprocessing_context="fork"
    )
    assert [(batch.to(device) @ batch.to(device)).sum().item() for batch in loader] == [1024] * 2
