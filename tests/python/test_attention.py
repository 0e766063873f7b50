"""Attention in float32, through each door."""

import math
import random

import fusewright as fw
import pytest
import torch
import torch.nn.functional as F
from emulation import emulate_kernels
from fusewright import _accuracy
from fusewright._native import extension
from fusewright._steering import described_card, forced_candidate, portable_kernels, redo_counters
from fusewright.ops._attention import _backward, _training
from support import DEVICE, IS_SIMULATED, NON_FINITE, at_offset, gradients, on_an_h100, randn, with_gaps
from test_properties import CASES_OF_OPERATION
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

LOWEST = torch.finfo(torch.float32).min
FUSED = "aten::_scaled_dot_product_efficient_attention"


def on_kernels(test):
    return pytest.mark.gpu(pytest.mark.simulable(pytest.mark.usefixtures("hopper")(test)))


def on_a_card(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("hopper")(test))


@pytest.fixture(params=[1, 2], ids=["fastest", "other"])
def either_feed(request):
    """Forward, keys and values are packed beforehand or split on the way."""
    with forced_candidate(request.param):
        yield


def operands(samples=1, heads=2, queries=70, keys=90, width=32, value_width=None, families=None):
    shapes = (
        (heads, queries, width),
        *((families or heads, keys, each) for each in (width, value_width or width)),
    )
    return [randn(samples, *shape) for shape in shapes]


def results_of(function, args, mask, options, grad=None):
    """The output and the three gradients, and the output's gradient."""
    leaves = [each.detach().requires_grad_() for each in args]
    mask = mask.to(args[0].dtype) if mask is not None and mask.is_floating_point() else mask
    output = function(*leaves, mask, **options)
    grad = torch.randn_like(output) if grad is None else grad.to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad)], grad


def verify(args, mask=None, *, grad=None, defined_mask=None, judged=4, is_redone=False, **options):
    with _accuracy.poisoned_memory(), fw.record() as calls, fw.strict(), redo_counters(DEVICE) as counters:
        ours, grad = results_of(fw.attention, args, mask, options, grad)
    assert [call.route for call in calls] == ["attention_sm90", "attention_backward_sm90"]
    assert is_redone is None or (counters[1] > 0) == is_redone
    mask = mask if defined_mask is None else defined_mask
    stock, _ = results_of(F.scaled_dot_product_attention, args, mask, options, grad)
    with sdpa_kernel(SDPBackend.MATH):
        reference, _ = results_of(
            F.scaled_dot_product_attention, _accuracy.in_float64(args), mask, options, grad
        )
    for triple in list(zip(ours, stock, reference, strict=True))[:judged]:
        _accuracy.assert_accurate(*triple)
    if not IS_SIMULATED:
        assert ours[0].squeeze().stride() == stock[0].squeeze().stride()
    return ours


@on_kernels
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"queries": 1, "keys": 130, "heads": 12},
        {"queries": 200, "keys": 65, "width": 64},
        {"queries": 130, "keys": 260, "width": 128, "heads": 1},
        {"width": 7, "value_width": 41},
        {"width": 72, "value_width": 8, "samples": 2},
        {"heads": 6, "families": 2, "queries": 140},
        {"samples": 5, "heads": 9, "queries": 290, "keys": 70, "width": 4},
        {"queries": 40, "keys": 400, "width": 64},
        {"samples": 300, "heads": 3, "queries": 3, "keys": 5, "width": 4},
    ],
    ids=str,
)
def test_shapes(sizes, is_causal, either_feed):
    args = operands(**sizes)
    is_trivial = is_causal and args[0].shape[2] == 1  # the first two gradients are then only rounding
    verify(args, is_causal=is_causal, enable_gqa="families" in sizes, judged=1 if is_trivial else 4)


@on_kernels
@pytest.mark.parametrize(
    "arrange", [with_gaps, lambda t: t.mT.contiguous().mT, lambda t: t[0], lambda t: t[0, 0]]
)
def test_layouts(arrange, either_feed):
    verify(list(map(arrange, operands())), scale=-0.3)


