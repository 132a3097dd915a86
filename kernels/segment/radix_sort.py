"""Least-significant-digit radix sort of a long index's entries (see `sort.py`).

`radix_read_kernel` runs once. Each digit then takes one pass of the other three kernels. The `unsorted_ptr` flags let
all passes return early if the index is already sorted: flag `1 + i` is written by reader program `i`, and flag 0 is
their maximum.
"""

import triton
import triton.language as tl

from minigrad.kernels.runtime.iteration import report_index_error, sync_dependent_launch
from minigrad.kernels.segment.sort import PADDING_ENTRY, fill_bytes, load_entries, search_sorted, sort_by_digit


@triton.jit
def radix_read_kernel(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    fill_target_ptr: tl.tensor,
    fill_source_ptr: tl.tensor,
    unsorted_ptr: tl.tensor,
    reader_count: tl.tensor,
    fill_byte_count: tl.tensor,
    index_count: tl.tensor,
    key_layout: tl.tuple,
    index_layout: tl.tuple,
    WRAP_NEGATIVE: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    KEY_SHIFT: tl.constexpr,
    FILL_BLOCK_BYTES: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Read and bounds-check the index, store its entries, and detect whether they are already sorted.

    Grid: `reader_count` programs in a grid-stride loop over tiles of [TILE_SIZE] indices, then one program per
    [FILL_BLOCK_BYTES] of the fill target.

    Args:
        entries_ptr: Output, int64 [index_count], in the index's order.
        fill_target_ptr, fill_source_ptr: As for `sort_kernel`.
        unsorted_ptr: Output, uint8 [1 + reader_count].
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    reader = tl.program_id(0)
    if reader < reader_count:
        tile_start = reader.to(OFFSET_DTYPE) * TILE_SIZE
        is_unsorted = tl.full((TILE_SIZE,), 0, tl.int1)
        any_out_of_bounds = is_unsorted
        while tile_start < index_count:
            position = tile_start + tl.arange(0, TILE_SIZE)
            entries, out_of_bounds = load_entries(
                index_ptr, position, index_count, key_layout, index_layout, WRAP_NEGATIVE, KEY_SHIFT
            )
            is_unsorted |= (
                entries
                > load_entries(
                    index_ptr, position + 1, index_count, key_layout, index_layout, WRAP_NEGATIVE, KEY_SHIFT
                )[0]
            )
            tl.store(entries_ptr + position, entries, mask=position < index_count)
            any_out_of_bounds |= out_of_bounds
            tile_start += reader_count * TILE_SIZE
        tl.store(unsorted_ptr + 1 + reader, tl.max(is_unsorted.to(tl.int32)))
        report_index_error(any_out_of_bounds, error_ptr, ERROR_MESSAGE)
    else:
        fill_bytes(reader - reader_count, fill_target_ptr, fill_source_ptr, fill_byte_count, FILL_BLOCK_BYTES)


@triton.jit
def radix_sort_blocks_kernel(
    unsorted_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    digits_ptr: tl.tensor,
    bin_starts_ptr: tl.tensor,
    index_count: tl.tensor,
    reader_count: tl.tensor,
    digit_shift: tl.tensor,
    digit_bits: tl.tensor,
    MAX_READERS: tl.constexpr,
    BLOCK_BITS: tl.constexpr,
    THREAD_BITS: tl.constexpr,
    BIN_COUNT: tl.constexpr,
) -> None:
    """Sort each block by one digit, and store the offset in the block at which each bin (digit value) starts.

    Grid: one program per block of [2**BLOCK_BITS] entries. This kernel does not use programmatic dependent launch:
    started early, its programs would all be scheduled on the few multiprocessors that are free.

    Args:
        unsorted_ptr: The readers' flags. Program 0 stores their maximum in flag 0.
        entries_ptr: int64 [index_count], sorted by the lower digits.
        blocks_ptr: Output, int64 [block_count, 2**BLOCK_BITS].
        digits_ptr: Scratch, int16 [block_count, 2**BLOCK_BITS]: the digits of `blocks_ptr`.
        bin_starts_ptr: Output, int16 [block_count, BIN_COUNT].
    """
    block = tl.program_id(0).to(tl.int64)
    reader = tl.arange(0, MAX_READERS)
    is_unsorted = tl.max(tl.load(unsorted_ptr + 1 + reader, mask=reader < reader_count, other=0))
    tl.store(unsorted_ptr, is_unsorted, mask=block == 0)
    if is_unsorted != 0:
        block_start, block_offset = block << BLOCK_BITS, tl.arange(0, 1 << BLOCK_BITS)
        entries = tl.load(
            entries_ptr + block_start + block_offset,
            mask=block_offset < tl.minimum(index_count - block_start, 1 << BLOCK_BITS).to(tl.int32),
            other=PADDING_ENTRY,
        )
        entries = sort_by_digit(entries, digit_shift, digit_bits, tl.int32, BLOCK_BITS, THREAD_BITS)
        tl.store(blocks_ptr + block_start + block_offset, entries)
        tl.store(digits_ptr + block_start + block_offset, (entries >> digit_shift).to(tl.int32) & (BIN_COUNT - 1))
        tl.debug_barrier()
        digit = tl.arange(0, BIN_COUNT)
        tl.store(
            bin_starts_ptr + block * BIN_COUNT + digit,
            search_sorted(digits_ptr + block_start + digit * 0, digit, BLOCK_BITS),
        )


@triton.jit
def radix_scan_kernel(
    unsorted_ptr: tl.tensor,
    bin_starts_ptr: tl.tensor,
    displacements_ptr: tl.tensor,
    index_count: tl.tensor,
    block_count: tl.tensor,
    BLOCK_BITS: tl.constexpr,
    BIN_COUNT: tl.constexpr,
    TILE_BLOCKS: tl.constexpr,
    TILE_BINS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Compute the displacement of each bin of each block, from its offset in the block to its offset in the output.

    A bin is preceded by all smaller digits, and by the same digit in earlier blocks. The count of smaller digits is the
    sum of the bin's starts over all blocks, so no scan across bins is needed.

    Grid: one program per TILE_BINS bins, which loops over tiles of [TILE_BLOCKS, TILE_BINS].

    Args:
        bin_starts_ptr: int16 [block_count, BIN_COUNT].
        displacements_ptr: Output, [block_count + 1, BIN_COUNT]. A displacement is the sum of the block's row and the
            last row, which holds the counts of smaller digits.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    if tl.load(unsorted_ptr) == 0:
        return
    count_dtype: tl.constexpr = displacements_ptr.dtype.element_ty
    digit = tl.program_id(0) * TILE_BINS + tl.arange(0, TILE_BINS)[None, :]
    smaller_count = tl.full((1, TILE_BINS), 0, count_dtype)
    earlier_count = tl.full((1, TILE_BINS), 0, count_dtype)
    first_block = 0
    while first_block < block_count:
        block = (first_block + tl.arange(0, TILE_BLOCKS)[:, None]).to(count_dtype)
        mask = block < block_count
        offset = block * BIN_COUNT + digit
        start = tl.load(bin_starts_ptr + offset, mask=mask, other=0).to(count_dtype)
        end = tl.load(bin_starts_ptr + offset + 1, mask=mask & (digit + 1 < BIN_COUNT), other=0).to(count_dtype)
        end = tl.where(
            mask & (digit + 1 == BIN_COUNT),
            tl.minimum(index_count - (block << BLOCK_BITS), 1 << BLOCK_BITS).to(count_dtype),
            end,
        )
        tl.store(displacements_ptr + offset, earlier_count + tl.cumsum(end - start, 0) - end, mask=mask)
        earlier_count += tl.sum(end - start, 0, keep_dims=True)
        smaller_count += tl.sum(start, 0, keep_dims=True)
        first_block += TILE_BLOCKS
    tl.store(displacements_ptr + block_count.to(count_dtype) * BIN_COUNT + digit, smaller_count)


@triton.jit
def radix_move_kernel(
    unsorted_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    displacements_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    occupancy_ptr: tl.tensor,
    index_count: tl.tensor,
    block_count: tl.tensor,
    digit_shift: tl.tensor,
    KEY_SHIFT: tl.constexpr,
    BLOCK_BITS: tl.constexpr,
    BIN_COUNT: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Finish a pass by moving each entry by its bin's displacement.

    Grid: one program per tile of [TILE_SIZE] entries.

    Args:
        blocks_ptr: The output of `radix_sort_blocks_kernel`.
        displacements_ptr: The output of `radix_scan_kernel`.
        entries_ptr: Output, int64 [index_count], sorted by this digit and the lower ones.
        occupancy_ptr: Zeroed uint8 [row_count], set to 1 at each key; or None. Only the last pass has one.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    count_dtype: tl.constexpr = displacements_ptr.dtype.element_ty
    offset = tl.program_id(0).to(count_dtype) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    if tl.load(unsorted_ptr) != 0:
        entry = tl.load(blocks_ptr + offset)
        digit = ((entry >> digit_shift) & (BIN_COUNT - 1)).to(tl.int32)
        displacement = tl.load(displacements_ptr + (offset >> BLOCK_BITS) * BIN_COUNT + digit) + tl.load(
            displacements_ptr + block_count.to(count_dtype) * BIN_COUNT + digit
        )
        tl.store(entries_ptr + displacement + (offset & ((1 << BLOCK_BITS) - 1)), entry, mask=offset < index_count)
        if occupancy_ptr is not None:
            tl.store(occupancy_ptr + (entry >> KEY_SHIFT), 1, mask=offset < index_count)
    elif occupancy_ptr is not None:
        tl.store(
            occupancy_ptr + (tl.load(entries_ptr + offset, mask=offset < index_count) >> KEY_SHIFT),
            1,
            mask=offset < index_count,
        )
