"""The benchmark's rows as text."""

from collections.abc import Sequence

from fusewright_bench._measure import Row

_LEGEND = """\
ours and the peers: GPU time in microseconds, the median of CUDA-graph replays with a cold L2.
speedup: the fastest peer's time over ours. of floor: a bare copy or product of the same size over ours.
call: wall microseconds per eager call. MB: its peak memory.
error: relative, in norm, against float64."""


def number(value: float | None, spec: str = ".1f", suffix: str = "") -> str:
    return "-" if value is None else format(value, spec) + suffix


def _cells(row: Row, peers: Sequence[str]) -> dict[str, str]:
    speedup = min(row.peer_gpu_us.values()) / row.gpu_us if row.gpu_us else None
    return {
        "row": row.name,
        "ours": "WRONG" if row.wrong else number(row.gpu_us),
        **{peer: number(row.peer_gpu_us.get(peer)) for peer in peers},
        "speedup": number(speedup, ".2f", "x"),
        "of floor": number(row.floor_us / row.gpu_us if row.floor_us and row.gpu_us else None, ".0%"),
        "call": number(row.call_us),
        "stock call": number(row.stock_call_us),
        "MB": number(row.peak_mb),
        "stock MB": number(row.stock_peak_mb),
        "error": number(row.error, ".1e"),
        "stock error": number(row.stock_error, ".1e"),
        "route": ", ".join(row.routes),
    }


def aligned(body: Sequence[dict[str, str]]) -> list[str]:
    """The lines of a table whose titles are the keys. Numbers are set to the right."""
    table = [{title: title for title in body[0]}, *body]
    widths = {title: max(len(line[title]) for line in table) for title in body[0]}
    is_text = {title: any(line[title][:1].isalpha() for line in body) for title in body[0]}
    return [
        "  ".join(
            (cell.ljust if is_text[title] else cell.rjust)(widths[title]) for title, cell in line.items()
        ).rstrip()
        for line in table
    ]


def format_table(rows: Sequence[Row]) -> str:
    peers = list(dict.fromkeys(peer for row in rows for peer in row.peer_gpu_us))
    faults = [f"{row.name} is wrong: {row.wrong}" for row in rows if row.wrong]
    return "\n".join([*aligned([_cells(row, peers) for row in rows]), "", *faults, _LEGEND])
