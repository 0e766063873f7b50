"""`fw.nn.RNN` beside torch's."""

import copy
import io
import warnings
from contextlib import nullcontext

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy
from support import NON_FINITE, at_offset, randn, with_gaps
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

gpu = pytest.mark.gpu


def twins(*args, dtype=torch.float32, **kwargs):
    """Ours, stock's and stock's in float64, with the same weights."""
    ours = fw.nn.RNN(*args, **kwargs, device="cuda", dtype=dtype)
    others = [nn.RNN(*args, **kwargs, device="cuda", dtype=kind) for kind in (dtype, torch.float64)]
    for other in others:
        other.load_state_dict(ours.state_dict())
    return ours, *others


def results_of(module, x, hidden, lengths, used):
    """Both results, then the gradients of the inputs and of all parameters."""
    dtype = next(module.parameters()).dtype
    leaves = [t.detach().to(dtype).requires_grad_() for t in (x, hidden) if t is not None]
    sequence = (
        leaves[0] if lengths is None else pack_padded_sequence(leaves[0], lengths, enforce_sorted=False)
    )
    output, last = module(sequence, *leaves[1:])
    results = output.data if isinstance(output, PackedSequence) else output, last
    generator = torch.Generator(x.device).manual_seed(1)
    grads = [
        torch.randint(-8, 9, results[i].shape, generator=generator, device=x.device).to(dtype) / 8
        for i in used
    ]
    found = torch.autograd.grad([results[i] for i in used], [*leaves, *module.parameters()], grads)
    return [*(result.detach() for result in results), *found]


def verify(modules, x, hidden=None, lengths=None, used=(0, 1), count=None):
    with fw.strict(), fw.record() as calls, _accuracy.poisoned_memory():
        ours = results_of(modules[0], x, hidden, lengths, used)
    stock, reference = (results_of(module, x, hidden, lengths, used) for module in modules[1:])
    unit = _accuracy.TF32_UNIT if x.dtype == torch.float32 and torch.backends.cudnn.allow_tf32 else None
    for results in list(zip(ours, stock, reference, strict=True))[:count]:
        _accuracy.assert_accurate(*results, unit=unit)
    assert ours[0].stride() == stock[0].stride() or 1 in ours[0].shape or not ours[0].numel()
    return calls[0].route


