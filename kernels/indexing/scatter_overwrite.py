"""`ScatterStrategy.OVERWRITE`: `reduce="none"` without a sort.

A row's last writer is the maximum of the positions that index it, which does not depend on the order of the atomics.
"""

import torch
import triton
import triton.language as tl

from minigrad.kernels.indexing.scatter_strategy import ScatterProblem
from minigrad.kernels.runtime.iteration import compute_offset, hint_multiples, linearize_index, report_index_error
from minigrad.kernels.runtime.launch import (
    Launch,
    Pointer,
    cdiv,
    get_bitcast_dtype,
    make_vector_pointer,
    select_offset_dtype,
)
from minigrad.kernels.segment.reduce_kernel import BASE, OUTPUT, VALUES, compute_tile_indices, compute_tile_pointers
from minigrad.kernels.segment.reduce_launch import compute_row_vector_width, select_fill_tile
from minigrad.kernels.segment.sort import INDEX_OPERAND, KEY_OPERAND

BLOCK_SIZE = 512
FIRST_LAUNCH_BLOCKS = 16


@triton.jit
def scatter_last_writer_kernel(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    last_writers_ptr: tl.tensor,
    last_block: tl.tensor,
    index_count: tl.tensor,
    key_layout: tl.tuple,
    index_layout: tl.tuple,
    WRAP_NEGATIVE: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Bounds-check the index, and record each row's last writer.

    Atomics on one address are serialized, so a position is skipped if the next index is equal or a later position is
    already recorded. Processing the blocks in reverse makes that the usual case for a frequent row.

    Grid: one program per block of [BLOCK_SIZE] indices, from `last_block` down.

    Args:
        last_writers_ptr: Zeroed [row_count]. Each indexed row is set to its last position plus 1.
    """
    position = (last_block - tl.program_id(0)).to(OFFSET_DTYPE) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    key, out_of_bounds = linearize_index(
        index_ptr,
        compute_offset(position, key_layout, INDEX_OPERAND),
        position < index_count,
        index_layout,
        WRAP_NEGATIVE,
    )
    next_key = linearize_index(
        index_ptr,
        compute_offset(position + 1, key_layout, INDEX_OPERAND),
        position + 1 < index_count,
        index_layout,
        WRAP_NEGATIVE,
    )[0] + compute_offset(position + 1, key_layout, KEY_OPERAND)
    key += compute_offset(position, key_layout, KEY_OPERAND)
    is_candidate = (position < index_count) & ((key != next_key) | (position + 1 == index_count))
    is_candidate &= tl.load(last_writers_ptr + key, mask=is_candidate) <= position
    tl.atomic_max(
        last_writers_ptr + key, (position + 1).to(last_writers_ptr.dtype.element_ty), mask=is_candidate, sem="relaxed"
    )
    report_index_error(out_of_bounds, error_ptr, ERROR_MESSAGE)


@triton.jit
def scatter_overwrite_kernel(
    last_writers_ptr: tl.tensor,
    values_ptr: tl.tensor,
    base_ptr: tl.tensor,
    output_ptr: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    position_layout: tl.tuple,
    row_layout: tl.tuple,
    column_layout: tl.tuple,
    OFFSET_DTYPE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Write each output row once: the values of its last writer, or the base if it has none.

    Grid: one program per output tile of [TILE_ROWS, TILE_COLUMNS].

    Args:
        last_writers_ptr: The output of `scatter_last_writer_kernel`.
        values_ptr: [index_count, width].
        base_ptr: [row_count, width].
        output_ptr: Output, [row_count, width].
    """
    row, column = compute_tile_indices(tl.program_id(0).to(OFFSET_DTYPE), width, TILE_ROWS, TILE_COLUMNS)
    last_writer = tl.load(last_writers_ptr + row, mask=row < row_count, other=0).to(OFFSET_DTYPE)
    mask, has_writer = (row < row_count)[:, None] & (column < width)[None, :], (last_writer > 0)[:, None]
    values_offset = (
        compute_offset(last_writer - 1, position_layout, 0)[:, None]
        + compute_offset(column, column_layout, VALUES)[None, :]
    )
    values = tl.load(values_ptr + values_offset, mask=mask & has_writer)
    base = tl.load(
        compute_tile_pointers(base_ptr, row, column, row_layout, column_layout, BASE), mask=mask & ~has_writer
    )
    tl.store(
        compute_tile_pointers(output_ptr, row, column, row_layout, column_layout, OUTPUT),
        tl.where(has_writer, values, base),
        mask=mask,
    )


class OverwriteScatter:
    """The launches of `ScatterStrategy.OVERWRITE` for one `ScatterProblem`."""

    def __init__(self, problem: ScatterProblem) -> None:
        keys, device, width = problem.keys, problem.device, problem.column_space.element_count
        position_dtype = torch.int32 if keys.index_count < 2**31 - 1 else torch.int64
        self._last_writers_layout = keys.row_count, position_dtype, device
        block_count = cdiv(keys.index_count, BLOCK_SIZE)
        # A small first launch records the frequent rows before the whole GPU contends for them.
        first_count = min(FIRST_LAUNCH_BLOCKS, block_count)
        remaining_count = block_count - first_count
        self._last_writer_launches = [
            Launch(
                scatter_last_writer_kernel,
                program_count,
                device,
                error_ptr=Pointer(torch.int32),
                index_ptr=Pointer(keys.index_dtype),
                last_writers_ptr=Pointer(position_dtype),
                last_block=last_block,
                **keys.build_arguments(),
                BLOCK_SIZE=BLOCK_SIZE,
            )
            for program_count, last_block in [(first_count, block_count - 1), (remaining_count, remaining_count - 1)]
        ]
        vector_width = compute_row_vector_width(problem.row_space, problem.column_space, problem.dtype)
        tile_rows, tile_columns = select_fill_tile(width, vector_width, num_warps=4, loads_per_thread=4)
        data_pointer = make_vector_pointer(get_bitcast_dtype(problem.dtype), vector_width)
        self._write_rows = Launch(
            scatter_overwrite_kernel,
            cdiv(keys.row_count, tile_rows) * cdiv(width, tile_columns),
            device,
            last_writers_ptr=Pointer(position_dtype),
            values_ptr=data_pointer,
            base_ptr=data_pointer,
            output_ptr=data_pointer,
            row_count=keys.row_count,
            width=hint_multiples([width], vector_width)[0],
            position_layout=problem.position_space.build_layout(vector_width, is_outer=True),
            row_layout=problem.row_space.build_layout(vector_width, is_outer=True),
            column_layout=problem.column_space.build_layout(vector_width),
            OFFSET_DTYPE=select_offset_dtype(problem.max_extent, keys.index_count),
            TILE_ROWS=tile_rows,
            TILE_COLUMNS=tile_columns,
        )

    def __call__(self, error_ptr: int, index_ptr: int, values_ptr: int, base_ptr: int, output_ptr: int) -> None:
        row_count, dtype, device = self._last_writers_layout
        last_writers = torch.zeros(row_count, dtype=dtype, device=device)
        for launch in self._last_writer_launches:
            launch(error_ptr, index_ptr, last_writers.data_ptr())
        self._write_rows(last_writers.data_ptr(), values_ptr, base_ptr, output_ptr)
