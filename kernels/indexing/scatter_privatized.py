"""`ScatterStrategy.PRIVATIZED`: float sums of narrow rows into a small output, in two launches.

After a global sort, the values of narrow rows would be read a few bytes at a time from random addresses. Here each
program sorts one block of indices at a time, so its reads stay local, and adds each segment's sum to a private copy of
the output. The copies are then summed. Blocks are assigned to programs by size alone, so results are deterministic.
"""

import torch
import triton
import triton.language as tl

from minigrad.kernels.indexing.scatter_strategy import ScatterProblem
from minigrad.kernels.runtime.iteration import (
    compute_offset,
    hint_multiples,
    linearize_index,
    report_index_error,
    round_to_dtype,
    sync_dependent_launch,
)
from minigrad.kernels.runtime.launch import (
    Launch,
    Pointer,
    cdiv,
    make_vector_pointer,
    next_power_of_two,
    select_offset_dtype,
)
from minigrad.kernels.runtime.private import make_allocator
from minigrad.kernels.segment.grouping import compute_thread_bits
from minigrad.kernels.segment.reduce_kernel import BASE, OUTPUT, VALUES
from minigrad.kernels.segment.reduce_launch import compute_row_vector_width, get_accumulator_dtype
from minigrad.kernels.segment.scan import scan_segments
from minigrad.kernels.segment.sort import INDEX_OPERAND, KEY_OPERAND, sort_bitonic

BLOCK_BITS, NUM_WARPS, MAX_TILE_COLUMNS = 8, 4, 16  # a block has 2**BLOCK_BITS indices
MAX_PROGRAMS, MAX_COPIED_ELEMENTS = 2112, 2**23  # both limit the number of copies
# A tile of the final sum has SUM_TILE_SIZE values, from the small or the large number of copies.
SUM_TILE_SIZE, SMALL_TILE_COPIES, LARGE_TILE_COPIES = 2048, 16, 128


