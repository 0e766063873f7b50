"""Inputs, and the comparison of a public function with its stock spelling."""

import os
import re

import fusewright as fw
import pytest
import torch
from fusewright import _accuracy, _reference
from fusewright._accuracy import as_tuple, in_float64, map_tensors
from fusewright._steering import described_card, forced_candidate
from fusewright.ops._conv import CONVOLUTIONS
from torch.utils._pytree import tree_leaves

IS_SIMULATED = "simulator/libfusewright" in os.environ.get("LD_PRELOAD", "")
DEVICE = "cpu" if IS_SIMULATED else "cuda"
"""Where the kernels run."""

ACTIVATIONS = list(_reference.ACTIVATIONS)
NON_FINITE = [float("nan"), float("inf"), -float("inf")]


def randn(*shape, dtype=torch.float32, scale=1.0, device=DEVICE):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def on_an_h100():
    """A context in which calls on meta tensors are planned."""
    return described_card(90, 132, 227 << 10)


def at_offset(tensor, offset):
    """The same values at a storage offset, as in a flattened parameter buffer. NaN surrounds them."""
    storage = tensor.new_full((tensor.numel() + offset + 8,), torch.nan)
    return storage[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)


def with_gaps(tensor):
    """The same values with NaN between them along every axis."""
    spread = tensor.new_full([2 * size for size in tensor.shape], torch.nan)
    return spread[(slice(None, None, 2),) * tensor.ndim].copy_(tensor)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def unit_for(op, dtype):
    allows_tf32 = (torch.backends.cudnn if "conv" in op else torch.backends.cuda.matmul).allow_tf32
    return _accuracy.TF32_UNIT if allows_tf32 and dtype == torch.float32 else None


def magnitudes(op, args, kwargs):
    """The sum of the magnitudes of each output's terms, where the operation is a sum of products."""
    if op not in ("matmul", "linear", *CONVOLUTIONS):
        return None
    args, kwargs = map_tensors(torch.abs, (args, {k: v for k, v in kwargs.items() if k != "activation"}))
    return getattr(_reference, op)(*args, **kwargs).abs()


def run(op, *args, **kwargs):
    """Our result and its route, from our kernels, written over NaN and leaving the inputs alone."""
    inputs = tensors_in((args, kwargs))
    before = [tensor.clone() for tensor in inputs]
    with fw.strict(), fw.record() as calls, _accuracy.poisoned_memory():
        result = getattr(fw, op)(*args, **kwargs)
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)
    return result, calls[0].route


def verify(op, *args, reference_device=None, **kwargs):
    """Holds `fw.<op>` to the accuracy rule, and returns its route."""
    ours, route = run(op, *args, **kwargs)
    stock = getattr(_reference, op)(*args, **kwargs)
    wide_args, wide_kwargs = map_tensors(lambda t: t.to(reference_device), in_float64((args, kwargs)))
    reference = map_tensors(lambda t: t.to(DEVICE), getattr(_reference, op)(*wide_args, **wide_kwargs))
    magnitude = map_tensors(lambda t: t.to(DEVICE), magnitudes(op, wide_args, wide_kwargs))
    unit = unit_for(op, args[0].dtype)
    for results in zip(as_tuple(ours), as_tuple(stock), as_tuple(reference), strict=True):
        _accuracy.assert_accurate(*results, unit=unit, magnitude=magnitude)
    if op == "matmul" and ours.dtype == torch.float32 and unit is None:
        _accuracy.assert_accurate_per_element(ours, stock, reference, magnitude)
    return route


def on_route(pattern, call):
    """A context in which `call()` takes a route that matches, whichever the planners would choose."""
    for seed in range(400):
        with forced_candidate(seed), fw.strict(), fw.record() as calls:
            call()
        if any(re.fullmatch(pattern, seen.route) for seen in calls):
            return forced_candidate(seed)
    return pytest.fail(f"no plan takes the route {pattern}")


def gradients(function, args, kwargs, grads=None):
    """The gradient of every tensor argument, and the output gradients that were used."""
    args, kwargs = map_tensors(lambda t: t.detach().requires_grad_(), (args, kwargs))
    outputs = as_tuple(function(*args, **kwargs))
    grads = grads or [torch.randn_like(output) for output in outputs]
    cast = [grad.to(output.dtype) for grad, output in zip(grads, outputs, strict=True)]
    return torch.autograd.grad(outputs, tensors_in((args, kwargs)), cast), grads


