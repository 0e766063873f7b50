"""Which shapes are left to stock, on described cards."""

import pytest
import torch
from fusewright import _routing, _speed
from fusewright._accuracy import tf32_flags

HOPPER, AMPERE, GEFORCE = (9, 0), (8, 0), (8, 9)


def empty(*shape, kind="float32"):
    return torch.empty(shape, dtype=getattr(torch, kind, torch.float32), device="meta")


@pytest.mark.parametrize(
    ("card", "kind", "size", "epilogue", "reason"),
    [
        (HOPPER, "float32", (8192, 768, 3072), "none", None),
        (HOPPER, "float32", (5, 0, 8), "none", None),
        (HOPPER, "float32", (8192, 32, 3072), "none", None),
        (HOPPER, "float32", (8192, 32, 3072), "activation", None),
        (HOPPER, "float32", (1, 4095, 4096), "activation", None),
        (HOPPER, "float32", (512, 1024, 4095), "gate", None),
        (HOPPER, "float32", (20_000, 256, 16), "none", None),
        (HOPPER, "float32", (16, 256, 20_000), "none", None),
        (AMPERE, "float32", (8192, 768, 3072), "activation", None),
        (GEFORCE, "float32", (8192, 768, 3072), "activation", "portable"),
        (GEFORCE, "float32", (128, 1024, 512), "activation", None),
        (GEFORCE, "float32", (8, 8192, 8192), "activation", None),
        (HOPPER, "tf32", (512, 768, 768), "none", "TF32"),
        (HOPPER, "tf32", (512, 768, 768), "activation", None),
        (HOPPER, "tf32", (3072, 3072, 768), "activation", "better tiles"),
        (HOPPER, "tf32", (8192, 4096, 4096), "none", None),
        (HOPPER, "tf32", (8192, 4096, 4096), "activation", None),
        (HOPPER, "bfloat16", (24, 4095, 4096), "gate", "unaligned"),
        (HOPPER, "bfloat16", (8, 8, 8), "none", "plain 16-bit"),
        (HOPPER, "bfloat16", (512, 3072, 768), "activation", "better tiles"),
        (HOPPER, "bfloat16", (8192, 768, 3072), "activation", None),
        (HOPPER, "bfloat16", (4096, 2048, 8192), "gate", None),
        (AMPERE, "bfloat16", (8192, 768, 3072), "activation", "portable"),
    ],
)
def test_products(card, kind, size, epilogue, reason, monkeypatch):
    rows, matrix = empty(*size[:2], kind=kind), empty(size[2], size[1], kind=kind)
    monkeypatch.setitem(_routing.capabilities, rows.get_device(), card)
    with tf32_flags(matmul=kind == "tf32", convolution=True):
        found = _speed.product_advantage(rows, matrix, epilogue)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("size", "reason"),
    [
        ((20_000, 256, 16), "so thin"),
        ((8192, 32, 3071), "unaligned"),
        ((8192, 32, 3072), None),
        ((8192, 768, 3071), None),
    ],
)
def test_transposed_float32_products(size, reason, monkeypatch):
    rows, matrix = empty(size[1], size[0]).T, empty(size[2], size[1])
    monkeypatch.setitem(_routing.capabilities, rows.get_device(), HOPPER)
    found = _speed.product_advantage(rows, matrix, "none")
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize(
    ("card", "inputs", "memory_format", "forward", "backward"),
    [
        (HOPPER, 128, torch.contiguous_format, False, False),
        (HOPPER, 512, torch.contiguous_format, False, True),
        (HOPPER, 32, torch.channels_last, False, False),
        (HOPPER, 512, torch.channels_last, True, True),
        (AMPERE, 4, torch.contiguous_format, False, True),
        (AMPERE, 32, torch.contiguous_format, True, True),
        (GEFORCE, 32, torch.contiguous_format, True, True),
    ],
)
def test_convolutions(card, inputs, memory_format, forward, backward, monkeypatch):
    x = empty(8, inputs, 32, 32).contiguous(memory_format=memory_format)
    monkeypatch.setitem(_routing.capabilities, x.get_device(), card)
    call = x, empty(inputs, 64, 4, 4), (2, 2), 1
    assert bool(_speed.convolution_advantage(*call)) == forward
    assert bool(_speed.convolution_backward_advantage(*call)) == backward
    with torch.backends.cudnn.flags(deterministic=True):
        assert _speed.convolution_backward_advantage(*call) is None
    with tf32_flags(matmul=False, convolution=False):
        assert bool(_speed.convolution_advantage(*call)) == (card == GEFORCE)


@pytest.mark.parametrize(
    ("batch", "depth", "kind", "leaves"),
    [
        (8, 1024, "float16", False),
        (200, 1024, "float16", True),
        (200, 1028, "float16", False),
        (200, 1024, "float32", False),
    ],
)
def test_steps(batch, depth, kind, leaves):
    assert bool(_speed.step_advantage(empty(batch, 1024, kind=kind), empty(1024, depth, kind=kind))) == leaves


@pytest.mark.parametrize(
    ("kind", "batch", "width", "leaves"),
    [
        ("float32", 500, 32, False),
        ("float32", 2000, 32, True),
        ("float32", 300, 67, True),
        ("float32", 200, 2048, False),
        ("float16", 200, 2048, True),
        ("float16", 200, 2047, False),
        ("bfloat16", 2000, 32, False),
    ],
)
def test_sequences(kind, batch, width, leaves):
    assert bool(_speed.sequence_advantage(empty(5, batch, 8, kind=kind), batch, width)) == leaves