@triton.jit
def reduce_block(
    index_operands: tl.tuple,
    values_operands: tl.tuple,
    block_start: tl.tensor,
    column: tl.tensor,
    WRAP_NEGATIVE: tl.constexpr,
    REDUCE: tl.constexpr,
    ACCUMULATOR_DTYPE: tl.constexpr,
    BLOCK_BITS: tl.constexpr,
    THREAD_BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Sort the 2**BLOCK_BITS indices from `block_start`, and reduce the values of each segment.

    Only the low `31 - BLOCK_BITS` bits of a key are sorted, so in a larger output one row can have several segments.

    Returns:
        The sorted keys; which of them end a segment; the segmented scan of the values, [2**BLOCK_BITS, len(column)],
        which holds each segment's total at its end; and which indices are out of bounds.
    """
    index_ptr, index_count, key_layout, index_layout = index_operands
    values_ptr, width, position_layout, column_layout = values_operands
    block_offset = tl.arange(0, 1 << BLOCK_BITS)
    last_offset: tl.constexpr = (1 << BLOCK_BITS) - 1
    position = block_start + block_offset
    key, out_of_bounds = linearize_index(
        index_ptr,
        compute_offset(position, key_layout, INDEX_OPERAND),
        position < index_count,
        index_layout,
        WRAP_NEGATIVE,
    )
    key = tl.where(position < index_count, key + compute_offset(position, key_layout, KEY_OPERAND), -1)
    order = (
        sort_bitonic((key.to(tl.int32) << BLOCK_BITS | block_offset) & 0x7FFFFFFF, BLOCK_BITS, THREAD_BITS)
        & last_offset
    )
    key = tl.gather(key, order, 0)
    starts_segment = key != tl.gather(key, tl.maximum(block_offset - 1, 0), 0)
    ends_segment = (key != tl.gather(key, tl.minimum(block_offset + 1, last_offset), 0)) | (block_offset == last_offset)
    values_offset = (
        compute_offset(block_start + order, position_layout, 0)[:, None]
        + compute_offset(column, column_layout, VALUES)[None, :]
    )
    values = tl.load(values_ptr + values_offset, mask=(key >= 0)[:, None] & (column < width)[None, :], other=0)
    return (
        key,
        ends_segment & (key >= 0),
        scan_segments(starts_segment[:, None], values.to(ACCUMULATOR_DTYPE), REDUCE),
        out_of_bounds,
    )


@triton.jit
def scatter_privatized_kernel(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    values_ptr: tl.tensor,
    copies_ptr: tl.tensor,
    copy_count: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    position_layout: tl.tuple,
    column_layout: tl.tuple,
    index_count: tl.tensor,
    key_layout: tl.tuple,
    index_layout: tl.tuple,
    WRAP_NEGATIVE: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    BLOCK_BITS: tl.constexpr,
    THREAD_BITS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Bounds-check the index, and sum every `copy_count`-th block of values into one private copy of the output.

    Grid: one program per copy and column tile, which loops over tiles of [2**BLOCK_BITS, TILE_COLUMNS] values.

    Args:
        values_ptr: [index_count, width].
        copies_ptr: Output, contiguous [copy_count, row_count, width] in the accumulator dtype. The kernel zeroes it.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    tile_count, block_offset = tl.cdiv(width, TILE_COLUMNS), tl.arange(0, 1 << BLOCK_BITS)
    copy, column = (
        tl.program_id(0) // tile_count,
        tl.program_id(0) % tile_count * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS),
    )
    copy_ptr, column_mask = copies_ptr + (copy * row_count * width + column)[None, :], (column < width)[None, :]
    row = 0
    while row < row_count:
        tl.store(
            copy_ptr + ((row + block_offset) * width)[:, None],
            0,
            mask=(row + block_offset < row_count)[:, None] & column_mask,
        )
        row += 1 << BLOCK_BITS

    block_start, any_out_of_bounds = copy.to(OFFSET_DTYPE) << BLOCK_BITS, tl.full(block_offset.shape, 0, tl.int1)
    while block_start < index_count:
        index_operands, values_operands = (
            (index_ptr, index_count, key_layout, index_layout),
            (values_ptr, width, position_layout, column_layout),
        )
        key, ends_segment, totals, out_of_bounds = reduce_block(
            index_operands,
            values_operands,
            block_start,
            column.to(OFFSET_DTYPE),
            WRAP_NEGATIVE,
            "add",
            copies_ptr.dtype.element_ty,
            BLOCK_BITS,
            THREAD_BITS,
        )
        any_out_of_bounds |= out_of_bounds
        tl.debug_barrier()  # another thread may have written these rows last
        tile_ptr, mask = copy_ptr + (key * width)[:, None], ends_segment[:, None] & column_mask
        tl.store(tile_ptr, tl.load(tile_ptr, mask=mask) + totals, mask=mask)
        block_start += copy_count.to(OFFSET_DTYPE) << BLOCK_BITS
    report_index_error(any_out_of_bounds, error_ptr, ERROR_MESSAGE)


@triton.jit
def scatter_sum_copies_kernel(
    copies_ptr: tl.tensor,
    base_ptr: tl.tensor,
    output_ptr: tl.tensor,
    copy_count: tl.tensor,
    element_count: tl.tensor,
    width: tl.tensor,
    row_layout: tl.tuple,
    column_layout: tl.tuple,
    OFFSET_DTYPE: tl.constexpr,
    TILE_COPIES: tl.constexpr,
    TILE_ELEMENTS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Sum the private copies and the base into the output.

    Grid: one program per TILE_ELEMENTS output elements, which loops over tiles of [TILE_COPIES, TILE_ELEMENTS].

    Args:
        copies_ptr: Contiguous [copy_count, element_count].
        base_ptr: [row_count, width], or None.
        output_ptr: Output, [row_count, width].
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    element = tl.program_id(0) * TILE_ELEMENTS + tl.arange(0, TILE_ELEMENTS)
    totals, first_copy = tl.full((TILE_COPIES, TILE_ELEMENTS), 0, copies_ptr.dtype.element_ty), 0
    while first_copy < copy_count:
        copy = first_copy + tl.arange(0, TILE_COPIES)[:, None]
        mask = (copy < copy_count) & (element < element_count)[None, :]
        totals += tl.load(copies_ptr + copy * element_count + element[None, :], mask=mask, other=0)
        first_copy += TILE_COPIES
    row, column, total = (element // width).to(OFFSET_DTYPE), (element % width).to(OFFSET_DTYPE), tl.sum(totals, 0)
    if base_ptr is not None:
        base = tl.load(
            base_ptr + compute_offset(row, row_layout, BASE) + compute_offset(column, column_layout, BASE),
            mask=element < element_count,
        )
        total = tl.where(total == 0, base.to(total.dtype), base.to(total.dtype) + total)  # preserves a base of -0.0
    output_ptr += compute_offset(row, row_layout, OUTPUT) + compute_offset(column, column_layout, OUTPUT)
    tl.store(output_ptr, round_to_dtype(total, output_ptr.dtype.element_ty), mask=element < element_count)


class PrivatizedScatter:
    """The launches of `ScatterStrategy.PRIVATIZED` for one `ScatterProblem`."""

    def __init__(self, problem: ScatterProblem) -> None:
        keys, dtype, device, width = problem.keys, problem.dtype, problem.device, problem.column_space.element_count
        accumulator_dtype = get_accumulator_dtype("add", dtype, problem.values_dtype)
        element_count, tile_columns = keys.row_count * width, min(next_power_of_two(width), MAX_TILE_COLUMNS)
        block_count, tile_count = cdiv(keys.index_count, 1 << BLOCK_BITS), cdiv(width, tile_columns)
        vector_width = min(compute_row_vector_width(problem.row_space, problem.column_space, dtype), tile_columns)
        copy_count = min(block_count, cdiv(MAX_PROGRAMS, tile_count), cdiv(MAX_COPIED_ELEMENTS, element_count))
        max_position = keys.index_count + (copy_count << BLOCK_BITS)
        offset_dtype = select_offset_dtype(problem.max_extent, keys.index_extent, max_position)
        self._allocate_copies = make_allocator((copy_count, element_count), accumulator_dtype, device)
        self._sum_blocks = Launch(
            scatter_privatized_kernel,
            copy_count * tile_count,
            device,
            NUM_WARPS,
            error_ptr=Pointer(torch.int32),
            index_ptr=Pointer(keys.index_dtype),
            values_ptr=make_vector_pointer(problem.values_dtype, vector_width),
            copies_ptr=make_vector_pointer(accumulator_dtype, vector_width),
            copy_count=copy_count,
            row_count=keys.row_count,
            width=hint_multiples([width], vector_width)[0],
            position_layout=problem.position_space.build_layout(vector_width, is_outer=True),
            column_layout=problem.column_space.build_layout(vector_width),
            **keys.build_arguments() | {"OFFSET_DTYPE": offset_dtype},
            BLOCK_BITS=BLOCK_BITS,
            THREAD_BITS=compute_thread_bits(NUM_WARPS),
            TILE_COLUMNS=tile_columns,
        )
        tile_copies = SMALL_TILE_COPIES if copy_count <= 2 * SMALL_TILE_COPIES else LARGE_TILE_COPIES
        tile_elements = SUM_TILE_SIZE // tile_copies
        self._sum_copies = Launch(
            scatter_sum_copies_kernel,
            cdiv(element_count, tile_elements),
            device,
            copies_ptr=Pointer(accumulator_dtype),
            base_ptr=Pointer(dtype) if problem.has_base else None,
            output_ptr=Pointer(dtype),
            copy_count=copy_count,
            element_count=element_count,
            width=width,
            row_layout=problem.row_space.build_layout(is_outer=True),
            column_layout=problem.column_space.build_layout(),
            OFFSET_DTYPE=offset_dtype,
            TILE_COPIES=tile_copies,
            TILE_ELEMENTS=tile_elements,
        )

    def __call__(self, error_ptr: int, index_ptr: int, values_ptr: int, base_ptr: int, output_ptr: int) -> None:
        copies = self._allocate_copies()
        self._sum_blocks(error_ptr, index_ptr, values_ptr, copies.data_ptr())
        self._sum_copies(copies.data_ptr(), base_ptr, output_ptr)
