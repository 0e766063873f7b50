"""Kinds of values. Each takes normal data and weights, such as `a` and `b` of `a @ b`, and remakes them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Kind = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _some(x: Tensor, share: float) -> Tensor:
    return torch.rand_like(x, dtype=torch.float32) < share


def _diagonal_distance(x: Tensor) -> Tensor:
    """Of each element from the diagonal, as a share of the matrix."""
    rows, columns = (torch.arange(size, device=x.device) / size for size in x.shape)
    return rows[:, None] - columns


def _band(x: Tensor) -> Tensor:
    return x * (_diagonal_distance(x).abs() < 1 / 32)


def _blocks(x: Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) * 10 // size for size in x.shape)
    return x * (rows[:, None] == columns)


def _gaussian(x: Tensor) -> Tensor:
    """Its tails pass through the subnormals to zero."""
    return (-(30 * _diagonal_distance(x)).square()).exp()


def _one_hot(x: Tensor) -> Tensor:
    return torch.zeros_like(x).scatter_(1, x.argmax(1, keepdim=True), 1.0)


def _dead_units(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """As in a weight's gradient, where most units fire for few samples or none."""
    return a * _some(a, 0.3) * _some(a[:, :1], 0.5), (b + 2 * b[:1] - 3).relu()


def _opposed(a: Tensor, b: Tensor, decades: int) -> tuple[Tensor, Tensor]:
    scales = 10 ** (decades * (2 * torch.rand_like(a[0]) - 1))
    return a * scales, b / scales[:, None]


def _with_infinities(x: Tensor, share: float = 1e-3) -> Tensor:
    return torch.where(_some(x, share), x * torch.inf, x)


def _one_nan(x: Tensor) -> Tensor:
    return x.flatten().index_fill(0, torch.tensor(x.numel() // 3, device=x.device), torch.nan).view_as(x)


NORMAL: dict[str, Kind] = {"normal": lambda x, w: (x, w)}

STRUCTURED: dict[str, Kind] = {
    "triangles": lambda a, b: (a.tril(), b.tril()),
    "bands": lambda a, b: (_band(a), _band(b)),
    "diagonal blocks": lambda a, b: (_blocks(a), _blocks(b)),
    "identity x ReLU": lambda a, b: (torch.zeros_like(a).fill_diagonal_(1), b.relu()),
    "one-hot x GELU": lambda a, b: (_one_hot(a), F.gelu(b)),
    "adjacency x ReLU": lambda a, b: (_some(a, 4 / a.shape[1]).to(a.dtype), b.relu()),
    "sparse x sparse": lambda a, b: (a * _some(a, 0.01), b * _some(b, 0.01)),
    "dead units": _dead_units,
}
"""For matrices, as is the next."""

WIDE_MATRICES: dict[str, Kind] = {
    "softmax x normal": lambda a, b: ((4 * a).softmax(1), b),
    "Gaussian kernels": lambda a, b: (_gaussian(a), _gaussian(b)),
    "opposed, 1e-20 to 1e20": lambda a, b: _opposed(a, b, 20),
    "opposed, 1e-37 to 1e37": lambda a, b: _opposed(a, b, 37),
    "a column of infinities": lambda a, b: (a.index_fill(1, torch.tensor(5, device=a.device), torch.inf), b),
}

WIDE: dict[str, Kind] = {
    "exp(4 normal)": lambda x, w: ((4 * x).exp(), (4 * w / w.std()).exp()),
    "near 1e-36": lambda x, w: (1e-36 * x, w),
    "near 1e30": lambda x, w: (1e30 * x, w),
}
"""For float32 tensors of any shape."""

NON_FINITE: dict[str, Kind] = {
    "all NaN": lambda x, w: (x * torch.nan, w),
    "0.1% infinite": lambda x, w: (_with_infinities(x), w),
    "one NaN weight": lambda x, w: (x, _one_nan(w)),
    "0.1% infinite weights": lambda x, w: (x, _with_infinities(w)),
}
