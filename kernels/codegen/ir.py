"""The intermediate representation of fused functions: a DAG of scalar expressions over loop axes.

A node is a scalar that may vary along axes. It has no shape: a transpose or a slice only changes the indices of loads,
so no view is materialized. Nodes are interned, so equal expressions are one object. This module does not import Triton.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from minigrad.kernels.runtime.locks import create_lock

ITEM_ORDER = -1  # the `AxisInfo.order` of the axis that `sapply` maps over, which is outermost


class Node:
    """A scalar expression. Create one with the `make_*` functions.

    | op                    | args                         | detail                      |
    |-----------------------|------------------------------|-----------------------------|
    | "axis"                | its length, if ragged        | `AxisInfo`                  |
    | "size"                |                              | the integer                 |
    | "constant"            |                              | the `repr` of the value     |
    | "number"              |                              | the index among the numbers |
    | "load"                | one index per dimension      | the buffer index            |
    | "affine"              | index, start                 | the step                    |
    | "check"               | result, failed, value, bound | the message                 |
    | "reduce"              | body, reduced axes           | (reduction, is_outermost)   |
    | a key of `PRIMITIVES` | operands                     | None                        |

    Attributes:
        dtype: the type in registers, so never a 16-bit float. None denotes the kernel's `OFFSET_DTYPE`.
        axes: the axes along which the value varies.
    """

    __slots__ = ("__weakref__", "args", "axes", "detail", "dtype", "op")
    op: str
    args: tuple["Node", ...]
    detail: Any
    dtype: torch.dtype | None
    axes: frozenset["Node"]


class AxisInfo(NamedTuple):
    """The `detail` of an axis. An axis is *ragged* if its length depends on data; that length is its argument."""

    order: int  # the nesting depth, lowest outermost; the axes of one node have distinct orders
    limit: int  # the length, or its upper bound if the axis is ragged
    typical: int = 0  # if nonzero, the length to choose the block size for, instead of `limit`


class Write(NamedTuple):
    """Adds `value` to the element at `indices`, for every point on the axes of `indices`."""

    indices: tuple[Node, ...]
    value: Node


class Result(NamedTuple):
    """An output tensor: zeros plus the sum of `writes`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    writes: tuple[Write, ...]


_interned_nodes: WeakValueDictionary[Any, Node] = WeakValueDictionary()
_lock = create_lock()


def make_node(op: str, args: Iterable[Node] = (), detail: Any = None, dtype: torch.dtype | None = None) -> Node:
    """Return the unique node with these fields."""
    args = tuple(args)
    with _lock:
        node = _interned_nodes.get(key := (op, args, detail, dtype))
        if node is None:
            _interned_nodes[key] = node = Node()
            node.op, node.args, node.detail, node.dtype = key
            reduced_axes = set(args[1:] if op == "reduce" else ())
            node.axes = collect_axes(args) - reduced_axes | ({node} if op == "axis" else set())
    return node


def collect_axes(nodes: Iterable[Node]) -> frozenset[Node]:
    """Return the axes along which any of `nodes` varies."""
    return frozenset().union(*[node.axes for node in nodes])


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for floating-point dtypes of fewer bits, and otherwise `dtype`."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def make_axis(order: int, limit: int, typical: int = 0, length: Node | None = None) -> Node:
    """Return a loop variable, which is ragged if it has a `length`. See `AxisInfo` for the other arguments."""
    return make_node("axis", [length] if length else [], AxisInfo(order, limit, typical))


def assign_unused_order(axis: Node, other_axes: Iterable[Node]) -> Node:
    """Return `axis`, with its order increased until it differs from those of `other_axes`."""
    order, used_orders = axis.detail.order, {other.detail.order for other in other_axes}
    while order in used_orders:
        order += 1
    return make_node("axis", axis.args, axis.detail._replace(order=order))


def sort_axes(axes: Iterable[Node]) -> list[Node]:
    """Return `axes`, outermost first."""
    return sorted(axes, key=lambda axis: axis.detail)


def has_ragged_axis(axes: Iterable[Node]) -> bool:
    """Return whether the length of any of `axes` depends on data."""
    return any(axis.args for axis in axes)


def count_elements(axes: Iterable[Node]) -> int:
    """Return the product of the limits of `axes`."""
    return math.prod([axis.detail.limit for axis in axes])


def make_size(value: int) -> Node:
    """Return an index or length that is known on the host. Kernels receive it as a run-time argument."""
    return make_node("size", (), value)


def get_axis_length(axis: Node) -> Node:
    """Return the length of `axis` as a node."""
    return axis.args[0] if axis.args else make_size(axis.detail.limit)


def make_constant(value: float, dtype: torch.dtype) -> Node:
    """Return a constant. It is stored as text, so that interning distinguishes -0.0 from 0.0 and equates NaNs."""
    return make_node("constant", (), repr(float(value) if dtype.is_floating_point else int(value)), dtype)


def make_number(number_index: int, dtype: torch.dtype) -> Node:
    """Return one of the Python numbers that each call passes."""
    return make_node("number", (), number_index, dtype)


def make_load(buffer_index: int, indices: Iterable[Node], dtype: torch.dtype) -> Node:
    """Return the element at `indices` of a buffer that stores `dtype`."""
    return make_node("load", indices, buffer_index, get_compute_dtype(dtype))


def make_cast(x: Node, dtype: torch.dtype | None) -> Node:
    """Return `x` converted to `dtype`."""
    if x.dtype == dtype:
        return x
    return make_node("nonzero" if dtype == torch.bool else "cast", [x], None, dtype)


