"""Indexing, slicing and transposing of traced values. A view only substitutes indices; it copies no data."""

from collections.abc import Sequence
from typing import Any

import torch

from minigrad.fusion.errors import raise_unsupported
from minigrad.fusion.intervals import Interval
from minigrad.fusion.scalar_ops import make_call
from minigrad.fusion.values import (
    UNBOUNDED_LIMIT,
    Value,
    as_value,
    broadcast_dims,
    get_integer_bounds,
    get_static_length,
    make_dims,
    make_orders_distinct,
)
from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.ir import Node, make_cast, make_primitive, make_size
from minigrad.kernels.runtime.address import wrap_dim

MIN_TYPICAL_LENGTH = 32  # bounds the iteration count of one long slice among short ones


def permute(x: Value, *dims: Any) -> Value:
    order = [wrap_dim("permute", d, len(x.dims)) for d in (dims[0] if dims and not isinstance(dims[0], int) else dims)]
    if sorted(order) != list(range(len(x.dims))):
        raise RuntimeError(f"permute: {order} is not a permutation of {len(x.dims)} dimensions")
    return Value(x.node, tuple(x.dims[d] for d in order), x.dtype)


def transpose(x: Value, dim0: int, dim1: int) -> Value:
    a, b = (wrap_dim("transpose", d, max(len(x.dims), 1)) for d in (dim0, dim1))
    return permute(x, [{a: b, b: a}.get(d, d) for d in range(len(x.dims))])


def unsqueeze(x: Value, dim: int) -> Value:
    dim = wrap_dim("unsqueeze", dim, len(x.dims) + 1)
    return Value(x.node, (*x.dims[:dim], None, *x.dims[dim:]), x.dtype)


def squeeze(x: Value, dim: Any = None) -> Value:
    requested_dims = range(len(x.dims)) if dim is None else [dim] if isinstance(dim, int) else dim
    squeezed_dims = [wrap_dim("squeeze", d, max(len(x.dims), 1)) for d in requested_dims]
    if any(axis and axis.args and d in squeezed_dims for d, axis in enumerate(x.dims)):
        raise_unsupported("squeezing a length that differs per item", "Pass the dimensions to squeeze as dim.")
    return Value(x.node, tuple(axis for d, axis in enumerate(x.dims) if axis or d not in squeezed_dims), x.dtype)


def expand(x: Value, *sizes: Any) -> Value:
    target_shape = list(sizes[0] if sizes and not isinstance(sizes[0], int) else sizes)
    source_shape = [1] * (len(target_shape) - len(x.dims)) + x.get_shape()
    if not all(isinstance(n, int) for n in (*target_shape, *source_shape)):
        raise_unsupported("expanding a length that differs per item", "Index with None, and let it broadcast.")
    shape = torch.empty(x.get_shape(), device="meta").expand(target_shape).shape
    dims = broadcast_dims([x, Value(x.node, make_dims(shape), x.dtype)])
    return Value(x.get_node_at(dims), dims, x.dtype)


def build_length(x: Value, dim: int) -> Value:
    """Return the length of dimension `dim` of `x` as a traced Python integer."""
    axis = x.dims[dim]
    length = Value(make_cast(_get_length(axis), torch.int64), (), torch.int64, is_weak=True)
    length.interval = Interval(0, axis.detail.limit if axis else 1, torch.int64)
    return length


def _get_length(axis: Node | None) -> Node:
    return ir.get_axis_length(axis) if axis else make_size(1)


def _make_unchecked_index(key: Any, shift: int = 0) -> Node:
    """Return `key + shift`, for a `key` that is a constant or affine in the item."""
    if isinstance(key, int):
        return make_size(key + shift)
    return ir.make_affine_index(key.affine.item_axis, make_size(key.affine.start + shift), key.affine.step)


def _wrap_negative_index(index: Node, length: Node) -> Node:
    negative = make_primitive("lt", index, ir.make_constant(0, torch.int64))
    return make_primitive("where", negative, make_primitive("add", index, length), index)


