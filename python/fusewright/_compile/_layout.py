"""In which layout Inductor runs a graph's 2-D convolutions.

Neighbours must agree on a layout or be transposed, so this is decided for all of them at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fusewright._compile._fusions import Fusion, single_calls_at
from fusewright._compile._gains import CONV_ARGUMENTS, operator_arguments
from fusewright._compile._nodes import tensor_of, value_of
from fusewright._compile._symbols import DependsOnData, example_of
from fusewright._native import extension
from fusewright.ops._conv import CONV2D
from fusewright.ops._stock_habits import memory_format_of


def is_image_convolution(fusion: Fusion) -> bool:
    return fusion.arguments.get("kind") == CONV2D.name


def _is_channels_last(node: Node) -> bool:
    return memory_format_of(example_of(value_of(node))) is torch.channels_last


def _has_examples(conv: Fusion) -> bool:
    try:
        return all(tensor_of(conv.arguments[name]) is not None for name in ("x", "weight")) and bool(
            operator_arguments(conv, CONV_ARGUMENTS) and example_of(value_of(conv.outputs[0])).ndim == 4
        )
    except DependsOnData:
        return False


def image_convolutions(graphs: Sequence[Graph]) -> list[Fusion]:
    nodes = (node for graph in graphs for node in graph.nodes if tensor_of(node) is not None)
    calls = (call for node in nodes for call in single_calls_at(node))
    return [call for call in calls if is_image_convolution(call) and _has_examples(call)]


def _is_computed(node: Node) -> bool:
    """Inductor can then write it in any layout. Turning a view would cost a pass."""
    sources = [value for source in node.all_input_nodes if (value := tensor_of(source)) is not None]
    storage = value_of(node).untyped_storage()
    return bool(sources) and all(each.untyped_storage() is not storage for each in sources)


def strays_among(convs: Sequence[Fusion]) -> list[Fusion]:
    """Those that meet channels_last by chance, as after an attention block, in inference."""
    if not convs or _is_channels_last(convs[0].outputs[0]):
        return []
    return [
        conv
        for conv in convs
        if _is_channels_last(conv.outputs[0])
        and not _is_channels_last(conv.arguments["weight"])
        and _is_computed(conv.arguments["x"])
        and not value_of(conv.outputs[0]).requires_grad
    ]


def straighten(conv: Fusion) -> None:
    """Runs it in the default layout. Its users still see the traced one, which Inductor need not build."""
    output = conv.outputs[0]
    x: Any = (
        output.args[0] if output.args else output.kwargs["input"]
    )  # which an earlier stray may have replaced
    with output.graph.inserting_before(output):
        straight = output.graph.call_method("contiguous", (x,))
    straight.meta = x.meta | {"example_value": value_of(x).contiguous()}
    output.replace_input_with(x, straight)
    with output.graph.inserting_after(output):
        restored = output.graph.call_method("contiguous", (output,), {"memory_format": torch.channels_last})
    output.replace_all_uses_with(restored, lambda user: user is not restored)
    restored.meta, output.meta = output.meta, output.meta | {"example_value": value_of(output).contiguous()}


def beats_channels_last(convs: Sequence[Fusion], strays: Sequence[Fusion]) -> bool:
    """Whether they are faster as traced, with the strays straightened, than in the layout of Inductor."""
    as_traced = in_channels_last = conversion = 0.0
    for conv in convs:
        x, weight, *rest = operator_arguments(conv, CONV_ARGUMENTS)
        turned = (each.contiguous(memory_format=torch.channels_last) for each in (x, weight))
        with torch.cuda.device(tensor_of(conv.outputs[0]).get_device()):
            best, of_stock = CONV2D.plain.entry.estimate(
                x.contiguous() if conv in strays else x, weight, *rest
            )
            of_inductor = CONV2D.plain.entry.estimate(*turned, *rest)[1]
        as_traced, in_channels_last = as_traced + best, in_channels_last + of_inductor
        conversion = max(conversion, of_stock - of_inductor)  # into that layout and back, once
    return 0 < extension.LEAST_EXPECTED_GAIN * as_traced < in_channels_last + conversion
