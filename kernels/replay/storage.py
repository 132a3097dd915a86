"""The storage of a replay buffer. This module imports no Triton, because the reference implementation uses it too.

A slot of the ring buffer is one row of bytes that packs all fields of an item, so reading it touches few cache lines.
All mutable state is in tensors, so the replay of a CUDA graph reads its current values.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Indices into `ReplayStorage.counters`. CURSOR is the next slot to write, and SIZE the number of filled slots. The
# other three are scratch values of `write_rows_kernel` and `last_writer_kernel`.
COUNTERS = CURSOR, SIZE, FINISHED_PROGRAM_COUNT, SIZE_INCREASE, NEW_SLOT_COUNT = range(5)
# Indices into the header of `ReplayStorage.tree`.
SETTINGS = ALPHA, BETA, EPS, MAX_PRIORITY = range(4)
FANOUT = 16  # children per node of the sum tree; 16 float64 values are one cache line


class Field(NamedTuple):
    """A field of an item. `shape` has no batch dimension."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.element_count * self.dtype.itemsize


class BatchLayout(NamedTuple):
    """The strides and dtype of the input tensor for one field. Its first dimension is the batch."""

    strides: Sequence[int]
    dtype: torch.dtype


class TreeLevel(NamedTuple):
    """The offsets in `ReplayStorage.tree` of a level's subtree sums and minimum nonzero masses, equal for leaves."""

    sums_offset: int
    minima_offset: int
    node_count: int


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def run_to_completion(write: Callable[..., object], *args: Any) -> None:
    """Call the idempotent `write(*args)`. If an exception interrupts it, run it again before re-raising.

    Each `KeyboardInterrupt` restarts it. An `Exception`, which a signal handler may raise too, restarts it only once,
    since the error may be permanent.
    """
    try:
        write(*args)
    except Exception:
        write(*args)
        raise
    except BaseException:
        run_to_completion(write, *args)
        raise


class StorageLayout:
    """The immutable metadata of a `ReplayStorage`. It holds no tensor, so the plan caches can use it as a key.

    Attributes:
        field_offsets: the byte offset of each field in a row.
        row_bytes: the size of a row, including padding.
        levels: the levels of the sum tree, from the leaves to the root; empty if the buffer is not prioritized.
        tree_size: the number of elements of `ReplayStorage.tree`.
    """

    def __init__(self, capacity: int, fields: Sequence[Field], device: torch.device, prioritized: bool) -> None:
        self.capacity, self.fields, self.device = capacity, tuple(fields), device
        # In order of decreasing alignment, each field is as aligned as its size can use, with no padding in between.
        sorted_fields = sorted(fields, key=lambda field: -math.gcd(field.nbytes, 16))
        *offsets, data_bytes = accumulate((field.nbytes for field in sorted_fields), initial=0)
        self.field_offsets = tuple(offsets[sorted_fields.index(field)] for field in fields)
        # Padding the row allows wider loads. It may add at most 1/8 to the size.
        min_alignment = max(field.dtype.itemsize for field in fields)
        alignments = [size for size in (4, 8, 16) if round_up(data_bytes, size) <= data_bytes * 9 / 8]
        self.row_bytes = round_up(max(data_bytes, 1), max([min_alignment, *alignments]))
        self.levels: list[TreeLevel] = []
        self.tree_size, node_count = FANOUT, capacity  # the header of SETTINGS is padded to FANOUT elements
        while prioritized and (len(self.levels) < 2 or self.levels[-1].node_count > 1):
            padded_count = round_up(node_count, FANOUT)
            minima_offset = self.tree_size + (padded_count if self.levels else 0)
            self.levels.append(TreeLevel(self.tree_size, minima_offset, node_count))
            self.tree_size, node_count = minima_offset + padded_count, padded_count // FANOUT


class ReplayStorage:
    """The tensors of a replay buffer. `tree` and `priorities` are empty if it is not prioritized.

    Attributes:
        rows: uint8 of shape `(capacity, row_bytes)`, the packed items.
        counters: int64, indexed by `COUNTERS`.
        tree: float64, the `SETTINGS` followed by the levels of the sum tree. A leaf is a slot's unnormalized
            probability mass, `(priority + eps) ** alpha`, or zero for an empty slot. An inner node is always recomputed
            from its children, never incremented, so rounding errors do not accumulate.
        priorities: float32 of shape `(capacity,)`.
    """

    def __init__(self, layout: StorageLayout) -> None:
        self.layout, device, prioritized = layout, layout.device, bool(layout.levels)
        with torch.inference_mode(False):
            self.rows = torch.empty(layout.capacity, layout.row_bytes, dtype=torch.uint8, device=device)
            self.counters = torch.zeros(len(COUNTERS), dtype=torch.int64, device=device)
            self.tree = torch.zeros(layout.tree_size * prioritized, dtype=torch.float64, device=device)
            self.priorities = torch.empty(layout.capacity * prioritized, dtype=torch.float32, device=device)

    def view_fields(self, rows: Tensor) -> list[Tensor]:
        """Return a view of shape `(len(rows), *field.shape)` for each field of the packed `rows`."""
        return [
            rows.view(field.dtype)
            .narrow(1, offset // field.dtype.itemsize, field.element_count)
            .view(len(rows), *field.shape)
            for field, offset in zip(self.layout.fields, self.layout.field_offsets, strict=True)
        ]
