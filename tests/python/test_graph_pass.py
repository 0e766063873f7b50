"""The graph pass, through `backend="fusewright"` and through Inductor under `enable`."""

import copy
import subprocess
import sys
from contextlib import nullcontext
from unittest import mock

import fusewright as fw
import pytest
import torch
import torch.nn.functional as F
from emulation import emulate_kernels
from fusewright import _accuracy
from fusewright._accuracy import as_tuple, tf32_flags
from fusewright._compile import _rewrite
from spellings import MODULES, SPELLINGS, Swish, swish
from support import gradients, on_an_h100
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import aot_module_simplified, make_boxed_func
from torch._inductor import compile_fx, config

LEFT_TO_INDUCTOR = ("gelu", "silu", "gated_activation", "group_norm", "instance_norm")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "cpu":
        emulate_kernels(monkeypatch)
    with tf32_flags(matmul=False, convolution=False):
        yield request.param


@pytest.fixture
def placed(monkeypatch):
    """The calls that the pass puts in, each as its name and its activations and scale."""

    def replace(fusion, *rest):
        options = [
            fusion.arguments.get(name) for name in ("pre_activation", "activation", "approximate", "scale")
        ]
        words = [
            fusion.function.__name__.replace("conv", fusion.arguments.get("kind", "")),
            *(str(word) for word in options if word not in (None, "none", 1.0)),
        ]
        found.append(" ".join(words))
        original(fusion, *rest)

    found, original = [], _rewrite._replace
    monkeypatch.setattr(_rewrite, "_replace", replace)
    return found


@pytest.fixture
def without_code_generation(monkeypatch):
    """Inductor as far as its two traced graphs, which then run as they are."""

    def run(module, inputs, **options):
        return aot_module_simplified(module, inputs, lambda graph, _: make_boxed_func(graph.forward))

    monkeypatch.setattr(compile_fx, "compile_fx", run)


def draw(shapes, device, batch=33, dtype=torch.float32):
    return [(torch.randn([size or batch for size in shape], device=device) / 2).to(dtype) for shape in shapes]


def assert_alike(compiled, stock, args, wide_stock=None):
    """Results with their strides, and gradients."""
    wide = wide_stock or stock
    with torch.no_grad():
        triples = list(
            zip(
                *map(as_tuple, (compiled(*args), stock(*args), wide(*_accuracy.in_float64(args)))),
                strict=True,
            )
        )
    for (
        own,
        theirs,
        _,
    ) in triples:  # for a norm on the CPU, torch's fake tensors have other strides than its real ones
        assert own.stride() == theirs.stride() or (own.is_cpu and own.ndim == 4)
    found, grads = gradients(compiled, args, {})
    expected, reference = (
        gradients(stock, args, {}, grads)[0],
        gradients(wide, _accuracy.in_float64(args), {}, grads)[0],
    )
    for triple in (*triples, *zip(found, expected, reference, strict=True)):
        _accuracy.assert_accurate(*triple, unit=2.0**-18 if triple[0].dtype is torch.float32 else None)


def used(function):
    """It with a gradient for every argument."""
    return lambda *args: tuple(
        result + 0 * sum(arg.sum() for arg in args) for result in as_tuple(function(*args))
    )


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_backend(name, dynamic, device, placed):
    function, shapes, calls = SPELLINGS[name]
    compiled = torch.compile(function, backend="fusewright", fullgraph=True, dynamic=dynamic)
    with torch.no_grad(), fw.record() as seen, fw.strict():
        compiled(*draw(shapes, device))
    assert sorted(placed) == sorted(calls)
    assert sum(call.route != "stock" for call in seen) == len(calls)
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile") if dynamic else nullcontext():
        compiled(*draw(shapes, device, 17))
    assert_alike(used(compiled), used(function), draw(shapes, device))


def fused_for_inductor(calls):
    return [c for c in calls if c == "vanilla_rnn" or (" " in c and c.split()[0] not in LEFT_TO_INDUCTOR)]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_tracing_for_inductor(name, dynamic, device, placed, without_code_generation):
    function, shapes, calls = SPELLINGS[name]
    with fw.enabled(), fw.strict():
        compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
        with torch.no_grad():
            compiled(*draw(shapes, device))
        assert set(placed) == set(fused_for_inductor(calls))
    assert_alike(used(fw.enabled()(compiled)), used(function), draw(shapes, device))


