"""`ScatterStrategy.ATOMIC`: maxima, minima and integer sums of narrow rows, by integer atomics on the output.

These reductions do not depend on the order of the atomics. Each program first reduces the duplicates within its block,
so a frequent row takes one atomic per block. `scatter_fixed_point.py` uses the same kernel for its first launch.
"""

import torch
import triton
import triton.language as tl

from minigrad.kernels.indexing.scatter_privatized import reduce_block
from minigrad.kernels.indexing.scatter_strategy import ScatterProblem
from minigrad.kernels.runtime.device_math import bitcast_with_extreme_nan
from minigrad.kernels.runtime.iteration import hint_multiples, report_index_error, sync_dependent_launch
from minigrad.kernels.runtime.launch import (
    Launch,
    Pointer,
    cdiv,
    make_vector_pointer,
    next_power_of_two,
    select_offset_dtype,
)
from minigrad.kernels.segment.grouping import Prefill, compute_thread_bits
from minigrad.kernels.segment.reduce_kernel import OUTPUT, compute_tile_pointers
from minigrad.kernels.segment.sort import fill_bytes

BLOCK_BITS, NUM_WARPS, MAX_TILE_COLUMNS = 8, 4, 8  # a block has 2**BLOCK_BITS indices
FILL_BLOCK_BYTES = 2**14

_FILL_POINTER = Pointer(torch.uint8, 16)


