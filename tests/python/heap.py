"""What malloc has handed out. A leak shows here before it shows in the resident size."""

import ctypes
import functools
import gc

EXACT_COUNTS = "GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"
"""For the environment of the process that is measured: a thread's cached blocks count as in use."""


@functools.cache
def _mallinfo2():
    return ctypes.CFUNCTYPE(_Figures)(("mallinfo2", ctypes.CDLL(None)))


class _Figures(ctypes.Structure):
    _fields_ = [("words", ctypes.c_size_t * 10)]


def bytes_in_use():
    gc.collect()
    _, _, _, _, mapped, _, _, in_arenas, _, _ = _mallinfo2()().words
    return mapped + in_arenas
