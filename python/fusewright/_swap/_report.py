"""What `swap` did."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SwapReport:
    """Each dict is keyed by the names of `named_modules`. Printing it gives a summary."""

    swapped: dict[str, str] = field(default_factory=dict)
    """The name of each leaf's class. Leaves that their parents never call are in `left`."""
    fused: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each parent, the children that run as one operation while nothing intercepts their calls."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each was left, of the modules that might have been swapped or fused."""
    bypassing: dict[str, str] = field(default_factory=dict)
    """Parents that are known to use their children's weights without calling them, and when."""
    without_kernel: dict[str, str] = field(default_factory=dict)
    """The name of the class of each layer with weights that fusewright has no kernel for."""

    def __str__(self) -> str:
        sections = {
            "Swapped": list(self.swapped.items()),
            "Fused": [(name, site) for name, sites in self.fused.items() for site in sites],
            "Left": list(self.left.items()),
            "Bypassing their children": list(self.bypassing.items()),
        }
        lines = []
        for title, entries in sections.items():
            alike: dict[tuple[str, str], list[str]] = defaultdict(list)
            for name, text in entries:
                alike[re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text].append(name)
            lines += [f"{title}: {len(entries)}"] if entries else []
            for (pattern, text), names in alike.items():
                place = f"{pattern} ({len(names)})" if len(names) > 1 else names[0] or "the model"
                lines.append(f"  {place}: {text}")
        lines = lines or ["Nothing was swapped: the model has no layer that fusewright replaces."]
        if kinds := Counter(self.without_kernel.values()).most_common():
            lines.append("No kernel for: " + ", ".join(f"{kind} ({count})" for kind, count in kinds))
        return "\n".join(lines)
