"""Fuses connected pointwise ops, reductions and embedding lookups into a `FusionGroup` node or a matmul's epilogue."""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from minigrad.onnx_frontend.fused.matmul import get_matmul_spec
from minigrad.onnx_frontend.fused.pointwise import (
    POINTWISE_OPS,
    REDUCTION_OPS,
    TRACEABLE_LOWERINGS,
    FusedNode,
    get_fusion_group,
    run_fusion_group,
)
from minigrad.onnx_frontend.fused.views import check_indices
from minigrad.onnx_frontend.lowering.binding import Call
from minigrad.onnx_frontend.registry import Role
from minigrad.onnx_frontend.rewrites.matmul import MATMUL_OP_TYPE, add_matmul_node
from minigrad.onnx_frontend.rewrites.mutable_graph import Input, MutableGraph, get_lowering, make_data_inputs

MAX_GROUP_SIZE = 48  # nodes; a kernel's compile time grows with their number
MAX_INPUT_COUNT = 8  # of one node; each input is an argument of the kernel


def fuse_pointwise(graph: MutableGraph) -> None:
    for nodes in list(_partition_nodes(graph, _find_fusible_nodes(graph))):
        _fuse_group(graph, nodes)


def _find_fusible_nodes(graph: MutableGraph) -> set[ir.Node]:
    fusible_nodes = set()
    for node, call in graph.iterate_nodes(*POINTWISE_OPS, *REDUCTION_OPS, "Gather"):
        match node.op_type:
            case "Gather":
                is_row_lookup = graph.get_parameter(call, "axis") == 0
                is_supported = is_row_lookup and len(graph.get_weight_shape(call.inputs[0][0]) or ()) == 2
            case "Pow":
                is_supported = graph.placement.is_passed_from_host(*call.get_operands()[1])
            case "BatchNormalization":
                is_supported = not call.attributes.get("training_mode") and call.attributes.get("spatial", 1)
            case _:
                is_supported = True
        if is_supported and _has_fusible_inputs(graph, call):
            fusible_nodes.add(node)
    # An unfused Expand is a view, so it joins a group only if the kernel would not have to store its result.
    for node, call in graph.iterate_nodes("Expand"):
        if graph.get_single_user(call.outputs[0]) in fusible_nodes and _has_fusible_inputs(graph, call):
            fusible_nodes.add(node)
    return fusible_nodes


def _has_fusible_inputs(graph: MutableGraph, call: Call) -> bool:
    """Data-dependent axes and sizes prevent fusion, because they can be copied to the host only between kernels."""
    if len(call.inputs) > MAX_INPUT_COUNT or any(role is Role.SHAPE for _, role in call.inputs):
        return False
    return all(not role.on_host or value in graph.placement.host_computable for value, role in call.get_operands())


def _partition_nodes(graph: MutableGraph, fusible_nodes: set[ir.Node]) -> Iterator[list[ir.Node]]:
    """Yield the fusion groups, each in topological order: the connected components within each stage.

    A node's stage is the largest number of unfusible edges on a path from it to an output, which schedules it as late
    as possible. No path leaves a stage and returns to it, so merging nodes within a stage creates no cycle.
    """
    stages: dict[ir.Node, int] = defaultdict(int)
    for node in reversed(graph.calls):
        for predecessor in graph.get_predecessors(node):
            is_unfusible_edge = node not in fusible_nodes or predecessor not in fusible_nodes
            stages[predecessor] = max(stages[predecessor], stages[node] + is_unfusible_edge)
    parents = {node: node for node in fusible_nodes}  # a union-find forest

    def find_root(node: ir.Node) -> ir.Node:
        while parents[node] is not node:
            parents[node] = node = parents[parents[node]]
        return node

    for node in graph.calls:
        neighbors = [node, *graph.get_predecessors(node)] if node in fusible_nodes else []
        if graph.get_op_type(node) == "Attention":  # one kernel can normalize both its queries and its keys
            neighbors = [graph.producers[value] for value in graph.get_inputs(node)[:2] if value in graph.producers]
        neighbors = [other for other in neighbors if other in fusible_nodes and stages[other] == stages[neighbors[0]]]
        for other in neighbors[1:]:
            parents[find_root(other)] = find_root(neighbors[0])
    components = defaultdict(list)
    for node in filter(fusible_nodes.__contains__, graph.calls):
        components[find_root(node)].append(node)
    for nodes in components.values():
        yield from (nodes[start : start + MAX_GROUP_SIZE] for start in range(0, len(nodes), MAX_GROUP_SIZE))


