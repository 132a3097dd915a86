"""Pattern matching on a `MutableGraph`, with backtracking.

| Pattern                 | Matches                                                                      |
|-------------------------|------------------------------------------------------------------------------|
| `("Op", *patterns)`     | The output of an `Op` whose first inputs match. Add and Mul may be commuted. |
| `("Op:name", *patterns)`| The same, and binds `name` to the `Call`.                                    |
| `[pattern, ...]`        | Any of the alternatives.                                                     |
| `0.5`                   | A scalar constant with that value.                                           |
| `"name"`                | Any value, and binds `name` to it. A repeated name must be the same value.   |
| `"#name"`               | A floating-point scalar constant, and binds `#name` to its number.           |
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch

from minigrad.onnx_frontend.rewrites.mutable_graph import MutableGraph

Bindings = dict[str, Any]


def match_pattern(graph: MutableGraph, pattern: Any, value: ir.Value | None) -> Bindings | None:
    """Return the bindings of the first match of `pattern` at `value`, or None."""
    return next(_iterate_matches(graph, pattern, value, {}), None)


def _iterate_matches(
    graph: MutableGraph, pattern: Any, value: ir.Value | None, bindings: Bindings
) -> Iterator[Bindings]:
    if isinstance(pattern, list):
        for alternative in pattern:
            yield from _iterate_matches(graph, alternative, value, bindings)
    elif isinstance(pattern, float):
        if _is_close_constant(graph, value, pattern):
            yield bindings
    elif isinstance(pattern, str):
        bound = graph.get_scalar(value) if pattern.startswith("#") else value
        if bound is not None and bindings.get(pattern, bound) == bound:
            yield {**bindings, pattern: bound}
    else:
        op_type, _, name = pattern[0].partition(":")
        call = graph.match_producer(value, op_type)
        if call is not None and len(call.inputs) >= len(pattern) - 1:
            inputs = [operand for operand, _ in call.inputs]
            for ordered_inputs in [inputs, inputs[::-1]] if op_type in ("Add", "Mul") else [inputs]:
                yield from _iterate_sequence_matches(graph, pattern[1:], ordered_inputs, {**bindings, name: call})


def _iterate_sequence_matches(
    graph: MutableGraph, patterns: Sequence[Any], values: Sequence[Any], bindings: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bindings
        return
    for new_bindings in _iterate_matches(graph, patterns[0], values[0], bindings):
        yield from _iterate_sequence_matches(graph, patterns[1:], values[1:], new_bindings)


def _is_close_constant(graph: MutableGraph, value: ir.Value | None, expected: float) -> bool:
    """Compare within the epsilon of the constant's dtype. Multiples of 0.5, and integer constants, must be exact."""
    constant = graph.get_constant(value)
    if constant is None or constant.ndim:
        return False
    if expected % 0.5 == 0 or not constant.is_floating_point():
        return constant.item() == expected
    return math.isclose(constant.item(), expected, rel_tol=torch.finfo(constant.dtype).eps)
