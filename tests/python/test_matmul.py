import fusewright as fw
import pytest
import torch
from fusewright._accuracy import tf32_flags
from support import NON_FINITE, at_offset, randn, run, verify, verify_gradients, with_gaps

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel_set")]

LAYOUTS = ["NN", "NT", "TN", "TT"]
SIZES = [
    (1, 1, 1),
    (1, 300, 1024),
    (5, 33, 77),
    (2, 2100, 520),
    (3, 1001, 2048),
    (8, 256, 1280),
    (16, 3000, 2048),
    (31, 40, 8),
    (64, 64, 64),
    (128, 512, 1024),
    (65, 129, 257),
    (200, 136, 9000),
    (2, 3, 100_000),
    (1024, 1536, 96),
    (1500, 1304, 1000),
    (1031, 1409, 333),
    (3000, 24, 1000),
    (512, 640, 8192),
    (2304, 2560, 520),
    (36, 44, 40_000),
    (9000, 200, 1000),
    (200, 9000, 1000),
]


def operands(m, n, k, layout="NN", draw=randn, **options):
    a = draw(m, k, **options) if layout[0] == "N" else draw(k, m, **options).T
    return a, draw(k, n, **options) if layout[1] == "N" else draw(n, k, **options).T


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_sizes(size, layout, dtype):
    verify("matmul", *operands(*size, layout, dtype=dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "size", [(128, 512, 1024), (1500, 1304, 1000), (9000, 200, 1000), (200, 9000, 1000)], ids=str
)
def test_tf32(size, layout):
    with tf32_flags(matmul=True, convolution=True):
        verify("matmul", *operands(*size, layout))
        verify("matmul", *operands(*size, layout, draw=lambda *shape: torch.rand(shape, device="cuda")))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((77,), (77,)),
        ((77,), (77, 400)),
        ((400, 77), (77,)),
        ((77,), (5, 77, 90)),
        ((5, 90, 77), (77,)),
        ((6, 70, 48), (48, 90)),
        ((70, 48), (6, 48, 90)),
        ((6, 70, 48), (6, 48, 90)),
        ((3, 1, 70, 48), (4, 48, 90)),
        ((50, 1, 64), (50, 64, 30)),
        ((2, 1, 2, 1, 2, 3, 20, 16), (2, 1, 2, 1, 1, 16, 24)),
        ((3, 64, 5000), (3, 5000, 40)),
        ((4, 3, 520, 264), (4, 3, 264, 648)),
        ((2, 1, 1000, 520), (3, 520, 776)),
    ],
    ids=str,
)
def test_vectors_and_batches(a, b, dtype):
    verify("matmul", randn(*a, dtype=dtype), randn(*b, dtype=dtype))


def test_attention_heads_are_read_in_place(dtype):
    q, k = (randn(4, 512, 6, 64, dtype=dtype).transpose(1, 2) for _ in range(2))
    verify("matmul", q, k.mT)


@pytest.mark.parametrize(
    ("a", "b"),
    [((0, 8), (8, 5)), ((5, 8), (8, 0)), ((70, 0), (0, 90)), ((3, 0), (0, 4)), ((0, 4, 8), (8, 5))],
)
def test_empty(a, b, dtype):
    verify("matmul", randn(*a, dtype=dtype), randn(*b, dtype=dtype))


@pytest.mark.parametrize("size", [(7, 90, 64), (96, 160, 256), (1280, 1408, 512)], ids=str)
@pytest.mark.parametrize(
    "scatter",
    [
        lambda t: at_offset(t, 1),
        lambda t: at_offset(t, 3),
        with_gaps,
        lambda t: t[:1].expand(t.shape),
        lambda t: t[:, :1].expand(t.shape),
    ],
    ids=["offset_1", "offset_3", "gaps", "same_rows", "same_columns"],
)
def test_strides_and_offsets(scatter, size, dtype):
    a, b = operands(*size, dtype=dtype)
    verify("matmul", scatter(a), b)
    verify("matmul", a, scatter(b.T.contiguous()).T)
    verify("matmul", scatter(a), scatter(b))


