"""Random calls of every operation, under the accuracy rule. FUSEWRIGHT_CASES says how many in all."""

import ctypes
import math
import os
from contextlib import nullcontext, suppress

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy, _reference
from fusewright._accuracy import as_tuple, in_float64, map_tensors
from fusewright._native import portable_kernels, shuffled_plans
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


class Trial:
    """One draw of a case's values, and the results of ours, stock and float64 on it."""

    def __init__(self, case, seed, device):
        torch.manual_seed(seed)
        self.case, self.function = case, getattr(_reference, case.op)
        self.first = case.args[0].make(case.dtype, device, case.non_finite)
        rest, kwargs = tree_map_only(
            Operand, lambda o: o.make(case.dtype, device), (case.args[1:], case.kwargs)
        )
        call, grads = ((self.first, *rest), kwargs), None
        with _accuracy.tf32_flags(matmul=case.tf32, convolution=case.tf32):
            if case.grad_layout:
                grads = [
                    LAYOUTS[case.grad_layout](torch.randn_like(t)) for t in results(self.function, call, None)
                ]
            ours = self.run_ours(call, grads)
            stock, self.unit = results(self.function, call, grads), unit_for(case.op, case.dtype)
        self.wide = in_float64((call, grads))
        if case.non_finite is not None and "conv" in case.op:  # cuDNN multiplies its own padding
            self.wide = map_tensors(torch.Tensor.cpu, self.wide)
        self.reference = results(self.function, *self.wide)
        self.triples = [
            [
                tensor.to("cpu" if tensor.numel() < 50_000 else device) for tensor in triple
            ]  # spares round trips
            for triple in zip(ours, stock, self.reference, strict=True)
        ]

    def run_ours(self, call, grads):
        inputs = tensors_in((call, grads))
        before = [tensor.clone() for tensor in inputs]
        with (
            fw.strict() if self.first.is_cuda else nullcontext(),
            portable_kernels() if self.case.is_portable else nullcontext(),
            shuffled_plans(self.case.shuffle),
            fw.record() as self.calls,
            guard_bands(),
        ):
            ours = results(getattr(fw, self.case.op), call, grads)
        changed = [((a != b) & ~b.isnan()).any() for a, b in zip(inputs, before, strict=True)]
        assert not torch.stack(changed).any(), "an input was written"
        return ours

    def magnitude(self, index):
        bound = sensitivities(self.function, *self.wide, self.reference)[index].cpu()
        return bound + self.first.abs().cpu() if self.case.op in ELEMENTWISE else bound


def check(case, device="cuda"):
    """Returns the routes that the case took, and "pooled" for each result that one draw could not judge."""
    trial = Trial(case, case.seed, device)
    notes = [call.route for call in trial.calls]
    for index, triple in enumerate(trial.triples):
        with suppress(_accuracy.AccuracyError):
            _accuracy.assert_accurate(*triple, unit=trial.unit)
            continue
        if triple[0].numel() < _accuracy.FEW_OUTPUTS:
            with suppress(_accuracy.AccuracyError):
                _accuracy.assert_accurate(*triple, unit=trial.unit, magnitude=trial.magnitude(index))
                continue
        # A few elements can carry all the error, as where an activation saturates. Then the ratio is chance,
        # so the rule is applied to this draw and more together.
        draws = [triple, *(Trial(case, case.seed + i, device).triples[index] for i in range(1, 16))]
        try:
            _accuracy.assert_accurate(*map(torch.stack, zip(*draws, strict=True)), unit=trial.unit)
        except _accuracy.AccuracyError as error:
            raise _accuracy.AccuracyError(
                f"result {index} of shape {tuple(triple[0].shape)}: {error}"
            ) from None
        notes.append("pooled")
    if case.op == "matmul" and case.dtype == torch.float32 and trial.unit is None:
        ((a, b), _), _ = trial.wide
        _accuracy.assert_accurate_per_element(
            *trial.triples[0], (a.abs() @ b.abs()).to(trial.triples[0][0].device)
        )
    return notes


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
