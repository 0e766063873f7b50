"""Each kernel of the products, convolutions and recurrences, whether or not the planners would choose it."""

import fusewright as fw
import pytest
import torch
from support import NON_FINITE, gradients, on_route, randn, verify, verify_gradients
from test_conv_transpose import LAYERS, channels_last, layer
from test_matmul import LAYOUTS, operands

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


@pytest.fixture
def dtype(arithmetic):
    return arithmetic


def verify_on(route, op, *args, reference_device=None, **kwargs):
    with on_route(route, lambda: getattr(fw, op)(*args, **kwargs)):
        verify(op, *args, **kwargs, reference_device=reference_device)


def is_exact(dtype):
    return dtype == torch.float32 and not torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    ("route", "size", "layouts"),
    [
        ("dot", (7, 301, 1001), ["NT", "TT"]),
        ("dot", (301, 7, 1001), ["NN", "NT"]),
        ("axpy.*", (7, 301, 1001), ["NN", "TN"]),
        ("axpy.*", (301, 3, 1001), ["TN", "TT"]),
        ("register_fed.*", (100, 136, 1000), ["NT"]),
        ("sm80_64x64.*", (131, 137, 1001), LAYOUTS),
        ("sm80_128x128.*", (131, 137, 1001), LAYOUTS),
    ],
    ids=str,
)
@pytest.mark.simulable
def test_products(route, size, layouts, dtype):
    for layout in layouts:
        verify_on(f"gemm_{route}", "matmul", *operands(*size, layout, dtype=dtype))


@pytest.mark.parametrize("k", [256, 16_000])
@pytest.mark.parametrize(("route", "layout"), [("axpy", "NN"), ("dot", "NT")])
def test_few_rows_of_positive_terms_pile_up_no_roundings(route, layout, k):
    args = operands(4, 17_000, k, layout, draw=lambda *shape: randn(*shape, scale=1.5).exp())
    verify_on(f"gemm_{route}.*", "matmul", *args)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tile", ["small", "large"])
@pytest.mark.parametrize(
    "size",
    [(131, 137, 3), (131, 137, 47), (131, 136, 16), (131, 136, 47), (5, 601, 47), (600, 12, 16)],
    ids=str,
)
@pytest.mark.simulable
def test_plain_float32(size, tile, layout):
    verify_on(f"gemm_fma_{tile}", "matmul", *operands(*size, layout))


@pytest.mark.parametrize(
    "size",
    [pytest.param((136, 200, 712), marks=pytest.mark.simulable), (131, 537, 1001)],
    ids=["aligned", "copied"],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_hopper_products(layout, size, dtype):
    routes = [
        "single_tile",
        "single_tile_cluster",
        *(["tf32"] if dtype == torch.float32 else ["128x128", "128x256"]),
    ]
    for route in (
        ["float32", "float32_streaming", "inline_split", "inline_split_cluster"]
        if is_exact(dtype)
        else routes
    ):
        verify_on(f"gemm_sm90_{route}", "matmul", *operands(*size, layout, dtype=dtype))


@pytest.mark.parametrize("route", ["single_tile", "128x128", "128x256"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.simulable
def test_gated_products(route, dtype):
    args = (
        randn(300, 520, dtype=dtype),
        *randn(2, 392, 520, dtype=dtype, scale=0.05),
        *randn(2, 392, dtype=dtype),
    )
    verify_on(f"gemm_sm90_{route}_gated", "gated_linear", *args)


@pytest.mark.parametrize("route", ["columns", "sm80.*", "sm90"])
@pytest.mark.parametrize("lay_out", [torch.clone, channels_last])
@pytest.mark.parametrize("name", ["k4s2", "to_rgb", "k3s2", "k3s1", "padded_past_the_taps"])
@pytest.mark.simulable
def test_convolutions(name, lay_out, route, dtype):
    (x, weight, bias), options = layer(*LAYERS[name], dtype)
    verify_on(f"conv_{route}", "conv_transpose2d", lay_out(x), weight, bias, **options)
    if route == "sm90" and is_exact(dtype):
        return
    args = lay_out(x), weight
    backward = f"conv_backward_{route}"
    with on_route(backward, lambda: gradients(fw.conv_transpose2d, args, options)), fw.strict():
        verify_gradients("conv_transpose2d", *args, **options)


@pytest.mark.parametrize("route", ["columns", "sm80.*", "sm90", "sm90_resident"])
@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("argument", [0, 1], ids=["input", "weight"])
@pytest.mark.simulable
def test_non_finite_values_in_convolutions(argument, value, route, dtype):
    args, options = layer((3, 16, 9, 11), 24, (3, 3), {"stride": 2, "padding": 1}, dtype)
    args[argument][-1, -1, -1, -1] = value
    verify_on(f"conv_{route}", "conv_transpose2d", *args, **options, reference_device="cpu")


@pytest.mark.parametrize("route", ["sm90_resident.*", "sm90(_twice|_measuring)?"])
@pytest.mark.parametrize(
    ("size", "out_channels", "kernel", "options"),
    [
        ((32, 32), 16, (4, 4), {"stride": 2}),
        ((50, 47), 16, (4, 4), {"stride": 2, "padding": 1}),
        ((19, 23), 40, (3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((20, 20), 64, (3, 3), {}),
    ],
    ids=["k4s2", "cluster", "k3s2", "k3s1"],
)
def test_convolutions_with_a_norm(size, out_channels, kernel, options, route, dtype):
    args, _ = layer((60, 12, *size), out_channels, kernel, options, dtype)
    norm = {"num_groups": 2, "norm_weight": torch.randn_like(args[2]), "pre_activation": "gelu"}
    verify_on(f"conv_{route}", "conv_transpose2d_group_norm", *args, **options, **norm, activation="silu")


@pytest.mark.parametrize(
    ("route", "width"),
    [
        *(
            pytest.param("narrow", width, marks=pytest.mark.simulable)
            for width in (20, 33, 64, 125, 130, 155, 160)
        ),
        *(
            pytest.param("narrow_cluster", width, marks=pytest.mark.simulable)
            for width in (130, 192, 203, 256)
        ),
        pytest.param("persistent", 64, marks=pytest.mark.simulable),
        pytest.param("persistent_cluster", 200, marks=pytest.mark.simulable),
        ("stepwise", 1100),
        ("stepwise", 1101),
    ],
)
def test_recurrences(route, width, dtype):
    weights = randn(width, 24 + width, scale=0.5 * width**-0.5), randn(width), randn(40, width), randn(40)
    args = (tensor.to(dtype) for tensor in (randn(37, 17, 24), randn(17, width), *weights))
    verify_on(f"rnn_{route}", "vanilla_rnn", *args)


@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 320, 8, 24), 32), ((3, 320, 200), 16), ((10, 32, 1608), 32), ((2, 300, 1000), 100)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.simulable
def test_a_norms_gradients_in_one_pass(shape, groups, dtype):
    parameters = randn(2, shape[1], dtype=dtype) if shape[1] >= 300 else ()
    with fw.strict(), fw.record() as calls:
        verify_gradients(
            "group_norm",
            randn(*shape, dtype=dtype) + 0.5,
            groups,
            *parameters,
            pre_activation="gelu",
            activation="silu",
        )
    assert calls[1].route == "group_norm_backward_held"
