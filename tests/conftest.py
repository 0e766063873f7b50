import fcntl
import os
import threading
import zlib
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from fusewright import _enable
from fusewright._accuracy import tf32_flags
from fusewright._steering import (
    forced_candidate,
    host_time_weighed,
    portable_kernels,
    simulated_card,
    tf32_at_any_size,
)
from fusewright._swap import _leaves
from support import IS_SIMULATED


def pytest_configure():
    """Parallel workers share the cores. With a full pool each, their threads spin against each other."""
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "0")):
        torch.set_num_threads(max(torch.get_num_threads() // workers, 1))


# Without a GPU, `enable` replaces the CPU's kernels, and hands every call on.
_enable.DISPATCH_KEY = "CUDA" if torch.cuda.is_available() else "CPU"


def pytest_runtest_setup(item):
    is_simulated = IS_SIMULATED and item.get_closest_marker("simulable")
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or is_simulated):
        if os.environ.get("FUSEWRIGHT_REQUIRE_GPU"):
            pytest.fail("FUSEWRIGHT_REQUIRE_GPU is set, but torch finds no GPU")
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _small_inputs_reach_the_kernels():
    with host_time_weighed(False), tf32_at_any_size():
        yield


@pytest.fixture(autouse=True)
def _simulator():
    with simulated_card() if IS_SIMULATED else nullcontext():
        yield


@pytest.fixture(autouse=True)
def _leave_memory_to_other_workers():
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture
def much_memory(tmp_path_factory):
    """Tests that need tens of gigabytes take turns."""
    with (tmp_path_factory.getbasetemp().parent / "much_memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["float32", "tf32", "float16", "bfloat16"])
def arithmetic(request):
    """A type, under the flags that go with it."""
    allows = request.param == "tf32"
    with tf32_flags(matmul=allows, convolution=allows):
        yield getattr(torch, request.param, torch.float32)


@pytest.fixture
def hopper():
    if not IS_SIMULATED and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU, which has every kernel")


@pytest.fixture(params=["fastest", "forced", "portable"])
def kernel_set(request):
    """Runs a test on the planners' choice, on a random one, and on a random one that other cards have."""
    seed = 0 if request.param == "fastest" else zlib.crc32(request.node.name.encode())
    with portable_kernels() if request.param == "portable" else nullcontext(), forced_candidate(seed):
        yield request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Swapped parents also fuse on the CPU here, into stock operations, so that CI covers their logic."""
    if request.param == "cpu":
        monkeypatch.setattr(_leaves, "suits_kernels", lambda weight: True)
    with tf32_flags(matmul=False, convolution=False):
        yield request.param


@pytest.fixture(params=["compiled", "in_python"])
def seats(request, monkeypatch):
    """Runs a test on both ways in which `enable` replaces aten's kernels."""
    assert _enable._native_seats.find(), "the build has no interposer for this torch"
    if request.param == "in_python":
        monkeypatch.setattr(_enable._native_seats, "find", lambda: None)
        monkeypatch.setattr(threading, "active_count", lambda: 1)  # pytest's own threads never call torch
    yield request.param
    _enable.disable()


@pytest.fixture(scope="session")
def databases():
    """Importing these takes seconds, and would freeze torch's global flags."""
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
        from torch.testing._internal.common_modules import module_db
    return op_db, module_db
