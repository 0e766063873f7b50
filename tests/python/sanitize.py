"""Runs compute-sanitizer's tools on every kernel: `sanitize.py [--jobs N] [TOOL ...]`.

The tools are slow, so a profile of many calls first finds the smallest one that reaches each kernel, with and
without clusters. Kernels that branch on values get that call once more, on odd ones.
"""

import argparse
import os
import pickle
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import fusewright as fw
import torch
from cmake_projects import cuda_tool, output_of
from fusewright import _accuracy, _check
from fusewright._native import extension
from fusewright._steering import forced_candidate, portable_kernels, tf32_at_any_size, vetted_memory
from fusewright.ops._conv import CONVOLUTIONS
from random_cases import Operand
from support import OPERATIONS, randn, tensors_in
from test_properties import for_random_cases
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map_only

TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]
BRANCHES_ON_VALUES = (
    r"(float|inline_split|register_fed)_gemm|sm80::gemm|conv\w*_kernel|plane_gradient|correlation|attention"
)


def packed_rnn(x, kind):
    torch.manual_seed(0)
    # Made on the GPU, it would copy its weights before it has drawn them, which initcheck reports.
    module = getattr(fw.nn, kind)(x.shape[-1], 20, bidirectional=True).to(x)
    return module(pack_padded_sequence(x, [3, 2, 2]))[0].data


@fw.enabled()
def scaled_sum(addend, a, b):
    return torch.addmm(addend, a, b, beta=0.5, alpha=2)


def with_shortcut(op, x, weight, mean, deviation):
    args = x, weight.transpose(0, 1) if "transpose" in op else weight, None, 1, 0, 0, 1, 1
    return CONVOLUTIONS[op].convolve_with_shortcut(
        args, (None, mean, deviation.square(), None, None), 1e-3, "relu"
    )


def attention_of_values(value):
    return fw.attention(value.detach(), value.detach(), value)


