"""Indexed writes to a replay buffer: check the index, find the last writer of each slot, and update priorities.

The last writer of a slot is the highest position in the index that names it. The work is a sequence of phases, and each
depends on all results of the previous one. For a small batch, one program runs all phases with barriers in between.
For a large batch, each phase is a launch.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from minigrad.kernels.replay.storage import COUNTERS, ReplayStorage, StorageLayout, run_to_completion
from minigrad.kernels.replay.sum_tree import (
    FANOUT,
    MAX_PRIORITY,
    build_level_arguments,
    recompute_nodes,
    store_priorities,
)
from minigrad.kernels.runtime.iteration import report_index_error
from minigrad.kernels.runtime.launch import Launch, Pointer, cache_plan, cdiv, make_vector_pointer

CURSOR, SIZE, FINISHED_PROGRAM_COUNT, SIZE_INCREASE, NEW_SLOT_COUNT = map(tl.constexpr, COUNTERS)
# The first three phases. Phase `STORE_LEAVES + level` recomputes that level of the sum tree.
CHECK_INPUTS, FIND_WRITERS, STORE_LEAVES = map(tl.constexpr, range(3))
BLOCK_SIZE, NUM_WARPS = 256, 8
MAX_SINGLE_PROGRAM_POSITIONS = 1024


def format_assert_message(method_name: str, cause: str) -> str:
    return f"ReplayBuffer.{method_name}: {cause} (minigrad.checked() raises an exception with details instead)"


@triton.jit
def restrict_mask(condition: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return `condition & mask` for a scalar `condition`. In the interpreter, `&` would give the wrong dtype."""
    return tl.where(condition, mask, False)


