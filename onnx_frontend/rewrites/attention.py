"""Fuses MatMul, Softmax and MatMul, with the ops that scale and mask the scores, into an `Attention` node."""

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from minigrad.onnx_frontend.fused.attention import fused_attention
from minigrad.onnx_frontend.fused.views import scale_queries
from minigrad.onnx_frontend.lowering.binding import Call
from minigrad.onnx_frontend.ops.elementwise import ELEMENTWISE_OPS, TensorFunction
from minigrad.onnx_frontend.rewrites.mutable_graph import MutableGraph, get_lowering, make_data_inputs
from minigrad.onnx_frontend.rewrites.patterns import match_pattern
from minigrad.ops.attention import AttentionOptions

_MAX_SCORE_OPS = 8  # from the first MatMul up to the Softmax
_SAFE_SOFTMAX = ("Where", ("IsNaN", "probs"), "zero", "probs")


@dataclass
class _Scores:
    """The matched expression `where(mask, queries @ keys * scale * prod(factors), fill_value) + sum(biases)`."""

    queries: ir.Value
    keys: ir.Value
    scale: float = 1.0
    factors: list[ir.Value] = field(default_factory=list)
    mask: ir.Value | None = None
    invert_mask: bool = False
    fill_value: float = 0.0
    biases: list[ir.Value] = field(default_factory=list)


def fuse_attention(graph: MutableGraph) -> None:
    """Match backward from each MatMul, taken as the one that multiplies the probabilities by the values."""
    for node, call in graph.iterate_nodes("MatMul"):
        (probs, _), (values, _) = call.get_operands()
        probs, safe_softmax = _skip_casts(graph, probs), False
        match = match_pattern(graph, _SAFE_SOFTMAX, probs) if graph.has_user_count(probs, 1) else None
        if match and graph.get_scalar(match["zero"], max_rank=1) == 0:
            probs, safe_softmax = match["probs"], True
        softmax = graph.match_producer(probs, "Softmax")
        if softmax is None or not graph.has_user_count(probs, 2 if safe_softmax else 1):
            continue
        scores = _match_scores(graph, _skip_casts(graph, softmax.get_operands()[0][0]), _MAX_SCORE_OPS)
        if scores is None:
            continue
        queries, query_scale = _split_scale(graph, scores.queries)
        keys, transposed_key_scale = _split_scale(graph, scores.keys)
        if scores.factors and not _is_transposed_matrix(graph, keys):
            continue  # if `keys` is a vector, the scores lack an axis, and the factors would not align with the queries
        keys, keys_transposed = _skip_transpose(graph, keys)
        keys, key_scale = _split_scale(graph, keys)
        options = AttentionOptions(
            scale=scores.scale * query_scale * transposed_key_scale * key_scale,
            fill_value=scores.fill_value,
            softmax=softmax.lowering.function,
            axis=graph.get_parameter(softmax, "axis"),
            invert_mask=scores.invert_mask,
            safe_softmax=safe_softmax,
            keys_transposed=keys_transposed,
            bias_is_zero=bool(scores.biases) and all(_is_zero_bias(graph, bias) for bias in scores.biases),
        )
        queries = _add_binary_nodes(graph, node, "Mul", scale_queries, [queries, *scores.factors])
        bias = _add_binary_nodes(graph, node, "Add", ELEMENTWISE_OPS["Add"], scores.biases) if scores.biases else None
        inputs = make_data_inputs(queries, keys, values, bias, scores.mask)
        graph.replace_node(node, "Attention", fused_attention, inputs, options=options)


def _skip_casts(graph: MutableGraph, value: ir.Value) -> ir.Value:
    """Return `value` from before any casts to floats of at most 32 bits. The fused softmax uses at least float32."""
    while (cast := graph.match_producer(value, "Cast")) and cast.attributes["to"].is_floating_point:
        if not graph.has_user_count(value, 1) or cast.attributes["to"].itemsize > 4:
            break
        value = cast.get_operands()[0][0]
    return value


