"""`bench --errors`: the error of float32 products beside cuBLAS's, for several kinds of data."""

import json
from collections.abc import Callable
from functools import partial

import fusewright as fw
import torch
from fusewright import _accuracy, _info
from fusewright._steering import portable_kernels, redo_counters
from torch import Tensor

_SIZE = 2048
_normal = partial(torch.randn, device="cuda")
_uniform = partial(torch.rand, device="cuda")


def _log_uniform(*shape: int) -> Tensor:
    return _normal(shape) * 10 ** (30 * _uniform(shape) - 15)


# name: (K, a draw of A, a draw of the transpose of B)
_KINDS: dict[str, tuple[int, Callable[..., Tensor], Callable[..., Tensor]]] = {
    "normal": (4096, _normal, _normal),
    "uniform in [0, 1)": (4096, _uniform, _uniform),
    "uniform, long": (65536, _uniform, _uniform),
    "ReLU x normal": (4096, lambda *shape: _normal(shape).relu(), _normal),
    "softmax x normal": (4096, lambda *shape: (4 * _normal(shape)).softmax(-1), _normal),
    "1e-15 to 1e15": (4096, _log_uniform, _log_uniform),
}


def _measure(k: int, draw_a: Callable[..., Tensor], draw_b: Callable[..., Tensor]) -> dict[str, float]:
    a, b = draw_a(_SIZE, k), draw_b(_SIZE, k).T
    reference, magnitude = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    with fw.strict(), redo_counters() as counters:
        results = {"ours": fw.matmul(a, b)}
    with fw.strict(), portable_kernels():
        results["portable"] = fw.matmul(a, b)
    results["cuBLAS"] = a @ b
    errors = {name: result - reference for name, result in results.items()}
    tiles, redone_tiles, redone_sums = counters.tolist()
    return {
        **{f"norm: {name}": (error.norm() / reference.norm()).item() for name, error in errors.items()},
        **{f"worst: {name}": (error.abs() / magnitude).max().item() for name, error in errors.items()},
        "tiles redone": redone_tiles / max(tiles, 1),
        "sums redone": redone_sums / _SIZE**2,
    }


def report(*, as_json: bool) -> str:
    torch.manual_seed(0)
    with _accuracy.tf32_flags(matmul=False, convolution=True):
        rows = {f"{name}, K {kind[0]}": _measure(*kind) for name, kind in _KINDS.items()}
    if as_json:
        return json.dumps({"environment": _info.facts(), "rows": rows}, indent=2)
    titles = list(next(iter(rows.values())))
    lines = [f"{'':<28}" + "  ".join(titles)]
    lines += [
        f"{name:<28}" + "  ".join(f"{row[t]:>{len(t)}.1e}" for t in titles) for name, row in rows.items()
    ]
    legend = f"M = N = {_SIZE} on {_info.card()}. norm: relative error. worst: largest error / (|A| @ |B|)."
    return "\n".join([*lines, "", legend])
