"""Finds the build of src/torch/aten/interposer.cpp for the installed torch."""

import ctypes
import functools
import re
from collections.abc import Callable
from pathlib import Path

import torch

from fusewright._native import extension


@functools.cache
def find() -> Callable[[str, bool], None] | None:
    # A release keeps its ABI through its patches. A nightly or a vendor's build has its own.
    release = re.sub(r"^(\d+\.\d+)\.\d+(\+.*)?$", r"\1", torch.__version__)
    path = Path(extension.__file__).with_name("lib") / f"libfusewright_aten_{release}.so"
    if not path.exists():
        return None
    interpose = ctypes.CDLL(str(path)).fusewright_interpose
    interpose.argtypes, interpose.restype = (ctypes.c_char_p, ctypes.c_bool), None
    return lambda key, enables: interpose(key.encode(), enables)
