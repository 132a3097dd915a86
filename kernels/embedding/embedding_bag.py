"""The forward pass of `embedding_bag`. The items of a bag are already adjacent, so it needs no sort."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from minigrad.kernels.runtime.address import Address, check_offsets, resolve_kernel_address
from minigrad.kernels.runtime.index_errors import is_checked_mode, launch_with_bounds_check, run_or_defer_check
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
from minigrad.kernels.segment.reduce_launch import get_accumulator_dtype

OP_NAME = "embedding_bag"
NUM_WARPS = 2
LOADS_PER_THREAD = 4  # in flight at once
MAX_THREADS_PER_ROW = 16
# Bags of at least this mean length are few, so each is split among more programs, by columns.
MIN_LONG_BAG_LENGTH = 512
LONG_BAG_NUM_WARPS = 8
LONG_BAG_MAX_THREADS_PER_ROW = 2


@triton.jit
def embedding_bag_kernel(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    table_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    output_ptr: tl.tensor,
    item_count: tl.tensor,
    bag_count: tl.tensor,
    offset_count: tl.tensor,
    padding_idx: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_layout: tl.tuple,
    index_layout: tl.tuple,
    ERROR_MESSAGE: tl.constexpr,
    REDUCE: tl.constexpr,
    ACCUMULATOR_DTYPE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    BLOCK_BAGS: tl.constexpr,
    BLOCK_ITEMS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Reduce the rows `table[index[i]]` over the items `i` of each bag.

    Grid: one program per BLOCK_BAGS bags and BLOCK_COLUMNS columns. It loops over the items in tiles of
    [BLOCK_BAGS, BLOCK_ITEMS, BLOCK_COLUMNS], and reduces the item dimension at the end.

    `index_ptr` and the optional `weights_ptr` hold `item_count` contiguous values. `offsets_ptr` holds the start of
    each bag and, if `offset_count > bag_count`, the end of the last. `table_ptr` is a strided matrix, and `output_ptr`
    a contiguous [bag_count, width] one. For "argmax" it receives the row of the first maximum, or -1 for an empty bag.
    """
    column_tile_count, program = tl.cdiv(width, BLOCK_COLUMNS).to(OFFSET_DTYPE), tl.program_id(0).to(OFFSET_DTYPE)
    bag = program // column_tile_count * BLOCK_BAGS + tl.arange(0, BLOCK_BAGS)[:, None, None]
    column = program % column_tile_count * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, None, :]
    start = tl.load(offsets_ptr + bag, mask=bag < bag_count, other=0).to(tl.int64)
    end = tl.load(offsets_ptr + bag + 1, mask=bag + 1 < offset_count, other=0).to(tl.int64)
    end = tl.where((bag + 1 == offset_count) & (bag < bag_count), item_count.to(tl.int64), end)
    invalid_offsets = (start < 0) | (start > end) | (end > item_count) | ((bag == 0) & (start != 0))
    length = tl.where(invalid_offsets, 0, end - start).to(OFFSET_DTYPE)
    max_length, first_item = tl.max(length), tl.where(invalid_offsets, 0, start).to(OFFSET_DTYPE)

    accumulator = tl.full((BLOCK_BAGS, BLOCK_ITEMS, BLOCK_COLUMNS), 0, ACCUMULATOR_DTYPE)
    argmax_item = tl.full((BLOCK_BAGS, BLOCK_ITEMS, BLOCK_COLUMNS), 0, OFFSET_DTYPE) + item_count.to(OFFSET_DTYPE)
    term_counts = tl.full((BLOCK_BAGS, BLOCK_ITEMS, 1), 0, OFFSET_DTYPE)
    has_error = tl.broadcast_to(invalid_offsets, (BLOCK_BAGS, BLOCK_ITEMS, 1))
    item_offset = tl.full((), 0, OFFSET_DTYPE)
    while item_offset < max_length:
        item = item_offset + tl.arange(0, BLOCK_ITEMS)[None, :, None]
        row, out_of_bounds = linearize_index(index_ptr, first_item + item, item < length, index_layout, False)
        has_error |= out_of_bounds
        item_mask = (item < length) & (row != padding_idx)
        value_ptr = table_ptr + row * row_stride + compute_offset(column, column_layout, 0)
        value = tl.load(value_ptr, mask=item_mask & (column < width), other=0).to(ACCUMULATOR_DTYPE)
        if REDUCE == "argmax":
            is_new_maximum = item_mask & (
                (argmax_item == item_count) | (value > accumulator) | ((value != value) & (accumulator == accumulator))
            )
            accumulator, argmax_item = (
                tl.where(is_new_maximum, value, accumulator),
                tl.where(is_new_maximum, first_item + item, argmax_item),
            )
        else:
            if weights_ptr is not None:
                value *= tl.load(weights_ptr + first_item + item, mask=item_mask, other=0).to(ACCUMULATOR_DTYPE)
            accumulator += value
            term_counts += item_mask.to(OFFSET_DTYPE)
        item_offset += BLOCK_ITEMS

    output_mask = (bag < bag_count) & (column < width)
    if REDUCE == "argmax":
        is_nan = accumulator != accumulator
        maximum = tl.max(tl.where((argmax_item < item_count) & ~is_nan, accumulator, float("-inf")), 1, keep_dims=True)
        is_maximum = tl.where(tl.max(is_nan.to(tl.int32), 1, keep_dims=True) > 0, is_nan, accumulator == maximum)
        first_argmax = tl.min(tl.where(is_maximum, argmax_item, item_count.to(OFFSET_DTYPE)), 1, keep_dims=True)
        result = tl.load(index_ptr + first_argmax, mask=output_mask & (first_argmax < item_count), other=-1)
    else:
        result = tl.sum(accumulator, 1, keep_dims=True)
        if REDUCE == "mean":
            divisor = tl.broadcast_to(
                tl.maximum(tl.sum(term_counts, 1, keep_dims=True), 1).to(ACCUMULATOR_DTYPE), result.shape
            )
            result = tl.div_rn(result, divisor) if result.dtype == tl.float32 else result / divisor
    tl.store(output_ptr + bag * width + column, round_to_dtype(result, output_ptr.dtype.element_ty), mask=output_mask)
    report_index_error(has_error, error_ptr, ERROR_MESSAGE)


