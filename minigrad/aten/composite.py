"""The reference implementation of each primitive, in PyTorch ops that autograd and `torch.func` differentiate.

It keeps the kernels' guarantees on any device: every sum runs in a fixed order, and 16-bit floats are upcast first, so
that the sums in autograd's backward pass run in float32 too.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minigrad.core.dtypes import upcast
from minigrad.core.private import is_functorch_active
from minigrad.kernels.indexing.edges import EdgeList
from minigrad.kernels.runtime.address import (
    INDEX_RULES,
    Address,
    IndexForm,
    check_index_bounds,
    check_offsets,
    check_values_shape,
    resolve_address,
)

# The bounds check reads the index on the host, which neither vmap nor a tracer allows, so it is a registered op.
torch.library.define("minigrad::checked_index", "(Tensor index, str op, int[] axes, SymInt[] bounds) -> Tensor")


@torch.library.impl("minigrad::checked_index", "default")
def _compute_checked_index(index: Tensor, op_name: str, axes: list[int], bounds: list[int]) -> Tensor:
    check_index_bounds(op_name, index, axes, bounds)
    return index.to(torch.int64, memory_format=torch.contiguous_format, copy=True)


@torch.library.register_fake("minigrad::checked_index")
def _create_fake_checked_index(index: Tensor, *_: Any) -> Tensor:
    return index.new_empty(index.shape, dtype=torch.int64)


@torch.library.register_vmap("minigrad::checked_index")
def _vmap_checked_index(_: Any, in_dims: Sequence[Any], index: Tensor, *options: Any) -> tuple[Tensor, int]:
    return torch.ops.minigrad.checked_index(index.movedim(in_dims[0], 0), *options), 0


def check_index(index: Tensor, address: Address) -> Tensor:
    """Return a contiguous int64 copy of `index`, or raise `IndexError` if an entry is out of bounds."""
    return torch.ops.minigrad.checked_index(index, address.op_name, address.axes, address.bounds)


def _linearize_index(address: Address, shape: Sequence[int], index: Tensor) -> tuple[list[int], int, Tensor]:
    """Restate a call as indexing along one dimension. Return the data's new shape, that dimension, and a 1-d index."""
    form, wrap_negative = INDEX_RULES[address.op_name]
    index = check_index(index, address)
    components = index.unbind(-1) if form is IndexForm.TUPLE else (index,)
    if wrap_negative:
        components = tuple(c + (c < 0) * bound for c, bound in zip(components, address.bounds, strict=True))
    if form is IndexForm.AXIS:
        return list(shape), address.axes[0], components[0].reshape(-1)
    merged_dim_count = address.axes[-1] + 1 if form is IndexForm.TUPLE else len(shape)
    rows = torch.zeros_like(components[0])
    for dim in range(merged_dim_count):
        if dim in address.axes:
            coordinate = components[dim - address.axes[0]]
        else:
            coordinate = torch.arange(rows.shape[dim], device=rows.device).view(-1, *[1] * (rows.ndim - dim - 1))
        rows = rows * shape[dim] + coordinate
    return [math.prod(shape[:merged_dim_count]), *shape[merged_dim_count:]], 0, rows.reshape(-1)


# The `id` of each live storage that holds an index of the reference. `accelerate` leaves ops on these to PyTorch. The
# key is the storage, since autograd's backward pass sees other tensor objects with the same memory.
_reference_storage_ids: set[int] = set()


def _mark_reference_index(index: Tensor) -> None:
    if torch.compiler.is_compiling():
        return
    storage = torch.func.debug_unwrap(index).untyped_storage()
    if id(storage) not in _reference_storage_ids:
        _reference_storage_ids.add(id(storage))
        weakref.finalize(storage, _reference_storage_ids.discard, id(storage))


def is_reference_index(index: Tensor) -> bool:
    """Return whether the reference implementation created `index`."""
    return id(index.untyped_storage()) in _reference_storage_ids if _reference_storage_ids else False


def add_rows(table: Tensor, dim: int, rows: Tensor, updates: Tensor) -> Tensor:
    """`index_add` in a fixed order, which PyTorch's `index_add` has only on the CPU, and `index_put` only on a GPU."""
    _mark_reference_index(rows)
    if table.is_cpu:
        return table.index_add(dim, rows, updates)
    return table.movedim(dim, 0).index_put((rows,), updates.movedim(dim, 0), accumulate=True).movedim(0, dim)


def _select_rows(table: Tensor, dim: int, rows: Tensor) -> Tensor:
    """`index_select`, as the op whose gradient is that of `add_rows` for the device."""
    _mark_reference_index(rows)
    return table.index_select(dim, rows) if table.is_cpu else table[(slice(None),) * dim + (rows,)]


