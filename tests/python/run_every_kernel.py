"""Launches every kernel and compares nothing, for compute-sanitizer: `run_every_kernel.py [PART PARTS]`."""

import itertools
import sys
from contextlib import nullcontext

import fusewright as fw
import torch
from fusewright import _accuracy, _check
from fusewright._native import portable_kernels


def run_every_kernel(part=0, parts=1):
    torch.manual_seed(0)
    calls = ((case, tf32) for dtype, tf32 in _check.ARITHMETICS for case in _check.cases(dtype))
    for case, tf32 in itertools.islice(calls, part, None, parts):
        for kernels in (nullcontext(), portable_kernels()):
            with fw.strict(), kernels, _accuracy.tf32_flags(matmul=tf32, convolution=tf32):
                _check.results_of(getattr(fw, case.op), case, case.args)
    torch.cuda.synchronize()


if __name__ == "__main__":
    run_every_kernel(*map(int, sys.argv[1:]))
