import re
import sys
from pathlib import Path

import fusewright as fw
import pytest
from cmake_projects import output_of

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(code, id=page.name)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_examples_run(code):
    try:
        exec(code, {"__name__": "__main__"})
    finally:
        fw.disable()


def test_the_character_model_learns_alike():
    options = ["--steps=30", "--length=16", "--batch=8", "--width=64"]
    output = output_of(sys.executable, ROOT / "examples" / "character_model.py", *options)
    first, *_, last = (
        [float(loss) for loss in line] for line in re.findall(r"(?m)^ +\d+ +(\S+) +(\S+)$", output)
    )
    assert last[0] < 0.9 * first[0]
    assert last[1] == pytest.approx(last[0], rel=1e-3)
