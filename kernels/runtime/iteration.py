"""Strided iteration, and the device functions that most kernels call.

On the host, `IterationSpace` coalesces the dimensions of several operands and builds a `StridedLayout`. On the device,
`compute_offset` maps a linear index to an operand's offset, and `linearize_index` maps an index tuple to a row offset.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from minigrad.kernels.runtime.index_errors import INTERPRETED
from minigrad.kernels.runtime.launch import Const, Multiple
from minigrad.kernels.runtime.private import compute_contiguous_strides

HintedInt = int | Multiple | Const  # an integer kernel argument, with or without a hint for the compiler


class StridedLayout(NamedTuple):
    """The kernel argument that `compute_offset` reads.

    Attributes:
        sizes: the size of each dimension except the outermost.
        strides: a tuple for each operand. A contiguous operand may have the single stride 1, which avoids divisions.
    """

    sizes: tuple[HintedInt, ...]
    strides: tuple[tuple[HintedInt, ...], ...]


class IndexLayout(NamedTuple):
    """The kernel argument that `linearize_index` reads.

    Attributes:
        component_stride: the distance between the components of one tuple in the index tensor.
        bounds: for each component, the size of its axis.
        strides: for each component, the factor that it has in the result.
    """

    component_stride: int
    bounds: Sequence[HintedInt]
    strides: Sequence[HintedInt]


class IterationSpace:
    """A shape and the strides of several operands, coalesced as by PyTorch's TensorIterator.

    Dimensions of size 1 are dropped, and adjacent dimensions are merged where all operands allow. One always remains.

    Args:
        sizes: the shape, outermost dimension first.
        *strides: for each operand, one stride per dimension of `sizes`.
    """

    def __init__(self, sizes: Sequence[int], *strides: Sequence[int]) -> None:
        self.element_count = math.prod(sizes)
        self.sizes: list[int] = []
        strides_by_dim: list[tuple[int, ...]] = []
        for size, dim_strides in zip(sizes, zip(*strides, strict=True), strict=True):
            if size == 1:
                continue
            if strides_by_dim and strides_by_dim[-1] == tuple([stride * size for stride in dim_strides]):
                self.sizes[-1] *= size
                strides_by_dim[-1] = dim_strides
            else:
                self.sizes.append(size)
                strides_by_dim.append(dim_strides)
        if self.element_count <= 1:
            self.sizes, strides_by_dim = [self.element_count], [(0,) * len(strides)]
        self.strides = [list(operand_strides) for operand_strides in zip(*strides_by_dim, strict=True)]

    def compute_vector_width(self, dtype: torch.dtype, *operands: int) -> int:
        """Return the number of elements, at most 16 bytes, in a vectorized access to the operands at these indices."""
        if any(self.strides[i][-1] != 1 for i in operands):
            return 1
        outer_strides = (stride for i in operands for stride in self.strides[i][:-1])
        return math.gcd(16 // dtype.itemsize, self.sizes[-1], *outer_strides)

    def build_layout(self, vector_width: int = 1, is_outer: bool = False) -> StridedLayout:
        """Return the kernel argument for this space. Innermost strides of 0 and 1 become compile-time constants.

        Args:
            vector_width: the innermost size and the outer strides are hinted as its multiples, where they are.
            is_outer: the kernel's innermost dimension is in another space, so all strides here are outer strides.
        """
        sizes: list[Any] = self.sizes[1:]
        if sizes and not is_outer and sizes[-1] % vector_width == 0:
            sizes[-1] = Multiple(sizes[-1], vector_width)
        hinted_strides: list[tuple[HintedInt, ...]] = []
        for strides in self.strides:
            if is_outer:
                hinted_strides.append(hint_multiples(strides, vector_width))
            elif self.element_count > 1 and tuple(strides) == compute_contiguous_strides(self.sizes):
                hinted_strides.append((Const(1),))
            else:
                innermost = Const(strides[-1]) if strides[-1] <= 1 else strides[-1]
                hinted_strides.append((*hint_multiples(strides[:-1], vector_width), innermost))
        return StridedLayout(tuple(sizes), tuple(hinted_strides))

    def build_tile_layout(self, vector_width: int) -> StridedLayout:
        """Return the kernel argument for one dimension of a tile.

        Every stride is hinted separately, since any of them may determine the alignment along the other dimension.
        """
        strides = tuple(tuple(hint_value(stride, vector_width) for stride in operand) for operand in self.strides)
        return self.build_layout(vector_width)._replace(strides=strides)


def hint_value(value: int, vector_width: int) -> Any:
    """Return a stride or size as a `Const` if it is 0 or 1, and as a `Multiple` if `vector_width` divides it."""
    return Const(value) if value in (0, 1) else hint_multiples([value], vector_width)[0]


def hint_multiples(values: Sequence[int], vector_width: int) -> tuple[Any, ...]:
    """Return `values` as `Multiple`s of `vector_width` if it divides all of them, and otherwise unchanged."""
    if vector_width > 1 and math.gcd(vector_width, *values) == vector_width:
        return tuple([Multiple(value, vector_width) for value in values])
    return tuple(values)


def compute_extent(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """Return an exclusive upper bound on both a tensor's linear indices and its storage offsets."""
    return max(math.prod(sizes), 1 + sum([(size - 1) * stride for size, stride in zip(sizes, strides, strict=True)]))


