"""Surrounds our outputs and workspaces with bytes that nothing may write, and fills them with NaN."""

from contextlib import contextmanager

import torch
from fusewright._steering import vetted_memory

BAND = 2048  # bytes
POISON = 0xFF  # NaN in every type


@contextmanager
def guard_bands():
    """Yields a function that tells whether a tensor lies between two bands."""
    bands = []

    def is_guarded(tensor):
        start = tensor.untyped_storage().data_ptr()
        return not tensor.numel() or any(band.data_ptr() + BAND == start for band in bands[::2])

    def guarded(plain):
        size = plain.untyped_storage().nbytes()
        block = torch.full((size + 2 * BAND,), POISON, dtype=torch.uint8, device=plain.device)
        bands.extend((block[:BAND], block[BAND + size :]))
        storage = block.untyped_storage()[BAND : BAND + size]
        return plain.set_(storage, 0, plain.shape, plain.stride()) if size else plain

    with vetted_memory(guarded):
        yield is_guarded
    assert bands, "nothing was allocated by an operator"
    written = (torch.stack(bands) != POISON).nonzero().tolist()
    assert not written, (
        f"[band, byte] {written[0]} and {len(written) - 1} more were written; even bands lie ahead"
    )
