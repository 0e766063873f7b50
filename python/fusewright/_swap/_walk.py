"""`swap` and `unswap`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

from torch import nn

from fusewright._swap._bytecode import bypassed_attributes
from fusewright._swap._classes import derivation_of, with_base_replaced
from fusewright._swap._leaves import DROP_INS, Unswappable, swap_leaf
from fusewright._swap._parents import fuse_children
from fusewright._swap._report import SwapReport
from fusewright.nn._drop_in import SWAP_MARK

Exclusion = str | nn.Module | type[nn.Module]

_HOLDERS = (nn.ParameterList, nn.ParameterDict, nn.utils.parametrize.ParametrizationList)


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


@contextmanager
def _all_or_nothing(model: nn.Module) -> Iterator[None]:
    before = [(module, type(module), vars(module).get(SWAP_MARK)) for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, kind, mark in before:
            object.__setattr__(module, "__class__", kind)
            vars(module).pop(SWAP_MARK, None)
            vars(module).update({} if mark is None else {SWAP_MARK: mark})
        raise


def _never_called(model: nn.Module, modules: dict[str, nn.Module], report: SwapReport) -> set[int]:
    """The ids of the layers of which all parents only read the weights. It reports those parents."""
    by_class = {kind: bypassed_attributes(kind) for kind in {type(module) for module in model.modules()}}
    bypassed, called = set[int](), set[int]()
    for parent in model.modules():
        for name, child in parent._modules.items():
            (bypassed if name in by_class[type(parent)] else called).add(id(child))
    for name, parent in modules.items():
        if children := [child for child in parent._modules if child in by_class[type(parent)]]:
            report.bypassing[name] = f"uses the weights of {', '.join(children)} itself"
        elif isinstance(parent, nn.TransformerEncoderLayer):
            report.bypassing[name] = "in inference, its fast path uses its Linears' weights itself"
    return bypassed - called


def _is_layer_with_weights(module: nn.Module) -> bool:
    """A model's own class with a few loose parameters beside its children is not a layer."""
    if isinstance(module, _HOLDERS):
        return False
    has_weights = (
        any(p is not None for p in module._parameters.values()) or "parametrizations" in module._modules
    )
    return has_weights and (
        isinstance(module, nn.MultiheadAttention) or set(module._modules) <= {"parametrizations"}
    )


def _swap_each(
    model: nn.Module, modules: dict[str, nn.Module], options: dict[str, bool], report: SwapReport
) -> None:
    were_swapped = {name for name, module in modules.items() if _swapped_class(module)}
    for module in modules.values():
        _revert(module)  # so that this call's options count
    never_called = _never_called(model, modules, report)
    for name, module in modules.items():
        try:
            if id(module) in never_called and isinstance(module, tuple(DROP_INS)):
                raise Unswappable("its parent uses its weights, and never calls it")
            if swap_leaf(module, options, name in were_swapped):
                report.swapped[name] = vars(module)[SWAP_MARK]["original"].__name__
            elif _is_layer_with_weights(module) and not isinstance(module, tuple(DROP_INS)):
                report.without_kernel[name] = nn.utils.parametrize.type_before_parametrizations(
                    module
                ).__name__
        except Unswappable as reason:
            report.left[name] = str(reason)
    for name, module in modules.items() if options["fuse"] else ():
        try:
            if name not in report.swapped and (sites := fuse_children(module, name in were_swapped)):
                report.fused[name] = sites
        except Unswappable as reason:
            report.left[name] = str(reason)


def swap(
    model: nn.Module,
    *,
    exclude: Exclusion | Iterable[Exclusion] = (),
    fuse: bool = True,
    keep_channels_last: bool = False,
) -> SwapReport:
    """Puts the model's layers on our kernels, in place. Only the classes of its modules change.

    `exclude` takes names (with `*` patterns), modules and classes; all that lies within them is left alone.
    `fuse=False` swaps single layers only. With `keep_channels_last`, norms keep that format. If it
    raises, the model is as it was.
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
            modules[name] = module
        elif SWAP_MARK in vars(module):
            report.swapped[name] = classes[1].__name__
    with _all_or_nothing(model):
        _swap_each(model, modules, {"fuse": fuse, "keep_channels_last": keep_channels_last}, report)
    return report


def unswap(model: nn.Module) -> None:
    """Gives every module that `swap` changed its own class back."""
    _check_model("unswap", model)
    with _all_or_nothing(model):
        for module in model.modules():
            _revert(module)
