import fusewright as fw
import pytest
import torch
from fusewright._steering import forced_candidate
from support import NON_FINITE, at_offset, randn, verify, verify_gradients, with_gaps

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("kernel_set")]

# batch, input, hidden, output
SIZES = [
    (8, 1024, 256, 128),
    (1, 600, 400, 304),
    (5, 33, 77, 91),
    (20, 100, 64, 50),
    (300, 200, 520, 136),
    (1500, 520, 1400, 64),
    (0, 8, 8, 8),
    (9, 0, 64, 40),
]


def vanilla(batch, features, hidden, outputs, dtype=torch.float32, steps=()):
    shapes = (
        (*steps, batch, features),
        (batch, hidden),
        (hidden, features + hidden),
        (hidden,),
        (outputs, hidden),
        (outputs,),
    )
    scales = 1, 0.5, (features + hidden) ** -0.5, 0.5, hidden**-0.5, 1
    return [randn(*shape, dtype=dtype, scale=scale) for shape, scale in zip(shapes, scales, strict=True)]


def cell(batch, features, hidden, _, dtype=torch.float32):
    x, state, weight, bias, *_ = vanilla(batch, features, hidden, 1, dtype)
    return [
        x,
        state,
        weight[:, :features].contiguous(),
        weight[:, features:].contiguous(),
        bias,
        bias.flip(0),
    ]


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_one_step(size, dtype):
    verify("vanilla_rnn", *vanilla(*size, dtype))


@pytest.mark.parametrize("steps", [1, 7])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_sequences(size, steps, dtype):
    verify("vanilla_rnn", *vanilla(*size, dtype, (steps,)))


def test_a_batch_first_sequence_is_read_in_place(dtype):
    x, *rest = vanilla(*SIZES[3], dtype, (6,))
    verify("vanilla_rnn", x.transpose(0, 1).contiguous().transpose(0, 1), *rest)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_cell(size, nonlinearity, dtype):
    args = cell(*size, dtype)
    verify("rnn_cell", *args, nonlinearity=nonlinearity)
    verify("rnn_cell", *args[:4], nonlinearity=nonlinearity)


@pytest.mark.parametrize("size", [SIZES[0], SIZES[4]], ids=str)
@pytest.mark.parametrize(
    "scatter",
    [lambda t: at_offset(t, 1), lambda t: at_offset(t, 3), with_gaps, lambda t: t.t().contiguous().t()],
    ids=["1", "3", "gaps", "T"],
)
def test_each_argument_strided(scatter, size, dtype):
    for op, args in (("vanilla_rnn", vanilla(*size, dtype)), ("rnn_cell", cell(*size, dtype))):
        verify(op, *map(scatter, args))
        for i in range(4):
            verify(op, *args[:i], scatter(args[i]), *args[i + 1 :])


@pytest.mark.parametrize("value", NON_FINITE)
@pytest.mark.parametrize("size", [SIZES[2], SIZES[4]], ids=str)
def test_non_finite_values_stay_in_their_row(size, value, dtype):
    args = vanilla(*size, dtype)
    args[0][-1, -1] = value
    verify("vanilla_rnn", *args)


def test_sequence_gradients(dtype):
    verify_gradients("vanilla_rnn", *vanilla(6, 80, 320, 304, dtype, (5,)))


def test_gradients_reach_an_embedding_from_the_hidden_state_alone():
    embedding, rnn = torch.nn.Embedding(10, 16).cuda(), fw.nn.VanillaRNN(16, 24, 8).cuda()
    hidden = randn(4, 24).requires_grad_()
    rnn(embedding(torch.randint(10, (3, 4), device="cuda")), hidden)[1].sum().backward()
    for tensor in (embedding.weight, hidden, rnn.i2h.weight, rnn.i2h.bias):
        assert tensor.grad.abs().sum() > 0
    assert rnn.h2o.weight.grad is None


def test_a_step_allocates_only_its_results():
    args = vanilla(*SIZES[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with forced_candidate(0):
        results = fw.vanilla_rnn(*args)
    assert torch.cuda.max_memory_allocated() - before == sum(result.nbytes for result in results)
