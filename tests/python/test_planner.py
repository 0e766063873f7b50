"""Which calls are left to stock, on described cards, and the fit that the planner's figures come from."""

import fit_costs
import fusewright as fw
import numpy as np
import pytest
import time_candidates
import torch
from fusewright._accuracy import tf32_flags
from fusewright._steering import described_card, host_time_weighed
from torch import nn

HOPPER, AMPERE, GEFORCE = (90, 132, 227 << 10), (80, 108, 163 << 10), (89, 128, 99 << 10)


def empty(*shape, kind="float32"):
    return torch.empty(shape, dtype=getattr(torch, kind, torch.float32), device="meta")


def reason_for(card, call):
    with described_card(*card), fw.record() as calls:
        call()
    assert (calls[0].route == "stock") == bool(calls[0].reason)
    return calls[0].reason


@pytest.mark.parametrize(
    ("card", "kind", "size", "activation", "reason"),
    [
        (HOPPER, "float32", (8192, 768, 3072), None, ""),
        (HOPPER, "float32", (5, 0, 8), None, ""),
        (HOPPER, "float32", (4, 4095, 4096), "gelu", ""),
        (AMPERE, "float32", (8192, 768, 3072), "gelu", ""),
        (GEFORCE, "float32", (8192, 768, 3072), "gelu", "portable"),
        (GEFORCE, "float32", (128, 1024, 512), "gelu", ""),
        (GEFORCE, "float32", (8, 8192, 8192), "gelu", ""),
        (HOPPER, "tf32", (8192, 768, 768), None, "cuBLAS"),
        (HOPPER, "bfloat16", (8, 8, 8), None, "plain 16-bit"),
        (HOPPER, "bfloat16", (0, 8, 8), None, "plain 16-bit"),
        (HOPPER, "bfloat16", (8, 0, 8), None, "plain 16-bit"),
        (HOPPER, "bfloat16", (2048, 16384, 2048), "gelu", "cuBLAS"),
        (HOPPER, "bfloat16", (8192, 768, 3072), "gelu", ""),
        (AMPERE, "bfloat16", (8192, 768, 3072), "gelu", "portable"),
    ],
)
def test_products(card, kind, size, activation, reason):
    x, weight = empty(*size[:2], kind=kind), empty(size[2], size[1], kind=kind)
    with tf32_flags(matmul=kind == "tf32", convolution=True):
        found = reason_for(card, lambda: fw.linear(x, weight, activation=activation))
    assert reason in found if reason else not found


def test_a_million_tiny_products_go_to_stock():
    assert "cuBLAS" in reason_for(HOPPER, lambda: fw.matmul(empty(10**6, 4, 4), empty(10**6, 4, 1)))


@pytest.mark.parametrize(
    ("card", "inputs", "forward", "backward"),
    [
        (HOPPER, 32, False, False),
        (AMPERE, 4, False, True),
        (AMPERE, 32, True, True),
        (GEFORCE, 32, True, True),
    ],
)
def test_convolutions(card, inputs, forward, backward):
    batch = 128 if card == HOPPER else 8
    x, weight, geometry = (
        empty(batch, inputs, 32, 32),
        empty(inputs, 64, 4, 4),
        ([2, 2], [0, 0], [0, 0], 1, [1, 1]),
    )

    def convolve():
        return fw.conv_transpose2d(x, weight, stride=2)

    def differentiate():
        return fw.ops._conv.TRANSPOSE2D.plain.gradients(
            empty(batch, 64, 66, 66), x, weight, *geometry, [True] * 3
        )

    assert bool(reason_for(card, convolve)) == forward
    assert bool(reason_for(card, differentiate)) == backward
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert not reason_for(card, differentiate)
    with tf32_flags(matmul=False, convolution=False):
        assert bool(reason_for(card, convolve)) == (card == GEFORCE)


def test_a_norm_stays_ours_after_stocks_convolution():
    with described_card(*GEFORCE), fw.record() as calls:
        fw.conv_transpose2d_group_norm(empty(8, 32, 32, 32), empty(32, 64, 4, 4), stride=2, num_groups=8)
    assert [(call.op, call.route == "stock") for call in calls] == [
        ("conv_transpose2d", True),
        ("group_norm", False),
    ]


@pytest.mark.parametrize(("batch", "width", "leaves"), [(8, 256, False), (1000, 2048, True)])
def test_sequences(batch, width, leaves):
    layer, x = fw.nn.RNN(64, width, device="meta", dtype=torch.float16), empty(16, batch, 64, kind="float16")
    assert not reason_for(HOPPER, lambda: layer(x))  # cuDNN's gradients can do less
    assert bool(reason_for(HOPPER, torch.no_grad()(lambda: layer(x)))) == leaves


@pytest.mark.parametrize(("rows", "leaves"), [(64, True), (65_536, False)])
def test_a_brief_call_with_a_gradient_goes_to_stock(rows, leaves):
    layer, x = fw.nn.LinearActivation(256, 256, activation="gelu", device="meta"), empty(rows, 256)
    with host_time_weighed(True):
        assert ("brief" in reason_for(HOPPER, lambda: layer(x))) == leaves
        assert not reason_for(HOPPER, torch.no_grad()(lambda: layer(x)))
        assert not reason_for(HOPPER, fw.strict()(lambda: layer(x)))


@pytest.mark.parametrize("autocasts", [False, True])
def test_a_host_bound_model_computes_what_stock_does(device, autocasts):
    stock = nn.Sequential(
        nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 16, bias=False), nn.ReLU(), nn.Linear(16, 4)
    )
    x = torch.randn(5, 8, device=device)
    with torch.autocast(device, torch.bfloat16, autocasts), host_time_weighed(True):
        expected = stock.to(device)(x)
        fw.swap(stock)
        for found in (stock(x), stock(x)):
            assert torch.equal(found, expected)
            assert found.grad_fn.name() == expected.grad_fn.name()


@pytest.fixture(scope="module")
def timings():
    return fit_costs.read_timings()


def test_the_fitters_formula_is_the_planners(timings):
    (heading, calls), (names, figures) = timings, fit_costs.read_costs()
    listed = [
        c for call in calls[::40] for c in time_candidates.candidates_of(call, heading["card"]) if c.terms
    ]
    found = fit_costs.Model(names, [c.terms for c in listed]).times_and_slopes(figures)[0]
    np.testing.assert_allclose(found, [c.microseconds for c in listed], rtol=1e-6)


def test_the_timings_describe_launches_as_the_planner_does(timings):
    heading, calls = timings
    found = []
    for call in calls[::40]:
        listed = [term for c in time_candidates.candidates_of(call, heading["card"]) for term in c.terms]
        for name, _, amounts in (term for candidate in call["candidates"] for term in candidate["terms"]):
            found.append(
                any(name == other and np.allclose(amounts, own, 2e-3, 0) for other, _, own in listed)
            )
    # A part of a timed candidate may no longer be the best beside any other.
    assert np.mean(found) > 0.98


def test_the_figures_are_the_fit_to_the_timings(timings):
    (names, figures), observed = fit_costs.read_costs(), list(fit_costs.observations(*timings))
    _, of_stored = fit_costs.fit(names, figures, observed, evaluations=1)
    _, of_refit = fit_costs.fit(names, figures, observed, evaluations=6)
    assert np.median(abs(of_stored)) < 0.1
    assert np.median(abs(of_refit - of_stored)) < 0.005
