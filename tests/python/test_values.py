"""Any values are right on every route, and zeros stay on the fast one."""

from contextlib import nullcontext
from functools import partial

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy, _reference
from fusewright._steering import forced_candidate, portable_kernels, redo_counters
from fusewright_bench import _kinds
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import gradients, on_route, randn, run, verify

pytestmark = pytest.mark.gpu

KINDS = _kinds.STRUCTURED | _kinds.WIDE | _kinds.WIDE_MATRICES | _kinds.NON_FINITE

# name: (route, M, K, N)
ROUTES = {
    "records": ("gemm_sm90_float32", 1100, 1000, 1300),
    "short_records": ("gemm_sm90_float32", 2100, 200, 2300),
    "streaming_a": ("gemm_sm90_float32_streaming", 9000, 1000, 120),
    "streaming_b": ("gemm_sm90_float32_streaming", 120, 1000, 9000),
    "pieces": ("gemm_sm90_float32.*", 256, 20_000, 384),
    "inline_split": ("gemm_sm90_inline_split.*", 300, 260, 200),
    "register_fed": ("gemm_register_fed.*", 100, 520, 200),
    "portable": ("gemm_sm80.*", 700, 300, 600),
}


def on(name, a, b):
    if "sm90" in ROUTES[name][0] and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return on_route(ROUTES[name][0], partial(fw.matmul, a, b))


def normal_operands(name):
    _, m, k, n = ROUTES[name]
    return randn(m, k), randn(k, n)


def by_columns(matrix):
    return matrix.T.contiguous().T


@pytest.mark.parametrize("lay_out", [torch.clone, by_columns])
@pytest.mark.parametrize("name", ROUTES)
def test_each_kind_on_each_route(name, lay_out):
    with (
        portable_kernels() if name == "portable" else nullcontext(),
        on(name, *map(lay_out, normal_operands(name))),
    ):
        for kind, remake in KINDS.items():
            print(kind)
            verify("matmul", *map(lay_out, remake(*normal_operands(name))))


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_under_tf32(kind):
    a, b = KINDS[kind](randn(2100, 1000), randn(1000, 2300))
    with _accuracy.tf32_flags(matmul=True, convolution=True):
        ours, _ = run("matmul", a, b)
        wide = a.double() @ b.double(), a.double().abs() @ b.double().abs()
        # Stock's TF32 has no low parts either, but may run in full precision.
        rounded = (wide[0] + 2.0**-10 * wide[1]).float()
        _accuracy.assert_accurate_per_element(ours, torch.where(rounded.isfinite(), rounded, a @ b), *wide)


@pytest.mark.parametrize("name", ["records", "streaming_a", "streaming_b"])
@pytest.mark.parametrize("kind", [*_kinds.STRUCTURED, "near 1e-36", "near 1e30", "all NaN", "0.1% infinite"])
def test_these_stay_on_the_fast_route(kind, name):
    a, b = KINDS[kind](*normal_operands(name))
    with on(name, a, b), redo_counters() as counters:
        run("matmul", a, b)
    tiles, redone_tiles, redone_sums = counters.tolist()
    assert redone_tiles == 0
    assert redone_sums < tiles / 4


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("small", [2.0**-19, 2.0**-30, 2.0**-60])
def test_small_values_that_cancel_in_their_parts(small, name):
    """The sum of the parts is exactly zero, as if all its terms were."""
    a, b = (torch.zeros_like(t) for t in normal_operands(name))
    a[3, 70], a[3, 71], a[3, 72], b[71], b[72] = 1, small * (1 + 2.0**-23), small, 1, -1
    b[5, 9], b[6, 9], b[7, 9], a[:, 6], a[:, 7] = 1, small * (1 + 2.0**-23), small, 3, -3
    with portable_kernels() if name == "portable" else nullcontext(), on(name, a, b):
        verify("matmul", a, b)
        a[3, 71], b[6, 9] = 1.001 * small, 1.001 * small
        verify("matmul", a, b)


@pytest.mark.parametrize("name", ROUTES)
def test_sums_beyond_float32_are_infinite_with_their_sign(name):
    a, b = (1e22 * (1 + t.abs()) for t in normal_operands(name))
    a[::2] *= -1
    with portable_kernels() if name == "portable" else nullcontext(), on(name, a, b):
        assert torch.equal(run("matmul", a, b)[0], (a.double() @ b.double()).float())


def test_the_second_route_repeats_in_a_graph_on_a_busy_gpu():
    a, b = randn(3000, 520), randn(520, 3000)
    wide, _ = KINDS["opposed, 1e-20 to 1e20"](a, b)
    a[256:512], noise, side = wide[256:512], randn(2**24), torch.cuda.Stream()
    b *= torch.rand_like(b) < 0.01
    with on("records", a, b):
        with redo_counters() as counters:
            verify("matmul", a, b)
        first, graph = run("matmul", a, b)[0], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), fw.strict():
            output = fw.matmul(a, b)
    assert 0 < counters[1] < counters[0] / 5
    for _ in range(30):
        with torch.cuda.stream(side):
            noise.sin_()
        output.fill_(torch.nan)
        graph.replay()
        assert torch.equal(output, first)
    side.synchronize()


