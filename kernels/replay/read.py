"""Reads from a replay buffer. One kernel samples slots or loads them from an index, and unpacks their fields."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minigrad.kernels.replay.last_writer import SIZE, format_assert_message, load_slots, restrict_mask
from minigrad.kernels.replay.storage import ReplayStorage, StorageLayout
from minigrad.kernels.replay.sum_tree import (
    build_level_arguments,
    compute_importance_weights,
    is_distribution_invalid,
    search_tree,
)
from minigrad.kernels.replay.tiling import (
    DEFAULT_BLOCK_ROWS_RANGE,
    compute_field_pointers,
    compute_tile_columns,
    compute_tiling,
    generate_field_kernel,
    locate_tile,
    make_field_pointer,
)
from minigrad.kernels.runtime.iteration import report_index_error
from minigrad.kernels.runtime.launch import Launch, Pointer, Scalar, cache_plan, get_bitcast_dtype, make_vector_pointer
from minigrad.kernels.runtime.private import Allocator, make_allocator

# Up to this size `Tensor.random_` uses one Philox subsequence per element, so the kernel can generate the same numbers.
MAX_PHILOX_SAMPLE_COUNT = 4096
# BLOCK_ROWS for prioritized sampling. With a single row, the compiler repeats the tree search in several layouts.
TREE_SEARCH_BLOCK_ROWS_RANGE = 2, 16


@triton.jit
def read_rows(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    field_ptrs: tl.tuple,
    seed_value: tl.tensor,
    philox_counter_value: tl.tensor,
    row_count: tl.tensor,
    index_stride: tl.tensor,
    uses_philox: tl.tensor,
    returns_weights: tl.tensor,
    levels: tl.tuple,
    IS_SAMPLE: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    FIELD_OFFSETS: tl.constexpr,
    FIELD_WIDTHS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    COLUMN_BLOCK_COUNT: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
) -> None:
    """The body of `read_rows_kernel`: copy `row_count` items from the storage to one output per field.

    Grid: `cdiv(row_count, BLOCK_ROWS) * COLUMN_BLOCK_COUNT` programs. Tiles: `(BLOCK_ROWS, BLOCK_COLUMNS[i])` for field
    `i`, and `(BLOCK_ROWS, FANOUT)` in the tree search.

    Args:
        error_ptr: the error record, or null to assert.
        index_ptr: the slots to read. With `IS_SAMPLE`, 63 random bits per row, or unused if `uses_philox`.
        counters_ptr, rows_ptr, tree_ptr: the tensors of `ReplayStorage`. `tree_ptr` is None for uniform sampling.
        slots_ptr: receives the sampled slots, if `returns_weights` or the sampling is prioritized.
        weights_ptr: receives the importance weights, if `returns_weights`.
        field_ptrs: the contiguous outputs, of shape `(row_count, FIELD_WIDTHS[i])`.
    """
    position, column_block = locate_tile(BLOCK_ROWS, COLUMN_BLOCK_COUNT, OFFSET_DTYPE)
    row_mask, size = position < row_count, tl.load(counters_ptr + SIZE)
    if IS_SAMPLE:
        if uses_philox == 0:
            random_bits = tl.load(index_ptr + position, mask=row_mask, other=0)
        else:
            zero = tl.full(position.shape, 0, tl.uint32)
            counter = zero + philox_counter_value.to(tl.uint64)
            high, low, _, _ = tl.philox(
                seed_value, counter.to(tl.uint32), (counter >> 32).to(tl.uint32), position.to(tl.uint32), zero
            )
            random_bits = ((high & 0x7FFFFFFF).to(tl.int64) << 32) | low.to(tl.int64)
        if tree_ptr is None:
            # The high half of the product is uniform in [0, size), and much cheaper than a 64-bit remainder.
            slot = tl.umulhi(random_bits.to(tl.uint64) << 1, size.to(tl.uint64)).to(tl.int64)
            cannot_sample = size == 0
            tl.store(
                slots_ptr + position, slot, mask=restrict_mask((column_block == 0) & (returns_weights != 0), row_mask)
            )
        else:
            cannot_sample = is_distribution_invalid(tree_ptr, levels)
            # Unless the slots pass through memory, the compiler repeats the search in the layout of each field, with
            # different rounding, and the fields of one item could come from different slots.
            tl.store(slots_ptr + position, search_tree(tree_ptr, levels, random_bits), mask=row_mask)
            tl.debug_barrier()
            slot = tl.load(slots_ptr + position, mask=row_mask, other=0)
        is_invalid = restrict_mask(cannot_sample, position == 0)
    else:
        slot, is_invalid = load_slots(index_ptr, position * index_stride, row_mask, size, size)
    tiles = ()
    for i in tl.static_range(len(field_ptrs)):  # all loads are issued before any store, so their latencies overlap
        column, mask = compute_tile_columns(row_mask, column_block, FIELD_WIDTHS[i], BLOCK_COLUMNS[i])
        source = compute_field_pointers(rows_ptr, slot, ROW_BYTES, FIELD_OFFSETS[i], field_ptrs[i].dtype.element_ty)
        tiles += (tl.load(source + column, mask=mask),)  # type: ignore[assignment]
    if IS_SAMPLE:  # noqa: SIM102 (resolved at compile time)
        if (column_block == 0) & (returns_weights != 0):
            tl.store(
                weights_ptr + position,
                1.0 if tree_ptr is None else compute_importance_weights(tree_ptr, levels, slot),
                mask=row_mask,
            )
    for i in tl.static_range(len(field_ptrs)):
        column, mask = compute_tile_columns(row_mask, column_block, FIELD_WIDTHS[i], BLOCK_COLUMNS[i])
        tl.store(field_ptrs[i] + (position[:, None] * FIELD_WIDTHS[i] + column), tiles[i], mask=mask)
    report_index_error(is_invalid, error_ptr, ERROR_MESSAGE)


class ReadPlan(NamedTuple):
    launch: Launch
    field_allocators: list[Allocator]
    allocate_int64: Allocator  # one element per row: the slots, or the random bits
    allocate_weights: Allocator


@cache_plan
def _build_read_plan(
    layout: StorageLayout,
    batch_shape: Sequence[int],
    index_stride: int,
    index_dtype: torch.dtype | None,
    uses_philox: bool,
    returns_weights: bool,
) -> ReadPlan:
    """Plan `__getitem__`, or `sample` if `index_dtype` is None."""
    row_count, is_sample, device = torch.Size(batch_shape).numel(), index_dtype is None, layout.device
    searches_tree = is_sample and bool(layout.levels)
    block_rows_range = TREE_SEARCH_BLOCK_ROWS_RANGE if searches_tree else DEFAULT_BLOCK_ROWS_RANGE
    program_count, tiling = compute_tiling(layout, row_count, block_rows_range=block_rows_range)
    field_pointers = {
        f"field{i}_ptr": make_field_pointer(field, get_bitcast_dtype(field.dtype))
        for i, field in enumerate(layout.fields)
    }
    launch = Launch(
        generate_field_kernel(read_rows, len(layout.fields)),
        program_count,
        device,
        error_ptr=Pointer(torch.int32),
        index_ptr=Pointer(index_dtype or torch.int64),
        counters_ptr=Pointer(torch.int64),
        rows_ptr=Pointer(torch.uint8, 16),
        tree_ptr=make_vector_pointer(torch.float64, 2) if searches_tree else None,
        slots_ptr=Pointer(torch.int64),
        weights_ptr=Pointer(torch.float32),
        **field_pointers,
        seed_value=Scalar("i64"),
        philox_counter_value=Scalar("i64"),
        row_count=row_count,
        index_stride=index_stride,
        uses_philox=int(uses_philox),
        returns_weights=int(returns_weights),
        levels=build_level_arguments(layout) if searches_tree else (),
        IS_SAMPLE=is_sample,
        ERROR_MESSAGE=format_assert_message("sample", "nothing to sample, or beta negative or not finite")
        if is_sample
        else format_assert_message("__getitem__", "index out of bounds"),
        **tiling,
    )
    return ReadPlan(
        launch,
        [make_allocator((*batch_shape, *field.shape), field.dtype, device) for field in layout.fields],
        make_allocator(batch_shape, torch.int64, device),
        make_allocator(batch_shape, torch.float32, device),
    )


def launch_getitem(error_address: int, storage: ReplayStorage, index: Tensor) -> list[Tensor]:
    """Return a tensor of shape `(*index.shape, *field.shape)` for each field."""
    flat_index = index if index.ndim == 1 else index.reshape(-1)
    plan = _build_read_plan(storage.layout, index.shape, flat_index.stride()[0], index.dtype, False, False)
    outputs = [allocate() for allocate in plan.field_allocators]
    addresses = [output.data_ptr() for output in outputs]
    counters_address, rows_address = storage.counters.data_ptr(), storage.rows.data_ptr()
    plan.launch(error_address, flat_index.data_ptr(), counters_address, rows_address, 0, 0, 0, *addresses, 0, 0)
    return outputs


def launch_sample(
    error_address: int,
    storage: ReplayStorage,
    sample_count: int,
    generator: torch.Generator | None,
    returns_weights: bool,
) -> list[Tensor]:
    """Return a tensor for each field, followed by the slots and their importance weights if `returns_weights`."""
    device, seed, philox_offset = storage.layout.device, 0, 0
    uses_philox = sample_count <= MAX_PHILOX_SAMPLE_COUNT and device.type == "cuda" and not _is_recorded(storage.rows)
    plan = _build_read_plan(storage.layout, (sample_count,), 1, None, uses_philox, returns_weights)
    if uses_philox:
        generator = generator or torch.cuda.default_generators[device.index]
        bits_address, seed, philox_offset = 0, generator.initial_seed(), generator.get_offset()
        generator.set_offset(philox_offset + 4)  # as `Tensor.random_` does; one Philox counter yields 4 values
    else:
        bits_address = (random_bits := plan.allocate_int64()).data_ptr()
        random_bits.random_(generator=generator)
    outputs = [allocate() for allocate in plan.field_allocators]
    slots = plan.allocate_int64() if returns_weights or storage.layout.levels else None
    weights = plan.allocate_weights() if returns_weights else None
    plan.launch(
        error_address,
        bits_address,
        storage.counters.data_ptr(),
        storage.rows.data_ptr(),
        storage.tree.data_ptr(),
        0 if slots is None else slots.data_ptr(),
        0 if weights is None else weights.data_ptr(),
        *[output.data_ptr() for output in outputs],
        seed - (seed >> 63 << 64),  # reinterprets uint64 as int64
        philox_offset // 4,
    )
    return outputs if slots is None or weights is None else [*outputs, slots, weights]


def _is_recorded(x: Tensor) -> bool:
    """Return whether a CUDA graph capture or a torch function mode is active. The random bits must then be an op's.

    Only PyTorch's kernels advance a generator on each replay, and `capture` finds generators with a mode.
    """
    return torch.cuda.is_current_stream_capturing() or torch.overrides.has_torch_function_unary(x)
