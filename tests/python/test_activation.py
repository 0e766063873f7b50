import fusewright as fw
import pytest
import torch
from fusewright import _reference
from support import ACTIVATIONS, NON_FINITE, at_offset, randn, run, verify, verify_gradients, with_gaps

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[("gelu",), ("gelu", "tanh"), ("silu",)], ids=["gelu", "gelu_tanh", "silu"])
def function(request):
    return request.param[0], request.param[1:]


@pytest.mark.parametrize("shape", [(), (1,), (7,), (1027,), (300, 1001), (0, 5), (2, 3, 4, 5, 6, 7)])
def test_shapes(function, dtype, shape):
    op, options = function
    verify(op, randn(*shape, dtype=dtype, scale=2.0), *options)


@pytest.mark.parametrize("centre", [-60.0, -9.0, -4.5, -3.0, 0.0, 3.0])
def test_each_part_of_the_range_alone(function, centre):
    op, options = function
    verify(op, centre + randn(4096, scale=0.2), *options)


def test_tiny_values(function):
    op, options = function
    verify(op, randn(4096, scale=1e-30), *options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value(function, dtype):
    op, options = function
    x = torch.arange(-32768, 32768, device="cuda").to(torch.int16).view(dtype)
    ours, _ = run(op, x, *options)
    reference = getattr(_reference, op)(x.double(), *options)
    # The second term is the absolute error of a float32 `1 + erf`, which is stock's in the tail.
    allowed = torch.finfo(dtype).eps * reference.abs().clamp_min(torch.finfo(dtype).tiny)
    allowed += 2.0**-25 * x.double().abs().clamp_max(8)
    finite = reference.isfinite()
    assert ((ours - reference).abs() <= allowed)[finite].all()
    torch.testing.assert_close(ours[~finite], reference[~finite].to(dtype), equal_nan=True)


def test_large_inputs_come_back(function):
    op, options = function
    x = torch.tensor([10.5, 11.0, 50.0, 3e38] if op == "gelu" else [50.0, 3e38], device="cuda")
    assert torch.equal(run(op, x, *options)[0], x)
    assert (run(op, -x, *options)[0].abs() < 1e-19).all()


LAYOUTS = {
    "half": lambda x: x.chunk(2, -1)[1],
    "transposed": lambda x: x.transpose(1, 3),
    "expanded": lambda x: x[:, :1].expand(x.shape),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "first_row": lambda x: x[:, 0],
    "gaps": with_gaps,
    "offset_1": lambda x: at_offset(x, 1),
    "offset_3": lambda x: at_offset(x, 3),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout, dtype):
    x = LAYOUTS[layout](randn(3, 10, 9, 32, dtype=dtype))
    verify("gelu", x)
    assert fw.gelu(x).stride() == _reference.gelu(x).stride()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gating_and_gradients_with_strides(layout, dtype):
    x = LAYOUTS[layout](randn(3, 10, 9, 32, dtype=dtype))
    up = torch.randn_like(x, memory_format=torch.contiguous_format)
    with fw.strict():
        verify_gradients("gelu", x)
        for gate_and_up in ((x, up), (up, x)):
            verify("gated_activation", *gate_and_up)
            verify_gradients("gated_activation", *gate_and_up)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gating_with_each_activation(activation, dtype):
    gate, up = randn(2, 1027, dtype=dtype).unbind()
    up = up.clone()
    with fw.strict():
        verify_gradients("gated_activation", gate, up, activation=activation)
    gate[:3] = up[3:6] = gate.new_tensor(NON_FINITE)
    verify("gated_activation", gate, up, activation=activation)


def test_the_halves_of_a_tensor_are_read_in_vectors(dtype):
    assert verify("gated_activation", *randn(5, 70, 256, dtype=dtype).chunk(2, -1)) == "activation_vector"


def test_gating_broadcasts_and_promotes_as_stock_does():
    for gate, up in ((randn(40, 1), randn(80)), (randn(40, 8).half(), randn(40, 8))):
        verify("gated_activation", gate, up)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.usefixtures("much_memory")
def test_more_than_2_31_elements(offset):
    x = torch.ones(2**31 + 8 + offset, device="cuda", dtype=torch.float16)[offset:]
    x[-16:] = torch.arange(16, device="cuda") - 8
    with fw.strict():
        output = fw.silu(x)
    torch.testing.assert_close(output[-16:], _reference.silu(x[-16:]))
    assert output[:-16].min() == output[:-16].max() == _reference.silu(x[0])
