"""Generates and launches `matmul_kernel`: a matmul, convolution or max pooling with a fused program as its epilogue.

The epilogue's first input is the main loop's accumulator, which stays in registers. As in a grouped GEMM, one launch
can compute several *problems*. They share `x`, the geometry and the epilogue, and have their own weight and operands.

Grid: `cdiv(M, block_m) * cdiv(N, block_n) * problem_count` programs, each with a `(block_m, block_n)` output tile.
The kernel's pointers are those of the following buffers that it uses, for each problem in turn: `x`, the epilogue's
inputs after the first, the epilogue's outputs, and the weight.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.emitter import KernelEmitter
from minigrad.kernels.codegen.executor import FusedProgram
from minigrad.kernels.codegen.ir import Node
from minigrad.kernels.codegen.tiling import Store, Tiling
from minigrad.kernels.matmul import mainloop
from minigrad.kernels.matmul.configs import SM_COUNT, TileConfig, select_tile_config
from minigrad.kernels.matmul.geometry import MatmulGeometry
from minigrad.kernels.runtime.iteration import compute_extent
from minigrad.kernels.runtime.launch import TensorLayout, cdiv, supports_dependent_launch
from minigrad.kernels.runtime.private import compute_ordered_strides, make_allocator

GROUP_SIZE_M = 16  # M tiles that are scheduled together, so that they reuse the weight's tiles from the L2 cache
MAX_PREFETCH_ELEMENTS = 2**23  # of a weight; more would evict each other from the L2 cache


class _MatmulTiling(Tiling):
    """The tiling that `config` prescribes: M is the generator's rows, and N is a grid axis."""

    def __init__(self, m_axes: list[Node], n_axis: Node, config: TileConfig, problem_count: int, itemsize: int) -> None:
        self.row_axes, self.rank, self.tile_dims, self.vector_width = m_axes, 2, {n_axis: 1}, 16 // itemsize
        self.row_block_size, self.block_sizes = config.block_m, {n_axis: config.block_n}
        self.resident_axes, self.grid_axes, self.is_contiguous_across_rows = [], [n_axis], False
        self.num_warps = config.num_warps
        self.grid_tile_count = cdiv(n_axis.detail.limit, config.block_n) * problem_count


def _is_accumulator_load(node: Node) -> bool:
    return node.op == "load" and node.detail == 0


class _MatmulEmitter(KernelEmitter):
    """Emits the epilogue, with a main loop instead of the load of its first input. `layouts` describes one problem."""

    device_modules = (mainloop,)

    def __init__(
        self, stores: Sequence[Store], layouts: Sequence[TensorLayout], geometry: MatmulGeometry, problem_count: int
    ) -> None:
        self._geometry, self._config = geometry, select_tile_config(geometry, problem_count)
        self._problem_count, self._buffers_per_problem = problem_count, len(layouts)
        self._weight_index = len(layouts) - 1
        indices = list(stores[0].indices)
        self._n_axis = indices.pop(geometry.n_dim)
        m_axes = [index for index in indices if index.op == "axis"]
        tiling = _MatmulTiling(m_axes, self._n_axis, self._config, problem_count, geometry.x.dtype.itemsize)
        super().__init__("matmul", stores, tiling, [*layouts] * problem_count, None)

    def _get_problem_pointer_name(self, buffer_index: int, problem: int) -> str:
        return self._get_pointer_name(buffer_index + problem * self._buffers_per_problem)

    def _emit_expression(self, node: Node) -> str:
        if not _is_accumulator_load(node):
            return super()._emit_expression(node)
        geometry, config = self._geometry, self._config
        self._size_arguments.append(geometry.params)
        pointers = f"{self._get_pointer_name(0)}, {geometry.weight and self._get_pointer_name(self._weight_index)}"
        n_index = self._get_variable(self._n_axis)
        arguments = f"{pointers}, row_index, row_mask, {n_index}, sizes[{len(self._size_arguments) - 1}]"
        if geometry.is_depthwise:
            accumulator = self._emit_assignment(f"depthwise_mainloop({arguments}, {geometry.k})")
        else:
            accumulator = self._emit_assignment(f"matmul_mainloop({arguments}, {config.block_k}, {config.num_stages})")
        # Before the main loop, this would concentrate the next kernel's programs on the SMs that are idle.
        self._statements.append("launch_dependent_kernel(DEPENDENT_LAUNCH)")
        return accumulator

    def _emit_prologue(self) -> list[str]:
        """Prefetch the weights, swizzle the program index, and select the pointers of this program's problem."""
        geometry, problems = self._geometry, range(self._problem_count)
        m_tile_count, total_n_tile_count = cdiv(geometry.m, self.tiling.row_block_size), self.tiling.grid_tile_count
        tile_counts = m_tile_count, total_n_tile_count, total_n_tile_count // self._problem_count
        m_tiles, total_n_tiles, n_tiles = map(self._add_size_argument, tile_counts)
        tile_indices = f"program // {total_n_tiles}, program % {total_n_tiles}"
        lines = [
            f"m_tile, n_tile = tl.swizzle2d({tile_indices}, {m_tiles}, {total_n_tiles}, {GROUP_SIZE_M})",
            f"program = m_tile * {n_tiles} + n_tile % {n_tiles}",
        ]
        per_problem_buffers = [buffer_index for buffer_index in self.pointer_names if buffer_index > 0]
        for problem in problems[1:]:
            lines.append(f"if n_tile // {n_tiles} == {problem}:")
            lines += [
                f"    {self._get_pointer_name(buffer_index)} = {self._get_problem_pointer_name(buffer_index, problem)}"
                for buffer_index in per_problem_buffers
            ]
        weight, is_small_grid = geometry.weight, m_tile_count * total_n_tile_count <= 2 * SM_COUNT
        if weight and not geometry.is_depthwise and is_small_grid and supports_dependent_launch(weight.device):
            count = self._add_size_argument(min(compute_extent(weight.shape, weight.strides), MAX_PREFETCH_ELEMENTS))
            pointers = [self._get_problem_pointer_name(self._weight_index, problem) for problem in problems]
            lines[:0] = [f"prefetch_weight({pointer}, {count}.to(tl.int32))" for pointer in pointers]
        return [*lines, "wait_for_previous_kernel(DEPENDENT_LAUNCH)"]