exponents = st.sampled_from([-148, -140, -126, -113, -100, -61, -40, -18, 0, 0, 0, 18, 40, 60, 91, 115, 125])
shares = st.sampled_from([0.0005, 0.01, 0.3, 1.0])
# An exponent, or None for zeros, and the shares of the lines, of K and of the elements that get it.
patches = st.lists(st.tuples(st.none() | exponents, shares, shares, shares), min_size=1, max_size=4)


def mixture(lines, k, patches):
    matrix = randn(lines, k)
    for exponent, *parts in patches:
        shapes = (lines, 1), (1, k), (lines, k)
        masks = [torch.rand(shape, device="cuda") < part for shape, part in zip(shapes, parts, strict=True)]
        values = 0 if exponent is None else (randn(lines, k).double() * 2.0**exponent).float()
        matrix = torch.where(masks[0] & masks[1] & masks[2], values, matrix)
    return matrix


@pytest.mark.parametrize("name", ROUTES)
def test_zeros_tiny_and_huge_values_in_one_tile(name):
    _, m, k, n = ROUTES[name]

    @settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
    @given(patches, patches, st.sampled_from([1.0, 0.3, 0.003]), st.booleans())
    def check(of_a, of_b, density, has_infinity):
        torch.manual_seed(0)
        a, b = mixture(m, k, of_a), mixture(n, k, of_b).T
        a, b = a * (torch.rand_like(a) < density), b * (torch.rand_like(b) < max(density, 0.1))
        is_in_range = a.double().abs() @ b.double().abs() < 2.0**127  # or stock's own order would decide
        if has_infinity:
            a[1, 2], b[3, 4] = torch.inf, -torch.inf
        wide = a.double() @ b.double(), a.double().abs() @ b.double().abs()
        # Where results are subnormal, stock's worst error would excuse any other.
        for part in (is_in_range, is_in_range & ~(wide[1] < 2.0**-120)):
            results = (torch.where(part, t, 0) for t in (run("matmul", a, b)[0], a @ b, *wide))
            _accuracy.assert_accurate_per_element(*results)

    with portable_kernels() if name == "portable" else nullcontext(), on(name, randn(m, k), randn(n, k).T):
        check()


# name: (input shape, output channels, kernel, stride, padding, output padding, groups, dilation)
LAYERS = {
    "k4s2": ((3, 72, 13, 14), 70, 4, 2, 1, 0, 1, 1),
    "k3s2": ((3, 24, 17, 9), 40, 3, 2, 1, 1, 1, 1),
    "k3s1": ((2, 40, 20, 21), 24, 3, 1, 0, 0, 1, 1),
    "k5s3": ((2, 136, 7, 8), 20, 5, 3, 2, 0, 1, 1),
    "dilated": ((2, 32, 9, 11), 48, 2, 2, 0, 0, 2, 3),
    "depthwise": ((4, 40, 9, 11), 40, 3, 2, 1, 0, 40, 1),
}


@pytest.mark.parametrize(
    ("dtype", "tf32"), [(torch.float16, False), (torch.float32, True), (torch.float32, False)]
)
@pytest.mark.parametrize("name", LAYERS)
def test_each_kind_in_a_convolution_and_its_gradients(name, dtype, tf32):
    shape, channels, kernel, *options = LAYERS[name]
    x = randn(*shape, dtype=dtype)
    weight = randn(shape[1], channels // options[3], kernel, kernel, dtype=dtype, scale=0.05)
    grad = torch.randn_like(_reference.conv_transpose2d(x, weight, None, *options))
    kinds = _kinds.NON_FINITE | {"few infinite": lambda x, w: (_kinds._with_infinities(x, 5e-5), w)}
    if dtype == torch.float32:
        kinds |= _kinds.WIDE | ({} if tf32 else {"tiny weights": lambda x, w: (1e30 * x, 1e-37 * w)})

    def results(module, tensors):
        (x, weight, grad), call = tensors, (None, *options)
        output = module.conv_transpose2d(x, weight, *call)
        return output, *gradients(module.conv_transpose2d, (x, weight, *call), {}, [grad])[0]

    for kind, remake in kinds.items():
        for tensors in ((*remake(x, weight), grad), (x, *remake(grad, weight)[::-1])):
            with torch.backends.cudnn.flags(enabled=False):  # it multiplies its own padding
                reference = results(_reference, [t.double() for t in tensors])
            with _accuracy.tf32_flags(matmul=False, convolution=tf32):
                stock = results(_reference, tensors)
                for seed in range(8):
                    with (
                        fw.strict(),
                        fw.record() as calls,
                        forced_candidate(seed),
                        _accuracy.poisoned_memory(),
                    ):
                        ours = results(fw, tensors)
                    for index, triple in enumerate(zip(ours, stock, reference, strict=True)):
                        print(kind, tensors[2] is grad, index, [call.route for call in calls])
                        _accuracy.assert_accurate(*triple, unit=_accuracy.TF32_UNIT if tf32 else None)