@triton.jit
def scatter_prefill_kernel(
    output_ptr: tl.tensor,
    base_ptr: tl.tensor,
    byte_count: tl.tensor,
    BLOCK_BYTES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Copy `byte_count` bytes from `base_ptr` to `output_ptr`, or zero them if `base_ptr` is None.

    Grid: one program per block of [BLOCK_BYTES] bytes.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    fill_bytes(tl.program_id(0), output_ptr, base_ptr, byte_count, BLOCK_BYTES)


@triton.jit
def _reduce_atomically(output_ptr: tl.tensor, value: tl.tensor, mask: tl.tensor, REDUCE: tl.constexpr) -> None:
    """Reduce `value` into the output with integer atomics.

    A maximum or minimum is skipped where the output is NaN or already more extreme. Floats are compared by their bits,
    whose order is that of the values if the sign bit is clear, and the reverse if it is set.
    """
    if REDUCE == "add":
        tl.atomic_add(output_ptr, value, mask, sem="relaxed")
    else:
        current = tl.load(output_ptr, mask)
        update_mask = mask & (current == current) & ~(current > value if REDUCE == "max" else current < value)
        if value.dtype.is_floating():
            value = bitcast_with_extreme_nan(value, REDUCE)
            unsigned_dtype: tl.constexpr = tl.uint64 if value.dtype == tl.int64 else tl.uint32
            unsigned_ptr, negative_mask = output_ptr.to(tl.pointer_type(unsigned_dtype)), update_mask & (value < 0)
            if REDUCE == "max":
                tl.atomic_min(unsigned_ptr, value.to(unsigned_dtype), negative_mask, sem="relaxed")
            else:
                tl.atomic_max(unsigned_ptr, value.to(unsigned_dtype), negative_mask, sem="relaxed")
            output_ptr, update_mask = output_ptr.to(tl.pointer_type(value.dtype)), update_mask & (value >= 0)
        if REDUCE == "max":
            tl.atomic_max(output_ptr, value, update_mask, sem="relaxed")
        else:
            tl.atomic_min(output_ptr, value, update_mask, sem="relaxed")


@triton.jit
def scatter_blocks_kernel(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    values_ptr: tl.tensor,
    output_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    zeroed_ptr: tl.tensor,
    zeroed_byte_count: tl.tensor,
    width: tl.tensor,
    position_layout: tl.tuple,
    row_layout: tl.tuple,
    column_layout: tl.tuple,
    index_count: tl.tensor,
    key_layout: tl.tuple,
    index_layout: tl.tuple,
    WRAP_NEGATIVE: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    REDUCE: tl.constexpr,
    BLOCK_BITS: tl.constexpr,
    THREAD_BITS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    FILL_BLOCK_BYTES: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Bounds-check the index and reduce each block. Apply the totals atomically or, with `keys_ptr`, store them.

    Grid: one program per tile of [2**BLOCK_BITS, TILE_COLUMNS] values, then one per [FILL_BLOCK_BYTES] to zero.

    Args:
        values_ptr: [index_count, width].
        output_ptr: The initialized output, [row_count, width]. With `keys_ptr`: the partial sums, contiguous
            [index_count, width].
        keys_ptr: Output, int32 [index_count]: the row of each partial sum, or -1 where none was stored; or None.
        zeroed_ptr: With `keys_ptr`, a buffer of `zeroed_byte_count` bytes to zero; else None.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    program, tile_count = tl.program_id(0), tl.cdiv(width, TILE_COLUMNS)
    fill_block = program - tl.cdiv(index_count, 1 << BLOCK_BITS).to(tl.int32) * tile_count
    if fill_block < 0:
        block_start = (program // tile_count).to(OFFSET_DTYPE) << BLOCK_BITS
        column = (program % tile_count * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)).to(OFFSET_DTYPE)
        index_operands, values_operands = (
            (index_ptr, index_count, key_layout, index_layout),
            (values_ptr, width, position_layout, column_layout),
        )
        key, ends_segment, totals, out_of_bounds = reduce_block(
            index_operands,
            values_operands,
            block_start,
            column,
            WRAP_NEGATIVE,
            REDUCE,
            output_ptr.dtype.element_ty,
            BLOCK_BITS,
            THREAD_BITS,
        )
        mask = ends_segment[:, None] & (column < width)[None, :]
        if keys_ptr is None:
            _reduce_atomically(
                compute_tile_pointers(output_ptr, key, column, row_layout, column_layout, OUTPUT), totals, mask, REDUCE
            )
        else:
            position = block_start + tl.arange(0, 1 << BLOCK_BITS)
            tl.store(output_ptr + (position * width)[:, None] + column[None, :], totals, mask)
            tl.store(keys_ptr + position, tl.where(ends_segment, key, -1), position < index_count)
        report_index_error(out_of_bounds, error_ptr, ERROR_MESSAGE)
    elif keys_ptr is not None:
        fill_bytes(fill_block, zeroed_ptr, None, zeroed_byte_count, FILL_BLOCK_BYTES)


def build_blocks_launch(
    problem: ScatterProblem,
    vector_width: int,
    offset_dtype: tl.dtype,
    stores_partial_sums: bool = False,
    zeroed_byte_count: int = 0,
) -> Launch:
    """Build a launch of `scatter_blocks_kernel`. With `stores_partial_sums`, its output is float32 partial sums."""
    keys, width = problem.keys, problem.column_space.element_count
    tile_columns = min(next_power_of_two(width), MAX_TILE_COLUMNS)
    reducer_count = cdiv(keys.index_count, 1 << BLOCK_BITS) * cdiv(width, tile_columns)
    return Launch(
        scatter_blocks_kernel,
        reducer_count + cdiv(zeroed_byte_count, FILL_BLOCK_BYTES),
        problem.device,
        NUM_WARPS,
        error_ptr=Pointer(torch.int32),
        index_ptr=Pointer(keys.index_dtype),
        values_ptr=make_vector_pointer(problem.values_dtype, vector_width),
        output_ptr=make_vector_pointer(torch.float32 if stores_partial_sums else problem.dtype, vector_width),
        keys_ptr=Pointer(torch.int32) if stores_partial_sums else None,
        zeroed_ptr=_FILL_POINTER if stores_partial_sums else None,
        zeroed_byte_count=zeroed_byte_count,
        width=hint_multiples([width], vector_width)[0],
        position_layout=problem.position_space.build_layout(vector_width, is_outer=True),
        row_layout=problem.row_space.build_layout(is_outer=True),
        column_layout=problem.column_space.build_layout(vector_width),
        **keys.build_arguments() | {"OFFSET_DTYPE": offset_dtype},
        REDUCE=problem.reduce,
        BLOCK_BITS=BLOCK_BITS,
        THREAD_BITS=compute_thread_bits(NUM_WARPS),
        TILE_COLUMNS=tile_columns,
        FILL_BLOCK_BYTES=FILL_BLOCK_BYTES,
    )


class AtomicScatter:
    """The launches of `ScatterStrategy.ATOMIC` for one `ScatterProblem`. `prefill` initializes the output."""

    def __init__(self, problem: ScatterProblem, prefill: Prefill) -> None:
        self._prefill_output = Launch(
            scatter_prefill_kernel,
            cdiv(prefill.byte_count, FILL_BLOCK_BYTES),
            problem.device,
            output_ptr=_FILL_POINTER,
            base_ptr=_FILL_POINTER if prefill.copies_base else None,
            byte_count=prefill.byte_count,
            BLOCK_BYTES=FILL_BLOCK_BYTES,
        )
        offset_dtype = select_offset_dtype(problem.max_extent, problem.keys.index_extent, problem.keys.index_count)
        self._reduce_blocks = build_blocks_launch(problem, vector_width=1, offset_dtype=offset_dtype)

    def __call__(self, error_ptr: int, index_ptr: int, values_ptr: int, base_ptr: int, output_ptr: int) -> None:
        self._prefill_output(output_ptr, base_ptr)
        self._reduce_blocks(error_ptr, index_ptr, values_ptr, output_ptr, 0, 0)
