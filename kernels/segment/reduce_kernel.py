"""The segmented reduction: one kernel that reduces each segment of sorted entries to one output row.

Work is partitioned by entries, not by rows, so a skewed index does not unbalance it. A program takes one chunk of
entries and one tile of columns. Each of its *lanes* (the rows of its tile) reduces a range of consecutive entries
sequentially, and one segmented scan then combines the segments that cross lanes. A segment that crosses a chunk
boundary produces a partial result. The partial results are themselves sorted entries with values, so a second launch
reduces them as a single chunk.

Further programs can fill the rows that have no entry, so that every output element is written once. The order of every
sum depends only on the entries and the sizes, so results are deterministic.
"""

import triton
import triton.language as tl

from minigrad.kernels.runtime.iteration import compute_offset, round_to_dtype, sync_dependent_launch
from minigrad.kernels.segment.scan import combine_values, scan_segments

# The operands of `column_layout`. `row_layout` has the first two.
OUTPUT, BASE, VALUES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def is_extremum(
    at_src_ptr: tl.tensor,
    at_dst_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    edge: tl.tuple,
    column: tl.tensor,
    width: tl.tensor,
    ACCUMULATOR_DTYPE: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """Return a tile [edges, columns] that is 1 where an edge's message equals the forward maximum or minimum, else 0.

    `at_src_ptr` and `at_dst_ptr` are contiguous tensors with `width` columns, indexed by an edge's source and
    destination. They hold the forward input and the forward output or, with REVERSE, the output and the input. A
    message is the input times the edge's weight at `scale_ptr`, which may be None.
    """
    src, dst, scale_offset, edge_mask = edge
    mask = edge_mask[:, None] & (column < width)[None, :]
    at_src = tl.load(at_src_ptr + (src * width)[:, None] + column[None, :], mask=mask, other=0).to(ACCUMULATOR_DTYPE)
    at_dst = tl.load(at_dst_ptr + (dst * width)[:, None] + column[None, :], mask=mask, other=0).to(ACCUMULATOR_DTYPE)
    message = at_dst if REVERSE else at_src
    if scale_ptr is not None:
        message *= tl.load(scale_ptr + scale_offset, mask=edge_mask, other=0).to(ACCUMULATOR_DTYPE)[:, None]
        message = round_to_dtype(message, at_src_ptr.dtype.element_ty).to(ACCUMULATOR_DTYPE)
    return (message == (at_src if REVERSE else at_dst)).to(ACCUMULATOR_DTYPE)


@triton.jit
def compute_tile_pointers(
    ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    row_layout: tl.tuple,
    column_layout: tl.tuple,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """Return pointers [len(row), len(column)] into the OUTPUT or BASE operand."""
    return (
        ptr
        + compute_offset(row, row_layout, OPERAND)[:, None]
        + compute_offset(column, column_layout, OPERAND)[None, :]
    )


@triton.jit
def compute_tile_indices(
    program: tl.tensor, width: tl.tensor, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row and column indices of output tile number `program`, in row-major order."""
    tile_count = tl.cdiv(width, TILE_COLUMNS).to(program.dtype)
    return (
        program // tile_count * TILE_ROWS + tl.arange(0, TILE_ROWS),
        program % tile_count * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS),
    )


@triton.jit
def _fill_empty_rows(
    program: tl.tensor,
    occupancy_ptr: tl.tensor,
    base_ptr: tl.tensor,
    output_ptr: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    row_layout: tl.tuple,
    column_layout: tl.tuple,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """In one output tile, write the base, or zeros, to the rows that have no entry."""
    row, column = compute_tile_indices(program, width, TILE_ROWS, TILE_COLUMNS)
    mask = (tl.load(occupancy_ptr + row, mask=row < row_count, other=1) == 0)[:, None] & (column < width)[None, :]
    if base_ptr is None:
        values = tl.full((TILE_ROWS, TILE_COLUMNS), 0, output_ptr.dtype.element_ty)
    else:
        values = tl.load(compute_tile_pointers(base_ptr, row, column, row_layout, column_layout, BASE), mask=mask)
    tl.store(compute_tile_pointers(output_ptr, row, column, row_layout, column_layout, OUTPUT), values, mask=mask)


@triton.jit
def _find_crossing_key(
    entries_ptr: tl.tensor, boundary: tl.tensor, entry_count: tl.tensor, KEY_SHIFT: tl.constexpr
) -> tl.tensor:
    """Return the key that entries `boundary - 1` and `boundary` share, or -1 if they are in different segments."""
    is_interior = (boundary > 0) & (boundary < entry_count)
    key = tl.load(entries_ptr + boundary, mask=is_interior, other=-1) >> KEY_SHIFT
    return tl.where(key == tl.load(entries_ptr + boundary - 1, mask=is_interior, other=-1) >> KEY_SHIFT, key, -1).to(
        boundary.dtype
    )


@triton.jit
def _finalize_segment(
    total: tl.tensor,
    base: tl.tensor,
    key: tl.tensor,
    mask: tl.tensor,
    base_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    output_ptr: tl.tensor,
    REDUCE: tl.constexpr,
) -> tl.tensor:
    """Combine a complete segment's `total` with `base`, divide for a mean, and round once to the output dtype.

    Integer means round toward negative infinity, as in PyTorch.
    """
    if base_ptr is not None:
        total = combine_values(base.to(total.dtype), total, REDUCE)
    if counts_ptr is not None:
        count = tl.load(counts_ptr + key, mask=mask, other=1) + (0 if base_ptr is None else 1)
        count = tl.broadcast_to(count.to(total.dtype)[:, None], total.shape)
        if total.dtype == tl.float32:
            total = tl.div_rn(total, count)
        elif total.dtype == tl.float64:
            total = total / count
        else:
            total = total // count - (total % count < 0).to(total.dtype)
    return round_to_dtype(total, output_ptr.dtype.element_ty)


@triton.jit
def reduce_kernel(
    entries_ptr: tl.tensor,
    occupancy_ptr: tl.tensor,
    values_ptr: tl.tensor,
    base_ptr: tl.tensor,
    output_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    partial_entries_ptr: tl.tensor,
    partial_values_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    at_src_ptr: tl.tensor,
    at_dst_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    entry_count: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    entries_per_lane: tl.tensor,
    chunk_count: tl.tensor,
    interleaved_count: tl.tensor,
    position_layout: tl.tuple,
    row_layout: tl.tuple,
    column_layout: tl.tuple,
    REVERSE: tl.constexpr,
    REDUCE: tl.constexpr,
    IDENTITY: tl.constexpr,
    ACCUMULATOR_DTYPE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    KEY_SHIFT: tl.constexpr,
    LANE_COUNT: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    FILL_ROWS: tl.constexpr,
    FILL_COLUMNS: tl.constexpr,
    TILE_MAJOR: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Reduce each segment's values into the output row of its key. REDUCE "none" selects the segment's last value.

    Grid: one reducing program per chunk and column tile, with an accumulator of [LANE_COUNT, TILE_COLUMNS]; a chunk has
    `LANE_COUNT * entries_per_lane` entries. Consecutive programs share a column tile if TILE_MAJOR, else a chunk. With
    `occupancy_ptr`, there is also one filling program per output tile of [FILL_ROWS, FILL_COLUMNS], and the reducing
    programs are spaced evenly among the first `interleaved_count` programs.

    Args:
        entries_ptr: Sorted int64 [entry_count]. Entries with key -1 are skipped.
        occupancy_ptr: uint8 [row_count], or None to leave the rows with no entry unwritten.
        values_ptr: [positions, width], or None if every value is 1.
        base_ptr: [row_count, width], the initial value of the output; or None.
        output_ptr: Output, [row_count, width].
        counts_ptr: [row_count] segment lengths, which turn sums into means; or None.
        partial_entries_ptr: Output, int64 [2 * chunk_count]; None if no partial results are needed.
        partial_values_ptr: Output, ACCUMULATOR_DTYPE [2 * chunk_count, width]; None likewise.
        weight_ptr: [entry_count] factors of the values, in the order of the entries; or None.
        at_src_ptr, at_dst_ptr, scale_ptr: If not None, values are multiplied by `is_extremum` of these. The scales are
            in the order of the entries.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    tile_count = tl.cdiv(width, TILE_COLUMNS).to(OFFSET_DTYPE)
    program = tl.program_id(0).to(OFFSET_DTYPE)
    if occupancy_ptr is not None:
        reducer_count = chunk_count.to(tl.int64) * tile_count
        earlier_reducers = tl.minimum(program * reducer_count // interleaved_count, reducer_count).to(OFFSET_DTYPE)
        if (program >= interleaved_count) | (
            (program + 1) * reducer_count < (earlier_reducers + 1).to(tl.int64) * interleaved_count
        ):
            _fill_empty_rows(
                program - earlier_reducers,
                occupancy_ptr,
                base_ptr,
                output_ptr,
                row_count,
                width,
                row_layout,
                column_layout,
                FILL_ROWS,
                FILL_COLUMNS,
            )
            return
        program = earlier_reducers

    chunk = program % chunk_count.to(OFFSET_DTYPE) if TILE_MAJOR else program // tile_count
    tile = program // chunk_count.to(OFFSET_DTYPE) if TILE_MAJOR else program % tile_count
    column = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    column_mask = (column < width)[None, :]
    column_offset = compute_offset(column, column_layout, VALUES)[None, :]
    lane = tl.arange(0, LANE_COUNT)
    lane_start = (chunk * LANE_COUNT + lane) * entries_per_lane
    # A lane's head is its part of a segment that began in an earlier lane. Its tail continues in the next lane.
    head_key = (
        tl.full((LANE_COUNT,), -1, OFFSET_DTYPE)
        if REDUCE == "none"
        else _find_crossing_key(entries_ptr, lane_start, entry_count, KEY_SHIFT)
    )

    identity = tl.full((LANE_COUNT, TILE_COLUMNS), IDENTITY, ACCUMULATOR_DTYPE)
    total = identity  # of the current segment
    head_total = identity  # set when the head's segment ends
    lane_offset = 0
    while lane_offset < entries_per_lane:
        offset = lane_start + lane_offset
        entry = tl.load(entries_ptr + offset, mask=offset < entry_count, other=-1)
        # Issue all loads first: the compiler does not hoist a load above a store.
        loaded_steps = ()
        for step in tl.static_range(1, UNROLL + 1):
            key = (entry >> KEY_SHIFT).to(OFFSET_DTYPE)
            position = (entry & ((1 << KEY_SHIFT) - 1)).to(OFFSET_DTYPE)
            entry = tl.load(entries_ptr + offset + step, mask=offset + step < entry_count, other=-1)
            ends_segment = key != (entry >> KEY_SHIFT).to(OFFSET_DTYPE)
            writes_row = ends_segment & (key >= 0) & (key != head_key)
            reads_value = writes_row if REDUCE == "none" else key >= 0
            mask = reads_value[:, None] & column_mask
            if values_ptr is None:
                value = tl.full((LANE_COUNT, TILE_COLUMNS), 1, ACCUMULATOR_DTYPE)
            else:
                value = tl.load(
                    values_ptr + compute_offset(position, position_layout, 0)[:, None] + column_offset, mask=mask
                )
            if weight_ptr is not None:
                value = (
                    value.to(ACCUMULATOR_DTYPE)
                    * tl.load(weight_ptr + offset + (step - 1), mask=reads_value).to(ACCUMULATOR_DTYPE)[:, None]
                )
            if at_src_ptr is not None:
                edge = position, key, offset + (step - 1), reads_value
                value = value.to(ACCUMULATOR_DTYPE) * is_extremum(
                    at_src_ptr, at_dst_ptr, scale_ptr, edge, column, width, ACCUMULATOR_DTYPE, REVERSE
                )
            base = value  # a placeholder, unused without `base_ptr`
            if base_ptr is not None and REDUCE != "none":
                base = tl.load(
                    compute_tile_pointers(base_ptr, key, column, row_layout, column_layout, BASE),
                    mask=writes_row[:, None] & column_mask,
                )
            loaded_steps = loaded_steps + ((key, ends_segment, writes_row, value, base),)

        for step in tl.static_range(UNROLL):
            key, ends_segment, writes_row, result, base = loaded_steps[step]
            if REDUCE != "none":
                result = combine_values(total, result.to(ACCUMULATOR_DTYPE), REDUCE)
                total = tl.where(ends_segment[:, None], identity, result)
                head_total = tl.where((ends_segment & (key == head_key))[:, None], result, head_total)
                result = _finalize_segment(result, base, key, writes_row, base_ptr, counts_ptr, output_ptr, REDUCE)
            tl.store(
                compute_tile_pointers(output_ptr, key, column, row_layout, column_layout, OUTPUT),
                result,
                mask=writes_row[:, None] & column_mask,
            )
        lane_offset += UNROLL

    if REDUCE != "none":
        tail_key = _find_crossing_key(entries_ptr, lane_start + entries_per_lane, entry_count, KEY_SHIFT)
        spans_lane = (head_key >= 0) & (head_key == tail_key)
        if LANE_COUNT > 1:
            total = scan_segments(~spans_lane[:, None], total, REDUCE)
            # Shift by one lane. A flat gather goes through shared memory; one along axis 0 is quadratic in LANE_COUNT.
            previous_index = tl.maximum(tl.arange(0, LANE_COUNT * TILE_COLUMNS) - TILE_COLUMNS, 0)
            previous_total = tl.gather(tl.reshape(total, previous_index.shape), previous_index, 0).reshape(total.shape)
            head_total = tl.where((lane > 0)[:, None], combine_values(previous_total, head_total, REDUCE), head_total)
        ends_head = (head_key >= 0) & ~spans_lane
        if partial_values_ptr is not None:
            # A chunk has two partial results: its head and its tail. If one segment spans the whole chunk, the head's
            # value is the identity.
            chunk_head_key = _find_crossing_key(
                entries_ptr, lane_start - lane * entries_per_lane, entry_count, KEY_SHIFT
            )
            partial_index, is_last_lane = 2 * chunk + lane * 0, lane == LANE_COUNT - 1
            tl.store(
                partial_entries_ptr + partial_index,
                (chunk_head_key.to(tl.int64) << KEY_SHIFT) | partial_index,
                mask=is_last_lane,
            )
            tl.store(
                partial_entries_ptr + partial_index + 1,
                (tail_key.to(tl.int64) << KEY_SHIFT) | (partial_index + 1),
                mask=is_last_lane,
            )
            partial_ptr = partial_values_ptr + (partial_index * width)[:, None] + column[None, :]
            writes_partial = (head_key == chunk_head_key) & (ends_head | (is_last_lane & spans_lane))
            tl.store(
                partial_ptr,
                tl.where(spans_lane[:, None], identity, head_total),
                mask=writes_partial[:, None] & column_mask,
            )
            tl.store(partial_ptr + width, total, mask=(is_last_lane & (tail_key >= 0))[:, None] & column_mask)
            ends_head &= head_key != chunk_head_key
        head_base = head_total  # a placeholder, unused without `base_ptr`
        if base_ptr is not None:
            head_base = tl.load(
                compute_tile_pointers(base_ptr, head_key, column, row_layout, column_layout, BASE),
                mask=ends_head[:, None] & column_mask,
            )
        head_result = _finalize_segment(
            head_total, head_base, head_key, ends_head, base_ptr, counts_ptr, output_ptr, REDUCE
        )
        tl.store(
            compute_tile_pointers(output_ptr, head_key, column, row_layout, column_layout, OUTPUT),
            head_result,
            mask=ends_head[:, None] & column_mask,
        )
