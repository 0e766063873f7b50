"""Writes a pip index (PEP 503) for each CUDA version, from the JSON of GitHub's list of releases."""

import argparse
import json
import re
from collections import defaultdict
from html import escape
from pathlib import Path
from typing import Any


def page(links: list[str]) -> str:
    return "<!DOCTYPE html>\n<html><body>\n" + "".join(f"{link}<br>\n" for link in links) + "</body></html>\n"


def write_index(releases: list[dict[str, Any]], folder: Path) -> None:
    links = defaultdict(list)
    for asset in (asset for release in releases if not release.get("draft") for asset in release["assets"]):
        if found := re.fullmatch(r"fusewright-[^-]+\+(cu\d+)-.*\.whl", asset["name"]):
            digest = f"#{asset['digest'].replace(':', '=')}" if asset.get("digest") else ""
            address = escape(asset["browser_download_url"] + digest)
            links[found[1]].append(f'<a href="{address}">{escape(asset["name"])}</a>')
    if not links:
        raise SystemExit("no release has a wheel with a CUDA version")
    for flavour, wheels in links.items():
        (folder / flavour / "fusewright").mkdir(parents=True, exist_ok=True)
        (folder / flavour / "index.html").write_text(page(['<a href="fusewright/">fusewright</a>']))
        (folder / flavour / "fusewright" / "index.html").write_text(page(sorted(wheels)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "releases", type=Path, help="from `gh api --paginate --slurp repos/OWNER/NAME/releases`"
    )
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    write_index(
        [release for chunk in json.loads(options.releases.read_text()) for release in chunk], options.folder
    )