def _align_to_dim(per_row: Tensor, dim: int, rank: int) -> Tensor:
    """Reshape a vector to broadcast along `dim` of a tensor with `rank` dimensions."""
    return per_row.reshape(per_row.shape[0], *[1] * (rank - dim - 1))


def _count_rows(rows: Tensor, size: int) -> Tensor:
    return rows.new_zeros(size).index_add(0, rows, torch.ones_like(rows))


def _overwrite_rows(table: Tensor, dim: int, rows: Tensor, updates: Tensor) -> Tensor:
    if rows.shape[0] == 0:
        return torch.cat([table, updates], dim)
    positions = torch.arange(rows.shape[0], device=rows.device)
    last_writer = rows.new_full((table.shape[dim],), -1).scatter_reduce(0, rows, positions, "amax")
    is_written = _align_to_dim(last_writer >= 0, dim, table.ndim)
    return torch.where(is_written, _select_rows(updates, dim, last_writer.clamp(min=0)), table)


def _multiply_rows(table: Tensor, dim: int, rows: Tensor, updates: Tensor) -> Tensor:
    """A segmented scan over sorted rows. Its order is fixed and it never divides, so derivatives hold at zeros."""
    rows, order = rows.sort(stable=True)
    products = _select_rows(updates, dim, order)
    positions = torch.arange(rows.shape[0], device=rows.device)
    distance = 1
    while distance < rows.shape[0]:
        same_segment = (positions >= distance) & (rows.roll(distance) == rows)
        if not is_functorch_active() and not rows.is_meta and not same_segment.any():
            break
        products = products * products.roll(distance, dim).masked_fill(~_align_to_dim(same_segment, dim, table.ndim), 1)
        distance *= 2
    return table * _overwrite_rows(torch.ones_like(table), dim, rows, products)


