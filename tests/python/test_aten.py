"""The operators that `enable` replaces: PyTorch's own samples, and the forms that those lack."""

import fusewright as fw
import pytest
import torch
import torch.nn.functional as F
from fusewright import _accuracy
from fusewright._accuracy import as_tuple, in_float64, tf32_flags
from fusewright._native import extension
from fusewright._steering import vetted_memory
from fusewright.ops._conv import CONVOLUTIONS
from support import at_offset, on_an_h100, randn, with_gaps
from test_torch_samples import compare, op_info
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
SAMPLED = ["mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "einsum", "group_norm", *CONVOLUTIONS]


@pytest.fixture(autouse=True)
def _exact():
    with tf32_flags(matmul=False, convolution=False):
        yield


def on_kernels(function):
    return fw.enabled()(fw.strict()(function))


def ours_among(calls):
    return [call.op for call in calls if call.route != "stock"]


class Rehearsal(TorchDispatchMode):
    """Plans each call of a replaced operator on meta tensors, and holds what it accepts to stock's result."""

    def __init__(self):
        super().__init__()
        self.accepted = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs, found = operator.name(), kwargs or {}, None
        if name in extension.replaced_operators():
            rest = [
                kwargs.get(each.name, each.default_value) for each in operator._schema.arguments[len(args) :]
            ]
            twins = _accuracy.map_tensors(
                lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta"),
                (*args, *rest),
            )
            with on_an_h100(), fw.strict():
                found = extension.EagerEntry(name).below_autograd(*twins)
        if not isinstance(found, tuple):
            return operator(*args, **kwargs)
        self.accepted.add(name)
        try:
            expected = operator(*args, **kwargs)
        except Exception as error:
            pytest.fail(f"we take a call of {name} that stock refuses: {error}")
        for own, theirs in zip(found, as_tuple(expected), strict=True):
            assert own is None or (own.shape, own.dtype) == (theirs.shape, theirs.dtype)
        return expected


@pytest.mark.parametrize("name", SAMPLED)
def test_samples_are_planned_in_stocks_shapes(name, databases):
    info = op_info(databases, name)
    with Rehearsal() as rehearsal:
        for sample in info.sample_inputs("cpu", torch.float32, requires_grad=True):
            info.op(sample.input, *sample.args, **sample.kwargs).sum().backward()
        for error in info.error_inputs("cpu") if info.error_inputs_func else ():
            with pytest.raises(error.error_type):
                info.op(error.sample_input.input, *error.sample_input.args, **error.sample_input.kwargs)
    assert rehearsal.accepted


@pytest.mark.gpu
@pytest.mark.parametrize("name", SAMPLED)
def test_samples(name, databases, dtype, seats):
    info = op_info(databases, name)
    with fw.record() as calls:
        for sample in info.sample_inputs("cuda", dtype):
            for each in (sample, sample.noncontiguous()):
                args = each.input, *each.args
                compare(info.op, info.op, (args, each.kwargs), around_ours=on_kernels)
                assert (
                    on_kernels(info.op)(*args, **each.kwargs).stride()
                    == info.op(*args, **each.kwargs).stride()
                )
    assert ours_among(calls)
    for error in info.error_inputs("cuda") if info.error_inputs_func else ():
        with pytest.raises(error.error_type, match=error.error_regex):
            on_kernels(info.op)(
                error.sample_input.input, *error.sample_input.args, **error.sample_input.kwargs
            )


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Input #.* is not a double")
@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm", *CONVOLUTIONS])
def test_gradients_against_differences(name, databases):
    """These are linear in each argument, so a large step is exact."""
    info = op_info(databases, name)
    for sample in list(info.sample_inputs("cuda", torch.float32, requires_grad=True))[:6]:
        for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
            on_kernels(check)(
                lambda *args, sample=sample: info.op(*args, **sample.kwargs),
                (sample.input, *sample.args),
                eps=1.0,
                atol=1e-2,
                rtol=1e-3,
                fast_mode=True,
            )


def verify(function, *args, expected_op):
    """`function` may write to its arguments."""

    def run(function, args):
        copies = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda").copy_(t)
            if 0 not in t.stride()
            else t
            for t in args
        ]
        return as_tuple(function(*copies))

    with fw.record() as calls, _accuracy.poisoned_memory():
        found = run(on_kernels(function), args)
    assert ours_among(calls) == ([expected_op] if expected_op else [])
    for own, theirs, reference in zip(
        found, run(function, args), run(function, in_float64(args)), strict=True
    ):
        assert (own is None) == (theirs is None)
        if own is not None:
            assert own.stride() == theirs.stride()
            _accuracy.assert_accurate(own, theirs, reference)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [(), (3,)], ids=["addmm", "baddbmm"])
