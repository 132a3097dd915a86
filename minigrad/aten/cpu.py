"""The primitives for eager calls on CPU tensors: PyTorch's own op, wherever that keeps the kernels' guarantees.

On the CPU, `index_add`, `scatter` and `scatter_reduce` process duplicates in order on any number of threads. The last
two and `embedding_bag` reduce 16-bit floats in float32. All check bounds. A call that they reject falls back to
`composite.py`, which raises minigrad's own error.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from minigrad.aten import composite
from minigrad.core.dtypes import HALF_DTYPES, upcast
from minigrad.core.private import get_fast_apply
from minigrad.kernels.indexing.edges import EdgeList
from minigrad.kernels.runtime.address import INDEX_RULES, Address, IndexForm, resolve_address

ARGUMENT_ERRORS = (IndexError, RuntimeError, TypeError, ValueError)
_SMALL_ELEMENT_COUNT = 4096  # below this PyTorch uses one thread, and only the number of ops matters
_AXIS, _ELEMENT = IndexForm.AXIS, IndexForm.ELEMENT  # attribute lookup on an enum is slow
_TORCH_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}

_SizeAndStride = tuple[tuple[int, ...], tuple[int, ...]]


def _copy_if_strided(x: Tensor, index: Tensor) -> Tensor:
    """PyTorch gathers strided rows several times as slowly, so a copy is faster unless most rows are not read."""
    return x if x.is_contiguous() or 4 * index.numel() < x.shape[0] else x.contiguous()


def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return torch.index_select(x if dim else _copy_if_strided(x, index), dim, index)


def embedding(weight: Tensor, padding_idx: int, index: Tensor) -> Tensor:
    if index.ndim == 1 and padding_idx < 0:
        return index_select(weight, 0, index)  # whose gradient is faster for short rows
    return torch.embedding(_copy_if_strided(weight, index), index, padding_idx)


class _AxisPlan(NamedTuple):
    """A gather or scatter, restated as indexing along the single dimension `dim`."""

    address: Address
    form: IndexForm
    dim: int
    data_shape: tuple[int, ...] | None  # None if the data needs no reshape
    values_shape: tuple[int, ...] | None
    index_broadcast: _SizeAndStride  # `as_strided` arguments that expand a 1-d index to the values' shape
    uses_tuple_indexing: bool  # for so few tuples that `x[i, j]` is faster than linearizing them, and sums in order


@lru_cache(maxsize=1024, typed=True)
def _build_axis_plan(
    op_name: str, dim: int, shape: Sequence[int], index_shape: Sequence[int], index_dtype: torch.dtype
) -> _AxisPlan:
    address, form = resolve_address(op_name, dim, shape, index_shape, index_dtype), INDEX_RULES[op_name].form
    if 0 in shape:
        raise ValueError("PyTorch does not check an index into empty data")
    data_shape, dim, index_count = tuple(shape), address.axes[0], math.prod(index_shape)
    if form is IndexForm.TUPLE:
        merged_dim_count = address.axes[-1] + 1
        data_shape = math.prod(shape[:merged_dim_count]), *shape[merged_dim_count:]
        dim, index_count = 0, index_count // index_shape[-1]
    values_shape = (
        address.values_shape if form is _ELEMENT else (*data_shape[:dim], index_count, *data_shape[dim + 1 :])
    )
    is_unbatched_tuple = form is IndexForm.TUPLE and not address.axes[0] and len(index_shape) > 1
    return _AxisPlan(
        address,
        form,
        dim,
        None if data_shape == shape else data_shape,
        None if values_shape == address.values_shape else values_shape,
        (values_shape, tuple(int(d == dim) for d in range(len(values_shape)))),
        is_unbatched_tuple and math.prod(values_shape) < _SMALL_ELEMENT_COUNT,
    )


def _linearize_index(plan: _AxisPlan, index: Tensor) -> Tensor:
    if plan.form is _AXIS:
        return index if index.ndim == 1 else index.reshape(-1)
    if plan.form is _ELEMENT:
        return index
    # Each component needs its own bounds check, since one that is out of bounds can still give a valid row.
    bounds, batch_shape = plan.address.bounds, index.shape[: plan.address.axes[0]]
    components = index.long().movedim(-1, 0).contiguous()
    if index.numel():
        low, high = components.view(len(bounds), -1).aminmax(dim=1)
        if min(low.tolist()) < 0 or any(map(int.__ge__, high.tolist(), bounds)):
            raise IndexError
    rows, *inner_components = components.unbind()
    if batch_shape:
        batch_index = torch.arange(batch_shape.numel()).view(*batch_shape, *[1] * (rows.ndim - len(batch_shape)))
        rows = rows.add(batch_index, alpha=bounds[0])
    for component, bound in zip(inner_components, bounds[1:], strict=True):
        rows = component.add(rows, alpha=bound)
    return rows.view(-1)


def _needs_wrapping(op_name: str, index: Tensor) -> bool:
    return INDEX_RULES[op_name].wrap_negative and not index.is_complex() and bool((index < 0).any())


def _wrap_negative_index(op_name: str, dim: int, shape: Sequence[int], index: Tensor) -> Tensor:
    address = resolve_address(op_name, dim, shape, index.shape, index.dtype)
    index = composite.check_index(index, address)
    return index.remainder_(index.new_tensor(address.bounds) if len(address.bounds) > 1 else address.bounds[0])


def gather(x: Tensor, index: Tensor, groups: Tensor | None, op_name: str, dim: int, padding_idx: int) -> Tensor:
    try:
        plan = _build_axis_plan(op_name, dim, x.shape, index.shape, index.dtype)
        if plan.form is _ELEMENT:
            return torch.gather(x, dim, index)
        if plan.uses_tuple_indexing:
            return x[index.unbind(-1)].contiguous()
        if op_name == "embedding":
            return embedding(x, padding_idx, index)
        data = x if plan.data_shape is None else x.reshape(plan.data_shape)
        output = index_select(data, plan.dim, _linearize_index(plan, index))
        return output if plan.values_shape is None else output.view(plan.address.values_shape)
    except ARGUMENT_ERRORS:
        pass
    if _needs_wrapping(op_name, index):
        return gather(x, _wrap_negative_index(op_name, dim, x.shape, index), groups, op_name, dim, padding_idx)
    return composite.gather(x, index, groups, op_name, dim, padding_idx)


def gather_supports_autograd(x: Tensor, index: Tensor, groups: Tensor | None, op_name: str, *_: Any) -> bool:
    """`index_select`'s gradient may round at each step of a 16-bit sum."""
    return x.dtype not in HALF_DTYPES or INDEX_RULES[op_name].form is _ELEMENT


