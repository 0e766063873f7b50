"""The command line: `python -m fusewright bench | check | info`, and `--cmake-dir`."""

import argparse
import sys
from pathlib import Path

from fusewright_bench import _command as bench

from fusewright import _check, _info
from fusewright._native import extension


def _main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m fusewright", description="Fused CUDA kernels for PyTorch."
    )
    parser.add_argument(
        "--cmake-dir", action="store_true", help="print the folder for CMake's fusewright_DIR"
    )
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("info", help="show versions, the GPU, and what is wrong with the installation")
    commands.add_parser("check", help="compare every kernel with float64 on this GPU")
    bench.add_arguments(commands.add_parser("bench", help="time our kernels beside PyTorch's"))
    options = parser.parse_args(arguments)

    if options.cmake_dir:
        print(Path(extension.__file__).parent / "lib" / "cmake" / "fusewright")
        return 0
    if options.command is None:
        parser.error("give a command or --cmake-dir")
    if options.command == "bench":
        return bench.main(options)
    return _check.main() if options.command == "check" else _info.main()


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