def _make_checked_index(key: Any, index: Node, axis: Node | None, dim: int) -> Node:
    """Return the non-negative index for `key`, checked on the host if its bounds are known, else by the kernel."""
    length, bounds = _get_length(axis), get_integer_bounds(key)
    message = f"index {{}} is out of bounds for dimension {dim} with size {{}}"
    if bounds and length.op == "size":
        low, high = bounds
        if low < -length.detail or high >= length.detail:
            raise IndexError(message.format(high if high >= length.detail else low, length.detail))
        if low >= 0 or high < 0:
            return _make_unchecked_index(key, length.detail if high < 0 else 0)
    index, length = make_cast(index, torch.int64), make_cast(length, torch.int64)
    wrapped = _wrap_negative_index(index, length)
    negative = make_primitive("lt", wrapped, ir.make_constant(0, torch.int64))
    out_of_bounds = make_primitive("bitwise_or", negative, make_primitive("ge", wrapped, length))
    return ir.make_check(make_cast(wrapped, None), out_of_bounds, message, index, length)


def _clamp_slice_bound(key: Any, length: Node) -> Node:
    """Wrap a negative slice bound and clamp it to [0, `length`], as Python does."""
    length = make_cast(length, torch.int64)
    bound = make_primitive("minimum", _wrap_negative_index(make_cast(as_value(key).node, torch.int64), length), length)
    return make_cast(make_primitive("maximum", bound, ir.make_constant(0, torch.int64)), None)


