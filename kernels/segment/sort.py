"""Block sort and merge of an index. `grouping.py` chooses between these kernels and those of `radix_sort.py`.

The kernels sort *entries*: one int64 per index, `key << KEY_SHIFT | position`. The key is the row that the index
selects, and the position is its linear position in the index tensor. Entries are distinct, so the sorted order is
unique and the sort is stable.
"""

import triton
import triton.language as tl

from minigrad.kernels.runtime.iteration import (
    compute_offset,
    linearize_index,
    report_index_error,
    sync_dependent_launch,
)

PADDING_ENTRY = tl.constexpr(2**63 - 1)  # pads the last block, and sorts after every real entry
KEY_OPERAND, INDEX_OPERAND = tl.constexpr(0), tl.constexpr(1)  # the operands of `IndexKeys.key_layout`


@triton.jit
def sort_bitonic(values: tl.tensor, BLOCK_BITS: tl.constexpr, THREAD_BITS: tl.constexpr) -> tl.tensor:
    """Sort 2**BLOCK_BITS distinct integers on 2**THREAD_BITS threads, several times as fast as `tl.sort`.

    An element's rank in the network is its index with the bits rotated, so that the most frequent comparisons stay
    within a thread and the least frequent cross warps. Ranges that must descend are complemented, which reduces each
    compare-and-swap to one minimum and one maximum.
    """
    block_offset = tl.arange(0, 1 << BLOCK_BITS)
    cube = tl.reshape(values, [2] * BLOCK_BITS)
    index_bits = ()  # each bit of `block_offset`, broadcastable to `cube`
    for bit in tl.static_range(BLOCK_BITS):
        index_bits = index_bits + (tl.reshape(tl.arange(0, 2), [1] * (BLOCK_BITS - 1 - bit) + [2] + [1] * bit),)
    for phase in tl.static_range(THREAD_BITS + 1, THREAD_BITS + BLOCK_BITS + 1):
        if phase < THREAD_BITS + BLOCK_BITS:
            cube ^= -index_bits[phase % BLOCK_BITS]
        for bit in tl.static_range(phase - 1, THREAD_BITS - 1, -1):
            if bit >= BLOCK_BITS + 5:  # across warps, where `tl.sum` would have shared-memory bank conflicts
                partner = tl.gather(
                    tl.reshape(cube, block_offset.shape), block_offset ^ (1 << bit % BLOCK_BITS), 0
                ).reshape(cube.shape)
            else:
                partner = tl.sum(cube, BLOCK_BITS - 1 - bit % BLOCK_BITS, keep_dims=True) - cube
            cube = tl.where(index_bits[bit % BLOCK_BITS] != 0, tl.maximum(cube, partner), tl.minimum(cube, partner))
        if phase < THREAD_BITS + BLOCK_BITS:
            cube ^= -index_bits[phase % BLOCK_BITS]
    return tl.reshape(tl.trans(tl.reshape(cube, (1 << BLOCK_BITS - THREAD_BITS, 1 << THREAD_BITS))), block_offset.shape)


@triton.jit
def search_sorted(block_ptr: tl.tensor, query: tl.tensor, BLOCK_BITS: tl.constexpr) -> tl.tensor:
    """Return how many of the 2**BLOCK_BITS sorted values at `block_ptr` are less than `query`, by binary search."""
    count = tl.full(block_ptr.shape, 0, tl.int32)
    for level in tl.static_range(BLOCK_BITS - 1, -1, -1):
        is_less = tl.load(block_ptr + count + ((1 << level) - 1)) < query
        count = tl.where(is_less, count + (1 << level), count)
    return count + (tl.load(block_ptr + count) < query).to(tl.int32)


@triton.jit
def sort_by_digit(
    entries: tl.tensor,
    digit_shift: tl.tensor,
    digit_bits: tl.tensor,
    SORT_DTYPE: tl.constexpr,
    BLOCK_BITS: tl.constexpr,
    THREAD_BITS: tl.constexpr,
) -> tl.tensor:
    """Stably sort a block by the `digit_bits` bits above `digit_shift`. SORT_DTYPE must hold those and BLOCK_BITS."""
    digits = (entries >> digit_shift) & ((tl.full((), 1, tl.int64) << digit_bits) - 1)
    order = sort_bitonic((digits.to(SORT_DTYPE) << BLOCK_BITS) | tl.arange(0, 1 << BLOCK_BITS), BLOCK_BITS, THREAD_BITS)
    return tl.gather(entries, (order & ((1 << BLOCK_BITS) - 1)).to(tl.int32), 0)


