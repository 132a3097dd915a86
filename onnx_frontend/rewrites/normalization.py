"""Fuses the decompositions of LayerNorm and RMSNorm that use ReduceMean into a `LayerNorm` or `RMSNorm` node."""

from collections.abc import Sequence

from minigrad.onnx_frontend.fused.normalization import fused_normalization
from minigrad.onnx_frontend.lowering.binding import Call
from minigrad.onnx_frontend.rewrites.mutable_graph import UNKNOWN, MutableGraph, make_data_inputs
from minigrad.onnx_frontend.rewrites.patterns import match_pattern

_RMS = ("Sqrt", ("Add", ("ReduceMean:mean", [("Pow", "x", 2.0), ("Mul", "x", "x")]), "#epsilon"))
_RMS_NORM = [("Div", "x", _RMS), ("Mul", "x", [("Reciprocal", _RMS), ("Div", 1.0, _RMS)])]
_SUBTRACT_MEAN = ("Sub", "x", ("ReduceMean:mean", "x"))


def fuse_normalization(graph: MutableGraph) -> None:
    """Match an RMSNorm, then a mean subtraction before it, which makes it a LayerNorm, and a scale and bias after."""
    for node, call in graph.iterate_nodes("Div", "Mul"):
        rms_norm = match_pattern(graph, _RMS_NORM, call.outputs[0])
        axes = rms_norm and _get_keepdims_axes(graph, rms_norm["mean"])
        if not rms_norm or not axes:
            continue
        centering = match_pattern(graph, _SUBTRACT_MEAN, rms_norm["x"])
        if centering and _get_keepdims_axes(graph, centering["mean"]) != axes:
            centering = None
        inputs = [(centering or rms_norm)["x"]]
        for op_type in ("Mul", "Add"):
            affine_op = graph.match_user_with_weight(graph.calls[node].outputs[0], op_type)
            if affine_op is None:
                break
            node, weight = affine_op
            inputs.append(weight)
        op_type = "LayerNorm" if centering else "RMSNorm"
        attributes = {"axes": axes, "epsilon": rms_norm["#epsilon"], "subtract_mean": bool(centering)}
        graph.replace_node(node, op_type, fused_normalization, make_data_inputs(*inputs), **attributes)


def _get_keepdims_axes(graph: MutableGraph, mean: Call) -> Sequence[int] | None:
    """Return the axes of a ReduceMean, if they are constant and `keepdims` is set."""
    axes = graph.get_parameter(mean, "axes")
    return axes if axes is not UNKNOWN and graph.get_parameter(mean, "keepdims") else None
