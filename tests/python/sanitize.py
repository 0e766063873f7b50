"""Runs compute-sanitizer's tools on every kernel: `sanitize.py [--jobs N] [TOOL ...]`.

The tools are slow, so a profile of many calls first finds the smallest one that reaches each kernel.
"""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path
from unittest import mock

import fusewright as fw
import torch
from cmake_projects import cuda_tool, output_of
from fusewright import _accuracy, _check
from fusewright._native import extension, portable_kernels
from random_cases import Operand
from support import OPERATIONS, tensors_in
from test_properties import for_random_cases
from torch.utils._pytree import tree_map_only

TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]


@cache
def cases_of_check(dtype):
    return list(_check.cases(dtype))


def candidates():
    """(a random case or the index of one of `check`'s, type, TF32, portable, autocast)"""
    drawn = []
    for op in OPERATIONS:
        for_random_cases(op, 0, 150, drawn.append)
    for case in drawn:
        yield case, case.dtype, case.tf32, case.is_portable, "norm" in case.op and case.seed % 4 == 0
    for dtype, tf32 in _check.ARITHMETICS:
        for index, case in enumerate(cases_of_check(dtype)):
            for is_portable, autocasts in [(False, False), (True, False), (False, True)][
                : 2 + ("norm" in case.op)
            ]:
                yield index, dtype, tf32, is_portable, autocasts


def run(case, dtype, tf32, is_portable, autocasts):
    """Returns a measure of the work."""
    if isinstance(case, int):
        case = cases_of_check(dtype)[case]
    else:
        args, kwargs = tree_map_only(Operand, lambda o: o.make(dtype, "cuda"), (case.args, case.kwargs))
        case = _check.Case(case.op, args, kwargs, case.grad_layout is not None)
    with (
        fw.strict(),
        portable_kernels() if is_portable else nullcontext(),
        torch.autocast("cuda", torch.float16 if dtype == torch.float32 else dtype, autocasts),
        _accuracy.tf32_flags(matmul=tf32, convolution=tf32),
    ):
        results = _check.results_of(getattr(fw, case.op), case, case.args)
    return sum(tensor.numel() for tensor in tensors_in((case.args, results)))


def short_name(kernel):
    return re.sub(r"^void |fusewright::|\(anonymous namespace\)::", "", kernel)


def choose_calls():
    calls, sizes = list(candidates()), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            sizes.append(run(*call))
            torch.cuda._sleep(1)  # its kernel ends each call's part of the profile
        torch.cuda.synchronize()
    smallest, index = {}, 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        index += "spin_kernel" in event.name()
        if "fusewright" in event.name():
            name = short_name(event.name())
            smallest[name] = min(smallest.get(name, index), index, key=sizes.__getitem__)

    library = Path(extension.__file__).parent / "lib" / "libfusewright.so.1"
    symbols = set(re.findall(r"Function (\w+):", output_of(cuda_tool("cuobjdump"), "-res-usage", library)))
    built = {
        short_name(name) for name in output_of("c++filt", *symbols).splitlines() if "probe_kernel" not in name
    }
    chosen = sorted(set(smallest.values()), key=sizes.__getitem__)
    print(f"{len(chosen)} calls reach {len(smallest)} of {len(built)} kernels.", flush=True)
    print(*(f"  not reached: {name}\n" for name in sorted(built - set(smallest))), sep="", end="", flush=True)
    return [calls[index] for index in chosen]


def run_part(path, tool, part, parts):
    with ExitStack() as stack:
        # initcheck cannot see what TMA stores, so it checks workspaces. The tests poison results instead.
        for owner, name in (
            ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"))
            if tool == "initcheck"
            else ()
        ):

            def zeroed(*args, allocate=getattr(owner, name), **kwargs):  # noqa: B008
                tensor = allocate(*args, **kwargs)
                return tensor if tensor.dtype == torch.uint8 else tensor.zero_()

            stack.enter_context(mock.patch.object(owner, name, zeroed))
        for call in pickle.loads(Path(path).read_bytes())[int(part) :: int(parts)]:
            run(*call)
    torch.cuda.synchronize()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=TOOLS, help=", ".join(TOOLS))
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args()

    def sanitize(job):
        tool, part = job
        # initcheck must also see what torch's kernels write.
        only_ours = [] if tool == "initcheck" else ["--kernel-name", "kns=fusewright"]
        command = [cuda_tool("compute-sanitizer"), "--tool", tool, *only_ours, "--error-exitcode", "1"]
        command += [
            "--show-backtrace",
            "no",
            sys.executable,
            __file__,
            "--part",
            file.name,
            tool,
            str(part),
            str(options.jobs),
        ]
        result = subprocess.run(
            command, capture_output=True, text=True, env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        )
        print(
            f"{tool}, part {part + 1}:",
            "clean" if result.returncode == 0 else f"\n{result.stdout}{result.stderr}",
            flush=True,
        )
        return result.returncode

    with tempfile.NamedTemporaryFile() as file, ThreadPoolExecutor(options.jobs * len(options.tools)) as pool:
        Path(file.name).write_bytes(pickle.dumps(choose_calls()))
        return any(
            list(pool.map(sanitize, [(tool, part) for tool in options.tools for part in range(options.jobs)]))
        )


if __name__ == "__main__":
    sys.exit(run_part(*sys.argv[2:]) if sys.argv[1:2] == ["--part"] else main())