@triton.jit
def load_entries(
    index_ptr: tl.tensor,
    position: tl.tensor,
    index_count: tl.tensor,
    key_layout: tl.tuple,
    index_layout: tl.tuple,
    WRAP_NEGATIVE: tl.constexpr,
    KEY_SHIFT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Read the index at `position`. Return the entries, and which indices are out of bounds."""
    key, out_of_bounds = linearize_index(
        index_ptr,
        compute_offset(position, key_layout, INDEX_OPERAND),
        position < index_count,
        index_layout,
        WRAP_NEGATIVE,
    )
    return tl.where(
        position < index_count,
        ((key + compute_offset(position, key_layout, KEY_OPERAND)).to(tl.int64) << KEY_SHIFT) | position,
        PADDING_ENTRY,
    ), out_of_bounds


@triton.jit
def fill_bytes(
    block: tl.tensor, target_ptr: tl.tensor, source_ptr: tl.tensor, byte_count: tl.tensor, BLOCK_BYTES: tl.constexpr
) -> None:
    """Copy one block of a buffer from `source_ptr`, or zero it if that is None. Block 0 also writes the last bytes."""
    aligned_count = byte_count // 16 * 16
    offset = block.to(tl.int64) * BLOCK_BYTES + tl.arange(0, BLOCK_BYTES)
    tl.store(
        target_ptr + offset,
        0 if source_ptr is None else tl.load(source_ptr + offset, mask=offset < aligned_count),
        mask=offset < aligned_count,
    )
    if block == 0:
        tail_offset = aligned_count + tl.arange(0, 16)
        value = 0 if source_ptr is None else tl.load(source_ptr + tail_offset, mask=tail_offset < byte_count)
        tl.store(target_ptr + tail_offset, value, mask=tail_offset < byte_count)


@triton.jit
def sort_kernel(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    fill_target_ptr: tl.tensor,
    fill_source_ptr: tl.tensor,
    key_bits: tl.tensor,
    fill_byte_count: tl.tensor,
    index_count: tl.tensor,
    key_layout: tl.tuple,
    index_layout: tl.tuple,
    WRAP_NEGATIVE: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    KEY_SHIFT: tl.constexpr,
    FILL_BLOCK_BYTES: tl.constexpr,
    SORT_DTYPE: tl.constexpr,
    BLOCK_BITS: tl.constexpr,
    THREAD_BITS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Read and bounds-check the index, and sort each block of entries.

    Grid: one program per block of [2**BLOCK_BITS] entries, then one per [FILL_BLOCK_BYTES] of the fill target. The sort
    leaves most of the GPU idle, so the fill overlaps with it.

    Args:
        blocks_ptr: Output, int64 [block_count, 2**BLOCK_BITS]. The last block ends in PADDING_ENTRY.
        fill_target_ptr: Output, [fill_byte_count] bytes: the occupancy map, or a scatter's output.
        fill_source_ptr: The bytes to copy to the fill target, or None to zero it.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    block, block_count = tl.program_id(0), tl.cdiv(index_count, 1 << BLOCK_BITS)
    if block < block_count:
        position = (block.to(OFFSET_DTYPE) << BLOCK_BITS) + tl.arange(0, 1 << BLOCK_BITS)
        entries, out_of_bounds = load_entries(
            index_ptr, position, index_count, key_layout, index_layout, WRAP_NEGATIVE, KEY_SHIFT
        )
        tl.store(
            blocks_ptr + position, sort_by_digit(entries, KEY_SHIFT, key_bits, SORT_DTYPE, BLOCK_BITS, THREAD_BITS)
        )
        report_index_error(out_of_bounds, error_ptr, ERROR_MESSAGE)
    else:
        fill_bytes(block - block_count, fill_target_ptr, fill_source_ptr, fill_byte_count, FILL_BLOCK_BYTES)


@triton.jit
def merge_kernel(
    blocks_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    occupancy_ptr: tl.tensor,
    index_count: tl.tensor,
    KEY_SHIFT: tl.constexpr,
    BLOCK_BITS: tl.constexpr,
    MAX_BLOCKS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Merge up to MAX_BLOCKS sorted blocks. An entry's final offset is the number of smaller entries in all blocks.

    Grid: one program per TILE_SIZE entries, which runs [MAX_BLOCKS, TILE_SIZE] binary searches.

    Args:
        blocks_ptr: The output of `sort_kernel`.
        entries_ptr: Output, int64 [index_count], sorted.
        occupancy_ptr: Zeroed uint8 [row_count], set to 1 at each key; or None.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    # The tile is flattened so that a warp searches one block for adjacent entries, which take nearly the same path.
    search = tl.arange(0, MAX_BLOCKS * TILE_SIZE)
    block_start = search // TILE_SIZE << BLOCK_BITS
    query = tl.load(blocks_ptr + tl.program_id(0) * TILE_SIZE + search % TILE_SIZE)
    smaller_count = tl.where(
        block_start < index_count,
        search_sorted(blocks_ptr + tl.where(block_start < index_count, block_start, 0), query, BLOCK_BITS),
        0,
    )
    offset = tl.program_id(0) * TILE_SIZE + tl.arange(0, TILE_SIZE)
    entry = tl.load(blocks_ptr + offset)
    tl.store(
        entries_ptr + tl.sum(tl.reshape(smaller_count, (MAX_BLOCKS, TILE_SIZE)), 0), entry, mask=offset < index_count
    )
    if occupancy_ptr is not None:
        tl.store(occupancy_ptr + (entry >> KEY_SHIFT), 1, mask=offset < index_count)
