"""Puts our calls into a graph, wherever no program could tell."""

import operator
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fusewright._compile._formulas import ELEMENTWISE
from fusewright._compile._fusions import Fusion, as_out_by_in, fusions_at, single_calls_at
from fusewright._compile._gains import beats_inductor
from fusewright._compile._layout import (
    beats_channels_last,
    image_convolutions,
    is_image_convolution,
    straighten,
    strays_among,
)
from fusewright._compile._nodes import follow_writes, is_pure, name_of, tensor_of, value_of
from fusewright._compile._symbols import DependsOnData, example_of, fix_numbers
from fusewright._watching import watchers
from fusewright.ops._activation import gelu, silu
from fusewright.ops._attention import attention


def _inputs_of(fusion: Fusion) -> list[Node]:
    found: list[Node] = []
    map_arg((fusion.arguments, fusion.view and (fusion.view.args[1:], fusion.view.kwargs)), found.append)
    return found


def _place_for(fusion: Fusion) -> Node | None:
    """The node before which the call can stand: after its inputs, and with no write or mode in its way."""
    own = set(fusion.nodes)
    node, last = min(own), max(own)
    while node is not last:
        node = node.next
        if node not in own and not is_pure(node):
            return None
    place = min([last, *(user for output in fusion.outputs for user in output.users if user not in own)])
    inputs = _inputs_of(fusion)
    mask = fusion.arguments.get("attn_mask")  # which may be boolean
    tensors = [node for node in (*inputs, *own) if isinstance(value_of(node), Tensor) and node is not mask]
    if (
        any(tensor_of(node) is None for node in tensors)
        or len({value_of(node).device for node in tensors}) > 1
    ):
        return None
    return place if all(node < place and node not in own for node in inputs) else None


def _format_to_restore(fusion: Fusion) -> tuple[torch.memory_format, ...] | None:
    """Stock's for the result, if ours may differ: a later `view` relies on it. None if it has no name."""
    tensors = [example_of(value_of(node)) for node in _inputs_of(fusion) if tensor_of(node) is not None]
    output = example_of(value_of(fusion.outputs[0]))
    if fusion.function in (gelu, silu, attention) or (
        output.is_contiguous() and all(map(Tensor.is_contiguous, tensors))
    ):
        return ()
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return next(((each,) for each in formats if output.is_contiguous(memory_format=each)), None)


def _replace(fusion: Fusion, place: Node, formats: tuple[torch.memory_format, ...]) -> None:
    graph, arguments = place.graph, dict(fusion.arguments)
    with graph.inserting_before(place):
        for name in fusion.transposed:
            arguments[name] = graph.call_function(as_out_by_in, (arguments[name],))
        call = graph.call_function(fusion.function, kwargs=arguments)
        call.meta = {key: value for key, value in fusion.nodes[0].meta.items() if key != "example_value"}
        for index, output in enumerate(fusion.outputs):
            result = (
                call if len(fusion.outputs) == 1 else graph.call_function(operator.getitem, (call, index))
            )
            if (view := fusion.view) is not None:
                result = graph.create_node(view.op, view.target, (result, *view.args[1:]), dict(view.kwargs))
            for memory_format in formats:
                result = graph.call_method("contiguous", (result,), {"memory_format": memory_format})
            result.meta = dict(output.meta)
            output.replace_all_uses_with(result)
    for node in sorted(fusion.nodes, reverse=True):
        if name_of(node) in ELEMENTWISE:
            fix_numbers(node)
        graph.erase_node(node)


def _apply_first(fusions: Iterable[Fusion], gains: Callable[[Fusion], bool]) -> bool:
    for fusion in fusions:
        try:
            place = _place_for(fusion)
            formats = None if place is None else _format_to_restore(fusion)
            if place and formats is not None and gains(fusion):
                _replace(fusion, place, formats)
                return True
        except DependsOnData:
            continue
    return False


def _sweep(graph: Graph, find: Callable[[Node], Iterable[Fusion]], gains: Callable[[Fusion], bool]) -> None:
    for node in graph.nodes:
        while tensor_of(node) is not None and node.users and _apply_first(find(node), gains):
            pass


def _graphs_in(module: GraphModule) -> Iterator[Graph]:
    """Also those that it holds, such as a checkpoint's. Each is recompiled after its turn."""
    for each in module.modules():
        if isinstance(each, GraphModule):
            follow_writes(each.graph, ELEMENTWISE)
            yield each.graph
            each.recompile()


def fuse(module: GraphModule) -> None:
    for graph in _graphs_in(module):
        for find in (fusions_at, single_calls_at):
            _sweep(graph, find, lambda _: True)


def fuse_for_inductor(module: GraphModule) -> bool:
    """Returns whether Inductor must keep the traced layout. Single calls reach us through `enable`."""
    convs = image_convolutions([each.graph for each in module.modules() if isinstance(each, GraphModule)])
    strays = strays_among(convs)
    keeps_layout = watchers.strict_depth > 0 or beats_channels_last(convs, strays)
    for conv in strays if keeps_layout else ():
        straighten(conv)

    def gains(fusion: Fusion) -> bool:
        return (keeps_layout or not is_image_convolution(fusion)) and beats_inductor(fusion)

    for graph in _graphs_in(module):
        _sweep(graph, fusions_at, gains)
    return keeps_layout
