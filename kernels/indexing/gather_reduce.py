"""The kernels of `gather_reduce`: a segmented reduction over edges, and a dot product per edge for its gradient."""

from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minigrad.kernels.indexing.edges import EdgeList
from minigrad.kernels.indexing.scatter import create_workspace_allocator, group_index
from minigrad.kernels.runtime.address import Address, resolve_kernel_address
from minigrad.kernels.runtime.index_errors import launch_with_bounds_check
from minigrad.kernels.runtime.iteration import (
    IndexLayout,
    IterationSpace,
    compute_extent,
    compute_offset,
    format_index_error,
    hint_multiples,
    linearize_index,
    report_index_error,
    round_to_dtype,
    sync_dependent_launch,
)
from minigrad.kernels.runtime.launch import (
    TRITON_DTYPES,
    Launch,
    Pointer,
    cache_plan,
    cdiv,
    check_operands,
    make_vector_pointer,
    next_power_of_two,
    select_offset_dtype,
)
from minigrad.kernels.runtime.private import Allocator, make_allocator
from minigrad.kernels.segment.grouping import align_workspace_size, compute_key_shift
from minigrad.kernels.segment.reduce_kernel import is_extremum
from minigrad.kernels.segment.reduce_launch import EdgeOperands, SegmentReduction, get_accumulator_dtype

OP_NAME = "gather_reduce"
PREPARE_BLOCK_SIZE = 512
DOT_VECTORS_PER_TILE = 512

# A tensor's shape, strides and dtype. Launchers pass this as a bare tuple, which is faster to build than `_Layout`.
LayoutKey = tuple[tuple[int, ...], tuple[int, ...], torch.dtype | None]
_ABSENT_LAYOUT: LayoutKey = ((), (0,), None)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype  # None for an absent tensor


def _get_layout_key(x: Tensor | None) -> LayoutKey:
    return _ABSENT_LAYOUT if x is None else (x.shape, x.stride(), x.dtype)


def _get_pointers(*tensors: Tensor | None) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def _make_contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _compute_max_extent(*layouts: _Layout) -> int:
    return max(compute_extent(shape, strides) for shape, strides, dtype in layouts if dtype is not None)


def _resolve_edge_address(row_count: int, index: _Layout) -> Address:
    return resolve_kernel_address(OP_NAME, 0, (row_count,), index.shape, index.dtype)


