"""Every door behaves as stock does: models (differential_models.py) by uses (differential_uses.py).

FUSEWRIGHT_PAIRS=1 runs every pair of uses on every model. The default takes each pair on a few.
"""

import itertools
import os

import pytest
import torch
from differential import compare
from differential_models import IMAGES, SUBJECTS
from differential_uses import USES, bfloat16, permuted_input
from emulation import emulate_kernels
from fusewright._accuracy import tf32_flags
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils.checkpoint import checkpoint

EVERY = int(os.environ.get("FUSEWRIGHT_PAIRS", "11"))


def allocate_cublas_workspaces():
    """Each thread's first products do, which would count towards one program's peak."""
    x = torch.ones(16, 16, device="cuda", requires_grad=True)
    checkpoint(lambda: torch.nn.functional.linear(x, x, x[0]).sin(), use_reentrant=False).sum().backward()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        emulate_kernels(monkeypatch)
    else:
        allocate_cublas_workspaces()
    with tf32_flags(matmul=False, convolution=False):
        yield request.param


def needs_gpu(name, uses):
    # On the CPU, stock's RNN saves a copy, and older norms crash on a channels_last input that is frozen.
    minds_layout = name in ("swap_rnn", "swap_lstm", "swap_gru") or (
        SUBJECTS[name].shape == IMAGES and torch.__version__ < (2, 14)
    )
    # There, too, InstanceNorm keeps the statistics of 16-bit input in 16 bits.
    if bfloat16 in uses and any(
        isinstance(each, _InstanceNorm) for each in SUBJECTS[name].twins()[1].modules()
    ):
        return True
    return any(use.needs_gpu or (minds_layout and use is permuted_input and len(uses) > 1) for use in uses)


def assert_all_behave(name, combinations, device):
    failures = []
    for uses in combinations:
        label = f"{name} under {' + '.join(use.__name__ for use in uses)}"
        if device == "cuda" or not needs_gpu(name, uses):
            try:
                compare(SUBJECTS[name], uses, device)
            except AssertionError as error:
                failures.append(f"{label}: {str(error)[:400]}")
    assert not failures, "\n".join(["", *failures])


@pytest.mark.parametrize("name", SUBJECTS)
def test_each_use(name, device):
    assert_all_behave(name, [(), *((use,) for use in USES.values())], device)


@pytest.mark.parametrize("name", SUBJECTS)
def test_pairs_of_uses(name, device):
    pairs = list(itertools.combinations((use for use in USES.values() if not use.is_slow), 2))
    assert_all_behave(name, pairs[list(SUBJECTS).index(name) % EVERY :: EVERY], device)
