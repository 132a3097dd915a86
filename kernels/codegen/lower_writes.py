"""The lowering of a `Result`'s writes to steps. Injective writes become stores, and others deterministic scatters."""

import math
from collections.abc import Sequence
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.ir import Node, Result, Write, make_cast, make_primitive, make_size
from minigrad.kernels.codegen.schedule import Schedule
from minigrad.kernels.codegen.tiling import collect_loads, sort_by_stride
from minigrad.kernels.indexing import gather_reduce, scatter
from minigrad.kernels.indexing.edges import EdgeList
from minigrad.kernels.runtime.launch import TensorLayout, cdiv, next_power_of_two
from minigrad.kernels.runtime.private import compute_ordered_strides

MAX_COLUMN_PADDING = 4  # a slice is scattered as a zero-padded row if the row is at most this many times its limit
SCAN_WIDTH = 1024  # the row length of the two-level cumulative maximum


def lower_result(schedule: Schedule, result: Result, preserves_layout: bool) -> int:
    """Add the steps that compute `result` to `schedule`, and return the index of its buffer.

    With `preserves_layout`, the buffer has the dimension order of an input, as `torch.preserve_format` gives.
    """
    shape, accumulator_dtype = result.shape, ir.get_compute_dtype(result.dtype)
    groups: list[list[Write]] = []  # each holds disjoint injective writes, which can share a buffer
    scattered_buffers = []
    for write in result.writes if math.prod(shape) else ():
        (value,) = ir.rewrite_nodes([write.value], {}, partial(_stabilize_extremum_test, schedule))
        write = write._replace(value=value)
        write = write if _is_injective(write) else _transpose_ragged_write(schedule, shape, write) or write
        if not _is_injective(write):
            scattered_buffers.append(_lower_to_scatter(schedule, shape, write))
        elif group := next((group for group in groups if all(_are_disjoint(write, other) for other in group)), None):
            group.append(write)
        else:
            groups.append([write])
    if not groups and len(scattered_buffers) == 1 and accumulator_dtype == result.dtype:
        return scattered_buffers[0]
    if len(groups) > 1 or scattered_buffers:
        buffers = [_lower_to_stores(schedule, shape, accumulator_dtype, group, preserves_layout) for group in groups]
        axes = tuple(ir.make_axis(d, size) for d, size in enumerate(shape))
        terms = [schedule.make_load(i, axes) for i in scattered_buffers + buffers]
        groups = [[Write(axes, reduce(partial(make_primitive, "add"), terms))]]
    return _lower_to_stores(schedule, shape, result.dtype, groups[0] if groups else [], preserves_layout)


def _stabilize_extremum_test(schedule: Schedule, node: Node) -> Node:
    """Keep `x == x.max()` exact if its sides run in different kernels, which may round the sums in `x` differently."""
    for body, extremum in (node.args, node.args[::-1]) if node.op == "eq" else ():
        if extremum.op == "reduce" and extremum.args[0] is body:
            body = _make_sums_reproducible(schedule, body)
            return make_primitive("eq", body, ir.replace_args(extremum, [body, *extremum.args[1:]]))
    return node


def _make_sums_reproducible(schedule: Schedule, root: Node) -> Node:
    """Materialize each floating-point sum in `root` or, if it varies along a ragged axis, make it sequential."""

    def is_floating_point_sum(node: Node) -> bool:
        return node.op == "reduce" and node.detail[0] == "sum" and bool(node.dtype and node.dtype.is_floating_point)

    def rewrite_sum(node: Node) -> Node:
        if not ir.has_ragged_axis(node.axes):
            return schedule.materialize_node(node)
        body, *axes = node.args
        sequential_axes = {axis: ir.make_node("axis", axis.args, axis.detail._replace(typical=1)) for axis in axes}
        body = ir.substitute_axes(_make_sums_reproducible(schedule, body), sequential_axes)
        return ir.replace_args(node, [body, *sequential_axes.values()])

    return ir.replace_outermost([root], is_floating_point_sum, rewrite_sum)[0]


def _lower_to_stores(
    schedule: Schedule, shape: Sequence[int], dtype: torch.dtype, writes: Sequence[Write], preserves_layout: bool
) -> int:
    """Store disjoint injective `writes` in a new buffer, and return its index."""
    dense_writes = [write for write in writes if _covers_shape(write.indices, shape)]
    strides = None
    if dense_writes and preserves_layout:
        (indices, value), dim_order = dense_writes[0], list(range(len(shape)))
        axes = sort_by_stride(ir.collect_axes(indices), collect_loads([value], schedule.layouts))
        varying_dims = [d for d in dim_order if indices[d] in axes]
        for d, axis in zip(varying_dims, axes, strict=True):
            dim_order[d] = indices.index(axis)
        strides = compute_ordered_strides(shape, dim_order)
    buffer_index = schedule.add_buffer(shape, dtype, strides, zeroed=not dense_writes)
    for write in writes:
        schedule.add_store(buffer_index, *write)
    return buffer_index


