"""Gradients, autocast and the precision flags."""

import os
import subprocess
import sys
from functools import partial

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy, _reference
from fusewright._accuracy import as_tuple, in_float64, map_tensors
from fusewright._steering import forced_candidate
from support import OPERATIONS, gradients, randn, sample_call, tensors_in, unit_for, verify_gradients


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPERATIONS)
class TestEveryOperation:
    def test_gradients(self, op, dtype):
        args, kwargs = sample_call(op, dtype)
        with fw.strict():
            verify_gradients(op, *args, **kwargs)

    def test_gradient_of_a_sum(self, op):
        args, kwargs = sample_call(op)
        ones = [
            output.new_ones(()).expand(output.shape) for output in as_tuple(getattr(fw, op)(*args, **kwargs))
        ]
        verify_gradients(op, *args, **kwargs, grads=ones)

    def test_an_empty_batch_gives_zero_parameter_gradients(self, op):
        found, _ = gradients(getattr(fw, op), *sample_call(op, batch=0))
        assert not any(gradient.any() for gradient in found)

    def test_backward_twice_gives_the_same(self, op):
        (x, *rest), kwargs = sample_call(op)
        x = (x * 0.1).requires_grad_()
        loss = as_tuple(getattr(fw, op)(x.exp(), *rest, **kwargs))[0].square().sum()
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
        assert torch.equal(first, second)

    def test_second_derivatives(self, op):
        def penalty_gradients(function, args, kwargs):
            args, kwargs = map_tensors(lambda t: t.detach().requires_grad_(), (args, kwargs))
            leaves = tensors_in((args, kwargs))
            loss = sum(output.sin().sum() for output in as_tuple(function(*args, **kwargs)))
            first = torch.autograd.grad(loss, leaves, create_graph=True)
            return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)

        call = sample_call(op)
        ours, stock = (penalty_gradients(getattr(module, op), *call) for module in (fw, _reference))
        for results in zip(
            ours, stock, penalty_gradients(getattr(_reference, op), *in_float64(call)), strict=True
        ):
            _accuracy.assert_accurate(*results, unit=unit_for(op, torch.float32))

    @pytest.mark.parametrize("input_is_low", [False, True])
    @pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
    def test_autocast(self, op, low, input_is_low):
        def under_autocast(function):
            return torch.autocast("cuda", low)(function)

        (x, *rest), kwargs = sample_call(op)
        args = (x.to(low) if input_is_low else x, *rest)
        with fw.strict():
            ours = under_autocast(getattr(fw, op))(*args, **kwargs)
        stock = under_autocast(getattr(_reference, op))(*args, **kwargs)
        reference = getattr(_reference, op)(*in_float64(args), **in_float64(kwargs))
        for results in zip(*map(as_tuple, (ours, stock, reference)), strict=True):
            _accuracy.assert_accurate(*results)

        found, grads = gradients(under_autocast(getattr(fw, op)), args, kwargs)
        expected, _ = gradients(under_autocast(getattr(_reference, op)), args, kwargs, grads)
        exact, _ = gradients(getattr(_reference, op), *in_float64((args, kwargs)), grads)
        for results in zip(found, expected, exact, strict=True):
            _accuracy.assert_accurate(*results)


@pytest.mark.gpu
def test_one_tensor_as_two_arguments():
    x = randn(40, 40, scale=0.2)
    for op, count in (("matmul", 2), ("rnn_cell", 4)):
        ours, grads = gradients(lambda t, op=op, count=count: getattr(fw, op)(*[t] * count), (x,), {})
        stock, _ = gradients(
            lambda t, op=op, count=count: getattr(_reference, op)(*[t] * count), (x,), {}, grads
        )
        torch.testing.assert_close(ours, stock)


@pytest.mark.gpu
def test_an_output_may_be_changed_in_place():
    x, weight = randn(40, 40).requires_grad_(), randn(40, 40)
    found = [torch.autograd.grad(ops.linear(x[None], weight).mul_(2).sum(), x) for ops in (fw, _reference)]
    torch.testing.assert_close(*found)


FLAG_SPELLINGS = """
import torch
from fusewright._precision import convolution_allows_tf32, matmul_allows_tf32
backends = torch.backends
for statement, expected in [
    ("pass", (False, True)),
    ("backends.cuda.matmul.allow_tf32 = True", (True, True)),
    ("torch.set_float32_matmul_precision('highest')", (False, True)),
    ("torch.set_float32_matmul_precision('high')", (True, True)),
    ("backends.cuda.matmul.fp32_precision = 'ieee'", (False, True)),
    ("backends.cudnn.allow_tf32 = False", (False, False)),
    ("backends.cudnn.conv.fp32_precision = 'tf32'", (False, True)),
    ("backends.cudnn.conv.fp32_precision = 'ieee'", (False, False)),
    ("backends.cuda.matmul.fp32_precision = 'none'; backends.fp32_precision = 'tf32'", (True, False)),
]:
    exec(statement)
    assert (matmul_allows_tf32(), convolution_allows_tf32()) == expected, statement
"""


def test_both_spellings_of_the_precision_flags_are_read():
    # In its own process, because mixing the spellings leaves torch's older getters raising.
    subprocess.run([sys.executable, "-c", FLAG_SPELLINGS], check=True)


def test_nvidias_override_bans_tf32():
    program = (
        "import torch; torch.backends.cuda.matmul.allow_tf32 = True; from fusewright._precision import *;"
        "assert not (matmul_allows_tf32() or convolution_allows_tf32() or recurrence_allows_tf32())"
    )
    subprocess.run(
        [sys.executable, "-c", program], check=True, env={**os.environ, "NVIDIA_TF32_OVERRIDE": "0"}
    )


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["conv_transpose2d", "conv_transpose2d_group_norm"])
@pytest.mark.parametrize("has_cudnn", [False, True])
def test_a_convolution_that_cudnn_does_not_take_keeps_float32(op, has_cudnn):
    (*tensors, _, _), kwargs = sample_call(op)
    geometry = {"output_padding": 1, "dilation": 2} if has_cudnn else {"stride": 2}
    with torch.backends.cudnn.flags(enabled=has_cudnn, allow_tf32=True):
        ours, grads = gradients(partial(fw.strict()(getattr(fw, op)), **geometry), tensors, kwargs)
        stock, _ = gradients(partial(getattr(_reference, op), **geometry), tensors, kwargs, grads)
        exact, _ = gradients(
            partial(getattr(_reference, op), **geometry), *in_float64((tensors, kwargs)), grads
        )
    for results in zip(ours, stock, exact, strict=True):
        _accuracy.assert_accurate(*results)


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["matmul", "linear", "conv_transpose2d", "rnn_cell", "vanilla_rnn"])
def test_only_its_own_flag_changes_an_operation(op):
    args, kwargs = sample_call(op, batch=400)

    def result(own, other, seed=0):
        flags = (
            {"convolution": own, "matmul": other} if "conv" in op else {"matmul": own, "convolution": other}
        )
        with _accuracy.tf32_flags(**flags), fw.strict(), forced_candidate(seed):
            return as_tuple(getattr(fw, op)(*args, **kwargs))[0]

    assert torch.equal(result(False, False), result(False, True))
    # The flag only allows TF32: the fastest plan may be exact anyway.
    assert any(not torch.equal(result(False, False, seed), result(True, False, seed)) for seed in range(10))
