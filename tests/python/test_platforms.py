"""Drivers, compilers and cards other than the ones at hand."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cmake_projects import PATH, TESTS


def script(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{output}\n")
    path.chmod(0o755)
    return path


def chosen_nvcc(folder, driver, torch_cuda, toolkits):
    """What the build says on a described machine, where pip has installed CUDA 13's nvcc."""
    for name, version in (*((f"cuda-{version}", version) for version in toolkits), ("pip/cu13", "13.0")):
        script(
            folder / name / "bin" / "nvcc", f"echo 'Cuda compilation tools, release {version}, V{version}.88'"
        )
    if driver:
        script(folder / "bin" / "nvidia-smi", f"echo '| Driver Version: 1.2     CUDA Version: {driver} |'")
    python = script(folder / "python", f"[ $1 = -I ] && echo {torch_cuda} || printf %s {folder}/pip")
    (folder / "ask.cmake").write_text(
        f"cmake_minimum_required(VERSION 3.26)\ninclude({TESTS.parent}/cmake/ChooseNvcc.cmake)\n"
        'message("${CMAKE_CUDA_COMPILER}")'
    )
    options = f"-DPython_EXECUTABLE={python}", f"-DFUSEWRIGHT_TOOLKITS={folder}/cuda*"
    command = shutil.which("cmake", path=PATH), *options, "-P", folder / "ask.cmake"
    environment = {name: value for name, value in os.environ.items() if name != "CUDACXX"} | {
        "PATH": f"{folder}/bin"
    }
    return subprocess.run(command, capture_output=True, text=True, env=environment).stderr


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "toolkits", "expected"),
    [
        ("13.0", "12.8", [], "pip/cu13/bin/nvcc"),
        ("13.0", "13.0", ["12.4", "13.1"], "cuda-13.1/bin/nvcc"),
        ("12.4", "12.8", ["12.9", "13.0"], "cuda-12.9/bin/nvcc"),
        ("12.8", "12.8", ["12.4", "13.0"], "Install a +cu12 wheel"),
        (None, "12.8", [], "torch was built for"),
        (None, "None", [], "pip/cu13/bin/nvcc"),
    ],
)
def test_the_build_takes_an_nvcc_whose_code_can_run(driver, torch_cuda, toolkits, expected, tmp_path):
    assert expected in " ".join(chosen_nvcc(tmp_path, driver, torch_cuda, toolkits).split())


def output_under(program, **environment):
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.gpu
def test_a_card_without_code_gives_a_status_each_time():
    """A wheel's static libgcc makes this abort if the failure passes through the C library."""
    program = "from fusewright._steering import extension as e; print(e.device_problem(), e.device_problem())"
    output = output_under(program, CUDA_FORCE_PTX_JIT="1", CUDA_DISABLE_PTX_JIT="1")
    assert output.count("this build has code only for") == 2


EDGE_TYPE = """
import ctypes, torch, fusewright as fw
x, graph = torch.ones(64, device="cuda"), torch.cuda.CUDAGraph(keep_graph=True)
fw.silu(x)
with torch.cuda.graph(graph):
    fw.silu(fw.silu(x))
ends, edge, count = [ctypes.c_void_p(), ctypes.c_void_p()], (ctypes.c_ubyte * 8)(), ctypes.c_size_t(1)
arguments = ctypes.c_void_p(graph.raw_cuda_graph()), *map(ctypes.byref, (*ends, edge, count))
assert ctypes.CDLL("libcuda.so.1").cuGraphGetEdges_v2(*arguments) == 0 and count.value == 1
print(edge[2])
"""


@pytest.mark.gpu
def test_dependent_launch_can_be_switched_off():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")
    assert [int(output_under(EDGE_TYPE, FUSEWRIGHT_DEPENDENT_LAUNCH=setting)) for setting in "10"] == [1, 0]


TYPED_PROGRAM = """
import torch
import fusewright as fw

conv, x = torch.nn.ConvTranspose2d(1, 1, 1), torch.ones(1, 1, 1, 1)
name: fw.ActivationName = "silu"
fw.conv_transpose2d(x, conv.weight, conv.bias, conv.stride, conv.padding, activation=name)
fw.conv_transpose2d_group_norm(x, conv.weight, padding=conv.padding, num_groups=1)
fw.gelu(x, "tanh")
fw.gelu(x, "fast")  # type: ignore[arg-type]
"""


def test_a_users_program_type_checks(tmp_path):
    pytest.importorskip("mypy")
    cache = Path(TESTS.parent, ".mypy_cache")  # that of `make lint`, which has read torch
    command = (
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        f"--cache-dir={cache}",
        "--config-file=",
        "-c",
        TYPED_PROGRAM,
    )
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
