"""Reject undefined values, duplicate inputs, and subgraphs whose input or output counts do not match their node."""

from collections import Counter

import onnx_ir as ir

from minigrad.onnx_frontend.errors import OnnxImportError, describe_node
from minigrad.onnx_frontend.serialization.initializers import collect_graphs, get_required_inputs


def check_structure(model: ir.Model) -> None:
    for graph in collect_graphs(model.graph):
        for name, count in Counter(value.name for value in graph.inputs).items():
            if count > 1:
                raise OnnxImportError(f"the input {name!r} is declared {count} times")
        for node in graph:
            for value in node.inputs:
                if value is not None and not _is_defined(value):
                    raise OnnxImportError(f"{describe_node(node)} reads the undefined value {value.name!r}")
            if node.attributes:
                _check_attributes(node)
        for value in graph.outputs:
            if not _is_defined(value):
                raise OnnxImportError(f"the output {value.name!r} is undefined")


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


def _check_attributes(node: ir.Node) -> None:
    for name, attribute in node.attributes.items():
        if attribute.value is None:
            raise OnnxImportError(f"{describe_node(node)}: the attribute {name!r} has no value")
        if attribute.type == ir.AttributeType.GRAPH and (allowed_arities := _get_allowed_arities(node)):
            graph = attribute.as_graph()
            arity = len(get_required_inputs(graph)), len(graph.outputs)
            if arity not in allowed_arities:
                raise OnnxImportError(
                    f"{describe_node(node)}: {name!r} has (input, output) counts {arity}, expected {allowed_arities[0]}"
                )


def _get_allowed_arities(node: ir.Node) -> list[tuple[int, int]]:
    """Return the valid (input count, output count) pairs of `node`'s subgraphs. Scan has an extra input in opset 8."""
    input_count, output_count = len(node.inputs), len(node.outputs)
    arities = {
        "If": [(0, output_count)],
        "Loop": [(max(input_count, 2), output_count + 1)],
        "Scan": [(input_count, output_count), (input_count - 1, output_count)],
        "SequenceMap": [(input_count, output_count)],
    }
    return [] if node.domain else arities.get(node.op_type, [])
