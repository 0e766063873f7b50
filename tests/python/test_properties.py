"""Random calls of every operation, under the accuracy rule. FUSEWRIGHT_CASES says how many in all."""

import ctypes
import math
import os
from contextlib import nullcontext

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy, _reference
from fusewright._accuracy import as_tuple, in_float64, map_tensors
from fusewright._native import portable_kernels
from guard_bands import guard_bands
from hypothesis import HealthCheck, given, seed, settings
from random_cases import LAYOUTS, Operand, cases
from support import ELEMENTWISE, OPERATIONS, gradients, tensors_in, unit_for
from torch.utils._pytree import tree_map_only

CASES = int(os.environ.get("FUSEWRIGHT_CASES", "440"))
PARTS = math.ceil(CASES / len(OPERATIONS) / 250)


def results(function, call, grads):
    """The outputs, then the gradients."""
    outputs = as_tuple(function(*call[0], **call[1]))
    return outputs if grads is None else (*outputs, *gradients(function, *call, grads)[0])


def sensitivities(function, call, grads, reference):
    """Lower bounds on the sum of the magnitudes of each result's terms, from nudging them at random."""
    step, found = 2.0**-30, [torch.zeros_like(result) for result in reference]
    for _ in range(12):
        moved = map_tensors(
            lambda t: t * (1 + step * torch.randn_like(t).sign()) if t.is_floating_point() else t,
            (call, grads),
        )
        for bound, after, before in zip(found, results(function, *moved), reference, strict=True):
            torch.maximum(bound, (after - before).abs() / step, out=bound)
    return found


def check(case, device="cuda"):
    """Returns the routes that the case took."""
    torch.manual_seed(case.seed)
    first = case.args[0].make(case.dtype, device, case.non_finite)
    rest, kwargs = tree_map_only(
        Operand, lambda operand: operand.make(case.dtype, device), (case.args[1:], case.kwargs)
    )
    call, function = ((first, *rest), kwargs), getattr(_reference, case.op)
    with _accuracy.tf32_flags(matmul=case.tf32, convolution=case.tf32):
        grads = None
        if case.grad_layout:
            grads = [LAYOUTS[case.grad_layout](torch.randn_like(t)) for t in results(function, call, None)]
        before = [tensor.clone() for tensor in tensors_in((call, grads))]
        with (
            fw.strict() if device == "cuda" else nullcontext(),
            portable_kernels() if case.is_portable else nullcontext(),
            fw.record() as calls,
            guard_bands(),
        ):
            ours = results(getattr(fw, case.op), call, grads)
        stock, unit = results(function, call, grads), unit_for(case.op, case.dtype)
    changed = [(a != b) & ~b.isnan() for a, b in zip(tensors_in((call, grads)), before, strict=True)]
    assert not torch.stack([mask.any() for mask in changed]).any(), "an input was written"

    # cuDNN multiplies its own padding, so it spreads a value that is not finite.
    wide = in_float64((call, grads))
    if case.non_finite is not None and "conv" in case.op:
        wide = map_tensors(torch.Tensor.cpu, wide)
    reference, magnitudes = results(function, *wide), None
    for i, triple in enumerate(zip(ours, stock, reference, strict=True)):
        place = "cpu" if ours[i].numel() < 50_000 else device  # to spare the GPU's round trips
        triple = [tensor.to(place) for tensor in triple]
        try:
            _accuracy.assert_accurate(*triple, unit=unit)
        except _accuracy.AccuracyError as error:
            if ours[i].numel() >= _accuracy.FEW_OUTPUTS:
                raise _accuracy.AccuracyError(
                    f"result {i} of shape {tuple(ours[i].shape)}: {error}"
                ) from None
            magnitudes = magnitudes or sensitivities(function, *wide, reference)
            magnitude = magnitudes[i].cpu() + (first.abs().cpu() if case.op in ELEMENTWISE else 0)
            _accuracy.assert_accurate(*triple, unit=unit, magnitude=magnitude)
    if case.op == "matmul" and case.dtype == torch.float32 and unit is None:
        _accuracy.assert_accurate_per_element(
            ours[0], stock[0], reference[0], wide[0][0][0].abs() @ wide[0][0][1].abs()
        )
    return [call.route for call in calls]


def for_random_cases(op, part, count, body):
    options = settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    seed(f"{op} {part}")(options(given(cases(op))(lambda case: body(case) and None)))()


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("op", OPERATIONS)
def test_random_calls(op, part):
    for_random_cases(op, part, math.ceil(CASES / len(OPERATIONS) / PARTS), check)


@pytest.mark.parametrize("op", OPERATIONS)
def test_the_cases_are_valid_and_our_shapes_are_stocks(op):
    def compare_shapes(case):
        args, kwargs = tree_map_only(Operand, lambda o: o.make(case.dtype, "meta"), (case.args, case.kwargs))
        ours, stock = (as_tuple(getattr(module, op)(*args, **kwargs)) for module in (fw, _reference))
        assert [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in stock]

    for_random_cases(op, 0, 20, compare_shapes)


def test_guard_bands_catch_a_stray_write():
    def write_past_the_end():
        with guard_bands():
            tensor = torch.empty(5)
            assert tensor.isnan().all()
            ctypes.memset(tensor.data_ptr() + tensor.nbytes, 0, 1)

    with pytest.raises(AssertionError, match=r"\[1, 0\]"):
        write_past_the_end()