@triton.jit
def load_slots(
    index_ptr: tl.tensor, offset: tl.tensor, mask: tl.tensor, size: tl.tensor, limit: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the slots at `index_ptr + offset`, and the mask of those outside `[0, limit)`, which are replaced by 0.

    A negative index counts from `size`.
    """
    slot = tl.load(index_ptr + offset, mask=mask, other=0).to(tl.int64)
    slot += tl.where(slot < 0, size, 0)
    in_bounds = (slot >= 0) & (slot < limit)
    return tl.where(in_bounds, slot, 0), mask & ~in_bounds


@triton.jit
def has_no_error(error_ptr: tl.tensor) -> tl.tensor:
    """Return whether all checks have passed. With a null `error_ptr`, a failed check has already asserted."""
    return tl.load(error_ptr, mask=error_ptr.to(tl.int64) != 0, other=0, volatile=True) == 0


@triton.jit
def last_writer_kernel(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    writers_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    values_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    priorities_ptr: tl.tensor,
    index_count: tl.tensor,
    strides: tl.tuple,
    positions_per_program: tl.tensor,
    phase_range: tl.tuple,
    capacity: tl.tensor,
    levels: tl.tuple,
    PHASE_COUNT: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Run the phases from `phase_range[0]` to `phase_range[1]`, inclusive.

    Grid: one program per `positions_per_program` positions of the index, in tiles of shape `(BLOCK_SIZE,)`.

    Args:
        error_ptr: the error record, or null to assert.
        index_ptr: `index_count` slots with stride `strides[0]`.
        writers_ptr: int32 of shape `(capacity,)`, uninitialized. Receives the last writer of each indexed slot.
        counters_ptr, tree_ptr, priorities_ptr: the tensors of `ReplayStorage`.
        values_ptr: the new priorities, with stride `strides[1]`. It is None for `__setitem__`, whose index may name
            empty slots: SIZE_INCREASE then receives `max(slot) + 1 - size`, and NEW_SLOT_COUNT the number of distinct
            empty slots. The two differ if the write would leave a gap.
    """
    size = tl.load(counters_ptr + SIZE)
    limit = capacity if values_ptr is None else size
    for phase in tl.static_range(PHASE_COUNT):
        if (phase_range[0] <= phase) & (phase <= phase_range[1]):
            count = index_count.to(tl.int64)
            if phase > STORE_LEAVES:  # a level with at most `index_count` nodes is recomputed in full
                is_full_level = levels[phase - STORE_LEAVES].node_count <= index_count
                count = tl.minimum(count, levels[phase - STORE_LEAVES].node_count)
            start = tl.program_id(0).to(tl.int64) * positions_per_program
            end = tl.minimum(start + positions_per_program, count)
            if phase > CHECK_INPUTS and phase <= STORE_LEAVES:
                end = tl.where(has_no_error(error_ptr), end, 0)
            while start < end:
                position = start + tl.arange(0, BLOCK_SIZE)
                mask = position < end
                slot, is_invalid = load_slots(
                    index_ptr,
                    position * strides[0],
                    restrict_mask(~is_full_level, mask) if phase > STORE_LEAVES else mask,
                    size,
                    limit,
                )
                if values_ptr is not None and phase != FIND_WRITERS and phase <= STORE_LEAVES:
                    priority = tl.load(values_ptr + position * strides[1], mask=mask, other=0).to(tl.float32)
                    is_invalid |= ~((priority >= 0) & (priority < float("inf")))
                if phase == CHECK_INPUTS:
                    tl.store(writers_ptr + slot, -1, mask=mask)
                    if values_ptr is None:
                        tl.store(counters_ptr + SIZE_INCREASE + tl.arange(0, 2), 0)  # and NEW_SLOT_COUNT
                    report_index_error(is_invalid, error_ptr, ERROR_MESSAGE)
                elif phase == FIND_WRITERS:
                    previous_writer = tl.atomic_max(writers_ptr + slot, position.to(tl.int32), mask=mask, sem="relaxed")
                    if values_ptr is None:
                        is_new = mask & (slot >= size) & (previous_writer < 0)
                        tl.atomic_max(
                            counters_ptr + SIZE_INCREASE, tl.max(tl.where(is_new, slot + 1 - size, 0)), sem="relaxed"
                        )
                        tl.atomic_add(counters_ptr + NEW_SLOT_COUNT, tl.sum(is_new.to(tl.int64)), sem="relaxed")
                elif phase == STORE_LEAVES:
                    is_last_writer = mask & (tl.load(writers_ptr + slot, mask=mask, cache_modifier=".cg") == position)
                    store_priorities(tree_ptr, priorities_ptr, levels, slot, priority, is_last_writer)
                    max_priority = tl.max(tl.where(is_last_writer, tl.abs(priority), 0.0)).to(tl.float64)
                    tl.atomic_max(tree_ptr + MAX_PRIORITY, max_priority, sem="relaxed")
                else:
                    for _ in tl.static_range(phase - STORE_LEAVES):
                        slot //= FANOUT
                    recompute_nodes(
                        tree_ptr, levels, tl.where(is_full_level, position, slot), mask, phase - STORE_LEAVES
                    )
                start += BLOCK_SIZE
            tl.debug_barrier()


@cache_plan
def _build_phase_launches(
    layout: StorageLayout,
    index_count: int,
    strides: Sequence[int],
    index_dtype: torch.dtype,
    priority_dtype: torch.dtype | None,
    first_phase: int = 0,
) -> list[Launch]:
    """Return the launches of the phases from `first_phase` on. Without `priority_dtype`, the last is FIND_WRITERS."""
    if index_count >= 2**31:
        raise ValueError(f"ReplayBuffer: the index of a write must have fewer than 2**31 elements, got {index_count}")
    if priority_dtype is None:
        position_counts = [index_count] * 2
        error_message = format_assert_message("__setitem__", "index out of bounds")
    else:
        position_counts = [index_count] * 3 + [min(index_count, level.node_count) for level in layout.levels[1:]]
        error_message = format_assert_message(
            "update_priorities", "index out of bounds, or priority negative or not finite"
        )
    phase_count = len(position_counts)
    grids = []
    for phase in range(first_phase, phase_count):
        if position_counts[phase] <= MAX_SINGLE_PROGRAM_POSITIONS:
            # `position_counts` does not increase, so one program can run all remaining phases.
            grids.append((1, MAX_SINGLE_PROGRAM_POSITIONS, (phase, phase_count)))
            break
        grids.append((cdiv(position_counts[phase], BLOCK_SIZE), BLOCK_SIZE, (phase, phase)))
    return [
        Launch(
            last_writer_kernel,
            program_count,
            layout.device,
            NUM_WARPS,
            error_ptr=Pointer(torch.int32),
            index_ptr=Pointer(index_dtype),
            writers_ptr=Pointer(torch.int32),
            counters_ptr=Pointer(torch.int64),
            values_ptr=make_vector_pointer(priority_dtype),
            tree_ptr=make_vector_pointer(priority_dtype and torch.float64, 2),
            priorities_ptr=make_vector_pointer(priority_dtype and torch.float32),
            index_count=index_count,
            strides=tuple(strides),
            positions_per_program=positions_per_program,
            phase_range=phase_range,
            capacity=layout.capacity,
            levels=build_level_arguments(layout) if priority_dtype else (),
            PHASE_COUNT=phase_count,
            ERROR_MESSAGE=error_message,
            BLOCK_SIZE=BLOCK_SIZE,
        )
        for program_count, positions_per_program, phase_range in grids
    ]


def _launch_phases(
    launches: Sequence[Launch], error_address: int, storage: ReplayStorage, index: Tensor, *priority_addresses: int
) -> Tensor:
    """Return the writers tensor. `priority_addresses` are `values_ptr`, `tree_ptr` and `priorities_ptr`."""
    writers = torch.empty(storage.layout.capacity, dtype=torch.int32, device=storage.layout.device)
    for launch in launches:
        launch(error_address, index.data_ptr(), writers.data_ptr(), storage.counters.data_ptr(), *priority_addresses)
    return writers


def launch_find_last_writers(error_address: int, storage: ReplayStorage, index: Tensor) -> Tensor:
    """Check the 1-d `index`, and return a tensor of shape `(capacity,)` with the last writer of each slot in it."""
    launches = _build_phase_launches(storage.layout, index.numel(), index.stride(), index.dtype, None)
    return _launch_phases(launches, error_address, storage, index, 0, 0, 0)


def launch_update_priorities(error_address: int, storage: ReplayStorage, index: Tensor, values: Tensor) -> None:
    """Set the priorities of the slots in the 1-d `index` to `values`, and update the sum tree."""
    strides = index.stride() + values.stride()
    launches = _build_phase_launches(storage.layout, index.numel(), strides, index.dtype, values.dtype)
    addresses = values.data_ptr(), storage.tree.data_ptr(), storage.priorities.data_ptr()
    run_to_completion(_launch_phases, launches, error_address, storage, index, *addresses)


def launch_rebuild_tree(storage: ReplayStorage) -> None:
    """Recompute every inner node of the sum tree from the leaves."""
    layout = storage.layout
    # With as many positions as level 1 has nodes, every level is recomputed in full and the index is not read.
    for launch in _build_phase_launches(
        layout, layout.levels[1].node_count, (0, 0), torch.int64, torch.float32, STORE_LEAVES.value + 1
    ):
        launch(0, 0, 0, storage.counters.data_ptr(), 0, storage.tree.data_ptr(), 0)
