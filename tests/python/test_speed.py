"""Which products are left to stock, on described cards."""

import pytest
import torch
from fusewright import _routing
from fusewright._accuracy import tf32_flags
from fusewright._speed import product_advantage

HOPPER, AMPERE, GEFORCE = (9, 0), (8, 0), (8, 9)


@pytest.mark.parametrize(
    ("card", "kind", "size", "goes_to_stock"),
    [
        (HOPPER, "float32", (8192, 768, 3072), False),
        (AMPERE, "float32", (8192, 768, 3072), False),
        (GEFORCE, "float32", (8192, 768, 3072), True),
        (GEFORCE, "float32", (128, 1024, 512), False),
        (GEFORCE, "float32", (8, 8192, 8192), False),
        (HOPPER, "tf32", (512, 768, 768), True),
        (HOPPER, "tf32", (8192, 4096, 4096), False),
        (HOPPER, "tf32", (64, 65536, 64), False),
        (HOPPER, "bfloat16", (512, 3072, 768), True),
        (HOPPER, "bfloat16", (8192, 768, 3072), False),
        (HOPPER, "bfloat16", (16, 4096, 14336), False),
        (AMPERE, "bfloat16", (8192, 768, 3072), True),
        (HOPPER, "float32", (5, 0, 8), False),
    ],
)
def test_fused_products(card, kind, size, goes_to_stock, monkeypatch):
    rows = torch.empty(size[:2], dtype=getattr(torch, kind, torch.float32), device="meta")
    monkeypatch.setitem(_routing.capabilities, rows.get_device(), card)
    with tf32_flags(matmul=kind == "tf32", convolution=True):
        assert (product_advantage(rows, size[2], is_fused=True) is not None) == goes_to_stock
