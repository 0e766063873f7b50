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
        (HOPPER, "float32", (8192, 32, 3072), "activation", "so short"),
        (HOPPER, "float32", (1, 4095, 4096), "activation", "unaligned"),
        (AMPERE, "float32", (8192, 768, 3072), "activation", None),
        (GEFORCE, "float32", (8192, 768, 3072), "activation", "portable"),
        (GEFORCE, "float32", (128, 1024, 512), "activation", None),
        (GEFORCE, "float32", (8, 8192, 8192), "activation", None),
        (HOPPER, "tf32", (512, 768, 768), "activation", "TF32"),
        (HOPPER, "tf32", (8192, 4096, 4096), "activation", None),
        (HOPPER, "tf32", (64, 65536, 64), "none", None),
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
    ("shape", "outputs", "forward", "backward"),
    [
        ((128, 32, 32, 32), 64, False, False),
        ((1, 512, 4, 4), 256, True, True),
        ((64, 128, 32, 32), 3, True, True),
    ],
)
def test_convolutions(shape, outputs, forward, backward):
    call = empty(*shape), empty(shape[1], outputs, 4, 4), (2, 2), 1
    assert bool(_speed.convolution_advantage(*call, normalizes=False)) == forward
    assert bool(_speed.convolution_backward_advantage(*call)) == backward
    with torch.backends.cudnn.flags(deterministic=True):
        assert _speed.convolution_backward_advantage(*call) is None


def test_recurrences():
    steps = [
        _speed.step_advantage(*[empty(batch, 256, kind="float16")] * 2, trains=False) for batch in (8, 200)
    ]
    sequences = [_speed.sequence_advantage(empty(1), 100, width) for width in (256, 32, 2048)]
    assert list(map(bool, steps + sequences)) == [False, True, False, True, True]
