"""Reads the nodes of a captured graph, however their calls were spelled."""

import inspect
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import SymFloat, SymInt, Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from fusewright import _routing

T = TypeVar("T")

_HOMES_OF_BUILTINS = ("torch", "torch._C._nn", "_operator", "builtins")
_WITH_INPLACE_OPTION = (F.silu, F.relu, F.leaky_relu)
_PYTHON_FUNCTIONS = (*_WITH_INPLACE_OPTION, F.sigmoid, F.tanh, F.group_norm, F.instance_norm, F.batch_norm)
_AUGMENTED = {f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul", "mod")} | {
    f"i{name}" for name in ("and", "or", "xor", "lshift", "rshift")
}
_SYNONYMS = {
    "truediv": "div",
    "divide": "div",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "concat": "cat",
    "concatenate": "cat",
    "mm": "matmul",
    "reshape": "view",
}


def _spelling(node: Node) -> str | None:
    target: Any = node.target
    if node.op == "call_method":
        return str(target)
    if node.op != "call_function":
        return None
    if isinstance(target, (OpOverload, OpOverloadPacket)):
        namespace, name, *_ = str(target).split(".")
        return name if namespace == "aten" else None
    is_builtin = isinstance(target, BuiltinFunctionType) and target.__module__ in _HOMES_OF_BUILTINS
    return str(target.__name__) if is_builtin or target in _PYTHON_FUNCTIONS else None


def name_of(node: Node) -> str | None:
    """One name for a function, its method, its operator and their in-place forms."""
    name = _spelling(node)
    if name is None:
        return None
    name = name[1:] if name in _AUGMENTED else name.removesuffix("_")
    return _SYNONYMS.get(name, name)


def written_by(node: Node) -> Node | None:
    """The tensor that an in-place form changes, and returns."""
    name = _spelling(node) or ""
    is_in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
    if node.target in _WITH_INPLACE_OPTION:
        is_in_place = bool(node.kwargs.get("inplace", any(node.args[1 + (node.target is F.leaky_relu) :])))
    first: Any = node.args[0] if node.args else node.kwargs.get("input")
    return first if is_in_place and isinstance(value_of(first), Tensor) else None


def is_pure(node: Node) -> bool:
    """Whether it surely writes no tensor and changes no mode, so that a call may move past it."""
    if node.op in ("placeholder", "get_attr") or isinstance(value_of(node), (SymInt, SymFloat)):
        return True
    name = _spelling(node)
    if name is None or name.startswith("_") or name.endswith("_") or "out" in node.kwargs:
        return False
    if name in ("batch_norm", "native_batch_norm", "instance_norm"):  # these write their running statistics
        return batch_norm_of_inference(node) is not None
    return value_of(node) is not None and written_by(node) is None


def value_of(argument: Any) -> Any:
    """What Dynamo computed for it."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def tensor_of(argument: Any) -> Any:
    """Its value, if that is a tensor that our kernels take."""
    value = value_of(argument)
    if type(value) is not FakeTensor or value.layout is not torch.strided or value.is_nested:
        return None
    is_on_gpu = value.is_cuda or value.device.type in _routing.EMULATED_DEVICES
    return value if is_on_gpu and value.dtype in _routing.KERNEL_DTYPES else None


def read(node: Node, name: str, reader: Callable[..., T]) -> T | None:
    """`reader` takes the arguments of a call of that name, unless it lacks one of their parameters."""
    if name_of(node) != name or written_by(node) is not None:
        return None
    try:
        inspect.signature(reader).bind(*node.args, **node.kwargs)
    except TypeError:
        return None
    return reader(*node.args, **node.kwargs)


def batch_norm_of_inference(node: Node) -> dict[str, Any] | None:
    def options(
        input: Node,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: Any = False,
        momentum: Any = 0.1,
        eps: Any = 1e-5,
    ) -> dict[str, Any] | None:
        found = {"mean": running_mean, "variance": running_var, "norm_weight": weight, "norm_bias": bias}
        return (
            found | {"input": input, "eps": eps} if training is False and running_mean is not None else None
        )

    return read(node, "batch_norm", options) if node.target is F.batch_norm else None


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def follow_writes(graph: Graph, names: Any) -> None:
    """After an in-place form of one of `names`, all that use the tensor take it from that node."""
    for node in graph.nodes:
        written = written_by(node) if name_of(node) in names else None
        if written is not None and written.op not in ("placeholder", "get_attr"):
            for user in [user for user in written.users if user > node]:
                user.replace_input_with(written, node)
