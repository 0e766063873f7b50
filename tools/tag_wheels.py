"""Copies wheels into a folder with a local version, as in 0.1.0+cu12. Refuses any over the size limit."""

import argparse
import re
from pathlib import Path

from wheel.wheelfile import WheelFile

LARGEST_BYTES = 40_000_000


def tag_wheel(path: Path, local: str, folder: Path) -> Path:
    if path.stat().st_size >= LARGEST_BYTES:
        raise SystemExit(f"{path} has {path.stat().st_size:,} bytes, and the limit is {LARGEST_BYTES:,}")
    name, version, tags = path.name.split("-", 2)
    old, new = f"{name}-{version}.dist-info", f"{name}-{version}+{local}.dist-info"
    folder.mkdir(parents=True, exist_ok=True)
    target = folder / f"{name}-{version}+{local}-{tags}"
    with WheelFile(path) as source, WheelFile(target, "w") as tagged:
        for entry in source.infolist():
            if entry.is_dir() or entry.filename == f"{old}/RECORD":
                continue
            content = source.read(entry.filename)
            if entry.filename == f"{old}/METADATA":
                content = re.sub(
                    rb"(?m)^Version: .*$", f"Version: {version}+{local}".encode(), content, count=1
                )
            entry.filename = entry.filename.replace(old, new)
            tagged.writestr(entry, content)
    return target


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("local", help="such as cu12")
    parser.add_argument("folder", type=Path)
    parser.add_argument("wheels", type=Path, nargs="+")
    options = parser.parse_args()
    for wheel in options.wheels:
        print(tag_wheel(wheel, options.local, options.folder))