def _covers_shape(indices: Sequence[Node], shape: Sequence[int]) -> bool:
    """Return whether `indices` visit every element of `shape` exactly once."""
    is_full = [i.op == "axis" and not i.args and i.detail.limit == n for i, n in zip(indices, shape, strict=True)]
    has_distinct_axes = len(ir.collect_axes(indices)) == sum(is_full)
    return has_distinct_axes and all(full or n == 1 for full, n in zip(is_full, shape, strict=True))


def _is_injective(write: Write) -> bool:
    """Return whether the written element determines the coordinate on every axis."""
    determined: set[Node] = set()
    for _ in write.indices:
        for index in write.indices:
            if (axis := ir.get_base_index(index)).op == "axis" and index.axes - {axis} <= determined:
                determined.add(axis)
    return determined == ir.collect_axes(write.indices)


def _are_disjoint(a: Write, b: Write) -> bool:
    return any(i.op == j.op == "size" and i is not j for i, j in zip(a.indices, b.indices, strict=True))


def _lower_to_scatter(schedule: Schedule, shape: Sequence[int], write: Write) -> int:
    """Lower `write` to a scatter-add of rows, and return the index of its output buffer.

    A dimension is a column if it is indexed by an axis that no other dimension uses. The others form the row index.
    """
    (indices, value), dtype = write, write.value.dtype
    assert dtype
    column_dims = [
        d
        for d, axis in enumerate(map(ir.get_base_index, indices))
        if axis.op == "axis"
        and axis.detail.order != ir.ITEM_ORDER
        and axis.detail.limit * MAX_COLUMN_PADDING >= shape[d]
        and sum(axis in index.axes for index in indices) == 1
    ]
    row_dims = [d for d in range(len(shape)) if d not in column_dims]
    update_axes = ir.sort_axes(ir.collect_axes(indices).difference(ir.get_base_index(indices[d]) for d in column_dims))
    row_index = make_size(0)
    for d in row_dims:
        row_index = ir.make_affine_index(row_index, indices[d], shape[d])
    row_count, row_shape = math.prod(shape[d] for d in row_dims), [shape[d] for d in column_dims]
    index_buffer = schedule.store_in_new_buffer(_cast_index(row_index, row_count), update_axes)
    strides = compute_ordered_strides(shape, row_dims + column_dims)
    layout = TensorLayout(shape, strides, dtype, schedule.device)
    update_indices = (*update_axes, *(indices[d] for d in column_dims))
    updates_shape = [axis.detail.limit for axis in update_axes] + row_shape
    is_dense = _covers_shape(update_indices, updates_shape)

    def view_as_result(rows: Tensor) -> list[Tensor]:
        return [rows if (rows.shape, rows.stride()) == (shape, strides) else rows.as_strided(shape, strides)]

    def call_gather_reduce(x: Tensor, src: Tensor, dst: Tensor, weight: Tensor | None = None) -> list[Tensor]:
        weight, edges = None if weight is None else weight.view(-1), EdgeList(src.view(-1), dst.view(-1))
        return view_as_result(gather_reduce.launch_gather_reduce(x, weight, edges, row_count, "add", dtype))

    def call_scatter(updates: Tensor, index: Tensor) -> list[Tensor]:
        return view_as_result(
            scatter.launch_scatter(None, updates, index, None, (row_count, *row_shape), "gather_rows", 0, "add")
        )

    # If each update is a scaled row of a matrix, `gather_reduce` avoids materializing the updates.
    if is_dense and len(column_dims) == 1 and (match := _match_scaled_row(value, update_indices[-1])):
        load, weight = match
        source_shape = schedule.layouts[load.detail].shape
        if source_shape[1] == row_shape[0]:
            source_buffer = schedule.store_in_new_buffer(_cast_index(load.args[0], source_shape[0]), update_axes)
            weight_buffers = [schedule.store_in_new_buffer(weight, update_axes)] if weight else []
            input_buffers = [load.detail, source_buffer, index_buffer, *weight_buffers]
            return schedule.add_call(call_gather_reduce, input_buffers, layout)[0]

    updates_buffer = schedule.add_buffer(updates_shape, dtype, zeroed=not is_dense)
    schedule.add_store(updates_buffer, update_indices, value)
    return schedule.add_call(call_scatter, [updates_buffer, index_buffer], layout)[0]


def _cast_index(index: Node, bound: int) -> Node:
    return make_cast(index, torch.int32 if bound < 2**31 else torch.int64)


def _match_scaled_row(value: Node, column: Node) -> tuple[Node, Node | None] | None:
    """Match `matrix[row, column] * weight`, where only `column` varies along its axis. Return the load and `weight`."""
    factors = []
    while value.op == "mul" and sum(column in arg.axes for arg in value.args) == 1:
        factor, value = sorted(value.args, key=lambda arg: column in arg.axes)
        factors.append(factor)
    if value.op != "load" or value.args[1:] != (column,) or column in value.args[0].axes:
        return None
    return value, reduce(partial(make_primitive, "mul"), factors) if factors else None


