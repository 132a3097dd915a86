"""Passes that create and group `MatmulWithEpilogue` nodes. `pointwise.py` attaches their epilogues."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from minigrad.onnx_frontend.fused.matmul import MatmulSpec, fused_matmul, get_matmul_spec
from minigrad.onnx_frontend.fused.matmul_ops import Convolution, MaxPooling, copy_weights_to_channels_last
from minigrad.onnx_frontend.lowering.binding import Call
from minigrad.onnx_frontend.rewrites.mutable_graph import Input, MutableGraph, get_lowering, make_data_inputs
from minigrad.ops.matmul import Linear, MatmulOp

MATMUL_OP_TYPE = "MatmulWithEpilogue"
MAX_PROBLEM_COUNT = 4  # in one launch of `matmul_kernel`
# Limits for one launch of `channels_last_kernel`, whose copies are all allocated at once.
MAX_COPIED_WEIGHTS, MAX_COPIED_ELEMENTS = 32, 2**24


def add_matmul_node(
    graph: MutableGraph,
    anchor: ir.Node,
    spec: MatmulSpec,
    inputs: list[Input],
    outputs: list[ir.Value],
    replaced_nodes: Sequence[ir.Node],
) -> None:
    """Add a node that calls `fused_matmul`. See `MutableGraph.add_node` for `anchor` and `replaced_nodes`."""
    call = Call(get_lowering(fused_matmul, None), inputs, {"spec": spec}, outputs=outputs)
    graph.add_node(anchor, MATMUL_OP_TYPE, call, replaced_nodes)


def convert_matmuls(graph: MutableGraph) -> None:
    """Convert each Conv and MaxPool, and each MatMul or Gemm by a 2-d weight together with the Add of its bias."""

    def convert_nodes(first: ir.Node, last: ir.Node, op: MatmulOp, *inputs: ir.Value | None) -> None:
        spec, outputs = get_matmul_spec(op, None, 1), graph.calls[last].outputs
        add_matmul_node(graph, last, spec, make_data_inputs(*inputs), outputs, [first, last])

    for node, call in graph.iterate_nodes("MatMul", "Gemm", "Conv", "MaxPool"):
        x, weight, bias = [*(value for value, _ in call.inputs), None, None][:3]
        if node.op_type in ("Conv", "MaxPool"):
            attributes = tuple(call.attributes.items())
            op: MatmulOp = Convolution(attributes) if node.op_type == "Conv" else MaxPooling(attributes)
            convert_nodes(node, node, op, x, weight, bias)
            continue
        transposed = bool(call.attributes.get("transB"))
        transpose = graph.match_producer(weight, "Transpose")
        if transpose and graph.get_parameter(transpose, "perm") in (None, (1, 0)):
            weight, transposed = transpose.inputs[0][0], not transposed
        shape = graph.get_weight_shape(weight)
        is_unscaled = call.attributes.get("alpha", 1) == call.attributes.get("beta", 1) == 1
        if shape is None or len(shape) != 2 or not is_unscaled or call.attributes.get("transA"):
            continue
        bias_shape, last_node = (shape[0 if transposed else 1],), node
        bias_add = graph.match_user_with_weight(call.outputs[0], "Add") if bias is None else None
        if bias_add and graph.get_weight_shape(bias_add[1]) == bias_shape:
            last_node, bias = bias_add
        if bias is None or graph.get_weight_shape(bias) == bias_shape:
            convert_nodes(node, last_node, Linear(transposed), x, weight, bias)


def group_matmuls(graph: MutableGraph) -> None:
    """Merge the matmuls of one input by weights of one shape, such as attention's Q, K and V projections."""
    groups: dict[Any, list[ir.Node]] = defaultdict(list)
    for node, call in graph.iterate_nodes(MATMUL_OP_TYPE):
        (x, _), (weight, _), (bias, _), *_ = call.inputs
        spec = call.attributes["spec"]
        if isinstance(spec.op, Linear) and spec.epilogue is None:
            groups[x, spec.op, graph.get_weight_shape(weight), bias is None].append(node)
    for (x, op, *_), nodes in groups.items():
        if 1 < len(nodes) <= MAX_PROBLEM_COUNT:
            calls = [graph.calls[node] for node in nodes]
            inputs = [*make_data_inputs(x), *(operand for call in calls for operand in call.inputs[1:])]
            outputs = [call.outputs[0] for call in calls]
            add_matmul_node(graph, nodes[0], get_matmul_spec(op, None, len(nodes)), inputs, outputs, nodes)


def group_weight_copies(graph: MutableGraph) -> None:
    """Add `ChannelsLast` nodes, each of which copies the weights of several convolutions in one launch.

    The copies are made on every call, so they cannot be stale after a weight is updated.
    """
    groups: list[dict[ir.Value, list[ir.Node]]] = []  # each maps a weight to its convolutions
    element_count = 0
    for node, call in graph.calls.items():
        op = call.attributes["spec"].op if graph.get_op_type(node) == MATMUL_OP_TYPE else None
        if not isinstance(op, Convolution):
            continue
        weight, _ = call.get_operands()[1]
        if (shape := graph.get_weight_shape(weight)) is None or not op.prefers_channels_last_weight(shape):
            continue
        element_count += math.prod(shape)
        if not groups or len(groups[-1]) == MAX_COPIED_WEIGHTS or element_count > MAX_COPIED_ELEMENTS:
            groups.append({})
            element_count = math.prod(shape)
        groups[-1].setdefault(weight, []).append(node)
    for group in groups:
        copies = [ir.Value() for _ in group]
        call = Call(get_lowering(copy_weights_to_channels_last, None), make_data_inputs(*group), outputs=copies)
        for nodes, copy in zip(group.values(), copies, strict=True):
            for node in nodes:
                x, _, *other_inputs = graph.calls[node].inputs
                graph.calls[node].inputs = [x, *make_data_inputs(copy), *other_inputs]
        graph.add_node(next(iter(group.values()))[0], "ChannelsLast", call)
