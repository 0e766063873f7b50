import fusewright as fw
import pytest
import torch
from support import ACTIVATIONS, NON_FINITE, at_offset, randn, verify, verify_gradients, with_gaps

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel_set")]

SIZES = [
    (3, 200, 333),
    (16, 2048, 5000),
    (77, 131, 333),
    (1500, 520, 1416),
    (1001, 515, 1203),
    (2040, 1536, 2008),
]


def layer(m, k, n, dtype):
    return [randn(m, k, dtype=dtype), *randn(2, n, k, dtype=dtype, scale=k**-0.5), *randn(2, n, dtype=dtype)]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_sizes_with_and_without_biases(size, dtype):
    x, gate_weight, up_weight, gate_bias, up_bias = layer(*size, dtype)
    verify("gated_linear", x, gate_weight, up_weight, gate_bias, up_bias)
    verify("gated_linear", x[None], gate_weight, up_weight, None, up_bias)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation, dtype):
    verify("gated_linear", *layer(*SIZES[3], dtype), activation=activation)


@pytest.mark.parametrize("which", [(0,), (1,), (2,), (1, 2), (3, 4)], ids=str)
@pytest.mark.parametrize(
    "scatter",
    [lambda t: at_offset(t, 1), with_gaps, lambda t: t.t().contiguous().t()],
    ids=["offset", "gaps", "T"],
)
def test_strided_arguments(scatter, which, dtype):
    verify("gated_linear", *(scatter(t) if i in which else t for i, t in enumerate(layer(*SIZES[3], dtype))))


@pytest.mark.parametrize("value", NON_FINITE)
def test_non_finite_values_stay_in_place(value, dtype):
    args = layer(*SIZES[3], dtype)
    args[1][-1, -1] = args[2][5, 0] = value
    verify("gated_linear", *args)


@pytest.mark.parametrize("activation", [None, "silu", "gelu_tanh", "sigmoid"])
@pytest.mark.parametrize("size", SIZES[2:], ids=str)
def test_gradients(size, activation, dtype):
    with fw.strict():
        verify_gradients("gated_linear", *layer(*size, dtype), activation=activation)


def test_inference_allocates_only_the_product():
    args = layer(*SIZES[-1], torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with fw.strict():
        output = fw.gated_linear(*args)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * output.nbytes