def _find_overwritten_updates(size: int, rows: Tensor) -> Tensor:
    """Return a mask of the updates that a later update overwrites."""
    positions = torch.arange(rows.shape[0])
    return positions.new_empty(size).scatter_(0, rows, positions).index_select(0, rows) != positions


def _overwrite_rows(x: Tensor, dim: int, rows: Tensor, updates: Tensor, index_broadcast: _SizeAndStride) -> Tensor:
    if updates.numel() < _SMALL_ELEMENT_COUNT or updates.numel() < 8 * rows.shape[0]:
        return torch.scatter(x, dim, rows.as_strided(*index_broadcast), updates)
    # `index_copy` is several times as fast, but its threads would race for a row that is written twice.
    (last_writers,) = _find_overwritten_updates(x.shape[dim], rows).logical_not_().nonzero(as_tuple=True)
    if last_writers.shape != rows.shape:
        rows, updates = rows.index_select(0, last_writers), updates.index_select(dim, last_writers)
    return torch.index_copy(x, dim, rows, updates)


class _OverwriteRows(torch.autograd.Function):
    """`_overwrite_rows`, with no gradient for overwritten updates."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, updates: Tensor, dim: int, rows: Tensor, index_broadcast: Any) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.dim = dim
        return _overwrite_rows(x, dim, rows, updates, index_broadcast)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,), dim, updates_grad = ctx.saved_tensors, ctx.dim, None
        if ctx.needs_input_grad[1]:
            (overwritten,) = _find_overwritten_updates(grad.shape[dim], rows).nonzero(as_tuple=True)
            updates_grad = grad.index_select(dim, rows).index_fill_(dim, overwritten, 0)
        return grad.index_fill(dim, rows, 0) if ctx.needs_input_grad[0] else None, updates_grad, None, None, None


_apply_overwrite_rows = get_fast_apply(_OverwriteRows)


def _scatter_mean(x: Tensor, dim: int, element_index: Tensor, updates: Tensor, rows: Tensor) -> Tensor:
    if rows is element_index:
        term_count = rows.new_ones(x.shape).scatter_add_(dim, rows, torch.ones_like(rows))
    else:
        term_count = torch.bincount(rows, minlength=x.shape[dim]).add_(1).view(-1, *[1] * (x.ndim - dim - 1))
    if x.is_floating_point():
        return torch.scatter_add(upcast(x), dim, element_index, upcast(updates)).div_(term_count).to(x.dtype)
    return (torch.scatter_add(x.long(), dim, element_index, updates.long()) // term_count).to(x.dtype)


def _scatter_on_axis(
    x: Tensor | None, updates: Tensor, rows: Tensor, plan: _AxisPlan, shape: Sequence[int], reduce: str
) -> Tensor:
    dim, element_index = plan.dim, rows
    if plan.form is not _ELEMENT:
        if x is not None and reduce == "add" and x.dtype not in HALF_DTYPES:
            if (
                not dim
                and INDEX_RULES[plan.address.op_name].wrap_negative
                and not (x.is_floating_point() or x.is_complex())
            ):
                return torch.index_put(x, (rows,), updates, True).contiguous()  # faster, but in no fixed order
            return torch.index_add(x, dim, rows, updates)
        rows = rows.contiguous()
        if x is not None and reduce == "none":
            if (x.requires_grad or updates.requires_grad) and is_grad_enabled():
                return _apply_overwrite_rows(x, updates, dim, rows, plan.index_broadcast)
            return _overwrite_rows(x, dim, rows, updates, plan.index_broadcast)
        # Given an expanded index and contiguous updates, PyTorch processes whole rows.
        element_index, updates = rows.as_strided(*plan.index_broadcast), updates.contiguous()
    if x is None:
        return updates.new_zeros(plan.data_shape or shape).scatter_add_(dim, element_index, updates)
    if reduce == "add":
        return torch.scatter_add(x, dim, element_index, updates)
    if reduce == "none":
        return torch.scatter(x, dim, element_index, updates)
    if reduce == "mean":
        return _scatter_mean(x, dim, element_index, updates, rows)
    if reduce == "mul" and x.dtype in HALF_DTYPES:  # the gradient divides the product, which must not be rounded first
        return torch.scatter_reduce(x.float(), dim, element_index, updates.float(), "prod").to(x.dtype)
    return torch.scatter_reduce(x, dim, element_index, updates, _TORCH_REDUCTIONS[reduce])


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
    if x is not None and x.dtype != updates.dtype:  # `updates` was scaled by `alpha` in float32
        return scatter(upcast(x), updates, index, groups, shape, op_name, dim, reduce).to(x.dtype)
    try:
        plan = _build_axis_plan(op_name, dim, shape, index.shape, index.dtype)
        if updates.shape == plan.address.values_shape:
            if plan.uses_tuple_indexing and reduce == "add" and x is not None and x.dtype not in HALF_DTYPES:
                return torch.index_put(x, index.unbind(-1), updates, True).contiguous()
            rows = _linearize_index(plan, index if index.dtype == torch.int64 else index.long())
            values = updates if plan.values_shape is None else updates.reshape(plan.values_shape)
            if plan.data_shape is None:
                return _scatter_on_axis(x, values, rows, plan, shape, reduce)
            data = None if x is None else x.reshape(plan.data_shape)
            return _scatter_on_axis(data, values, rows, plan, shape, reduce).view(shape)
    except ARGUMENT_ERRORS:
        pass
    if _needs_wrapping(op_name, index):
        index = _wrap_negative_index(op_name, dim, shape, index)
        return scatter(x, updates, index, groups, shape, op_name, dim, reduce)
    return composite.scatter(x, updates, index, groups, shape, op_name, dim, reduce)


def scatter_supports_autograd(x: Tensor | None, updates: Tensor, *options: Any) -> bool:
    """PyTorch gives an overwritten update a gradient, counts ties in 16 bits, and divides a product by each factor."""
    *_, op_name, _, reduce = options
    if reduce == "none":
        return INDEX_RULES[op_name].form is not _ELEMENT
    if reduce != "mul":
        return reduce in ("add", "mean") or updates.dtype not in HALF_DTYPES
    assert x is not None
    magnitudes = scatter(upcast(x.detach()), upcast(updates.detach()), *options).abs()
    limit = torch.finfo(magnitudes.dtype).max ** 0.5
    return not magnitudes.numel() or (1 / limit < magnitudes.min().item() and magnitudes.max().item() < limit)


def _normalize_edge_index(index: Tensor, size: int) -> Tensor:
    if index.dtype == torch.int64 and index.numel():
        low, high = torch.aminmax(index)
        if low.item() >= 0 and high.item() < size:
            return index.contiguous()
    return composite.normalize_edge_index(index, size)


def _gather_messages(x: Tensor, src: Tensor, weight: Tensor | None) -> Tensor:
    rows = gather(x, src, None, "gather_reduce", 0, -1)
    if weight is None:
        return rows
    return rows * weight.unsqueeze(1) if is_grad_enabled() else rows.mul_(weight.unsqueeze(1))


def _sum_edges_as_bags(x: Tensor, weight: Tensor | None, src: Tensor, dst: Tensor, size: int) -> Tensor:
    """Sorted by `dst`, the edges are the bags of `torch.embedding_bag`, which stores no messages."""
    src, (dst, order) = _normalize_edge_index(src, x.shape[0]), _normalize_edge_index(dst, size).sort(stable=True)
    counts, weight = torch.bincount(dst, minlength=size), None if weight is None else weight.index_select(0, order)
    src, offsets = src.index_select(0, order), counts.cumsum(0).sub_(counts)
    return torch.embedding_bag(x.contiguous(), src, offsets, per_sample_weights=weight)[0]


def _has_large_messages(x: Tensor, src: Tensor) -> bool:
    return x.shape[1] >= 64 and src.shape[0] * x.shape[1] >= 2**22


def gather_reduce(x: Tensor, weight: Tensor | None, edges: EdgeList, size: int, reduce: str) -> Tensor:
    src, dst, shape, is_extremum = edges.src, edges.dst, (size, x.shape[1]), reduce in ("max", "min")
    requires_grad = is_grad_enabled() and (x.requires_grad or (weight is not None and weight.requires_grad))
    if edges.at_dst is not None or (is_extremum and requires_grad and x.dtype in HALF_DTYPES):
        return composite.gather_reduce(x, weight, edges, size, reduce)
    if is_extremum:
        messages, dst = _gather_messages(x, src, weight), _normalize_edge_index(dst, size)
        # An initial NaN never counts as a tie in backward. Rows without an edge keep their initial 0.
        initial = x.new_zeros(size, 1).index_fill_(0, dst, math.nan).expand(shape)
        element_index = dst.as_strided(messages.shape, (1, 0))
        return torch.scatter_reduce(initial, 0, element_index, messages, _TORCH_REDUCTIONS[reduce], include_self=False)
    is_large = _has_large_messages(x, src)
    rows = x if weight is None and reduce == "add" and not is_large else upcast(x)
    weight = None if weight is None else upcast(weight)
    if is_large:
        output = _sum_edges_as_bags(rows, weight, src, dst, size)
    else:
        output = scatter(None, _gather_messages(rows, src, weight), dst, None, shape, "gather_reduce", 0, "add")
    if reduce == "mean" and size:
        output = output.div_(torch.bincount(dst.remainder(size), minlength=size).clamp_(min=1)[:, None])
    return output if output.dtype == x.dtype else output.to(x.dtype)


def gather_reduce_supports_autograd(x: Tensor, weight: Tensor | None, edges: EdgeList, size: int, reduce: str) -> bool:
    """`torch.embedding_bag` has no second derivative, and `index_select`'s gradient may round 16-bit sums."""
    return reduce in ("max", "min") or not (x.dtype in HALF_DTYPES or _has_large_messages(x, edges.src))


