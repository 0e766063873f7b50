"""What a call may cost beside its results: work that nobody asked for, and memory."""

import copy

import fusewright as fw
import pytest
import torch
from differential_models import SUBJECTS, conv1d
from emulation import emulate_kernels
from fusewright import _accuracy, _reference
from fusewright._steering import vetted_memory
from support import OPERATIONS, randn, sample_call, tensors_in, verify_gradients
from torch import nn


@pytest.mark.parametrize(
    "asks", [torch.autograd.grad, lambda y, x: y.backward(inputs=x)], ids=["grad", "backward"]
)
@pytest.mark.parametrize("name", ["swap_mlp", "swap_gated", "swap_cell", "matmul", "vanilla_step"])
def test_only_the_gradients_asked_for_are_computed(name, asks, monkeypatch):
    emulate_kernels(monkeypatch)
    model, x = SUBJECTS[name].twins()[0], torch.randn(SUBJECTS[name].shape, requires_grad=True)
    counts = []
    for is_trainable in (True, False):
        y = model.requires_grad_(is_trainable)(x).sum()
        with fw.record() as calls:
            asks(y, [x])
        counts.append([call.op for call in calls])
    assert counts[0] == counts[1] != []


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["swap_mlp", "swap_gated", "swap_cell", "swap_conv1d", "matmul_batched", "vanilla_step"]
)
def test_the_profiler_counts_our_products(name):
    def flops(model):
        with torch.profiler.profile(with_flops=True) as profile:
            model.cuda()(x).sum().backward()
        return sum(event.flops for event in profile.events() if event.name.endswith("mm")), profile.events()

    x = randn(*SUBJECTS[name].shape).requires_grad_()
    (ours, events), (stock, _) = map(flops, SUBJECTS[name].twins())
    assert ours == stock > 0
    assert any("fusewright" in event.name for event in events)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.RNNCell(1024, 1024),
        lambda: nn.Sequential(nn.Linear(1024, 1024), nn.GELU()),
        lambda: nn.Sequential(conv1d(1024), nn.GELU()),
    ],
)
def test_a_loop_under_autocast_casts_each_weight_once(build):
    stock = build().cuda()
    fw.swap(ours := copy.deepcopy(stock))
    kept = []
    for model in (ours, stock) * 2:  # the first round allocates cuBLAS's workspace
        x = randn(4, 1024).requires_grad_()
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16), fw.strict():
            outputs = [model(x) for _ in range(50)]
        kept.append(torch.cuda.memory_allocated() - before)
        del outputs
    assert kept[2] <= kept[3] < 8 << 20


def without_room_for_workspaces():
    return vetted_memory(lambda tensor: None if tensor.dtype is torch.uint8 else tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("op", OPERATIONS)
def test_without_room_for_a_workspace_stock_runs(op, is_compiled):
    torch.compiler.reset()
    args, kwargs = sample_call(op, batch=600)
    function = torch.compile(getattr(fw, op), backend="aot_eager") if is_compiled else getattr(fw, op)
    with without_room_for_workspaces():
        verify_gradients(op, *args, **kwargs, function=function)
        ours = tensors_in(function(*args, **kwargs))[0]
    stock, exact = (
        tensors_in(getattr(_reference, op)(*a, **k))[0]
        for a, k in ((args, kwargs), _accuracy.in_float64((args, kwargs)))
    )
    _accuracy.assert_accurate(ours, stock, exact, unit=_accuracy.TF32_UNIT if "conv" in op else None)


@pytest.fixture
def no_cached_blocks():
    """The allocator keeps each stream's to that stream."""
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        yield
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.usefixtures("no_cached_blocks")
def test_a_product_that_fits_on_stock_fits():
    x, weight = randn(4096, 4096), randn(4096, 4096)
    expected = nn.functional.linear(x, weight)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + expected.nbytes + (8 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with fw.strict(), pytest.raises(torch.OutOfMemoryError):
            fw.linear(x, weight)
        with fw.record() as calls:
            output = fw.linear(x, weight)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "no memory" in calls[0].reason
    assert torch.equal(output, expected)