@gpu
@pytest.mark.usefixtures("kernel_set")
class TestKernels:
    # steps, batch, input, hidden
    @pytest.mark.parametrize(
        "size",
        [
            (1, 40, 24, 64),
            (20, 8, 40, 256),
            (12, 5, 33, 77),
            (9, 19, 16, 130),
            (10, 3, 8, 512),
            (4, 300, 8, 100),
            (3, 9, 8, 1100),
            (5, 0, 8, 8),
        ],
        ids=str,
    )
    def test_sizes(self, size, dtype):
        steps, batch, features, width = size
        verify(
            twins(features, width, dtype=dtype),
            randn(steps, batch, features, dtype=dtype),
            randn(1, batch, width, dtype=dtype),
        )

    @pytest.mark.parametrize("width", [70, 256, 500, 700])
    def test_float32_accuracy_when_tf32_is_off(self, width):
        with _accuracy.tf32_flags(matmul=False, convolution=False):
            verify(twins(24, width, bidirectional=True), randn(11, 13, 24))

    @pytest.mark.parametrize("width", [66, 320, 1030])
    @pytest.mark.parametrize("has_hidden", [False, True])
    def test_packed_in_both_directions(self, has_hidden, width, dtype):
        lengths = [3, 11, 1, 7, 11, 2, 9, 9, 4, 1, 6]
        hidden = randn(4, 11, width, dtype=dtype) if has_hidden else None
        verify(
            twins(12, width, 2, bidirectional=True, dtype=dtype),
            randn(11, 11, 12, dtype=dtype),
            hidden,
            lengths,
        )

    def test_a_packed_sequence_of_many_steps(self):
        verify(twins(8, 64), randn(1000, 6, 8), lengths=[1000, 961, 960, 480, 479, 1])

    @pytest.mark.parametrize("used", [(0,), (1,)], ids=["output", "last"])
    def test_the_gradient_of_one_result(self, used):
        verify(twins(16, 96, bidirectional=True), randn(6, 7, 16), used=used)

    @pytest.mark.parametrize("width", [96, 800])
    def test_relu(self, width):
        with _accuracy.tf32_flags(matmul=False, convolution=False):
            verify(twins(16, width, nonlinearity="relu", bias=False), randn(6, 7, 16), randn(1, 7, width))

    @pytest.mark.parametrize("scatter", [lambda t: at_offset(t, 1), with_gaps], ids=["1", "gaps"])
    def test_every_argument_strided(self, scatter, dtype):
        modules = twins(24, 128, dtype=dtype)
        for parameter in modules[0].parameters():
            parameter.data = scatter(parameter.data)
        verify(
            modules,
            scatter(randn(6, 7, 24, dtype=dtype)),
            scatter(randn(1, 7, 128, dtype=dtype)).contiguous(),
        )

    @pytest.mark.parametrize("value", NON_FINITE)
    def test_non_finite_values_stay_in_their_sample(self, value, dtype):
        x = randn(6, 7, 24, dtype=dtype)
        x[3, 2, -1] = value
        verify(twins(24, 130, dtype=dtype), x, count=2)

    @pytest.mark.parametrize("tf32", [False, True])
    def test_error_after_1024_steps(self, tf32, dtype):
        with _accuracy.tf32_flags(matmul=False, convolution=tf32):
            verify(twins(32, 256, dtype=dtype), randn(1024, 4, 32, dtype=dtype))

    def test_4096_units(self):
        assert (
            verify(twins(16, 4096, dtype=torch.float16), randn(3, 4, 16, dtype=torch.float16))
            == "rnn_stepwise"
        )