def _match_scale(graph: MutableGraph, value: ir.Value) -> tuple[ir.Value, float] | None:
    """Return `(x, scale)` if `value` is `x * scale` for a finite, nonzero constant `scale`."""
    if (call := graph.match_producer(value, "Mul", "Div")) is None:
        return None
    (a, _), (b, _) = call.get_operands()
    is_division = graph.match_producer(value, "Div") is not None
    for x, constant in [(a, b)] if is_division else [(a, b), (b, a)]:
        if (scalar := graph.get_scalar(constant, max_rank=1)) and math.isfinite(scalar):
            return x, 1 / scalar if is_division else scalar
    return None


def _split_scale(graph: MutableGraph, value: ir.Value) -> tuple[ir.Value, float]:
    return _match_scale(graph, value) or (value, 1.0)


def _is_transposed_matrix(graph: MutableGraph, keys: ir.Value) -> bool:
    """Return whether a Transpose shows that `keys` has at least two axes. Passes do not know ranks otherwise."""
    transpose = graph.match_producer(keys, "Transpose")
    return len((transpose and graph.get_parameter(transpose, "perm")) or ()) > 1


def _skip_transpose(graph: MutableGraph, keys: ir.Value) -> tuple[ir.Value, bool]:
    """Return `(x, False)` if `keys` is `x.mT`, and otherwise `(keys, True)`. The flag is `keys_transposed`."""
    transpose = graph.match_producer(keys, "Transpose")
    perm = list((transpose and graph.get_parameter(transpose, "perm")) or ())
    if transpose and len(perm) > 1 and [*perm[:-2], perm[-1], perm[-2]] == list(range(len(perm))):
        return transpose.get_operands()[0][0], False
    return keys, True


def _match_scores(graph: MutableGraph, value: ir.Value, max_op_count: int) -> _Scores | None:
    """Match `value` as a MatMul followed by scaling, masking and adding, in that order."""
    call = graph.match_producer(value, "MatMul", "Mul", "Div", "Add", "Where")
    if call is None or not max_op_count or not graph.has_user_count(value, 1):
        return None
    op_type, inputs = graph.producers[value].op_type, [operand for operand, _ in call.get_operands()]
    if op_type == "MatMul":
        return _Scores(inputs[0], inputs[1])
    for scores_index in {"Where": (1, 2), "Div": (0,)}.get(op_type, (0, 1)):
        scores = _match_scores(graph, inputs[scores_index], max_op_count - 1)
        if scores is not None:
            other = inputs[3 - scores_index if op_type == "Where" else 1 - scores_index]
            return scores if _try_append_op(graph, scores, value, other, scores_index) else None
    return None


def _try_append_op(graph: MutableGraph, scores: _Scores, result: ir.Value, other: ir.Value, scores_index: int) -> bool:
    """Add to `scores` the op that computes `result`, and return whether `_Scores` can express it.

    The op's input `scores_index` is the scores so far, and `other` is the operand that it combines them with.
    """
    node = graph.producers[result]
    if node.op_type == "Add":
        scores.biases.append(other)
    elif scores.biases or scores.mask is not None:
        return False
    elif node.op_type == "Where":
        if (fill_value := graph.get_scalar(other, max_rank=1)) is None:
            return False
        scores.mask, scores.invert_mask, scores.fill_value = graph.get_inputs(node)[0], scores_index == 2, fill_value
    elif scaled := _match_scale(graph, result):
        scores.scale *= scaled[1]
    elif node.op_type == "Mul" and (shape := graph.get_weight_shape(other)) is not None and set(shape[-2:]) <= {1}:
        scores.factors.append(other)  # a learned temperature, which can scale the queries instead
    else:
        return False
    return True


def _is_zero_bias(graph: MutableGraph, bias: ir.Value) -> bool:
    """Match `where(mask, 0, ...)` with a constant all-true `mask`, which PyTorch exports for `attn_mask=None`."""
    match = match_pattern(graph, ("Where", [("Expand", "mask"), "mask"], "zero"), bias)
    if not match or graph.get_scalar(match["zero"], max_rank=1) != 0:
        return False
    mask = graph.get_constant(match["mask"])
    return mask is not None and bool(mask.all())


def _add_binary_nodes(
    graph: MutableGraph, anchor: ir.Node, op_type: str, function: TensorFunction, values: list[ir.Value]
) -> ir.Value:
    """Add the nodes that compute `functools.reduce(function, values)`, and return the result."""
    result, *others = values
    for other in others:
        result = graph.add_node(anchor, op_type, Call(get_lowering(function, 1), make_data_inputs(result, other)))
    return result
