"""The rule that every other test relies on must itself be able to fail."""

import pytest
import torch
from fusewright._accuracy import AccuracyError, assert_accurate, assert_accurate_per_element, poisoned_memory


@pytest.fixture(params=[1e-4, 1.0, 1e3])
def results(request, dtype):
    reference = torch.randn(64, 65, dtype=torch.float64) * request.param
    return reference.to(dtype), reference


def test_accepts_a_correctly_rounded_result(results):
    stock, reference = results
    errors = assert_accurate(stock.clone(), stock, reference)
    assert errors.ours == errors.stock > 0


def test_rejects_zeros(results):
    stock, reference = results
    with pytest.raises(AccuracyError):
        assert_accurate(torch.zeros_like(stock), stock, reference)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rejects_a_non_finite_element(results, value):
    stock, reference = results
    ours = stock.clone()
    ours[3, 5] = value
    with pytest.raises(AccuracyError, match=r"\[3, 5\]"):
        assert_accurate(ours, stock, reference)


@pytest.mark.parametrize("value", [1.0, torch.nan, -torch.inf])
def test_rejects_anything_but_the_reference_infinity(results, value):
    stock, reference = results
    reference[0, 0] = stock[0, 0] = torch.inf
    ours = stock.clone()
    ours[0, 0] = value
    with pytest.raises(AccuracyError):
        assert_accurate(ours, stock, reference)


def test_rejects_one_wrong_edge_element(results):
    stock, reference = results
    ours = stock.clone()
    ours[-1, -1] += 0.1 * reference.std()
    with pytest.raises(AccuracyError, match=r"\[63, 64\]"):
        assert_accurate(ours, stock, reference)


def test_rejects_a_small_bias_everywhere():
    reference = torch.randn(64, 65, dtype=torch.float64)
    with pytest.raises(AccuracyError, match="in norm"):
        assert_accurate((reference * (1 + 1e-6)).float(), reference.float(), reference)


def test_rejects_another_type_or_shape(results):
    stock, reference = results
    for ours in (stock.double(), stock[:-1]):
        with pytest.raises(AccuracyError):
            assert_accurate(ours, stock, reference)


def test_stock_overflow_excuses_nothing():
    reference = torch.ones(400, dtype=torch.float64)
    with pytest.raises(AccuracyError):
        assert_accurate(torch.full((400,), 2.0), torch.full((400,), torch.inf), reference)


def test_per_element_rule_sees_a_lost_small_row():
    reference = torch.rand(64, 64, dtype=torch.float64) + 1
    reference[7] *= 1e-20
    ours = reference.float()
    ours[7] = 0
    assert_accurate(ours, reference.float(), reference)
    with pytest.raises(AccuracyError, match=r"\[7, 0\]"):
        assert_accurate_per_element(ours, reference.float(), reference, reference)


def test_poison_reaches_outputs_and_workspaces():
    with poisoned_memory():
        assert torch.empty_like(torch.ones(9)).isnan().all()
        assert torch.ones(1).new_empty(16, dtype=torch.uint8).view(torch.float32).isnan().all()
