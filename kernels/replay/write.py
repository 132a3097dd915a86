"""Writes to a replay buffer. One kernel packs the fields into rows, and its last program advances the cursor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minigrad.kernels.replay.last_writer import (
    CURSOR,
    FINISHED_PROGRAM_COUNT,
    NEW_SLOT_COUNT,
    SIZE,
    SIZE_INCREASE,
    format_assert_message,
    has_no_error,
    launch_find_last_writers,
    launch_rebuild_tree,
    load_slots,
    restrict_mask,
)
from minigrad.kernels.replay.storage import BatchLayout, ReplayStorage, StorageLayout, run_to_completion
from minigrad.kernels.replay.sum_tree import MAX_PRIORITY, build_level_arguments, recompute_ancestors, store_priorities
from minigrad.kernels.replay.tiling import (
    compute_field_pointers,
    compute_tile_columns,
    compute_tiling,
    generate_field_kernel,
    locate_tile,
    make_field_pointer,
)
from minigrad.kernels.runtime.iteration import (
    IterationSpace,
    compute_extent,
    compute_offset,
    hint_multiples,
    report_index_error,
    round_to_dtype,
)
from minigrad.kernels.runtime.launch import (
    TRITON_DTYPES,
    Launch,
    Pointer,
    cache_plan,
    get_bitcast_dtype,
    make_vector_pointer,
)

# The last program updates the sum tree incrementally. If the rows exceed both this count and this fraction of the
# capacity, it is faster to rebuild the whole tree in further launches.
MAX_INCREMENTAL_ROW_COUNT, MAX_INCREMENTAL_FRACTION = 16384, 1 / 256


@triton.jit
def write_rows(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    writers_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    priorities_ptr: tl.tensor,
    field_ptrs: tl.tuple,
    row_count: tl.tensor,
    skipped_count: tl.tensor,
    index_stride: tl.tensor,
    capacity: tl.tensor,
    input_layouts: tl.tuple,
    levels: tl.tuple,
    updates_tree: tl.tensor,
    STORED_DTYPES: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    FIELD_OFFSETS: tl.constexpr,
    FIELD_WIDTHS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    COLUMN_BLOCK_COUNT: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
) -> None:
    """The body of `write_rows_kernel`: store the `row_count` input rows that follow the first `skipped_count`.

    Grid: `cdiv(row_count, BLOCK_ROWS) * COLUMN_BLOCK_COUNT` programs. Tiles: `(BLOCK_ROWS, BLOCK_COLUMNS[i])` for field
    `i`.

    Args:
        error_ptr: the error record, or null to assert.
        index_ptr: the slot of each row, or None to append at the cursor.
        writers_ptr: with an index, the output of `last_writer_kernel`. Only the last writer of a slot is stored.
        counters_ptr, rows_ptr, tree_ptr, priorities_ptr: the tensors of `ReplayStorage`. `tree_ptr` is None if the
            buffer is not prioritized.
        field_ptrs: the input of each field.
        input_layouts: for each field, the input's row stride and the `StridedLayout` of one row.
    """
    position, column_block = locate_tile(BLOCK_ROWS, COLUMN_BLOCK_COUNT, OFFSET_DTYPE)
    row_mask = position < row_count
    tiles = ()
    for i in tl.static_range(len(field_ptrs)):
        column, mask = compute_tile_columns(row_mask, column_block, FIELD_WIDTHS[i], BLOCK_COLUMNS[i])
        source = field_ptrs[i] + (
            (position[:, None] + skipped_count) * input_layouts[i][0] + compute_offset(column, input_layouts[i][1], 0)
        )
        tiles += (tl.load(source, mask=mask),)  # type: ignore[assignment]

    cursor, size = tl.load(counters_ptr + CURSOR), tl.load(counters_ptr + SIZE)
    if index_ptr is None:
        cursor, added_count = (cursor + skipped_count) % capacity, row_count.to(tl.int64)
        slot = tl.where(cursor + position < capacity, cursor + position, cursor + position - capacity)
        is_new = row_mask
    else:
        added_count = tl.load(counters_ptr + SIZE_INCREASE)
        has_gap = added_count != tl.load(counters_ptr + NEW_SLOT_COUNT)
        is_valid = has_no_error(error_ptr) & ~has_gap
        report_index_error(restrict_mask(has_gap, position == 0), error_ptr, ERROR_MESSAGE)
        added_count = tl.where(is_valid, added_count, 0)
        slot = load_slots(index_ptr, position * index_stride, row_mask, size, capacity)[0]
        row_mask = restrict_mask(is_valid, row_mask & (tl.load(writers_ptr + slot, mask=row_mask) == position))
        is_new = row_mask & (slot >= size)

    for i in tl.static_range(len(field_ptrs)):
        column, mask = compute_tile_columns(row_mask, column_block, FIELD_WIDTHS[i], BLOCK_COLUMNS[i])
        target = compute_field_pointers(rows_ptr, slot, ROW_BYTES, FIELD_OFFSETS[i], STORED_DTYPES[i])
        tl.store(target + column, _convert_dtype(tiles[i], STORED_DTYPES[i]), mask=mask)
    if tree_ptr is not None:
        max_priority = tl.load(tree_ptr + MAX_PRIORITY).to(tl.float32)
        store_priorities(tree_ptr, priorities_ptr, levels, slot, max_priority, restrict_mask(column_block == 0, is_new))

    # A program increments FINISHED_PROGRAM_COUNT after it has read the counters and stored its leaves, so the last
    # program has exclusive access to both.
    tl.debug_barrier()
    if tl.atomic_add(counters_ptr + FINISHED_PROGRAM_COUNT, 1) == tl.num_programs(0) - 1:
        tl.store(counters_ptr + CURSOR, (cursor + added_count) % capacity)
        tl.store(counters_ptr + SIZE, tl.minimum(size + added_count, capacity))
        tl.store(counters_ptr + FINISHED_PROGRAM_COUNT, 0)
        if tree_ptr is not None:  # noqa: SIM102 (resolved at compile time)
            if (updates_tree != 0) & (added_count > 0):
                recompute_ancestors(tree_ptr, levels, cursor, added_count)


@triton.jit
def _convert_dtype(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round as `Tensor.to` does, which converts to and from 16-bit floats through float32."""
    if x.dtype.is_bf16() or DTYPE.is_bf16() or DTYPE.is_fp16():
        x = x.to(tl.float32)
    return round_to_dtype(x, DTYPE)