def small_cases(dtype):
    """With forced candidates, these reach what random calls seldom do."""
    draw = partial(randn, dtype=dtype, scale=0.1)
    for m, n, k in (
        (136, 200, 264),
        (200, 136, 264),
        (136, 200, 40),
        (136, 201, 40),
        (7, 304, 264),
        (2, 2400, 64),
        (2, 2400, 65),
        (4, 1200, 64),
        (4, 1200, 65),
    ):
        for a, b in product((draw(m, k), draw(k, m).T), (draw(k, n), draw(n, k).T)):
            yield _check.Case("matmul", (a, b))
    for addend in (draw(40, 48), draw(40, 52)[:, :48], draw(40, 1)):
        yield _check.Case(scaled_sum, (addend, draw(40, 24), draw(24, 48)))
    for n in (264, 37):
        args = draw(136, 136), draw(n, 136), draw(n)
        yield _check.Case("linear", args, {"activation": "silu"}, has_backward=True)
        yield _check.Case("gated_linear", (draw(136, 136), *draw(2, n, 136), *draw(2, n)), has_backward=True)
    for channels in (6, 8):
        x = draw(2, 5, 7, channels).permute(0, 3, 1, 2)
        yield _check.Case("group_norm", (x, 2, *draw(2, channels)), has_backward=True)
    for channels in (6, 8, 16, 32):
        yield _check.Case("group_norm", (draw(37, channels), 2, *draw(2, channels)), has_backward=True)
    for steps, width in ((3, 20), (3, 40), (3, 100), (3, 150), (3, 200), (3, 250), (1, 900)):
        weights = draw(width, 8 + width), None, draw(8, width), None
        yield _check.Case("vanilla_rnn", (draw(steps, 2, 8), draw(2, width), *weights), has_backward=True)
        yield from (_check.gated_layer_case(draw, steps, 2, width, gates) for gates in (3, 4))
    for width in (24, 64) if dtype == torch.float32 else ():
        yield _check.Case(
            "attention", tuple(draw(3, 1, 2, 140, width)), {"is_causal": True}, has_backward=True
        )
    for kind in ("RNN", "LSTM", "GRU"):
        yield _check.Case(packed_rnn, (draw(3, 3, 8), kind), has_backward=True)
    for inputs, outputs, stride in product((24, 72), (8, 40, 128), (1, 2)):
        args = draw(2, inputs, 6, 7), draw(inputs, outputs, 2, 2), draw(outputs), stride
        yield _check.Case("conv_transpose2d", args, has_backward=True)
    for outputs, stride in product((24, 72, 136), (1, 2)):
        yield _check.Case(
            "conv2d",
            (draw(2, 24, 5, 16), draw(outputs, 24, 3, 3), draw(outputs), stride, 1),
            has_backward=True,
        )
    for outputs, groups in ((4, 4), (4, 2)):
        yield _check.Case(
            "conv3d", (draw(2, 4, 3, 4, 5), draw(outputs, 4 // groups, 2, 2, 2), None, 1, 0, 1, groups)
        )
    yield _check.Case("conv2d", (draw(2, 3, 9, 11), draw(24, 3, 7, 7), draw(24), 2, 3))
    yield _check.Case("conv_transpose1d", (draw(2, 24, 9), draw(24, 5, 16), draw(5), 8, 3))
    for op, outputs in product(("conv2d", "conv_transpose2d"), (8, 72)):
        yield _check.Case(with_shortcut, (op, draw(2, 24, 5, 7), draw(outputs, 24, 2, 2), *draw(2, outputs)))
    yield _check.Case(
        "conv3d", (draw(1, 16, 4, 5, 8), draw(24, 16, 3, 3, 3), draw(24), 1, 1), has_backward=True
    )
    yield _check.Case(
        "conv_transpose2d_group_norm", (draw(2, 16, 5, 8), draw(16, 40, 3, 3)), {"num_groups": 4}
    )
    for pixels in (200, 3200):
        yield _check.Case("group_norm", (draw(2, 16, pixels), 2, *draw(2, 16)), has_backward=True)
    args = draw(16, 8, 32, 32), draw(8, 32, 4, 4), draw(32), 2
    yield _check.Case("conv_transpose2d", args, has_backward=True)
    yield _check.Case("conv_transpose2d_group_norm", (args[0][:1], *args[1:]), {"num_groups": 4})
    yield _check.Case("conv_transpose2d", (draw(2, 4, 6, 7), draw(4, 2, 3, 3), None, 2, 0, 0, 4))
    for width in (24, 64) if dtype == torch.float32 else ():
        yield _check.Case(attention_of_values, (draw(1, 2, 140, width),), has_backward=True)


def cases_of_many_candidates(dtype):
    draw = partial(randn, dtype=dtype, scale=0.1)
    yield _check.Case("conv_transpose1d", (draw(2, 128, 40), draw(128, 32, 3)), has_backward=True)


@cache
def listed_cases(source, dtype):
    return list(source(dtype))


class Trial(NamedTuple):
    case: object
    """A random case, or a source of cases and an index, since tensors are not to be pickled."""
    dtype: torch.dtype
    tf32: bool
    is_portable: bool
    candidate: int
    autocasts: bool
    is_odd: bool = False


def candidates():
    drawn = []
    for op in OPERATIONS:
        for_random_cases(op, 0, 100, drawn.append)
    for case in drawn:
        autocasts = "norm" in case.op and case.seed % 4 == 0
        yield Trial(case, case.dtype, case.tf32, case.is_portable, case.candidate, autocasts)
    sources = (_check.cases, 1), (small_cases, 16), (cases_of_many_candidates, 32)
    for (dtype, tf32), (source, seeds) in product(_check.ARITHMETICS, sources):
        for (index, case), candidate in product(enumerate(listed_cases(source, dtype)), range(seeds)):
            call = Trial((source, index), dtype, tf32, False, candidate, False)
            yield from (call._replace(is_portable=is_portable) for is_portable in case.kernel_sets())
            if "norm" in str(case.op):
                yield call._replace(autocasts=True)


def made_odd(tensor):
    """Zeros, a range as wide as float32's, and an infinity."""
    if tensor.ndim < 2 or 0 in tensor.stride() or tensor.numel() == 0:
        return tensor
    draws = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor.device)
    factors = torch.where(draws < 0.5, 0, 2 ** (400 * draws - 330) if tensor.dtype == torch.float32 else 1.0)
    return tensor.clone().mul_(factors.masked_fill(draws == draws.max(), torch.inf))


def run(case, dtype, tf32, is_portable, candidate, autocasts, is_odd):
    """Returns the arguments and the results."""
    if isinstance(case, tuple):
        case = listed_cases(case[0], dtype)[case[1]]
    else:
        torch.manual_seed(case.seed)
        args, kwargs = tree_map_only(Operand, lambda o: o.make(dtype, "cuda"), (case.args, case.kwargs))
        case = _check.Case(case.op, args, kwargs, case.grad_layout is not None)
    with (
        fw.strict(),
        portable_kernels() if is_portable else nullcontext(),
        forced_candidate(candidate),
        tf32_at_any_size(),
        torch.autocast("cuda", torch.float16 if dtype == torch.float32 else dtype, autocasts),
        _accuracy.tf32_flags(matmul=tf32, convolution=tf32),
    ):
        function = case.op if callable(case.op) else _check.ours_and_stock(case.op)[0]
        if not is_odd:
            return case.args, _check.results_of(function, case, case.args)

        def with_odd_gradient(*args, **kwargs):
            return made_odd(_accuracy.as_tuple(function(*args, **kwargs))[0])

        return case.args, _check.results_of(
            with_odd_gradient, case, _accuracy.map_tensors(made_odd, case.args)
        )


def short_name(kernel):
    return re.sub(r"^void |fusewright::|\(anonymous namespace\)::", "", kernel)


def choose_calls():
    """Each call comes with whether TMA stores into its workspace."""
    calls, sizes, routes, stored_by_tma = list(candidates()), [], [], set()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for call in calls:
            with fw.record() as seen:
                sizes.append(sum(tensor.numel() for tensor in tensors_in(run(*call))))
            routes.append(" ".join(each.route for each in seen))
            torch.cuda._sleep(1)  # its kernel ends each call's part of the profile
        torch.cuda.synchronize()
    smallest, index = {}, 0
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        index += "spin_kernel" in event.name()
        if "fusewright" in event.name():
            key = short_name(event.name()), "cluster" in routes[index]
            smallest[key] = min(smallest.get(key, index), index, key=sizes.__getitem__)
            if "half_gemm_kernel" in event.name() and "backward_columns" in routes[index]:
                stored_by_tma.add(index)
    reached = {name for name, _ in smallest}

    library = Path(extension.__file__).parent / "lib" / "libfusewright.so.2"
    symbols = set(re.findall(r"Function (\w+):", output_of(cuda_tool("cuobjdump"), "-res-usage", library)))
    built = {
        short_name(name) for name in output_of("c++filt", *symbols).splitlines() if "probe_kernel" not in name
    }
    chosen = sorted(set(smallest.values()), key=sizes.__getitem__)
    print(f"{len(chosen)} calls reach {len(reached)} of {len(built)} kernels.", flush=True)
    print(*(f"  not reached: {name}\n" for name in sorted(built - reached)), sep="", end="", flush=True)
    odd = {index for (name, _), index in smallest.items() if re.search(BRANCHES_ON_VALUES, name)}
    variants = [(index, is_odd) for index in chosen for is_odd in sorted({False, index in odd})]
    return [
        (calls[i]._replace(is_odd=is_odd), i in stored_by_tma) for i, is_odd in variants
    ], built <= reached


def filled_tensors(value, *, workspaces):
    return vetted_memory(lambda new: new.fill_(value) if workspaces or new.dtype != torch.uint8 else new)


def run_on_two_fills(call, is_stored_by_tma):
    """initcheck cannot see what TMA stores, so that memory is filled first, and the fill must not matter."""
    results = []
    for value in (0, 100):
        with filled_tensors(value, workspaces=is_stored_by_tma):
            results.append(run(*call)[1])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{call}: {text}")


def run_part(path, tool, part, parts):
    # Autograd's thread aborts the process if it still wants the interpreter when that exits.
    torch.autograd.set_multithreading_enabled(False)
    for call, is_stored_by_tma in pickle.loads(Path(path).read_bytes())[int(part) :: int(parts)]:
        if tool == "initcheck":
            run_on_two_fills(call, is_stored_by_tma)
        else:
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
        calls, reach_all = choose_calls()
        Path(file.name).write_bytes(pickle.dumps(calls))
        failures = list(pool.map(sanitize, product(options.tools, range(options.jobs))))
    return any(failures) or (torch.cuda.get_device_capability() == (9, 0) and not reach_all)


if __name__ == "__main__":
    sys.exit(run_part(*sys.argv[2:]) if sys.argv[1:2] == ["--part"] else main())
