"""`split_kernel` copies slices of a tensor to contiguous *fields*. `join_kernel`, its transpose, concatenates them."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import batched
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from minigrad.kernels.runtime.iteration import IterationSpace, compute_extent, compute_offset, hint_multiples
from minigrad.kernels.runtime.launch import (
    Launch,
    cache_plan,
    cdiv,
    check_operands,
    define_kernel,
    get_bitcast_dtype,
    make_vector_pointer,
    select_offset_dtype,
)
from minigrad.kernels.runtime.private import Allocator, compute_contiguous_strides, make_allocator

FIELDS_PER_LAUNCH = 32  # the number of kernel arguments is limited, and compile time grows with it
BLOCK_SIZE, NARROW_BLOCK_SIZE = 256, 1024  # vectors per program, if a vector has 16 bytes and if it has fewer
MIN_PERIOD_COUNT = 8

# Both kernels come from this template, since Triton has no variadic pointer arguments.
#
# Grid: one program per tile of [BLOCK_SIZE, VECTOR_WIDTHS[i]] elements of field i. Each field has a range of programs
# within a period. Usually the grid is one period. Fields that are adjacent in each of many rows share memory sectors,
# so the grid then has one period per BLOCK_SIZE rows, and a sector stays in the cache between its fields.
#
# `joined_ptr` is the tensor that is split or joined. A field's pointer is None if `join_kernel` writes zeros for it.
_KERNEL_TEMPLATE = """
def {name}(
    joined_ptr, {pointers}, period, fields,
    OFFSET_DTYPE: tl.constexpr, BLOCK_SIZE: tl.constexpr, VECTOR_WIDTHS: tl.constexpr,
):
    period_index, program = (tl.program_id(0) // period).to(OFFSET_DTYPE), (tl.program_id(0) % period).to(OFFSET_DTYPE)
    field_ptrs = ({pointers},)
    for i in tl.static_range(len(fields)):
        start_program, end_program, vector_count, joined_offset, layout = fields[i]
        if (program >= start_program) & (program < end_program):
            vector_index = (
                period_index * (end_program - start_program) + program - start_program
            ) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[:, None]
            position = vector_index * VECTOR_WIDTHS[i] + tl.arange(0, VECTOR_WIDTHS[i])[None, :]
            mask = vector_index < vector_count
            slice_ptr = joined_ptr + joined_offset + compute_offset(position, layout, 0)
            if field_ptrs[i] is None:
                tl.store(slice_ptr, 0, mask=mask)
            else:
                field_ptr = field_ptrs[i] + compute_offset(position, layout, 1)
                tl.store({target}, tl.load({source}, mask=mask), mask=mask)
"""


class _Field(NamedTuple):
    start: int  # the first index along `dim` in the joined tensor
    shape: Sequence[int]
    strides: Sequence[int] | None  # None for a field of zeros


@cache
def _generate_kernel(is_join: bool, field_count: int) -> Any:
    name = "join_kernel" if is_join else "split_kernel"
    target, source = ("slice_ptr", "field_ptr") if is_join else ("field_ptr", "slice_ptr")
    pointers = ", ".join(f"field{i}_ptr" for i in range(field_count))
    code = _KERNEL_TEMPLATE.format(name=name, pointers=pointers, target=target, source=source)
    return define_kernel(name, code, tl=tl, compute_offset=compute_offset)


def _build_launch(
    is_join: bool, fields: Sequence[_Field], dim: int, strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Launch:
    """Build the launch for at most FIELDS_PER_LAUNCH fields of a joined tensor with `strides`."""
    spaces = [IterationSpace(field.shape, strides, field.strides or strides) for field in fields]
    joined_offsets = [field.start * strides[dim] for field in fields]
    target_operand = 0 if is_join else 1
    vector_widths = [
        math.gcd(space.compute_vector_width(dtype, target_operand), offset)
        for space, offset in zip(spaces, joined_offsets, strict=True)
    ]
    block_size = BLOCK_SIZE if max(vector_widths) * dtype.itemsize == 16 else NARROW_BLOCK_SIZE
    row_count = math.prod(fields[0].shape[:dim])
    period_count = cdiv(row_count, block_size) if row_count >= MIN_PERIOD_COUNT * block_size else 1
    period, max_extent, pointers, field_arguments = 0, 0, {}, []
    for i, (field, space, offset, vector_width) in enumerate(
        zip(fields, spaces, joined_offsets, vector_widths, strict=True)
    ):
        vector_count = space.element_count // vector_width
        program_count = cdiv(vector_count, row_count if period_count > 1 else block_size)
        pointer_dtype = get_bitcast_dtype(dtype) if field.strides else None
        pointers[f"field{i}_ptr"] = make_vector_pointer(pointer_dtype, vector_width)
        hinted_offset, layout = hint_multiples([offset], vector_width)[0], space.build_layout(vector_width)
        field_arguments.append((period, period + program_count, vector_count, hinted_offset, layout))
        max_extent = max(
            max_extent,
            program_count * period_count * block_size * vector_width,
            offset + compute_extent(field.shape, strides),
            compute_extent(field.shape, field.strides or strides),
        )
        period += program_count
    return Launch(
        _generate_kernel(is_join, len(fields)),
        period * period_count,
        device,
        joined_ptr=make_vector_pointer(get_bitcast_dtype(dtype), max(vector_widths)),
        **pointers,
        period=period,
        fields=tuple(field_arguments),
        OFFSET_DTYPE=select_offset_dtype(max_extent),
        BLOCK_SIZE=block_size,
        VECTOR_WIDTHS=tuple(vector_widths),
    )


def _launch_batches(launches: Sequence[Launch], joined: Tensor, field_ptrs: Sequence[int]) -> None:
    for i, launch in enumerate(launches):
        launch(joined.data_ptr(), *field_ptrs[i * FIELDS_PER_LAUNCH : (i + 1) * FIELDS_PER_LAUNCH])


@cache_plan
def _build_split_plan(
    lengths: Sequence[int],
    dim: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[list[Allocator], list[Launch]]:
    """Return an allocator for each field, and the launches."""
    check_operands("split_rows", dtype)
    fields, start = [], 0
    for length in lengths:
        if length >= 0:
            field_shape = (*shape[:dim], length, *shape[dim + 1 :])
            fields.append(_Field(start, field_shape, compute_contiguous_strides(field_shape)))
        start += abs(length)
    launches = [
        _build_launch(False, batch, dim, strides, dtype, device) for batch in batched(fields, FIELDS_PER_LAUNCH)
    ]
    return [make_allocator(field.shape, dtype, device) for field in fields], launches


def launch_split(x: Tensor, lengths: Sequence[int], dim: int) -> tuple[Tensor, ...]:
    """Copy consecutive slices of `x`.

    Args:
        x: The input, with any strides.
        lengths: A tuple of the slices' lengths along `dim`. A negative length `-n` skips `n` indices.
        dim: A non-negative dimension of `x`.

    Returns:
        One contiguous tensor for each non-negative length.
    """
    allocators, launches = _build_split_plan(lengths, dim, x.shape, x.stride(), x.dtype, x.device)
    fields = tuple([allocate() for allocate in allocators])
    _launch_batches(launches, x, [field.data_ptr() for field in fields])
    return fields


@cache_plan
def _build_join_plan(
    lengths: Sequence[int],
    dim: int,
    shape: Sequence[int],
    field_strides: Sequence[Sequence[int]],
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Allocator, list[Launch]]:
    """Return the output's allocator, and the launches. `shape` is that of any field."""
    fields, start, remaining_strides = [], 0, iter(field_strides)
    for length in lengths:
        field_shape = (*shape[:dim], abs(length), *shape[dim + 1 :])
        fields.append(_Field(start, field_shape, None if length < 0 else next(remaining_strides)))
        start += abs(length)
    output_shape = (*shape[:dim], start, *shape[dim + 1 :])
    strides = compute_contiguous_strides(output_shape)
    launches = [_build_launch(True, batch, dim, strides, dtype, device) for batch in batched(fields, FIELDS_PER_LAUNCH)]
    return make_allocator(output_shape, dtype, device), launches


def launch_join(fields: Sequence[Tensor], lengths: Sequence[int], dim: int) -> Tensor:
    """Concatenate `fields`. This is the transpose of `launch_split`.

    Args:
        fields: One tensor for each non-negative length, with any strides. There must be at least one.
        lengths: A tuple of the slices' lengths along `dim`. A negative length `-n` stands for `n` indices of zeros.
        dim: A non-negative dimension of the fields.

    Returns:
        A contiguous tensor whose size along `dim` is the sum of the absolute lengths.
    """
    first, remaining_fields = fields[0], iter(fields)
    strides = tuple([field.stride() for field in fields])
    allocate_output, launches = _build_join_plan(lengths, dim, first.shape, strides, first.dtype, first.device)
    output = allocate_output()
    _launch_batches(launches, output, [0 if length < 0 else next(remaining_fields).data_ptr() for length in lengths])
    return output
