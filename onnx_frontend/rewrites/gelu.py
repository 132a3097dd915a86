"""Fuses the decompositions of GELU that exporters produce, exact or with tanh, into a `Gelu` node."""

import math

from minigrad.onnx_frontend.lowering.binding import Call
from minigrad.onnx_frontend.ops.activations import apply_pytorch_gelu
from minigrad.onnx_frontend.rewrites.mutable_graph import MutableGraph, get_lowering, make_data_inputs
from minigrad.onnx_frontend.rewrites.patterns import match_pattern

_SQUARE = ("Mul", "x", "x")
_CUBIC = ("Add", "x", ("Mul", [("Pow", "x", 3.0), ("Mul", _SQUARE, "x")], 0.044715))
_CUBIC_OVER_X = ("Add", ("Mul", ("Mul", "x", 0.044715), "x"), 1.0)
_SQRT_2_OVER_PI = math.sqrt(2 / math.pi)
# The next three tables are keyed by Gelu's attribute `approximate`.
_ERF_PATTERNS = {
    "none": ("Erf", [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))]),
    "tanh": ("Tanh", [("Mul", _CUBIC, _SQRT_2_OVER_PI), ("Mul", ("Mul", "x", _SQRT_2_OVER_PI), _CUBIC_OVER_X)]),
}
_GATE_PATTERNS = {approximate: ("Add", erf, 1.0) for approximate, erf in _ERF_PATTERNS.items()}
_GELU_PATTERNS = {
    approximate: [("Mul", ("Mul", a, b), c) for a, b, c in (("x", gate, 0.5), ("x", 0.5, gate), (gate, 0.5, "x"))]
    for approximate, gate in _GATE_PATTERNS.items()
}


def fuse_gelu(graph: MutableGraph) -> None:
    for node, call in graph.iterate_nodes("Mul"):
        for approximate, pattern in _GELU_PATTERNS.items():
            if match := match_pattern(graph, pattern, call.outputs[0]):
                inputs = make_data_inputs(match["x"])
                graph.replace_node(node, "Gelu", apply_pytorch_gelu, inputs, approximate=approximate)
                break
    graph.prune_and_sort()
    _move_activations_before_reshapes(graph)


def _move_activations_before_reshapes(graph: MutableGraph) -> None:
    """Reorder Gemm, Reshape, activation as Gemm, activation, Reshape, so that the activation can be an epilogue."""
    for node, call in graph.iterate_nodes("Gelu", "Relu"):
        (x, _), *other_inputs = call.get_operands()
        reshape = graph.match_producer(x, "Reshape")
        if reshape is None or other_inputs or not graph.has_user_count(x, 1):
            continue
        if graph.match_producer(reshape.inputs[0][0], "Gemm"):
            activation = Call(get_lowering(call.lowering.function, 1), reshape.inputs[:1], call.attributes)
            inputs = [*make_data_inputs(graph.add_node(node, node.op_type, activation)), *reshape.inputs[1:]]
            graph.replace_node(node, "Reshape", reshape.lowering.function, inputs, **reshape.attributes)
