"""The partition of a graph into kernels. Compatible stores are fused, and a reduction across rows takes two kernels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.ir import Node
from minigrad.kernels.codegen.tiling import (
    COALESCED_ROW_COUNT,
    Store,
    collect_accesses,
    collect_loads,
    compute_max_tile_size,
    count_padded_elements,
    sort_by_stride,
)
from minigrad.kernels.runtime.launch import TensorLayout, cdiv, get_device_limits
from minigrad.kernels.runtime.private import compute_contiguous_strides

# A reduction over an outermost axis is split if it has fewer outputs than this.
OUTER_SPLIT_OUTPUT_LIMIT = 2**17
# Any other is split if it has fewer outputs than the first of these, and more terms in each than the second.
INNER_SPLIT_OUTPUT_LIMIT, INNER_SPLIT_TERM_THRESHOLD = 256, 2**15
MAX_PARTIAL_COUNT = 264 * 4096  # partial results of one split reduction, over all outputs
MAX_PARTITION_COUNT = 528 * 8  # partial results per output
MIN_PARTITION_SIZE = 1024  # elements computed per partition


@dataclass
class KernelGroup:
    """The stores that one generated kernel executes."""

    level: int  # it runs after every step of a lower level
    row_axes: frozenset[Node]
    inner_axes: frozenset[Node]  # the other axes of the stores' indices
    reduced_axes: set[Node]
    partition_count: int  # for a reduction across rows, the number of programs that divide the rows; otherwise 0
    stores: list[Store] = field(default_factory=list)

    def can_fuse(self, other: "KernelGroup", max_tile_size: int) -> bool:
        """Return whether this group's kernel can also execute the stores of `other`."""
        if self.level != other.level or 0 != self.partition_count != other.partition_count != 0:
            return False
        if not other.reduced_axes and not other.partition_count:  # any of its axes can serve as rows
            all_axes = self.row_axes | self.inner_axes | self.reduced_axes
            return self.row_axes <= other.row_axes | other.inner_axes <= all_axes
        reduced_axes = self.reduced_axes | other.reduced_axes
        # An axis that indexes a partial result and is also reduced within a row must stay in registers.
        is_partitioned = self.partition_count or other.partition_count
        resident_axes = (self.inner_axes | other.inner_axes) & reduced_axes if is_partitioned else ()
        return (
            self.row_axes == other.row_axes
            and self.inner_axes - reduced_axes == other.inner_axes - reduced_axes
            and count_padded_elements(resident_axes) <= max_tile_size
        )


@dataclass
class ExternalCall:
    """A step that is not a generated kernel. `function` takes the input buffers and allocates the output buffers."""

    level: int
    function: Callable[..., Sequence[Tensor]]
    input_buffers: Sequence[int]
    output_buffers: Sequence[int]