@pytest.mark.parametrize("backend", ["inductor", "fusewright"])
@pytest.mark.parametrize("name", MODULES)
def test_modules(name, backend, device):
    build, shapes, (call,) = MODULES[name]
    model = build().to(device)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    if backend == "inductor":
        compiled = fw.enabled()(compiled.forward)
    with torch.no_grad(), fw.record() as seen, fw.strict():
        compiled(*draw(shapes, device))
    assert [each.op for each in seen if each.route != "stock"] == call.split()[:1]
    if name == "Recurrent":
        assert model.hidden.shape == (33, 40)
    wide = copy.deepcopy(build().to(device)).double()
    wide.load_state_dict(model.state_dict())
    assert_alike(compiled, model, draw(shapes, device), wide)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["inductor", "fusewright"])
@pytest.mark.parametrize(
    "name", ["step_with_state", "swish", "gpt2_layer", "swiglu", "block", "norm", "tanh_gelu"]
)
def test_autocast(name, backend, without_code_generation):
    torch.compiler.reset()
    function, shapes, _ = SPELLINGS[name]
    compiled, args = torch.compile(function, backend=backend, fullgraph=True), draw(shapes, "cuda")
    lowered = torch.autocast("cuda", torch.float16)
    with fw.enabled():
        ours = as_tuple(lowered(compiled)(*args))
        found, grads = gradients(lowered(compiled), args, {})
    expected = *as_tuple(lowered(function)(*args)), *gradients(lowered(function), args, {}, grads)[0]
    for own, theirs in zip((*ours, *found), expected, strict=True):
        assert own.dtype == theirs.dtype
        assert (own - theirs).float().norm() <= 2**-7 * theirs.float().norm()


def test_each_setting_has_its_own_graph(device, placed, without_code_generation):
    compiled, args = torch.compile(swish), draw(SPELLINGS["swish"].shapes, device)

    def fuses():
        with fw.record() as calls, fw.strict():
            compiled(*args)
        return any(call.op == "linear" for call in calls)

    with fw.enabled():
        pass
    assert [fuses(), fw.enabled()(fuses)()] == [False, True]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [fuses(), fw.enabled()(fuses)(), fuses()] == [False, True, False]


def test_a_graph_from_before_the_first_enable_is_not_reused():
    program = """
import torch, fusewright as fw
from torch._inductor import compile_fx

tags = []
compile_fx.compile_fx = lambda graph, *a, **k: tags.append(torch.compiler.config.cache_key_tag) or graph
compiled = torch.compile(lambda x: x.sin())
compiled(torch.ones(2))
fw.enable()
compiled(torch.ones(2))
assert len(set(tags)) == 2, tags
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_users_passes_still_run(device, placed):
    seen = []
    with (
        fw.enabled(),
        fw.strict(),
        config.patch(post_grad_custom_pre_pass=lambda graph: seen.append("post"), force_disable_caches=True),
    ):
        compiled = torch.compile(swish, options={"pre_grad_custom_pass": lambda graph: seen.append("pre")})
        compiled(*draw(SPELLINGS["swish"].shapes, device))
    assert (seen, placed) == (["pre", "post"], ["linear silu 2.0"])
    assert config.pre_grad_custom_pass is config.post_grad_custom_pre_pass is None


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_scale_that_changes_stays_outside(dynamic, device):
    model, (x,) = Swish().to(device), draw(((None, 24),), device)
    counter = CompileCounterWithBackend("fusewright")
    compiled = torch.compile(model, backend=counter, dynamic=dynamic)
    for step in range(12):
        model.factor = 1.25 + step
        torch.testing.assert_close(compiled(x), model(x))
    assert counter.frame_count <= 3


def test_a_size_is_not_taken_for_a_constant(device, placed):
    def function(x, w):
        return F.linear(x, w).relu() / x.shape[0] ** 0.5

    x, w = draw(((None, 24), (40, 24)), device)
    torch._dynamo.mark_dynamic(x, 0)
    torch.testing.assert_close(torch.compile(function, backend="fusewright")(x, w), function(x, w))
    assert placed == ["linear relu"]


@pytest.mark.parametrize("backend", ["inductor", "fusewright"])
def test_a_patched_function_runs_once(backend, device, without_code_generation):
    linear, args = F.linear, draw(SPELLINGS["swish"].shapes, device)
    with fw.enabled(), mock.patch.object(F, "linear", lambda *args: linear(args[0] * 2, *args[1:])):
        torch.testing.assert_close(torch.compile(swish, backend=backend)(*args), swish(*args))


def test_the_backend_keeps_second_derivatives(device):
    def curvature(function):
        x = args[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(x, *args[1:]).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    args = draw(SPELLINGS["swish"].shapes, device)
    torch.testing.assert_close(
        curvature(torch.compile(swish, backend="fusewright")), curvature(swish), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("rows", "dtype", "fuses"), [(128, torch.float32, True), (32768, torch.bfloat16, False)]
)
def test_the_planner_decides_what_inductor_gets(rows, dtype, fuses, placed, monkeypatch):
    """Beside a long 16-bit sum, an activation's pass is nothing."""
    torch.compiler.reset()
    monkeypatch.setattr(compile_fx, "compile_fx", lambda *args, **options: lambda *tensors: (None,))
    args = [torch.empty(shape, dtype=dtype, device="meta") for shape in ((rows, rows), (512, rows), (512,))]
    with on_an_h100(), fw.enabled():
        torch.compile(swish)(*args)
    assert bool(placed) == fuses