@triton.jit
def compute_offset(linear_index: tl.tensor, layout: tl.tuple, OPERAND: tl.constexpr) -> tl.tensor:
    """Return the storage offset of `linear_index` in operand number OPERAND of a `StridedLayout`."""
    strides = layout.strides[OPERAND]
    # Unsigned division takes about half the instructions of signed division.
    unsigned_dtype: tl.constexpr = tl.uint64 if linear_index.dtype == tl.int64 else tl.uint32
    offset = tl.full(linear_index.shape, 0, linear_index.dtype)
    for dim in tl.static_range(len(strides) - 1, 0, -1):
        size = layout.sizes[dim - 1].to(unsigned_dtype)
        offset += (linear_index.to(unsigned_dtype) % size).to(linear_index.dtype) * strides[dim]
        linear_index = (linear_index.to(unsigned_dtype) // size).to(linear_index.dtype)
    return offset + linear_index * strides[0]


@triton.jit
def linearize_index(
    index_ptr: tl.tensor, index_offset: tl.tensor, mask: tl.tensor, layout: tl.tuple, WRAP_NEGATIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load the index tuples at `index_offset`, which `layout`, an `IndexLayout`, describes.

    Returns:
        The dot product of each tuple with `layout.strides`, and whether the tuple is out of bounds. An out-of-bounds
        coordinate is replaced with 0, so that the caller may access the data before it reports the error.
    """
    offset = tl.full(index_offset.shape, 0, index_offset.dtype)
    out_of_bounds = tl.full(index_offset.shape, 0, tl.int1)
    for k in tl.static_range(len(layout.bounds)):
        bound = layout.bounds[k].to(tl.int64)
        component_ptr = index_ptr + (index_offset + k * layout.component_stride.to(index_offset.dtype))
        coordinate = tl.load(component_ptr, mask=mask, other=0).to(tl.int64)
        if WRAP_NEGATIVE:
            coordinate += tl.where(coordinate < 0, bound, 0)
        in_bounds = coordinate.to(tl.uint64) < bound.to(tl.uint64)
        offset += tl.where(in_bounds, coordinate.to(index_offset.dtype), 0) * layout.strides[k]
        out_of_bounds |= ~in_bounds
    return offset, out_of_bounds


@triton.jit
def report_index_error(out_of_bounds: tl.tensor, error_ptr: tl.tensor, ERROR_MESSAGE: tl.constexpr) -> None:
    """Where `out_of_bounds` holds, set the flag of the `ErrorRecord` at `error_ptr`, or assert if that is null."""
    error_ptr += tl.full(out_of_bounds.shape, 0, tl.int32)
    has_record = error_ptr.to(tl.int64) != 0
    tl.store(error_ptr, 1, mask=out_of_bounds & has_record)
    tl.device_assert(~out_of_bounds | has_record, ERROR_MESSAGE)


@triton.jit
def report_failed_check(
    failed: tl.tensor,
    value: tl.tensor,
    bound: tl.tensor,
    error_ptr: tl.tensor,
    CHECK_INDEX: tl.constexpr,
    ERROR_MESSAGE: tl.constexpr,
) -> None:
    """Describe the first failure in the `ErrorRecord` at `error_ptr`, or assert if that is None at compile time."""
    if error_ptr is None:
        tl.device_assert(~failed, ERROR_MESSAGE)
    else:
        error_ptr += tl.full(failed.shape, 0, tl.int32)
        is_first = failed & (tl.atomic_add(error_ptr, tl.full(failed.shape, 1, tl.int64), mask=failed) == 0)
        tl.store(error_ptr + 1, CHECK_INDEX, mask=is_first)
        tl.store(error_ptr + 2, value, mask=is_first)
        tl.store(error_ptr + 3, bound, mask=is_first)


def format_index_error(op_name: str) -> str:
    """Return the message of the device-side assert in `report_index_error`."""
    return f"{op_name}: index out of bounds (inside minigrad.checked() this is an IndexError that names the index)"


@triton.jit
def sync_dependent_launch(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Wait for the previous kernel to complete, then allow the next kernel to start.

    With programmatic dependent launch, a kernel must call this before its first global memory access.
    """
    if DEPENDENT_LAUNCH:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


_TRUNCATES_BFLOAT16 = tl.constexpr(INTERPRETED)


@triton.jit
def round_to_dtype(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Convert `x` to DTYPE, rounding floats to nearest even. The interpreter's own `to` truncates to bfloat16."""
    if x.dtype.is_int() and (DTYPE.is_bf16() or DTYPE.is_fp32()):
        # Triton 3.6 on sm_90 miscompiles an integer known to be 0 or -1 into a bfloat16 0 or +1, even through float32.
        x = tl.maximum(x.to(tl.float32), -1e30)
    if _TRUNCATES_BFLOAT16 and DTYPE.is_bf16():
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        rounded_bits = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded_bits.to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result