def _transpose_ragged_write(schedule: Schedule, shape: Sequence[int], write: Write) -> Write | None:
    """Turn a write through each item's slice, as in `v[ptr[i]:ptr[i + 1]]`, into one write per position of `v`.

    The new value is a sum over the items whose slices contain the position. So slices may overlap, and the host never
    needs their total length. Returns None if the written elements depend on the item in any other way.
    """
    axes = ir.collect_axes(write.indices)
    ragged_axes = [axis for axis in axes if axis.args]
    item_axes = [axis for axis in axes if axis.detail.order == ir.ITEM_ORDER]
    if len(ragged_axes) != 1 or not item_axes:
        return None
    (slice_axis,), (item,) = ragged_axes, item_axes
    loads = collect_loads(write.indices, schedule.layouts)
    accesses = [(write.indices, shape), *((load.indices, load.layout.shape) for load in loads)]
    slices = [(i, n) for access in accesses for i, n in zip(*access, strict=True) if ir.get_base_index(i) is slice_axis]
    if not slices:
        return None
    slice_index, dim_size = slices[0]
    if slice_index is not slice_axis and slice_index.detail != 1:  # the slice has a step
        return None
    position = ir.make_axis(slice_axis.detail.order, dim_size)
    indices = ir.rewrite_nodes(write.indices, {slice_index: position})
    if item in ir.collect_axes(indices):
        return None

    # An empty slice becomes [dim_size, 0), which sorts last and overlaps no position.
    start, length = make_size(0) if slice_index is slice_axis else slice_index.args[1], slice_axis.args[0]
    is_nonempty = make_primitive("gt", length, make_size(0))
    starts, ends = (
        schedule.store_in_new_buffer(
            _cast_index(make_primitive("where", is_nonempty, endpoint, make_size(default)), dim_size + 1), [item]
        )
        for endpoint, default in ((start, dim_size), (make_primitive("add", start, length), 0))
    )
    item_count = item.detail.limit
    bucket_size = next_power_of_two(dim_size // item_count)
    bucket_count = cdiv(dim_size, bucket_size)
    outputs = [TensorLayout((n,), (1,), torch.int64, schedule.device) for n in (item_count, bucket_count, bucket_count)]
    sorted_items, range_starts, range_lengths = schedule.add_call(
        partial(_find_candidate_items, dim_size, bucket_size), [starts, ends], *outputs
    )

    def load_index(buffer_index: int, index: Node) -> Node:
        return make_cast(schedule.make_load(buffer_index, [index]), None)

    bucket = make_primitive("div", position, make_size(bucket_size))
    candidate_axis = ir.make_axis(0, item_count, cdiv(item_count, max(dim_size, 1)), load_index(range_lengths, bucket))
    candidate_axis = ir.assign_unused_order(candidate_axis, axes)
    candidate = load_index(sorted_items, ir.make_affine_index(candidate_axis, load_index(range_starts, bucket)))
    first, last = load_index(starts, candidate), make_primitive("sub", load_index(ends, candidate), make_size(1))
    clamped = make_primitive("minimum", make_primitive("maximum", position, first), last)
    # A reduction over an item's whole slice is materialized, so that it is not recomputed for every position.
    (value,) = ir.replace_outermost(
        [write.value], lambda node: node.op == "reduce" and slice_axis not in node.axes, schedule.materialize_node
    )
    value = ir.substitute_axes(value, {item: candidate, slice_axis: make_primitive("sub", clamped, first)})
    assert value.dtype
    term = make_primitive("where", make_primitive("eq", clamped, position), value, ir.make_constant(0, value.dtype))
    return Write(tuple(indices), ir.make_reduce("sum", term, [candidate_axis]))


def _find_candidate_items(dim_size: int, bucket_size: int, starts: Tensor, ends: Tensor) -> list[Tensor]:
    """Sort the slices `[starts, ends)` by start, and find those that may overlap each `bucket_size` positions.

    Returns:
        The sorted item indices and, for each bucket, the start and the length of a range of them that includes every
        item that overlaps the bucket.
    """
    starts, order = starts.sort(stable=True)
    # The cumulative maximum has two levels, because PyTorch scans a single row with a single thread block.
    max_ends = F.pad(ends[order], (0, -len(order) % SCAN_WIDTH)).view(-1, SCAN_WIDTH).cummax(1).values
    max_ends = max_ends.maximum(F.pad(max_ends[:, -1].cummax(0).values, (1, -1))[:, None]).view(-1)[: len(order)]
    edges = torch.arange(0, dim_size + bucket_size, bucket_size, device=order.device)
    edges = edges.clamp(max=dim_size).to(starts.dtype)
    range_starts = torch.searchsorted(max_ends, edges[:-1], right=True)
    return [order, range_starts, (torch.searchsorted(starts, edges[1:]) - range_starts).clamp(min=0)]