def _build_slice(key: slice, axis: Node | None, item_count: int) -> tuple[Node | None, Node]:
    """Return the slice's axis, and the index on `axis` of each of its elements."""
    length, (order, limit, typical) = _get_length(axis), axis.detail if axis else (0, 1, 0)
    step = 1 if key.step is None else key.step
    if not isinstance(step, int):
        raise_unsupported("a slice whose step is computed", "Use a Python integer as the step.")
    if step < 1:
        raise ValueError("step must be greater than zero")
    start, stop = key.start or 0, limit if key.stop is None else key.stop
    if any(isinstance(end, Value) and end.dims for end in (start, stop)):
        raise TypeError("the start and stop of a slice must be integers or 0-d tensors")
    if start == 0 and step == 1 and isinstance(stop, int) and stop >= limit:
        return axis, axis or make_size(0)
    if length.op == "size" and isinstance(start, int) and isinstance(stop, int):
        start, stop, _ = slice(start, stop).indices(limit)
    count, bounds = get_static_length(start, stop, step), [get_integer_bounds(start), get_integer_bounds(stop)]
    if length.op == "size" and count is not None and all(end and 0 <= end[0] <= end[1] <= limit for end in bounds):
        new_axis = None if count == 1 else ir.make_axis(order, max(count, 0))
        return new_axis, ir.make_affine_index(new_axis or make_size(0), _make_unchecked_index(start), step)
    first_index = make_size(0) if start == 0 else _clamp_slice_bound(start, length)
    end_index = length if key.stop is None else _clamp_slice_bound(stop, length)
    extent = make_primitive("maximum", make_primitive("sub", end_index, first_index), make_size(0))
    if step > 1:
        extent = make_primitive("div", make_primitive("add", extent, make_size(step - 1)), make_size(step))
    # Estimate the length: slices whose start varies usually partition the dimension, and prefixes average half of it.
    is_partition = first_index.axes and limit >= item_count
    typical = typical or max(limit // (item_count if is_partition else 2), min(limit, MIN_TYPICAL_LENGTH), 1)
    new_axis = ir.make_axis(order, limit, typical, extent)
    return new_axis, ir.make_affine_index(new_axis, first_index, step)


def _check_index(key: Any) -> None:
    if isinstance(key, Value) and key.dtype in (torch.bool, torch.uint8):
        raise_unsupported("indexing by a mask", "Write torch.where(mask, x, 0) and reduce that.")
    if isinstance(key, Value) and key.dtype.is_floating_point:
        raise IndexError(f"an index must be an integer, got {key.dtype}")
    if isinstance(key, Value) and any(axis and axis.detail.limit == UNBOUNDED_LIMIT for axis in key.dims):
        raise_unsupported("indexing by an arange whose length differs per item", "Write it as a slice: x[start:stop].")
    if not isinstance(key, Value) and type(key) is not int:
        raise_unsupported(f"indexing by a {type(key).__name__}", "Use integers, slices and integer tensors.")


def build_index(x: Value, keys: Any) -> Value:
    """Return `x[keys]`, with PyTorch's rules for basic and advanced indexing."""
    keys = list(keys) if isinstance(keys, tuple) else [keys]
    unindexed_count = len(x.dims) - sum(key is not None and key is not ... for key in keys)
    if unindexed_count < 0:
        raise IndexError(f"too many indices for tensor of dimension {len(x.dims)}")
    ellipsis_index = next((k for k, key in enumerate(keys) if key is ...), len(keys))
    keys[ellipsis_index : ellipsis_index + 1] = [slice(None)] * unindexed_count
    parts = [part for key in keys for part in ((key.start, key.stop) if isinstance(key, slice) else (key,))]
    for part in parts:
        if part is not None:
            _check_index(part)
    item_count = ir.count_elements(
        a for a in ir.collect_axes(p.node for p in parts if isinstance(p, Value)) if a.detail.order < 0
    )

    tensor_keys = [key for key in keys if isinstance(key, Value) and key.dims]
    dims: list[Node | None] = []
    tensor_key_dims: list[int] = []  # for each tensor key, the number of `dims` before it
    # For each dimension of `x`: an integer or tensor key and None, or a slice's index node and its entry in `dims`.
    sources: list[tuple[Any, int | None]] = []
    for key in keys:
        if key is None:
            dims.append(None)
        elif isinstance(key, slice):
            new_axis, slice_index = _build_slice(key, x.dims[len(sources)], item_count)
            sources.append((slice_index, len(dims)))
            dims.append(new_axis)
        else:
            tensor_key_dims += [len(dims)] * (key in tensor_keys)
            sources.append((key, None))
    # The broadcast dimensions of adjacent tensor keys replace those keys. If the keys are not adjacent, they go first.
    index_dims = broadcast_dims(tensor_keys) if tensor_keys else ()
    insert_dim = tensor_key_dims[0] if len(set(tensor_key_dims)) == 1 else 0
    slice_dims = list(make_orders_distinct([*dims[:insert_dim], *index_dims, *dims[insert_dim:]]))
    result_dims, index_dims = tuple(slice_dims), tuple(slice_dims[insert_dim : insert_dim + len(index_dims)])
    del slice_dims[insert_dim : insert_dim + len(index_dims)]
    indices = [
        _make_checked_index(key, as_value(key).get_node_at(index_dims), x.dims[d], d)
        if slice_dim is None
        else _replace_axis(key, dims[slice_dim], slice_dims[slice_dim])
        for d, (key, slice_dim) in enumerate(sources)
    ]
    unused_indices = [index for index, axis in zip(indices, x.dims, strict=True) if not axis]
    return Value(_attach_index_checks(x.get_node_at(indices), unused_indices), result_dims, x.dtype)


def _replace_axis(index: Node, old_axis: Node | None, new_axis: Node | None) -> Node:
    return ir.substitute_axes(index, {old_axis: new_axis}) if old_axis and new_axis else index


def _attach_index_checks(node: Node, unused_indices: Sequence[Node]) -> Node:
    """Make `node` depend on the checks of indices into dimensions of size 1, which no load uses."""
    for index in unused_indices:
        if index.op == "check":
            is_zero = make_primitive("eq", index, make_size(0))
            node = make_call(torch.where, is_zero, node, ir.make_constant(0, node.dtype or torch.int64))
    return node
