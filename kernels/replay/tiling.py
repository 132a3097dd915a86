"""The tiling that `read_rows_kernel` and `write_rows_kernel` share, and their variable number of field pointers.

The grid has `cdiv(row_count, BLOCK_ROWS) * COLUMN_BLOCK_COUNT` programs. Each program copies one tile of shape
`(BLOCK_ROWS, BLOCK_COLUMNS[i])` for every field `i`, where a column is an element of the flattened field. The tile is
masked out for a field that has fewer than `COLUMN_BLOCK_COUNT` blocks of columns.
"""

from functools import cache
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl

from minigrad.kernels.replay.storage import Field, StorageLayout
from minigrad.kernels.runtime.launch import (
    Pointer,
    cdiv,
    define_kernel,
    make_vector_pointer,
    next_power_of_two,
    select_offset_dtype,
)

BYTES_PER_PROGRAM = 8192
MIN_TILE_ROW_BYTES, MAX_TILE_ROW_BYTES = 64, 4096  # the range of the limit on one row of a field's tile
DEFAULT_BLOCK_ROWS_RANGE = 1, 256


@cache
def generate_field_kernel(function: Any, field_count: int) -> Any:
    """Return the kernel `<function>_kernel`, which takes `field0_ptr, field1_ptr, ...` in place of `field_ptrs`.

    `Launch` needs each per-call pointer as a parameter of its own. The kernel packs them and calls `function`.
    """
    pointers = ", ".join(f"field{i}_ptr" for i in range(field_count))
    parameters = [
        pointers if name == "field_ptrs" else f"{name}: tl.constexpr" if name.isupper() else name
        for name in function.arg_names
    ]
    arguments = [f"({pointers},)" if name == "field_ptrs" else name for name in function.arg_names]
    kernel_name = f"{function.__name__}_kernel"
    source = f"def {kernel_name}({', '.join(parameters)}):\n    function({', '.join(arguments)})\n"
    return define_kernel(kernel_name, source, tl=tl, function=function)


def make_field_pointer(field: Field, dtype: torch.dtype) -> Pointer | None:
    """Declare a pointer to a batch of `field`, aligned for the widest vector that divides the field."""
    return make_vector_pointer(dtype, gcd(field.element_count, 16 // dtype.itemsize))


def compute_tiling(
    layout: StorageLayout,
    row_count: int,
    max_offset: int = 0,
    block_rows_range: tuple[int, int] = DEFAULT_BLOCK_ROWS_RANGE,
) -> tuple[int, dict[str, Any]]:
    """Return the program count and the constexpr arguments. `max_offset` bounds the offsets in an input row."""
    fields, (min_block_rows, max_block_rows) = layout.fields, block_rows_range
    wide_field_count = sum(field.nbytes > MIN_TILE_ROW_BYTES for field in fields)
    byte_limit = 2 * BYTES_PER_PROGRAM // next_power_of_two(wide_field_count)
    byte_limit = min(MAX_TILE_ROW_BYTES, max(MIN_TILE_ROW_BYTES, byte_limit))
    widths = tuple(field.element_count for field in fields)
    block_columns = tuple(
        min(next_power_of_two(field.element_count), byte_limit // field.dtype.itemsize) for field in fields
    )
    column_block_count = max(1, *map(cdiv, widths, block_columns))
    tile_row_bytes = sum(count * field.dtype.itemsize for field, count in zip(fields, block_columns, strict=True))
    block_rows = next_power_of_two(BYTES_PER_PROGRAM // tile_row_bytes + 1) // 2  # rounds down to a power of two
    block_rows = min(max(block_rows, min_block_rows), max_block_rows)
    return cdiv(row_count, block_rows) * column_block_count, {
        "ROW_BYTES": layout.row_bytes,
        "FIELD_OFFSETS": layout.field_offsets,
        "FIELD_WIDTHS": widths,
        "BLOCK_COLUMNS": block_columns,
        "BLOCK_ROWS": block_rows,
        "COLUMN_BLOCK_COUNT": column_block_count,
        "OFFSET_DTYPE": select_offset_dtype(max_offset, column_block_count * max(block_columns)),
    }


@triton.jit
def locate_tile(
    BLOCK_ROWS: tl.constexpr, COLUMN_BLOCK_COUNT: tl.constexpr, OFFSET_DTYPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's batch positions, of shape `(BLOCK_ROWS,)`, and the index of its block of columns."""
    program = tl.program_id(0)
    return (
        (program // COLUMN_BLOCK_COUNT).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS),
        (program % COLUMN_BLOCK_COUNT).to(OFFSET_DTYPE),
    )


@triton.jit
def compute_tile_columns(
    row_mask: tl.tensor, column_block: tl.tensor, FIELD_WIDTH: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the columns of one field's tile, of shape `(1, BLOCK_COLUMNS)`, and the mask of the tile."""
    column = (column_block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    return column, row_mask[:, None] & (column < FIELD_WIDTH)


@triton.jit
def compute_field_pointers(
    rows_ptr: tl.tensor, slot: tl.tensor, ROW_BYTES: tl.constexpr, FIELD_OFFSET: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Return pointers of shape `(BLOCK_ROWS, 1)` to the first element of one field in each `slot`."""
    itemsize: tl.constexpr = DTYPE.primitive_bitwidth // 8
    return rows_ptr.to(tl.pointer_type(DTYPE)) + (slot[:, None] * (ROW_BYTES // itemsize) + FIELD_OFFSET // itemsize)
