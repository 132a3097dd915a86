"""The gather kernel and its launcher, for every rule in `INDEX_RULES`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from minigrad.kernels.indexing.scatter import build_grouping_launcher, resolve_row_view
from minigrad.kernels.runtime.address import INDEX_RULES, Address, align_strides, resolve_kernel_address
from minigrad.kernels.runtime.index_errors import launch_with_bounds_check
from minigrad.kernels.runtime.iteration import (
    IndexLayout,
    IterationSpace,
    compute_extent,
    compute_offset,
    format_index_error,
    hint_multiples,
    linearize_index,
    report_index_error,
)
from minigrad.kernels.runtime.launch import (
    Launch,
    Pointer,
    cache_plan,
    cdiv,
    check_operands,
    get_bitcast_dtype,
    make_vector_pointer,
    select_offset_dtype,
)
from minigrad.kernels.runtime.private import Allocator, make_allocator

BLOCK_SIZE, NARROW_BLOCK_SIZE = 256, 512  # vectors per program, if a vector has 16 bytes and if it has fewer
X_OPERAND, INDEX_OPERAND = tl.constexpr(0), tl.constexpr(1)  # the operands of `layout`


@triton.jit
def gather_kernel(
    error_ptr: tl.tensor,
    index_ptr: tl.tensor,
    x_ptr: tl.tensor,
    output_ptr: tl.tensor,
    vector_count: tl.tensor,
    layout: tl.tuple,
    index_layout: tl.tuple,
    WRAP_NEGATIVE: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
    OFFSET_DTYPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
) -> None:
    """Copy the indexed elements of `x` to the output, and bounds-check the index.

    Grid: one program per tile of [BLOCK_SIZE, VECTOR_WIDTH] consecutive output elements. Tiles ignore row boundaries,
    so all threads are active at any row width.

    Args:
        error_ptr: The index error flag, or null to use a device-side assert.
        index_ptr: The strided index tensor.
        x_ptr: The strided input, as integers of its element size.
        output_ptr: Output, contiguous [vector_count, VECTOR_WIDTH].
        layout: Maps an output offset to the offset in `x` along the dimensions not indexed, and to that in the index.
    """
    vector_index = tl.program_id(0).to(OFFSET_DTYPE) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
    element = tl.arange(0, VECTOR_WIDTH)[None, :]
    mask = vector_index < vector_count
    output_offset = vector_index * VECTOR_WIDTH
    row_offset, out_of_bounds = linearize_index(
        index_ptr, compute_offset(output_offset, layout, INDEX_OPERAND), mask, index_layout, WRAP_NEGATIVE
    )
    x_offset = tl.multiple_of(
        compute_offset(output_offset, layout, X_OPERAND) + row_offset, (VECTOR_WIDTH, VECTOR_WIDTH)
    )
    tl.store(output_ptr + output_offset + element, tl.load(x_ptr + x_offset + element, mask=mask), mask=mask)
    report_index_error(out_of_bounds, error_ptr, ERROR_MESSAGE)


class _GatherPlan(NamedTuple):
    address: Address
    allocate_output: Allocator
    launch: Callable[[int, int, int, int], Any]  # takes the kernel's four pointers


@cache_plan
def _build_gather_plan(
    op_name: str,
    dim: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    index_shape: Sequence[int],
    index_strides: Sequence[int],
    index_dtype: torch.dtype,
    index_device: torch.device,
) -> _GatherPlan:
    check_operands(op_name, dtype, device, index_device)
    address = resolve_kernel_address(op_name, dim, shape, index_shape, index_dtype)
    space = IterationSpace(
        address.values_shape,
        align_strides(address.data_dims, strides),
        align_strides(address.index_dims, index_strides),
    )
    axis_strides = [strides[axis] for axis in address.axes]
    # The elements of a vector must share one index, and every row that it can select must be aligned.
    vector_width = space.compute_vector_width(dtype, 0) if space.strides[1][-1] == 0 else 1
    vector_width = math.gcd(vector_width, *axis_strides)
    vector_count = space.element_count // vector_width
    block_size = BLOCK_SIZE if vector_width * dtype.itemsize == 16 else NARROW_BLOCK_SIZE
    data_pointer = make_vector_pointer(get_bitcast_dtype(dtype), vector_width)
    launch = Launch(
        gather_kernel,
        cdiv(vector_count, block_size),
        device,
        error_ptr=Pointer(torch.int32),
        index_ptr=Pointer(index_dtype),
        x_ptr=data_pointer,
        output_ptr=data_pointer,
        vector_count=vector_count,
        layout=space.build_layout(vector_width),
        index_layout=IndexLayout(
            index_strides[-1] if index_shape else 0, address.bounds, hint_multiples(axis_strides, vector_width)
        ),
        WRAP_NEGATIVE=INDEX_RULES[op_name].wrap_negative,
        ERROR_MESSAGE=format_index_error(op_name),
        OFFSET_DTYPE=select_offset_dtype(
            space.element_count, compute_extent(shape, strides), compute_extent(index_shape, index_strides)
        ),
        BLOCK_SIZE=block_size,
        VECTOR_WIDTH=vector_width,
    )
    allocate_output = make_allocator(address.values_shape, dtype, device)
    if space.element_count or 0 in index_shape:
        return _GatherPlan(address, allocate_output, launch)
    # With rows of width 0 the kernel never reads the index, so group the index just for its bounds check.
    row_view = resolve_row_view(op_name, dim, shape, index_shape, index_strides, index_dtype)
    launch_grouping = build_grouping_launcher(row_view.keys, device)
    return _GatherPlan(address, allocate_output, lambda error_ptr, index_ptr, *_: launch_grouping(error_ptr, index_ptr))


def launch_gather(x: Tensor, index: Tensor, groups: Tensor | None, op_name: str, dim: int, padding_idx: int) -> Tensor:
    """Gather `x` at `index`.

    Args:
        x: The input, with any strides.
        index: int32 or int64, with any strides.
        groups: Used only by the backward pass.
        op_name: The key in `INDEX_RULES` that says how `index` addresses `x`. Error messages name it.
        dim: The indexed dimension or, for index tuples, the number of batch dimensions.
        padding_idx: Used only by the backward pass.

    Returns:
        A contiguous tensor of shape `Address.values_shape`.

    Raises:
        IndexError: In checked mode, if an index is out of bounds. Otherwise that is a device-side assert.
    """
    address, allocate_output, launch = _build_gather_plan(
        op_name, dim, x.shape, x.stride(), x.dtype, x.device, index.shape, index.stride(), index.dtype, index.device
    )
    output = allocate_output()
    launch_with_bounds_check(launch, address, index, x.data_ptr(), output.data_ptr())
    return output
