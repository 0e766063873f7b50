"""What every operation promises about streams, graphs, threads and memory."""

from concurrent.futures import ThreadPoolExecutor

import fusewright as fw
import pytest
import torch
from fusewright._accuracy import as_tuple, map_tensors
from fusewright._steering import vetted_memory
from fusewright_bench._workloads import HEADLINE
from support import OPERATIONS, WITH_ATTENTION, randn, sample_call, tensors_in

pytestmark = pytest.mark.gpu


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.fixture(params=WITH_ATTENTION)
def call(request):
    """A function of no arguments that runs on our kernels, and its input tensors."""
    if request.param == "attention":
        request.getfixturevalue("hopper")
    args, kwargs = sample_call(request.param)
    with fw.strict():
        yield lambda: getattr(fw, request.param)(*args, **kwargs), tensors_in((args, kwargs))


def test_runs_on_the_current_stream(call):
    function, (x, *_) = call
    original, expected = x.clone(), function()
    x.zero_()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(20_000_000)
        x.copy_(original)
        result = function()
    stream.synchronize()
    assert_identical(result, expected)


def test_a_graph_replays_on_new_values(call):
    function, inputs = call
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # capture also fails on any host synchronisation
        result = function()
    for tensor in inputs:
        tensor.data.mul_(0.5)
    graph.replay()
    assert_identical(result, function())


def test_threads_and_streams_share_nothing(call):
    function, _ = call
    expected = function()
    torch.cuda.synchronize()

    def repeat(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [function() for _ in range(10)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(8) as pool:
        for results in pool.map(repeat, range(8)):
            assert_identical(results, [expected] * len(results))


@pytest.mark.parametrize("op", [op for op in OPERATIONS if op not in ("gelu", "silu")])
def test_sees_a_weight_that_the_kernel_before_wrote(op):
    args, kwargs = map_tensors(torch.clone, sample_call(op, batch=8))
    weight = tensors_in(args)[2 if "rnn" in op else 1]
    sources = [torch.randn_like(weight) * 0.1 for _ in range(2)]

    def step(i):
        with vetted_memory(lambda _: weight):  # our own kernels are the ones that let a successor start early
            fw.silu(sources[i % 2])
        return as_tuple(getattr(fw, op)(*args, **kwargs))[0]

    graph = torch.cuda.CUDAGraph()
    with fw.strict():
        expected = [step(0), step(1)]
        with torch.cuda.graph(graph):
            results = [step(i) for i in range(1000)]
    graph.replay()
    assert not torch.equal(*expected)
    for parity in range(2):
        assert (torch.stack(results[parity::2]) == expected[parity]).all()


@pytest.mark.parametrize("op", OPERATIONS)
def test_runs_on_the_device_of_its_tensors(op):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    args, kwargs = sample_call(op)
    moved_args, moved_kwargs = map_tensors(lambda t: t.to("cuda:1"), (args, kwargs))
    with fw.strict():
        results = getattr(fw, op)(*moved_args, **moved_kwargs)
        assert torch.cuda.current_device() == 0
        assert_identical(map_tensors(lambda t: t.to("cuda:0"), results), getattr(fw, op)(*args, **kwargs))


@pytest.mark.parametrize("workload", HEADLINE, ids=lambda workload: workload.name)
def test_a_profile_shows_only_our_kernels(workload):
    inputs = workload.inputs(randn)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        workload.run(fw, *inputs)
        torch.cuda.synchronize()
    kernels = [
        event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    assert kernels
    assert all("fusewright" in name for name in kernels), kernels
