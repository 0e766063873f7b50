"""`fw.nn.RNN`, `LSTM` and `GRU` beside torch's."""

import copy
import io
import random
import warnings
from contextlib import nullcontext

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy
from fusewright._steering import forced_candidate, listed_candidates
from support import DEVICE, IS_SIMULATED, NON_FINITE, at_offset, randn, tensors_in, with_gaps
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

gpu = pytest.mark.gpu


@pytest.fixture(params=["RNN", "LSTM", "GRU"])
def kind(request):
    return request.param


def twins(kind, *args, dtype=torch.float32, **kwargs):
    """Ours, stock's and stock's in float64, with the same weights."""
    ours = getattr(fw.nn, kind)(*args, **kwargs, device=DEVICE, dtype=dtype)
    others = [
        getattr(nn, kind)(*args, **kwargs, device=DEVICE, dtype=each) for each in (dtype, torch.float64)
    ]
    for other in others:
        other.load_state_dict(ours.state_dict())
    return ours, *others


def as_state(module, tensors):
    """None, the hidden state, or an LSTM's pair."""
    if not tensors:
        return None
    return (tensors[0], tensors[-1]) if isinstance(module, nn.LSTM) else tensors[0]


def results_of(module, x, hidden, lengths, used):
    """The output and the last states, then the gradients of the inputs and of all parameters."""
    dtype = next(module.parameters()).dtype
    cell = 2 * hidden.flip(-1) if hidden is not None and isinstance(module, nn.LSTM) else None
    if hidden is not None and module.proj_size:
        hidden = hidden[..., : module.proj_size].contiguous()
    leaves = [t.detach().to(dtype).requires_grad_() for t in (x, hidden, cell) if t is not None]
    sequence = (
        leaves[0] if lengths is None else pack_padded_sequence(leaves[0], lengths, enforce_sorted=False)
    )
    output, last = module(sequence, as_state(module, leaves[1:]))
    results = output.data if isinstance(output, PackedSequence) else output, *tensors_in(last)
    used = used or range(len(results))
    generator = torch.Generator(x.device).manual_seed(1)
    grads = [
        torch.randint(-8, 9, results[i].shape, generator=generator, device=x.device).to(dtype) / 8
        for i in used
    ]
    found = torch.autograd.grad([results[i] for i in used], [*leaves, *module.parameters()], grads)
    return [*(result.detach() for result in results), *found]


def verify(modules, x, hidden=None, lengths=None, used=None, count=None):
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
            (1, 7, 300, 333),
        ],
        ids=str,
    )
    def test_sizes(self, kind, size, dtype):
        steps, batch, features, width = size
        verify(
            twins(kind, features, width, dtype=dtype),
            randn(steps, batch, features, dtype=dtype),
            randn(1, batch, width, dtype=dtype),
        )

    @pytest.mark.parametrize("width", [70, 256, 500, 700])
    def test_float32_accuracy_when_tf32_is_off(self, kind, width):
        with _accuracy.tf32_flags(matmul=False, convolution=False):
            verify(twins(kind, 24, width, bidirectional=True), randn(11, 13, 24))

    @pytest.mark.parametrize("width", [66, 320, 1030])
    @pytest.mark.parametrize("has_hidden", [False, True])
    def test_packed_in_both_directions(self, kind, has_hidden, width, dtype):
        lengths = [3, 11, 1, 7, 11, 2, 9, 9, 4, 1, 6]
        hidden = randn(4, 11, width, dtype=dtype) if has_hidden else None
        verify(
            twins(kind, 12, width, 2, bidirectional=True, dtype=dtype),
            randn(11, 11, 12, dtype=dtype),
            hidden,
            lengths,
        )

    def test_a_packed_sequence_of_many_steps(self, kind):
        verify(twins(kind, 8, 64), randn(1000, 6, 8), lengths=[1000, 961, 960, 480, 479, 1])

    @pytest.mark.parametrize("used", [(0,), (-1,)], ids=["output", "last"])
    def test_the_gradient_of_one_result(self, kind, used):
        verify(twins(kind, 16, 96, bidirectional=True), randn(6, 7, 16), used=used)

    @pytest.mark.parametrize("width", [96, 800])
    def test_relu(self, width):
        with _accuracy.tf32_flags(matmul=False, convolution=False):
            verify(
                twins("RNN", 16, width, nonlinearity="relu", bias=False), randn(6, 7, 16), randn(1, 7, width)
            )

    @pytest.mark.parametrize("scatter", [lambda t: at_offset(t, 1), with_gaps], ids=["1", "gaps"])
    def test_every_argument_strided(self, kind, scatter, dtype):
        modules = twins(kind, 24, 128, dtype=dtype)
        for parameter in modules[0].parameters():
            parameter.data = scatter(parameter.data)
        verify(
            modules,
            scatter(randn(6, 7, 24, dtype=dtype)),
            scatter(randn(1, 7, 128, dtype=dtype)).contiguous(),
        )

    @pytest.mark.parametrize("value", NON_FINITE)
    def test_non_finite_values_stay_in_their_sample(self, kind, value, dtype):
        x = randn(6, 7, 24, dtype=dtype)
        x[3, 2, -1] = value
        verify(twins(kind, 24, 130, dtype=dtype), x, count=2)

    @pytest.mark.parametrize("tf32", [False, True])
    def test_error_after_1024_steps(self, kind, tf32, dtype):
        with _accuracy.tf32_flags(matmul=False, convolution=tf32):
            verify(twins(kind, 32, 256, dtype=dtype), randn(1024, 4, 32, dtype=dtype))

    def test_saturated_gates(self, kind, dtype):
        with _accuracy.tf32_flags(matmul=False, convolution=False):
            verify(twins(kind, 32, 128, dtype=dtype), randn(64, 9, 32, dtype=dtype, scale=30))

    @pytest.mark.parametrize("seed", range(12))
    def test_random_layers_on_any_candidate(self, kind, seed):
        dice = random.Random(f"{kind} {seed}")
        steps, batch, features, width = (
            round(2 ** dice.uniform(*bits)) for bits in ((0, 3), (3, 5), (3, 6), (4.5, 8.5))
        )
        dtype = dice.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
        layers, directions = dice.choices((1, 2), k=2)
        options = {"bias": dice.random() < 0.7, "bidirectional": directions == 2, "dtype": dtype}
        hidden = dice.choice([None, randn(layers * directions, batch, width, dtype=dtype)])
        lengths = dice.choice([None, [dice.randint(1, steps) for _ in range(batch)]])
        modules, x = (
            twins(kind, features, width, layers, **options),
            randn(steps, batch, features, dtype=dtype),
        )
        with (
            forced_candidate(dice.randrange(1, 257)),
            _accuracy.tf32_flags(matmul=False, convolution=dice.random() < 0.5),
        ):
            verify(modules, x, hidden, lengths)

    def test_4096_units(self, kind):
        assert (
            verify(twins(kind, 16, 4096, dtype=torch.float16), randn(3, 4, 16, dtype=torch.float16))
            == "rnn_stepwise"
        )