@on_kernels
def test_a_packed_projection_and_shared_keys():
    verify(randn(2, 70, 3, 2, 16).permute(2, 0, 3, 1, 4).unbind(), grad=randn(1).expand(2, 2, 70, 16))
    query, key, value = operands(samples=2, families=1, width=30)
    verify([at_offset(query, 1), key[:1], value[:1]])


@on_kernels
@pytest.mark.parametrize("width", [32, 30], ids=["fused", "plain"])
@pytest.mark.parametrize("shape", [(70, 92), (2, 1, 1, 92), (2, 2, 70, 92), (1, 2, 70, 1)], ids=str)
@pytest.mark.parametrize("kind", ["boolean", "infinite", "lowest", "slopes"])
def test_masks(kind, shape, width):
    """Stock's fused kernel counts the lowest float as -inf, and its formula does not."""
    hidden = torch.rand(shape, device=DEVICE) < 0.4
    hidden[..., 3:5, :] = True
    infinite = randn(*shape).masked_fill(hidden, -math.inf)
    mask = {
        "boolean": ~hidden,
        "infinite": infinite,
        "lowest": infinite.clamp(LOWEST),
        "slopes": 3 * randn(*shape),
    }[kind]
    defined = (infinite if (kind, width) == ("lowest", 32) else mask).expand(2, 2, 70, 92)
    with sdpa_kernel(SDPBackend.MATH if width == 30 else [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        verify(
            operands(2, keys=92, width=width),
            mask,
            defined_mask=defined.contiguous(),
        )


@on_kernels
def test_a_strided_mask_and_a_row_that_it_shifts_far():
    mask = randn(91, 70).T
    verify(operands(keys=91), mask)
    mask[5] = -1e9
    found, _ = results_of(fw.strict()(fw.attention), operands(keys=91), mask.contiguous(), {})
    assert all(each.isfinite().all() for each in found)


def spread(tensor, decades, *axes):
    shape = [size if axis in axes else 1 for axis, size in enumerate(tensor.shape)]
    return tensor * 10 ** (decades * (2 * torch.rand(shape, device=DEVICE) - 1))


def with_channel(tensor, factor):
    return torch.cat([tensor[..., :1] * factor, tensor[..., 1:]], -1)


VALUES = {
    "large logits": lambda q, k, v, g: (q * 8, k * 8, v, g),
    "flat rows": lambda q, k, v, g: (q * 1e-4, k, v + 3, g),
    "zeros": lambda q, k, v, g: (q * (q[..., :1] > 0), k.relu(), v * (v[..., :1] > 0), g * (g[..., :1] > 1)),
    "an outlier channel": lambda q, k, v, g: (
        with_channel(q, 0.01),
        with_channel(k, 300),
        with_channel(v, 1e3),
        g,
    ),
    "opposed in the scores": lambda q, k, v, g: (with_channel(q, 1e-15), with_channel(k, 1e15), v, g),
    "opposed in the slopes": lambda q, k, v, g: (q, k, with_channel(v, 1e8), with_channel(g, 1e-8)),
    "wide rows of V": lambda q, k, v, g: (q * 4, k, spread(v, 8, 2), g),
    "wide V": lambda q, k, v, g: (q, k, spread(v, 15, 2, 3), g),
    "wide rows of dO": lambda q, k, v, g: (q, k, v, spread(g, 15, 2) * 1e-12),
    "tiny V": lambda q, k, v, g: (q, k, v * 1e-35, g * 1e10),
    "huge V": lambda q, k, v, g: (q, k, v * 1e36, g * 1e-10),
    "tiny queries": lambda q, k, v, g: (q * 1e-30, k * 1e30, v, g),
}

REDONE = ("opposed in the scores", "opposed in the slopes", "wide V", "tiny V", "huge V", "tiny queries")


@on_kernels
@pytest.mark.parametrize("width", [30, 64, 128])
@pytest.mark.parametrize("kind", VALUES)
def test_values(kind, width, either_feed):
    args = operands(queries=140, width=width)
    *args, grad = VALUES[kind](*args, torch.randn_like(args[0]))
    verify(args, grad=grad, is_causal=True, is_redone=kind in REDONE)


@on_kernels
def test_each_channel_and_row_of_the_output_keeps_its_precision():
    query, key, value = operands()
    for axis in (2, 3):
        scales = spread(torch.ones_like(value), 7 * (axis - 1), axis)
        scales = scales.sort(axis).values  # so that each query's last key outweighs the rest
        with fw.strict():
            found = fw.attention(query, key, value * scales, is_causal=True)
        wide = _accuracy.in_float64((query, key, value * scales))
        error = found - F.scaled_dot_product_attention(*wide, is_causal=True)
        assert (error.abs() / scales[:, :, :70]).max() < 4e-6


@on_kernels
def test_garbage_behind_a_mask_changes_nothing():
    query, key, value = operands()
    mask = torch.arange(90, device=DEVICE).expand(70, 90) < 80
    for size in (1e8, 1e30):
        key[:, :, 80:], value[:, :, 80:] = size**0.2, size
        verify([query, key, value], mask, is_redone=True)


@on_kernels
@pytest.mark.parametrize(
    ("is_causal", "queries", "keys", "row"),
    [(False, 140, 150, 133), (True, 140, 150, 133), (True, 150, 140, 3), (True, 20, 200, -1)],
)
@pytest.mark.parametrize("value", [*NON_FINITE, "scattered"])
@pytest.mark.parametrize("argument", range(4), ids=["query", "key", "value", "grad"])
def test_non_finite_values_show_where_they_do_in_float64(
    argument, value, is_causal, queries, keys, row, either_feed
):
    args, options = (
        [*operands(queries=queries, keys=keys), randn(1, 2, queries, 32)],
        {"is_causal": is_causal},
    )
    if value == "scattered":
        args[argument][torch.rand_like(args[argument]) < 1e-3] *= math.inf
    else:
        args[argument][0, 1, row, 5] = value
    with fw.strict():
        ours, _ = results_of(fw.attention, args[:3], None, options, args[3])
    with sdpa_kernel(SDPBackend.MATH):
        stock, reference = (
            results_of(F.scaled_dot_product_attention, each, None, options, args[3])[0]
            for each in (args[:3], _accuracy.in_float64(args[:3]))
        )
    for triple in zip(ours, stock, reference, strict=True):
        _accuracy.assert_accurate(*triple)


@on_kernels
@pytest.mark.parametrize("seed", range(4 if IS_SIMULATED else max(60, CASES_OF_OPERATION)))
def test_random_calls(seed):
    dice = random.Random(seed)
    families, members = dice.randint(1, 3), dice.choice([1, 1, 2, 3])
    queries, keys = (dice.randint(20, 150 if IS_SIMULATED else 700) for _ in range(2))
    widths = [dice.choice([dice.randint(8, 128), 4 * dice.randint(2, 32)])] * 2
    widths[1] = dice.choice([widths[0], 4 * dice.randint(2, 32)])
    args = operands(dice.randint(1, 3), families * members, queries, keys, *widths, families)
    kind = dice.choice(["plain", "causal", "masked"])
    mask = randn(dice.choice([1, queries]), keys) > -1 if kind == "masked" else None
    with forced_candidate(dice.randint(1, 2)):
        verify(args, mask, is_causal=kind == "causal", enable_gqa=members > 1)


@on_kernels
def test_only_the_gradients_asked_for_are_computed_and_they_repeat():
    args, grad = operands(), randn(1, 2, 70, 32)
    with fw.strict():
        whole, _ = results_of(fw.attention, args, None, {}, grad)
        for i in range(3):
            own = [each.detach().requires_grad_(j == i) for j, each in enumerate(args)]
            assert torch.equal(torch.autograd.grad(fw.attention(*own), own[i], grad)[0], whole[1 + i])


@pytest.mark.parametrize("as_fused", [False, True])
def test_the_operators_spellings_agree_with_autograd(as_fused):
    args = [each.cpu().double() for each in (torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 2, 7, 8))]
    mask = torch.randn(1, 1, 5, 7).double().masked_fill(torch.arange(5)[:, None] == 2, -math.inf)
    (output, *expected), grad = results_of(F.scaled_dot_product_attention, args, mask, {"enable_gqa": True})
    kept = _training.stock(*args, mask, False, None, as_fused)
    found = _backward.stock(grad, *args, mask, *kept, False, None, as_fused, [True] * 3)
    torch.testing.assert_close([kept[0], *found], [output, *expected])
    assert kept[1].shape == _training.fake(*args, mask, False, None, as_fused)[1].shape


def test_second_derivatives_and_writes_that_stocks_formula_allows(device, monkeypatch):
    def curvature(function):
        query, key, value = (each.clone().requires_grad_() for each in args)
        own = query * 1
        output = function(own, key, value)
        own += 1
        output += 1
        (slope,) = torch.autograd.grad(output.square().sum(), query, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (query, key, value))

    if device == "cpu":
        emulate_kernels(monkeypatch)
    args = torch.randn(3, 2, 2, 9, 6, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(
            curvature(fw.attention), curvature(F.scaled_dot_product_attention), rtol=1e-4, atol=1e-4
        )


def meta(*shape, **options):
    return torch.empty(shape, device="meta", **options)


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((8, 12, 1024, 64), {}, ""),
        ((8, 12, 1024, 64), {"dropout_p": 0.1}, "dropout"),
        ((8, 12, 1024, 160), {}, "128 channels"),
        ((8, 12, 1024, 64), {"attn_mask": meta(1024, 1024, requires_grad=True)}, "mask needs"),
        ((0, 12, 1024, 64), {}, "empty"),
        ((2, 4, 12, 1024, 64), {}, "dimensions"),
        ((2, 4, 64, 64), {}, ""),
        ((2, 16, 104, 128), {}, "fused kernel"),
    ],
)
def test_what_is_left_to_stock(shape, options, reason):
    with on_an_h100(), fw.record() as calls:
        fw.attention(*[meta(*shape)] * 3, **options)
    assert reason in calls[0].reason if reason else calls[0].route == "attention_sm90"


