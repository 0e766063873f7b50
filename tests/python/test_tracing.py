"""torch.compile, torch.export, and fake and meta tensors."""

import io
from contextlib import nullcontext
from pathlib import Path

import fusewright as fw
import pytest
import torch
from emulation import emulate_kernels, operations
from fusewright import _reference
from fusewright._accuracy import as_tuple, map_tensors, tf32_flags
from fusewright.ops._conv import CONVOLUTIONS
from support import ELEMENTWISE, OPERATIONS, randn, sample_call, tensors_in, verify_gradients
from swap_models import everything
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import tree_flatten, tree_unflatten

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CUSTOM_OPERATIONS = [op for op in OPERATIONS if op not in ELEMENTWISE]


class Wrapper(torch.nn.Module):
    """Calls `fw.<op>` with the sample's options and new tensors."""

    def __init__(self, op, call):
        super().__init__()
        self.function = getattr(fw, op)
        leaves, self.structure = tree_flatten(call)
        self.options = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def forward(self, *tensors):
        remaining = iter(tensors)
        args, kwargs = tree_unflatten(
            [next(remaining) if leaf is None else leaf for leaf in self.options], self.structure
        )
        return self.function(*args, **kwargs)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", OPERATIONS)
def test_compiles_whole_with_dynamic_shapes(op, device):
    def forward(*args, **kwargs):
        return function(*args, **kwargs)

    function = getattr(fw, op)
    compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (40, 24):
        args, kwargs = sample_call(op, device=device, batch=batch)
        with fw.record() as calls, fw.strict() if device == "cuda" else nullcontext():
            verify_gradients(op, *args, **kwargs, function=compiled)
        if device == "cuda" and op in CUSTOM_OPERATIONS:
            assert calls
            assert all(call.route != "stock" for call in calls)


@pytest.mark.gpu
def test_inductor_under_autocast_matches_eager():
    model = torch.nn.Sequential(
        fw.nn.ConvTranspose2dGroupNorm(16, 32, 4, 2, 1, num_groups=4, pre_activation="gelu"),
        fw.nn.LinearActivation(16, 40, activation="silu"),
        fw.nn.GELU(),
    ).cuda()
    x = torch.randn(3, 16, 8, 8, device="cuda")
    with torch.autocast("cuda", torch.bfloat16), torch.no_grad(), fw.strict():
        torch.testing.assert_close(torch.compile(model, fullgraph=True)(x), model(x))


@pytest.mark.gpu
def test_a_compiled_function_reads_the_precision_flag_at_run_time():
    a, b = randn(2, 1024, 1024)
    compiled = torch.compile(fw.matmul, fullgraph=True, backend="aot_eager")
    exact = compiled(a, b)
    with tf32_flags(matmul=True, convolution=True):
        assert torch.equal(compiled(a, b), fw.matmul(a, b))
        assert not torch.equal(compiled(a, b), exact)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", OPERATIONS)
def test_an_exported_program_survives_saving_and_trains(op, device):
    call = sample_call(op, device=device)
    module, tensors = Wrapper(op, call), tuple(tensors_in(call))
    stored = io.BytesIO()
    torch.export.save(torch.export.export(module, tensors), stored)
    stored.seek(0)
    program = torch.export.load(stored)
    assert ("fusewright" in str(program.graph)) == (device == "cuda" and op in CUSTOM_OPERATIONS)
    loaded = program.module()
    verify_gradients(
        op, *call[0], **call[1], function=lambda *args, **kwargs: loaded(*tensors_in((args, kwargs)))
    )


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("op", CUSTOM_OPERATIONS)
def test_fake_cuda_tensors_get_the_real_shapes_and_strides(op, channels_last):
    (x, *rest), kwargs = sample_call(op, device="cpu")
    call = (x.to(memory_format=torch.channels_last) if channels_last and x.ndim == 4 else x, *rest), kwargs
    expected = as_tuple(getattr(_reference, op)(*call[0], **call[1]))
    with FakeTensorMode(), fw.strict():
        args, kwargs = map_tensors(lambda t: torch.empty_strided(t.shape, t.stride(), device="cuda"), call)
        found = as_tuple(getattr(fw, op)(*args, **kwargs))
    assert [(t.shape, t.stride(), t.is_cuda) for t in found] == [
        (t.shape, t.stride(), True) for t in expected
    ]


