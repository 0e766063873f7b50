"""Whether a fusion beats what Inductor would make of its layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright._compile._fusions import (
    GEOMETRY,
    SHORTCUT,
    Fusion,
    conv,
    conv_group_norm,
    conv_shortcut,
)
from fusewright._compile._nodes import tensor_of, value_of
from fusewright._compile._symbols import example_of
from fusewright.ops import _gated_linear, _linear, _rnn
from fusewright.ops._conv import CONVOLUTIONS
from fusewright.ops._operation import Operation

_OPERATIONS: dict[Callable[..., Any], tuple[Operation, str]] = {
    _linear.linear: (_linear._linear, "x weight bias activation scale"),
    _gated_linear.gated_linear: (
        _gated_linear._gated,
        "x gate_weight up_weight gate_bias up_bias activation",
    ),
    _rnn.vanilla_rnn: (_rnn._vanilla, "x hidden i2h_weight i2h_bias h2o_weight h2o_bias"),
}
CONV_ARGUMENTS = f"x weight bias {' '.join(GEOMETRY)} activation"


def _operation_of(fusion: Fusion) -> tuple[Operation, str] | None:
    """With its arguments. Inductor keeps activations and norms, which it fuses with all their neighbours."""
    geometry = " ".join(GEOMETRY)
    if fusion.function is conv:
        return CONVOLUTIONS[fusion.arguments["kind"]].plain, CONV_ARGUMENTS
    if fusion.function is conv_shortcut:
        names = f"x weight bias {' '.join(SHORTCUT)} {geometry} eps activation"
        return CONVOLUTIONS[fusion.arguments["kind"]].with_shortcut, names
    if fusion.function is conv_group_norm:
        options = "num_groups eps pre_activation activation widens"
        names = f"x weight bias norm_weight norm_bias {geometry} {options}"
        return CONVOLUTIONS[fusion.arguments["kind"]].with_group_norm, names
    return _OPERATIONS.get(fusion.function)


def operator_arguments(fusion: Fusion, names: str) -> list[Any]:
    """As the function would pass them on, with what autocast has made of their types."""
    operands, output = (tensor_of(node).dtype for node in (fusion.nodes[0], fusion.outputs[0]))
    given = torch.fx.node.map_arg(fusion.arguments, value_of)

    def argument(name: str) -> Any:
        value = output != operands if name == "widens" else example_of(given[name])
        if isinstance(value, Tensor):
            value = value.to(output if name.startswith("norm_") else operands)
            return value.t() if name in fusion.transposed else value
        is_per_axis = name in GEOMETRY and name != "groups"
        return CONVOLUTIONS[given["kind"]].on_each_axis(name, value) if is_per_axis else value

    return [argument(name) for name in names.split()]


def beats_inductor(fusion: Fusion) -> bool:
    """By the planner, for the sizes at hand."""
    if (found := _operation_of(fusion)) is None:
        return False
    operation, names = found
    with torch.cuda.device(tensor_of(fusion.outputs[0]).get_device()):
        try:
            return operation.stock_advantage(operator_arguments(fusion, names)) is None
        except (
            RuntimeError,
            ValueError,
        ):  # this build has no code for the card, or stock will refuse the call
            return False
