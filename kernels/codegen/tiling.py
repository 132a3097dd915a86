"""Tile shapes and warp counts of fused kernels, chosen from sizes and strides without autotuning."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.ir import Node
from minigrad.kernels.runtime.launch import DeviceLimits, TensorLayout, cdiv, next_power_of_two

TILE_BYTES = 4096  # the target size of one tensor's tile
MAX_TILE_SIZE = 16384  # a reduced axis up to this length stays in registers, so a softmax reads its input once
# Rows per block that coalesce accesses when memory is contiguous across rows, and a smaller count for more programs.
COALESCED_ROW_COUNT, MIN_COALESCED_ROW_COUNT = 32, 8
ELEMENTS_PER_THREAD = 16
MAX_ROWS_FOR_SMALL_BLOCKS = 512  # up to this many rows, reductions within a row use small blocks to occupy more SMs


def compute_max_tile_size(limits: DeviceLimits) -> int:
    """Return the largest number of elements in a tile, a power of two.

    To change a tile's register layout, Triton may copy all of it through shared memory. Any kernel may have tiles of
    8-byte elements, because its pointers have that size.
    """
    return min(MAX_TILE_SIZE, 1 << (limits.shared_memory_bytes // 8).bit_length() - 1)


def count_padded_elements(axes: Iterable[Node]) -> int:
    """Return the size of a tile that holds the whole of each axis."""
    return math.prod(next_power_of_two(axis.detail.limit) for axis in axes)


class Store(NamedTuple):
    """Assigns `value` to the element at `indices` of a buffer, for every point on the axes of `indices`.

    With a `reduction` ("sum", "max" or "min"), each program reduces `value` over its rows and stores the partial result
    at `[program, *indices]`.
    """

    buffer_index: int
    indices: tuple[Node, ...]
    value: Node
    reduction: str | None = None

    @property
    def nodes(self) -> tuple[Node, ...]:
        return *self.indices, self.value


class Access(NamedTuple):
    """A load from or a store to a buffer."""

    layout: TensorLayout
    indices: Sequence[Node]

    def compute_axis_strides(self) -> dict[Node, int]:
        """Return the absolute stride along each axis in which an index is affine."""
        strides: dict[Node, int] = {}
        for index, stride in zip(self.indices, self.layout.strides, strict=True):
            if (axis := ir.get_base_index(index)).op == "axis":
                strides[axis] = strides.get(axis, 0) + abs(stride * (1 if index is axis else index.detail))
        return strides

    def find_contiguous_axes(self) -> list[Node]:
        """Return the axes with stride 1."""
        return [axis for axis, stride in self.compute_axis_strides().items() if stride == 1]


def collect_loads(roots: Iterable[Node], layouts: Sequence[TensorLayout]) -> list[Access]:
    """Return the loads that `roots` depend on. `layouts` has an entry for each buffer."""
    return [Access(layouts[node.detail], node.args) for node in ir.traverse_postorder(roots) if node.op == "load"]


def collect_accesses(stores: Sequence[Store], layouts: Sequence[TensorLayout]) -> list[Access]:
    """Return the `stores` that have no reduction, followed by the loads that any of `stores` depends on."""
    writes = [Access(layouts[store.buffer_index], store.indices) for store in stores if not store.reduction]
    return writes + collect_loads((node for store in stores for node in store.nodes), layouts)


def sort_by_stride(axes: Iterable[Node], accesses: Iterable[Access]) -> list[Node]:
    """Return `axes` by descending stride in the first of `accesses` that varies along all, or else by their order."""
    axes = ir.sort_axes(axes)
    candidates = map(Access.compute_axis_strides, accesses)
    strides = next((strides for strides in candidates if all(strides.get(axis) for axis in axes)), None)
    return axes if strides is None else sorted(axes, key=lambda axis: -strides[axis])


class Tiling:
    """The tile shape of the kernel that executes `stores`.

    The row axes are flattened into tile dimension 0. Each other, *inner* axis is resident, is split over the grid, or
    else is covered by a loop in the kernel.

    Attributes:
        row_axes: the row axes, outermost in memory first.
        row_block_size: the number of rows in a tile.
        rank: the number of dimensions of a tile.
        tile_dims: each inner axis's tile dimension.
        block_sizes: each inner axis's size in a tile.
        resident_axes: inner axes that one block covers entirely, so their values stay in registers.
        grid_axes: inner axes of which each program processes one block.
        grid_tile_count: the product of the block counts of `grid_axes`.
        vector_width: the number of elements in a vectorized access.
        is_contiguous_across_rows: there are inner axes, yet a dominant access has stride 1 along a row axis.
        num_warps: the number of warps per program.
    """

    def __init__(
        self, stores: Sequence[Store], row_axes: Iterable[Node], layouts: Sequence[TensorLayout], limits: DeviceLimits
    ) -> None:
        max_tile_size = compute_max_tile_size(limits)
        accesses = collect_accesses(stores, layouts)
        self.row_axes = sort_by_stride(row_axes, accesses)
        roots = [node for store in stores for node in store.nodes]
        nodes = list(ir.traverse_postorder(roots))
        inner_axes = [node for node in nodes if node.op == "axis" and node not in self.row_axes]
        # The inner axes of each tile that the kernel computes.
        axis_sets = {ir.collect_axes([node, *node.args]).difference(self.row_axes) for node in nodes}
        axis_sets |= {ir.collect_axes(store.nodes).difference(self.row_axes) for store in stores}
        orders = sorted({axis.detail.order for axis in inner_axes})
        self.rank = 1 + len(orders)
        self.tile_dims = {axis: 1 + orders.index(axis.detail.order) for axis in inner_axes}

        # The accesses that vary along the most axes dominate the memory traffic.
        candidates = [x for x in accesses if not ir.collect_axes(x.indices).isdisjoint(inner_axes)] or accesses
        max_axis_count = max([len(ir.collect_axes(x.indices)) for x in candidates], default=0)
        dominant = [x for x in candidates if len(ir.collect_axes(x.indices)) == max_axis_count]
        itemsize = max([2] + [x.layout.dtype.itemsize for x in dominant])
        self.vector_width = 16 // itemsize
        contiguous_axes = [axis for x in dominant for axis in x.find_contiguous_axes()]
        self.is_contiguous_across_rows = bool(inner_axes) and any(axis in self.row_axes for axis in contiguous_axes)
        min_row_count = COALESCED_ROW_COUNT if self.is_contiguous_across_rows else 1
        target_size = TILE_BYTES // min(itemsize, 4) * (2 if min_row_count > 1 else 1)
        # The second stage of a split reduction has few rows and a long reduced axis.
        if any(axis.detail.typical and not axis.args for axis in inner_axes):
            min_row_count, target_size = min(min_row_count, MIN_COALESCED_ROW_COUNT), 2 * target_size

        # A reduced axis that also indexes a partial result must be resident, so its block size is chosen first.
        reduced_axes = ir.collect_reduced_axes(roots)
        partial_axes = ir.collect_axes(index for store in stores if store.reduction for index in store.indices)
        forced_axes = partial_axes & reduced_axes
        self.block_sizes: dict[Node, int] = {}
        self.resident_axes, self.grid_axes = [], []
        for axis in sorted(inner_axes, key=lambda axis: (axis not in forced_axes, axis not in contiguous_axes)):
            other_size = min_row_count * max(self._compute_row_size(axes) for axes in axis_sets if axis in axes)
            block_size = next_power_of_two(axis.detail.typical or axis.detail.limit)
            fits = not axis.args and not axis.detail.typical and block_size * other_size <= max_tile_size
            if axis in forced_axes or (axis in reduced_axes and fits):
                self.resident_axes.append(axis)
            else:
                block_size = min(block_size, max(target_size // other_size, 1))
                if axis not in reduced_axes and not axis.args:
                    self.grid_axes.append(axis)
            self.block_sizes[axis] = block_size
        self.grid_tile_count = math.prod(cdiv(axis.detail.limit, self.block_sizes[axis]) for axis in self.grid_axes)

        row_size = max(map(self._compute_row_size, axis_sets))
        min_row_count = min(min_row_count, cdiv(max_tile_size, row_size))
        self.row_block_size = max(target_size // row_size, min_row_count) if self.row_axes else 1
        max_warps = limits.thread_count // limits.warp_size
        self.num_warps = min(max(self.row_block_size * row_size // (32 * ELEMENTS_PER_THREAD), 4), max_warps)
        if self.resident_axes and row_size <= 1024 and not any(store.reduction for store in stores):
            if ir.count_elements(self.row_axes) <= MAX_ROWS_FOR_SMALL_BLOCKS:
                max_row_count = MIN_COALESCED_ROW_COUNT if self.is_contiguous_across_rows else 1
                self.row_block_size = min(self.row_block_size, max_row_count)
                self.num_warps = min(max(self.row_block_size * row_size // 256, 1), 4)
            elif self.is_contiguous_across_rows:
                self.num_warps = max(self.num_warps // 2, 4)

    def _compute_row_size(self, axes: Iterable[Node]) -> int:
        """Return the elements per row of a tile over `axes`. An axis without a block size yet counts as 1."""
        return math.prod(self.block_sizes.get(axis, 1) for axis in axes)