class Schedule:
    """The buffers and steps of a fused function. Buffers are identified by index, starting with `inputs`.

    Attributes:
        layouts: the layout of each buffer.
        needs_zeroing: for each buffer that generated kernels write, whether it must be zero-initialized.
        calls: the steps that are not generated kernels.
    """

    def __init__(self, inputs: Sequence[TensorLayout], device: torch.device) -> None:
        self.layouts, self.device = list(inputs), device
        self.needs_zeroing: dict[int, bool] = {}
        self.calls: list[ExternalCall] = []
        self._max_tile_size = compute_max_tile_size(get_device_limits(device))
        self._levels = [0] * len(inputs)  # for each buffer, the lowest level that may read it
        self._groups: list[KernelGroup] = []
        self._split_nodes: dict[Node, Node] = {}  # the memo of `_split_reduction`
        self._materialized: dict[Node, Node] = {}

    def _add_layout(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None, level: int) -> int:
        strides = strides or compute_contiguous_strides(shape)
        self.layouts.append(TensorLayout(tuple(shape), tuple(strides), dtype, self.device))
        self._levels.append(level)
        return len(self._levels) - 1

    def add_buffer(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None, zeroed: bool = False
    ) -> int:
        """Add a buffer for `add_store` to write, and return its index."""
        buffer_index = self._add_layout(shape, dtype, strides, 0)
        self.needs_zeroing[buffer_index] = zeroed
        return buffer_index

    def add_call(
        self, function: Callable[..., Sequence[Tensor]], input_buffers: Sequence[int], *outputs: TensorLayout
    ) -> list[int]:
        """Add an `ExternalCall`, and return the buffer indices of its `outputs`."""
        level = max(self._levels[i] for i in input_buffers)
        output_buffers = [self._add_layout(x.shape, x.dtype, x.strides, level + 1) for x in outputs]
        self.calls.append(ExternalCall(level, function, input_buffers, output_buffers))
        return output_buffers

    def make_load(self, buffer_index: int, indices: Iterable[Node]) -> Node:
        """Return the node for the element at `indices` of a buffer."""
        return ir.make_load(buffer_index, indices, self.layouts[buffer_index].dtype)

    def store_in_new_buffer(self, node: Node, axes: Sequence[Node]) -> int:
        """Return the index of a buffer that holds `node` along `axes`, zero-padded where those are ragged."""
        assert node.dtype
        is_ragged = ir.has_ragged_axis(axes)
        buffer_index = self.add_buffer([axis.detail.limit for axis in axes], node.dtype, zeroed=is_ragged)
        self.add_store(buffer_index, axes, node)
        return buffer_index

    def materialize_node(self, node: Node) -> Node:
        """Return a load of the values of `node`, which an earlier kernel computes once."""
        if node not in self._materialized:
            axes = ir.sort_axes(node.axes)
            self._materialized[node] = self.make_load(self.store_in_new_buffer(node, axes), axes)
        return self._materialized[node]

    def add_store(self, buffer_index: int, indices: Sequence[Node], value: Node) -> None:
        """Add a `Store` and choose its row axes. `indices` must be injective."""
        *indices, value = ir.rewrite_nodes([*indices, value], self._split_nodes, self._split_reduction)
        reduced_axes = ir.collect_reduced_axes([*indices, value])
        row_axes = {axis for axis in ir.collect_axes(indices) - reduced_axes if not axis.args}
        store = Store(buffer_index, tuple(indices), value)
        if len(row_axes) > 1 and not reduced_axes:
            # A 2-d tile coalesces a transposed access, and loads a data-dependent index once per row.
            accesses = collect_accesses([store], self.layouts)
            innermost = sort_by_stride(row_axes, accesses)[-1]
            contiguous = [x.find_contiguous_axes() for x in accesses if innermost in ir.collect_axes(x.indices)]
            is_transposed = any(axes and innermost not in axes for axes in contiguous)
            if is_transposed or any(index.op == "check" for x in accesses for index in x.indices):
                row_axes.remove(innermost)
        self._add_group(store, frozenset(row_axes), 0)

    def _add_group(self, store: Store, row_axes: frozenset[Node], partition_count: int) -> None:
        inner_axes = ir.collect_axes(store.indices) - row_axes

        def needs_own_kernel(node: Node) -> bool:
            """Whether several rows would recompute a reduction, or the store needs its axes and they exceed a tile."""
            if node.op != "reduce" or ir.has_ragged_axis(node.axes):
                return False
            exceeds_tile = count_padded_elements(axis for axis in inner_axes if not axis.args) > self._max_tile_size
            return (exceeds_tile and not inner_axes.isdisjoint(node.args[1:])) or not row_axes <= node.axes

        *indices, value = ir.replace_outermost(store.nodes, needs_own_kernel, self.materialize_node)
        store = store._replace(indices=tuple(indices), value=value)
        loads = [node for node in ir.traverse_postorder(store.nodes) if node.op == "load"]
        level = max([self._levels[node.detail] for node in loads], default=0)
        self._levels[store.buffer_index] = max(self._levels[store.buffer_index], level + 1)
        reduced_axes = ir.collect_reduced_axes(store.nodes)
        self._groups.append(KernelGroup(level, row_axes, inner_axes, reduced_axes, partition_count, [store]))

    def _split_reduction(self, node: Node) -> Node:
        """Split a reduction that has too few outputs to occupy the GPU into two stages, and return the second.

        The first stage takes the reduced axes as its rows, and stores one partial result per program.
        """
        if node.op != "reduce" or ir.has_ragged_axis(node.axes):
            return node
        (reduction, is_outermost), (body, *reduced_axes), output_axes = node.detail, node.args, ir.sort_axes(node.axes)
        nested_axes = ir.collect_reduced_axes([body])
        row_axes = frozenset(axis for axis in reduced_axes if not axis.args and axis not in nested_axes)
        row_count, output_count = ir.count_elements(row_axes), ir.count_elements(output_axes)
        splits_outer = is_outermost and output_count < OUTER_SPLIT_OUTPUT_LIMIT
        splits_inner = row_count > INNER_SPLIT_TERM_THRESHOLD and output_count < INNER_SPLIT_OUTPUT_LIMIT
        if not row_axes or not (splits_outer or splits_inner):
            return node
        element_count = max(ir.count_elements(x.axes | row_axes | node.axes) for x in ir.traverse_postorder([body]))
        max_partition_count = min(cdiv(MAX_PARTIAL_COUNT, max(output_count, 1)), MAX_PARTITION_COUNT)
        is_contiguous_across_rows = any(
            row_axes.intersection(load.find_contiguous_axes()) and load.compute_axis_strides().keys() & output_axes
            for load in collect_loads([body], self.layouts)
        )
        max_block_count = cdiv(row_count, COALESCED_ROW_COUNT) if is_contiguous_across_rows else row_count
        partition_count = max(min(max_block_count, cdiv(element_count, MIN_PARTITION_SIZE), max_partition_count), 1)
        assert node.dtype
        buffer_index = self.add_buffer([partition_count, *(axis.detail.limit for axis in output_axes)], node.dtype)
        value = ir.make_reduce(reduction, body, set(reduced_axes) - row_axes)
        self._add_group(Store(buffer_index, tuple(output_axes), value, reduction), row_axes, partition_count)
        partition = ir.assign_unused_order(ir.make_axis(0, partition_count, typical=max_partition_count), output_axes)
        partial_result = self.make_load(buffer_index, [partition, *output_axes])
        second_stage = ir.make_node("reduce", [partial_result, partition], (reduction, False), node.dtype)
        self._split_nodes[second_stage] = second_stage
        return second_stage

    def fuse_groups(self) -> list[KernelGroup]:
        """Return the groups after fusing them greedily, the most constrained first. Call this once, at the end."""
        fused: list[KernelGroup] = []
        for group in sorted(
            self._groups, key=lambda g: (not g.partition_count, not g.reduced_axes, -len(g.inner_axes))
        ):
            target = next((target for target in fused if target.can_fuse(group, self._max_tile_size)), None)
            if target is None:
                fused.append(group)
            else:
                target.stores += group.stores
                target.reduced_axes |= group.reduced_axes
                target.inner_axes |= (group.row_axes | group.inner_axes) - target.row_axes
        return fused
