"""Replace the six-op decomposition of log-softmax with LogSoftmax.

The decomposition computes log(1 + s), where s is the sum over the other classes, so it rounds a log-probability near 0
to exactly 0.
"""

import onnx_ir as ir

from minigrad.onnx_frontend.serialization.initializers import collect_graphs, get_stored_tensor, is_constant_node
from minigrad.onnx_frontend.serialization.reader import read_array

_MIN_OPSET = 13
"""In earlier opsets, LogSoftmax normalizes over `axis` and all following axes."""


def stabilize_log_softmax(model: ir.Model) -> None:
    if model.opset_imports.get("", 0) < _MIN_OPSET:
        return
    for graph in collect_graphs(model.graph):
        for node in graph:
            if node.op_type == "Sub" and (match := _match_log_softmax(node)):
                x, axis = match
                log_softmax = ir.node("LogSoftmax", [x], {"axis": axis}, name=node.name)
                ir.convenience.replace_nodes_and_values(
                    graph, node, [node], [log_softmax], node.outputs, log_softmax.outputs
                )


def _match_log_softmax(node: ir.Node) -> tuple[ir.Value, int] | None:
    """Return `x` and the axis if `node` computes `d - Log(ReduceSum(Exp(d)))`, where `d = x - ReduceMax(x)`."""
    if not _matches_op(node, "Sub", 2):
        return None
    shift, log = _match_producer(node, 0, "Sub", 2), _match_producer(node, 1, "Log", 1)
    reduce_max, reduce_sum = _match_producer(shift, 1, "ReduceMax", 1, 2), _match_producer(log, 0, "ReduceSum", 1, 2)
    exp = _match_producer(reduce_sum, 0, "Exp", 1)
    if shift is None or reduce_max is None or reduce_sum is None or exp is None:
        return None
    x, axis = shift.inputs[0], _get_reduction_axis(reduce_sum)
    is_consistent = (
        exp.inputs[0] is node.inputs[0] and reduce_max.inputs[0] is x and _get_reduction_axis(reduce_max) == axis
    )
    return (x, axis) if is_consistent and x is not None and axis is not None else None


def _matches_op(node: ir.Node, op_type: str, *input_counts: int) -> bool:
    has_valid_attributes = op_type.startswith("Reduce") or not node.attributes
    has_op_type = (node.domain, node.op_type) == ("", op_type)
    return has_op_type and has_valid_attributes and len(node.inputs) in input_counts and len(node.outputs) == 1


def _match_producer(node: ir.Node | None, input_index: int, op_type: str, *input_counts: int) -> ir.Node | None:
    value = None if node is None else node.inputs[input_index]
    producer = None if value is None else value.producer()
    return producer if producer is not None and _matches_op(producer, op_type, *input_counts) else None


def _get_reduction_axis(reduction: ir.Node) -> int | None:
    """Return the axis of a reduction over one constant axis with `keepdims=1`, or else None."""
    attributes = {name: attribute.value for name, attribute in reduction.attributes.items()}
    axes = attributes.get("axes")
    if (value := reduction.inputs[-1]) is not reduction.inputs[0] and value is not None:
        producer = value.producer()
        if value.is_initializer() or (producer is not None and is_constant_node(producer)):
            tensor = get_stored_tensor(value)
            is_one_axis = tensor.size == 1 and tensor.dtype == ir.DataType.INT64
            axes = [read_array(tensor, value.name).item()] if is_one_axis else None
    match axes, attributes.get("keepdims", 1):
        case [int(axis)], 1:
            return axis
    return None
