"""PyTorch's own sample and error inputs, through our functions and modules."""

import copy
from contextlib import nullcontext

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy
from fusewright._accuracy import map_tensors
from fusewright.nn._conv import CONV_CLASSES
from fusewright.nn._instance_norm import INSTANCE_NORM_CLASSES
from fusewright.ops._conv import CONVOLUTIONS
from support import tensors_in
from test_properties import sensitivities

FUNCTIONS = ["gelu", "silu", "linear", "matmul", "group_norm", *CONVOLUTIONS]
MODULES = [
    *("GELU", "SiLU", "Linear", "GroupNorm", "RNN", "LSTM", "GRU", "RNNCell", "LSTMCell", "GRUCell"),
    *(kind.__name__ for kind in (*CONV_CLASSES, *INSTANCE_NORM_CLASSES)),
]


def op_info(databases, name):
    return next(
        info
        for info in databases[0]
        if info.name in (name, f"nn.functional.{name}") and not info.variant_test_name
    )


def module_info(databases, name):
    return next(info for info in databases[1] if info.module_cls is getattr(torch.nn, name))


def floats(function, tree):
    return map_tensors(lambda t: function(t) if t.is_floating_point() else t, tree)


def with_gradients(function):
    """Takes a call, and gives its outputs and then the gradient of each floating-point tensor in it."""

    def run(*args, **kwargs):
        args, kwargs = floats(lambda t: t.detach().requires_grad_(), (args, kwargs))
        outputs = [t for t in tensors_in(function(*args, **kwargs)) if t.is_floating_point()]
        grads = [
            (torch.arange(t.numel(), device=t.device).view(t.shape) % 5 - 1.5).to(t.dtype) for t in outputs
        ]
        leaves = [t for t in tensors_in((args, kwargs)) if t.requires_grad]
        return *(t.detach() for t in outputs), *torch.autograd.grad(
            outputs, leaves, grads, materialize_grads=True
        )

    return run


def compare(ours, stock, call, around_ours=lambda run: run):
    ours, stock, wide = (
        around_ours(with_gradients(ours)),
        with_gradients(stock),
        floats(torch.Tensor.double, call),
    )
    found, expected, reference = (
        ours(*call[0], **call[1]),
        stock(*call[0], **call[1]),
        stock(*wide[0], **wide[1]),
    )
    magnitudes = sensitivities(stock, wide, None, reference)
    for *triple, magnitude in zip(found, expected, reference, magnitudes, strict=True):
        _accuracy.assert_accurate(*triple, magnitude=magnitude)


def routes_of_kernels(calls):
    return {call.route for call in calls} - {"stock"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_samples(name, databases, device, dtype):
    info = op_info(databases, name)
    with fw.record() as calls, fw.strict() if device == "cuda" and name in CONVOLUTIONS else nullcontext():
        for sample in info.sample_inputs(device, dtype):
            if not sample.kwargs.pop("inplace", False):
                compare(getattr(fw, name), info.op, ((sample.input, *sample.args), sample.kwargs))
    assert calls
    assert bool(routes_of_kernels(calls)) == (
        device == "cuda" and (name not in ("linear", "matmul") or dtype == torch.float32)
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_errors(name, databases, device):
    info = op_info(databases, name)
    if info.error_inputs_func is None:
        pytest.skip("torch has no error inputs for it")
    for error in info.error_inputs(device):
        sample = error.sample_input
        with pytest.raises(error.error_type):
            getattr(fw, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", MODULES)
def test_module_samples(name, databases, device):
    info = module_info(databases, name)
    for sample in info.module_inputs_func(
        info, device=device, dtype=torch.float32, requires_grad=False, training=True
    ):
        built, forward = sample.constructor_input, sample.forward_input
        ours, stock = (
            kind(*built.args, **built.kwargs).to(device) for kind in (getattr(fw.nn, name), info.module_cls)
        )

        def called(module):
            return lambda parameters, *args, **kwargs: torch.func.functional_call(
                copy.deepcopy(module), parameters, args, kwargs
            )

        with fw.strict() if device == "cuda" else nullcontext():
            compare(
                called(ours), called(stock), ((dict(stock.named_parameters()), *forward.args), forward.kwargs)
            )


@pytest.mark.parametrize("name", MODULES)
def test_module_errors(name, databases, device):
    info = module_info(databases, name)
    if info.module_error_inputs_func is None:
        pytest.skip("torch has no error inputs for it")
    for error in info.module_error_inputs_func(
        info, device=device, dtype=torch.float32, requires_grad=False, training=False
    ):
        built, forward = error.module_error_input.constructor_input, error.module_error_input.forward_input
        with pytest.raises(error.error_type):
            getattr(fw.nn, name)(*built.args, **built.kwargs).to(device)(*forward.args, **forward.kwargs)