def edge_dot(a: Tensor, b: Tensor, edges: EdgeList) -> Tensor:
    if edges.at_dst is not None:
        return composite.edge_dot(a, b, edges)
    chunk_size = max(2**16 // max(a.shape[1], 1), 1)  # so that a chunk's products stay in the cache
    left, right = upcast(a), upcast(b)
    chunks = zip(edges.src.split(chunk_size), edges.dst.split(chunk_size), strict=True)
    dots = [(_gather_messages(left, src, None) * _gather_messages(right, dst, None)).sum(1) for src, dst in chunks]
    return torch.cat(dots).to(a.dtype)


def try_embedding_bag(
    table: Tensor, weights: Tensor | None, index: Tensor, offsets: Tensor, bag_count: int, padding_idx: int, reduce: str
) -> Tensor | None:
    """The `embedding_bag` primitive, which here also takes "max". Return None for a call that needs `composite.py`."""
    if not table.numel() or not bag_count or (offsets.shape[0] > 1 and offsets.diff().min().item() < 0):
        return None
    if offsets.shape[0] > bag_count:
        if (end := int(offsets[-1])) > index.shape[0]:
            return None
        index, offsets, weights = index[:end], offsets[:bag_count], None if weights is None else weights[:end]
    if not index.shape[0]:
        return None
    rows = table = _copy_if_strided(table, index)
    skipped_row = None if padding_idx < 0 else padding_idx
    try:
        if reduce == "mean" and table.dtype in HALF_DTYPES:  # PyTorch rounds the sum before it divides
            if index.shape[0] < table.shape[0] and skipped_row is None:
                rows, index = table.index_select(0, index), torch.arange(index.shape[0])
            rows = rows.float()
        mode = int(reduce == "mean")  # ATen's modes: 0 is sum, 1 is mean and 2 is max
        output = torch.embedding_bag(rows, index, offsets, False, mode, False, weights, False, skipped_row)[0]
    except ARGUMENT_ERRORS:
        return None
    if reduce in ("add", "mean"):
        return output if rows is table else output.to(table.dtype)
    if math.isnan(output.sum().item()):  # PyTorch's maximum would drop a NaN
        return None
    output, _, bag_sizes, argmax = torch.embedding_bag(table, index, offsets, False, 2, False, None, False, skipped_row)
    return output if reduce == "max" else argmax.masked_fill_(bag_sizes[:, None] == 0, -1).to(index.dtype)


def embedding_bag(*arguments: Any) -> Tensor:
    output = try_embedding_bag(*arguments)
    return composite.embedding_bag(*arguments) if output is None else output
