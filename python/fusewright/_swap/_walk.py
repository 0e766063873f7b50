"""`swap` and `unswap`."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from fusewright._swap._classes import derivation_of, with_base_replaced
from fusewright._swap._leaves import DROP_INS, Unswappable, swap_leaf
from fusewright._swap._parents import fuse_children
from fusewright._swap._report import SwapReport
from fusewright.nn._drop_in import SWAP_MARK

Exclusion = str | nn.Module | type[nn.Module]

_BYPASSING = {
    nn.MultiheadAttention: "always multiplies by the weight of out_proj itself",
    nn.TransformerEncoderLayer: "in inference, its fast path uses its Linears' weights itself",
}


def _check_model(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: model must be an nn.Module, but is a {type(model).__name__}; "
            "for a pipeline, pass each of its models"
        )


def _excluded(model: nn.Module, exclude: Exclusion | Iterable[Exclusion]) -> list[nn.Module]:
    named = list(model.named_modules(remove_duplicate=False))
    found = []
    for item in [exclude] if isinstance(exclude, (str, nn.Module, type)) else exclude:
        if isinstance(item, type) and issubclass(item, nn.Module):
            found += [module for _, module in named if isinstance(module, item)]
            continue
        if isinstance(item, str):
            matches = [module for name, module in named if name == item or fnmatchcase(name, item)]
        elif isinstance(item, nn.Module):
            matches = [module for _, module in named if module is item]
        else:
            raise TypeError(f"swap: exclude takes names, modules and classes of modules, but holds {item!r}")
        if not matches:
            what = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
            raise ValueError(f"swap: exclude holds {what}, which matches no module of the model")
        found += matches
    return found


def _swapped_class(module: nn.Module) -> tuple[type, type] | None:
    """The class that `swap` gave it, which may lie under others by now, and the one that it had."""
    for kind in type(module).__mro__:
        if derivation := derivation_of(kind):
            return kind, derivation.original
    original = vars(module).get(SWAP_MARK, {}).get("original")
    return (
        (DROP_INS[original], original)
        if original in DROP_INS and isinstance(module, DROP_INS[original])
        else None
    )


def _revert(module: nn.Module) -> None:
    if classes := _swapped_class(module):
        module.__class__ = with_base_replaced(type(module), *classes)
    vars(module).pop(SWAP_MARK, None)


def swap(
    model: nn.Module,
    *,
    exclude: Exclusion | Iterable[Exclusion] = (),
    fuse: bool = True,
    keep_channels_last: bool = False,
) -> SwapReport:
    """Puts the model's layers on our kernels, in place. Only the classes of its modules change.

    `exclude` takes names (with `*` patterns), modules and classes; all that lies within them is left alone.
    `fuse=False` swaps single layers only. With `keep_channels_last`, norms keep that format.
    """
    _check_model("swap", model)
    roots = {id(module) for module in _excluded(model, exclude)}
    skipped = {id(inner) for module in model.modules() if id(module) in roots for inner in module.modules()}
    report = SwapReport()
    modules = {}
    for name, module in model.named_modules():
        classes = _swapped_class(module)
        if id(module) in roots:
            report.left[name] = "it is excluded"
        elif id(module) in skipped:
            continue
        elif classes is None or classes[0] is type(module):
            _revert(module)  # so that this call's options count
            modules[name] = module
        elif SWAP_MARK in vars(module):
            report.swapped[name] = classes[1].__name__

    for name, module in modules.items():
        try:
            if swap_leaf(module, {"fuse": fuse, "keep_channels_last": keep_channels_last}):
                report.swapped[name] = type(module).__name__
        except Unswappable as reason:
            report.left[name] = str(reason)
    for name, module in modules.items():
        for kind, text in _BYPASSING.items():
            if isinstance(module, kind):
                report.bypassing[name] = text
        try:
            if fuse and name not in report.swapped and (sites := fuse_children(module)):
                report.fused[name] = sites
        except Unswappable as reason:
            report.left[name] = str(reason)
    return report


def unswap(model: nn.Module) -> None:
    """Gives every module that `swap` changed its own class back."""
    _check_model("unswap", model)
    for module in model.modules():
        _revert(module)