def make_primitive(op: str, *args: Node) -> Node:
    """Return a comparison, or a primitive whose result has the dtype of its last operand."""
    return make_node(op, args, None, torch.bool if op in ("eq", "ne", "lt", "le", "gt", "ge") else args[-1].dtype)


def make_affine_index(index: Node, start: Node, step: int = 1) -> Node:
    """Return `start + step * index`, in a canonical form from which injectivity and contiguity can be read."""
    if index.op == "affine":
        return make_affine_index(index.args[0], make_affine_index(index.args[1], start, step), step * index.detail)
    if index.op == start.op == "size":
        return make_size(start.detail + step * index.detail)
    if step == 1 and make_size(0) in (index, start):
        return index if start is make_size(0) else start
    return make_node("affine", (index, start), step)


def get_base_index(index: Node) -> Node:
    """Return the index that an affine node scales, or `index` itself if it is not affine."""
    return index.args[0] if index.op == "affine" else index


def make_check(result: Node, failed: Node, message: str, value: Node, bound: Node) -> Node:
    """Return `result`, except where `failed` holds: there it is 0, and `message.format(value, bound)` is reported."""
    return make_node("check", (result, failed, value, bound), message)


def make_reduce(reduction: str, body: Node, axes: Iterable[Node]) -> Node:
    """Return the "sum", "max" or "min" of `body` over `axes`.

    The node records whether its first axis is outside all the remaining axes, as in a sum over a batch.
    """
    reduced_axes = sort_axes(axes)
    if not reduced_axes:
        return body
    remaining_axes = collect_axes([body, *reduced_axes]).difference(reduced_axes)
    is_outermost = all(axis.detail.order > reduced_axes[0].detail.order for axis in remaining_axes)
    return make_node("reduce", (body, *reduced_axes), (reduction, is_outermost), body.dtype)


def traverse_postorder(roots: Iterable[Node], skip: Callable[[Node], bool] = lambda node: False) -> Iterator[Node]:
    """Yield each node once, after its arguments. Nodes that satisfy `skip` are neither yielded nor expanded."""
    visited, stack = set(), [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            yield node
        elif node not in visited and not skip(node):
            visited.add(node)
            stack.append((node, True))
            stack += [(arg, False) for arg in reversed(node.args)]


def collect_reduced_axes(roots: Iterable[Node]) -> set[Node]:
    """Return the axes of every reduction that `roots` depend on."""
    return {axis for node in traverse_postorder(roots) if node.op == "reduce" for axis in node.args[1:]}


def replace_args(node: Node, args: Sequence[Node]) -> Node:
    """Return `node` with the arguments `args`."""
    if tuple(args) == node.args:
        return node
    if node.op == "affine":
        return make_affine_index(args[0], args[1], node.detail)
    return make_node(node.op, args, node.detail, node.dtype)


def rewrite_nodes(
    roots: Sequence[Node], replacements: dict[Node, Node], transform: Callable[[Node], Node] = lambda node: node
) -> list[Node]:
    """Rewrite the graph bottom-up and return the new roots.

    Args:
        roots: the outputs of the graph.
        replacements: nodes to replace directly. Every other visited node is added, so it also serves as a memo.
        transform: applied to each other node, after its arguments have been rewritten.
    """
    for node in traverse_postorder(roots, replacements.__contains__):
        replacements[node] = transform(replace_args(node, [replacements[arg] for arg in node.args]))
    return [replacements[root] for root in roots]


def replace_outermost(
    roots: Sequence[Node], predicate: Callable[[Node], bool], transform: Callable[[Node], Node]
) -> list[Node]:
    """Apply `transform` to the nodes nearest to `roots` that satisfy `predicate`, and return the new roots."""
    candidates = [*roots, *(arg for node in traverse_postorder(roots, predicate) for arg in node.args)]
    return rewrite_nodes(roots, {node: transform(node) for node in candidates if predicate(node)})


def substitute_axes(
    root: Node, index_by_axis: Mapping[Node, Node], _memo: dict[Any, dict[Node, Node]] | None = None
) -> Node:
    """Return `root` with each axis in `index_by_axis` replaced by its index, which must stay within the axis's range.

    The substitution avoids capture: a reduction's own axes get new orders where they would collide with free ones.
    """
    index_by_axis = {axis: index for axis, index in index_by_axis.items() if axis is not index}
    memo = {} if _memo is None else _memo
    results = memo.setdefault(frozenset(index_by_axis.items()), dict(index_by_axis))
    for node in traverse_postorder([root], lambda node: node in results or node.axes.isdisjoint(index_by_axis)):
        if node.op != "reduce":
            results[node] = replace_args(node, [results.get(arg, arg) for arg in node.args])
            continue
        body_indices = {axis: index for axis, index in index_by_axis.items() if axis not in node.args[1:]}
        used_axes = set(collect_axes([substitute_axes(axis, body_indices, memo) for axis in node.axes]))
        reduced_axes = []
        for old in node.args[1:]:
            # Renaming a reduced axis like the free one keeps `x` and the `x` inside `x.sum()` a single node.
            new = index_by_axis.get(old, old)
            if new is old or new.op != "axis" or (new.args, new.detail.limit) != (old.args, old.detail.limit):
                new = substitute_axes(old, body_indices, memo)
            body_indices[old] = new = assign_unused_order(new, used_axes)
            used_axes.add(new)
            reduced_axes.append(new)
        results[node] = replace_args(node, [substitute_axes(node.args[0], body_indices, memo), *reduced_axes])
    return results.get(root, root)