@gpu
@pytest.mark.simulable
class TestRoutes:
    """Small enough for the simulator."""

    @pytest.mark.parametrize(
        ("width", "lengths"),
        [(40, None), (37, None), (34, [2, 4, 1, 4, 3, 1, 2, 2, 3])],
        ids=["even", "odd", "packed"],
    )
    @pytest.mark.parametrize("has_hidden", [False, True])
    def test_every_route_in_both_directions(self, kind, has_hidden, width, lengths, dtype):
        modules, x = twins(kind, 12, width, bidirectional=True, dtype=dtype), randn(4, 9, 12, dtype=dtype)
        hidden = randn(2, 9, width, dtype=dtype) if has_hidden else None
        with fw.record() as calls:
            for number in range(1, 6):
                with forced_candidate(number):
                    verify(modules, x, hidden, lengths)
        for passes in (calls[::2], calls[1::2]):
            assert {call.route for call in passes} >= {
                "rnn_persistent",
                "rnn_persistent_cluster",
                "rnn_stepwise",
            }

    @pytest.mark.usefixtures("hopper")
    @pytest.mark.parametrize(
        ("width", "batch", "bidirectional", "lengths"),
        [(32, 35, False, None), (62, 3, False, None), (21, 10, True, [2, 11, 1, 4, 3, 1, 2, 9, 3, 11])],
        ids=["samples", "units", "packed"],
    )
    @pytest.mark.parametrize("is_refused", [False, True] if IS_SIMULATED else [False])
    def test_every_shape_of_a_grid(
        self, kind, width, batch, bidirectional, lengths, dtype, is_refused, monkeypatch
    ):
        if is_refused:
            monkeypatch.setenv("SIMULATED_SMS_OF_STREAM", "0")
        modules = twins(kind, 12, width, bidirectional=bidirectional, dtype=dtype)
        x, hidden = randn(11, batch, 12, dtype=dtype), randn(1 + bidirectional, batch, width, dtype=dtype)
        with listed_candidates() as candidates, fw.strict():
            results_of(modules[0], x, hidden, lengths, None)
        numbers = {candidate.number for candidate in candidates if candidate.route == "rnn_grid"}
        assert numbers
        for number in numbers:
            with forced_candidate(number):
                verify(modules, x, hidden, lengths)

    @pytest.mark.filterwarnings("ignore:LSTM with projections")
    @pytest.mark.parametrize("lengths", [None, [2, 4, 1, 4, 3, 1, 2, 2, 3]], ids=["even", "packed"])
    @pytest.mark.parametrize(
        "options", [{"bidirectional": True}, {"bias": False}], ids=["both", "first_state"]
    )
    def test_a_projection(self, options, lengths, dtype):
        modules = twins("LSTM", 12, 64, 2, proj_size=24, **options, dtype=dtype)
        hidden = None if "bidirectional" in options else randn(2, 9, 64, dtype=dtype)
        if hidden is None and lengths is None:
            verify(modules, randn(4, 9, 12, dtype=dtype), randn(4, 9, 64, dtype=dtype), None)
        verify(modules, randn(4, 9, 12, dtype=dtype), hidden, lengths)

    @pytest.mark.parametrize("kind", ["LSTM", "GRU"])
    @pytest.mark.parametrize(
        "scatter", [torch.clone, lambda t: at_offset(t, 1), with_gaps], ids=["dense", "1", "gaps"]
    )
    @pytest.mark.parametrize(("batch", "features"), [(8, 600), (3, 21), (21, 40)])
    def test_a_single_step(self, kind, batch, features, scatter, dtype):
        modules = twins(kind, features, 72, dtype=dtype)
        for parameter in modules[0].parameters():
            parameter.data = scatter(parameter.data)
        x, hidden = randn(1, batch, features, dtype=dtype), randn(1, batch, 72, dtype=dtype)
        assert verify(modules, scatter(x), hidden if batch >= 8 else None) == "rnn_single_step"

    @pytest.mark.parametrize("kind", ["LSTMCell", "GRUCell"])
    @pytest.mark.parametrize("batch", [(), (5,), (20,)], ids=str)
    @pytest.mark.parametrize("bias", [False, True])
    def test_cells_in_a_loop(self, kind, bias, batch, dtype):
        def results_of_loop(cell, steps):
            state = None
            for x in steps:
                state = cell(x, state)
                tensors_in(state)[0].mul_(2)  # as on stock, it is free to be written
            loss = sum(each.square().sum() for each in tensors_in(state))
            return *tensors_in(state), *torch.autograd.grad(loss, list(cell.parameters()))

        ours, *others = twins(kind, 24, 128, bias=bias, dtype=dtype)
        x = randn(3, *batch, 24, dtype=dtype)
        with fw.strict():
            found = results_of_loop(ours, x)
        for results in zip(
            found, *(results_of_loop(cell, x.to(cell.weight_ih.dtype)) for cell in others), strict=True
        ):
            _accuracy.assert_accurate(*results)


