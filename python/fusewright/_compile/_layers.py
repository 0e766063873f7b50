"""Finds single layers in a graph, and follows one to the next."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Node

from fusewright._chains import Kind
from fusewright._compile._formulas import activations_of
from fusewright._compile._nodes import name_of, only_user, read, tensor_of, written_by
from fusewright._compile._symbols import are_equal
from fusewright.ops._conv import CONVOLUTIONS


class Layer(NamedTuple):
    kind: Kind
    input: Node
    nodes: list[Node]
    """In the graph's order. The last has the result."""
    options: dict[str, Any]

    @property
    def output(self) -> Node:
        return self.nodes[-1]


def _transposed(matrix: Node) -> Node | None:
    """The matrix that it is a transposed view of."""
    found: Node | None = (
        read(matrix, "t", lambda input: input)
        or read(matrix, "getattr", lambda input, name: input if name in ("T", "mT") else None)
        or read(matrix, "transpose", lambda input, dim0, dim1: input if {dim0, dim1} in _BOTH_AXES else None)
    )
    # A write between the two would show in both, but one that reshapes in place would not.
    return found if found is not None and all(written_by(user) is None for user in found.users) else None


_BOTH_AXES = ({0, 1}, {-1, -2}, {0, -1}, {1, -2})


def _product_at(node: Node) -> tuple[Any, Any, Any, bool] | None:
    """Its input, weight and bias, and whether the weight is (in, out)."""
    return (
        read(node, "linear", lambda input, weight, bias=None: (input, weight, bias, False))
        or read(node, "addmm", lambda input, mat1, mat2: (mat1, mat2, input, True))
        or read(node, "matmul", lambda input, other: (input, other, None, True))
    )


def _is_bias(argument: Any, product: Node) -> bool:
    bias = tensor_of(argument)
    return bias is not None and are_equal(bias.shape, tensor_of(product).shape[-1:])


def _added_bias(product: Node) -> tuple[Node, Any] | None:
    user = only_user(product)
    if user is None or name_of(user) != "add" or len(user.args) != 2 or user.kwargs:
        return None
    bias = user.args[user.args[0] is product]
    if bias is product or written_by(user) is bias or not _is_bias(bias, product):
        return None
    return (user, bias) if tensor_of(bias).dtype == tensor_of(product).dtype else None


def linear_at(node: Node) -> Layer | None:
    if (found := _product_at(node)) is None:
        return None
    x, weight, bias, is_transposed = found
    if any(tensor_of(each) is None for each in (node, x, weight)) or tensor_of(weight).ndim != 2:
        return None
    if bias is not None and not _is_bias(bias, node):
        return None
    nodes = [node]
    if bias is None and (added := _added_bias(node)):
        nodes.append(added[0])
        bias = added[1]
    if is_transposed and (plain := _transposed(weight)):
        weight, is_transposed = plain, False
    return Layer("linear", x, nodes, {"weight": weight, "bias": bias, "is_transposed": is_transposed})


def _conv_options(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> dict[str, Any]:
    return dict(locals(), output_padding=0)


def _transposed_conv_options(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> dict[str, Any]:
    return dict(locals())


def _norm_options(
    input: Node,
    num_groups: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: Any = 1e-5,
    cudnn_enabled: Any = True,
) -> dict[str, Any]:
    return {"input": input, "num_groups": num_groups, "weight": weight, "bias": bias, "eps": eps}


def _instance_norm_options(
    input: Node,
    running_mean: Node | None = None,
    running_var: Node | None = None,
    weight: Node | None = None,
    bias: Node | None = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> dict[str, Any] | None:
    is_stateless = running_mean is None and running_var is None and use_input_stats is True
    return {"input": input, "weight": weight, "bias": bias, "eps": eps} if is_stateless else None


def layer_at(node: Node) -> Layer | None:
    """Any but an activation."""
    if tensor_of(node) is None:
        return None
    for name, convolution in CONVOLUTIONS.items():
        options = read(node, name, _transposed_conv_options if convolution.is_transposed else _conv_options)
        if (
            options
            and tensor_of(node).ndim == convolution.axes + 2
            and not isinstance(options["padding"], str)
        ):
            return Layer("conv", options.pop("input"), [node], options | {"kind": name})
    if found := read(node, "instance_norm", _instance_norm_options):
        return Layer("instance_norm", found.pop("input"), [node], found)
    if options := read(node, "group_norm", _norm_options):
        return Layer("norm", options.pop("input"), [node], options)
    return linear_at(node)


def activation_after(source: Node, *, is_sole_use: bool, may_scale: bool = False) -> Layer | None:
    """Unless it is the sole use of its source, it may not write there."""
    for name, scale, nodes in activations_of(source):
        suits = set(nodes).issuperset(source.users) if is_sole_use else source not in map(written_by, nodes)
        if suits and (may_scale or (scale == 1.0 and name is not None)):
            # As the last layer of a fusion, it saves what stock's in-place form does.
            is_in_place = len(nodes) == 1 and written_by(nodes[0]) is source and "(-" not in str(name)
            final_name = name and name.replace("leaky_relu", "leaky_relu_" if is_in_place else "leaky_relu")
            return Layer(
                "activation", source, nodes, {"name": name, "final_name": final_name, "scale": scale}
            )
    return None


def layers_from(layer: Layer | None) -> Iterator[Layer]:
    """That layer, and then each that is the only use of the one before."""
    while layer is not None:
        yield layer
        output, user = layer.output, only_user(layer.output)
        layer = (user and layer_at(user)) or activation_after(output, is_sole_use=True)
        if layer is not None and (layer.input is not output or output in layer.options.values()):
            return
