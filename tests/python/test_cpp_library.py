"""The installed C++ library: what it exports, what it needs, and a program that links it."""

import re
import sys
from pathlib import Path

import pytest
import torch
from cmake_projects import build, output_of, pip_cuda_tool
from fusewright._native import extension

PACKAGE = Path(extension.__file__).parent
LIBRARY = PACKAGE / "lib" / "libfusewright.so.2"


def test_exports_exactly_what_the_headers_declare():
    headers = "".join(path.read_text() for path in (PACKAGE / "include" / "fusewright").glob("*.h"))
    declared = re.findall(r"^FUSEWRIGHT_API .*?(\w+)\(", headers, re.MULTILINE)
    symbols = output_of("nm", "--dynamic", "--defined-only", "--demangle", "--format=just-symbols", LIBRARY)
    assert sorted(symbol.split("(")[0] for symbol in symbols.splitlines()) == sorted(
        f"fusewright::{name}" for name in declared
    )


def test_needs_neither_torch_nor_a_cuda_library():
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "--dynamic", LIBRARY))
    assert needed
    assert not [name for name in needed if re.search("torch|c10|cuda|python", name)]


def test_the_extension_links_no_part_of_torch():
    undefined = output_of("nm", "--dynamic", "--undefined-only", "--demangle", extension.__file__)
    assert "fusewright::operators::run" in undefined
    assert not re.search(r"\b(at|c10|torch)::|torch_", undefined)


def test_the_operators_use_only_torchs_stable_interface():
    undefined = output_of(
        "nm", "--dynamic", "--undefined-only", "--demangle", PACKAGE / "lib" / "libfusewright_torch.so"
    )
    assert "torch_library_impl" in undefined
    assert not re.search(r"\b(at|c10|torch)::|\bPy", undefined)


def test_has_a_soname():
    assert "[libfusewright.so.2]" in output_of("readelf", "--dynamic", LIBRARY)


@pytest.mark.parametrize("project", ["consumer", "torch_consumer"])
@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_downstream_project(project, has_gpu, tmp_path, monkeypatch):
    """Without a GPU it still links, and is refused in good order."""
    if not has_gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cmake_dir = output_of(sys.executable, "-m", "fusewright", "--cmake-dir").strip()
    definitions = [f"-Dfusewright_DIR={cmake_dir}", f"-DTORCH_DIR={Path(torch.__file__).parent}"]
    if nvcc := pip_cuda_tool("nvcc"):  # that toolkit has no libcudart.so for CMake to find
        toolkit = nvcc.parent.parent
        definitions += [f"-DCUDAToolkit_ROOT={toolkit}", f"-DCUDA_CUDART={toolkit}/lib/libcudart.so.13"]
    output = output_of(build(project, tmp_path, *definitions) / project)
    assert f"fusewright {extension.version()}" in output
    assert ("kernels ran and are right" in output) == has_gpu