def test_other_types_and_cards_are_left_to_stock():
    with on_an_h100(), fw.record() as calls:
        fw.attention(*[meta(8, 12, 1024, 64, dtype=torch.float16)] * 3)
    with described_card(80, 108, 163 << 10), fw.record() as more:
        fw.attention(*[meta(8, 12, 1024, 64)] * 3)
    assert "16-bit" in calls[0].reason
    assert "Hopper" in more[0].reason
    with on_an_h100(), portable_kernels(), fw.strict(), pytest.raises(RuntimeError, match="Hopper"):
        fw.attention(*[meta(8, 12, 1024, 64)] * 3)


@pytest.mark.parametrize("keeps", [False, True])
def test_the_replacement_gives_atens_layouts(keeps):
    args = meta(2, 3, 70, 16), meta(2, 3, 90, 16), meta(2, 3, 90, 8), None, keeps, 0.0, False
    with on_an_h100(), fw.strict():
        found = extension.EagerEntry(FUSED).below_autograd(*args, None)
    for own, theirs in zip(found, torch._scaled_dot_product_efficient_attention(*args), strict=True):
        assert (own.shape, own.dtype) == (theirs.shape, theirs.dtype)
        assert own.numel() == 0 or own.stride() == theirs.stride()


@on_a_card
@pytest.mark.parametrize("kind", ["plain", "causal", "boolean", "lowest"])
def test_enable(kind, seats):
    hidden = torch.rand(2, 1, 70, 91, device="cuda") < 0.4
    hidden[..., 3, :] = True
    mask = {"boolean": ~hidden, "lowest": hidden * LOWEST}.get(kind)
    args, options = operands(2, keys=91), {"is_causal": kind == "causal"}
    with fw.enabled(), fw.strict(), fw.record() as calls:
        ours, grad = results_of(F.scaled_dot_product_attention, args, mask, options)
    assert [(call.op, call.route != "stock") for call in calls] == [
        (FUSED, True),
        (f"{FUSED}_backward", True),
    ]
    stock, _ = results_of(F.scaled_dot_product_attention, args, mask, options, grad)
    wide = _accuracy.in_float64(args), None if mask is None else ~hidden
    for triple in zip(
        ours, stock, results_of(F.scaled_dot_product_attention, *wide, options, grad)[0], strict=True
    ):
        _accuracy.assert_accurate(*triple)
        assert triple[0].stride() == triple[1].stride()