def supports_epilogue(epilogue: FusedProgram, geometry: MatmulGeometry) -> bool:
    """Return whether `epilogue` is pointwise in the accumulator, and each of its outputs has the matmul's shape."""
    writes = [write for result in epilogue.inlined for write in result.writes]
    nodes = list(ir.traverse_postorder(write.value for write in writes))
    index_tuples = {write.indices for write in writes} | {node.args for node in filter(_is_accumulator_load, nodes)}
    is_pointwise = len(index_tuples) == 1 and not any(node.op in ("reduce", "check") for node in nodes)
    return is_pointwise and all(result.shape == geometry.output_shape for result in epilogue.inlined)


class MatmulLauncher:
    """Launches `matmul_kernel` for one signature. Outputs have stride 1 along N, so a convolution's are channels-last.

    Args:
        epilogue: a program that `supports_epilogue` accepts.
        geometry: that of each problem.
        operand_strides: the strides of the epilogue's inputs after the first.
        problem_count: the number of problems in a launch.
    """

    def __init__(
        self,
        epilogue: FusedProgram,
        geometry: MatmulGeometry,
        operand_strides: Sequence[Sequence[int]],
        problem_count: int,
    ) -> None:
        shape, device = geometry.output_shape, geometry.x.device
        m_dims = [dim for dim in range(len(shape)) if dim != geometry.n_dim]
        output_strides = compute_ordered_strides(shape, [*m_dims, geometry.n_dim])
        layouts, stores = [geometry.x], []
        for (operand_shape, dtype), strides in zip(epilogue.inputs[1:], operand_strides, strict=True):
            layouts.append(TensorLayout(operand_shape, strides, dtype, device))
        for result in epilogue.inlined:
            ((indices, value),) = result.writes
            if geometry.m == 1:  # the store needs an M axis, to mask the tile's other rows
                indices = (ir.make_axis(ir.ITEM_ORDER, 1), *indices[1:])
            stores.append(Store(len(layouts), indices, value))
            layouts.append(TensorLayout(shape, output_strides, result.dtype, device))
        emitter = _MatmulEmitter(stores, [*layouts, geometry.weight or geometry.x], geometry, problem_count)
        self._launch = emitter.build_launch(0, False, device)
        self._buffer_indices, self._get_scalars = list(emitter.pointer_names), emitter.make_scalar_getter()
        self._allocators = [make_allocator(shape, result.dtype, device, output_strides) for result in epilogue.inlined]

    def __call__(self, x: Tensor, problems: Sequence[Sequence[Any]], numbers: Sequence[float]) -> list[Tensor]:
        """Return the outputs of each problem in turn.

        Args:
            x: the input that all problems share.
            problems: for each, the weight (None for max pooling) and then the epilogue's inputs after the first.
            numbers: the epilogue's Python numbers.
        """
        buffers: list[Tensor] = []
        outputs: list[Tensor] = []
        for weight, *operands in problems:
            problem_outputs = [allocate() for allocate in self._allocators]
            buffers += x, *operands, *problem_outputs, weight
            outputs += problem_outputs
        self._launch(*[buffers[index].data_ptr() for index in self._buffer_indices], 0, *self._get_scalars(numbers))
        return outputs


@cache
def is_tuned_device(device: torch.device) -> bool:
    """Return whether the matmul and attention kernels are tuned for `device`: Hopper, or the CPU in the interpreter."""
    if device.type == "cpu":
        return True
    return supports_dependent_launch(device) and torch.cuda.get_device_capability(device)[0] == 9