def custom_op_samples(device):
    def draw(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    def of_convolution(convolution):
        name, axes = convolution.name, convolution.axes
        x, weight = draw(2, 4, *[5] * axes), draw(4, 4, *[3] * axes)
        geometry = [2] * axes, [1] * axes, [0] * axes, 1, [1] * axes
        yield name, (x, weight, draw(4), *geometry, "tanh")
        yield f"{name}_group_norm", (x, weight, None, draw(4), draw(4), *geometry, *norm)
        shape = 2, 4, *[9 if convolution.is_transposed else 3] * axes
        yield (
            f"{name}_shortcut",
            (x, weight, None, draw(*shape), None, None, None, None, *geometry, 1e-5, "tanh"),
        )
        grad = draw(*shape)
        # torch cannot trace its derivative with dynamic shapes.
        yield f"{name}_backward", (grad.detach(), x.detach(), weight.detach(), *geometry, [True] * 3)

    norm = 2, 1e-5, "gelu", None, False
    heads = draw(2, 2, 5, 8), draw(2, 2, 7, 8), draw(2, 2, 7, 4), None
    kept = torch.ops.fusewright.attention_training(*heads, True, None, False)
    return {
        "attention": (*heads, True, None, False),
        "attention_training": (*heads, True, 0.5, False),
        "attention_backward": (
            *map_tensors(torch.detach, (kept[0], *heads, *kept)),
            True,
            None,
            False,
            [True] * 3,
        ),
        "matmul": (draw(2, 5, 6), draw(6, 7)),
        "linear": (draw(2, 5, 6), draw(7, 6), draw(7), "silu", 2.0),
        "linear_training": (draw(2, 5, 6), draw(7, 6), None, "gelu", 1.0),
        "epilogue_backward": (draw(5, 6), draw(5, 6), "silu", 2.0, False, True),
        "gated_linear": (draw(2, 5, 6), draw(7, 6), draw(7, 6), None, draw(7), "silu"),
        "gated_linear_training": (draw(2, 5, 6), draw(7, 6), draw(7, 6), draw(7), draw(7), "gelu"),
        "gating_backward": (draw(5, 6), draw(5, 6), draw(5, 6), "tanh", True),
        "bias_backward": (draw(5, 6),),
        "group_norm": (draw(2, 4, 3, 3), draw(4), None, *norm),
        "group_norm_training": (draw(2, 4, 3, 3), draw(4), draw(4), *norm),
        "native_group_norm": (draw(2, 4, 3, 3), draw(4), draw(4), 2, 1e-5, None, "tanh", False),
        "instance_norm": (draw(2, 4, 3, 3), draw(4), None, 1e-5, None),
        "instance_norm_training": (draw(2, 4, 5), draw(4), draw(4), 1e-5, "silu"),
        **dict(sample for each in CONVOLUTIONS.values() for sample in of_convolution(each)),
        "rnn_cell": (draw(3, 4), draw(3, 5), draw(5, 4), draw(5, 5), draw(5), None, "tanh"),
        "rnn": (
            draw(2, 3, 4),
            draw(2, 3, 5),
            *(draw(5, 4), draw(5, 5), draw(5), draw(5)),
            draw(5, 4),
            draw(5, 5),
            None,
            None,
            "tanh",
            True,
            None,
            3,
        ),
        "gated_rnn": (
            *(draw(2, 3, 4), draw(2, 3, 5), draw(2, 3, 5)),
            *(draw(20, 4), draw(20, 5), draw(20), draw(20), draw(20, 4), draw(20, 5), None, None),
            *(True, True, None, 3),
        ),
        "gated_rnn_training": (
            *(draw(2, 3, 4), draw(1, 3, 5), None, draw(15, 4), draw(15, 5), draw(15), draw(15), *(None,) * 4),
            *(False, True, None, 3),
        ),
        "vanilla_rnn": (draw(2, 3, 4), draw(3, 5), draw(5, 9), draw(5), draw(2, 5), draw(2)),
    }


@pytest.mark.parametrize("name", custom_op_samples("meta"))
def test_operators_on_meta_tensors_give_the_real_shapes_and_types(name):
    operation = next(operation for operation in operations() if operation.name == name and not operation.body)
    with torch.no_grad():
        found = as_tuple(getattr(torch.ops.fusewright, name)(*custom_op_samples("meta")[name]))
        expected = operation.stock(*custom_op_samples("cpu")[name])
    assert [(t.shape, t.dtype, t.is_meta) for t in found] == [(t.shape, t.dtype, True) for t in expected]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", custom_op_samples("meta"))
def test_custom_ops_pass_opcheck(name, device):
    with tf32_flags(matmul=False, convolution=False):  # a trace may route its backward differently
        torch.library.opcheck(getattr(torch.ops.fusewright, name).default, custom_op_samples(device)[name])


@pytest.mark.parametrize("name", custom_op_samples("meta"))
def test_backward_rules_match_finite_differences(name, monkeypatch):
    emulate_kernels(monkeypatch, dtypes=(torch.float64,))
    args = map_tensors(lambda t: t.detach().double().requires_grad_(), custom_op_samples("cpu")[name])

    def operator(*args):
        with fw.strict():
            results = getattr(torch.ops.fusewright, name)(*args)
        has_statistics = name in (
            "group_norm_training",
            "native_group_norm",
            "instance_norm_training",
            "attention_training",
        )
        return results[0] if has_statistics else results

    assert torch.autograd.gradcheck(operator, args, fast_mode=True)
    assert torch.autograd.gradgradcheck(operator, args, fast_mode=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["training", "inference"])
def test_a_program_exported_by_the_first_release_opens_and_trains(name, device):
    program = torch.export.load(Path(__file__).parent / "data" / f"exported_{name}_0.1.pt2")
    assert "fusewright.linear" in str(program.graph)
    loaded, stock = move_to_device_pass(program, device).module(), everything().to(device)
    stock.load_state_dict(loaded.state_dict())
    x = torch.randn(5, 16, device=device)
    with tf32_flags(matmul=False, convolution=False), fw.record() as calls:
        for model in (loaded, stock):
            model(x).square().sum().backward()
        torch.testing.assert_close(loaded(x), stock(x))
    torch.testing.assert_close(*({name: p.grad for name, p in m.named_parameters()} for m in (loaded, stock)))
    assert any(call.route != "stock" for call in calls) == (device == "cuda")


def test_a_compiled_function_sees_a_later_patch(monkeypatch):
    emulate_kernels(monkeypatch)
    compiled = torch.compile(lambda x: fw.linear(x, x, activation="gelu"), fullgraph=True, backend="eager")
    x = torch.ones(4, 4)
    assert compiled(x).all()
    monkeypatch.setattr(torch.nn.functional, "gelu", lambda x, approximate: x * 0)
    assert not compiled(x).any()