@gpu
class TestInterface:
    @pytest.mark.parametrize("batch_first", [False, True])
    @pytest.mark.parametrize("shape", [(9, 7, 20), (9, 20)], ids=["batched", "unbatched"])
    def test_layouts(self, shape, batch_first):
        modules = twins(20, 64, 3, batch_first=batch_first, bidirectional=True)
        batch = () if len(shape) == 2 else (shape[not batch_first],)
        verify(modules, randn(*shape), randn(6, *batch, 64))

    def test_dropout_acts_between_layers_in_training_only(self):
        ours, stock, _ = twins(8, 32, 2, dropout=1.0)
        x = randn(5, 3, 8)
        for training in (True, False):
            with _accuracy.tf32_flags(matmul=False, convolution=False):
                torch.testing.assert_close(ours.train(training)(x), stock.train(training)(x))
        ours.dropout = 0.5
        assert not torch.equal(ours.train()(x)[0], ours(x)[0])

    def test_backward_in_eval_mode(self):
        ours, *others = twins(8, 64)
        verify((ours.eval(), *others), randn(5, 9, 8))

    def test_parametrized_weights_and_updates_through_data(self):
        modules = twins(8, 64)
        for module in modules:
            parametrizations.weight_norm(module, "weight_hh_l0")
            module.flatten_parameters()
        for module in modules[1:]:
            module.load_state_dict(modules[0].state_dict())
        for _ in range(2):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # cuDNN would like its weights in one buffer
                verify(modules, randn(5, 9, 8))
            for module in modules:
                module.weight_ih_l0.data.mul_(0.5)

    @pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
    @pytest.mark.parametrize("is_lowered", [False, True])
    def test_autocast(self, low, is_lowered):
        modules, x = twins(8, 64), randn(5, 9, 8, dtype=low if is_lowered else torch.float32)
        with torch.autocast("cuda", low):
            ours, stock = (module(x)[0] for module in modules[:2])
        _accuracy.assert_accurate(ours, stock, modules[2](x.double())[0])
        ours.sum().backward()
        assert modules[0].weight_hh_l0.grad.dtype == torch.float32

    def test_second_derivatives(self):
        def penalty_gradients(module, x):
            x = x.clone().requires_grad_()
            (first,) = torch.autograd.grad(module(x)[0].sin().sum(), x, create_graph=True)
            return torch.autograd.grad(first.square().sum(), module.weight_hh_l0)[0]

        modules, x = twins(8, 64), randn(5, 9, 8)
        with torch.backends.cudnn.flags(enabled=False):
            found = [penalty_gradients(module, x.to(module.weight_hh_l0.dtype)) for module in modules]
        _accuracy.assert_accurate(*found)

    def test_a_graph_replays_a_packed_sequence(self):
        module = fw.nn.RNN(8, 256, device="cuda")
        sequence = pack_padded_sequence(randn(9, 3, 8), [9, 5, 2])
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad():
            module(sequence)
            with torch.cuda.graph(graph):
                _, last = module(sequence)
            sequence.data.mul_(0.5)
            graph.replay()
            assert torch.equal(last, module(sequence)[1])

    def test_streams_that_together_want_more_than_the_card(self):
        module, x = fw.nn.RNN(8, 512, device="cuda"), randn(200, 96, 8)
        with torch.no_grad():
            expected, results = module(x)[1], []
            for _ in range(8):
                stream = torch.cuda.Stream()
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    results.append(module(x)[1])
        torch.cuda.synchronize()
        assert all(torch.equal(result, expected) for result in results)

    @pytest.mark.parametrize(
        "shapes",
        [
            ((5, 3, 9),),
            ((5,),),
            ((0, 3, 8),),
            ((5, 3, 8), (1, 4, 16)),
            ((5, 3, 8), (2, 3, 16)),
            ((5, 8), (1, 1, 16)),
            ((5, 3, 8), (3, 16)),
        ],
        ids=str,
    )
    def test_refuses_what_stock_refuses(self, shapes):
        errors = []
        for module in twins(8, 16)[:2]:
            with pytest.raises((RuntimeError, ValueError, AssertionError)) as caught:
                module(*(randn(*shape) for shape in shapes))
            errors.append((caught.type, str(caught.value)))
        assert errors[0] == errors[1]

    @pytest.mark.parametrize("is_packed", [False, True])
    def test_compiles_whole(self, is_packed):
        torch.compiler.reset()
        module = fw.nn.RNN(8, 32, 2, bidirectional=True, device="cuda")
        compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
        with torch._dynamo.config.patch(allow_rnn=True):
            for steps in (5, 7):
                x = randn(steps, 3, 8)
                x = pack_padded_sequence(x, [2, steps, 3], enforce_sorted=False) if is_packed else x
                lasts = [function(x)[1] for function in (compiled, module)]
                grads = [torch.autograd.grad(last.sum(), list(module.parameters())) for last in lasts]
                torch.testing.assert_close((lasts[0], grads[0]), (lasts[1], grads[1]), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_checkpoints_and_copies(device):
    arguments = {"input_size": 8, "hidden_size": 16, "num_layers": 2, "bidirectional": True, "device": device}
    ours, stock, again = fw.nn.RNN(**arguments), nn.RNN(**arguments), fw.nn.RNN(**arguments)
    stock.load_state_dict(ours.state_dict())
    again.load_state_dict(stock.state_dict())
    stored = io.BytesIO()
    torch.save(ours, stored)
    stored.seek(0)
    x = torch.randn(4, 3, 8, device=device)
    with fw.strict() if device != "cpu" else nullcontext():
        for twin in (again, copy.deepcopy(ours), torch.load(stored, weights_only=False)):
            torch.testing.assert_close(twin(x), ours(x), rtol=0, atol=0)
