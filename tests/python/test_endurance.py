"""Every family when the GPU is busy or full, over many calls, and at sizes past 32 bits."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import fusewright as fw
import heap
import pytest
import torch
from fusewright._accuracy import as_tuple, map_tensors
from fusewright._steering import simulated_card, tf32_at_any_size
from fusewright_bench._workloads import HEADLINE
from support import IS_SIMULATED, OPERATIONS, gradients, randn, sample_call, tensors_in

pytestmark = pytest.mark.gpu

ONE_OF_EACH_FAMILY = ["gelu", "linear", "group_norm", "conv_transpose2d_group_norm", "vanilla_rnn"]


def assert_repeats(function):
    busy, load = torch.cuda.Stream(), randn(1500, 1500, dtype=torch.float16)
    expected = torch.cat([t.flatten() for t in function()])
    differs = torch.zeros((), dtype=torch.bool, device="cuda")
    torch.cuda.synchronize()
    for _ in range(1000):
        with torch.cuda.stream(busy):
            load @ load
        differs |= (torch.cat([t.flatten() for t in function()]) != expected).any()
    torch.cuda.synchronize()
    assert not differs


@pytest.mark.parametrize("workload", HEADLINE, ids=lambda workload: workload.name)
def test_results_repeat_while_another_stream_is_busy(workload):
    inputs = workload.inputs(randn)
    with fw.strict():
        assert_repeats(lambda: as_tuple(workload.run(fw, *inputs)))


@pytest.mark.parametrize("op", ONE_OF_EACH_FAMILY)
def test_gradients_repeat_while_another_stream_is_busy(op):
    (x, *rest), kwargs = sample_call(op)
    args = (x.expand(20, -1, -1) if op == "vanilla_rnn" else x, *rest)
    with fw.strict():
        _, grads = gradients(getattr(fw, op), args, kwargs)
        assert_repeats(lambda: gradients(getattr(fw, op), args, kwargs, grads)[0])


@pytest.mark.parametrize("op", OPERATIONS)
def test_out_of_memory_has_torchs_type_and_is_survived(op):
    args, kwargs = sample_call(op, batch=7)
    if op == "instance_norm":  # so that it stays within 2^31 instances
        args = args[0].repeat(1, 1, 16, 1), *args[1:]
    with fw.strict():
        expected = getattr(fw, op)(*args, **kwargs)
        batch = 2**39 // tensors_in(expected)[0][0].numel()
        huge = map_tensors(lambda t: t[:1].expand(batch, *t.shape[1:]) if t.shape[0] == 7 else t, args)
        with pytest.raises(torch.OutOfMemoryError):
            getattr(fw, op)(*huge, **kwargs)
        torch.testing.assert_close(getattr(fw, op)(*args, **kwargs), expected, rtol=0, atol=0)


def test_a_workspace_that_does_not_fit_is_out_of_memory():
    x, weights = randn(1, 1, 8).expand(2**20, 2**12, 8), (randn(512, 520), None, randn(1, 512), None)
    with torch.no_grad(), fw.strict(), pytest.raises(torch.OutOfMemoryError):
        fw.vanilla_rnn(x[: 2**16], randn(2**12, 512), *weights)


def growth_over(calls, op):
    args, kwargs = sample_call(op, batch=1)

    def in_use_after(count):
        for _ in range(count):
            getattr(fw, op)(*args, **kwargs)
        return {
            "heap": heap.bytes_in_use(),
            "device": torch.cuda.memory_allocated(),
            "resident": int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize(),
            "objects": sys.getallocatedblocks(),
        }

    with fw.strict(), tf32_at_any_size(), simulated_card() if IS_SIMULATED else nullcontext():
        in_use_after(1)  # the first reading itself allocates
        before, after = in_use_after(min(calls, 5000)), in_use_after(calls)
    return {kind: after[kind] - before[kind] for kind in before}


def is_flat(growth, calls):
    return (
        growth["device"] <= 0
        and growth["heap"] < 16 * calls  # the least that one leak a call would take
        and growth["resident"] < 16 * 100_000
        and growth["objects"] < calls / 2
    )


@pytest.mark.simulable
@pytest.mark.parametrize("op", ONE_OF_EACH_FAMILY)
def test_many_calls_leave_no_memory_behind(op, monkeypatch):
    monkeypatch.setenv(*heap.EXACT_COUNTS)
    calls = 200 if IS_SIMULATED else 100_000
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
        growth = new_process.submit(growth_over, calls, op).result()
    assert is_flat(growth, calls), growth


@pytest.mark.parametrize("op", ONE_OF_EACH_FAMILY)
def test_many_calls_leave_no_memory_behind_after_other_tests(op):
    # Once a thread has captured a graph after a profile, CUPTI 13.0 keeps 32 bytes for each of its launches,
    # stock's too.
    with ThreadPoolExecutor(1) as new_thread:
        growth = new_thread.submit(growth_over, 100_000, op).result()
    assert is_flat(growth, 100_000), growth


@pytest.mark.usefixtures("much_memory")
def test_a_sequence_of_more_than_2_31_elements():
    x, hidden = randn(33, 1, 8, dtype=torch.float16), randn(1, 64, dtype=torch.float16)
    module = fw.nn.RNN(8, 64, device="cuda", dtype=torch.float16)
    with fw.strict(), torch.no_grad():
        states, last = module(x.expand(-1, 2**20, -1), hidden.expand(1, 2**20, -1))
        torch.testing.assert_close(states[:, -1:], module(x, hidden[None])[0], rtol=0, atol=2**-8)
    assert states.numel() > 2**31
    assert torch.equal(states[:, 0], states[:, -1])
    assert torch.equal(last[0], states[-1])
