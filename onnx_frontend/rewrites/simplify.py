"""Eliminates identity ops and common subexpressions, and replaces two kinds of copy with views."""

from typing import Any

import onnx_ir as ir

from minigrad.onnx_frontend.fused.views import select, swap_last_axes
from minigrad.onnx_frontend.limits import MAX_FOLDED_ELEMENTS
from minigrad.onnx_frontend.lowering.binding import Call
from minigrad.onnx_frontend.rewrites.mutable_graph import MutableGraph
from minigrad.onnx_frontend.rewrites.patterns import match_pattern

# PyTorch's exporter transposes attention's keys in this way.
_TRANSPOSE_VIA_3D = ("Reshape:outer", ("Transpose:transpose", ("Reshape:inner", "x")))


def simplify_graph(graph: MutableGraph) -> None:
    _eliminate_redundant_nodes(graph)
    graph.prune_and_sort()
    _replace_scalar_gathers(graph)
    _replace_transposes_via_3d(graph)


def _eliminate_redundant_nodes(graph: MutableGraph) -> None:
    first_calls: dict[Any, Call] = {}
    replacements: dict[ir.Value, ir.Value] = {}
    for node, call in graph.calls.items():
        graph.replace_inputs(call, replacements)
        if not graph.get_op_type(node) or call.subgraphs or graph.placement.is_constant(call.outputs[0]):
            continue
        if _is_identity(graph, node, call):
            replacements[call.outputs[0]] = call.get_operands()[0][0]
        elif call.lowering.hostable:  # random ops are not
            first_call = first_calls.setdefault(_compute_expression_key(graph, node, call), call)
            if first_call is not call:
                replacements.update(zip(call.outputs, first_call.outputs, strict=True))


def _replace_scalar_gathers(graph: MutableGraph) -> None:
    for node, call in graph.iterate_nodes("Gather"):
        table, (index, _) = call.inputs
        constant = graph.get_constant(index)
        if constant is None or constant.ndim or constant.is_floating_point():
            continue
        # An output stays a copy, since a view would keep the storage of the whole table alive.
        if call.outputs[0] not in graph.pinned_values:
            axis = graph.get_parameter(call, "axis")
            graph.replace_node(node, "Select", select, [table], axis=axis, index=constant.item())


def _replace_transposes_via_3d(graph: MutableGraph) -> None:
    for node, call in graph.iterate_nodes("Reshape"):
        match = match_pattern(graph, _TRANSPOSE_VIA_3D, call.outputs[0])
        if match and graph.get_parameter(match["transpose"], "perm") == (0, 2, 1) and len(match["inner"].inputs) == 2:
            allowzero = tuple(graph.get_parameter(match[name], "allowzero") for name in ("inner", "outer"))
            inputs = [*match["inner"].inputs, *call.inputs[1:]]
            graph.replace_node(node, "SwapLastAxes", swap_last_axes, inputs, allowzero=allowzero)


def _is_identity(graph: MutableGraph, node: ir.Node, call: Call) -> bool:
    if node.op_type == "Dropout" and len(call.outputs) == 1:
        return "training_mode" not in call.lowering.parameters or not graph.get_parameter(call, "training_mode")
    return node.op_type == "Identity"


def _compute_expression_key(graph: MutableGraph, node: ir.Node, call: Call) -> Any:
    """Return a key that is equal for calls with equal results and equal placement on the host and the device."""
    placement = graph.placement

    def compute_input_key(value: ir.Value | None) -> Any:
        if value is None or not placement.is_constant(value):
            return value
        is_small = placement.get_tensor_constant(value).numel() <= MAX_FOLDED_ELEMENTS
        return repr(placement.get_host_constant(value)) if is_small else value

    input_keys = tuple(compute_input_key(value) for value, _ in call.inputs)
    placement_key = node in placement.host_nodes, node in placement.device_nodes
    return call.lowering.function, input_keys, repr(call.attributes), len(call.outputs), placement_key
