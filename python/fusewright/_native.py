"""The compiled extension. Loading it defines the operators."""

import torch

if torch.__version__ < (2, 10):  # type: ignore[operator]  # TorchVersion compares with tuples
    raise ImportError(
        f"fusewright needs torch 2.10 or later, but torch {torch.__version__} is installed: "
        "run `pip install --upgrade torch`"
    )

try:
    import fusewright._C as extension
except ImportError as error:
    raise ImportError(
        f"fusewright's compiled extension did not load ({error}). Install a wheel built for this Python, "
        "or run `pip install .` in the source tree; the sources alone cannot be imported."
    ) from error

stock_operands = extension.stock_operands

__all__ = ["extension", "stock_operands"]
