"""Overrides of ATen's gather ops. Their results equal PyTorch's bit for bit, so they run only where they are faster."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from minigrad.acceleration import eligibility, subscripts
from minigrad.acceleration.eligibility import INVALID_ARGUMENTS, NO_SPEEDUP, UNSUPPORTED_LAYOUT, FallbackRequired
from minigrad.core.lazy import LazyModule
from minigrad.kernels.runtime.index_errors import is_checked_mode
from minigrad.ops.gather_scatter import NO_PADDING_IDX

# PyTorch has two kernels. Below the minimum counts, either takes less GPU time than the override takes host time.
# For rows of a multiple of 16 bytes along dimension 0, it uses a thread block per row, which only wide rows saturate.
MAX_ALIGNED_ROW_BYTES, MIN_ALIGNED_ROW_COUNT = 1024, 2**15  # the maximum is exclusive
# Otherwise it reads one element at a time, which is as fast for rows so narrow that memory is the bottleneck.
MIN_UNALIGNED_ROW_BYTES, MIN_UNALIGNED_ELEMENT_COUNT = 16, 2**21

_SUPPORTED_DTYPES = eligibility.NUMERIC_DTYPES | {torch.bool}
_kernels = LazyModule("minigrad.kernels.indexing.gather")


def _require_speedup(element_count: int, row_width: int, itemsize: int, is_first_dim: bool) -> None:
    """Fall back unless minigrad's kernel is faster, or `checked()` needs its bounds check.

    `element_count` is the size of the output, and `row_width` the number of consecutive elements that share an index.
    """
    row_bytes = row_width * itemsize
    if is_first_dim and row_bytes % 16 == 0:
        is_faster = row_bytes < MAX_ALIGNED_ROW_BYTES and element_count >= MIN_ALIGNED_ROW_COUNT * row_width
    else:
        is_faster = row_bytes >= MIN_UNALIGNED_ROW_BYTES and element_count >= MIN_UNALIGNED_ELEMENT_COUNT
    if not is_faster and not is_checked_mode():
        raise FallbackRequired(NO_SPEEDUP)


def run_index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    dim, shape = eligibility.normalize_dim(x, dim), x.shape
    if not shape or index.ndim != 1:
        raise FallbackRequired(NO_SPEEDUP)
    outer_size, row_width = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    _require_speedup(outer_size * index.numel() * row_width, row_width, x.itemsize, outer_size == 1)
    eligibility.check_operands(x, index, _SUPPORTED_DTYPES)
    return _kernels.launch_gather(x, index, None, "index_select", dim, NO_PADDING_IDX)


def run_gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    index_shape, row_width = index.shape, 1
    if not index_shape or not x.ndim or 0 in index_shape:
        raise FallbackRequired(NO_SPEEDUP)
    dim = eligibility.normalize_dim(x, dim)
    for inner_dim in range(len(index_shape) - 1, dim, -1):  # trailing expanded dimensions of `index` form a row
        if index.stride(inner_dim) and index_shape[inner_dim] > 1:
            break
        row_width *= index_shape[inner_dim]
    _require_speedup(index.numel(), row_width, x.itemsize, dim == 0)
    eligibility.check_operands(x, index, _SUPPORTED_DTYPES)
    if not eligibility.is_within_shape(index_shape, x.shape, dim):
        raise FallbackRequired(INVALID_ARGUMENTS)
    return _kernels.launch_gather(x, index, None, "gather", dim, NO_PADDING_IDX)


def run_index(x: Tensor, optional_indices: Sequence[Tensor | None]) -> Tensor:
    subscript = subscripts.parse_subscript(x, optional_indices)
    indexed_dims, _, output_dim, output_shape = subscript
    row_width = math.prod(x.shape[indexed_dims[-1] + 1 :])
    _require_speedup(math.prod(output_shape), row_width, x.itemsize, indexed_dims == (0,))
    subscript = subscripts.upload_cpu_indices(x, subscript)
    for index in subscript.indices:
        eligibility.check_operands(x, index, _SUPPORTED_DTYPES)
    operands = (x, *(index for index in optional_indices if index is not None))
    if not all(map(eligibility.has_descending_strides, operands)):
        raise FallbackRequired(UNSUPPORTED_LAYOUT)
    if len(indexed_dims) == 1:
        return _kernels.launch_gather(x, subscript.indices[0], None, "x[index]", output_dim, NO_PADDING_IDX)
    coordinates = subscript.stack_indices()
    batched_coordinates = coordinates.expand(*x.shape[:output_dim], *coordinates.shape)
    source = x if output_dim else subscript.move_indexed_dims_first(x)
    return _kernels.launch_gather(source, batched_coordinates, None, "x[i, j]", output_dim, NO_PADDING_IDX)


# The `out=` overloads are not overridden: they have no gradient, and copying into `out` would cancel the speedup.
GATHER_OVERRIDES: dict[str, Callable[..., Any]] = {
    "index_select": run_index_select,
    "gather": run_gather,
    "index.Tensor": run_index,
}
