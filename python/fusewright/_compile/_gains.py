"""Whether a fusion beats what Inductor would make of its layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewright._compile._fusions import Fusion
from fusewright._compile._nodes import tensor_of, value_of
from fusewright._compile._symbols import example_of
from fusewright.ops import _conv_transpose, _gated_linear, _linear, _rnn
from fusewright.ops._operation import Operation

_GEOMETRY = "stride padding output_padding groups dilation"

_OPERATIONS: dict[Callable[..., Any], tuple[Operation, str]] = {
    _linear.linear: (_linear._linear, "x weight bias activation scale"),
    _gated_linear.gated_linear: (
        _gated_linear._gated,
        "x gate_weight up_weight gate_bias up_bias activation",
    ),
    _rnn.vanilla_rnn: (_rnn._vanilla, "x hidden i2h_weight i2h_bias h2o_weight h2o_bias"),
    _conv_transpose.conv_transpose2d: (_conv_transpose._conv, f"x weight bias {_GEOMETRY} activation"),
    _conv_transpose.conv_transpose2d_group_norm: (
        _conv_transpose._conv_group_norm,
        f"x weight bias norm_weight norm_bias {_GEOMETRY} num_groups eps pre_activation activation widens",
    ),
}
"""What Inductor may be given. It keeps activations and norms, which it fuses with all their neighbours."""


def _operator_arguments(fusion: Fusion, names: str) -> list[Any]:
    """As the function would pass them on, with what autocast has made of their types."""
    operands, output = (tensor_of(node).dtype for node in (fusion.nodes[0], fusion.outputs[0]))
    given = torch.fx.node.map_arg(fusion.arguments, value_of)

    def argument(name: str) -> Any:
        value = output != operands if name == "widens" else example_of(given[name])
        if isinstance(value, Tensor):
            value = value.to(output if name.startswith("norm_") else operands)
            return value.t() if name in fusion.transposed else value
        return _conv_transpose._pair(name, value) if name in _GEOMETRY.split() and name != "groups" else value

    return [argument(name) for name in names.split()]


def beats_inductor(fusion: Fusion) -> bool:
    """By the planner, for the sizes at hand."""
    if fusion.function not in _OPERATIONS:
        return False
    operation, names = _OPERATIONS[fusion.function]
    with torch.cuda.device(tensor_of(fusion.outputs[0]).get_device()):
        try:
            return operation.stock_advantage(_operator_arguments(fusion, names)) is None
        except (
            RuntimeError,
            ValueError,
        ):  # this build has no code for the card, or stock will refuse the call
            return False
