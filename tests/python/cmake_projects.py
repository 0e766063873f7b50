"""Builds the small CMake projects under tests/."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent.parent
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def output_of(*command):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env={**os.environ, "PATH": PATH}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def build(project, folder, *definitions):
    output_of(
        "cmake", "-S", TESTS / project, "-B", folder, "-GNinja", "-DCMAKE_CXX_COMPILER=g++", *definitions
    )
    output_of("cmake", "--build", folder)
    return folder


def pip_cuda_tool(name):
    """A program of the CUDA toolkit that pip installed, if there is one."""
    found = (Path(folder, "nvidia", "cu13", "bin", name) for folder in sys.path)
    return next((path for path in found if path.exists()), None)


def cuda_tool(name):
    return pip_cuda_tool(name) or shutil.which(name, path=PATH + os.pathsep + "/usr/local/cuda/bin")
