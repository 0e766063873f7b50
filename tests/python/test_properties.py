"""Random calls of every operation, under the accuracy rule. FUSEWRIGHT_CASES says how many in all."""

import ctypes
import math
import os
from contextlib import nullcontext, suppress
from functools import cached_property

import fusewright as fw
import pytest
import torch
from emulation import emulate_kernels
from fusewright import _accuracy, _reference
from fusewright._accuracy import as_tuple, in_float64, map_tensors
from fusewright._steering import forced_candidate, portable_kernels, tf32_at_any_size
from guard_bands import guard_bands
from hypothesis import HealthCheck, given, seed, settings
from random_cases import LAYOUTS, Case, Operand, cases
from support import ELEMENTWISE, OPERATIONS, gradients, tensors_in, unit_for
from torch.utils._pytree import tree_map_only

CASES_OF_OPERATION = math.ceil(int(os.environ.get("FUSEWRIGHT_CASES", "440")) / len(OPERATIONS))
PARTS = math.ceil(CASES_OF_OPERATION / 250)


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


def rounded_to_tf32(tensor):
    return (tensor.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32)


class Trial:
    """A case's values, and the results of ours, stock and float64 on them."""

    def __init__(self, case, device):
        torch.manual_seed(case.seed)
        self.case, self.function = case, getattr(_reference, case.op)
        self.first = case.args[0].make(case.dtype, device, case.non_finite)
        rest, kwargs = tree_map_only(
            Operand, lambda o: o.make(case.dtype, device), (case.args[1:], case.kwargs)
        )
        call, grads = ((self.first, *rest), kwargs), None
        is_forced = case.candidate != 0 or case.is_portable
        self.forces_tf32 = is_forced and "conv" in case.op and case.tf32 and case.dtype == torch.float32
        with _accuracy.tf32_flags(matmul=case.tf32, convolution=case.tf32):
            if case.grad_layout:
                grads = [
                    LAYOUTS[case.grad_layout](torch.randn_like(t)) for t in results(self.function, call, None)
                ]
            ours = self.run_ours(call, grads)
            # On a small case cuDNN may decline the TF32 that is forced on our kernels.
            factors = map_tensors(rounded_to_tf32, call[0][:2]) if self.forces_tf32 else call[0][:2]
            stock = results(self.function, ((*factors, *call[0][2:]), kwargs), grads)
            self.unit = unit_for(case.op, case.dtype)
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
            forced_candidate(self.case.candidate),
            tf32_at_any_size(self.forces_tf32),
            guard_bands() as is_guarded,
        ):
            ours = results(getattr(fw, self.case.op), call, grads)
        assert is_guarded(ours[0]), "the output was allocated outside the guard bands"
        changed = [((a != b) & ~b.isnan()).any() for a, b in zip(inputs, before, strict=True)]
        assert not torch.stack(changed).any(), "an input was written"
        return ours

    @cached_property
    def magnitudes(self):
        bounds = [bound.cpu() for bound in sensitivities(self.function, *self.wide, self.reference)]
        return [bound + self.first.abs().cpu() for bound in bounds] if self.case.op in ELEMENTWISE else bounds

    def judge(self, index):
        """The magnitudes are dear, and can only raise the bound, so they wait for a miss."""
        triple = self.triples[index]
        with suppress(_accuracy.AccuracyError):
            return _accuracy.assert_accurate(*triple, unit=self.unit)
        # A gradient inherits the few roundings of a small output, however many elements it spreads them over.
        outputs = min(effective_count(self.magnitudes[i]) for i in (0, index))
        magnitude = self.magnitudes[index].to(triple[0].device)
        try:
            return _accuracy.assert_accurate(*triple, unit=self.unit, magnitude=magnitude, outputs=outputs)
        except _accuracy.AccuracyError as error:
            what = f"result {index} of shape {tuple(triple[0].shape)}, as {outputs:.0f} outputs"
            raise _accuracy.AccuracyError(f"{what}: {error}") from None


def effective_count(magnitude):
    """How many equal outputs would be as much a matter of chance. Saturated ones hardly count."""
    squares = magnitude.nan_to_num(0.0, 0.0).square()
    squares = squares / squares.max() if squares.any() else torch.ones_like(squares)
    return max((squares.sum().square() / squares.square().sum()).nan_to_num().item(), 1)


def check(case, device="cuda"):
    trial = Trial(case, device)
    for index in range(len(trial.triples)):
        trial.judge(index)
    if case.op == "matmul" and case.dtype == torch.float32 and trial.unit is None:
        ((a, b), _), _ = trial.wide
        _accuracy.assert_accurate_per_element(
            *trial.triples[0], (a.abs() @ b.abs()).to(trial.triples[0][0].device)
        )


def for_random_cases(op, part, count, body):
    options = settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    seed(f"{op} {part}")(options(given(cases(op))(lambda case: body(case) and None)))()


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("op", OPERATIONS)
def test_random_calls(op, part):
    for_random_cases(op, part, math.ceil(CASES_OF_OPERATION / PARTS), check)


@pytest.mark.parametrize("op", OPERATIONS)
def test_the_cases_are_valid_and_our_shapes_are_stocks(op, monkeypatch):
    def compare_shapes(case):
        args, kwargs = tree_map_only(Operand, lambda o: o.make(case.dtype, "meta"), (case.args, case.kwargs))
        with fw.strict():
            ours = as_tuple(getattr(fw, op)(*args, **kwargs))
        stock = as_tuple(getattr(_reference, op)(*args, **kwargs))
        assert [(t.shape, t.dtype) for t in ours] == [(t.shape, t.dtype) for t in stock]

    emulate_kernels(monkeypatch, device="meta")
    for_random_cases(op, 0, 20, compare_shapes)


@pytest.mark.parametrize(("rows", "excess"), [(400, 3.5), (2, 100)])
def test_a_miss_is_not_excused(rows, excess, monkeypatch):
    emulate_kernels(monkeypatch)
    operands = Operand((rows, 512), "dense", "normal", 1.0), Operand((512, 8), "dense", "normal", 1.0)
    with fw.strict():  # stock would take a plain 16-bit product
        trial = Trial(Case("matmul", operands, {}, torch.bfloat16, False, False, 0, None, None, 0), "cpu")
    trial.judge(0)
    _, stock, reference = trial.triples[0]
    trial.triples[0][0] = (reference + excess * (stock - reference)).bfloat16()
    with pytest.raises(_accuracy.AccuracyError):
        trial.judge(0)


def test_guard_bands_do_not_pass_on_nothing():
    with pytest.raises(AssertionError, match="nothing was allocated"), guard_bands():
        torch.ones(5)


def test_guard_bands_catch_a_stray_write(monkeypatch):
    def write_past_the_end():
        with guard_bands():
            tensor = fw.silu(torch.ones(5))
            ctypes.memset(tensor.data_ptr() + tensor.nbytes, 0, 1)

    emulate_kernels(monkeypatch)
    with pytest.raises(AssertionError, match=r"\[1, 0\]"):
        write_past_the_end()
