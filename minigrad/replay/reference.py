"""The reference implementation of the replay buffer's kernels, for the CPU and for CUDA without Triton.

The caller has checked every index and priority. Each mutation reads the counters first, so its writes are idempotent
and `run_to_completion` can repeat them after an interrupt.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from minigrad.kernels.replay.storage import (
    ALPHA,
    BETA,
    CURSOR,
    EPS,
    FANOUT,
    MAX_PRIORITY,
    SIZE,
    ReplayStorage,
    run_to_completion,
)


def _normalize_index(storage: ReplayStorage, index: Tensor) -> Tensor:
    """Return `index` as 1-d, non-negative int64 slots."""
    index = index.reshape(-1).long()
    return torch.where(index < 0, index + storage.counters[SIZE], index)


def _find_last_writers(slots: Tensor) -> tuple[Tensor, Tensor]:
    """Return the unique values of `slots`, and the last position of each."""
    unique_slots, inverse = slots.unique(return_inverse=True)
    positions = torch.arange(len(slots), device=slots.device)
    return unique_slots, torch.zeros_like(unique_slots).scatter_reduce_(0, inverse, positions, "amax")


def _gather_children(storage: ReplayStorage, children_offset: int, nodes: Tensor) -> Tensor:
    return storage.tree[children_offset:].view(-1, FANOUT).index_select(0, nodes)


def _set_priorities(storage: ReplayStorage, slots: Tensor, priorities: Tensor) -> None:
    """Store the priorities and leaves of `slots`, and recompute their ancestors."""
    tree, levels, nodes = storage.tree, storage.layout.levels, slots
    storage.priorities[slots] = priorities
    tree[levels[0].sums_offset + slots] = (priorities.double() + tree[EPS]) ** tree[ALPHA]
    for child_level, level in pairwise(levels):
        nodes = (nodes // FANOUT).unique_consecutive()
        minima = _gather_children(storage, child_level.minima_offset, nodes)
        tree[level.sums_offset + nodes] = _gather_children(storage, child_level.sums_offset, nodes).sum(1)
        tree[level.minima_offset + nodes] = minima.where(minima > 0, math.inf).amin(1)


def _advance_cursor(storage: ReplayStorage, old_counters: list[int], skipped_count: int, added_count: int) -> None:
    """Update the cursor and the size, and give the added slots the maximum priority."""
    capacity = storage.layout.capacity
    first_slot = old_counters[CURSOR] + skipped_count
    storage.counters[CURSOR] = (first_slot + added_count) % capacity
    storage.counters[SIZE] = min(old_counters[SIZE] + added_count, capacity)
    if storage.layout.levels and added_count:
        slots = torch.arange(first_slot, first_slot + added_count, device=storage.layout.device) % capacity
        _set_priorities(storage, slots, storage.tree[MAX_PRIORITY].float().expand(added_count))


def add(storage: ReplayStorage, batch: Sequence[Tensor]) -> None:
    run_to_completion(_write_at_cursor, storage, storage.counters.tolist(), batch)


def _write_at_cursor(storage: ReplayStorage, old_counters: list[int], batch: Sequence[Tensor]) -> None:
    batch_size, capacity = len(batch[0]), storage.layout.capacity
    position = skipped_count = max(batch_size - capacity, 0)
    while position < batch_size:  # twice if the batch wraps around
        first_slot = (old_counters[CURSOR] + position) % capacity
        count = min(batch_size - position, capacity - first_slot)
        for view, values in zip(storage.view_fields(storage.rows[first_slot : first_slot + count]), batch, strict=True):
            view.copy_(values.detach()[position : position + count])
        position += count
    _advance_cursor(storage, old_counters, skipped_count, batch_size - skipped_count)


def setitem(storage: ReplayStorage, index: Tensor, batch: Sequence[Tensor]) -> None:
    slots, positions = _find_last_writers(_normalize_index(storage, index))
    rows = storage.rows.new_empty(index.numel(), storage.layout.row_bytes)
    for view, values in zip(storage.view_fields(rows), batch, strict=True):
        view.copy_(values.detach())
    run_to_completion(_write_rows, storage, storage.counters.tolist(), slots, rows.index_select(0, positions))


def _write_rows(storage: ReplayStorage, old_counters: list[int], slots: Tensor, rows: Tensor) -> None:
    storage.rows.index_copy_(0, slots, rows)
    _advance_cursor(storage, old_counters, 0, int((slots >= old_counters[SIZE]).sum()))


def update_priorities(storage: ReplayStorage, index: Tensor, values: Tensor) -> None:
    slots, positions = _find_last_writers(_normalize_index(storage, index))
    run_to_completion(_write_priorities, storage, slots, values.detach()[positions].float())


def _write_priorities(storage: ReplayStorage, slots: Tensor, priorities: Tensor) -> None:
    _set_priorities(storage, slots, priorities)
    storage.tree[MAX_PRIORITY] = torch.maximum(storage.tree[MAX_PRIORITY], priorities.max())


def getitem(storage: ReplayStorage, index: Tensor) -> list[Tensor]:
    views = storage.view_fields(storage.rows.index_select(0, _normalize_index(storage, index)))
    return [view.clone(memory_format=torch.contiguous_format).view(index.shape + view.shape[1:]) for view in views]


def _search_tree(storage: ReplayStorage, random_bits: Tensor) -> tuple[Tensor, Tensor]:
    """Return the slots and their importance weights, as `search_tree` in `kernels/replay/sum_tree.py` selects them."""
    tree, (*levels, root) = storage.tree, storage.layout.levels
    target = (random_bits >> 10).double() * 2.0**-53 * tree[root.sums_offset]
    nodes, child = torch.zeros_like(random_bits), torch.arange(FANOUT, device=random_bits.device)
    for level in reversed(levels):
        masses = _gather_children(storage, level.sums_offset, nodes)
        prefix_sums = masses.cumsum(1) - masses
        selected_child = (child * ((masses > 0) & (prefix_sums <= target[:, None]))).amax(1)
        nodes, target = nodes * FANOUT + selected_child, target - prefix_sums.gather(1, selected_child[:, None])[:, 0]
    return nodes, ((tree[root.minima_offset] / tree[levels[0].sums_offset + nodes]) ** tree[BETA]).float()


def sample(
    storage: ReplayStorage, sample_count: int, generator: torch.Generator | None, returns_weights: bool
) -> list[Tensor]:
    random_bits = storage.counters.new_empty(sample_count).random_(generator=generator)
    if storage.layout.levels:
        slots, weights = _search_tree(storage, random_bits)
    else:
        slots, weights = random_bits % storage.counters[SIZE], torch.ones_like(random_bits, dtype=torch.float32)
    outputs = getitem(storage, slots)
    return [*outputs, slots, weights] if returns_weights else outputs
