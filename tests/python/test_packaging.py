"""Importing the package, and the tools that release it."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from cmake_projects import output_of

TOOLS = Path(__file__).parents[2] / "tools"


def python(program, **environment):
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env={**os.environ, **environment}
    )


@pytest.mark.parametrize("order", ["fusewright, torch", "torch, fusewright"])
def test_importing_starts_neither_cuda_nor_the_compiler(order):
    result = python(
        f"import sys, {order}; assert not torch.cuda.is_initialized();"
        "assert 'torch._dynamo' not in sys.modules; fusewright.silu(torch.ones(1))"
    )
    assert result.returncode == 0, result.stderr


def test_importing_adds_little_to_torchs_time():
    program = "from time import process_time as t; import torch; s = t(); import fusewright; print(t() - s)"
    assert any(float(python(program).stdout) < 0.1 for _ in range(4))


def test_an_old_torch_is_named_with_the_cure():
    result = python("import torch; torch.__version__ = type(torch.__version__)('2.9.1'); import fusewright")
    assert "needs torch 2.10 or later, but torch 2.9.1 is installed: run `pip install" in result.stderr


WORKERS = """
import multiprocessing, sys, torch, fusewright as fw

def work(model):
    device = sys.argv[2]
    with fw.record() as calls, torch.no_grad():
        model.to(device)(torch.ones(2, 8, device=device))
    return calls[0].route

if __name__ == "__main__":
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
    fw.swap(model)
    with multiprocessing.get_context(sys.argv[1]).Pool(1) as pool:
        print(pool.apply(work, (model,)))
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers(method, device, tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    route = output_of(sys.executable, tmp_path / "workers.py", method, device)
    assert route.startswith("gemm" if device == "cuda" else "stock")


def test_a_wheel_gets_its_local_version(tmp_path):
    WheelFile = pytest.importorskip("wheel.wheelfile").WheelFile
    with WheelFile(plain := tmp_path / "fusewright-1.2-py3-none-any.whl", "w") as wheel:
        wheel.writestr("fusewright/a.py", "")
        wheel.writestr(
            "fusewright-1.2.dist-info/METADATA", "Metadata-Version: 2.1\nVersion: 1.2\n\nVersion: 1\n"
        )
    output_of(sys.executable, TOOLS / "tag_wheels.py", "cu12", tmp_path / "dist", plain)
    with WheelFile(tmp_path / "dist" / "fusewright-1.2+cu12-py3-none-any.whl") as wheel:
        contents = {name: wheel.read(name) for name in wheel.namelist()}  # reading checks the hashes
    assert contents["fusewright-1.2+cu12.dist-info/METADATA"].endswith(
        b"2.1\nVersion: 1.2+cu12\n\nVersion: 1\n"
    )
    assert len(contents) == len(zipfile.ZipFile(plain).namelist())


def test_each_cuda_version_gets_an_index(tmp_path):
    names = ["fusewright-1+cu12-a.whl", "fusewright-1+cu13-a.whl", "fusewright-1.tar.gz"]
    assets = [{"name": name, "browser_download_url": f"/{name}", "digest": "sha256:ab"} for name in names]
    draft = {"draft": True, "assets": [{**assets[0], "name": "fusewright-2+cu12-a.whl"}]}
    (tmp_path / "releases.json").write_text(json.dumps([[{"assets": assets}], [draft]]))
    output_of(sys.executable, TOOLS / "write_index.py", tmp_path / "releases.json", tmp_path / "site")
    for flavour, name in zip(("cu12", "cu13"), names, strict=False):
        links = [
            line
            for line in (tmp_path / "site" / flavour / "fusewright" / "index.html").read_text().splitlines()
            if "href" in line
        ]
        assert links == [f'<a href="/{name}#sha256=ab">{name}</a><br>']