@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0, 1), (0, -0.5), (2.5, 2.5), (-0.25, 3)])
@pytest.mark.parametrize("sizes", [(70, 33, 45), (512, 256, 640)], ids=str)
def test_addends_and_factors(batch, beta, alpha, sizes, kernel_set):
    m, k, n = sizes
    name = "baddbmm" if batch else "addmm"
    function, a, b = getattr(torch, name), randn(*batch, m, k), randn(*batch, n, k).mT
    whole = randn(*batch, m, n) * (1 if beta else torch.nan)
    factors = {"beta": beta, "alpha": alpha}
    for addend in (
        whole,
        whole.mT.contiguous().mT,
        whole[..., :1],
        whole[..., :1, :],
        whole.flatten()[:n],
        whole.flatten()[0],
    ):
        verify(lambda *args: function(*args, **factors), addend, a, b, expected_op=f"aten::{name}")
    for target in (whole, whole.mT.contiguous().mT, with_gaps(whole)):
        verify(
            lambda c, a, b: getattr(c, f"{name}_")(a, b, **factors),
            target,
            a,
            b,
            expected_op=f"aten::{name}_",
        )
        verify(lambda c, a, b: function(c, a, b, **factors, out=c), target, a, b, expected_op=f"aten::{name}")
        verify(
            lambda c, *args: function(*args, **factors, out=c),
            target,
            whole,
            a,
            b,
            expected_op=f"aten::{name}",
        )


@pytest.mark.gpu
def test_results_that_the_caller_brings(dtype, seats):
    a, b, out = randn(96, 64, dtype=dtype), randn(64, 80, dtype=dtype), randn(96, 80, dtype=dtype)
    for target in (out, out.T.contiguous().T, with_gaps(out), at_offset(out, 1)):
        verify(lambda a, b, c: torch.mm(a, b, out=c), a, b, target, expected_op="aten::mm")
    verify(lambda a, b, c: torch.bmm(a[None], b[None], out=c[None]), a, b, out, expected_op="aten::bmm")
    verify(lambda a, b, c: torch.mm(a, b, out=c.resize_(0)), a, b, out, expected_op=None)
    version = out._version
    assert on_kernels(torch.mm)(a, b, out=out) is out
    assert out._version > version


@pytest.mark.gpu
def test_a_result_that_overlaps_an_operand_is_left_to_stock(seats):
    x = randn(64, 64)
    with fw.record() as calls:
        on_kernels(torch.mm)(x[:32], x.clone(), out=x[31:63])
        on_kernels(torch.mm)(x[:32], x.clone(), out=x[32:])
    assert [call.route == "stock" for call in calls] == [True, False]


@pytest.mark.gpu
def test_a_shared_copy_is_not_written_through(seats):
    x = randn(64, 64)
    before, twin = x.clone(), torch._lazy_clone(x)
    on_kernels(twin.addmm_)(before, before)
    assert torch.equal(x, before)
    assert not torch.equal(twin, before)