@pytest.mark.parametrize("size", [(70, 70, 70), (1283, 1411, 515)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_nothing_beyond_an_aligned_slice_is_read(layout, size, dtype):
    def sliced(rows, columns):
        return torch.full((rows + 8, 2048), torch.nan, device="cuda", dtype=dtype)[:rows, :columns].normal_()

    verify("matmul", *operands(*size, layout, draw=sliced))


@pytest.mark.parametrize(
    "size", [(256, 256, 4096), (1536, 1536, 4096), (128, 128, 65536), (1536, 1536, 65536)], ids=str
)
def test_no_truncation_bias(size):
    verify("matmul", *operands(*size, draw=lambda *shape: torch.rand(shape, device="cuda")))


def test_long_sums():
    ones = torch.ones(1, 2**25, device="cuda")
    assert run("matmul", ones, ones.T)[0].item() == 33_554_432
    for rows in (1, 128):
        signs = torch.full((rows, 131_072), 2.0, device="cuda", dtype=torch.float16)
        signs[:, 65_536:] = -2.0
        assert not run("matmul", signs, torch.ones_like(signs).T)[0].any()


WIDE_SIZES = [(4, 200, 256), (200, 136, 1000), (1536, 1408, 520), (130, 12000, 520)]


@pytest.mark.parametrize("size", WIDE_SIZES, ids=str)
@pytest.mark.parametrize("layout", ["NT", "TN"])
class TestRange:
    @pytest.mark.parametrize(
        ("scale_a", "scale_b"),
        [
            (1e-30, 1e30),
            (1e30, 1e-30),
            (1e-30, 1),
            (1e30, 1),
            (1e-18, 1e-18),
            (1e-38, 1e30),
            (1e-42, 1e36),
            (1e-20, 1e-20),
        ],
    )
    def test_uniform_scales(self, size, layout, scale_a, scale_b):
        a, b = operands(*size, layout)
        verify("matmul", a * scale_a, b * scale_b)

    @pytest.mark.parametrize("huge", [1e20, 1e30, 3.4e38])
    def test_huge_meets_tiny(self, size, layout, huge):
        a, b = operands(*size, layout)
        a[1], b[:, 2] = 0, 0
        a[1, 0], a[1, 1], b[0], b[1, 2] = huge, 1, 1 / huge, 1
        assert run("matmul", a, b)[0][1, 2].item() == pytest.approx(2, rel=2e-6)
        verify("matmul", a, b)

    @pytest.mark.parametrize("decades", [3, 8, 17])
    def test_every_element_has_its_own_scale(self, size, layout, decades):
        a, b = (t.abs() * 10 ** (decades * (2 * torch.rand_like(t) - 1)) for t in operands(*size, layout))
        verify("matmul", a, b)

    def test_scales_cancel_along_k(self, size, layout):
        a, b = operands(*size, layout)
        scales = 10 ** (20 * (2 * torch.rand(size[2], device="cuda") - 1))
        verify("matmul", a * scales, b / scales[:, None])


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize(
    "size", [(5, 200, 77), (131, 137, 1001), (132, 140, 1000), (1540, 1412, 516), (140, 9000, 1000)], ids=str
)
def test_non_finite_values_stay_in_place(size, value, dtype):
    for layout in ("NT", "TN"):
        a, b = operands(*size, layout, dtype=dtype)
        a[-1, -1], b[3, -1], b[-1, 5], a[2, 3] = value, value, 0, 1
        verify("matmul", a, b)


def test_nan_is_kept_under_tf32():
    a, b = operands(1540, 1412, 516)
    a[5, 7] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    with tf32_flags(matmul=True, convolution=True):
        verify("matmul", a, b)


@pytest.mark.parametrize(("m", "n"), [(46_341, 46_341), (65_536 * 128 + 8, 72), (72, 65_536 * 128 + 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.usefixtures("much_memory")
def test_beyond_32_bit_indices_and_65535_tiles(m, n, dtype):
    a, b = (torch.randint(-4, 5, shape, device="cuda").to(dtype) for shape in ((m, 16), (n, 16)))
    with fw.strict():
        output = fw.matmul(a, b.T)
    for part in (slice(0, 64), slice(-64, None)):
        assert torch.equal(output[part], a[part] @ b.T)
        assert torch.equal(output[:, part], a @ b[part].T)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients(layout, dtype):
    with fw.strict():
        verify_gradients("matmul", *operands(200, 136, 328, layout, dtype=dtype))


@pytest.mark.parametrize(
    ("a", "b"),
    [((6, 70, 48), (48, 90)), ((70, 48), (6, 48, 90)), ((3, 1, 70, 48), (4, 48, 90)), ((400,), (400, 500))],
)
def test_broadcast_gradients(a, b):
    with fw.strict():
        verify_gradients("matmul", randn(*a), randn(*b))