@cache_plan
def _build_embedding_bag_plan(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    has_weights: bool,
    item_count: int,
    index_dtype: torch.dtype,
    offset_count: int,
    offsets_dtype: torch.dtype,
    bag_count: int,
    padding_idx: int,
    reduce: str,
) -> tuple[Address, Launch, Allocator]:
    check_operands(OP_NAME, dtype)
    address, width = resolve_kernel_address(OP_NAME, 0, shape, (item_count,), index_dtype), shape[1]
    columns, mean_length = IterationSpace([width], strides[1:]), cdiv(item_count, max(bag_count, 1))
    vector_width = columns.compute_vector_width(dtype, 0)
    num_warps, threads_per_row = NUM_WARPS, MAX_THREADS_PER_ROW
    if mean_length >= MIN_LONG_BAG_LENGTH:
        num_warps, threads_per_row = LONG_BAG_NUM_WARPS, LONG_BAG_MAX_THREADS_PER_ROW
    block_columns = min(next_power_of_two(width), threads_per_row * max(vector_width, 4))
    rows_per_tile = max(32 * num_warps * LOADS_PER_THREAD * vector_width // block_columns, 1)
    block_items = min(4 if mean_length <= 8 else 16 if mean_length <= 64 else rows_per_tile, rows_per_tile)
    output_dtype = index_dtype if reduce == "argmax" else dtype
    launch = Launch(
        embedding_bag_kernel,
        cdiv(bag_count, rows_per_tile // block_items) * cdiv(width, block_columns),
        device,
        num_warps,
        error_ptr=Pointer(torch.int32),
        index_ptr=Pointer(index_dtype),
        offsets_ptr=Pointer(offsets_dtype),
        table_ptr=make_vector_pointer(dtype, vector_width),
        weights_ptr=make_vector_pointer(dtype if has_weights else None),
        output_ptr=make_vector_pointer(output_dtype, vector_width),
        item_count=item_count,
        bag_count=bag_count,
        offset_count=offset_count,
        padding_idx=padding_idx,
        width=hint_multiples([width], vector_width)[0],
        row_stride=hint_multiples(strides[:1], vector_width)[0],
        column_layout=columns.build_layout(vector_width),
        index_layout=IndexLayout(0, address.bounds, (1,)),
        ERROR_MESSAGE=f"{format_index_error(OP_NAME)}, or offsets out of order",
        REDUCE=reduce,
        ACCUMULATOR_DTYPE=TRITON_DTYPES[get_accumulator_dtype("add", dtype)],
        OFFSET_DTYPE=select_offset_dtype(item_count, bag_count * width, compute_extent(shape, strides)),
        BLOCK_BAGS=rows_per_tile // block_items,
        BLOCK_ITEMS=block_items,
        BLOCK_COLUMNS=block_columns,
    )
    return address, launch, make_allocator((bag_count, width), output_dtype, device)


def launch_embedding_bag(
    table: Tensor, weights: Tensor | None, index: Tensor, offsets: Tensor, bag_count: int, padding_idx: int, reduce: str
) -> Tensor:
    """Return a `[bag_count, table.shape[1]]` tensor. `reduce` is "add", "mean" or "argmax"."""
    index, offsets, item_count = index.contiguous(), offsets.contiguous(), index.shape[0]
    weights = None if weights is None else weights.contiguous()
    layout = table.shape, table.stride(), table.dtype, table.device
    address, launch, allocate_output = _build_embedding_bag_plan(
        *layout,
        weights is not None,
        item_count,
        index.dtype,
        offsets.shape[0],
        offsets.dtype,
        bag_count,
        padding_idx,
        reduce,
    )
    if is_checked_mode():
        run_or_defer_check(check_offsets, OP_NAME, offsets, item_count)
    output, weights_ptr = allocate_output(), 0 if weights is None else weights.data_ptr()
    launch_with_bounds_check(
        launch, address, index, offsets.data_ptr(), table.data_ptr(), weights_ptr, output.data_ptr()
    )
    return output
