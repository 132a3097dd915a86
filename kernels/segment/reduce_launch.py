"""The launches of a segmented reduction (see `reduce_kernel.py`). Their tiling depends only on sizes and dtypes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from minigrad.kernels.runtime.iteration import IterationSpace, hint_multiples
from minigrad.kernels.runtime.launch import (
    TRITON_DTYPES,
    Launch,
    Pointer,
    cdiv,
    get_bitcast_dtype,
    make_vector_pointer,
    next_power_of_two,
    select_offset_dtype,
)
from minigrad.kernels.runtime.private import compute_contiguous_strides
from minigrad.kernels.segment.grouping import align_workspace_size, compute_key_shift
from minigrad.kernels.segment.reduce_kernel import reduce_kernel

UNROLL = 8  # loads that a lane has in flight
NUM_WARPS = 4
MAX_THREADS_PER_ROW = 32
# The target program count is TOTAL_TILE_ROW_BYTES over the bytes in a tile's row, clamped to these limits. Narrower
# tiles move less data per load and have smaller partial results, so they get more programs.
TOTAL_TILE_ROW_BYTES, MIN_PROGRAMS, MAX_PROGRAMS = 2**17, 528, 2**14
# Edges read each row many times. With narrow tiles in tile-major order, one tile of all rows stays in the L2 cache.
MAX_THREADS_PER_EDGE, MAX_EDGE_CHUNKS = 8, 1024
# Reductions of up to this many entries and vector loads are a single chunk, and so a single launch.
MAX_SINGLE_CHUNK_ENTRIES, MAX_SINGLE_CHUNK_LOADS = 4096, 2**17
SINGLE_CHUNK_LANE_COUNTS = (16, 64, 256, 512)


class EdgeOperands(NamedTuple):
    """The further operands of `gather_reduce`, whose entries hold source rows instead of positions.

    A dtype of None means that the operand is absent.
    """

    edge_count: int
    weight_dtype: torch.dtype | None = None
    compared_dtype: torch.dtype | None = None  # of the two tensors that `is_extremum` compares
    scale_dtype: torch.dtype | None = None
    reverse: bool = False


class _Tiling(NamedTuple):
    """How one launch partitions entries and columns among programs."""

    entry_count: int
    num_warps: int
    lane_count: int
    entries_per_lane: int
    tile_columns: int
    vector_width: int

    @property
    def chunk_count(self) -> int:
        return cdiv(self.entry_count, self.lane_count * self.entries_per_lane)


def _select_single_chunk_tiling(entry_count: int, width: int, vector_width: int) -> _Tiling:
    """Cover all entries with one chunk. Parallelism then comes from narrow column tiles."""
    lane_count = next(
        (count for count in SINGLE_CHUNK_LANE_COUNTS if entry_count <= count * UNROLL), SINGLE_CHUNK_LANE_COUNTS[-1]
    )
    tile_columns = min(next_power_of_two(width), max(256 // lane_count, 1) * vector_width)
    entries_per_lane = max(cdiv(entry_count, lane_count * UNROLL), 1) * UNROLL
    num_warps = max(lane_count * tile_columns // vector_width // 32, 1)
    return _Tiling(entry_count, num_warps, lane_count, entries_per_lane, tile_columns, vector_width)


def _select_tiling(entry_count: int, width: int, vector_width: int, itemsize: int, has_edges: bool) -> _Tiling:
    if entry_count <= MAX_SINGLE_CHUNK_ENTRIES and entry_count * width <= MAX_SINGLE_CHUNK_LOADS * vector_width:
        return _select_single_chunk_tiling(entry_count, width, vector_width)
    threads_per_row = MAX_THREADS_PER_EDGE if has_edges else MAX_THREADS_PER_ROW
    tile_columns = min(next_power_of_two(width), threads_per_row * vector_width)
    lane_count = 32 * NUM_WARPS * vector_width // tile_columns
    program_count = min(max(TOTAL_TILE_ROW_BYTES // (tile_columns * itemsize), MIN_PROGRAMS), MAX_PROGRAMS)
    tile_count = max(cdiv(width, tile_columns), 1)
    max_chunks = min(MAX_EDGE_CHUNKS, cdiv(MAX_PROGRAMS, tile_count)) if has_edges else cdiv(program_count, tile_count)
    entries_per_lane = max(cdiv(entry_count, max_chunks * lane_count * UNROLL), 1) * UNROLL
    return _Tiling(entry_count, NUM_WARPS, lane_count, entries_per_lane, tile_columns, vector_width)


def compute_row_vector_width(row_space: IterationSpace, column_space: IterationSpace, dtype: torch.dtype) -> int:
    """Return how many elements of an output row one aligned store can write."""
    return math.gcd(column_space.compute_vector_width(dtype, 0), *row_space.strides[0])


def select_fill_tile(width: int, vector_width: int, num_warps: int, loads_per_thread: int) -> tuple[int, int]:
    """Return the numbers of rows and columns in the tile of a program that copies rows."""
    elements_per_load = 32 * num_warps * max(vector_width, 2)
    tile_columns = min(next_power_of_two(width), elements_per_load)
    return elements_per_load * loads_per_thread // tile_columns, tile_columns


def get_accumulator_dtype(reduce: str, dtype: torch.dtype, *input_dtypes: torch.dtype | None) -> torch.dtype:
    """Return the dtype in which inputs of `input_dtypes` are reduced to a result of `dtype`."""
    if dtype.is_floating_point:
        return torch.float64 if torch.float64 in (dtype, *input_dtypes) else torch.float32
    if dtype in (torch.uint32, torch.uint64):
        return torch.uint64
    return torch.int64 if reduce == "mean" or dtype == torch.int64 else torch.int32


def get_reduction_identity(reduce: str, dtype: torch.dtype) -> float:
    """Return the identity element of `reduce` in `dtype`."""
    if reduce not in ("max", "min"):
        return int(reduce == "mul")
    if dtype.is_floating_point:
        return -math.inf if reduce == "max" else math.inf
    return torch.iinfo(dtype).min if reduce == "max" else torch.iinfo(dtype).max


class SegmentReduction:
    """The launches that reduce the values at grouped positions into output rows.

    Args:
        reduce: "none" (the last value), "add", "mean", "mul", "max" or "min".
        position_space: Maps a position to its row's offset in the values.
        row_space: Maps a key to its row's offsets in the output and the base.
        column_space: Maps a column to its offsets in the output, the base and the values.
        dtype: The dtype of the output and the base.
        values_dtype: The dtype of the values, or None to count positions.
        has_base: Whether each row starts from a base tensor. If not, rows with no entry are 0.
        fills_empty_rows: Whether to write the rows with no entry too, which needs the occupancy map.
        max_extent: The largest extent of any operand, which selects 32-bit or 64-bit offsets.
        device: The device of all operands.
        edges: The further operands of `gather_reduce`.

    Attributes:
        occupancy_offset: The byte offset of the occupancy map in the groups.
        scratch_bytes: The size of the scratch buffer that a call needs.
    """

    def __init__(
        self,
        reduce: str,
        position_space: IterationSpace,
        row_space: IterationSpace,
        column_space: IterationSpace,
        dtype: torch.dtype,
        values_dtype: torch.dtype | None,
        has_base: bool,
        fills_empty_rows: bool,
        max_extent: int,
        device: torch.device,
        edges: EdgeOperands | None = None,
    ) -> None:
        entry_count = edges.edge_count if edges else position_space.element_count
        row_count, width = row_space.element_count, column_space.element_count
        if dtype == torch.bool:
            reduce = {"add": "max", "mul": "min"}.get(reduce, reduce)
        if reduce == "none":
            dtype = values_dtype = get_bitcast_dtype(dtype)
        edge_dtypes = (edges.weight_dtype, edges.compared_dtype) if edges else ()
        accumulator_dtype = get_accumulator_dtype(reduce, dtype, values_dtype, *edge_dtypes)
        counts_dtype = None if reduce != "mean" else torch.int32 if entry_count < 2**31 - 1 else torch.int64
        key_shift = compute_key_shift(max(entry_count, position_space.element_count), row_count)

        def build_launch(
            tiling: _Tiling,
            position_space: IterationSpace,
            column_space: IterationSpace,
            values_dtype: torch.dtype | None,
            fills_empty_rows: bool,
            edges: EdgeOperands | None,
        ) -> Launch:
            vector_width, edge_operands = tiling.vector_width, edges or EdgeOperands(entry_count)
            has_partials = tiling.chunk_count > 1 and reduce != "none"
            fill_rows, fill_columns = select_fill_tile(width, vector_width, tiling.num_warps, loads_per_thread=8)
            filler_count = cdiv(row_count, fill_rows) * cdiv(width, fill_columns) if fills_empty_rows else 0
            reducer_count = tiling.chunk_count * cdiv(width, tiling.tile_columns)
            # Short reducing programs are interleaved with the filling ones, so that adjacent rows are in the cache at
            # the same time. Long ones are scheduled first.
            is_interleaved = tiling.entries_per_lane == UNROLL and reducer_count > MIN_PROGRAMS
            chunk_size = tiling.entries_per_lane * tiling.lane_count
            return Launch(
                reduce_kernel,
                reducer_count + filler_count,
                device,
                tiling.num_warps,
                entries_ptr=Pointer(torch.int64),
                occupancy_ptr=Pointer(torch.uint8) if fills_empty_rows else None,
                values_ptr=make_vector_pointer(values_dtype, vector_width),
                base_ptr=make_vector_pointer(dtype if has_base else None, vector_width),
                output_ptr=make_vector_pointer(dtype, vector_width),
                counts_ptr=make_vector_pointer(counts_dtype),
                partial_entries_ptr=make_vector_pointer(torch.int64 if has_partials else None),
                partial_values_ptr=make_vector_pointer(accumulator_dtype if has_partials else None, vector_width),
                weight_ptr=make_vector_pointer(edge_operands.weight_dtype),
                at_src_ptr=make_vector_pointer(edge_operands.compared_dtype, vector_width),
                at_dst_ptr=make_vector_pointer(edge_operands.compared_dtype, vector_width),
                scale_ptr=make_vector_pointer(edge_operands.scale_dtype),
                entry_count=tiling.entry_count,
                row_count=row_count,
                width=hint_multiples([width], vector_width)[0],
                entries_per_lane=tiling.entries_per_lane,
                chunk_count=tiling.chunk_count,
                interleaved_count=max(reducer_count + filler_count if is_interleaved else reducer_count, 1),
                position_layout=position_space.build_layout(vector_width, is_outer=True),
                row_layout=row_space.build_layout(vector_width, is_outer=True),
                column_layout=column_space.build_layout(vector_width),
                REVERSE=edge_operands.reverse,
                REDUCE="add" if counts_dtype else reduce,
                IDENTITY=get_reduction_identity(reduce, accumulator_dtype),
                ACCUMULATOR_DTYPE=TRITON_DTYPES[accumulator_dtype],
                OFFSET_DTYPE=select_offset_dtype(max_extent, entry_count + chunk_size, 2 * tiling.chunk_count * width),
                KEY_SHIFT=key_shift,
                LANE_COUNT=tiling.lane_count,
                UNROLL=UNROLL,
                TILE_COLUMNS=tiling.tile_columns,
                FILL_ROWS=fill_rows if fills_empty_rows else 0,
                FILL_COLUMNS=fill_columns if fills_empty_rows else 0,
                TILE_MAJOR=edges is not None,
            )

        vector_width = compute_row_vector_width(row_space, column_space, dtype)
        tiling = _select_tiling(entry_count, width, vector_width, dtype.itemsize, has_edges=edges is not None)
        self._reduce_chunks = build_launch(tiling, position_space, column_space, values_dtype, fills_empty_rows, edges)
        self._reduce_partials: Launch | None = None
        partial_count = 2 * tiling.chunk_count if tiling.chunk_count > 1 and reduce != "none" else 0
        if partial_count:
            column_sizes = column_space.sizes
            self._reduce_partials = build_launch(
                _select_single_chunk_tiling(partial_count, width, min(vector_width, 16 // accumulator_dtype.itemsize)),
                IterationSpace([partial_count], [width]),
                IterationSpace(column_sizes, *column_space.strides[:2], compute_contiguous_strides(column_sizes)),
                accumulator_dtype,
                fills_empty_rows=False,
                edges=None,
            )

        self.occupancy_offset = align_workspace_size(8 * entry_count)
        # The scratch buffer holds the counts, then the partial entries, then the partial values.
        self._partial_entries_offset = align_workspace_size(row_count * counts_dtype.itemsize) if counts_dtype else 0
        self._partial_values_offset = self._partial_entries_offset + align_workspace_size(8 * partial_count)
        partial_values_bytes = align_workspace_size(partial_count * width * accumulator_dtype.itemsize)
        self.scratch_bytes: int = self._partial_values_offset + partial_values_bytes
        self._count_segments: SegmentReduction | None = None
        if counts_dtype:
            self._count_segments = SegmentReduction(
                "add",
                position_space,
                IterationSpace([row_count], [1], [0]),
                IterationSpace([1], [0], [0], [0]),
                counts_dtype,
                values_dtype=None,
                has_base=False,
                fills_empty_rows=False,
                max_extent=max_extent,
                device=device,
                edges=edges and EdgeOperands(entry_count),
            )
            counting_bytes = self._partial_entries_offset + self._count_segments.scratch_bytes
            self.scratch_bytes = max(self.scratch_bytes, counting_bytes)

    def __call__(
        self,
        entries_ptr: int,
        occupancy_ptr: int,
        values_ptr: int,
        base_ptr: int,
        output_ptr: int,
        scratch_ptr: int,
        edge_ptrs: Sequence[int] = (0,) * 4,
    ) -> None:
        """Launch the reduction. `edge_ptrs` are the kernel's `weight_ptr`, `at_src_ptr`, `at_dst_ptr`, `scale_ptr`."""
        partial_entries_ptr = scratch_ptr + self._partial_entries_offset
        partial_values_ptr = scratch_ptr + self._partial_values_offset
        if self._count_segments:
            self._count_segments(entries_ptr, occupancy_ptr, 0, 0, scratch_ptr, partial_entries_ptr)
        self._reduce_chunks(
            entries_ptr,
            occupancy_ptr,
            values_ptr,
            base_ptr,
            output_ptr,
            scratch_ptr,
            partial_entries_ptr,
            partial_values_ptr,
            *edge_ptrs,
        )
        if self._reduce_partials:
            self._reduce_partials(
                partial_entries_ptr, 0, partial_values_ptr, base_ptr, output_ptr, scratch_ptr, 0, 0, 0, 0, 0, 0
            )
