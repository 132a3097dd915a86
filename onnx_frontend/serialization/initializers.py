"""Access to stored values: the initializers and Constant outputs of the main graph and its subgraphs."""

import numpy as np
import onnx_ir as ir

from minigrad.onnx_frontend.errors import OnnxImportError, describe_node
from minigrad.onnx_frontend.limits import MAX_NESTING_DEPTH

CONSTANT_ATTRIBUTE_TYPES = {
    "value": "TENSOR",
    "value_float": "FLOAT",
    "value_floats": "FLOATS",
    "value_int": "INT",
    "value_ints": "INTS",
}


def is_constant_node(node: ir.Node) -> bool:
    return node.op_type == "Constant" and node.domain == ""


def get_required_inputs(graph: ir.Graph | ir.GraphView) -> list[ir.Value]:
    """Return the inputs of `graph` that a caller passes, which are those that are not also initializers."""
    return [value for value in graph.inputs if not value.is_initializer()]


def get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    if not node.attributes:
        return []
    return [attribute.value for attribute in node.attributes.values() if isinstance(attribute.value, ir.Graph)]


def collect_graphs(graph: ir.Graph, depth: int = 0) -> list[ir.Graph]:
    """Return `graph` and all its nested subgraphs, in preorder."""
    if depth > MAX_NESTING_DEPTH:
        raise OnnxImportError(f"the nesting depth of subgraphs exceeds the limit of {MAX_NESTING_DEPTH}")
    children = [child for node in graph for child in get_subgraphs(node)]
    return [graph, *(descendant for child in children for descendant in collect_graphs(child, depth + 1))]


def collect_stored_values(model: ir.Model) -> dict[str, ir.Value]:
    """Return every stored value by its key, which is its ONNX name.

    Subgraphs may reuse a name. The first value keeps it, and later ones get `name#2`, `name#3` and so on.
    """
    values: dict[str, ir.Value] = {}
    name_counts: dict[str, int] = {}
    for graph in collect_graphs(model.graph):
        for value in [*graph.initializers.values(), *(node.outputs[0] for node in graph if is_constant_node(node))]:
            key = name = value.name or ""
            while key in values:
                name_counts[name] = name_counts.get(name, 1) + 1
                key = f"{name}#{name_counts[name]}"
            values[key] = value
    return values


def get_stored_tensor(value: ir.Value) -> ir.TensorProtocol:
    """Return the tensor of an initializer or of a Constant's output."""
    node = value.producer()
    if node is None:
        assert value.const_value is not None
        return value.const_value
    attribute = next(iter(node.attributes.values()), None)
    if (
        attribute is None
        or len(node.attributes) > 1
        or CONSTANT_ATTRIBUTE_TYPES.get(attribute.name) != attribute.type.name
    ):
        raise OnnxImportError(f"{describe_node(node)} must have exactly one attribute, whose type matches its name")
    if attribute.name == "value":
        return attribute.value
    return ir.Tensor(np.array(attribute.value, np.float32 if "float" in attribute.name else np.int64))


def set_stored_tensor(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Replace the tensor of an initializer or of a Constant's output."""
    node = value.producer()
    if node is None:
        value.const_value = tensor
    else:
        node.attributes.clear()
        node.attributes["value"] = ir.AttrTensor("value", tensor)
