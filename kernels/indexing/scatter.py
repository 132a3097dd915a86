"""The scatter launchers, for every rule in `INDEX_RULES` and every reduction.

A scatter reduces *values* (the `updates`) into an *output*, which starts from a *base* (`x`) or from zeros.
`scatter_strategy.py` selects the kernels.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from minigrad.kernels.indexing.scatter_atomic import AtomicScatter
from minigrad.kernels.indexing.scatter_fixed_point import FixedPointScatter
from minigrad.kernels.indexing.scatter_overwrite import OverwriteScatter
from minigrad.kernels.indexing.scatter_privatized import PrivatizedScatter
from minigrad.kernels.indexing.scatter_strategy import ScatterProblem, ScatterStrategy, select_scatter_strategy
from minigrad.kernels.runtime.address import (
    INDEX_RULES,
    Address,
    IndexForm,
    align_strides,
    check_index_bounds,
    check_values_shape,
    resolve_address,
    resolve_kernel_address,
)
from minigrad.kernels.runtime.index_errors import is_checked_mode, launch_with_bounds_check, run_or_defer_check
from minigrad.kernels.runtime.iteration import IndexLayout, IterationSpace, compute_extent
from minigrad.kernels.runtime.launch import cache_plan, check_operands
from minigrad.kernels.runtime.private import Allocator, compute_contiguous_strides, make_allocator
from minigrad.kernels.segment.grouping import Grouping, IndexKeys, Prefill
from minigrad.kernels.segment.reduce_launch import SegmentReduction

# Takes the index, its groups, and the pointers to the values, the base and the output.
_ScatterLauncher = Callable[[Tensor, Tensor | None, int, int, int], None]

SECTOR_BYTES = 32  # the granularity of a GPU's memory writes
# A prefill may cause this many bytes, plus the output's size over the divisor, to be written twice.
REWRITE_BASE_BYTES, REWRITE_OUTPUT_DIVISOR = 2**22, 16


class RowView(NamedTuple):
    """An `Address` as a scatter of values [positions, columns] into data [rows, columns].

    The index is constant along the columns, so one entry per position is sorted, whatever the row width.
    """

    address: Address
    position_dims: tuple[int, ...]  # the dimensions of the values along which the index varies
    column_dims: tuple[int, ...]  # the other dimensions of the values
    row_dims: tuple[int, ...]  # the dimensions of the data that are not columns
    keys: IndexKeys


class _ScatterPlan(NamedTuple):
    allocate_output: Allocator
    launch: _ScatterLauncher


def create_workspace_allocator(byte_count: int, device: torch.device) -> Allocator:
    """Return a function that allocates `byte_count` uninitialized bytes on `device`."""
    return make_allocator((byte_count,), torch.uint8, device)


def _select_dims(values: Sequence[int], dims: Sequence[int]) -> list[int]:
    return [values[dim] for dim in dims]


def _build_subspace(dims: Sequence[int], sizes: Sequence[int], *strides: Sequence[int]) -> IterationSpace:
    """Return the iteration space over only `dims` of `sizes`."""
    return IterationSpace(*(_select_dims(values, dims) for values in (sizes, *strides)))


@cache_plan
def resolve_row_view(
    op_name: str,
    dim: int,
    shape: Sequence[int],
    index_shape: Sequence[int],
    index_strides: Sequence[int],
    index_dtype: torch.dtype,
) -> RowView:
    """Validate an index for data of `shape`, and divide the dimensions into positions, rows and columns."""
    address = resolve_kernel_address(op_name, dim, shape, index_shape, index_dtype)
    values_shape, aligned_index_strides = address.values_shape, align_strides(address.index_dims, index_strides)
    # An elementwise index that is expanded along a whole dimension, as in graph libraries, is a row index.
    is_elementwise = INDEX_RULES[op_name].form is IndexForm.ELEMENT
    data_dim_by_column_dim = {
        values_dim: data_dim
        for values_dim, (data_dim, index_dim) in enumerate(zip(address.data_dims, address.index_dims, strict=True))
        if data_dim is not None
        and (
            index_dim is None
            or (
                is_elementwise
                and aligned_index_strides[values_dim] == 0
                and values_shape[values_dim] == shape[data_dim] != 0
            )
        )
    }
    position_dims = tuple(d for d in range(len(values_shape)) if d not in data_dim_by_column_dim)
    row_dims = tuple(d for d in range(len(shape)) if d not in data_dim_by_column_dim.values())
    # A key is the row-major linear index over `row_dims`.
    row_sizes, key_strides = _select_dims(shape, row_dims), [0] * len(shape)
    for row_dim, stride in zip(row_dims, compute_contiguous_strides(row_sizes), strict=True):
        key_strides[row_dim] = stride
    key_space = _build_subspace(
        position_dims, values_shape, align_strides(address.data_dims, key_strides), aligned_index_strides
    )
    keys = IndexKeys(
        op_name,
        index_count=key_space.element_count,
        row_count=math.prod(row_sizes),
        key_layout=key_space.build_layout(is_outer=True),
        index_layout=IndexLayout(
            index_strides[-1] if index_shape else 0, address.bounds, tuple(_select_dims(key_strides, address.axes))
        ),
        index_dtype=index_dtype,
        index_extent=compute_extent(index_shape, index_strides),
    )
    return RowView(address, position_dims, tuple(data_dim_by_column_dim), row_dims, keys)


@cache_plan
def build_grouping_launcher(keys: IndexKeys, device: torch.device) -> Callable[[int, int], Tensor]:
    """Return a function of `error_ptr` and `index_ptr` that allocates and computes the groups."""
    grouping = Grouping(keys, device)
    allocate_groups = create_workspace_allocator(grouping.groups_bytes, device)
    allocate_scratch = create_workspace_allocator(grouping.scratch_bytes, device)

    def launch_grouping(error_ptr: int, index_ptr: int) -> Tensor:
        groups, scratch = allocate_groups(), allocate_scratch()
        grouping(error_ptr, index_ptr, groups.data_ptr(), scratch.data_ptr())
        return groups

    return launch_grouping


def group_index(index: Tensor, shape: Sequence[int], op_name: str, dim: int) -> Tensor:
    """Bounds-check and sort `index` for data of `shape`. Return the groups, as `segment/grouping.py` defines them."""
    row_view = resolve_row_view(op_name, dim, shape, index.shape, index.stride(), index.dtype)
    return launch_with_bounds_check(build_grouping_launcher(row_view.keys, index.device), row_view.address, index)


def _is_prefill_faster(problem: ScatterProblem) -> bool:
    """Return whether to initialize the whole output during the sort, and so write the indexed rows twice.

    That is faster than filling only the empty rows if few rows are indexed, or if several rows share a sector.
    """
    keys, column_space, itemsize = problem.keys, problem.column_space, problem.dtype.itemsize
    row_bytes = column_space.element_count * itemsize
    contiguous_bytes = column_space.sizes[-1] * itemsize if column_space.strides[0][-1] == 1 else 0
    rewritten_bytes = min(keys.index_count, keys.row_count) * row_bytes
    max_rewritten_bytes = REWRITE_BASE_BYTES + keys.row_count * row_bytes // REWRITE_OUTPUT_DIVISOR
    return contiguous_bytes < SECTOR_BYTES or rewritten_bytes <= max_rewritten_bytes


def _build_sorted_launcher(
    problem: ScatterProblem, address: Address, prefill: Prefill | None, is_grouped: bool
) -> _ScatterLauncher:
    """Build `ScatterStrategy.SORTED`: group the index unless `is_grouped`, then reduce each segment."""
    reduction = SegmentReduction(
        problem.reduce,
        problem.position_space,
        problem.row_space,
        problem.column_space,
        problem.dtype,
        problem.values_dtype,
        problem.has_base,
        fills_empty_rows=prefill is None,
        max_extent=problem.max_extent,
        device=problem.device,
    )
    grouping = None if is_grouped else Grouping(problem.keys, problem.device, prefill)
    workspace_bytes = reduction.scratch_bytes
    if grouping:  # the groups come first; the grouping and then the reduction use the rest as scratch
        workspace_bytes = grouping.groups_bytes + max(workspace_bytes, grouping.scratch_bytes)
    allocate_workspace = create_workspace_allocator(workspace_bytes, problem.device)

    def launch_sorted(index: Tensor, groups: Tensor | None, values_ptr: int, base_ptr: int, output_ptr: int) -> None:
        workspace = allocate_workspace()
        scratch_ptr = workspace.data_ptr()
        groups_ptr = scratch_ptr if groups is None else groups.data_ptr()
        if grouping:
            scratch_ptr += grouping.groups_bytes
            launch_with_bounds_check(grouping, address, index, groups_ptr, scratch_ptr, output_ptr, base_ptr)
        reduction(groups_ptr, groups_ptr + reduction.occupancy_offset, values_ptr, base_ptr, output_ptr, scratch_ptr)

    return launch_sorted


@cache_plan
def _build_scatter_plan(
    op_name: str,
    dim: int,
    reduce: str,
    shape: Sequence[int],
    base_layout: tuple[Sequence[int], torch.dtype, torch.device] | None,
    values_shape: Sequence[int],
    values_strides: Sequence[int],
    values_dtype: torch.dtype,
    device: torch.device,
    index_shape: Sequence[int],
    index_strides: Sequence[int],
    index_dtype: torch.dtype,
    index_device: torch.device,
    is_grouped: bool,
    in_place: bool = False,
    include_base: bool = True,
) -> _ScatterPlan:
    base_strides, dtype, base_device = base_layout or (compute_contiguous_strides(shape), values_dtype, device)
    output_strides = base_strides if in_place else compute_contiguous_strides(shape)
    check_operands(op_name, dtype, device, base_device, index_device)
    row_view = resolve_row_view(op_name, dim, shape, index_shape, index_strides, index_dtype)
    address, keys = row_view.address, row_view.keys
    check_values_shape(address, values_shape)
    problem = ScatterProblem(
        keys,
        reduce,
        position_space=_build_subspace(row_view.position_dims, address.values_shape, values_strides),
        row_space=_build_subspace(row_view.row_dims, shape, output_strides, base_strides),
        column_space=_build_subspace(
            row_view.column_dims,
            address.values_shape,
            align_strides(address.data_dims, output_strides),
            align_strides(address.data_dims, base_strides),
            values_strides,
        ),
        dtype=dtype,
        values_dtype=values_dtype,
        has_base=base_layout is not None and include_base,
        max_extent=max(compute_extent(shape, base_strides), compute_extent(values_shape, values_strides)),
        device=device,
    )
    allocate_output = make_allocator(shape, dtype, device)
    prefill = None
    if in_place:
        prefill = Prefill(0, copies_base=False)  # the rows with no entry already hold the result
    elif math.prod(shape) <= 1 or IterationSpace(shape, base_strides).strides == [[1]]:
        prefill = Prefill(math.prod(shape) * dtype.itemsize, copies_base=base_layout is not None)

    strategy = select_scatter_strategy(
        reduce=reduce,
        index_count=keys.index_count,
        row_count=keys.row_count,
        width=problem.column_space.element_count,
        dtype=dtype,
        values_dtype=values_dtype,
        has_base=problem.has_base,
        include_base=include_base,
        in_place=in_place,
        can_prefill=prefill is not None,
        is_grouped=is_grouped,
    )
    launch: Callable[[int, int, int, int, int], None]
    match strategy:
        case ScatterStrategy.SORTED:
            if not in_place and (is_grouped or not _is_prefill_faster(problem)):
                prefill = None
            return _ScatterPlan(allocate_output, _build_sorted_launcher(problem, address, prefill, is_grouped))
        case ScatterStrategy.OVERWRITE:
            launch = OverwriteScatter(problem)
        case ScatterStrategy.PRIVATIZED:
            launch = PrivatizedScatter(problem)
        case ScatterStrategy.ATOMIC:
            assert prefill is not None
            launch = AtomicScatter(problem, prefill)
        case ScatterStrategy.FIXED_POINT:
            launch = FixedPointScatter(problem)
    return _ScatterPlan(
        allocate_output, lambda index, _, *pointers: launch_with_bounds_check(launch, address, index, *pointers)
    )


def launch_scatter(
    x: Tensor | None,
    updates: Tensor,
    index: Tensor,
    groups: Tensor | None,
    shape: Sequence[int],
    op_name: str,
    dim: int,
    reduce: str,
) -> Tensor:
    """Reduce `updates` into a copy of `x` at `index`.

    Args:
        x: The base, of `shape` and with any strides; or None to start from zeros.
        updates: The values, of shape `Address.values_shape` and with any strides.
        index: int32 or int64, with any strides.
        groups: The result of `group_index` for `index`, or None.
        shape: The shape of the output.
        op_name: The key in `INDEX_RULES` that says how `index` addresses the output. Error messages name it.
        dim: The indexed dimension or, for index tuples, the number of batch dimensions.
        reduce: "none" (the last update of a row is stored), "add", "mean", "mul", "max" or "min".

    Returns:
        A contiguous tensor of `shape`, with the dtype of `x` or else that of `updates`.

    Raises:
        IndexError: In checked mode, if an index is out of bounds. Otherwise that is a device-side assert.
    """
    base_layout = None if x is None else (x.stride(), x.dtype, x.device)
    values_layout = updates.shape, updates.stride(), updates.dtype, updates.device
    index_layout = index.shape, index.stride(), index.dtype, index.device
    allocate_output, launch = _build_scatter_plan(
        op_name, dim, reduce, shape, base_layout, *values_layout, *index_layout, groups is not None
    )
    output = allocate_output()
    launch(index, groups, updates.data_ptr(), 0 if x is None else x.data_ptr(), output.data_ptr())
    return output


def launch_scatter_in_place(
    x: Tensor, updates: Tensor, index: Tensor, op_name: str, dim: int, reduce: str, include_self: bool
) -> None:
    """Reduce `updates` into `x` itself, at a cost that does not grow with the size of `x`.

    The arguments are as for `launch_scatter`. `x` must overlap neither itself, `updates` nor `index`. If `include_self`
    is false, an indexed row becomes the reduction of its updates alone.
    """
    base_layout = x.stride(), x.dtype, x.device
    values_layout = updates.shape, updates.stride(), updates.dtype, updates.device
    index_layout = index.shape, index.stride(), index.dtype, index.device
    _, launch = _build_scatter_plan(
        op_name, dim, reduce, x.shape, base_layout, *values_layout, *index_layout, False, True, include_self
    )
    if is_checked_mode():  # the block reductions would report an index error only after modifying `x`
        address = resolve_address(op_name, dim, x.shape, index.shape, index.dtype)
        run_or_defer_check(check_index_bounds, op_name, index, address.axes, address.bounds)
    x_ptr = x.data_ptr()
    launch(index, None, updates.data_ptr(), x_ptr, x_ptr)
