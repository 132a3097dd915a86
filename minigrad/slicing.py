"""`slice_rows` and `split_rows`: contiguous copies of ranges along one dimension. They run through `ops/slicing.py`."""

from collections.abc import Sequence

from torch import Tensor

from minigrad.aten.cpu_shortcuts import CPU_SHORTCUTS
from minigrad.core.router import select_route
from minigrad.core.validation import check_integer, create_non_tensor_error
from minigrad.kernels.runtime.address import wrap_dim
from minigrad.ops.slicing import SPLIT_DISPATCH


def slice_rows(x: Tensor, start: int, length: int, dim: int = 0) -> Tensor:
    """Copy a range of `x` along one dimension.

    Args:
        x: a tensor with at least one dimension.
        start: the first index of the range, in `[0, x.shape[dim])`.
        length: the length of the range, at least 1.
        dim: the dimension to slice.

    Returns:
        A contiguous copy of `x.narrow(dim, start, length)`.

    Raises:
        TypeError: if `x` is not a tensor, or another argument is not an integer.
        IndexError: if `dim` or the range is out of bounds.
        ValueError: if `length` is less than 1.
    """
    if not isinstance(x, Tensor):
        raise create_non_tensor_error("slice_rows", "x", x)
    dim = wrap_dim("slice_rows", dim, x.ndim)
    if type(start) is not int or type(length) is not int:
        start, length = check_integer("slice_rows", "start", start), check_integer("slice_rows", "length", length)
    size = x.shape[dim]
    if not 0 <= start < size:
        raise IndexError(f"slice_rows: start {start} is out of bounds for dimension {dim} with size {size}")
    if length < 1:
        raise ValueError(f"slice_rows: length must be at least 1, got {length}")
    remainder = size - start - length
    if remainder < 0:
        raise IndexError(f"slice_rows: length {length} from row {start} overruns dimension {dim} with size {size}")
    if x.is_cpu and (output := CPU_SHORTCUTS["slice_rows"](x, dim, start, length)) is not None:
        return output
    lengths = (-start, length) if start > 0 else (length,)
    return SPLIT_DISPATCH[select_route((x,))](x, (*lengths, -remainder) if remainder > 0 else lengths, dim)[0]


def split_rows(x: Tensor, sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Copy consecutive ranges of `x` along one dimension, with one kernel launch for every 32.

    Args:
        x: a tensor with at least one dimension.
        sizes: a list or tuple of the ranges' lengths, which add up to `x.shape[dim]`.
        dim: the dimension to split.

    Returns:
        A contiguous copy of each tensor in `x.split(sizes, dim)`.

    Raises:
        TypeError: if `x` is not a tensor, or `sizes` is not a list or tuple of integers.
        IndexError: if `dim` is out of range.
        ValueError: if `sizes` is empty, holds a negative length, or has another sum.
    """
    if not isinstance(x, Tensor):
        raise create_non_tensor_error("split_rows", "x", x)
    dim = wrap_dim("split_rows", dim, x.ndim)
    if not isinstance(sizes, (list, tuple)):
        raise TypeError(f"split_rows: sizes must be a list of integers, got {sizes!r}")
    lengths = tuple([n if type(n) is int else check_integer("split_rows", "each of sizes", n) for n in sizes])
    if not lengths or min(lengths) < 0 or sum(lengths) != x.shape[dim]:
        raise ValueError(f"split_rows: sizes must not be negative and must add up to {x.shape[dim]}, got {list(sizes)}")
    return SPLIT_DISPATCH[select_route((x,))](x, lengths, dim)
