"""`torch.compile(backend="fusewright")`, which Dynamo finds by an entry point."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fusewright._compile._rewrite import fuse
from fusewright._observers import observer


def _with_own_graphs(module: GraphModule) -> GraphModule:
    twin = GraphModule(module, copy.deepcopy(module.graph))
    for name, child in list(twin.named_children()):
        if isinstance(child, GraphModule):
            setattr(twin, name, _with_own_graphs(child))
    return twin


def compile_graph(module: GraphModule, inputs: Sequence[Any], **inductor_options: Any) -> Callable[..., Any]:
    """The graph runs eagerly, with our functions in it. An observer sees the calls as they were written."""
    fused = _with_own_graphs(module)
    fuse(fused)
    return lambda *args: (module if observer() else fused).forward(*args)
