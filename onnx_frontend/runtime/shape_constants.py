"""Find the shape constants: values that depend only on constants and on the shapes of the inputs and weights.

They, for example position ids and causal masks, are computed once for each combination of shapes.
"""

from typing import NamedTuple

import onnx_ir as ir

from minigrad.onnx_frontend.lowering.placement import Placement
from minigrad.onnx_frontend.registry import Role

_DATA_DEPENDENT_SHAPE_OPS = {"Compress", "MaxRoiPool", "NonMaxSuppression", "NonZero", "Unique"}


class ShapeAnalysis(NamedTuple):
    shape_constants: set[ir.Value]
    is_static: bool
    """Whether a call runs a fixed sequence of built-in ops and never synchronizes with the device."""


def find_shape_constants(graph: ir.GraphView, placement: Placement) -> ShapeAnalysis:
    shape_constants: set[ir.Value] = set()
    dynamic_values: set[ir.Value] = set()  # Values whose shapes may depend on data.
    is_static = placement.required_on_host <= placement.host_computable

    def is_shape_constant(value: ir.Value | None) -> bool:
        return value is None or value in shape_constants or placement.is_constant(value)

    for node in graph:
        call = placement.calls[node]
        is_static_op = (
            call.lowering.is_builtin
            and call.lowering.hostable
            and not call.subgraphs
            and node.op_type not in _DATA_DEPENDENT_SHAPE_OPS
        )
        is_static &= is_static_op
        reads_data_on_host = not all(is_shape_constant(value) for value, role in call.inputs if role.on_host)
        if not is_static_op or reads_data_on_host or any(value in dynamic_values for value, _ in call.inputs):
            dynamic_values.update(call.outputs)
        elif all(is_shape_constant(value) for value, role in call.inputs if role is not Role.SHAPE):
            shape_constants.update(call.outputs)
    return ShapeAnalysis(shape_constants, is_static)
