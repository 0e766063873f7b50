"""`bench --chart`: the speed-ups as bars."""

from importlib import import_module
from pathlib import Path


def draw_chart(speedups: dict[str, float], title: str, path: Path) -> None:
    with import_module("matplotlib").rc_context({"svg.fonttype": "none", "svg.hashsalt": "fusewright"}):
        figure = import_module("matplotlib.figure").Figure(
            figsize=(7, 1 + 0.35 * len(speedups)), layout="tight"
        )
        axes = figure.subplots()
        bars = axes.barh(list(speedups), list(speedups.values()), color="#2a6f97", height=0.6)
        axes.bar_label(bars, fmt="%.2f\N{MULTIPLICATION SIGN}", padding=3)
        axes.axvline(1, color="#999999", linestyle="--", linewidth=1)
        axes.set(xlabel=title, xlim=(0, 1.12 * max(speedups.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