def _find_matmul_output(graph: MutableGraph, nodes: list[ir.Node]) -> ir.Value | None:
    """Return the output of the last matmul whose epilogue `nodes` can be: they are pointwise, and its only users."""
    if any(node.op_type not in POINTWISE_OPS for node in nodes):
        return None
    for value in reversed([value for node in nodes for value in graph.get_inputs(node)]):
        call = graph.match_producer(value, MATMUL_OP_TYPE)
        lacks_epilogue = call is not None and call.attributes["spec"].epilogue is None
        if lacks_epilogue and not _is_used_outside(graph, value, nodes):
            return value
    return None


def _is_used_outside(graph: MutableGraph, value: ir.Value, nodes: list[ir.Node]) -> bool:
    return value in graph.pinned_values or any(user not in nodes for user in graph.users[value])


def _fuse_group(graph: MutableGraph, nodes: list[ir.Node]) -> None:
    matmul_output = _find_matmul_output(graph, nodes)
    if matmul_output is None and len(nodes) == 1:
        return
    calls = [_insert_index_check(graph, node) for node in nodes]
    results = [call.outputs[0] for call in calls]
    operands = make_data_inputs(matmul_output) + [_normalize_role(x) for call in calls for x in call.inputs]
    inputs = [x for x in dict.fromkeys(operands) if x[0] is not None and x[0] not in results]
    value_indices = {x: index for index, x in enumerate([*inputs, *make_data_inputs(*results)])}
    fused_nodes = tuple(
        FusedNode(
            eager_function=call.lowering.function,
            traceable_function=TRACEABLE_LOWERINGS.get(node.op_type, call.lowering.function),
            input_indices=tuple(None if x[0] is None else value_indices[_normalize_role(x)] for x in call.inputs),
            attributes=tuple(call.attributes.items()),
            takes_context="ctx" in call.lowering.parameters,
        )
        for node, call in zip(nodes, calls, strict=True)
    )
    outputs = [value for value in results if _is_used_outside(graph, value, nodes)]
    group = get_fusion_group(fused_nodes, tuple(value_indices[x] for x in make_data_inputs(*outputs)))
    if matmul_output is None:
        call = Call(get_lowering(run_fusion_group, None), inputs, {"group": group}, outputs=outputs)
        graph.add_node(nodes[-1], "FusionGroup", call, nodes)
    else:
        matmul_call = graph.calls[matmul_node := graph.producers[matmul_output]]
        spec = get_matmul_spec(matmul_call.attributes["spec"].op, group, 1)
        add_matmul_node(graph, nodes[-1], spec, [*matmul_call.inputs, *inputs[1:]], outputs, [matmul_node, *nodes])


def _normalize_role(operand: Input) -> Input:
    """Replace the roles that only decide which weights are trainable, so that a value becomes one kernel input."""
    value, role = operand
    return value, Role.DATA if role in (Role.WEIGHT, Role.FROZEN) else role


def _insert_index_check(graph: MutableGraph, node: ir.Node) -> Call:
    """Return the call to fuse for `node`. A Gather with host-computable indices gets a `CheckIndices` node first."""
    call = graph.calls[node]
    if node.op_type != "Gather" or (indices := call.inputs[1])[0] not in graph.placement.host_computable:
        return call
    check = Call(get_lowering(check_indices, 1), [(call.inputs[0][0], Role.SHAPE), indices])
    checked_indices = graph.add_node(node, "CheckIndices", check)
    return Call(call.lowering, [call.inputs[0], *make_data_inputs(checked_indices)], outputs=call.outputs)