@gpu
class TestInterface:
    @pytest.mark.parametrize("batch_first", [False, True])
    @pytest.mark.parametrize("shape", [(9, 7, 20), (9, 20)], ids=["batched", "unbatched"])
    def test_layouts(self, kind, shape, batch_first):
        modules = twins(kind, 20, 64, 3, batch_first=batch_first, bidirectional=True)
        batch = () if len(shape) == 2 else (shape[not batch_first],)
        verify(modules, randn(*shape), randn(6, *batch, 64))

    def test_dropout_acts_between_layers_in_training_only(self, kind):
        ours, stock, _ = twins(kind, 8, 32, 2, dropout=1.0)
        x = randn(5, 3, 8)
        for training in (True, False):
            with _accuracy.tf32_flags(matmul=False, convolution=False):
                torch.testing.assert_close(ours.train(training)(x), stock.train(training)(x))
        ours.dropout = 0.5
        assert not torch.equal(ours.train()(x)[0], ours(x)[0])

    def test_backward_in_eval_mode(self, kind):
        ours, *others = twins(kind, 8, 64)
        verify((ours.eval(), *others), randn(5, 9, 8))

    def test_parametrized_weights_and_updates_through_data(self, kind):
        modules = twins(kind, 8, 64)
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
    def test_autocast(self, kind, low, is_lowered):
        modules, x = twins(kind, 8, 64), randn(5, 9, 8, dtype=low if is_lowered else torch.float32)
        with torch.autocast("cuda", low):
            ours, stock = (module(x)[0] for module in modules[:2])
        _accuracy.assert_accurate(ours, stock, modules[2](x.double())[0])
        ours.sum().backward()
        assert modules[0].weight_hh_l0.grad.dtype == torch.float32

    def test_second_derivatives(self, kind):
        def penalty_gradients(module, x):
            x = x.clone().requires_grad_()
            (first,) = torch.autograd.grad(module(x)[0].sin().sum(), x, create_graph=True)
            return torch.autograd.grad(first.square().sum(), module.weight_hh_l0)[0]

        modules, x = twins(kind, 8, 64), randn(5, 9, 8)
        with torch.backends.cudnn.flags(enabled=False):
            found = [penalty_gradients(module, x.to(module.weight_hh_l0.dtype)) for module in modules]
        _accuracy.assert_accurate(*found)

    def test_a_graph_replays_a_packed_sequence(self, kind):
        module = getattr(fw.nn, kind)(8, 256, device="cuda")
        sequence = pack_padded_sequence(randn(9, 3, 8), [9, 5, 2])
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), fw.strict():
            module(sequence)
            with torch.cuda.graph(graph):
                _, last = module(sequence)
            sequence.data.mul_(0.5)
            graph.replay()
            torch.testing.assert_close(last, module(sequence)[1], rtol=0, atol=0)

    @pytest.mark.usefixtures("hopper")
    def test_a_stream_that_has_a_part_of_the_card(self):
        modules, x = twins("LSTM", 8, 512), randn(40, 64, 8)
        assert verify(modules, x) == "rnn_grid"
        torch.cuda.synchronize()
        part = torch.cuda.green_contexts.GreenContext.create(num_sms=32, device_id=0)
        part.set_context()
        try:
            # The context is this thread's alone, so autograd's thread would not wait for its stream.
            with fw.strict(), _accuracy.poisoned_memory(), torch.autograd.set_multithreading_enabled(False):
                ours = results_of(modules[0], x, None, None, None)
            torch.cuda.synchronize()
        finally:
            part.pop_context()
        for results in zip(
            ours, *(results_of(module, x, None, None, None) for module in modules[1:]), strict=True
        ):
            _accuracy.assert_accurate(*results, unit=_accuracy.TF32_UNIT)

    @pytest.mark.parametrize(("width", "batch"), [(256, 96), (512, 64)])
    def test_streams_that_together_want_more_than_the_card(self, kind, width, batch):
        module, x = (
            getattr(fw.nn, kind)(8, width * (1 + (kind == "RNN")), device="cuda"),
            randn(200, batch, 8),
        )
        with torch.no_grad(), fw.strict():
            expected, results = module(x)[1], []
            for _ in range(8):
                stream = torch.cuda.Stream()
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    results.append(module(x)[1])
        torch.cuda.synchronize()
        torch.testing.assert_close(results, [expected] * len(results), rtol=0, atol=0)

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
    def test_refuses_what_stock_refuses(self, kind, shapes):
        errors = []
        for module in twins(kind, 8, 16)[:2]:
            with pytest.raises((RuntimeError, ValueError, AssertionError)) as caught:
                module(randn(*shapes[0]), as_state(module, [randn(*shape) for shape in shapes[1:]]))
            errors.append((caught.type, str(caught.value)))
        assert errors[0] == errors[1]

    @pytest.mark.parametrize("is_packed", [False, True])
    def test_compiles_whole(self, kind, is_packed):
        def with_gradients(function, x):
            """Of all results, since a trace puts zeros for a missing one, which may change the plan."""
            results = [each for each in tensors_in(function(x)) if each.is_floating_point()]
            return results, torch.autograd.grad(
                results, list(module.parameters()), [t.detach().sin() for t in results]
            )

        torch.compiler.reset()
        module = getattr(fw.nn, kind)(8, 32, 2, bidirectional=True, device="cuda")
        compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
        with torch._dynamo.config.patch(allow_rnn=True):
            for steps in (5, 7):
                x = randn(steps, 3, 8)
                x = pack_padded_sequence(x, [2, steps, 3], enforce_sorted=False) if is_packed else x
                with fw.strict():
                    torch.testing.assert_close(
                        with_gradients(compiled, x), with_gradients(module, x), rtol=0, atol=0
                    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_checkpoints_and_copies(kind, device):
    arguments = {"input_size": 8, "hidden_size": 16, "num_layers": 2, "bidirectional": True, "device": device}
    ours, stock, again = (getattr(each, kind)(**arguments) for each in (fw.nn, nn, fw.nn))
    stock.load_state_dict(ours.state_dict())
    again.load_state_dict(stock.state_dict())
    stored = io.BytesIO()
    torch.save(ours, stored)
    stored.seek(0)
    x = torch.randn(4, 3, 8, device=device)
    with fw.strict() if device != "cpu" else nullcontext():
        for twin in (again, copy.deepcopy(ours), torch.load(stored, weights_only=False)):
            torch.testing.assert_close(twin(x), ours(x), rtol=0, atol=0)


def test_a_short_sequence_with_a_projection_is_left_to_stock():
    ours, stock = (each.LSTM(8, 16, proj_size=4) for each in (fw.nn, nn))
    stock.load_state_dict(ours.state_dict())
    x = torch.randn(4, 3, 8)
    with fw.record() as calls, torch.backends.mkldnn.flags(enabled=False):
        torch.testing.assert_close(ours(x), stock(x), rtol=0, atol=0)
    assert "proj_size" in calls[0].reason
