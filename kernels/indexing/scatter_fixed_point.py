"""`ScatterStrategy.FIXED_POINT`: float sums of narrow rows, as integer sums that do not depend on the atomics' order.

There are four launches:

1. `scatter_blocks_kernel` sums the duplicates within each block of indices into float32 partial sums.
2. `scatter_fixed_point_kernel` finds the maximum magnitude among the partial sums of each output element.
3. The same kernel adds the partial sums as int64 multiples of a unit far below the last bit of that maximum.
4. `scatter_fixed_point_output_kernel` converts the sums back to floats.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl

from minigrad.kernels.indexing import scatter_atomic
from minigrad.kernels.indexing.scatter_strategy import ScatterProblem
from minigrad.kernels.runtime.iteration import round_to_dtype, sync_dependent_launch
from minigrad.kernels.runtime.launch import Launch, Pointer, cdiv, next_power_of_two, select_offset_dtype
from minigrad.kernels.runtime.private import make_allocator
from minigrad.kernels.segment.grouping import align_workspace_size
from minigrad.kernels.segment.reduce_kernel import BASE, OUTPUT, compute_tile_pointers
from minigrad.kernels.segment.reduce_launch import compute_row_vector_width

TILE_SIZE = 512
INFINITY_BITS = tl.constexpr(0x7F800000)  # of a float32; the magnitude of a NaN is greater


@triton.jit
def _compute_power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def _compute_unit_exponent(maximum: tl.tensor, precision: tl.tensor) -> tl.tensor:
    """Return the exponent of the unit in which the float32 with the bits `maximum` is less than 2**precision."""
    return (maximum >> 23) - 126 - precision


@triton.jit
def scatter_fixed_point_kernel(
    partial_sums_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    index_count: tl.tensor,
    width: tl.tensor,
    precision: tl.tensor,
    OFFSET_DTYPE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Reduce the partial sums' magnitudes into `maxima_ptr` or, given `sums_ptr`, add the partial sums there.

    Grid: one program per tile of [TILE_ROWS, TILE_COLUMNS] partial sums. A tile covers the whole width.

    Args:
        partial_sums_ptr, keys_ptr: The outputs of `scatter_blocks_kernel`.
        maxima_ptr: Zeroed int32 [row_count, width], for the bits of float32 magnitudes.
        sums_ptr: Zeroed int64 [row_count, width], or None. Where the maximum is infinite, the low 32 bits count the
            positive infinities and the high 32 bits the negative ones.
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    position, column = (
        tl.program_id(0).to(OFFSET_DTYPE) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None],
        tl.arange(0, TILE_COLUMNS)[None, :],
    )
    row = tl.load(keys_ptr + position, position < index_count, -1)
    mask, offset = (row >= 0) & (column < width), row.to(OFFSET_DTYPE) * width + column
    partial_sum, maximum = (
        tl.load(partial_sums_ptr + position * width + column, mask, 0),
        tl.load(maxima_ptr + offset, mask, 0),
    )
    magnitude = partial_sum.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if sums_ptr is None:
        tl.atomic_max(maxima_ptr + offset, magnitude, mask & (magnitude > maximum), sem="relaxed")
    else:
        fixed_point = (
            partial_sum.to(tl.float64) * _compute_power_of_two(-_compute_unit_exponent(maximum, precision))
        ).to(tl.int64)
        infinity_counts = (magnitude == INFINITY_BITS).to(tl.int64) << tl.where(partial_sum < 0, 32, 0)
        tl.atomic_add(
            sums_ptr + offset, tl.where(maximum < INFINITY_BITS, fixed_point, infinity_counts), mask, sem="relaxed"
        )


@triton.jit
def scatter_fixed_point_output_kernel(
    maxima_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    base_ptr: tl.tensor,
    output_ptr: tl.tensor,
    row_count: tl.tensor,
    row_layout: tl.tuple,
    column_layout: tl.tuple,
    width: tl.tensor,
    precision: tl.tensor,
    OFFSET_DTYPE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Convert the fixed-point sums to floats, and add the base.

    Grid: one program per output tile of [TILE_ROWS, TILE_COLUMNS]. A tile covers the whole width.

    Args:
        maxima_ptr, sums_ptr: The outputs of `scatter_fixed_point_kernel`.
        base_ptr: [row_count, width], or None.
        output_ptr: Output, [row_count, width].
    """
    sync_dependent_launch(DEPENDENT_LAUNCH)
    row, column = (
        tl.program_id(0).to(OFFSET_DTYPE) * TILE_ROWS + tl.arange(0, TILE_ROWS),
        tl.arange(0, TILE_COLUMNS).to(OFFSET_DTYPE),
    )
    mask, offset = (row < row_count)[:, None] & (column < width)[None, :], (row * width)[:, None] + column[None, :]
    maximum, fixed_point = tl.load(maxima_ptr + offset, mask, 0), tl.load(sums_ptr + offset, mask, 0)
    total = fixed_point.to(tl.float64) * _compute_power_of_two(_compute_unit_exponent(maximum, precision))
    infinite_total = tl.where(fixed_point.to(tl.int32) != 0, float("inf"), 0.0) - tl.where(
        fixed_point >> 32 != 0, float("inf"), 0.0
    )
    total = tl.where(
        maximum < INFINITY_BITS, total, tl.where(maximum == INFINITY_BITS, infinite_total, float("nan")).to(tl.float64)
    )
    if base_ptr is not None:
        base = (
            tl.load(compute_tile_pointers(base_ptr, row, column, row_layout, column_layout, BASE), mask)
            .to(tl.float32)
            .to(tl.float64)
        )
        total = tl.where(total == 0, base, base + total)  # preserves a base of -0.0
    result = round_to_dtype(total.to(tl.float32), output_ptr.dtype.element_ty)
    tl.store(compute_tile_pointers(output_ptr, row, column, row_layout, column_layout, OUTPUT), result, mask)