def _reduce_extremum(
    table: Tensor, dim: int, rows: Tensor, updates: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    if table.dtype == torch.bool:
        return _reduce_extremum(table.byte(), dim, rows, updates.byte(), reduce).bool()
    element_index = _align_to_dim(rows, dim, table.ndim).expand_as(updates)
    return table.scatter_reduce(dim, element_index, updates, "a" + reduce, include_self=include_self)


def gather(x: Tensor, index: Tensor, groups: Tensor | None, op_name: str, dim: int, padding_idx: int) -> Tensor:
    address = resolve_address(op_name, dim, x.shape, index.shape, index.dtype)
    shape, dim, rows = _linearize_index(address, x.shape, index)
    requires_grad = torch.is_grad_enabled() and (x.requires_grad or is_functorch_active())
    values = _select_rows((upcast(x) if requires_grad else x).reshape(shape), dim, rows)
    if padding_idx >= 0 and requires_grad:
        values = torch.where(_align_to_dim(rows == padding_idx, dim, values.ndim), values.detach(), values)
    return values.reshape(address.values_shape).to(x.dtype).contiguous()


def scatter(
    x: Tensor | None,
    updates: Tensor,
    index: Tensor,
    groups: Tensor | None,
    shape: Sequence[int],
    op_name: str,
    dim: int,
    reduce: str,
) -> Tensor:
    address = resolve_address(op_name, dim, shape, index.shape, index.dtype)
    check_values_shape(address, updates.shape)
    table_shape, dim, rows = _linearize_index(address, shape, index)
    dtype = updates.dtype if x is None else x.dtype
    updates = updates.reshape(*table_shape[:dim], rows.shape[0], *table_shape[dim + 1 :])
    table = updates.new_zeros(table_shape) if x is None else x.reshape(table_shape)
    if reduce != "none":
        table, updates = upcast(table), upcast(updates)
    if reduce == "none":
        table = _overwrite_rows(table, dim, rows, updates)
    elif reduce == "mul":
        table = _multiply_rows(table, dim, rows, updates)
    elif reduce in ("max", "min"):
        table = _reduce_extremum(table, dim, rows, updates, reduce)
    elif reduce == "add":
        table = add_rows(table, dim, rows, updates)
    else:
        term_count = _align_to_dim(_count_rows(rows, table_shape[dim]) + 1, dim, table.ndim)
        if dtype.is_floating_point:
            table = add_rows(table, dim, rows, updates) / term_count
        else:
            table = add_rows(table.long(), dim, rows, updates.long()) // term_count
    return table.reshape(shape).to(dtype).contiguous()


def normalize_edge_index(index: Tensor, size: int) -> Tensor:
    """Check one end of the edges against `size`, and return it as non-negative int64."""
    return _linearize_index(resolve_address("gather_reduce", 0, (size,), index.shape, index.dtype), (size,), index)[2]


def _mask_non_extrema(per_edge: Tensor, src: Tensor, dst: Tensor, edges: EdgeList) -> Tensor:
    """Zero the elements whose message differs from the maximum or minimum that it was reduced into."""
    if edges.at_src is None or edges.at_dst is None:
        return per_edge
    at_src, at_dst = edges.at_src[src], edges.at_dst[dst]
    message, extremum = (at_dst, at_src) if edges.reverse else (at_src, at_dst)
    return per_edge * ((message if edges.scale is None else message * edges.scale[:, None]) == extremum)


def gather_reduce(x: Tensor, weight: Tensor | None, edges: EdgeList, size: int, reduce: str) -> Tensor:
    src, dst = normalize_edge_index(edges.src, x.shape[0]), normalize_edge_index(edges.dst, size)
    messages = _select_rows(upcast(x), 0, src)
    if weight is not None:
        messages = messages * upcast(weight)[:, None]
    messages = _mask_non_extrema(messages, src, dst, edges)
    if reduce in ("max", "min"):
        # Messages tie if they round to the same value. The initial NaN never counts as a tie.
        initial = messages.new_full((size, x.shape[1]), math.nan)
        rounding_error = (messages.to(x.dtype) - messages).detach()  # added, so that the gradient stays in float32
        messages = messages + rounding_error.masked_fill(rounding_error.isnan(), 0)
        output = _reduce_extremum(initial, 0, dst, messages, reduce, include_self=False)
        return torch.where(_count_rows(dst, size)[:, None] > 0, output, 0).to(x.dtype)
    output = add_rows(messages.new_zeros(size, x.shape[1]), 0, dst, messages)
    if reduce == "mean":
        output = output / _count_rows(dst, size).clamp(min=1)[:, None]
    return output.to(x.dtype)


def edge_dot(a: Tensor, b: Tensor, edges: EdgeList) -> Tensor:
    src, dst = normalize_edge_index(edges.src, a.shape[0]), normalize_edge_index(edges.dst, b.shape[0])
    products = _select_rows(upcast(a), 0, src) * _select_rows(upcast(b), 0, dst)
    return _mask_non_extrema(products, src, dst, edges).sum(1).to(a.dtype)


def compute_bag_index(index: Tensor, offsets: Tensor, bag_count: int, padding_idx: int) -> Tensor:
    """Return each item's bag. Padding, and items after the last offset, go to an extra bag numbered `bag_count`."""
    positions = torch.arange(index.shape[0], device=index.device)
    bag_index = torch.searchsorted(offsets[1:].contiguous(), positions, right=True)
    return bag_index if padding_idx < 0 else bag_index.masked_fill(index == padding_idx, bag_count)


def embedding_bag(
    table: Tensor, weights: Tensor | None, index: Tensor, offsets: Tensor, bag_count: int, padding_idx: int, reduce: str
) -> Tensor:
    item_count, bag_index = index.shape[0], compute_bag_index(index, offsets, bag_count, padding_idx)
    check_offsets("embedding_bag", offsets, item_count)
    rows = index.masked_fill(bag_index == bag_count, 0)
    rows = torch.ops.minigrad.checked_index(rows, "embedding_bag", [0], [table.shape[0]])
    edges = EdgeList(rows, bag_index)
    if reduce != "argmax":
        return gather_reduce(table, weights, edges, bag_count + 1, reduce)[:bag_count].clone()
    values, maxima = table[rows], gather_reduce(table, None, edges, bag_count + 1, "max")[bag_index]
    positions = torch.arange(item_count, device=index.device)[:, None]
    candidates = torch.where((values == maxima) | values.isnan(), positions, item_count)
    first = candidates.new_full((bag_count + 1, table.shape[1]), item_count)
    first = first.scatter_reduce(0, bag_index[:, None].expand_as(candidates), candidates, "amin")
    return F.pad(index, (0, 1), value=-1)[first[:bag_count]]


def copy_range(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


def split(x: Tensor, lengths: Sequence[int], dim: int) -> tuple[Tensor, ...]:
    """Copy consecutive ranges of `x`. A negative length is a gap to skip."""
    if min(lengths) >= 0:
        return tuple([view.clone(memory_format=torch.contiguous_format) for view in x.split_with_sizes(lengths, dim)])
    starts = [sum([abs(length) for length in lengths[:i]]) for i in range(len(lengths))]
    return tuple([copy_range(x, dim, starts[i], length) for i, length in enumerate(lengths) if length >= 0])


def join(parts: Sequence[Tensor], lengths: Sequence[int], dim: int) -> Tensor:
    """The transpose of `split`. A negative length is a gap of zeros."""
    first, remaining_parts = parts[0], iter(parts)
    before, after = first.shape[:dim], first.shape[dim + 1 :]
    return torch.cat(
        [first.new_zeros(*before, -length, *after) if length < 0 else next(remaining_parts) for length in lengths], dim
    )