def verify_gradients(op, *args, grads=None, function=None, **kwargs):
    with _accuracy.poisoned_memory():
        ours, grads = gradients(function or getattr(fw, op), args, kwargs, grads)
    stock, _ = gradients(getattr(_reference, op), args, kwargs, grads)
    reference, _ = gradients(getattr(_reference, op), *in_float64((args, kwargs)), grads)
    for results in zip(ours, stock, reference, strict=True):
        _accuracy.assert_accurate(*results, unit=unit_for(op, args[0].dtype))


def sample_call(op, dtype=torch.float32, device=DEVICE, batch=40):
    """Ordinary arguments for each public function, with enough outputs for the accuracy rule."""

    def draw(*shape, scale=1.0):
        return randn(*shape, dtype=dtype, scale=scale, device=device)

    def convolution():
        return draw(batch, 16, 6, 7), draw(16, 320, 4, 3, scale=0.1), draw(320), 2, 1

    def cell():
        return draw(320, 72, scale=0.1), draw(320, 320, scale=0.05), draw(320), draw(320)

    def i2h_and_h2o():
        return draw(320, 392, scale=0.05), draw(320), draw(304, 320, scale=0.05), draw(304)

    return {
        "gelu": lambda: ((draw(batch, 77),), {}),
        "silu": lambda: ((draw(batch, 77),), {}),
        "gated_activation": lambda: (draw(batch, 2 * 72).chunk(2, -1), {}),
        "matmul": lambda: ((draw(200, batch).T, draw(200, 96)), {}),
        "linear": lambda: (
            (draw(batch, 3, 200), draw(320, 200, scale=0.1), draw(320)),
            {"activation": "gelu", "scale": 2.0},
        ),
        "gated_linear": lambda: ((draw(batch, 200), *draw(2, 320, 200, scale=0.1), *draw(2, 320)), {}),
        "group_norm": lambda: ((draw(batch, 320, 4, 6), 8, draw(320), draw(320)), {"activation": "silu"}),
        "instance_norm": lambda: ((draw(batch, 320, 4, 6), draw(320), draw(320)), {"activation": "silu"}),
        "conv1d": lambda: ((draw(batch, 16, 21), draw(320, 16, 4, scale=0.1), draw(320), 2, 1), {}),
        "conv2d": lambda: (
            (draw(batch, 16, 6, 7), draw(320, 16, 4, 3, scale=0.1), draw(320), 1, 1),
            {"activation": "tanh"},
        ),
        "conv3d": lambda: ((draw(batch, 16, 3, 4, 5), draw(320, 16, 2, 3, 2, scale=0.1), draw(320)), {}),
        "conv_transpose3d": lambda: (
            (draw(batch, 16, 2, 3, 2), draw(16, 320, 2, 3, 2, scale=0.1), draw(320), 2),
            {},
        ),
        "conv_transpose1d": lambda: ((draw(batch, 16, 9), draw(16, 320, 4, scale=0.1), draw(320), 2, 1), {}),
        "conv_transpose2d": lambda: (convolution(), {"activation": "silu"}),
        "conv_transpose2d_group_norm": lambda: (
            convolution(),
            {"num_groups": 8, "norm_weight": draw(320), "norm_bias": draw(320), "pre_activation": "gelu"},
        ),
        "attention": lambda: ((draw(batch, 3, 70, 24), *draw(2, batch, 3, 90, 24)), {"is_causal": True}),
        "rnn_cell": lambda: ((draw(batch, 72), draw(batch, 320), *cell()), {}),
        "vanilla_rnn": lambda: ((draw(batch, 72), draw(batch, 320), *i2h_and_h2o()), {}),
    }[op]()


OPERATIONS = [name for name in fw.__all__ if hasattr(_reference, name) and name != "attention"]
"""Those that have kernels for every type and card."""
WITH_ATTENTION = [*OPERATIONS, "attention"]
ELEMENTWISE = ["gelu", "silu", "gated_activation"]
