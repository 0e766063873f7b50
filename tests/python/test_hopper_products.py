"""What only Hopper's product kernels have: the guard's second route, panels, and each tile schedule."""

from functools import partial

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy
from fusewright._steering import redo_counters
from support import on_route, randn, run, verify

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _needs_hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def outlier_channels(*shape):
    x = randn(*shape)
    x[:, ::301] *= 1000
    return x


ORDINARY = {
    "normal": randn,
    "positive": lambda *shape: torch.rand(shape, device="cuda"),
    "relu": lambda *shape: randn(*shape).relu(),
    "softmax": lambda *shape: randn(*shape, scale=4).softmax(-1),
    "peaked_softmax": lambda *shape: randn(*shape, scale=20).softmax(-1),
    "gradients": lambda rows, k: (
        randn(rows, k, scale=1e-7) * randn(k, scale=2).exp() * randn(rows, 1, scale=2).exp()
    ),
    "outlier_channels": outlier_channels,
    "zero_rows": lambda rows, k: randn(rows, k) * (randn(rows, 1) > 0),
    "near_1e-30": lambda *shape: randn(*shape, scale=1e-30),
    "near_1e30": lambda *shape: randn(*shape, scale=1e30),
}


@pytest.mark.parametrize(
    ("rows", "columns", "route"),
    [(2048, 2048, ""), (16384, 128, "_streaming"), (128, 16384, "_streaming")],
    ids=["both_split_ahead", "split_in_registers", "split_ahead"],
)
@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_data_stays_on_the_fast_route(kind, rows, columns, route):
    a, b = ORDINARY[kind](rows, 1024), randn(1024, columns)
    with on_route("gemm_sm90_float32" + route, lambda: fw.matmul(a, b)), redo_counters() as counters:
        verify("matmul", a, b)
    tiles, redone_tiles, redone_sums = counters.tolist()
    assert redone_tiles < 0.01 * tiles
    assert redone_sums < 0.01 * rows * columns


@pytest.mark.parametrize("tf32", [False, True])
def test_the_slow_route_is_taken_only_where_it_is_needed(tf32):
    a, b = randn(2048, 512), randn(512, 2048)
    a[5, 0], b[0] = 1e20, 1e-20
    with (
        _accuracy.tf32_flags(matmul=tf32, convolution=False),
        on_route("gemm_sm90_tf32" if tf32 else "gemm_sm90_float32", lambda: fw.matmul(a, b)),
        redo_counters() as counters,
    ):
        verify("matmul", a, b)
    tiles, redone_tiles, redone_sums = counters.tolist()
    assert redone_tiles == tiles * 64 // 2048  # only the half tiles that hold row 5
    assert redone_sums < tiles / 4


@pytest.mark.parametrize("exponent", [36, 37, 40])
def test_a_redone_tile_holds_the_largest_terms_on_either_side_of_the_switch_to_float64(exponent):
    a, b = (2.0**exponent * torch.rand(shape, device="cuda") for shape in ((2048, 512), (512, 2048)))
    a[:8], b[:, :8] = 1e-15 * randn(8, 512), randn(512, 8)
    a[:8, ::64], b[::64, :8] = 1.0, 0.0  # so the first route loses all of these sums
    with on_route("gemm_sm90_float32", lambda: fw.matmul(a, b)), redo_counters() as counters:
        verify("matmul", a, b)
    assert counters.tolist()[1] > 0


@pytest.mark.parametrize("k", [16, 64, 128, 192, 256, 320, 1024])
@pytest.mark.parametrize("spread", [0.5, 1.5, 2, 2.5, 4])
def test_one_large_term_among_small_positive_ones(spread, k):
    """The worst case for tensor cores, which truncate every term to the exponent of the largest."""
    verify("matmul", randn(4096, k, scale=spread).exp(), randn(k, 4096, scale=spread).exp())


def test_k_in_the_millions():
    a, b = (torch.rand(256, 3_000_000, device="cuda") for _ in range(2))
    output, _ = run("matmul", a, b.T)
    reference = a[:16].double() @ b.double().T
    _accuracy.assert_accurate_per_element(output[:16], (a @ b.T)[:16], reference, reference)


@pytest.mark.parametrize(
    ("a", "b", "dtype"),
    [
        ((4000, 80_000), (4100, 80_000), torch.float32),
        ((5, 1000, 60_000), (5, 900, 60_000), torch.float32),
        ((4000, 80_001), (4100, 80_001), torch.bfloat16),
    ],
    ids=["rows", "batch", "aligned_copies"],
)
def test_huge_operands_are_worked_in_panels(a, b, dtype):
    a, b = (torch.randint(-1, 2, shape, device="cuda", dtype=dtype) for shape in (a, b))
    bias = torch.randint(-9, 9, b.shape[-2:-1], device="cuda", dtype=dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with fw.strict(), fw.record() as calls:
        output = fw.linear(a, b, bias) if a.ndim == 2 else fw.matmul(a, b.mT)
    assert calls[0].route.startswith("gemm_sm90")
    assert torch.cuda.max_memory_allocated() - before - output.nbytes <= 2**30
    exact = a.float() @ b.float().mT + (bias if a.ndim == 2 else 0)
    assert torch.equal(output, exact.to(dtype))


@pytest.mark.parametrize(
    ("size", "route"),
    [
        ((8192, 3072, 640), "128x256"),
        ((4096, 4096, 4096), "128x256"),
        ((2200, 3800, 1600), "128x128"),
        ((40, 14336, 4096), "128x128"),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_each_16_bit_schedule_in_each_layout(size, route, dtype):
    m, n, k = size
    for a in (randn(m, k, dtype=dtype), randn(k, m, dtype=dtype).T):
        for b in (randn(k, n, dtype=dtype), randn(n, k, dtype=dtype).T):
            with on_route(f"gemm_sm90_{route}", partial(fw.matmul, a, b)):
                verify("matmul", a, b)


def test_repeats_are_bitwise_equal_on_a_busy_gpu(dtype):
    a, b, noise = randn(3000, 1000, dtype=dtype), randn(1000, 2000, dtype=dtype), randn(2**24)
    side = torch.cuda.Stream()
    with fw.strict():
        first = fw.matmul(a, b)
        for _ in range(100):
            with torch.cuda.stream(side):
                noise.sin_()
            assert torch.equal(fw.matmul(a, b), first)
    side.synchronize()