@triton.jit
def gather_reduce_prepare_kernel(
    error_ptr: tl.tensor,
    src_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    output_entries_ptr: tl.tensor,
    output_weight_ptr: tl.tensor,
    output_scale_ptr: tl.tensor,
    edge_count: tl.tensor,
    edge_layout: tl.tuple,
    src_layout: tl.tuple,
    ERROR_MESSAGE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    KEY_SHIFT: tl.constexpr,
    OUTPUT_KEY_SHIFT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Permute the edges into `dst` order, for the segmented reduction.

    Grid: one program per BLOCK_SIZE entries. Tiles are [BLOCK_SIZE].

    `entries_ptr` holds `dst << KEY_SHIFT | edge`, sorted, and `output_entries_ptr` receives
    `dst << OUTPUT_KEY_SHIFT | src[edge]`. The per-edge factors in `weight_ptr` and `scale_ptr`, each optional, are
    copied to their outputs in the same order. `edge_layout` has the strides of `src`, `weight` and `scale`.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    entry_index = tl.program_id(0).to(OFFSET_DTYPE) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = entry_index < edge_count
    entry = tl.load(entries_ptr + entry_index, mask=mask, other=0)
    edge = (entry & ((1 << KEY_SHIFT) - 1)).to(OFFSET_DTYPE)
    source, out_of_bounds = linearize_index(src_ptr, compute_offset(edge, edge_layout, 0), mask, src_layout, True)
    tl.store(output_entries_ptr + entry_index, entry >> KEY_SHIFT << OUTPUT_KEY_SHIFT | source, mask=mask)
    if weight_ptr is not None:
        tl.store(
            output_weight_ptr + entry_index,
            tl.load(weight_ptr + compute_offset(edge, edge_layout, 1), mask=mask),
            mask=mask,
        )
    if scale_ptr is not None:
        tl.store(
            output_scale_ptr + entry_index,
            tl.load(scale_ptr + compute_offset(edge, edge_layout, 2), mask=mask),
            mask=mask,
        )
    report_index_error(out_of_bounds, error_ptr, ERROR_MESSAGE)


class _GatherReducePlan(NamedTuple):
    address: Address
    prepare_launch: Launch
    reduction: SegmentReduction
    workspace_offsets: list[int]  # of the weights, the scales and the reduction's scratch; the entries come first
    allocate_output: Allocator
    allocate_workspace: Allocator


@cache_plan
def _build_gather_reduce_plan(
    layouts: tuple[LayoutKey, ...],
    compared_dtype: torch.dtype | None,
    reverse: bool,
    size: int,
    reduce: str,
    output_dtype: torch.dtype,
    device: torch.device,
) -> _GatherReducePlan:
    x, src, weight, scale = map(_Layout._make, layouts)
    (row_count, width), (row_stride, column_stride), (edge_count,) = x.shape, x.strides, src.shape
    max_offset = max(size * width, row_count, _compute_max_extent(x, src, weight, scale))
    check_operands(OP_NAME, x.dtype)
    prepare_launch = Launch(
        gather_reduce_prepare_kernel,
        cdiv(edge_count, PREPARE_BLOCK_SIZE),
        device,
        error_ptr=Pointer(torch.int32),
        src_ptr=Pointer(src.dtype),
        entries_ptr=Pointer(torch.int64),
        weight_ptr=make_vector_pointer(weight.dtype),
        scale_ptr=make_vector_pointer(scale.dtype),
        output_entries_ptr=Pointer(torch.int64),
        output_weight_ptr=make_vector_pointer(weight.dtype),
        output_scale_ptr=make_vector_pointer(scale.dtype),
        edge_count=edge_count,
        edge_layout=IterationSpace([edge_count], src.strides, weight.strides, scale.strides).build_layout(
            is_outer=True
        ),
        src_layout=IndexLayout(0, (row_count,), (1,)),
        ERROR_MESSAGE=format_index_error(OP_NAME),
        OFFSET_DTYPE=select_offset_dtype(max_offset),
        KEY_SHIFT=compute_key_shift(edge_count, size),
        OUTPUT_KEY_SHIFT=compute_key_shift(max(edge_count, row_count), size),
        BLOCK_SIZE=PREPARE_BLOCK_SIZE,
    )
    spaces = (
        IterationSpace([row_count], [row_stride]),
        IterationSpace([size], [width], [width]),
        IterationSpace([width], [1], [1], [column_stride]),
    )
    operands = EdgeOperands(edge_count, weight.dtype, compared_dtype, scale.dtype, reverse)
    reduction = SegmentReduction(reduce, *spaces, output_dtype, x.dtype, False, True, max_offset, device, operands)
    section_dtypes = torch.int64, weight.dtype, scale.dtype
    section_sizes = [align_workspace_size(edge_count * dtype.itemsize) if dtype else 0 for dtype in section_dtypes]
    return _GatherReducePlan(
        _resolve_edge_address(row_count, src),
        prepare_launch,
        reduction,
        list(accumulate(section_sizes)),
        make_allocator((size, width), output_dtype, device),
        create_workspace_allocator(sum(section_sizes) + reduction.scratch_bytes, device),
    )


def launch_gather_reduce(
    x: Tensor, weight: Tensor | None, edges: EdgeList, size: int, reduce: str, output_dtype: torch.dtype | None = None
) -> Tensor:
    """Reduce `weight[e] * x[edges.src[e]]` into row `edges.dst[e]` of a new `[size, x.shape[1]]` tensor."""
    src, dst, _, dst_groups, at_src, at_dst, scale, reverse = edges
    layouts = _get_layout_key(x), _get_layout_key(src), _get_layout_key(weight), _get_layout_key(scale)
    compared_dtype = None if at_src is None else at_src.dtype
    plan = _build_gather_reduce_plan(layouts, compared_dtype, reverse, size, reduce, output_dtype or x.dtype, x.device)
    groups = group_index(dst, (size,), OP_NAME, 0) if dst_groups is None else dst_groups
    output, workspace = plan.allocate_output(), plan.allocate_workspace()
    at_src, at_dst = _make_contiguous(at_src), _make_contiguous(at_dst)
    entries_ptr, occupancy_ptr = workspace.data_ptr(), groups.data_ptr() + plan.reduction.occupancy_offset
    weights_ptr, scales_ptr, scratch_ptr = [entries_ptr + offset for offset in plan.workspace_offsets]
    input_ptrs = _get_pointers(groups, weight, scale)
    launch_with_bounds_check(plan.prepare_launch, plan.address, src, *input_ptrs, entries_ptr, weights_ptr, scales_ptr)
    edge_ptrs = weights_ptr, *_get_pointers(at_src, at_dst), scales_ptr
    plan.reduction(entries_ptr, occupancy_ptr, x.data_ptr(), 0, output.data_ptr(), scratch_ptr, edge_ptrs)
    return output


@triton.jit
def edge_dot_kernel(
    error_ptr: tl.tensor,
    src_ptr: tl.tensor,
    dst_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    at_src_ptr: tl.tensor,
    at_dst_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    output_ptr: tl.tensor,
    edge_count: tl.tensor,
    width: tl.tensor,
    edge_layout: tl.tuple,
    column_layout: tl.tuple,
    src_layout: tl.tuple,
    dst_layout: tl.tuple,
    row_strides: tl.tuple,
    ERROR_MESSAGE: tl.constexpr,
    REVERSE: tl.constexpr,
    ACCUMULATOR_DTYPE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    KEY_SHIFT: tl.constexpr,
    BLOCK_EDGES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Store the dot product of `a[src[e]]` and `b[dst[e]]` in `output[e]`, for each edge `e`.

    Grid: one program per BLOCK_EDGES edges, which loops over the columns in [BLOCK_EDGES, BLOCK_COLUMNS] tiles.

    `a_ptr` and `b_ptr` hold strided matrices with `width` columns. `entries_ptr`, if given, holds the edges sorted by
    either end, as `row << KEY_SHIFT | edge`; in that order the rows of that end are reused from the cache.
    `at_src_ptr`, `at_dst_ptr` and `scale_ptr` are the optional fields of `EdgeList`, the first two contiguous.
    `edge_layout` has the strides of `src`, `dst` and `scale`.
    """
    edge = tl.program_id(0).to(OFFSET_DTYPE) * BLOCK_EDGES + tl.arange(0, BLOCK_EDGES)
    edge_mask = edge < edge_count
    if entries_ptr is not None:
        edge = (tl.load(entries_ptr + edge, mask=edge_mask, other=0) & ((1 << KEY_SHIFT) - 1)).to(OFFSET_DTYPE)
    src, src_out_of_bounds = linearize_index(src_ptr, compute_offset(edge, edge_layout, 0), edge_mask, src_layout, True)
    dst, dst_out_of_bounds = linearize_index(dst_ptr, compute_offset(edge, edge_layout, 1), edge_mask, dst_layout, True)
    accumulator = tl.full((BLOCK_EDGES, BLOCK_COLUMNS), 0, ACCUMULATOR_DTYPE)
    tile_index = tl.full((), 0, OFFSET_DTYPE)
    while tile_index * BLOCK_COLUMNS < width:
        column = tile_index * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        mask = edge_mask[:, None] & (column < width)[None, :]
        a = tl.load(
            a_ptr + (src * row_strides[0])[:, None] + compute_offset(column, column_layout, 0)[None, :],
            mask=mask,
            other=0,
        )
        b = tl.load(
            b_ptr + (dst * row_strides[1])[:, None] + compute_offset(column, column_layout, 1)[None, :],
            mask=mask,
            other=0,
        )
        product = a.to(ACCUMULATOR_DTYPE) * b.to(ACCUMULATOR_DTYPE)
        if at_src_ptr is not None:
            edge_operands = src, dst, compute_offset(edge, edge_layout, 2), edge_mask
            product *= is_extremum(
                at_src_ptr, at_dst_ptr, scale_ptr, edge_operands, column, width, ACCUMULATOR_DTYPE, REVERSE
            )
        accumulator += product
        tile_index += 1
    tl.store(output_ptr + edge, round_to_dtype(tl.sum(accumulator, 1), output_ptr.dtype.element_ty), mask=edge_mask)
    report_index_error(src_out_of_bounds | dst_out_of_bounds, error_ptr, ERROR_MESSAGE)


@cache_plan
def _build_edge_dot_plan(
    layouts: tuple[LayoutKey, ...],
    compared_dtype: torch.dtype | None,
    reverse: bool,
    grouped_row_count: int | None,
    device: torch.device,
) -> tuple[Address, Launch, Allocator]:
    a, b, src, dst, scale = map(_Layout._make, layouts)
    (edge_count,), width = src.shape, a.shape[1]
    columns = IterationSpace([width], a.strides[1:], b.strides[1:])
    vector_width = columns.compute_vector_width(max(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize), 0)
    block_columns = min(next_power_of_two(width), 32 * vector_width)
    block_edges = DOT_VECTORS_PER_TILE * vector_width // block_columns
    launch = Launch(
        edge_dot_kernel,
        cdiv(edge_count, block_edges),
        device,
        error_ptr=Pointer(torch.int32),
        src_ptr=Pointer(src.dtype),
        dst_ptr=Pointer(dst.dtype),
        entries_ptr=None if grouped_row_count is None else Pointer(torch.int64),
        a_ptr=make_vector_pointer(a.dtype, vector_width),
        b_ptr=make_vector_pointer(b.dtype, vector_width),
        at_src_ptr=make_vector_pointer(compared_dtype, vector_width),
        at_dst_ptr=make_vector_pointer(compared_dtype, vector_width),
        scale_ptr=make_vector_pointer(scale.dtype),
        output_ptr=Pointer(a.dtype),
        edge_count=edge_count,
        width=hint_multiples([width], vector_width)[0],
        edge_layout=IterationSpace([edge_count], src.strides, dst.strides, scale.strides).build_layout(is_outer=True),
        column_layout=columns.build_layout(vector_width),
        src_layout=IndexLayout(0, (a.shape[0],), (1,)),
        dst_layout=IndexLayout(0, (b.shape[0],), (1,)),
        row_strides=(*hint_multiples(a.strides[:1], vector_width), *hint_multiples(b.strides[:1], vector_width)),
        ERROR_MESSAGE=format_index_error(OP_NAME),
        REVERSE=reverse,
        ACCUMULATOR_DTYPE=TRITON_DTYPES[get_accumulator_dtype("add", a.dtype, b.dtype, compared_dtype)],
        OFFSET_DTYPE=select_offset_dtype(_compute_max_extent(a, b, src, dst, scale)),
        KEY_SHIFT=compute_key_shift(edge_count, grouped_row_count or 0),
        BLOCK_EDGES=block_edges,
        BLOCK_COLUMNS=block_columns,
    )
    _resolve_edge_address(b.shape[0], dst)  # only for its checks
    return _resolve_edge_address(a.shape[0], src), launch, make_allocator((edge_count,), a.dtype, device)


def launch_edge_dot(a: Tensor, b: Tensor, edges: EdgeList) -> Tensor:
    """Return the dot product of `a[edges.src[e]]` and `b[edges.dst[e]]` for each edge `e`.

    This runs only as a gradient, after the forward pass has checked the same indices.
    """
    src, dst, src_groups, dst_groups, at_src, at_dst, scale, reverse = edges
    groups, row_count = (src_groups, a.shape[0]) if dst_groups is None else (dst_groups, b.shape[0])
    layouts = _get_layout_key(a), _get_layout_key(b), _get_layout_key(src), _get_layout_key(dst), _get_layout_key(scale)
    compared_dtype = None if at_src is None else at_src.dtype
    address, launch, allocate_output = _build_edge_dot_plan(
        layouts, compared_dtype, reverse, None if groups is None else row_count, a.device
    )
    output, at_src, at_dst = allocate_output(), _make_contiguous(at_src), _make_contiguous(at_dst)
    launch_with_bounds_check(launch, address, src, *_get_pointers(dst, groups, a, b, at_src, at_dst, scale, output))
    return output