@on_a_card
@pytest.mark.parametrize("ours_first", [False, True])
def test_either_may_run_the_others_backward(ours_first):
    args = operands()
    expected, grad = results_of(F.scaled_dot_product_attention, args, None, {})
    leaves = [each.requires_grad_() for each in args]
    with fw.strict(), fw.record() as calls:
        (fw.enable if ours_first else fw.disable)()
        output = F.scaled_dot_product_attention(*leaves)
        (fw.disable if ours_first else fw.enable)()
        found = torch.autograd.grad(output, leaves, grad)
        fw.disable()
    assert len(calls) == 1
    torch.testing.assert_close([output, *found], expected)


@on_a_card
def test_the_generators_state_lies_where_stocks_does():
    def devices():
        found = [torch._scaled_dot_product_efficient_attention(*args, None, True)]
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            found.append(torch._scaled_dot_product_efficient_attention(*args, None, True))
        return [each.device for results in found for each in results]

    args = operands()
    with fw.enabled(), fw.strict(), fw.record() as calls:
        ours = devices()
    assert [call.route for call in calls] == ["attention_sm90"] * 2
    assert ours == devices()


@on_a_card
def test_dropout_and_a_masks_gradient_have_stocks_bits():
    def run():
        torch.manual_seed(1)
        dropped = F.scaled_dot_product_attention(*args, dropout_p=0.5)
        return dropped, gradients(F.scaled_dot_product_attention, (*args, mask), {}, [dropped])[0][3]

    args, mask = operands(), randn(70, 90)
    expected = run()
    with fw.enabled(), fw.strict():
        found = run()
    assert torch.equal(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1])