@pytest.mark.parametrize(("side", "width", "keeps"), [(256, 128, True), (14, 1024, False)])
def test_inductor_gets_convolutions_all_in_one_layout(side, width, keeps, placed, monkeypatch):
    """We read the default layout in place only if its rows start on 16 bytes."""

    def block(x, weight):
        for _ in range(4):
            x = F.conv2d(x, weight, padding=1).relu()
        return x

    def note(*args, config_patches, **options):
        patches.update(config_patches)
        return lambda *tensors: (None,)

    patches = {}
    torch.compiler.reset()
    monkeypatch.setattr(compile_fx, "compile_fx", note)
    shapes = (8, width, side, side), (width, width, 3, 3)
    with on_an_h100(), fw.enabled():
        torch.compile(block)(*(torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes))
    assert placed == ["conv2d relu"] * 4 * keeps
    assert patches.get("layout_optimization", True) != keeps


def test_a_residual_networks_blocks_are_fused_in_inference(device, placed):
    resnet = pytest.importorskip("torchvision").models.resnet
    downsample = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 1, 2), torch.nn.BatchNorm2d(16))
    block, x = resnet.BasicBlock(8, 16, 2, downsample).to(device), torch.randn(4, 8, 12, 12, device=device)
    block(x)  # which moves its statistics
    compiled = torch.compile(block.eval(), backend="fusewright", fullgraph=True)
    with torch.no_grad(), fw.strict():
        torch.testing.assert_close(compiled(x), block(x))
    assert sorted(placed) == ["conv2d_shortcut", "conv2d_shortcut relu", "conv2d_shortcut relu"]
    placed.clear()
    torch.testing.assert_close(compiled(x), block(x))
    assert placed == ["conv2d"] * 3


def decoder(x, weight, mixing):
    """As in an attention block, a transposed term leaves the sum in channels_last."""
    x = F.conv2d(x, weight, padding=1)
    x = (x.flatten(2).mT @ mixing).mT.unflatten(2, x.shape[2:]) + x
    x = F.conv2d(x * 2, weight, padding=1)
    x = F.conv2d(x, weight, padding=1).relu_()
    x = x + F.conv2d(x.contiguous(), weight, padding=1)
    return x.permute(0, 2, 3, 1).view(-1, 8), x


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_convolutions_stay_in_the_default_layout_after_a_transposed_sum(dynamic, device, monkeypatch):
    def run(module, inputs, **options):
        return aot_module_simplified(module, inputs, note_layouts)

    def note_layouts(graph, _):
        convs = [node for node in graph.graph.nodes if "conv" in str(node.target)]
        operands = (each.meta["val"] for node in convs for each in node.all_input_nodes)
        are_contiguous.extend(each.is_contiguous() for each in operands if isinstance(each, torch.Tensor))
        return make_boxed_func(graph.forward)

    are_contiguous, args = [], draw(((None, 8, 6, 10), (8, 8, 3, 3), (8, 8)), device)
    monkeypatch.setattr(compile_fx, "compile_fx", run)
    with torch.no_grad():
        with fw.enabled(), fw.strict():
            found = torch.compile(decoder, fullgraph=True, dynamic=dynamic)(*args)
        wide = decoder(*(arg.double().cpu() for arg in args))  # cuDNN has no channels_last in float64
        triples = zip(found, decoder(*args), (each.to(device) for each in wide), strict=True)
    assert are_contiguous == [True] * 9
    for triple in triples:
        assert triple[0].stride() == triple[1].stride()
        _accuracy.assert_accurate(*triple, unit=2.0**-18)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_swap_leaves_2d_convolutions_to_the_compiler_with_their_norms(keeps, device):
    def note(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    targets, nn = [], torch.nn
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3), nn.SiLU()).to(device)
    fw.swap(model, keep_channels_last=keeps)
    with torch.no_grad():
        torch.compile(model, backend=note, fullgraph=True)(*draw(((2, 8, 9, 9),), device))
    assert sum("fusewright.conv2d" in target for target in targets) == 2 * keeps
