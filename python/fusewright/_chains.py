"""The sequences of layers that make one operation. `swap` and the graph pass both look for these."""

from collections.abc import Iterable
from typing import Literal

Kind = Literal["linear", "conv", "norm", "activation"]
Chain = tuple[Kind | None, ...]

CHAINS: tuple[Chain, ...] = (
    ("linear", "activation"),
    ("conv", "activation"),
    ("conv", "norm"),
    ("conv", "norm", "activation"),
    ("conv", "activation", "norm"),
    ("conv", "activation", "norm", "activation"),
    ("norm", "activation"),
    ("activation", "norm"),
    ("activation", "norm", "activation"),
)
LONGEST_CHAIN = max(map(len, CHAINS))

_BEGINNINGS = frozenset(chain[:length] for chain in CHAINS for length in range(1, len(chain)))


def longest_chain(kinds: Iterable[Kind | None]) -> Chain:
    """Of those that `kinds` starts with, or an empty one. It reads no further than it must."""
    seen: Chain = ()
    longest = seen
    for kind in kinds:
        seen = (*seen, kind)
        if seen in CHAINS:
            longest = seen
        if seen not in _BEGINNINGS:
            break
    return longest
