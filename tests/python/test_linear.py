import fusewright as fw
import pytest
import torch
from fusewright import _reference
from support import ACTIVATIONS, NON_FINITE, at_offset, randn, run, verify, verify_gradients, with_gaps

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel_set")]

SIZES = [
    (3, 200, 333),
    (16, 4096, 5000),
    (128, 1024, 512),
    (77, 131, 333),
    (2000, 520, 1416),
    (100, 8192, 4200),
]


def layer(m, k, n, dtype=torch.float32):
    return randn(m, k, dtype=dtype), randn(n, k, dtype=dtype, scale=k**-0.5), randn(n, dtype=dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_epilogues(size, activation, dtype):
    verify("linear", *layer(*size, dtype), activation=activation, scale=-1.5)


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_transposed_weight_without_bias(size, dtype):
    x, weight, _ = layer(*size, dtype)
    verify("linear", x, weight.T.contiguous().T, activation="gelu")


def test_the_two_gelus_differ():
    x, identity = torch.full((64, 64), -3.0, device="cuda"), torch.eye(64, device="cuda")
    for activation, expected in (("gelu", -0.0040497), ("gelu_tanh", -0.0036374)):
        assert run("linear", x, identity, activation=activation)[0].unique().item() == pytest.approx(
            expected, abs=1e-7
        )


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[0, 0],
        lambda x: x[:, 0],
        lambda x: x[:, :1],
        lambda x: x.transpose(0, 1),
        lambda x: x[:, :7],
        lambda x: x[None, :, None],
    ],
    ids=["batch", "vector", "first_token", "first_token_kept", "transposed", "sliced", "five_dimensions"],
)
def test_leading_dimensions(view, dtype):
    _, weight, bias = layer(1, 96, 400, dtype)
    verify("linear", view(randn(9, 50, 96, dtype=dtype)), weight, bias, activation="silu")


@pytest.mark.parametrize("size", [SIZES[0], SIZES[2], SIZES[4]], ids=str)
@pytest.mark.parametrize(
    "scatter", [lambda t: at_offset(t, 1), lambda t: at_offset(t, 3), with_gaps], ids=["1", "3", "gaps"]
)
def test_every_argument_misaligned(scatter, size, dtype):
    verify("linear", *map(scatter, layer(*size, dtype)), activation="gelu_tanh")


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("size", [SIZES[3], SIZES[4]], ids=str)
def test_non_finite_values_pass_through_the_activation(size, activation, value, dtype):
    x, weight, bias = layer(*size, dtype)
    x[-1, -1] = value
    verify("linear", x, weight, bias, activation=activation)


@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 5), (70, 0, 90), (5, 8, 0)])
def test_empty(m, k, n, dtype):
    args = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype), randn(n, dtype=dtype)
    verify("linear", *args, activation="silu")
    with fw.strict():
        verify_gradients("linear", *args, activation="silu")


@pytest.mark.parametrize("scale", [1.0, 2.0])
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "relu"])
@pytest.mark.parametrize("size", [SIZES[2], SIZES[3], SIZES[4]], ids=str)
def test_gradients(size, activation, scale, dtype):
    with fw.strict():
        verify_gradients("linear", *layer(*size, dtype), activation=activation, scale=scale)


@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_relu_gradients(scale, dtype):
    # Exact sums, because a rounding across zero would change the gradient by far more than a rounding.
    args = [torch.randint(-2, 3, shape, device="cuda").to(dtype) for shape in ((300, 40), (333, 40), (333,))]
    with fw.strict():
        verify_gradients("linear", *args, activation="relu", scale=scale)


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_broadcast_and_transposed_output_gradients(activation, dtype):
    for grad in (randn(1, dtype=dtype).expand(300, 400), randn(400, 300, dtype=dtype).T):
        with fw.strict():
            verify_gradients("linear", *layer(300, 96, 400, dtype), activation=activation, grads=[grad])


@pytest.mark.parametrize("scale", [1.0, 2.0])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_saves_no_more_than_stock(activation, scale):
    def kept_bytes(function):
        args = [tensor.requires_grad_() for tensor in layer(64, 32, 48)]
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            output = function(*args, activation=activation, scale=scale)
        return sum({t.data_ptr(): t.nbytes for t in (*saved, *args, output)}.values())

    assert kept_bytes(fw.linear) <= kept_bytes(_reference.linear)
