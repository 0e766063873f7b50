"""`python -m fusewright info`: what is installed, and whether it can run here."""

import platform

import torch

from fusewright._enable import _native_seats
from fusewright._native import extension


def card() -> str:
    if not torch.cuda.is_available():
        return "none"
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    return f"{device.name} (sm_{device.major}{device.minor}, {device.multi_processor_count} SMs)"


def facts() -> dict[str, str]:
    return {
        "fusewright": extension.version(),
        "built with": f"CUDA {extension.cuda_version()}",
        "architectures": extension.architectures(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "enable()": "compiled for this torch" if _native_seats.find() else "through Python, which is slower",
        "gpu": card(),
    }


def why_stock() -> str | None:
    """Why this machine has no use for the kernels. Everything then runs, on stock PyTorch."""
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    if torch.cuda.get_device_capability() < (8, 0):
        return "the GPU is older than sm_80"
    return None


def main() -> int:
    for name, value in facts().items():
        print(f"{name:<14}{value}")
    if reason := why_stock():
        print(f"\nEvery call goes to stock PyTorch, because {reason}.")
        return 0
    if problem := extension.device_problem():
        print(f"\nThe kernels cannot run. {problem}")
        return 1
    print("\nThe kernels can run. `python -m fusewright check` tests them on this GPU.")
    return 0
