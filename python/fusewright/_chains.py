"""The sequences of layers that make one operation. `swap` and the graph pass both look for these."""

from collections.abc import Iterable
from typing import Literal

from fusewright._constant import constant

Kind = Literal["linear", "conv", "norm", "instance_norm", "activation"]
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
    ("instance_norm", "activation"),
    ("conv", "instance_norm"),
    ("conv", "instance_norm", "activation"),
)
LONGEST_CHAIN = max(map(len, CHAINS))

_BEGINNINGS = frozenset(chain[:length] for chain in CHAINS for length in range(1, len(chain)))


@constant
def _is_whole_and_may_go_on(*kinds: Kind | None) -> tuple[bool, bool]:
    return kinds in CHAINS, kinds in _BEGINNINGS


def longest_chain(kinds: Iterable[Kind | None]) -> Chain:
    """Of those that `kinds` starts with, or an empty one. It reads no further than it must."""
    seen: Chain = ()
    longest = seen
    for kind in kinds:
        seen = (*seen, kind)
        is_whole, may_go_on = _is_whole_and_may_go_on(*seen)
        if is_whole:
            longest = seen
        if not may_go_on:
            break
    return longest
