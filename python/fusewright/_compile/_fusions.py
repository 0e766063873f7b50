"""Which of our calls can take the place of which layers."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fusewright._chains import LONGEST_CHAIN, longest_chain
from fusewright._compile._layers import Layer, activation_after, layer_at, layers_from, linear_at
from fusewright._compile._nodes import (
    batch_norm_of_inference,
    name_of,
    only_user,
    read,
    tensor_of,
    written_by,
)
from fusewright._compile._symbols import are_equal, insist_on_equal
from fusewright._precision import lowered
from fusewright.ops._activation import gated_activation, gelu, silu
from fusewright.ops._attention import attention
from fusewright.ops._conv import CONVOLUTIONS
from fusewright.ops._gated_linear import gated_linear
from fusewright.ops._group_norm import group_norm
from fusewright.ops._instance_norm import instance_norm
from fusewright.ops._linear import linear
from fusewright.ops._matmul import matmul
from fusewright.ops._rnn import vanilla_rnn


class Fusion(NamedTuple):
    nodes: Sequence[Node]
    """Those that it replaces. The first has the type in which it multiplies."""
    outputs: Sequence[Node]
    """Those of them whose values the call returns."""
    function: Callable[..., Any]
    arguments: dict[str, Any]
    transposed: Sequence[str] = ()
    """The weights among them that are (in, out)."""
    view: Node | None = None
    """One of the nodes, which must be repeated on the result."""


def as_out_by_in(weight: Tensor) -> Any:
    """Autocast caches its copy of a weight, but not of a view."""
    return lowered(weight)[0].t()  # type: ignore[union-attr]


GEOMETRY = "stride", "padding", "output_padding", "groups", "dilation"


def conv(kind: str, activation: str | None, **given: Any) -> Tensor:
    arguments = (given[name] for name in ("x", "weight", "bias", *GEOMETRY))
    return CONVOLUTIONS[kind].convolve(*arguments, activation=activation)


SHORTCUT = "residual", "mean", "variance", "norm_weight", "norm_bias"


def conv_shortcut(kind: str, eps: float, activation: str | None, **given: Any) -> Tensor:
    arguments = [given[name] for name in ("x", "weight", "bias", *GEOMETRY)]
    if given["residual"] is not None and given["x"].is_contiguous() and given["weight"].is_contiguous():
        given["residual"] = given["residual"].contiguous()  # the operator would copy it, unseen by a compiler
    return CONVOLUTIONS[kind].convolve_with_shortcut(
        arguments, [given[name] for name in SHORTCUT], eps, activation
    )


def conv_group_norm(kind: str, **given: Any) -> Tensor:
    arguments = [given[name] for name in ("x", "weight", "bias", *GEOMETRY)]
    norm = "norm_weight", "norm_bias", "num_groups", "eps", "pre_activation", "activation"
    return CONVOLUTIONS[kind].convolve_and_normalize(arguments, *(given[name] for name in norm))


def conv_instance_norm(kind: str, **given: Any) -> Tensor:
    arguments = [given[name] for name in ("x", "weight", "bias", *GEOMETRY)]
    norm = "norm_weight", "norm_bias", "eps", "activation"
    return CONVOLUTIONS[kind].convolve_and_normalize_instances(arguments, *(given[name] for name in norm))


def _fusion(
    layers: Sequence[Layer],
    function: Callable[..., Any],
    arguments: dict[str, Any],
    *more: Node,
    **linears: Layer,
) -> Fusion:
    """`linears` are by the prefixes of their parameters. The last node has the result."""
    nodes = [*(node for layer in layers for node in layer.nodes), *more]
    for prefix, layer in linears.items():
        arguments |= {prefix + name: layer.options[name] for name in ("weight", "bias")}
    transposed = [f"{prefix}weight" for prefix, layer in linears.items() if layer.options["is_transposed"]]
    return Fusion(nodes, nodes[-1:], function, arguments, transposed)


def _other_operand(node: Node, operation: str = "mul") -> tuple[Node, Node] | None:
    """The product or sum that is its only use, and the other operand, which is a tensor just like it."""
    product = only_user(node)
    if product is None or name_of(product) != operation or len(product.args) != 2 or product.kwargs:
        return None
    other: Any = product.args[product.args[0] is node]
    own, value = tensor_of(node), tensor_of(other)
    is_alike = other is not node and value is not None and value.dtype == own.dtype
    return (product, other) if is_alike and are_equal(value.shape, own.shape) else None


def _recurrent_steps(joining: Node) -> Iterator[Fusion]:
    parts = read(joining, "cat", lambda tensors, dim=0: tensors if dim in (1, -1) else None)
    if (
        not isinstance(parts, (tuple, list))
        or len(parts) != 2
        or any(tensor_of(part) is None for part in parts)
    ):
        return
    user = only_user(joining)
    cell = None if user is None or tensor_of(joining).ndim != 2 else linear_at(user)
    if cell is None or cell.input is not joining or joining in cell.options.values():
        return
    state = activation_after(cell.output, is_sole_use=True)
    if state is None or state.options["name"] != "tanh":
        return
    x, hidden, new_hidden = (tensor_of(node) for node in (*parts, state.output))
    is_autocast = tensor_of(joining).dtype != new_hidden.dtype  # otherwise `cat` may have promoted a part
    if x.ndim != 2 or not (is_autocast or x.dtype == hidden.dtype):
        return
    if not insist_on_equal(hidden.shape, new_hidden.shape):
        return
    for head in map(linear_at, list(state.output.users)):
        if head is not None and head.input is state.output and state.output not in head.options.values():
            arguments = {"x": parts[0], "hidden": parts[1]}
            fusion = _fusion((cell, state, head), vanilla_rnn, arguments, i2h_=cell, h2o_=head)
            yield fusion._replace(nodes=[*fusion.nodes, joining], outputs=[head.output, state.output])


def _linear_before(output: Node) -> Layer | None:
    """With or without a bias that is added afterwards."""
    layers = map(linear_at, (output, *output.all_input_nodes))
    return next((layer for layer in layers if layer is not None and layer.output is output), None)


def _gated_linears(gate: Layer) -> Iterator[Fusion]:
    activation = activation_after(gate.output, is_sole_use=True)
    if activation is None or (found := _other_operand(activation.output)) is None:
        return
    product, factor = found
    up = _linear_before(factor)
    if up is not None and up.input is gate.input and only_user(factor) is product:
        arguments = {"x": gate.input, "activation": activation.options["name"]}
        yield _fusion((gate, activation, up), gated_linear, arguments, product, gate_=gate, up_=up)


def _linears(layer: Layer) -> Iterator[Fusion]:
    """A view may lie before the activation, as in GPT-2."""
    user = only_user(layer.output)
    is_view = user is not None and name_of(user) == "view" and tensor_of(user) is not None
    view = user if is_view and tensor_of(user).dtype == tensor_of(layer.output).dtype else None
    if activation := activation_after(view or layer.output, is_sole_use=True, may_scale=True):
        options = {"activation": activation.options["final_name"], "scale": activation.options["scale"]}
        fusion = _fusion((layer, activation), linear, {"x": layer.input, **options}, **{"": layer})
        yield fusion._replace(nodes=[*fusion.nodes, view], view=view) if view else fusion


def _chained(layers: Sequence[Layer]) -> Fusion:
    """A convolution, a norm or both, with their activations."""
    kinds, first = [layer.kind for layer in layers], layers[0]
    arguments = {"x": first.input, "activation": layers[-1].options.get("final_name")}
    at = next((i for i, kind in enumerate(kinds) if kind.endswith("norm")), None)
    if at is None:
        return _fusion(layers, conv, arguments | first.options)
    norm, is_instance = layers[at].options, kinds[at] == "instance_norm"
    if not is_instance:
        arguments["pre_activation"] = layers[at - 1].options.get("name") if at else None
    if first.kind != "conv":
        return _fusion(layers, instance_norm if is_instance else group_norm, arguments | norm)
    renamed = {f"norm_{name}" if name in ("weight", "bias") else name: value for name, value in norm.items()}
    return _fusion(
        layers, conv_instance_norm if is_instance else conv_group_norm, arguments | first.options | renamed
    )


def _chains(first: Layer) -> Iterator[Fusion]:
    layers = list(islice(layers_from(first), LONGEST_CHAIN))
    while chain := longest_chain(layer.kind for layer in layers):
        inner = [layer.options for layer in layers[: len(chain) - 1] if layer.kind == "activation"]
        if all(options["name"] == options["final_name"] for options in inner):
            yield _chained(layers[: len(chain)])
        layers = layers[: len(chain) - 1]


def _shortcuts(layer: Layer) -> Iterator[Fusion]:
    """A convolution with a BatchNorm, a residual or both, in inference."""
    nodes, arguments = [layer.output], dict.fromkeys(SHORTCUT) | {"x": layer.input, "eps": 0.0}
    user = only_user(layer.output)
    if user and (norm := batch_norm_of_inference(user)) and norm.pop("input") is layer.output:
        nodes.append(user)
        arguments |= norm
    if (
        tensor_of(nodes[-1]) is not None
        and (found := _other_operand(nodes[-1], "add"))
        and written_by(found[0]) is not found[1]
    ):
        nodes.append(found[0])
        arguments["residual"] = found[1]
    if len(nodes) == 1 or tensor_of(nodes[-1]) is None or tensor_of(nodes[-1]).requires_grad:
        return
    activation = activation_after(nodes[-1], is_sole_use=True)
    nodes += activation.nodes if activation else ()
    arguments["activation"] = activation and activation.options["name"]
    yield Fusion(nodes, nodes[-1:], conv_shortcut, arguments | layer.options)


def _activations(layer: Layer) -> Iterator[Fusion]:
    name, x = layer.options["name"], layer.input
    if (found := _other_operand(layer.output)) and written_by(found[0]) is not found[1]:
        yield _fusion((layer,), gated_activation, {"gate": x, "up": found[1], "activation": name}, found[0])
    if name in ("gelu", "gelu_tanh"):
        yield _fusion((layer,), gelu, {"x": x, "approximate": "none" if name == "gelu" else "tanh"})
    elif name == "silu":
        yield _fusion((layer,), silu, {"x": x})


def _attention_arguments(
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    **options: Any,
) -> dict[str, Any]:
    given = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal}
    return {"query": query, "key": key, "value": value, **given, **options}


def fusions_at(node: Node) -> Iterator[Fusion]:
    """Those of several layers that start with that call, or with an activation of it, widest first."""
    yield from _recurrent_steps(node)
    layer = layer_at(node)
    if layer is not None and layer.kind == "linear":
        yield from _gated_linears(layer)
        yield from _linears(layer)
    elif layer is not None:
        yield from _shortcuts(layer) if layer.kind == "conv" else ()
        yield from _chains(layer)
    if activation := activation_after(node, is_sole_use=False):
        yield from _chains(activation)


def single_calls_at(node: Node) -> Iterator[Fusion]:
    """Likewise for layers that have no partner. Plain 16-bit products would go to stock in any case."""
    if activation := activation_after(node, is_sole_use=False):
        yield from _activations(activation)
    layer = layer_at(node)
    if layer is not None and layer.kind != "linear":
        yield _chained([layer])
    elif tensor_of(node).dtype is torch.float32:
        if layer is not None and (layer.options["bias"] is not None or not layer.options["is_transposed"]):
            yield _fusion((layer,), linear, {"x": layer.input}, **{"": layer})
        if arguments := read(node, "scaled_dot_product_attention", _attention_arguments):
            yield Fusion([node], [node], attention, arguments)
        for name in ("matmul", "bmm"):
            if operands := read(node, name, lambda input, other: {"a": input, "b": other}):
                yield Fusion([node], [node], matmul, operands)