class FixedPointScatter:
    """The launches of `ScatterStrategy.FIXED_POINT` for one `ScatterProblem`."""

    def __init__(self, problem: ScatterProblem) -> None:
        keys, dtype, device, width = problem.keys, problem.dtype, problem.device, problem.column_space.element_count
        index_count, element_count = keys.index_count, keys.row_count * width
        # The workspace holds the maxima and the sums, which start zeroed, then the partial sums and their keys.
        byte_counts = 4 * element_count, 8 * element_count, 4 * index_count * width, 4 * index_count
        *self._workspace_offsets, workspace_bytes = accumulate(map(align_workspace_size, byte_counts), initial=0)
        self._allocate_workspace = make_allocator((workspace_bytes,), torch.uint8, device)
        offset_dtype = select_offset_dtype(problem.max_extent, keys.index_extent, index_count * width)
        row_vector_width = compute_row_vector_width(problem.row_space, problem.column_space, dtype)
        self._sum_blocks = scatter_atomic.build_blocks_launch(
            problem,
            min(row_vector_width, scatter_atomic.MAX_TILE_COLUMNS),
            offset_dtype,
            stores_partial_sums=True,
            zeroed_byte_count=self._workspace_offsets[2],
        )
        tile_columns = next_power_of_two(width)
        tile_rows = max(TILE_SIZE // tile_columns, 1)
        common_arguments = {
            "width": width,
            "precision": 63 - index_count.bit_length(),  # so that a sum of `index_count` values fits in an int64
            "OFFSET_DTYPE": offset_dtype,
            "TILE_ROWS": tile_rows,
            "TILE_COLUMNS": tile_columns,
        }
        self._atomic_launches = [
            Launch(
                scatter_fixed_point_kernel,
                cdiv(index_count, tile_rows),
                device,
                partial_sums_ptr=Pointer(torch.float32),
                keys_ptr=Pointer(torch.int32),
                maxima_ptr=Pointer(torch.int32),
                sums_ptr=sums_pointer,
                index_count=index_count,
                **common_arguments,
            )
            for sums_pointer in (None, Pointer(torch.int64))
        ]
        self._write_output = Launch(
            scatter_fixed_point_output_kernel,
            cdiv(keys.row_count, tile_rows),
            device,
            maxima_ptr=Pointer(torch.int32),
            sums_ptr=Pointer(torch.int64),
            base_ptr=Pointer(dtype) if problem.has_base else None,
            output_ptr=Pointer(dtype),
            row_count=keys.row_count,
            row_layout=problem.row_space.build_layout(is_outer=True),
            column_layout=problem.column_space.build_layout(),
            **common_arguments,
        )

    def __call__(self, error_ptr: int, index_ptr: int, values_ptr: int, base_ptr: int, output_ptr: int) -> None:
        workspace = self._allocate_workspace()
        maxima_ptr, sums_ptr, partial_sums_ptr, keys_ptr = [
            workspace.data_ptr() + offset for offset in self._workspace_offsets
        ]
        self._sum_blocks(error_ptr, index_ptr, values_ptr, partial_sums_ptr, keys_ptr, maxima_ptr)
        for launch in self._atomic_launches:
            launch(partial_sums_ptr, keys_ptr, maxima_ptr, sums_ptr)
        self._write_output(maxima_ptr, sums_ptr, base_ptr, output_ptr)
