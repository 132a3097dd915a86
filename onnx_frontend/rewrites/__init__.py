"""Optimization passes over a bound graph, one topic per file. They read only the shapes of weights, and copy none."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from minigrad.onnx_frontend.lowering.binding import Calls, GraphLike
from minigrad.onnx_frontend.lowering.placement import Placement
from minigrad.onnx_frontend.rewrites.attention import fuse_attention
from minigrad.onnx_frontend.rewrites.gelu import fuse_gelu
from minigrad.onnx_frontend.rewrites.matmul import convert_matmuls, group_matmuls, group_weight_copies
from minigrad.onnx_frontend.rewrites.mutable_graph import MutableGraph, Weights
from minigrad.onnx_frontend.rewrites.normalization import fuse_normalization
from minigrad.onnx_frontend.rewrites.pointwise import fuse_pointwise
from minigrad.onnx_frontend.rewrites.simplify import simplify_graph

Pass = Callable[[MutableGraph], None]
PASSES: tuple[Pass, ...] = (
    simplify_graph,
    fuse_gelu,
    fuse_normalization,
    fuse_attention,
    convert_matmuls,
    fuse_pointwise,
    group_matmuls,
    group_weight_copies,
)


def rewrite_graph(
    graph: GraphLike, placement: Placement, weights: Weights, passes: Sequence[Pass]
) -> tuple[ir.GraphView, Calls]:
    """Apply `passes` to a copy of `graph` and, recursively, of its subgraphs.

    Args:
        graph: the graph to optimize. It is not modified.
        placement: that of the model's original graph.
        weights: a tensor with the dtype and shape of each weight.
        passes: in the order in which they run.

    Returns:
        The new graph, and the calls of its nodes and of its subgraphs' nodes.
    """
    mutable_graph = MutableGraph(graph, placement, weights)
    for apply_pass in passes:
        apply_pass(mutable_graph)
        mutable_graph.prune_and_sort()
    calls: Calls = {}
    for node, call in mutable_graph.calls.items():
        calls[node] = call
        for name, (subgraph, host_value_counts) in list(call.subgraphs.items()):
            new_subgraph, subgraph_calls = rewrite_graph(subgraph, placement, weights, passes)
            call.subgraphs = {**call.subgraphs, name: (new_subgraph, host_value_counts)}
            calls |= subgraph_calls
    return ir.GraphView(graph.inputs, graph.outputs, nodes=mutable_graph.calls), calls