@on_a_card
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("compiles", [False, True])
def test_torchs_modules_get_it_unchanged(trains, compiles):
    torch.compiler.reset()
    model = nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0, batch_first=True).cuda().train(trains)
    x = randn(3, 70, 64)
    with torch.set_grad_enabled(trains):
        expected = model(x)
        with fw.enabled(), fw.strict(), fw.record() as calls:
            found = (torch.compile(model) if compiles else model)(x)
            if trains:
                found.square().sum().backward()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)
    assert {"attention_sm90", *["attention_backward_sm90"] * trains} <= {call.route for call in calls}


@pytest.mark.parametrize("backend", ["aot_eager", "fusewright"])
def test_compiles_whole_with_dynamic_shapes(backend, device, monkeypatch):
    def layer(query, key, value):
        function = fw.attention if backend == "aot_eager" else F.scaled_dot_product_attention
        return function(query, key, value, key[:, :1, None, :, 0] > -1, enable_gqa=True) * 2

    if device == "cpu":
        emulate_kernels(monkeypatch)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (70, 91):
        args = (
            torch.randn(3, 4, tokens, 16, device=device),
            *torch.randn(2, 3, 2, tokens + 5, 16, device=device),
        )
        with fw.record() as calls, fw.strict():
            found, grads = gradients(compiled, args, {})
        assert [call.op for call in calls] == ["attention_training", "attention_backward"]
        torch.testing.assert_close(
            found,
            gradients(layer, _accuracy.in_float64(args), {}, grads)[0],
            rtol=1e-4,
            atol=1e-5,
            check_dtype=False,
        )


@on_a_card
def test_pytorchs_samples(databases):
    (info,) = [each for each in databases[0] if each.name == "nn.functional.scaled_dot_product_attention"]
    taken = 0
    for sample in info.sample_inputs("cuda", torch.float32):
        args, options = (sample.input, *sample.args), sample.kwargs | {"dropout_p": 0.0}
        with fw.enabled(), fw.strict(), fw.record() as calls:
            found = F.scaled_dot_product_attention(*args, **options)
        expected = F.scaled_dot_product_attention(*args, **options)
        torch.testing.assert_close(
            [found, fw.attention(*args, **options)], [expected] * 2, rtol=1e-4, atol=1e-4
        )
        taken += any(call.route == "attention_sm90" for call in calls)
    assert taken > 0


@on_a_card
def test_more_than_2_to_the_31_elements(much_memory):
    query, key, value = randn(1, 2, 4096, 128).expand(2050, -1, -1, -1), *randn(2, 2050, 2, 8, 128)
    with fw.strict():
        output = fw.attention(query, key, value)
    assert output.numel() > 2**31
    torch.testing.assert_close(output[-2:], F.scaled_dot_product_attention(query[-2:], key[-2:], value[-2:]))
