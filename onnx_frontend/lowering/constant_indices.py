"""Trace the indices of a gather or scatter back to host values, so that bounds are checked before a kernel launch."""

from typing import Any

import onnx_ir as ir

from minigrad.onnx_frontend.lowering.placement import Placement

_VALUE_PRESERVING_OPS = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
_MAX_SEARCH_DEPTH = 8


def _has_index_tuples(node: ir.Node) -> bool:
    return node.op_type in ("GatherND", "ScatterND")


def find_index_source(node: ir.Node, placement: Placement) -> ir.Value | None:
    """Return a constant, a host value or a Range output with the same elements as `node`'s indices, or None.

    Index tuples are not traced through other ops, which may permute their components.
    """
    value = placement.calls[node].inputs[1][0]
    for _ in range(_MAX_SEARCH_DEPTH):
        if value is None or placement.is_constant(value) or value in placement.host_resident:
            return value
        producer = placement.producers.get(value)
        if producer is None or producer.domain or _has_index_tuples(node):
            return None
        if producer.op_type == "Range":
            return value
        is_int64_cast = producer.op_type == "Cast" and producer.attributes.get_int("to") == ir.DataType.INT64
        preserves_values = is_int64_cast or producer.op_type in _VALUE_PRESERVING_OPS
        value = placement.calls[producer].inputs[0][0] if preserves_values else None
    return None


def compute_constant_bounds(node: ir.Node, source: ir.Value, placement: Placement) -> tuple[Any, ...]:
    """Return the minimum of each index component in the constant `source`, followed by the maximum of each."""
    indices = placement.get_tensor_constant(source)
    if indices.numel() == 0 or indices.is_floating_point():
        return ()
    component_count = indices.shape[-1] if _has_index_tuples(node) and indices.ndim else 1
    minimum, maximum = indices.long().reshape(-1, component_count).aminmax(dim=0)
    return (*minimum.tolist(), *maximum.tolist())


def compute_range_bounds(start: Any, limit: Any, delta: Any) -> tuple[Any, ...]:
    """Return the first and last elements of an integer Range, or `()` for a floating-point one."""
    return () if isinstance(start, float) else (start, start + (-((start - limit) // delta) - 1) * delta)
