"""Sort the nodes topologically, unless they already are."""

import onnx_ir as ir

from minigrad.onnx_frontend.errors import OnnxImportError, describe_node
from minigrad.onnx_frontend.serialization.initializers import get_subgraphs


def sort_nodes(model: ir.Model) -> None:
    unsorted_node = _find_unsorted_node(model.graph, {None})
    if unsorted_node is None:
        return
    try:
        model.graph.sort()
    except ValueError as error:
        raise OnnxImportError(
            f"the graph has a cycle; the first node out of order is the {describe_node(unsorted_node)}"
        ) from error


def _find_unsorted_node(graph: ir.Graph, visited: set[ir.Node | None]) -> ir.Node | None:
    for node in graph:
        if any(value is not None and value.producer() not in visited for value in node.inputs):
            return node
        for subgraph in get_subgraphs(node):
            if unsorted_node := _find_unsorted_node(subgraph, visited):
                return unsorted_node
        visited.add(node)
    return None