@pytest.mark.gpu
@pytest.mark.parametrize("use_gelu", [False, True])
@pytest.mark.parametrize("alpha", [1, 0.5])
def test_addmm_activation(use_gelu, alpha, seats):
    def function(bias, a, b):
        if a.dtype is torch.float64:
            y = torch.addmm(bias, a, b, alpha=alpha)
            return F.gelu(y, approximate="tanh") if use_gelu else y.relu()
        return torch._addmm_activation(bias, a, b, alpha=alpha, use_gelu=use_gelu)

    verify(
        function, randn(80), randn(96, 64), randn(80, 64, scale=0.2).T, expected_op="aten::_addmm_activation"
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "needs", [(True, True, True), (True, False, False), (False, True, False), (False, False, True)], ids=str
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_gradients_that_are_asked_for(needs, memory_format, seats):
    x, weight, grad = (
        randn(4, 320, 6, 6).to(memory_format=memory_format),
        randn(320, 320, 3, 3),
        randn(4, 320, 13, 13),
    )

    def of_convolution(*tensors):
        found = aten.convolution_backward(*tensors, [320], [2, 2], [0, 0], [1, 1], True, [0, 0], 1, needs)
        return [gradient if need else None for gradient, need in zip(found, needs, strict=True)]

    def of_norm(grad, gain):
        with fw.enabled():  # the same statistics for all
            fw.disable()
            _, *statistics = aten.native_group_norm(grad.sin(), gain, None, 4, 320, 169, 8, 1e-5)
        return aten.native_group_norm_backward(grad, grad.sin(), *statistics, gain, 4, 320, 169, 8, needs)

    verify(of_convolution, grad, x, weight, expected_op="aten::convolution_backward")
    verify(of_norm, grad, randn(320), expected_op="aten::native_group_norm_backward")


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_switch_between_the_two_passes(direction, dtype):
    model = torch.nn.Sequential(
        torch.nn.ConvTranspose2d(8, 320, 3, 2), torch.nn.GroupNorm(8, 320), torch.nn.Linear(13, 24)
    ).cuda()
    x, grad = randn(4, 8, 6, 6, dtype=dtype), randn(4, 320, 13, 24, dtype=dtype)

    def run(dtype, forward=lambda f: f, backward=lambda f: f):
        leaves = x.to(dtype).requires_grad_(), *model.to(dtype).parameters()
        y = forward(model.forward)(leaves[0])
        return y, *backward(torch.autograd.grad)(y, leaves[:2], grad.to(dtype))

    with fw.record() as calls:
        found = run(dtype, **{direction: on_kernels})
    assert {"aten::native_group_norm", "aten::native_group_norm_backward"} & set(ours_among(calls))
    for results in zip(found, run(dtype), run(torch.float64), strict=True):
        _accuracy.assert_accurate(*results)


@pytest.mark.gpu
def test_what_we_decline_has_stocks_bits(seats):
    x = randn(300, 300)
    programs = [
        lambda: x.half() @ x.half(),
        lambda: torch.addmm(x.bfloat16(), x.bfloat16(), x.bfloat16(), beta=0.3),
        lambda: x.double() @ x.double(),
        lambda: x[:0] @ x,
        lambda: torch.addmm(x, x, x * torch.inf, alpha=0),
        lambda: F.conv2d(x.view(1, 9, 100, 100), x.view(-1, 9, 5, 5)),
    ]
    with fw.enabled(), fw.record() as calls:
        found = [program() for program in programs]
    assert [call.route for call in calls] == ["stock"] * len(programs)
    torch.testing.assert_close(found, [program() for program in programs], rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize("allows_tf32", [False, True])
def test_unwatched_calls_are_the_functions(allows_tf32):
    """They take a way that never enters Python."""
    a, b = randn(4096, 1024), randn(4096, 2048)
    with tf32_flags(matmul=allows_tf32, convolution=False):
        direct, stock = fw.matmul(a.T, b), a.T @ b
        with fw.enabled():
            assert torch.equal(a.T @ b, direct)
    assert not torch.equal(stock, direct)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_jit_trace_holds_the_convolution(seats):
    model, x = torch.nn.ConvTranspose2d(8, 8, 3).cuda(), randn(2, 8, 6, 6)
    traced = on_kernels(torch.jit.trace)(model, x.cos(), check_trace=False)
    torch.testing.assert_close(traced(x), model(x))


@pytest.mark.gpu
def test_streams_and_graphs(seats):
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GroupNorm(8, 1024)).cuda()
    x, graph = randn(1024, 1024), torch.cuda.CUDAGraph()
    with fw.enabled(), torch.no_grad():
        model(x)
        with torch.cuda.graph(graph), fw.record() as calls:
            y = model(x)
        expected = model(x.normal_())
    graph.replay()
    assert ours_among(calls) == ["aten::addmm", "aten::native_group_norm"]
    assert torch.equal(y, expected)


@pytest.mark.gpu
def test_without_room_for_a_workspace_stock_runs(seats):
    x = randn(2048, 2048)
    with fw.enabled(), fw.record() as calls, vetted_memory(lambda t: None if t.dtype is torch.uint8 else t):
        y = x @ x
    assert [call.route for call in calls] == ["stock"]
    assert torch.equal(y, x @ x)


@pytest.mark.gpu
@pytest.mark.parametrize("is_training", [False, True])
def test_torchs_own_transformer(is_training):
    layer = torch.nn.TransformerEncoderLayer(256, 4, 512, dropout=0.0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).cuda().train(is_training), randn(8, 64, 256)
    with torch.set_grad_enabled(is_training):
        with fw.record() as calls:
            found = on_kernels(model.forward)(x)
        _accuracy.assert_accurate(found, model(x), model.double()(x.double()))
    assert len(ours_among(calls)) >= 8