class WritePlan(NamedTuple):
    launch: Launch
    needs_tree_rebuild: bool


@cache_plan
def _build_write_plan(
    layout: StorageLayout,
    batch_size: int,
    batch_layouts: Sequence[BatchLayout],
    index_stride: int = 0,
    index_dtype: torch.dtype | None = None,
) -> WritePlan:
    """Plan `__setitem__`, or `add` if `index_dtype` is None. `add` stores only the last `capacity` rows of a batch."""
    row_count = batch_size if index_dtype else min(batch_size, layout.capacity)
    field_pointers, input_layouts, stored_dtypes, max_offset = {}, [], [], 0
    for i, (field, (strides, input_dtype)) in enumerate(zip(layout.fields, batch_layouts, strict=True)):
        stored_dtype = field.dtype
        if input_dtype == stored_dtype:
            input_dtype = stored_dtype = get_bitcast_dtype(stored_dtype)
        space = IterationSpace(field.shape, strides[1:])
        vector_width = space.compute_vector_width(input_dtype, 0)
        (row_stride,) = hint_multiples([strides[0] if batch_size > 1 else 0], vector_width)
        field_pointers[f"field{i}_ptr"] = make_field_pointer(field, input_dtype)
        input_layouts.append((row_stride, space.build_layout(vector_width)))
        stored_dtypes.append(TRITON_DTYPES[stored_dtype])
        max_offset = max(max_offset, compute_extent(field.shape, strides[1:]))
    prioritized = bool(layout.levels)
    max_incremental_count = max(MAX_INCREMENTAL_ROW_COUNT, MAX_INCREMENTAL_FRACTION * layout.capacity)
    needs_tree_rebuild = prioritized and row_count > max_incremental_count
    program_count, tiling = compute_tiling(layout, row_count, max_offset)
    launch = Launch(
        generate_field_kernel(write_rows, len(batch_layouts)),
        program_count,
        layout.device,
        error_ptr=Pointer(torch.int32),
        index_ptr=make_vector_pointer(index_dtype),
        writers_ptr=Pointer(torch.int32),
        counters_ptr=Pointer(torch.int64),
        rows_ptr=Pointer(torch.uint8, 16),
        tree_ptr=make_vector_pointer(torch.float64, 2) if prioritized else None,
        priorities_ptr=Pointer(torch.float32),
        **field_pointers,
        row_count=row_count,
        skipped_count=batch_size - row_count,
        index_stride=index_stride,
        capacity=layout.capacity,
        input_layouts=tuple(input_layouts),
        levels=build_level_arguments(layout),
        updates_tree=int(not needs_tree_rebuild),
        STORED_DTYPES=tuple(stored_dtypes),
        ERROR_MESSAGE=format_assert_message(
            "__setitem__", "index out of bounds: it would leave an empty slot before a filled one"
        ),
        **tiling,
    )
    return WritePlan(launch, needs_tree_rebuild)


def _launch_write(
    plan: WritePlan,
    storage: ReplayStorage,
    error_address: int,
    index_address: int,
    writers_address: int,
    field_addresses: Sequence[int],
) -> None:
    launch, needs_tree_rebuild = plan
    storage_addresses = (
        storage.counters.data_ptr(),
        storage.rows.data_ptr(),
        storage.tree.data_ptr(),
        storage.priorities.data_ptr(),
    )
    try:
        launch(error_address, index_address, writers_address, *storage_addresses, *field_addresses)
        if needs_tree_rebuild:
            launch_rebuild_tree(storage)
    except BaseException:
        if needs_tree_rebuild:  # `launch` is not idempotent, and may have stored the leaves already
            run_to_completion(launch_rebuild_tree, storage)
        raise


def launch_add(
    storage: ReplayStorage, batch_size: int, batch_layouts: Sequence[BatchLayout], field_addresses: Sequence[int]
) -> None:
    """Append a batch at the cursor."""
    _launch_write(_build_write_plan(storage.layout, batch_size, batch_layouts), storage, 0, 0, 0, field_addresses)


def launch_setitem(
    error_address: int,
    storage: ReplayStorage,
    index: Tensor,
    batch_layouts: Sequence[BatchLayout],
    field_addresses: Sequence[int],
) -> None:
    """Store a batch at the slots of the 1-d `index`."""
    plan = _build_write_plan(storage.layout, index.numel(), batch_layouts, index.stride()[0], index.dtype)
    writers = launch_find_last_writers(error_address, storage, index)
    _launch_write(plan, storage, error_address, index.data_ptr(), writers.data_ptr(), field_addresses)
